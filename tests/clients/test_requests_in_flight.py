import asyncio
import random

import pytest

from realsys import LLMRequest, RealsysError, make_client
from realsys.clients.slots import Slots
from support.control import until
from support.serving import Served


def ask(client, count):
    async def all_at_once():
        requests = (LLMRequest(input_ids=[5], gconfig={"max_new_tokens": 2, "ignore_eos": True}) for _ in range(count))
        return await asyncio.gather(*map(client.agenerate, requests), return_exceptions=True)

    return client._background.submit(all_at_once())


def test_a_server_gets_twice_what_it_decodes_and_the_others_wait():
    with Served(engine={"max_running": 10}) as server, make_client("builtin", server.url) as client:
        server.allow(0)
        answers = ask(client, 100)
        (slots,) = until(lambda: [each.slots for each in client._known_servers.servers.values()])
        until(lambda: (len(server.engine.waiting), len(slots._waiting)) == (20, 80))
        server.allow()
        assert [len(each.output_tokens) for each in answers.result(100)] == [2] * 100


def test_the_queue_for_a_silent_server_fails_with_those_in_flight():
    with Served(engine={"max_running": 1}) as server, make_client("builtin", server.url, timeout=0.5) as client:
        client.wait_until_servers_ready(100)
        (remote,), sent = client._known_servers.servers.values(), []

        async def silence(partial, budget):
            sent.append(partial)
            await asyncio.Event().wait()

        remote._stream = silence
        assert all(isinstance(each, RealsysError) for each in ask(client, 200).result(100))
        assert 16 <= len(sent) < 100


@pytest.mark.parametrize("seed", range(30))
def test_no_slot_is_lost_or_shared_under_cancellation_and_resizing(seed):
    async def play():
        rng, slots, inside, tasks = random.Random(seed), Slots(2), [], []

        async def use(number):
            async with slots:
                inside.append(number)
                try:
                    assert len(inside) <= 4
                    for _ in range(rng.randint(1, 9)):
                        await asyncio.sleep(0)
                finally:
                    inside.remove(number)

        for number in range(100):
            tasks.append(asyncio.create_task(use(number)))
            slots.resize(rng.randint(1, 4))
            if rng.random() < 0.3:
                rng.choice(tasks).cancel()
            await asyncio.sleep(0)
        ended = await asyncio.wait_for(asyncio.gather(*tasks, return_exceptions=True), 60)
        assert not any(isinstance(each, Exception) for each in ended)
        assert slots._taken == 0

    asyncio.run(play())
