"""Named models, served in this process: their numbers against plain transformers, and calls that outlast a server."""

import asyncio
import contextlib
import itertools
import random
import threading

import pytest
import torch
import transformers
from aiohttp import web

from realsys.clients.messages import inline
from realsys.clients.named_models import NamedModelClients
from realsys.config import RunConfig
from realsys.config.plan import Plan
from realsys.memory.entry_points import plan_evaluation
from realsys.models.named import ModelCallFailed, ModelUnavailable, UnknownModel
from realsys.models.source import find_model
from realsys.rewards.inspection import needed_columns
from realsys.rollout.distillation import add_teacher_logprobs
from realsys.rollout.episode import Episode, Sample, Timed
from realsys.rollout.group import Group, run_group
from realsys.rollout.outages import Outage
from realsys.rollout.scoring import GroupScorer
from realsys.rollout.workflows.single_turn import SingleTurn
from realsys.runs.offline_models import serve_named_models
from realsys.serving.api.http import HttpServer, Refusal, bind
from realsys.serving.engine import Engine
from realsys.serving.engine.sequence import Sequence
from support.chat import Scripted
from support.serving import Served, save_seeing_model
from support.simulated_cuda import real_or_simulated
from support.tiny import WORDS, make_model, make_tokenizer, plain_logprobs, save_model, save_score_model

KEY = "the-runs-key"


def config(models, **settings):
    base = {"model": "m", "dtype": "float32", "data": {"train": "t"}, "reward": "exact_match"}
    return RunConfig.model_validate(base | {"models": models} | settings)


@contextlib.contextmanager
def clients(run, urls=None):
    async def find(name, index):
        return urls[name]

    with contextlib.closing(NamedModelClients(run, find, KEY)) as made:
        yield made.models


@contextlib.contextmanager
def served(**folders):
    """The client of these models, with a thread that steps their servers."""
    run, woken, ending = config(folders), threading.Event(), threading.Event()
    plan: Plan = plan_evaluation(run, next(iter(folders.values())), 8, False, folders).plan

    def step():
        while woken.wait() and not ending.is_set():
            woken.clear()
            while any([poll() for poll in polls]):  # noqa: C419 - every server gets its turn
                pass

    with contextlib.ExitStack() as owned:
        urls, polls = serve_named_models(run, folders, plan, KEY, woken.set, owned)
        (thread := threading.Thread(target=step)).start()
        for callback in (thread.join, woken.set, ending.set):
            owned.callback(callback)
        yield owned.enter_context(clients(run, urls))


def sample(prompt, output, mask=None, images=()):
    count = len(output)
    return Sample(prompt, output, mask or [1] * count, [0.0] * count, [0] * count, "stop", images=list(images))


def words(rng, most):
    return [rng.randrange(2, len(WORDS)) for _ in range(rng.randint(1, most))]


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folders = {"teacher": save_model(tmp_path_factory.mktemp("teacher"), seed=1)}
    for name, kind, pad in (("unpadded", "llama", None), ("padded", "llama", 0), ("encoder", "bert", 1)):
        folders[name] = save_score_model(tmp_path_factory.mktemp(name), kind, pad)
    with served(**folders) as found:
        yield found, folders


@torch.no_grad()
def test_a_teachers_logprobs_are_those_of_transformers_and_what_it_cannot_score_is_left_out(models):
    rng, teacher = random.Random(0), make_model(seed=1)
    outputs = [words(rng, 12) for _ in range(6)]
    samples = [sample([5, 6, 7], each, [rng.randint(0, 1) for _ in each]) for each in [*outputs, outputs[0]]]
    episodes = [Episode([each]) for each in samples] + [Episode([sample([9], [4]), sample([9, 8], [4, 3])])]
    group = Group([*episodes, Episode([sample([5] * 100, [6] * 29)])], [])
    asyncio.run(add_teacher_logprobs(group, models[0]["teacher"]))
    assert group.episodes == episodes and "don't fit the context of 128" in group.problems[0]
    for each in (each for episode in episodes for each in episode.samples):
        expected = plain_logprobs(teacher, each.prompt_ids, each.output_ids) * torch.tensor(each.loss_mask)
        assert each.per_token["teacher_logprobs"] == pytest.approx(expected.tolist(), abs=1e-4)


@pytest.mark.parametrize("architecture", ["llama", "partly-sliding", "capped", "gpt2", "plain"])
@torch.no_grad()
def test_prompts_that_begin_alike_are_scored_in_one_pass_as_each_is_alone(architecture):
    rng, engine, plain = random.Random(1), Engine(make_model(architecture)), make_model(architecture)
    prompts = [words(rng, 20), [7], words(rng, 20)]
    pairs = [(rng.choice(prompts), words(rng, 9)) for _ in range(12)]
    sequences = [Sequence(prompt + output, 0, score_prompt=True, score_from=len(prompt)) for prompt, output in pairs]
    passes = []
    engine._model_version.model.get_input_embeddings().register_forward_hook(lambda *_: passes.append(1))
    engine.waiting.extend(sequences)
    while engine.busy:
        engine.step()
    assert len(passes) == (len(prompts) if engine.batched else len(pairs))
    for sequence, (prompt, output) in zip(sequences, pairs, strict=True):
        expected = plain_logprobs(plain, prompt, output).tolist()
        assert sequence.prompt_logprobs[len(prompt) - 1 :] == pytest.approx(expected, abs=1e-4)


def test_a_teacher_and_a_score_head_give_the_same_numbers_on_a_gpu(models):
    (on_cpu, folders), ids, texts = models, [[5, 6, 7, 8, 9], [5, 6, 7, 3], [5, 6, 7, 4, 4, 4]], ["a b c", "d"]
    expected = [*itertools.chain(*on_cpu["teacher"].logprobs(ids, 3)), *on_cpu["unpadded"].score(texts)]
    with real_or_simulated(), served(teacher=folders["teacher"], unpadded=folders["unpadded"]) as on_gpu:
        found = [*itertools.chain(*on_gpu["teacher"].logprobs(ids, 3)), *on_gpu["unpadded"].score(texts)]
        assert torch.cuda.memory_allocated() > 0
    assert found == pytest.approx(expected, abs=1e-4)


@torch.no_grad()
def test_a_teacher_may_be_an_adapter(models, tmp_path):
    import peft

    base = transformers.AutoModelForCausalLM.from_pretrained(models[1]["teacher"])
    adapted = peft.get_peft_model(base, peft.LoraConfig(target_modules="all-linear", init_lora_weights=False))
    adapted.save_pretrained(tmp_path)
    with served(teacher=find_model(str(tmp_path))) as found:
        logprobs = found["teacher"].logprobs([5, 6, 7, 8])
    assert logprobs == pytest.approx(plain_logprobs(adapted, [5], [6, 7, 8]).tolist(), abs=1e-4)
    assert logprobs != pytest.approx(models[0]["teacher"].logprobs([5, 6, 7, 8]), abs=1e-2)


@torch.no_grad()
def test_a_teacher_sees_a_samples_image(tmp_path):
    from PIL import Image

    folder, picture = save_seeing_model(tmp_path), Image.effect_noise((32, 32), 90).convert("RGB")
    inputs = transformers.AutoProcessor.from_pretrained(folder)(text="<image>hi", images=[picture], return_tensors="pt")
    prompt, output = inputs["input_ids"][0].tolist(), [40, 41, 42]
    plain = transformers.AutoModelForImageTextToText.from_pretrained(folder)
    logits = plain(torch.tensor([prompt + output]), pixel_values=inputs["pixel_values"]).logits[0, len(prompt) - 1 : -1]
    group = Group([Episode([seen := sample(prompt, output, images=[inline(picture)])])], [])
    with served(teacher=folder) as found:
        asyncio.run(add_teacher_logprobs(group, found["teacher"]))
    expected = logits.log_softmax(-1)[range(3), output].tolist()
    assert seen.per_token["teacher_logprobs"] == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize("name", ["unpadded", "padded", "encoder"])
@torch.no_grad()
def test_a_score_head_in_batches_agrees_with_transformers_one_at_a_time(models, name):
    rng, tokenizer, model = random.Random(2), make_tokenizer(), models[0][name]
    plain = transformers.AutoModelForSequenceClassification.from_pretrained(models[1][name])
    texts = [" ".join(WORDS[each] for each in words(rng, 30)) for _ in range(12)] + ["a b <eos>", "c <unk>"]
    expected = [plain(torch.tensor([tokenizer.encode(text)])).logits.item() for text in [*texts, "user a assistant b"]]
    chat = [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}]
    assert [*model.score(texts), model.score(chat)] == pytest.approx(expected, abs=1e-4)
    with pytest.raises(ModelCallFailed, match="129 tokens don't fit the context of 128"):
        model.score("a " * 129)


def test_a_judge_is_greedy_and_a_wrong_call_says_what_is_wrong(models):
    found, tokenizer = models[0], make_tokenizer()
    ids = torch.tensor([tokenizer.encode("user a b assistant")])
    expected = tokenizer.decode(make_model(seed=1).generate(ids, max_new_tokens=5)[0, 4:], skip_special_tokens=True)
    replies = found["teacher"].chat(["a b", [{"role": "user", "content": "a b"}]], max_new_tokens=5)
    replies.append(found["teacher"].generate("user a b assistant", max_new_tokens=5))
    assert [each.text for each in replies] == [expected] * 3
    with pytest.raises(UnknownModel, match="did you mean 'teacher'"):
        found["techer"]
    for call, message in [
        (lambda: found["teacher"].chat("a " * 200), r"models\.teacher: .* fit the context of 128"),
        (lambda: found["teacher"].chat("a", temprature=1), "did you mean 'temperature'"),
        (lambda: found["teacher"].score("a"), "needs a model with a score head"),
        (lambda: found["padded"].score([{"role": "user", "content": [{"type": "image"}]}]), "takes only text"),
        (lambda: found["padded"].chat("a"), "offers only `score`"),
    ]:
        with pytest.raises(ModelCallFailed, match=message):
            call()


class Echo:
    """An OpenAI-compatible server whose answer is the question. It is down until it has refused so many requests."""

    def __init__(self):
        self.refusals, self.keys, self._http = 0, set(), HttpServer(bind("127.0.0.1", 0, None), None)
        self._http.start({"GET /v1/models": self._models, "POST /v1/chat/completions": self._chat})
        self.url, self.close = self._http.url, self._http.close

    async def _models(self, request):
        return {"data": [{"id": "echo"}]}

    async def _chat(self, request):
        self.keys.add(request.headers.get("Authorization"))
        if self.refusals:
            self.refusals -= 1
            raise Refusal(503, "restarting")
        if (text := (await request.json())["messages"][-1]["content"]) == "poison":
            return web.Response(status=500)
        return {"choices": [{"message": {"content": text}, "finish_reason": "stop"}]}


@pytest.fixture
def echo():
    with contextlib.closing(Echo()) as server:
        yield server


def test_a_server_at_a_url_gets_only_its_own_key_and_its_thoughts_are_kept_apart(echo):
    with clients(config({"open": {"url": echo.url}, "closed": {"url": f"{echo.url}/v1", "api_key": "own"}})) as found:
        reply = found["open"].chat("<think>no</think> yes")
        assert (reply.text, "no" in reply.thoughts) == ("yes", True)
        with pytest.raises(ModelCallFailed, match="ended within its thoughts"):
            found["closed"].chat("<think>no")
        with pytest.raises(ModelCallFailed, match="answered 500") as caught:
            found["closed"].chat("poison")
    assert not isinstance(caught.value, ModelUnavailable) and echo.keys == {None, "Bearer own"}


@pytest.mark.parametrize("owner", ["realsys", "vllm"])
@torch.no_grad()
def test_a_teacher_at_a_url_is_asked_in_its_dialect_and_an_outage_gives_no_row_up(owner):
    group = Group([Episode([scored := sample([5, 6], [7, 8, 9])])], [])
    with Served(key="own") as server:
        run = config({"teacher": {"url": server.url, "api_key": "own"}}, rollout={"outage_timeout": 0.05})
        made = NamedModelClients(run, pytest.fail, KEY)
        made.clients["teacher"]._card = {"id": "m", "owned_by": owner}
        asyncio.run(add_teacher_logprobs(group, made.models["teacher"]))
    expected = plain_logprobs(make_model(), [5, 6], [7, 8, 9]).tolist()
    assert scored.per_token["teacher_logprobs"] == pytest.approx(expected, abs=1e-4)
    with contextlib.closing(made), pytest.raises(Outage, match=r"models\.teacher: it has been down .*outage_timeout"):
        asyncio.run(add_teacher_logprobs(group, made.models["teacher"]))


REWARDS = """
import time
from concurrent.futures import ThreadPoolExecutor

def in_threads(completions, models):
    return [float(reply.text) for reply in ThreadPoolExecutor().map(models["judge"].chat, completions)]

async def awaited(solution_str, **kwargs):
    return float((await kwargs["models"]["judge"].achat(solution_str)).text)

def with_environments(completions, environments, models):
    return [float(reply.text) for reply in models["judge"].chat(completions)]

def hangs(completions, models):
    models["judge"].chat("1")
    time.sleep(600)
"""


class Judged(SingleTurn):
    async def arun_episode(self, engine, data):
        await engine.models["judge"].achat("1")
        return await super().arun_episode(engine, data)


class WithEnvironment(SingleTurn):
    async def arun_episode(self, engine, data):
        episode = await super().arun_episode(engine, data)
        episode.environment = "live"
        return episode


@pytest.mark.parametrize(
    ("reward", "workflow"),
    [("in_threads", SingleTurn), ("awaited", Judged), ("with_environments", WithEnvironment), ("hangs", SingleTurn)],
)
def test_waiting_for_a_judge_uses_up_no_timeout(echo, tmp_path, reward, workflow):
    """The pauses between so many refusals add up to over twice the timeout."""
    (tmp_path / "rewards.py").write_text(REWARDS)
    settings = {"reward": f"{tmp_path}/rewards.py:{reward}", "rollout": {"reward_timeout": 0.5}}
    run = config({"judge": {"url": echo.url}}, run_dir=str(tmp_path), **settings)

    async def group(found):
        engines = [Scripted("3"), Scripted("4")]
        for engine in engines:
            engine._given_context.models = found

        def go_down():
            echo.refusals = 0 if reward == "hangs" else 12

        go_down() if workflow is Judged else None
        with contextlib.closing(GroupScorer(run, models=found)) as scorer:
            await scorer.start()
            return await run_group(Timed(workflow(), 0.5), scorer, {"prompt": "a"}, engines, go_down)

    with clients(run) as found:
        result = asyncio.run(group(found))
    if reward == "hangs":
        assert not result.episodes and "took over 0.5 s (rollout.reward_timeout)" in result.problems[0]
    else:
        assert (result.problems, [each.reward for each in result.episodes], echo.refusals) == ([], [3, 4], 0)


def test_models_is_a_column_only_in_a_run_without_named_models():
    rewards = config({}, reward={"path": "reward_model", "args": {"model": "rm"}}).reward
    assert needed_columns(rewards, has_models=True) == []
    assert needed_columns(rewards) == [("the reward reward_model", ["models"])]
