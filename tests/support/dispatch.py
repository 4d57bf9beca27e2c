"""A dispatcher with servers and a rollout worker that exist only as keys."""

from realsys.dispatch.dispatcher import Dispatcher
from realsys.dispatch.server_pool import ServerPool
from support.ledgers import make_ledger


def report(outcome="finished", oldest=None):
    return {"outcome": outcome, "oldest": oldest, "failed_episodes": int(outcome == "failed"), "error": "why"}


def update(server_pool, number, rollback=0):
    server_pool.set_target({"rollback": rollback, "number": number})
    while wave := server_pool.next_loads():
        for key in wave:
            server_pool.loaded(key, 0.0)


def make_fleet(servers=1, routing="least_load"):
    server_pool = ServerPool(routing)
    server_pool.set_rollback(0)
    for key in range(1, servers + 1):
        server_pool.add(key, f"url{key}", 100)
    update(server_pool, 0)
    return server_pool


def make_dispatcher(limits, rows=100, epochs=None, workers=("w",), **options):
    dispatcher = Dispatcher(limits, make_ledger(rows, epochs=epochs), make_fleet(**options), 0, "x")
    dispatcher.set_workers(workers)
    return dispatcher
