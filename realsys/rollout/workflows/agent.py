"""An agent that was written against the `openai` or the `anthropic` package: a function, or a program."""

import asyncio
import contextlib
import functools
import json
import os
import shlex
import shutil
import signal
import sys
import tempfile
from collections.abc import Mapping
from typing import Annotated, Any, Self

from pydantic import BeforeValidator, model_validator

from realsys.config.base import Count, Section
from realsys.data.dataset import Row
from realsys.errors import ConfigError, RealsysError
from realsys.launch.local import shared_launcher
from realsys.loading import accepted_arguments
from realsys.rollout.episode import Episode, WorkflowEngine
from realsys.rollout.proxy.server import MODEL, Proxy
from realsys.rollout.user_code import Caller, load_callable, name_of
from realsys.validation import validate

_SHOWN_BYTES = 4000
# Anthropic's clients would send these beside the episode's key, or in its place.
_USERS_CREDENTIALS = ("ANTHROPIC_AUTH_TOKEN", "ANTHROPIC_CUSTOM_HEADERS", "ANTHROPIC_PROFILE")


class _AgentSettings(Section):
    agent: str | None = None
    command: Annotated[list[str], BeforeValidator(lambda x: shlex.split(x) if isinstance(x, str) else x)] = []
    cwd: str = "."
    max_turns: Count = 256

    @model_validator(mode="after")
    def _one_agent(self) -> Self:
        if bool(self.agent) == bool(self.command):
            raise ValueError("give either agent, which is a function, or command")
        return self


class Agent:
    def __init__(self, **args: Any) -> None:
        self._settings = settings = validate(_AgentSettings, args)
        self._function = load_callable(settings.agent) if settings.agent else None
        if self._function and len(accepted_arguments(self._function, {"base_url": "", "api_key": ""})) < 2:
            raise ConfigError(
                f"{name_of(self._function)} should take the row, base_url and api_key. An agent that reads "
                "them from environment variables needs a process of its own: give it as command"
            )
        self._argv = settings.command and [_program(settings.command[0], settings.cwd), *settings.command[1:]]
        self._proxy = Proxy()

    async def arun_episode(self, engine: WorkflowEngine, data: Row) -> Episode:
        async with self._proxy.session(engine, self._settings.max_turns) as (url, key, session):
            if self._function:
                given = accepted_arguments(self._function, {"base_url": f"{url}/v1", "api_key": key, "model": MODEL})
                with Caller() as caller:
                    result = await caller.call(functools.partial(self._function, data, **given))
            else:
                result = await self._run_program(data, _program_variables(url, key))
        if not session.calls:
            raise ConfigError("the agent made no call with the base URL and the key that it was given")
        if isinstance(result, str):
            raise ConfigError(f"an agent returns its reward, or None to leave that to the run's, not {result!r:.80}")
        result = result if isinstance(result, Mapping) else {"reward": result}
        if "reward" not in result:
            raise ConfigError(f"an agent's result should have a 'reward', and has only {list(result)!r:.80}")
        metrics = {name: value for name, value in result.items() if name != "reward"}
        return session.conversation.episode(result["reward"], session.metrics | metrics)

    def close(self) -> None:
        self._proxy.close()

    async def _run_program(self, data: Row, env: dict[str, str]) -> Any:
        """Uses files for I/O, since a pipe would stay open while any process that the agent left behind lives."""
        with tempfile.TemporaryFile() as given, tempfile.TemporaryFile() as out, tempfile.TemporaryFile() as errors:
            given.write(json.dumps(data, default=str).encode() + b"\n")
            given.seek(0)
            process = shared_launcher().spawn(
                self._argv, env, inherit_env=False, stdin=given, stdout=out, stderr=errors, cwd=self._settings.cwd
            )
            try:
                code = await asyncio.wrap_future(process.exited)
            finally:
                process.send(signal.SIGKILL)
            if code:
                raise RealsysError(f"the agent ended with code {code}:\n{_tail(errors)}")
            last = _tail(out).rpartition("\n")[2]
        with contextlib.suppress(ValueError):
            if not isinstance(result := json.loads(last), str | list):
                return result
        raise ConfigError(f"the last line that the agent prints should be its reward, or null, not {last!r:.80}")


def _program_variables(url: str, key: str) -> dict[str, str]:
    inherited = {name: value for name, value in os.environ.items() if name not in _USERS_CREDENTIALS}
    openai = {"OPENAI_BASE_URL": f"{url}/v1", "OPENAI_API_KEY": key}
    return inherited | openai | {"ANTHROPIC_BASE_URL": url, "ANTHROPIC_API_KEY": key}


def _program(name: str, cwd: str) -> str:
    if not os.path.isdir(cwd):
        raise ConfigError(f"cwd: there is no folder {cwd}")
    found = sys.executable if name == "python" else shutil.which(os.path.join(cwd, name) if os.sep in name else name)
    if not found:
        raise ConfigError(f"command: {name} is not a program")
    return os.path.abspath(found)


def _tail(file: Any) -> str:
    file.seek(max(0, file.seek(0, os.SEEK_END) - _SHOWN_BYTES))
    return file.read().decode(errors="replace").rstrip()
