from realsys.dispatch.ledger import Ledger
from realsys.dispatch.row_order import Mixture, SourceRows


def make_ledger(rows, epochs=None, seed=None, skipped=(), saved=None):
    """The ledger of a run with one source."""
    sources = {"train": SourceRows(rows, frozenset(skipped), seed=seed)}
    return Ledger(Mixture(sources, epochs, saved and saved["order"]), saved)
