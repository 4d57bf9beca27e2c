"""Routing by prefix: a prompt finds the cache that has it, and load stays balanced."""

import asyncio
import collections
import random
import subprocess
import sys
from types import SimpleNamespace

import pytest
from realsys_workers.rollout_worker import RolloutWorker

from realsys.clients.directory import ServerDirectory
from realsys.clients.server import ServerClient
from realsys.dispatch import prefix_affinity
from realsys.dispatch.dispatcher import Dispatcher
from realsys.dispatch.gate import Limits
from realsys.dispatch.prefix_affinity import PrefixAffinity, prefix_hashes
from realsys.dispatch.server_pool import ServerPool
from support.ledgers import make_ledger

REJECTED = {"outcome": "rejected", "oldest": None, "failed_episodes": 0, "error": None}


def prompt(system, document):
    return [system] * 300 + [document] * 300


def update(pool, number):
    pool.set_target({"rollback": 0, "number": number})
    while wave := pool.next_loads():
        for key in wave:
            pool.loaded(key, 0.0)


def make_dispatcher(servers, running, routing="least_load"):
    pool = ServerPool(routing)
    pool.set_rollback(0)
    for key in range(servers):
        pool.add(key, f"url{key}", 1000)
    update(pool, 0)
    dispatcher = Dispatcher(Limits(10_000, 1, running), make_ledger(10_000), pool, 0, "x")
    dispatcher.set_workers(["w"])
    return dispatcher


def loads(dispatcher, without=None):
    running = [each.server for each in dispatcher.leases.values() if not each.finished and each is not without]
    return {key: running.count(key) for key in dispatcher.server_pool.members}


def finish(dispatcher, lease):
    dispatcher.hand_in(lease.id, REJECTED | {"outcome": "finished"})


def test_hashes_are_equal_as_far_as_prompts_are_and_in_every_process():
    assert [len(prefix_hashes([1] * size)) for size in (0, 255, 256, 511, 512, 1024)] == [0, 0, 1, 1, 2, 3]
    first, second = prefix_hashes(prompt(1, 2)), prefix_hashes(prompt(1, 3))
    assert first[0] == second[0] and first[1] != second[1]
    other = subprocess.run([sys.executable, "-Sc", "print(hash((1,) * 256))"], capture_output=True, check=True)
    assert int(other.stdout) == first[0]


@pytest.mark.parametrize("seed", range(20))
def test_a_group_moves_only_to_a_longer_cached_prefix_and_within_the_bound_on_load(seed):
    rng = random.Random(seed)
    servers = rng.randint(2, 6)
    dispatcher, moves = make_dispatcher(servers, servers * rng.randint(5, 12)), 0
    pool, caches, draining = dispatcher.server_pool, collections.defaultdict(set), set()
    for turn in range(1, 100):
        for lease in dispatcher.lease():
            prefixes = prefix_hashes(prompt(rng.randrange(3), rng.randrange(8)))
            before, others = lease.server, loads(dispatcher, without=lease)
            server = dispatcher.route(lease.id, None, prefixes)
            if server != before:
                moves += 1
                assert len(caches[server] & set(prefixes)) > len(caches[before] & set(prefixes))
                assert server not in draining
                assert others[server] <= 1.25 * min(load for key, load in others.items() if key not in draining)
            caches[server].update(prefixes)
            assert dispatcher.route(lease.id) == server
        for lease in rng.sample([each for each in dispatcher.leases.values() if not each.finished], 2):
            finish(dispatcher, lease)
        if rng.random() < 0.05:
            update(pool, turn)
            caches.clear()
        if turn == 70:
            pool.drain(0, True)
            draining.add(0)
    assert moves


def prefills(routing, seed):
    """How often a server computes a document, when 100 documents have 6 rows each, in a random order."""
    rng, dispatcher, cached = random.Random(seed), make_dispatcher(8, 128, routing), set()
    documents = rng.sample(list(range(100)) * 6, 600)
    while documents:
        for lease in dispatcher.lease()[: len(documents)]:
            document = documents.pop()
            cached.add((document, dispatcher.route(lease.id, None, prefix_hashes(prompt(0, document)))))
        finish(dispatcher, rng.choice([each for each in dispatcher.leases.values() if not each.finished]))
    return len(cached)


def test_rows_about_one_document_share_its_prefill():
    assert prefills("least_load", 0) < 0.6 * prefills("round_robin", 0)


@pytest.mark.parametrize(("servers", "each"), [(2, 1), (2, 2), (4, 8), (16, 32)])
def test_one_system_prompt_spreads_over_all_servers(servers, each):
    dispatcher = make_dispatcher(servers, servers * each)
    for step in range(3):
        leases = dispatcher.lease()
        for lease in leases:
            dispatcher.route(lease.id, None, prefix_hashes(prompt(0, lease.position)))
        found = loads(dispatcher).values()
        assert max(found) <= 1.25 * each and min(found) >= 0.75 * each
        assert step < 2 or set(found) == {each}  # by now the prompt is known to be common
        for lease in leases:
            finish(dispatcher, lease)
        update(dispatcher.server_pool, step + 1)


@pytest.mark.parametrize("event", [None, "update", "restart", "death", "drain", "avoid"])
def test_a_prefix_attracts_only_while_its_cache_lives_and_its_server_takes_work(event):
    dispatcher = make_dispatcher(3, 27)
    pool, (first, second, *_), prefixes = dispatcher.server_pool, dispatcher.lease(), prefix_hashes(prompt(0, 0))
    assert (dispatcher.route(first.id, None, prefixes), second.server) == (0, 1)
    if event == "update":
        update(pool, 1)
    if event in ("restart", "death"):
        pool.remove(0)
    if event == "restart":
        pool.add(0, "url0", 1000)
        update(pool, 0)
    if event == "drain":
        pool.drain(0, True)
    assert dispatcher.route(second.id, "url0" if event == "avoid" else None, prefixes) == (1 if event else 0)


def test_an_evaluation_spreads_its_system_prompt_and_keeps_a_document_together():
    dispatcher = make_dispatcher(4, 1)
    rows = [
        (document, dispatcher.route(None, None, prefix_hashes(prompt(0, document))))
        for document in range(100)
        for _ in range(4)
    ]
    assert all(80 <= count <= 120 for count in collections.Counter(server for _, server in rows).values())
    assert len(set(rows)) < 200  # taking turns would give 400


def test_the_oldest_prefixes_are_forgotten(monkeypatch):
    monkeypatch.setattr(prefix_affinity, "REMEMBERED", 3)
    affinity = PrefixAffinity(lambda server: server)
    for prefix in range(4):
        affinity.choose([prefix], "a", 0, lambda _: 0)
    assert [affinity.choose([prefix], "b", 0, lambda _: 0) for prefix in (3, 0)] == ["a", "b"]


@pytest.mark.parametrize(
    ("routing", "length", "asks"), [("least_load", 600, 1), ("least_load", 9, 0), ("round_robin", 600, 0)]
)
def test_a_group_asks_the_manager_once_and_only_for_a_long_prompt(routing, length, asks):
    calls, ids = [], list(range(length))

    async def arequest(manager, command, args, *_):
        calls.append(args)
        return {"url": "cached"}

    async def group():
        settings = SimpleNamespace(rollout=SimpleNamespace(routing=routing))
        worker = SimpleNamespace(settings=settings, peers=SimpleNamespace(arequest=arequest), _server=lambda url: url)
        route = RolloutWorker._router(worker, "x-0", "leased")
        return [*await asyncio.gather(route(ids, None), route(ids, None)), await route(ids + [1] * 999, None)]

    assert asyncio.run(group()) == ["cached" if asks else "leased"] * 3
    assert calls == [{"lease": "x-0", "avoid": None, "prefixes": prefix_hashes(ids)}] * asks


def test_the_library_s_client_follows_a_prefix_until_the_weights_change():
    async def choices():
        directory = ServerDirectory(lambda: ["127.0.0.1:1", "127.0.0.1:2"], lambda url: ServerClient(url, None, 1))
        first, second = await directory.discover()
        directory.loads.update({first: 8, second: 8})
        assert directory.choose("a", prompt(0, 0)) is first
        directory.loads[first] += 2
        assert directory.choose("b", prompt(0, 0)) is first and directory.choose("c", prompt(1, 0)) is second
        await first.relabel(1)
        assert directory.choose("d", prompt(0, 0)) is second

    asyncio.run(choices())
