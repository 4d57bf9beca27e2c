"""A run's ledger, from its sources as the survey found them."""

import functools

from realsys.config import Job, RunConfig
from realsys.data.sources import open_source
from realsys.dispatch.curriculum import Curriculum
from realsys.dispatch.ledger import Ledger, migrated
from realsys.dispatch.row_order import Mixture, SourceRows
from realsys.protocol import DataSurvey, LedgerSnapshot


def source_rows(run: RunConfig, data: dict[str, DataSurvey]) -> dict[str, SourceRows]:
    found = {}
    for name, source in run.train_sources.items():
        survey, seed = data[source.key], run.seed if source.run.data.shuffle else None
        found[name] = SourceRows(survey["rows"], frozenset(survey["skipped"]), source.weight, seed)
    return found


def prompts_per_epoch(run: RunConfig, data: dict[str, DataSurvey]) -> int:
    return sum(source.usable for source in source_rows(run, data).values())


def open_ledger(job: Job, data: dict[str, DataSurvey], saved: LedgerSnapshot | None) -> Ledger:
    run, sources = job.run, source_rows(job.run, data)
    saved = migrated(saved, sources) if saved else None
    state = saved["order"] if saved else None
    if not run.data.sampler:
        return Ledger(Mixture(sources, run.trainer.epochs, state), saved)
    dataset = functools.cache(lambda name: open_source(run.train_sources[name], job.function_rows))
    order = Curriculum(
        run.data.sampler, sources, lambda name, row: dataset(name)[row], run.seed, run.trainer.epochs, state
    )
    return Ledger(order, saved)
