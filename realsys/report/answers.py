"""The answers that a report holds of one run: those of training, and those of its evaluations."""

from dataclasses import dataclass
from typing import Any

from realsys.errors import ConfigError
from realsys.report.evaluations import Evaluations
from realsys.report.record import Record
from realsys.report.rollouts import Rollouts
from realsys.report.turns import TurnReader
from realsys.report.vocabulary import Vocabulary

# An evaluation's token has no probability or version, so that this many take the bytes of one trained token.
_EVALUATED_PER_TRAINED = 2.5


@dataclass(frozen=True)
class RunAnswers:
    index: dict[str, Any]  # what the page needs at once
    blocks: dict[str, Any]  # by element id; the browser parses a block only when it is looked at
    warnings: list[str]


def collect_answers(record: Record, run: int, wanted: list[range] | None, max_tokens: int) -> RunAnswers:
    """`run` is the run's number on the page, and `wanted` the steps that were asked for."""
    rollouts, evaluations = Rollouts(record, wanted), Evaluations(record, wanted)
    vocabulary, warnings = None, []
    if max_tokens and (rollouts.wanted or evaluations.saved):
        try:
            vocabulary = Vocabulary(record)
        except (ConfigError, OSError) as error:
            if rollouts.wanted:
                warnings.append(f"tokens are shown by their ids, for want of the tokenizer ({error})")
    reader = TurnReader(vocabulary)
    steps, step_blocks = rollouts.read(reader, max_tokens)
    sets, set_blocks = evaluations.read(reader, int(max_tokens * _EVALUATED_PER_TRAINED))
    blocks = {f"rollouts-{run}-{name}": block for name, block in step_blocks.items()}
    blocks |= {f"evaluations-{run}-{name}": block for name, block in set_blocks.items()}
    index = {"rollouts": steps | {"pieces": vocabulary and vocabulary.pieces}, "evaluations": sets}
    return RunAnswers(index, blocks, warnings + rollouts.warnings)
