import asyncio
import json
import random
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch

from realsys import Episode, LLMRequest, RealsysError, RolloutEngine, Sample, make_client
from realsys.dispatch.gate import Limits
from realsys.rollout.buffer import RolloutBuffer
from realsys.rollout.group import Group
from support.control import Pythons, alive, until
from support.serving import agree
from support.tiny import make_model, save_model

SAMPLING = {"max_new_tokens": 5, "ignore_eos": True}


class Echo:
    """The reward is the row's number."""

    async def arun_episode(self, engine, data):
        reply = await engine.agenerate(LLMRequest(input_ids=[5] * (1 + data["n"] % 3), gconfig=engine.gconfig))
        await asyncio.sleep(data.get("sleep", 0))
        return None if data.get("reject") else Episode([Sample.from_response(reply)], data["n"] / data.get("by", 1))


@pytest.fixture
def client(server):
    with make_client("builtin", server.url) as made:
        yield made


@pytest.fixture
def engine(client):
    with RolloutEngine(client, 2, 1, group_size=2, gconfig=SAMPLING, pad_token_id=31, timeout=1.5) as made:
        yield made


def test_a_batch_is_padded_and_lines_up_with_the_model(engine):
    batch = engine.rollout_batch([{"n": 2, "sleep": 0.1}, {"n": 1, "reject": True}, {"n": 3}], Echo())
    assert (batch["rewards"].tolist(), batch["groups"].tolist()) == ([2, 2, 3, 3], [0, 0, 2, 2])
    assert batch["attention_mask"].sum(1).tolist() == [8, 8, 6, 6]
    assert (batch["input_ids"][~batch["attention_mask"]] == 31).all()
    assert torch.equal(batch["versions"], batch["loss_mask"].long() - 1)
    for ids, mask, logprobs, size in zip(
        batch["input_ids"], batch["loss_mask"], batch["logprobs"], (3, 3, 1, 1), strict=True
    ):
        assert agree(logprobs[mask].tolist(), make_model(), ids[:size].tolist(), ids[mask].tolist())


def test_the_gate_closes_and_an_update_opens_it(engine, server, tmp_path):
    assert engine.get_capacity() == 4
    for n in range(8):
        engine.submit({"n": n}, Echo())
    assert engine.get_capacity() == 0
    assert sorted(engine.wait(4)["rewards"].tolist()) == [0, 0, 1, 1, 2, 2, 3, 3]
    with pytest.raises(TimeoutError, match="update_weights"):
        engine.wait(2)
    assert engine.update_weights(save_model(tmp_path, seed=1)).result() == engine.get_version() == 1
    assert engine.wait(2)["versions"].max() == 1
    engine.set_version(7)
    assert (engine.wait(2)["versions"].max(), server.engine.version) == (7, 7)
    with pytest.raises(TimeoutError, match="submit more"):
        engine.wait(1, timeout=0.1)


def test_an_update_sends_the_weights_as_they_were_at_the_call(engine, server):
    model = make_model(seed=1)
    future = engine.update_weights(model)
    model.model.norm.weight.data.zero_()
    assert (future.result(), server.serves(make_model(seed=1))) == (1, True)
    with pytest.raises(RealsysError, match="no folder"):
        engine.update_weights("nowhere").result()
    assert engine.get_version() == 1


def test_a_paused_engine_starts_nothing(engine, server):
    engine.pause()
    engine.submit({"n": 1}, Echo())
    with pytest.raises(TimeoutError, match="paused"):
        engine.wait(1, timeout=0.2)
    assert server.engine.generated == 0
    engine.resume()
    assert engine.wait(1)["rewards"].tolist() == [1, 1]


def test_prepare_batch_keeps_the_bound_with_stragglers_and_a_filter(engine):
    rows = [{"n": n, "sleep": 0.3 * (n == 2), "reject": n == 3} for n in range(9)]
    loader, model, seen = torch.utils.data.DataLoader(rows, 4, collate_fn=list), make_model(), []
    engine.set_version(100)
    for step in range(101, 109):
        batch = engine.prepare_batch(loader, Echo(), lambda episodes: episodes[0].reward != 4)
        assert step - 2 <= batch["versions"][batch["loss_mask"]].min() <= step - 1
        seen += batch["rewards"][::2].tolist()
        engine.update_weights(model)
    assert (len(seen), set(seen)) == (16, {0, 1, 2, 5, 6, 7, 8})
    assert max(map(seen.count, seen)) <= 3


@pytest.mark.parametrize(
    ("row", "word"),
    [
        ({"by": 0}, "ZeroDivisionError"),
        ({"by": float("nan")}, "finite"),
        ({"sleep": 60}, "neither generated nor ended"),
    ],
)
def test_a_failure_is_left_out_and_not_scored(client, row, word):
    with RolloutEngine(client, 2, gconfig=SAMPLING, timeout=0.2) as engine:
        for data in ({"n": 1} | row, {"n": 2}):
            engine.submit(data, Echo())
        with pytest.raises(RealsysError, match=word):
            engine.wait(2, timeout=60)
        assert engine.wait(1)["rewards"].tolist() == [2]


def test_the_episode_timeout_is_suspended_during_generation(client, server):
    with RolloutEngine(client, 1, gconfig=SAMPLING, timeout=0.1) as engine:
        server.allow(0)
        engine.submit({"n": 1}, Echo())
        with pytest.raises(TimeoutError, match="1 run"):
            engine.wait(1, timeout=0.6)
        server.allow()
        assert (len(engine.wait(1)["rewards"]), server.engine.generated) == (1, 5)


def test_bad_arguments_and_endless_waits_give_clear_errors(engine):
    with pytest.raises(ValueError, match="arun_episode"):
        engine.submit({}, Echo)
    with pytest.raises(ValueError, match="collate_fn"):
        engine.prepare_batch(torch.utils.data.DataLoader([{"n": 1}] * 4, 2), Echo())
    with pytest.raises(RealsysError, match="no more rows"):
        engine.prepare_batch([], Echo())
    with pytest.raises(RealsysError, match="rejected"):
        engine.prepare_batch([{"n": 1}], Echo(), lambda episodes: False)


class Does:
    def __init__(self, action):
        self.action = action

    async def arun_episode(self, engine, data):
        (result,) = await asyncio.gather(asyncio.to_thread(self.action)) if data["aside"] else [self.action()]
        return result


@pytest.mark.parametrize("aside", [False, True])
@pytest.mark.parametrize(
    ("action", "word"),
    [
        (lambda: {}["typo"], "typo"),
        (lambda: None, "rejected"),
        (sys.exit, "exit"),
        (lambda: Episode([Sample([5] * 200, [], [], [], [], "length")], 0), "fill the context"),
        (lambda: Episode(["text"], 0), "should return"),
    ],
)
def test_a_workflow_that_fails_at_once_ends_the_wait(engine, action, word, aside):
    with pytest.raises(RealsysError, match=word):
        engine.prepare_batch([{"aside": aside}] * 20, Does(action))


def test_values_of_masked_tokens_are_ignored(engine):
    sample = Sample([5], [6, 7], [1, 0], [-0.5, None], [0, None], "stop")
    batch = engine.rollout_batch([{"aside": False}], Does(lambda: Episode([sample], 1)))
    assert (batch["logprobs"][0].tolist(), batch["versions"][0].tolist()) == ([0, -0.5, 0], [-1, 0, -1])


def test_destroy_ends_the_requests(engine, server):
    server.allow(1)
    engine.submit({"n": 1}, Echo())
    until(lambda: server.engine.running)
    engine.destroy()
    until(lambda: not server.engine.running and not server.engine.waiting)
    with pytest.raises(RealsysError, match="closed"):
        engine.wait(1)


@pytest.mark.parametrize("seed", range(100))
def test_however_groups_are_taken_none_is_too_old_lost_or_taken_twice(seed):
    rng = random.Random(seed)
    size, staleness, regular = rng.randint(1, 4), rng.randint(0, 3), seed % 2
    buffer, running, taken, starts = RolloutBuffer(Limits(size, staleness, rng.randint(1, 12))), [], [], 0
    for number in range(24 * size):
        buffer.add(number, None)
    while len(taken) < 24 * size:
        running += [(entry, buffer.version) for entry in buffer.admit()]
        assert len(running) <= buffer.limits.max_concurrent
        if running and rng.random() < 0.7:
            entry, version = running.pop(rng.randrange(len(running)))
            buffer.hand_in(entry, Group([Episode([Sample([1], [1], [1], [0.0], [version], "stop")], entry.data)], []))
            starts += 1
        elif groups := buffer.take(size if regular else min(rng.randint(1, size), 24 * size - len(taken)), None):
            assert all(group[0].samples[0].versions[0] >= buffer.version - staleness for group in groups)
            taken += [group[0].reward for group in groups]
            buffer.version += 1
    assert sorted(taken) == list(range(24 * size))
    assert starts == len(taken) or not regular


RANK = """
import json, sys, torch.distributed as dist, realsys
dist.init_process_group("gloo", init_method=sys.argv[1], rank=int(sys.argv[2]), world_size=2)
engine = realsys.RolloutEngine(realsys.make_client("builtin", sys.argv[3]), 8, 2, max_concurrent=100)
print(json.dumps(engine.get_capacity()))
"""


def test_each_rank_takes_its_share(server, tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    argv = [[sys.executable, "-c", RANK, (tmp_path / "store").as_uri(), str(rank), server.url] for rank in range(2)]
    ranks = [subprocess.Popen(each, stdout=subprocess.PIPE) for each in argv]
    assert [json.loads(rank.communicate(timeout=100)[0].splitlines()[-1]) for rank in ranks] == [12, 12]


@pytest.mark.slow
def test_the_example_trains(server, tmp_path):
    example = Path(__file__).parents[2] / "examples" / "own_loop.py"
    assert len(example.read_text().splitlines()) < 100
    (tmp_path / "rows.jsonl").write_text(
        "".join(json.dumps({"prompt": f"{x} ?", "answer": "e"}) + "\n" for x in "abcd")
    )
    argv = [sys.executable, example, "--model", save_model(tmp_path / "model", spread=0.05), "--server", server.url]
    argv += ["--data", tmp_path / "rows.jsonl", "--lr", "1e-2", "--steps", "40"]
    output = subprocess.run(argv, capture_output=True, text=True, timeout=200)
    assert output.returncode == 0, output.stderr
    rewards = [float(line.split()[-1]) for line in output.stdout.splitlines() if line.startswith("step")]
    assert sum(rewards[-3:]) / 3 > sum(rewards[:3]) / 3 + 0.3


class Judged(Echo):
    """Its judge goes away at row 2, for `seconds`."""

    def __init__(self, seconds):
        self.seconds, self.back = seconds, None

    async def arun_episode(self, engine, data):
        if data["n"] == 2 and not self.back:
            self.back = time.monotonic() + self.seconds
        if self.back and time.monotonic() < self.back:
            raise RuntimeError("the judge is away")
        return await super().arun_episode(engine, data)


def test_an_outage_is_waited_for_and_costs_no_row(client):
    rows = [{"n": n} for n in range(4)]
    with RolloutEngine(client, 4, gconfig=SAMPLING, max_concurrent=1) as engine:
        assert engine.rollout_batch(rows, Judged(2))["rewards"].tolist() == [0, 1, 2, 3]
    with RolloutEngine(client, 4, gconfig=SAMPLING, max_concurrent=1, outage_timeout=0.3) as engine:
        workflow = Judged(1000)
        for row in rows:
            engine.submit(row, workflow)
        with pytest.raises(RealsysError, match="outage_timeout"):
            engine.wait(4)
        workflow.back = 1
        assert engine.wait(4)["rewards"].tolist() == [0, 1, 2, 3]


OWNER = """
import sys, realsys
from realsys.rollout.workflows.agent import Agent
from support.tiny import make_tokenizer

agent = Agent(command=["sh", "-c", "sleep 300 & echo $$ $! > pids.tmp; mv pids.tmp pids; wait"], cwd=sys.argv[2])
engine = realsys.RolloutEngine(realsys.make_client("builtin", sys.argv[1]), 1, tokenizer=make_tokenizer())
engine.rollout_batch([{}], agent)
"""


def test_an_agent_program_and_its_child_end_when_the_engines_process_is_killed(server, tmp_path):
    with Pythons() as python:
        owner = python("-c", OWNER, server.url, tmp_path)
        until(lambda: (tmp_path / "pids").exists() or owner.poll() is not None)
        assert owner.poll() is None, owner.stderr.read()
        pids = [int(pid) for pid in (tmp_path / "pids").read_text().split()]
        assert len(pids) == 2 and all(map(alive, pids))
        owner.kill()
        until(lambda: not any(map(alive, pids)))
