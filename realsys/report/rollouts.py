"""The training answers that fit into a report: steps from all over the run, and of a large step its extremes."""

import collections
import itertools
import operator
from array import array
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from realsys.masking import mask_values
from realsys.report.record import Line, Record, is_number
from realsys.report.shown import (
    BYTES_PER_TOKEN,
    OVERHEAD_TOKENS,
    Conversations,
    failures_of,
    has_whole_extras,
    is_count,
    is_wanted,
    shown_metrics,
    spread,
)
from realsys.report.summary import rounded
from realsys.report.turns import CHARACTERS_PER_TOKEN, TurnReader
from realsys.runs.folder.files import by_step

LEAST_STEPS = 20  # a report shows parts of this many steps, rather than fewer whole ones
_LEAST_STEPS_OF_EXTREMES = 4  # extremes are abridged only where they would leave room for fewer steps
_UNDONE_SHARE = 0.1  # of the tokens, unless steps are asked for
_OF_EACH_FAILURE = 4
# The steps at which these metrics are at their lowest or highest come right after the run's last and first.
_NOTABLE = (("reward", min), ("rollouts/failed", max), ("completions/max_length", max), ("grad_norm", max))


@dataclass(eq=False)
class SavedEpisode:
    """An episode's lines of `rollouts/`, or a line of `failed_episodes/`."""

    id: str  # from its line's number, so that a link to it holds in any report of the run
    group: int
    lines: list[Line]

    @property
    def source(self) -> str:
        return self.lines[0].get("source", "train")  # the first release had one source

    @property
    def failures(self) -> list[str]:
        return failures_of(self.lines[-1])

    @property
    def count(self) -> int:
        """A line of `failed_episodes/` stands for all episodes of its group that failed."""
        return self.lines[0]["episodes"] if "error" in self.lines[0] else 1

    def figures(self) -> dict[str, Any]:
        """What the page sorts and filters by. A failed episode has none of it."""
        if "error" in (first := self.lines[0]):
            return dict.fromkeys(("reward", "advantage", "length"))
        length = sum(sum(line.get("loss_mask") or [1] * len(line["output_ids"])) for line in self.lines)
        return {"reward": first["reward"], "advantage": first.get("advantage"), "length": length}


class Rollouts:
    def __init__(self, record: Record, wanted: list[range] | None) -> None:
        self._record, self._asked = record, wanted is not None
        self._saved = list(by_step(record.folder / "rollouts", ".jsonl"))
        self._undone = [
            (step, folder)
            for folder in sorted(record.folder.glob("undone/*"))
            for step in by_step(folder / "rollouts", ".jsonl")
        ]
        self._steps = [step for step in self._saved if is_wanted(step, wanted)]
        self._attempts = [number for number, (step, _) in enumerate(self._undone) if is_wanted(step, wanted)]
        self._trained_tokens = {line["step"]: line.get("completions/tokens") or 0 for line in record.metrics()}
        self.wanted = bool(self._steps or self._attempts)
        self.warnings = ["it has no rollouts of those steps"] if wanted and not self.wanted else []

    def read(self, reader: TurnReader, max_tokens: int) -> tuple[dict[str, Any], dict[str, Any]]:
        """Returns the index of the steps, and a block for each step that fits."""
        steps = {str(step): (step, self._record.folder) for step in self._in_order()}
        undone = {f"undone{number}": self._undone[number] for number in spread(self._attempts)}
        share = len(undone) / max(1, len(undone) + len(steps)) if self._asked else _UNDONE_SHARE
        blocks, tokens = self._fill(reader, undone, int(max_tokens * share))
        blocks |= self._fill(reader, steps, max_tokens - min(tokens, int(max_tokens * share)))[0]
        is_sample = any(block["is_sample"] for block in blocks.values())
        if self._asked and (is_sample or len(blocks) < len(steps) + len(undone)):
            self.warnings.append("not all rollouts of those steps fit; raise --max-tokens")
        attempts = [
            {"step": step, "folder": folder.name, "block": f"undone{number}" if f"undone{number}" in blocks else None}
            for number, (step, folder) in enumerate(self._undone)
        ]
        held = sorted(step for name, (step, _) in steps.items() if name in blocks)
        masks = self._record.config.trainer.mask_truncated
        return {"steps": held, "saved": self._saved, "undone": attempts, "mask_truncated": masks}, blocks

    def _in_order(self) -> list[int]:
        order, steps, notable = list(spread(self._steps)), set(self._steps), []
        for name, extreme in _NOTABLE:
            lines = [line for line in self._record.metrics() if line["step"] in steps and line.get(name) is not None]
            if len({line[name] for line in lines}) > 1:
                notable.append(extreme(lines, key=operator.itemgetter(name))["step"])
        return list(dict.fromkeys(order[:2] + notable + order[2:]))

    def _fill(
        self, reader: TurnReader, steps: dict[str, tuple[int, Path]], max_tokens: int
    ) -> tuple[dict[str, Any], int]:
        """A block for each of the first `steps` that fit, and their tokens."""
        blocks, left = {}, max_tokens
        share = max_tokens // max(1, min(len(steps), LEAST_STEPS))
        for name, (step, folder) in steps.items():
            if left <= 0:
                break
            episodes, file = list(self._episodes(folder, step)), folder / "rollouts" / f"step_{step}.jsonl"
            if episodes or file.exists():  # a rollback may just have moved the file
                most = max(share, min(left, max_tokens // _LEAST_STEPS_OF_EXTREMES))
                blocks[name], tokens = _step_block(reader, episodes, share, most)
                blocks[name]["is_partial"] = folder == self._record.folder and self._is_partial(step, episodes)
                left -= tokens
        return blocks, max_tokens - left

    def _is_partial(self, step: int, episodes: list[SavedEpisode]) -> bool:
        """Whether the run saved fewer tokens than it trained, because of `rollout.max_saved_bytes`."""
        return sum(each.figures()["length"] or 0 for each in episodes) < self._trained_tokens.get(step, 0)

    def _episodes(self, folder: Path, step: int) -> Iterator[SavedEpisode]:
        record, path = self._record, folder / "rollouts" / f"step_{step}.jsonl"
        groups: dict[tuple[str, int, int], int] = collections.defaultdict(lambda: len(groups))
        lines = record.numbered_lines(path, _is_sample)
        # The first release did not say which lines form an episode.
        for (place, _), run in itertools.groupby(lines, lambda x: (_place(x[1]), x[1].get("episode", -x[0]))):
            numbers, own = zip(*run, strict=True)
            if own[0]["reward"] is None and record.config.trainer.needs_reward:
                record.note_damage(path, numbers[0])
            yield SavedEpisode(str(numbers[0]), groups[place], list(own))
        for number, line in record.numbered_lines(folder / "failed_episodes" / path.name, _is_failure):
            yield SavedEpisode(f"f{number}", groups[_place(line)], [line])


def _step_block(reader: TurnReader, episodes: list[SavedEpisode], share: int, most: int) -> tuple[dict[str, Any], int]:
    """The step's extremes in at most `most` tokens, and other episodes up to `share`. Also returns their tokens."""
    thumbnails = {k: v for each in episodes for line in each.lines for k, v in line.get("thumbnails", {}).items()}
    chosen, tokens = _choose(episodes, thumbnails, share)
    limit = most // max(1, sum(len(each.lines) for each in chosen)) if tokens > most else None
    conversations, answers = Conversations(), list[dict[str, Any]]()
    for episode in sorted(chosen, key=lambda each: each.group):
        first = episode.lines[0]
        answer = {"id": episode.id, "group": episode.group, "source": episode.source, "row": first["row"]}
        answer |= {"epoch": first["epoch"], "failures": episode.failures, "metrics": shown_metrics(first)}
        answer |= {name: rounded(value) for name, value in episode.figures().items()}
        if "error" in first:
            answers.append(answer | {"error": mask_values(first["error"]), "count": episode.count, "samples": []})
        else:
            samples = [conversations.add(*reader.of_sample(line), limit) for line in episode.lines]
            answers.append(answer | {"samples": samples})
    groups = collections.defaultdict(list)  # with all their rewards, also those of answers that are left out
    shown_groups, totals = {each.group for each in chosen}, collections.Counter[str]()
    for each in episodes:
        totals.update(dict.fromkeys(["all", f"source {each.source}", *each.failures], each.count))
        if each.group in shown_groups:
            groups[each.group].append([each.id, rounded(each.figures()["reward"])])
    block = {"answers": answers, "groups": groups, "totals": totals, **conversations.shared(thumbnails)}
    block["is_sample"] = len(chosen) < len(episodes) or limit is not None
    return block, max(min(tokens, most), conversations.tokens, OVERHEAD_TOKENS)


def _choose(episodes: list[SavedEpisode], thumbnails: dict[str, str], share: int) -> tuple[list[SavedEpisode], int]:
    """All extremes, and then what fits: failures, the extremes' groups, and the other groups. Also their tokens."""
    extremes = _extremes(episodes)
    failures = [[each for each in episodes if kind in each.failures] for kind in ("failed", "cut", "calls")]
    has_extreme = {each.group for each in extremes}
    others = sorted(episodes, key=lambda each: (each.group not in has_extreme, each.group))
    chosen, counted, total = set(), set[Any](), 0
    for episode in dict.fromkeys([*extremes, *(x for each in failures for x in each[:_OF_EACH_FAILURE]), *others]):
        costs = _costs(episode, thumbnails)
        tokens = sum(cost for key, cost in costs.items() if key not in counted)
        if episode in extremes or total + tokens <= share:
            chosen.add(episode)
            counted, total = counted.union(costs), total + tokens
    return [each for each in episodes if each in chosen], total


def _extremes(episodes: list[SavedEpisode]) -> list[SavedEpisode]:
    """The lowest and the highest of each figure, and one episode with each kind of failure and from each source."""
    figures, found = {each: each.figures() for each in episodes}, list[SavedEpisode]()
    for name in ("reward", "advantage", "length"):
        values = {each: own[name] for each, own in figures.items() if own[name] is not None}
        found += [extreme(values, key=values.__getitem__) for extreme in (min, max) if values]
    seen = set[tuple[str, str]]()
    for each in dict.fromkeys(found + episodes):
        if kinds := {("source", each.source), *(("failure", kind) for kind in each.failures)} - seen:
            found.append(each)
            seen |= kinds
    return list(dict.fromkeys(found))


def _costs(episode: SavedEpisode, thumbnails: dict[str, str]) -> dict[Any, int]:
    """An episode's tokens, under keys that are equal for the prompts and images that episodes share."""
    own, costs = 0, dict[Any, int]()
    for line in episode.lines:
        digests = line.get("image_digests", [])
        own += OVERHEAD_TOKENS + len(line.get("output_ids", ())) + len(line.get("error", "")) // CHARACTERS_PER_TOKEN
        costs[hash(tuple(line.get("prompt_ids", ())))] = len(line.get("prompt_ids", ()))
        costs |= {digest: len(thumbnails.get(digest, "")) // BYTES_PER_TOKEN for digest in digests}
    return costs | {episode: own}


def _place(line: Line) -> tuple[str, int, int]:
    return line.get("source", "train"), line["epoch"], line["row"]


def _is_sample(line: Line) -> bool:
    """`array` raises for any entry that is not a number of its type."""
    mask = line.get("loss_mask") or [1] * len(line["output_ids"])
    lists = [("I", line["output_ids"]), ("B", mask), ("i", line["versions"]), ("d", line["logprobs"])]
    array("I", line["prompt_ids"])
    return (
        len({len(array(kind, values)) for kind, values in lists}) == 1
        and all(value is None or is_number(value) for value in (line["reward"], line.get("advantage")))
        and all(map(is_count, (line["epoch"], line.get("episode", 0))))
        and "stop_reason" in line
        and "error" not in line
        and has_whole_extras(line)
    )


def _is_failure(line: Line) -> bool:
    is_whole = isinstance(line["error"], str) and is_count(line["epoch"]) and is_count(line["episodes"])
    return is_whole and has_whole_extras(line)
