"""The loss uses the distribution that sampled: real requests to the built-in server, and then a real step."""

import asyncio
import collections
import contextlib
import random
import string
import threading
import types

import pytest
import torch
import transformers

from realsys import Episode, LLMRequest, LLMResponse, Sample, Sampling, config
from realsys.clients.builtin import BuiltinServer
from realsys.clients.connection import Connections
from realsys.errors import ConfigError
from realsys.models.head import Head
from realsys.rewards.rounding import without_rounding
from realsys.rollout.episode_engine import EpisodeEngine
from realsys.rollout.group import run_group
from realsys.rollout.shaping import shaped_spans
from realsys.serving.api.http import HttpServer, bind
from realsys.serving.standalone import Standalone
from realsys.training.logprobs import chosen_logprobs
from realsys.training.losses import kl_estimate
from realsys.training.policy import Policy
from realsys.training.shaped_logprobs import shaped_logprobs
from realsys.training.shaping import Shaping
from realsys.training.trainer import Trainer
from support.chat import merging_tokenizer
from support.simulated_cuda import real_or_simulated, simulate
from support.tiny import ARCHITECTURES
from support.training import flat, gradient, make_engine, make_trainer, rough_groups, step

SIZE, TEMPERATURE = 600, 0.8
CPU = torch.device("cpu")
PENALTIES = {"repetition_penalty": 1.4, "frequency_penalty": 0.5, "presence_penalty": 0.3}
SETTINGS = {
    "top-p": {"top_p": 0.7},
    "a mask too large to list": {"top_p": 0.99},
    "top-k and min-p": {"top_k": 20, "min_p": 0.2},
    "penalties": PENALTIES,
    "a least length": {"min_new_tokens": 4, "stop_token_ids": list(range(1, 200))},
    "a regex": {"regex": "[a-m]{9}"},
    "all at once": {"regex": "[a-m]{9}", "top_p": 0.9, "min_new_tokens": 2} | PENALTIES,
}


def save(folder, architecture):
    kind, sizes = ARCHITECTURES[architecture]
    sizes = sizes | {"vocab_size": SIZE, "eos_token_id": 0, "bos_token_id": None, "initializer_range": 0.15}
    torch.manual_seed(0)
    transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(kind, **sizes)).save_pretrained(
        folder
    )
    merging_tokenizer().save_pretrained(folder)
    return str(folder)


@contextlib.contextmanager
def serving(folder):
    engine, http = make_engine(folder), HttpServer(bind("127.0.0.1", 0, "key"), "key")
    server = Standalone(engine, merging_tokenizer(), http, "tiny")
    (thread := threading.Thread(target=server.run, daemon=True)).start()
    yield http.url, "key", engine.context
    server.stop()
    thread.join()


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    with contextlib.ExitStack() as stack:
        found = {}
        for architecture in ("llama", "plain"):
            folder = save(tmp_path_factory.mktemp(architecture), architecture)
            run = config.RunConfig(model=folder, dtype="float32", data={"train": "-"}, reward="math")
            found[architecture] = run, stack.enter_context(serving(folder))
        yield found


class TwoTurns:
    """Joined by hand, as the manual shows, with the second turn's first token masked."""

    async def arun_episode(self, engine, row):
        first = await engine.agenerate(LLMRequest(input_ids=[40, 41, 42], gconfig=engine.gconfig))
        ids = first.input_tokens + first.output_tokens + [50, 51]
        second = await engine.agenerate(LLMRequest(input_ids=ids, gconfig=engine.gconfig))
        sample = Sample.from_response(first)
        sample.output_ids += [50, 51, *second.output_tokens]
        sample.loss_mask += [0, 0, 0] + [1] * (len(second.output_tokens) - 1)
        sample.logprobs += [0, 0, *second.output_logprobs]
        sample.versions += [0, 0, *second.output_versions]
        return Episode([sample], reward=sum(sample.output_ids) % 7, metrics={"first": len(first.output_tokens)})


def sample_group(run, address, sampling):
    async def play():
        url, key, context = address
        server = BuiltinServer(url, connections := Connections(key), 60, context)

        async def route(prompt, failed):
            return server

        try:
            engines = [EpisodeEngine(run, None, route, sampling, str(number)) for number in range(3)]
            return await run_group(TwoTurns(), None, {}, engines)
        finally:
            await connections.close()

    group = asyncio.run(play())
    assert len(group.episodes) == 3, group.problems
    return group.episodes


def reference_logprob(logits, before, answer, token, sampling):
    """One token, in float64, from the definitions."""
    logits, factor, shift = logits.double(), torch.ones(SIZE).double(), torch.zeros(SIZE).double()
    for seen in set(before):
        factor[seen] = sampling.repetition_penalty ** (-1 if logits[seen] > 0 else 1)
    for seen, count in collections.Counter(answer).items():
        shift[seen] = -sampling.frequency_penalty * count - sampling.presence_penalty
    if sampling.regex:  # it is never completed, and the tokenizer has no longer token of these letters
        letters = merging_tokenizer().convert_tokens_to_ids(list(string.ascii_lowercase[:13]))
        shift[[each for each in range(SIZE) if each not in letters]] = -torch.inf
    if len(answer) < sampling.min_new_tokens:
        shift[[0, *sampling.stop_token_ids]] = -torch.inf
    logits = (logits * factor + shift) / TEMPERATURE
    ranked, order = logits.softmax(-1).sort(descending=True)
    ranked = ranked[: sampling.top_k]
    count = (
        int((ranked.cumsum(0)[:-1] < sampling.top_p * ranked.sum()).sum()) + 1 if sampling.top_p < 1 else len(ranked)
    )
    count = min(count, int((ranked >= sampling.min_p * ranked[0]).sum()))
    return logits[token] - logits[order[:count]].logsumexp(0)


def reference(folder, episodes, sampling):
    """The log-probabilities of all trained tokens, and the gradient of Dr. GRPO's loss at a ratio of 1."""
    model, logprobs, loss = transformers.AutoModelForCausalLM.from_pretrained(folder), [], 0
    mean = sum(each.reward for each in episodes) / len(episodes)
    for episode in episodes:
        (sample,) = episode.samples
        logits = model(torch.tensor([sample.prompt_ids + sample.output_ids])).logits[0, 2:]
        for place in (place for place, trained in enumerate(sample.loss_mask) if trained):
            turn = 0 if place < episode.metrics["first"] else episode.metrics["first"] + 2
            before, answer = sample.prompt_ids + sample.output_ids[:place], sample.output_ids[turn:place]
            logprobs.append(reference_logprob(logits[place], before, answer, sample.output_ids[place], sampling))
            loss -= (episode.reward - mean) * logprobs[-1]
    (loss / len(logprobs)).backward()
    return torch.stack(logprobs).tolist(), flat(each.grad for each in model.parameters())


def train(folder, episodes, device=CPU, **settings):
    settings = config.TrainerConfig(advantage="dr_grpo", max_grad_norm=1e9, **settings)
    sources = {"train": Sampling(temperature=TEMPERATURE)}
    trainer = Trainer(Policy(folder, torch.float32, device, settings), settings, sources)
    return step(trainer, [episodes]), gradient(trainer.policy)


@pytest.mark.parametrize(("architecture", "name"), [*(("llama", name) for name in SETTINGS), ("plain", "all at once")])
def test_server_and_trainer_use_the_distribution_that_sampled(served, architecture, name, monkeypatch):
    monkeypatch.setattr("realsys.training.shaped_logprobs.chunk_rows", lambda *_: 17)  # chunks end inside turns
    monkeypatch.setattr("realsys.training.shaped_logprobs._SLICES", 4)
    run, address = served[architecture]
    sampling = Sampling(max_new_tokens=7, temperature=TEMPERATURE, **SETTINGS[name])
    episodes = sample_group(run, address, sampling)
    samples = [each.samples[0] for each in episodes]
    unlisted = [mask is None for each in samples for span in each.shaping for mask in span["masks"]]
    assert any(unlisted) == (name == "a mask too large to list")
    logprobs, expected = reference(run.model, episodes, sampling)
    recorded = [value for each in samples for value, kept in zip(each.logprobs, each.loss_mask, strict=True) if kept]
    assert recorded == pytest.approx(logprobs, abs=1e-4)
    metrics, found = train(run.model, episodes, kl_coef=0.1)
    assert metrics["sampling/sampling_logp_difference/mean"] < 1e-5
    assert abs(metrics["kl"]) < 1e-6  # both of its sides are the whole distribution
    assert (found - expected).norm() < 1e-4 * expected.norm()


def test_a_gpu_gives_the_same_step(served):
    run, address = served["llama"]
    sampling = Sampling(max_new_tokens=7, temperature=TEMPERATURE, **SETTINGS["all at once"])
    episodes = sample_group(run, address, sampling)
    episodes[0].samples[0].shaping[0]["masks"][1] = None
    _, expected = train(run.model, episodes)
    with real_or_simulated() as device:
        metrics, found = train(run.model, episodes, device)
    assert metrics["sampling/sampling_logp_difference/mean"] < 1e-4 and (found - expected).norm() < 1e-4 * found.norm()


def test_shaping_takes_no_more_memory_than_the_plain_head():
    """The memory plan has room for that."""
    tokens, vocabulary = 8192, 151936
    sample = Sample([1], [2] * tokens, [1] * tokens, [0.0] * tokens, [0] * tokens, "length")
    sampling = {"top_k": 2, "repetition_penalty": 1.1}
    sample.shaping = [{"start": 0, "length": tokens, "earlier": [], "sampling": sampling, "masks": [[2, 3]] * tokens}]
    with simulate(numbers=False) as card:
        head = torch.zeros(vocabulary, 64, dtype=torch.bfloat16, device="cuda")
        states, targets = head[:tokens].clone().requires_grad_(), torch.zeros(tokens, dtype=torch.long, device="cuda")
        chosen_logprobs(states, Head(head), targets, 1.0)[0].sum().backward()
        plain = card.peak
        card.reset_counts()
        shaping = Shaping([sample], types.SimpleNamespace(vocabulary=vocabulary, device=head.device))
        shaped_logprobs(states, Head(head), targets, 1.0, shaping)[0].sum().backward()
        assert plain / 4 < card.peak <= plain


def test_log_probabilities_from_before_truncation_give_the_same_step(served, monkeypatch):
    """As SGLang's are."""
    run, address = served["llama"]
    sampling = Sampling(max_new_tokens=7, temperature=TEMPERATURE, top_p=0.7)
    body = BuiltinServer._body
    monkeypatch.setattr(BuiltinServer, "_body", lambda *args: body(*args) | {"sampling_mask": False})
    episodes = sample_group(run, address, sampling)
    logprobs, expected = reference(run.model, episodes, sampling)
    assert episodes[0].samples[0].logprobs[0] < logprobs[0] - 0.3
    metrics, found = train(run.model, episodes)
    assert metrics["sampling/sampling_logp_difference/mean"] < 1e-5 and (found - expected).norm() < 1e-4 * found.norm()


def test_a_token_keeps_the_sampler_s_mask_when_newer_weights_would_truncate_it(served, tmp_path):
    run, address = served["llama"]
    episodes = sample_group(run, address, Sampling(max_new_tokens=1, temperature=TEMPERATURE, top_k=3))
    newer, expected = transformers.AutoModelForCausalLM.from_pretrained(save(tmp_path, "qwen2")), []
    for (sample,) in (each.samples for each in episodes):
        logits, (mask,) = newer(torch.tensor([sample.prompt_ids])).logits[0, -1], sample.shaping[0]["masks"]
        assert len(mask) == 3 and not set(mask) & set(logits.topk(3).indices.tolist())
        logprob = logits[sample.output_ids[0]] / TEMPERATURE - (logits[mask] / TEMPERATURE).logsumexp(0)
        expected.append(abs(logprob.item() - sample.logprobs[0]))
    metrics, _ = train(str(tmp_path), episodes, entropy_coef=0.1)
    assert metrics["sampling/sampling_logp_difference/mean"] == pytest.approx(sum(expected) / 3, abs=1e-5)


def test_each_token_is_traced_to_its_request_however_a_workflow_joins_and_masks_them():
    for seed in range(200):
        rng, answers, ids, logprobs, mask, origins = random.Random(seed), [], [], [], [], []
        for number in range(rng.randint(1, 4)):
            tokens = rng.choices(range(3), k=rng.randint(1, 9))
            masks = [[number, offset] for offset in range(len(tokens))]
            response = LLMResponse([], tokens, [-rng.random() for _ in tokens], sampling_mask=masks)
            answers.append((Sampling(top_k=2), response))
            for offset in range(rng.randint(0, 1), len(tokens) - rng.randint(0, 1)):
                ids.append(tokens[offset])
                mask.append(rng.random() < 0.8)
                logprobs.append(response.output_logprobs[offset] * mask[-1])
                origins += [(len(ids) - 1, [number, offset])] * mask[-1]
        spans = list(shaped_spans(ids, logprobs, mask, answers))
        assert [(span["start"] + n, each) for span in spans for n, each in enumerate(span["masks"])] == origins
        assert all(len(span["earlier"]) == span["masks"][0][1] for span in spans)
    with pytest.raises(ConfigError, match="did not return it"):
        list(shaped_spans([1], [-9.0], [1], answers))


@pytest.mark.parametrize("estimator", ["k1", "k2"])
def test_the_kl_term_has_the_gradient_of_the_kl_divergence(estimator):
    logits, reference = torch.randn(2, 9, generator=torch.Generator().manual_seed(0)).log_softmax(-1)
    logprobs = logits.requires_grad_().log_softmax(-1)
    (expected,) = torch.autograd.grad((logprobs.exp() * (logprobs - reference)).sum(), logits, retain_graph=True)
    (found,) = torch.autograd.grad(
        (logprobs.exp().detach() * kl_estimate(logprobs, reference, estimator)).sum(), logits
    )
    torch.testing.assert_close(found, expected)


def test_rounding_error_gives_no_advantage_but_small_real_differences_do(tiny_model):
    for same in ([0.1 + 0.2, 0.3], [0.1 + 0.2 - 0.3, 0], [torch.tensor(0.7).item(), 0.7], [1e9 / 3 * 3, 1e9 + 1e-7]):
        assert len(set(without_rounding(same))) == 1
    for apart in ([1e-9, 2e-9], [1e9, 1e9 + 1], [0.5, 0.50001], [-1, 1]):
        assert without_rounding(apart) == apart
    group = rough_groups(transformers.AutoModelForCausalLM.from_pretrained(tiny_model))[0]
    for episode, reward in zip(group, (0.1 + 0.2, 0.3, torch.tensor(0.3).item()), strict=True):
        episode.reward = reward
    assert step(make_trainer(tiny_model, normalize_advantages=True), [group])["grad_norm"] == 0
