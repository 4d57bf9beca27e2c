"""Every algorithm against its formulas and against TRL, and that each one learns."""

import collections
import itertools
import statistics
import types

import pytest
import torch

from realsys import config
from realsys.errors import ConfigError
from realsys.rollout.episode import Episode, Sample
from realsys.serving.engine.sequence import Sequence
from realsys.training.advantages import overlong_penalty
from realsys.training.checkpoint import load_state, save_tensors
from realsys.training.schedule import lr_scale
from realsys.validation import validate
from support.tiny import WORDS, make_model, make_tokenizer, save_model
from support.training import (
    BUDGET,
    TEMPERATURE,
    flat,
    generate,
    gradient,
    make_engine,
    make_trainer,
    rough_groups,
    step,
)

ALGORITHMS = ["grpo", "dr_grpo", "rloo", "dapo", "gspo", "ppo"]
# A large epsilon keeps Adam from magnifying the rounding in the smallest gradients.
ADAM = {"lr": 0.02, "adam_betas": (0.8, 0.9), "adam_eps": 1e-3}
CRITIC = {"lr": 0.02, "clip": 0.05, "gamma": 0.9, "lam": 0.8}
KL = {"k1": lambda d: d.detach() * (1 + d - d.detach()), "k2": lambda d: d * d / 2, "k3": lambda d: (-d).exp() - 1 + d}


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    return {name: save_model(tmp_path_factory.mktemp(name), name) for name in ("llama", "plain")}


def forward(model, sample):
    """For the sampled tokens: log-probabilities, entropies and hidden states."""
    out = model(torch.tensor([sample.prompt_ids + sample.output_ids]), output_hidden_states=True)
    places, kept = slice(len(sample.prompt_ids) - 1, -1), torch.tensor(sample.loss_mask).bool()
    policy = torch.distributions.Categorical(logits=out.logits[0, places] / TEMPERATURE)
    found = policy.log_prob(torch.tensor(sample.output_ids)), policy.entropy(), out.hidden_states[-1][0, places]
    return [each[kept] for each in found]


def sampled(sample):
    return torch.tensor(sample.logprobs)[torch.tensor(sample.loss_mask).bool()]


class Formulas:
    """The algorithms on plain transformers models, a sample at a time. It shares no code with the trainer."""

    def __init__(self, architecture, algorithm, **options):
        self.name, self.options = algorithm, collections.defaultdict(lambda: None, options)
        self.model, self.original, self.body = (make_model(architecture) for _ in range(3))
        self.weight, self.bias = torch.zeros(32, requires_grad=True), torch.zeros(1, requires_grad=True)
        self.critic = [*self.body.parameters(), self.weight, self.bias]
        self.adam = torch.optim.Adam([*self.model.parameters(), *self.critic], 0.02, (0.8, 0.9), 1e-3)

    def step(self, groups):
        with torch.no_grad():
            self.then = {id(s): forward(self.model, s)[0] for g in groups for e in g for s in e.samples}
            if self.options["decoupled"] is False:
                self.then = {id(s): sampled(s) for g in groups for e in g for s in e.samples}
            self.advantages, self.old, self.returns = {}, {}, {}
            (self.by_gae if self.name == "ppo" else self.by_group)(groups)
        losses = []
        for part in (groups[0::2], groups[1::2]):
            self.adam.zero_grad()
            episodes = [episode for group in part for episode in group]
            losses.append(self.loss(episodes))
            (losses[-1] + (self.value_loss(episodes) if self.name == "ppo" else 0)).backward()
            self.adam.step()
        return sum(losses).item() / 2

    def by_group(self, groups):
        found = []
        for group in groups:
            rewards = torch.tensor([episode.reward - self.penalty(episode) for episode in group])
            if len(group) < 2:
                found.append(torch.zeros(1))
            elif self.name == "rloo":
                found.append(rewards - (rewards.sum() - rewards) / (len(group) - 1))
            else:
                found.append((rewards - rewards.mean()) / (1 if self.name == "dr_grpo" else rewards.std() + 1e-4))
        found = torch.cat(found)
        if self.options["normalize_advantages"]:
            found = (found - found.mean()) / (found.std() + 1e-4)
        for episode, advantage in zip(itertools.chain(*groups), found, strict=True):
            self.advantages |= {id(sample): advantage for sample in episode.samples}

    def penalty(self, episode):
        turns = [turn for sample in episode.samples for turn in "".join(map(str, sample.loss_mask)).split("0")]
        return max(0, min(2, max(map(len, turns)) - (BUDGET - 2))) / 2 if self.name == "dapo" else 0.0

    def values(self, sample):
        return forward(self.body, sample)[2] @ self.weight + self.bias

    def by_gae(self, groups):
        for episode in itertools.chain(*groups):
            parts = [self.values(sample) for sample in episode.samples]
            values = torch.cat([*parts, torch.zeros(1)])
            drift = torch.cat([self.then[id(each)] - forward(self.original, each)[0] for each in episode.samples])
            rewards = -(self.options["kl_coef"] or 0) * drift
            rewards[-1] += episode.reward
            deltas = rewards + 0.9 * values[1:] - values[:-1]
            found = torch.stack([deltas[t:] @ (0.9 * 0.8) ** torch.arange(len(deltas) - t) for t in range(len(deltas))])
            for sample, old, own in zip(episode.samples, parts, found.split([len(x) for x in parts]), strict=True):
                self.advantages[id(sample)], self.old[id(sample)], self.returns[id(sample)] = own, old, own + old
        if self.options["normalize_advantages"] is not False:
            whole = torch.cat(list(self.advantages.values()))
            self.advantages = {key: (x - whole.mean()) / (whole.std() + 1e-4) for key, x in self.advantages.items()}

    def token_losses(self, sample):
        current, then, advantage = forward(self.model, sample)[0], self.then[id(sample)], self.advantages[id(sample)]
        ratio = (current - then).mean().exp() if self.name == "gspo" else (current - then).exp()
        low, high = {"dapo": (0.2, 0.28), "gspo": (3e-4, 3e-4)}.get(self.name, (0.2, 0.2))
        surrogate = torch.max(-advantage * ratio, -advantage * ratio.clamp(1 - low, 1 + high))
        if self.options["dual_clip"]:
            surrogate = torch.min(surrogate, self.options["dual_clip"] * advantage.abs())
        weight = (then - sampled(sample)).exp()
        losses = (weight <= 5) * weight * surrogate
        if self.options["kl_coef"] and self.name != "ppo":
            drift = current - forward(self.original, sample)[0].detach()
            losses = losses + self.options["kl_coef"] * KL[self.options["kl_estimator"] or "k3"](drift)
        return losses

    def loss(self, episodes):
        losses = [torch.cat([self.token_losses(sample) for sample in episode.samples]) for episode in episodes]
        if self.name == "gspo":
            loss = sum(each.mean() for each in losses) / len(episodes)
        else:
            loss = torch.cat(losses).sum() / (
                len(episodes) * BUDGET if self.name == "dr_grpo" else sum(map(len, losses))
            )
        if bonus := self.options["entropy_coef"]:
            loss = loss - bonus * torch.cat([forward(self.model, s)[1] for e in episodes for s in e.samples]).mean()
        return loss

    def value_loss(self, episodes):
        losses = []
        for sample in (sample for episode in episodes for sample in episode.samples):
            now, old, target = self.values(sample), self.old[id(sample)], self.returns[id(sample)]
            losses.append(torch.max((now - target) ** 2, (old + (now - old).clamp(-0.05, 0.05) - target) ** 2) / 2)
        return torch.cat(losses).mean()


@pytest.mark.parametrize(
    ("architecture", "algorithm", "options"),
    [
        *(("llama", name, {}) for name in ALGORITHMS),
        ("llama", "grpo", {"dual_clip": 1.5, "kl_coef": 0.3, "decoupled": False}),
        ("llama", "gspo", {"normalize_advantages": True, "entropy_coef": 0.1, "kl_coef": 0.3, "kl_estimator": "k2"}),
        ("plain", "ppo", {"kl_coef": 0.3, "entropy_coef": 0.1, "normalize_advantages": False}),
        pytest.param("llama", "rloo", {"kl_coef": 0.3, "kl_estimator": "k1"}, marks=pytest.mark.slow),
        pytest.param("llama", "ppo", {"kl_coef": 0.3, "decoupled": False}, marks=pytest.mark.slow),
    ],
    ids=lambda value: "+".join(value) if isinstance(value, dict) else value,
)
def test_steps_match_the_reference_formulas_for_any_micro_batch_size(folders, architecture, algorithm, options):
    """A second step has a critic that is no longer 0, and a policy that is no longer the reference."""
    formulas, ppo = Formulas(architecture, algorithm, **options), algorithm == "ppo"
    groups, steps = rough_groups(formulas.model), 1 + (ppo or "kl_coef" in options)
    losses = [formulas.step(groups) for _ in range(steps)]
    settings = {"algorithm": algorithm, "minibatches": 2, **ADAM, **options} | ({"critic": CRITIC} if ppo else {})
    for budget in (40, 2048)[: 3 - steps]:
        trainer = make_trainer(folders[architecture], micro_batch_tokens=budget, **settings)
        metrics = [step(trainer, groups) for _ in range(steps)]
        assert [each["loss"] for each in metrics] == pytest.approx(losses, abs=1e-4)
        assert metrics[0]["clip_ratio/region_mean"] > 0
        assert ("kl" in metrics[-1]) == ("kl_coef" in options)
        pairs = [(trainer.policy, formulas.model.parameters())] + [(trainer.critic, formulas.critic)] * ppo
        for network, expected in pairs:
            expected = flat(each.grad for each in expected)
            assert (gradient(network) - expected).norm() < 1e-3 * expected.norm()
        assert not ppo or metrics[-1]["critic/clip_ratio"] > 0


def trl_loss(model, before, episodes, advantages, **settings):
    """TRL's own `_compute_loss`, on a stand-in for its trainer."""
    from trl import GRPOTrainer

    samples = [episode.samples[0] for episode in episodes]

    def padded(rows):
        return torch.nn.utils.rnn.pad_sequence(list(rows), batch_first=True)

    current, entropy = map(padded, zip(*(forward(model, sample)[:2] for sample in samples), strict=True))
    old = padded(forward(before, sample)[0].detach() for sample in samples)
    mask = padded(torch.ones(sum(sample.loss_mask)) for sample in samples)
    same = {"reduce": lambda x, **_: x, "gather": lambda x: x}
    defaults = {
        "_get_per_token_logps_and_entropies": lambda *_, **__: (current, entropy, None),
        "accelerator": types.SimpleNamespace(num_processes=1, device="cpu", sync_gradients=True, **same),
        "args": types.SimpleNamespace(delta=None, use_bias_correction_kl=False, steps_per_generation=1),
        "_metrics": collections.defaultdict(lambda: collections.defaultdict(list)),
        "model": model,
        "importance_sampling_level": "token",
        "max_completion_length": BUDGET,
        "_entropy_bonus_enabled": "entropy_coef" in settings,
        **dict.fromkeys(["epsilon_low", "epsilon_high"], 0.2),
        **dict.fromkeys(["top_entropy_quantile", "current_gradient_accumulation_steps"], 1),
        **dict.fromkeys(["beta", "aux_loss_enabled", "use_adaptive_entropy"], 0),
        # TRL's correction for its sampler, in this mode, is the decoupled loss's weight.
        **dict.fromkeys(["use_vllm", "vllm_importance_sampling_correction"], True),
        **dict.fromkeys(["off_policy_mask_threshold", "vllm_importance_sampling_clip_min"], None),
        "vllm_importance_sampling_mode": "token_mask",
        "vllm_importance_sampling_clip_max": 5,
    }
    inputs = {
        **dict.fromkeys(["prompt_ids", "prompt_mask", "completion_ids", "completion_mask"], mask),
        **dict.fromkeys(["old_per_token_logps", "ref_per_token_logps"], old),
        "sampling_per_token_logps": padded(map(sampled, samples)),
        "advantages": torch.stack([advantages[id(sample)] for sample in samples]),
        "num_items_in_batch": mask.sum(),
    }
    return GRPOTrainer._compute_loss(types.SimpleNamespace(**defaults | settings), model, inputs)


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        ({"algorithm": "grpo", "kl_coef": 0.3}, {"loss_type": "dapo", "beta": 0.3}),
        ({"algorithm": "rloo", "average": "episodes"}, {"loss_type": "grpo"}),
        ({"algorithm": "dr_grpo", "entropy_coef": 0.1}, {"loss_type": "dr_grpo", "entropy_coef": 0.1}),
        ({"algorithm": "dapo"}, {"loss_type": "dapo", "epsilon_high": 0.28}),
        (
            {"algorithm": "gspo", "clip_high": 4e-4},
            {"loss_type": "grpo", "importance_sampling_level": "sequence", "epsilon_low": 3e-4, "epsilon_high": 4e-4},
        ),
    ],
    ids=["grpo", "rloo", "dr_grpo", "dapo", "gspo"],
)
def test_the_gradient_matches_trl(folders, ours, theirs):
    formulas = Formulas("llama", ours["algorithm"])
    groups, formulas.advantages = rough_groups(formulas.model, turns=1), {}
    formulas.by_group(groups := [groups[n] for n in (0, 1, 1, 0)])  # met again, they are sure to be clipped
    for part in (groups[0::2], groups[1::2]):
        formulas.adam.zero_grad()
        trl_loss(formulas.model, formulas.original, itertools.chain(*part), formulas.advantages, **theirs).backward()
        formulas.adam.step()
    trainer = make_trainer(folders["llama"], minibatches=2, **ADAM, **ours)
    assert step(trainer, groups)["clip_ratio/region_mean"] > 0
    expected = flat(each.grad for each in formulas.model.parameters())
    assert (gradient(trainer.policy) - expected).norm() < 1e-3 * expected.norm()


def test_the_overlong_penalty_matches_trl():
    from trl.rewards import get_soft_overlong_punishment

    answers = [[1] * length for length in range(1, 25)]
    ours = [-overlong_penalty(Episode([Sample([1], ids, ids, [], [], "stop")]), 20, 8) for ids in answers]
    assert ours == pytest.approx(get_soft_overlong_punishment(20, 8)(completion_ids=answers))


@pytest.mark.parametrize(
    "settings", [*({"algorithm": name} for name in ALGORITHMS), {"lora": {}, "lr": 0.02}], ids=[*ALGORITHMS, "lora"]
)
def test_a_tiny_model_learns(folders, settings):
    torch.manual_seed(0)
    critic = {"critic": {"lr": 3e-3}} if settings.get("algorithm") == "ppo" else {}
    trainer = make_trainer(folders["llama"], **{"minibatches": 2, "lr": 5e-3, "max_grad_norm": 1} | settings | critic)
    engine, seeds, rewards = make_engine(folders["llama"], lora=settings.get("lora")), itertools.count(), []
    for _ in range(12):
        sequences = [Sequence([5 + n // 8, 31], 4, TEMPERATURE, seed=next(seeds)) for n in range(16)]
        samples = generate(engine, trainer.policy, sequences)
        episodes = [Episode([s], statistics.fmean(WORDS[token] in "aeiou" for token in s.output_ids)) for s in samples]
        rewards.append(statistics.fmean(episode.reward for episode in episodes))
        metrics = step(trainer, [episodes[:8], episodes[8:]])
        assert metrics["sampling/sampling_logp_difference/mean"] < 1e-4
    assert rewards[0] < 0.3 and rewards[-1] > 0.7
    assert not critic or metrics["critic/value"] > 0.3


@pytest.mark.parametrize(("dtype", "lora"), [(torch.bfloat16, None), (torch.float32, {"rank": 2})])
def test_ppo_resumes_exactly_and_keeps_its_reference(folders, tmp_path, dtype, lora):
    source, groups = folders["llama"], rough_groups(make_model())
    settings = {"algorithm": "ppo", "kl_coef": 0.1, "critic": CRITIC, "lora": lora}
    trainer = make_trainer(source, dtype, **settings)
    step(trainer, groups)
    save_tensors(trainer, make_tokenizer(), source, tmp_path)
    load_state(resumed := make_trainer(source, dtype, tmp_path, **settings), tmp_path)
    assert (metrics := step(resumed, groups)) == pytest.approx(step(trainer, groups), rel=1e-6)
    assert abs(metrics["kl"]) > 1e-3
    for ours, theirs in ((resumed.policy, trainer.policy), (resumed.critic, trainer.critic)):
        torch.testing.assert_close(flat(ours.trained.values()), flat(theirs.trained.values()))


def test_a_resumed_run_can_switch_to_ppo_and_back(folders, tmp_path):
    source, groups, saved = folders["llama"], rough_groups(make_model()), None
    for number, algorithm in enumerate(["grpo", "ppo", "grpo"], 1):
        trainer = make_trainer(source, saved=saved, algorithm=algorithm)
        if saved:
            load_state(trainer, saved)
        step(trainer, groups)
        assert trainer.optimizer.state()["model.norm.weight/step"] == number
        save_tensors(trainer, make_tokenizer(), source, saved := tmp_path / str(number))


@pytest.mark.parametrize("schedule", ["linear", "cosine"])
def test_a_schedule_warms_up_and_then_decays_as_transformers_does(schedule):
    import transformers

    settings = config.TrainerConfig(epochs=2, batch_size=4, lr_schedule=schedule, warmup_steps=4)
    assert settings.last_step(41) == 21
    assert settings.last_step(41, 34) == 12
    assert settings.model_copy(update={"steps": 7}).last_step(41) == 7
    theirs = transformers.get_scheduler(schedule, torch.optim.SGD([torch.zeros(1)]), 4, 21).lr_lambdas[0]
    ours = [lr_scale(settings, number, 21) for number in range(1, 22)]
    assert ours == pytest.approx([0.25, 0.5, 0.75, 1, *map(theirs, range(4, 21))])
    assert lr_scale(settings.model_copy(update={"min_lr_ratio": 0.2}), 21, 21) == pytest.approx(0.2 + 0.8 * ours[-1])


def test_the_schedule_scales_the_update(folders):
    groups = rough_groups(make_model())
    halved, scaled = make_trainer(folders["llama"], lr=0.005), make_trainer(folders["llama"], lr=0.01)
    assert step(halved, groups)["learning_rate"] == step(scaled, groups, 0.5)["learning_rate"]
    torch.testing.assert_close(flat(halved.policy.trained.values()), flat(scaled.policy.trained.values()))


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_a_resolved_config_round_trips(algorithm):
    for given in ({}, {"loss": "mine:loss"}, {"clip_high": None, "lora": True}):
        settings = config.TrainerConfig(algorithm=algorithm, **given)
        assert config.TrainerConfig(**settings.model_dump(mode="json")) == settings
    assert settings.clip_high is None


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"critic": {"lr": 1e-5}}, "critic does not apply"),
        ({"algorithm": "ppo", "advantage": "rloo", "critic": {}}, "critic does not apply"),
        ({"loss": "mine:loss", "dual_clip": 3}, "dual_clip does not apply"),
        ({"kl_estimator": "k2"}, "kl_coef"),
        ({"min_lr_ratio": 0.1}, "lr_schedule"),
        ({"advantage": "rlo"}, "did you mean 'rloo'"),
        ({"loss": "cispo"}, "file.py:name"),
        ({"dual_clip": 1}, "dual_clip"),
        ({"algorithm": ["ppo"]}, "algorithm"),
        ({"lora": {"rnak": 8}}, "did you mean 'rank'"),
    ],
)
def test_a_key_that_does_not_apply_is_refused(settings, words):
    with pytest.raises(ConfigError, match=words):
        validate(config.TrainerConfig, settings)
