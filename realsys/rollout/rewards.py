"""Scoring a group with the user's rewards, in processes that can be killed."""

import asyncio
import collections
import json
import signal
import subprocess
from dataclasses import dataclass
from typing import Any

from realsys.errors import ConfigError
from realsys.rollout import reward_process
from realsys.rollout.dataset import Row
from realsys.rollout.episode import Episode
from realsys.runs.config import Reward, RunConfig

IMPORT_SECONDS = 600.0
_TOO_SLOW = f"reward: importing it took over {IMPORT_SECONDS:g} s"


def needed_columns(rewards: list[Reward]) -> dict[str, str]:
    """Import the rewards, in a process that ends at once. Returns the columns that they require."""
    process, channel = reward_process.spawn([reward.path for reward in rewards])
    try:
        channel.settimeout(IMPORT_SECONDS)
        with channel, channel.makefile("rb") as lines:
            return reward_process.read_greeting(lines.readline())
    except TimeoutError:
        raise ConfigError(_TOO_SLOW) from None
    finally:
        reward_process.kill(process)


@dataclass(eq=False)
class _Process:
    popen: "subprocess.Popen[bytes]"
    reader: asyncio.StreamReader
    writer: asyncio.StreamWriter


class RewardPool:
    """Processes are started as they are needed. The timeout runs from when one takes a group up."""

    def __init__(self, run: RunConfig) -> None:
        rewards = self._rewards = run.reward
        self._prompt_key, self._timeout = run.data.prompt_key, run.rollout.reward_timeout
        self._slots = asyncio.Semaphore(run.rollout.reward_processes)
        self._all: set[_Process] = set()
        self._idle: list[_Process] = []
        seen: collections.Counter[str] = collections.Counter()
        self._names = []
        for name in (reward.path.rpartition(":")[2] for reward in rewards):
            seen[name] += 1
            self._names.append(name if seen[name] == 1 else f"{name}_{seen[name]}")

    async def start(self) -> None:
        self._idle.append(await self._spawn())

    def close(self) -> None:
        for process in list(self._all):
            self._end(process)

    def dump_stacks(self) -> None:
        for process in self._all.difference(self._idle):
            process.popen.send_signal(signal.SIGUSR1)

    async def score(self, row: Row, episodes: list[Episode]) -> list[str]:
        """Set each episode's reward. One that gets no number keeps None, and the list says why."""
        answers = await self._ask(self._arguments(row, episodes))
        if isinstance(answers, str):
            return [answers] * len(episodes)
        problems = []
        for episode, values in zip(episodes, zip(*answers, strict=True), strict=True):
            given = [item for item in zip(self._names, self._rewards, values, strict=True) if item[2] is not None]
            if faults := [value for value in values if isinstance(value, str)]:
                problems.append(faults[0])
            elif not given:
                problems.append("every reward gave None")
            else:
                episode.reward = sum(reward.weight * value for _, reward, value in given)
                episode.metrics.update({f"rewards/{name}/mean": value for name, _, value in given})
        return problems

    def _arguments(self, row: Row, episodes: list[Episode]) -> dict[str, list[Any]]:
        prompt, last = row[self._prompt_key], [episode.samples[-1] for episode in episodes]
        chat = not isinstance(prompt, str)
        return {
            "stop_reason": [sample.stop_reason for sample in last],
            **{column: [value] * len(last) for column, value in row.items() if column != "prompt"},
            "prompts": [prompt] * len(last),
            "completions": [[{"role": "assistant", "content": each.text}] if chat else each.text for each in last],
            "completion_ids": [sample.output_ids for sample in last],
        }

    async def _ask(self, arguments: dict[str, list[Any]]) -> list[list[Any]] | str:
        async with self._slots:
            while self._idle and self._idle[-1].popen.poll() is not None:  # its death is no fault of this row
                self._end(self._idle.pop())
            process, line = self._idle.pop() if self._idle else await self._spawn(), b""
            try:
                async with asyncio.timeout(self._timeout):
                    process.writer.write(json.dumps(arguments).encode() + b"\n")
                    line = await process.reader.readline()
            except TimeoutError:
                return f"the reward took over {self._timeout:g} s (rollout.reward_timeout), and its process was killed"
            except ConnectionError:
                pass
            finally:
                code = None if line.endswith(b"\n") else self._end(process)
            if code is not None:
                return f"the reward's process ended, with code {code}"
            self._idle.append(process)
            return json.loads(line)

    async def _spawn(self) -> _Process:
        popen, channel = reward_process.spawn([reward.path for reward in self._rewards])
        try:
            process = _Process(popen, *await asyncio.open_connection(sock=channel, limit=1 << 30))
            reward_process.read_greeting(await asyncio.wait_for(process.reader.readline(), IMPORT_SECONDS))
        except BaseException as error:
            reward_process.kill(popen)
            raise ConfigError(_TOO_SLOW) if isinstance(error, TimeoutError) else error from None
        self._all.add(process)
        return process

    def _end(self, process: _Process) -> int:
        self._all.discard(process)
        process.writer.close()
        return reward_process.kill(process.popen)
