"""The rollouts that fit into a report: whole groups, from steps that are spread over the run."""

import contextlib
import itertools
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from realsys.errors import ConfigError
from realsys.models.source import find_model
from realsys.models.tokenizer import load_tokenizer
from realsys.report.record import Line, Record, parse_line
from realsys.report.summary import rounded
from realsys.runs.folder.files import by_step

LEAST_STEPS = 20  # a report shows parts of this many steps, rather than fewer whole ones
_BROKEN = "\ufffd"


class Rollouts:
    def __init__(self, record: Record, wanted: list[range] | None, max_tokens: int) -> None:
        self.steps: dict[int, dict[str, Any]] = {}
        self.warnings: list[str] = []
        self._pieces: dict[int, str] = {}
        files = record.rollout_files()
        self._saved = len(files)
        chosen = [step for step in files if wanted is None or any(step in each for each in wanted)]
        if wanted and not chosen:
            self.warnings.append("it has no rollouts of those steps")
        self._tokenizer: Any = self._find_tokenizer(record) if chosen and max_tokens else None
        share, left = max_tokens // max(1, min(len(chosen), LEAST_STEPS)), max_tokens
        for step in spread(chosen):
            if left <= 0:
                break
            with contextlib.suppress(FileNotFoundError):  # a rollback has just moved the file
                self.steps[step], tokens = self._read(files[step], share)
                left -= tokens
        if wanted and (len(self.steps) < len(chosen) or any(step["cut"] for step in self.steps.values())):
            self.warnings.append("not all rollouts of those steps fit; raise --max-tokens")

    def index(self) -> dict[str, Any]:
        return {"steps": sorted(self.steps), "saved": self._saved, "pieces": self._pieces if self._tokenizer else None}

    def _find_tokenizer(self, record: Record) -> Any:
        own = [record.folder / "final", *by_step(record.folder / "checkpoints").values()]
        for name in [*(str(path.resolve()) for path in own if (path / "config.json").exists()), record.config.model]:
            try:
                return load_tokenizer(find_model(name, weights=False))
            except (ConfigError, OSError) as error:
                problem = error
        self.warnings.append(f"tokens are shown by their ids, for want of the tokenizer ({problem})")
        return None

    def _read(self, path: Path, share: int) -> tuple[dict[str, Any], int]:
        """Read whole groups until they reach `share` tokens. Returns them, and their number of tokens."""
        groups, tokens = list[dict[str, Any]](), 0
        with open(path, "rb") as file:
            lines = (
                parse_line(text, path, number, "output_ids") for number, text in enumerate(file, 1) if text.strip()
            )
            for (source, epoch, row), samples in itertools.groupby(lines, _place):
                if groups and tokens >= share:
                    return {"groups": groups, "cut": True}, tokens
                prompts: dict[tuple[int, ...], int] = {}
                shown = [
                    self._sample(each, prompts.setdefault(tuple(each["prompt_ids"]), len(prompts))) for each in samples
                ]
                groups.append({"row": row, "epoch": epoch, "prompts": [*map(self._text, prompts)], "samples": shown})
                groups[-1] |= {} if source == "train" else {"source": source}
                tokens += sum(map(len, prompts)) + sum(len(each["ids"]) for each in shown)
        return {"groups": groups, "cut": False}, tokens

    def _sample(self, line: Line, prompt: int) -> dict[str, Any]:
        ids = line["output_ids"]
        mask = line.get("loss_mask") or [1] * len(ids)
        stamps = (version if kept else None for version, kept in zip(line["versions"], mask, strict=True))
        return {
            "prompt": prompt,
            "reward": rounded(line["reward"]),
            "stop": line["stop_reason"],
            "ids": ids,
            "p": [rounded(math.exp(min(0.0, logprob)), 3) for logprob in line["logprobs"]],
            "versions": [[version, len(list(run))] for version, run in itertools.groupby(stamps)],
            **({"joined": self._joined(ids)} if self._tokenizer else {"text": line["text"]}),
        }

    def _text(self, ids: tuple[int, ...]) -> str:
        return self._tokenizer.decode(list(ids)) if self._tokenizer else " ".join(map(str, ids))

    def _joined(self, ids: list[int]) -> dict[int, str]:
        """The text of tokens that are parts of one character, by position. The last part gets the whole character."""
        texts, parts = dict[int, str](), list[int]()
        for place, token in enumerate(ids):
            if _BROKEN not in self._piece(token):
                parts = []
            elif not (text := self._within([ids[each] for each in (*parts, place)])).endswith(_BROKEN):
                texts |= dict.fromkeys(parts, "") | {place: text}
                parts = []
            else:
                parts = [*parts[-7:], place]  # bytes that never become text must not make this quadratic
        return texts

    def _piece(self, token: int) -> str:
        if token not in self._pieces:
            self._pieces[token] = self._within([token])
        return self._pieces[token]

    def _within(self, ids: list[int]) -> str:
        """Decode `ids` as if they followed other text, since a decoder may drop a leading space."""
        decode, anchor = self._tokenizer.decode, self._tokenizer.encode("a", add_special_tokens=False)
        return decode(anchor + ids, clean_up_tokenization_spaces=False)[len(decode(anchor)) :]


def _place(line: Line) -> tuple[str, int, int]:
    return line.get("source", "train"), line["epoch"], line["row"]  # the first release had one source


def spread(steps: list[int]) -> Iterator[int]:
    """Yield the last step, the first, and then midpoints, so that any prefix of the order covers the run evenly."""
    yield from dict.fromkeys(steps[-1:] + steps[:1])
    gaps = [(0, len(steps) - 1)]
    for low, high in gaps:
        if high - low > 1:
            yield steps[middle := (low + high) // 2]
            gaps += [(low, middle), (middle, high)]
