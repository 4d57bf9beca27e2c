"""Routing replay and the experts' load, against plain transformers with each router's formula written out."""

import random

import pytest
import torch

from realsys.errors import ConfigError
from realsys.rollout.episode import Episode, Sample
from realsys.training.packing import Item, pack
from realsys.training.policy import Reference
from support.experts import expert_blocks, expert_families
from support.families import FAMILIES, Family, make_family, save_family
from support.tiny import WORDS, plain_logprobs
from support.training import BUDGET, TEMPERATURE, make_trainer, step

PROMPT = [5, 9, 3, 12]


def shares(values):
    return values / values.sum(1, keepdim=True)


def softmax_first(router, logits, chosen):
    weights = logits.softmax(1).gather(1, chosen)
    return shares(weights) if getattr(router, "norm_topk_prob", True) else weights


def softmax_last(router, logits, chosen):
    return logits.gather(1, chosen).softmax(1)


def sigmoid(router, logits, chosen):
    return shares(logits.sigmoid().gather(1, chosen)) * router.routed_scaling_factor


# The chosen experts' weights from a router's first result, for families that are not like DeepSeek-V3 or Qwen3.
WEIGHTS = {
    **dict.fromkeys(["gpt_oss", "granitemoehybrid"], softmax_last),
    "lfm2_moe": sigmoid,
    **dict.fromkeys(["jamba", "deepseek_v2"], lambda router, logits, chosen: logits.softmax(1).gather(1, chosen)),
    "gemma4_moe": lambda router, odds, chosen: shares(odds.gather(1, chosen)) * router.per_expert_scale[chosen],
}


def forced_logprobs(name, model, sample):
    """Also returns what the routers would have chosen, and what was used, as [tokens, layers, k]."""
    blocks, hooks, own, used = expert_blocks(model), [], [], []
    forced = torch.tensor([list(row) for row in sample.routing]).view(len(sample.routing), len(blocks), -1)
    for layer, block in enumerate(blocks):
        router, results = getattr(block, "gate", None) or block.router, []

        def replace(_, args, layer=layer, router=router, results=results):
            own.append(args[1])
            used.append(chosen := torch.cat([forced[:, layer], args[1][len(forced) :]]))
            logits = results[0][0] if isinstance(results[0], tuple) else results[0]
            usual = sigmoid if hasattr(router, "e_score_correction_bias") else softmax_first
            return args[0], chosen, WEIGHTS.get(name, usual)(router, logits, chosen)

        hooks.append(router.register_forward_hook(lambda _, args, out, results=results: results.append(out)))
        hooks.append(block.experts.register_forward_pre_hook(replace))
    logprobs = plain_logprobs(model, sample.prompt_ids, sample.output_ids, TEMPERATURE)
    for hook in hooks:
        hook.remove()
    return logprobs, torch.stack(own, 1), torch.stack(used, 1)


def random_samples(model):
    """Two share their prompt's routing, one has another, and the last one's routing ends early."""
    rng, blocks = random.Random(0), expert_blocks(model)

    def rows(count):
        return [bytes(e for b in blocks for e in rng.sample(range(len(b.experts.down_proj)), 2)) for _ in range(count)]

    shared, samples = rows(len(PROMPT)), []
    for routing, length in ((shared + rows(4), 5), (shared + rows(2), 3), (rows(5), 2), (shared + rows(1), 6)):
        output = rng.choices(range(2, len(WORDS)), k=length)
        samples.append(Sample(PROMPT, output, [1] * length, [], [0] * length, "stop", routing=routing))
    return samples


def check_replay(folder, name, **settings):
    model, trainer = make_family(name), make_trainer(save_family(folder, name), algorithm="dr_grpo", **settings)
    objective, episodes, missed, used = 0, [], [], []
    for reward, sample in enumerate(random_samples(model)):
        logprobs, own, chosen = forced_logprobs(name, model, sample)
        sample.logprobs, objective = logprobs.tolist(), objective + (reward - 1.5) * logprobs.sum()
        episodes.append(Episode([sample], reward))
        first = len(PROMPT) - 1
        used.append(chosen[first : first + len(logprobs)])
        missed.append((chosen[..., None] != own[:, :, None]).all(3)[first : len(sample.routing)])
    metrics = step(trainer, [episodes])
    assert metrics["sampling/sampling_logp_difference/mean"] < 1e-5
    (-objective / (len(episodes) * BUDGET)).backward()
    for key, each in model.named_parameters():
        if each.grad is not None and key in trainer.policy.trained:
            torch.testing.assert_close(trainer.policy.trained[key].grad.cpu(), each.grad, atol=2e-5, rtol=1e-3, msg=key)
    experts = len(expert_blocks(model)[0].experts.down_proj)
    counts = torch.stack([each.flatten().bincount(minlength=experts) for each in torch.cat(used).unbind(1)]).double()
    assert metrics["experts/rerouted"] == pytest.approx(float(torch.cat(missed).double().mean()))
    assert metrics["experts/max_load"] == pytest.approx(float((counts.amax(1) / counts.mean(1)).mean()))
    assert metrics["experts/idle"] == float((counts == 0).double().mean())


@pytest.mark.parametrize("name", expert_families("qwen3_moe", "gpt_oss", "deepseek_v3", "gemma4_moe"))
def test_the_trainer_follows_the_recorded_experts_also_when_it_recomputes(tmp_path, name):
    check_replay(tmp_path, name, activation_checkpointing=True)


def test_a_trunk_follows_the_recorded_experts_and_counts_in_the_load(tmp_path, monkeypatch):
    monkeypatch.setattr("realsys.training.policy.LEAST_SAVING", {"cpu": 1, "cuda": 1})
    check_replay(tmp_path, "qwen3_moe", activation_checkpointing=True, micro_batch_tokens=8)


def test_an_adapted_router_is_forced_too(tmp_path):
    check_replay(tmp_path, "qwen3_moe", lora={"rank": 2})


@pytest.mark.slow
def test_an_expert_outside_the_router_s_groups_keeps_its_weight(tmp_path, monkeypatch):
    """DeepSeek-V2 takes the weights from scores in which the other groups are 0."""
    settings = FAMILIES["deepseek_v3"].settings | {"topk_method": "group_limited_greedy", "norm_topk_prob": False}
    monkeypatch.setitem(FAMILIES, "deepseek_v2", Family("", "deepseek_v2", "", settings))
    check_replay(tmp_path, "deepseek_v2")


def test_the_reference_and_a_trainer_without_replay_route_for_themselves(tmp_path):
    source, model = save_family(tmp_path, "qwen3_moe"), make_family("qwen3_moe")
    (batch,) = pack([Item(sample := random_samples(model)[0])], 0)
    own = pytest.approx(plain_logprobs(model, PROMPT, sample.output_ids).tolist(), abs=1e-4)
    policy = make_trainer(source, lora={"rank": 2}).policy
    assert policy.logprobs(batch, 1.0).logprobs.tolist() != own == Reference(policy).logprobs(batch, 1.0).tolist()

    trainer, sample.logprobs = make_trainer(source, routing_replay=False), [-1.0] * len(sample.output_ids)
    assert trainer.policy.logprobs(batch, 1.0).logprobs.tolist() == own
    short = Sample(PROMPT, [7], [1], [-1.0], [0], "stop")  # one token reaches two of the four experts
    metrics = step(trainer, [[Episode([short], 0), Episode([short], 1)]])
    assert "experts/rerouted" not in metrics and (metrics["experts/max_load"], metrics["experts/idle"]) == (2, 0.5)


def test_replay_is_refused_for_a_model_without_experts(tiny_model):
    with pytest.raises(ConfigError, match=r"trainer\.routing_replay: LlamaForCausalLM has no routing"):
        make_trainer(tiny_model, routing_replay=True)
