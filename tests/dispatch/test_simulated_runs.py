import pytest

from realsys.dispatch import failures, gate, ledger, server_pool
from support.simulation import simulate


@pytest.mark.parametrize("seeds", [range(100), pytest.param(range(100, 1000), marks=pytest.mark.slow)], ids=str)
def test_the_invariants_hold(seeds):
    simulate(seeds)


def wait_only_for_those_due_now(self, step, size):
    running, finished = self._running, self._finished
    return finished.total() >= size >= finished[step] and not running[step]


capacity, snapshot = gate.Gate.capacity, ledger.Ledger.snapshot
FAULTS = {
    "the gate admits one more": (
        gate.Gate,
        "capacity",
        lambda self, version, taken, lookahead: capacity(self, version, taken - 1, lookahead),
    ),
    "a step waits only for groups that are due now": (gate.Gate, "may_take", wait_only_for_those_due_now),
    "a returned row is forgotten": (ledger.Ledger, "put_back", lambda self, position: None),
    "a snapshot forgets what is open": (ledger.Ledger, "snapshot", lambda *args: snapshot(*args) | {"waiting": []}),
    "a snapshot keeps what is trained": (ledger.Ledger, "snapshot", lambda self, trained: snapshot(self)),
    "a death is held against every row in the process": (
        failures.Suspect,
        "given_up",
        property(lambda x: x.deaths > 1),
    ),
    "any server will do": (server_pool.ServerPool, "choose", lambda self, *args: next(iter(self.members), None)),
    "any server will do after a failure": (
        server_pool.ServerPool,
        "route",
        lambda self, *args: next(iter(self.members), None),
    ),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_planted_fault_is_caught(monkeypatch, fault):
    monkeypatch.setattr(*FAULTS[fault])
    with pytest.raises(AssertionError):
        simulate(range(300))
