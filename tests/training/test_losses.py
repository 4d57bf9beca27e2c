"""The terms and options of the loss, each against its formula on a plain transformers model."""

import dataclasses
import itertools
import random

import pytest
import torch

from realsys import config
from realsys.errors import ConfigError
from realsys.rollout.episode import Episode
from realsys.serving.engine.sequence import Sequence
from realsys.validation import validate
from support.runs import train
from support.tiny import make_model, plain_logprobs, save_model, write_task
from support.training import SOURCES, flat, generate, gradient, make_engine, make_trainer, mixed_groups, step

ADAM = {"lr": 0.02, "adam_betas": (0.8, 0.9), "adam_eps": 1e-3, "minibatches": 2}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("llama"))


def kept(values, sample):
    return torch.as_tensor(values)[torch.tensor(sample.loss_mask).bool()]


def logprobs(model, sample, episode):
    temperature = SOURCES[episode.source].temperature
    return kept(plain_logprobs(model, sample.prompt_ids, sample.output_ids, temperature), sample)


def rewarded(group, options):
    if options.get("algorithm") == "distill" or len(group) < 2:
        return torch.zeros(len(group))
    rewards = torch.tensor([float(episode.reward) for episode in group])
    for at, episode in enumerate(group if "overlong_tokens" in options else ()):
        longest = max(len(turn) for each in episode.samples for turn in "".join(map(str, each.loss_mask)).split("0"))
        rewards[at] -= min(1, max(0, (longest - (SOURCES[episode.source].max_new_tokens - 4)) / 4))
    return (rewards - rewards.mean()) / (rewards.std() + 1e-4)


def weight(log_ratios, level="token", mode="mask", low=0, high=5):
    ratios = log_ratios.exp()
    found = {"token": ratios, "sequence": ratios.prod(), "geometric": ratios.prod() ** (1 / len(ratios))}[level]
    return found.clamp(low, high) if mode == "truncate" else found * (low <= found) * (found <= high)


def by_formula(groups, options):
    """One step of two minibatches. Returns the mean loss, the last gradient, and each episode's mean advantage."""
    model, before, losses, advantages = make_model(), make_model().requires_grad_(False), [], {}
    adam, coef = torch.optim.Adam(model.parameters(), 0.02, (0.8, 0.9), 1e-3), options.get("distill", {}).get("coef", 0)
    coef = coef or options.get("algorithm") == "distill"
    for part in (groups[0::2], groups[1::2]):
        by_episode, budget = [], 0
        for episode, base in (pair for group in part for pair in zip(group, rewarded(group, options), strict=True)):
            tokens, own = [], []
            for sample in episode.samples:
                now, then = logprobs(model, sample, episode), logprobs(before, sample, episode)
                own.append(a := base + coef * (kept(sample.per_token["teacher_logprobs"], sample) - then))
                ratio = (now - then).exp()
                if options.get("algorithm") == "cispo":
                    term = -ratio.detach().clamp(1 - options.get("clip", 1), 1 + options.get("clip_high", 4)) * a * now
                else:
                    term = -torch.min(a * ratio, a * ratio.clamp(0.8, 1.2))
                tokens.append(weight(then - kept(sample.logprobs, sample), **options.get("importance", {})) * term)
            advantages[id(episode)] = torch.cat(own).mean().item()
            if not (options.get("mask_truncated") and episode.samples[-1].stop_reason == "length"):
                by_episode.append(torch.cat(tokens))
                budget += SOURCES[episode.source].max_new_tokens
        loss = {
            "tokens": torch.cat(by_episode).mean(),
            "episodes": torch.stack([each.mean() for each in by_episode]).mean(),
            "constant": torch.cat(by_episode).sum() / budget,
        }[options.get("average", "tokens")]
        adam.zero_grad()
        loss.backward()
        adam.step()
        losses.append(loss.item())
    means = [advantages[id(episode)] for episode in itertools.chain(*groups)]
    return sum(losses) / 2, flat(each.grad for each in model.parameters()), means


CASES = {
    "cispo": {"algorithm": "cispo"},
    "cispo with narrow bounds": {"algorithm": "cispo", "clip": 0.1, "clip_high": 0.3},
    "distill": {"algorithm": "distill"},
    "distill added to grpo": {"distill": {"coef": 0.3}},
    "tokens masked": {"importance": {"low": 0.5, "high": 2}},
    "tokens truncated": {"importance": {"mode": "truncate", "low": 0.5, "high": 2}},
    "sequences masked": {"importance": {"level": "sequence", "high": 3}},
    "sequences truncated": {"importance": {"level": "sequence", "mode": "truncate", "high": 2}},
    "geometric means masked": {"importance": {"level": "geometric", "low": 0.7, "high": 1.3}},
    "cut off, by tokens": {"mask_truncated": True},
    "cut off, by episodes": {"mask_truncated": True, "average": "episodes"},
    "cut off, with each source's budget": {"mask_truncated": True, "average": "constant", "overlong_tokens": 4},
}


@pytest.mark.parametrize("name", CASES)
def test_a_step_matches_the_formula_for_any_micro_batch_size(folder, name):
    groups, options = mixed_groups(make_model()), CASES[name]
    loss, expected, advantages = by_formula(groups, options)
    for budget in (30, 2048):
        trainer = make_trainer(folder, sources=SOURCES, micro_batch_tokens=budget, **ADAM, **options)
        metrics = step(trainer, groups)
        assert metrics["loss"] == pytest.approx(loss, abs=1e-4)
        assert (gradient(trainer.policy) - expected).norm() < 1e-3 * expected.norm()
        assert [episode.advantage for episode in itertools.chain(*groups)] == pytest.approx(advantages, abs=1e-4)
        assert 0 < metrics.get("sampling/dropped_ratio", metrics.get("sampling/truncated_ratio")) < 1
        assert metrics["clip_ratio/region_mean"] > 0 or name == "cispo"


def test_with_two_temperatures_in_a_batch_the_importance_weight_is_1(folder):
    trainer = make_trainer(folder, sources=SOURCES, importance={"low": 0.999, "high": 1.001})
    engine, groups = make_engine(folder), []
    for source, sampling in SOURCES.items():
        sequences = [Sequence([5, 31], 6, sampling.temperature, seed=seed) for seed in range(4)]
        samples = generate(engine, trainer.policy, sequences)
        groups.append([Episode([sample], reward, source=source) for reward, sample in enumerate(samples)])
    metrics = step(trainer, groups)
    assert metrics["sampling/sampling_logp_difference/mean"] < 1e-5 and metrics["sampling/dropped_ratio"] == 0


@pytest.mark.parametrize("algorithm", ["grpo", "ppo"])
def test_a_step_whose_episodes_are_all_cut_off_has_no_gradient(folder, algorithm):
    groups = mixed_groups(make_model())[:2]
    for episode in itertools.chain(*groups):
        episode.samples[-1].stop_reason = "length"
    metrics = step(make_trainer(folder, algorithm=algorithm, mask_truncated=True, kl_coef=0.1), groups)
    assert (metrics["loss"], metrics["grad_norm"], metrics["skipped_updates"]) == (0, 0, 0)


def test_a_student_learns_its_teacher_from_groups_of_one_without_a_reward(folder):
    trainer, engine = make_trainer(folder, algorithm="distill", lr=3e-3), make_engine(folder)
    teacher, rng, divergences = make_model(seed=1).requires_grad_(False), random.Random(0), []
    for _ in range(12):
        samples = generate(engine, trainer.policy, [Sequence([5], 2, 0.7, seed=rng.getrandbits(30)) for _ in range(32)])
        for sample in samples:
            sample.per_token = {"teacher_logprobs": plain_logprobs(teacher, [5], sample.output_ids, 0.7).tolist()}
        divergences.append(step(trainer, [[Episode([sample])] for sample in samples])["distill/kl"])
    assert sum(divergences[-3:]) < 0.6 * sum(divergences[:3])
    with pytest.raises(ConfigError, match="teacher_logprobs"):
        step(trainer, [[Episode([dataclasses.replace(samples[0], per_token={})])]])


def test_importance_cap_is_the_upper_bound():
    saved = config.TrainerConfig().model_dump()
    for given in (
        {"importance_cap": 3},
        saved | {"importance_cap": 3},
        {"importance_cap": 5, "importance": {"high": 3}},
    ):
        assert config.TrainerConfig(**given) == config.TrainerConfig(importance={"high": 3})


@pytest.mark.parametrize("algorithm", ["cispo", "distill", "sft"])
def test_a_resolved_config_round_trips(algorithm):
    settings = config.TrainerConfig(algorithm=algorithm, advantage={"path": "mine:f", "args": {"x": 1}})
    assert config.TrainerConfig(**settings.model_dump(mode="json")) == settings


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"importance_cap": 2, "importance": {"high": 3}}, "another name"),
        ({"importance": {"low": 0.5, "high": 0.4}}, "low is over high"),
        ({"importance": {"level": "sequence"}, "decoupled": False}, "always 1"),
        ({"importance_cap": 2, "loss": "mine:loss"}, "importance does not apply"),
        ({"algorithm": "cispo", "dual_clip": 3}, "dual_clip does not apply"),
        ({"algorithm": "distill", "advantage": "rloo"}, "give distill with another algorithm"),
        ({"algorithm": "distill", "overlong_tokens": 3}, "overlong_tokens does not apply"),
        ({"algorithm": "sft", "distill": {}}, "distill does not apply"),
        ({"algorithm": "sft", "clip": 0.1}, "clip does not apply"),
        ({"assistant_only": True}, "assistant_only does not apply"),
        ({"advantage": "none"}, "learns from rewards"),
        ({"loss": {"path": "mine"}}, "file.py:name"),
        ({"loss": {"path": "mine:f", "arg": {}}}, "did you mean 'args'"),
    ],
)
def test_a_key_that_does_not_apply_is_refused(settings, words):
    with pytest.raises(ConfigError, match=words):
        validate(config.TrainerConfig, settings)


@pytest.mark.slow
def test_a_run_trains_each_source_at_its_own_temperature(tmp_path, folder):
    sources = {
        name: {"path": "train.jsonl", "sampling": {"temperature": t}} for name, t in {"a": 0.5, "b": 1.5}.items()
    }
    settings = {
        "data": {"train": sources},
        "rollout": {"max_staleness": 0},
        "trainer": {"algorithm": "cispo", "steps": 2},
    }
    for line in train(write_task(tmp_path, folder, **settings)).metrics:
        assert line["sources/a/prompts"] == line["sources/b/prompts"] == 1 and line["grad_norm"] > 0
        assert line["sampling/sampling_logp_difference/mean"] < 1e-4
