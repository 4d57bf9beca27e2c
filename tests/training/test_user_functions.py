"""A user's own advantage and loss."""

import math
import statistics
from pathlib import Path

import pytest
import torch

from realsys.config.base import FunctionConfig
from realsys.config.file import load_config
from realsys.errors import ConfigError
from realsys.runs.preflight import check_inputs
from realsys.training.user_functions import UserLoss
from support.runs import train
from support.tiny import make_model, write_task
from support.training import TEMPERATURE, flat, gradient, make_trainer, mixed_groups, rough_groups, step

EXAMPLE = Path(__file__).parents[2] / "examples" / "own_algorithm.yaml"
OWN = """
import itertools
import torch

calls = itertools.count()

def centred(episodes, **others):
    return torch.tensor([float(each.reward) for each in episodes]) - sum(others["rewards"]) / len(episodes)

def clipped(logprobs, proximal_logprobs, sampler_logprobs, advantages):
    ratio, weight = (logprobs - proximal_logprobs).exp(), (proximal_logprobs - sampler_logprobs).exp()
    return -torch.minimum(advantages * ratio, advantages * ratio.clamp(0.8, 1.2)) * weight * (weight <= 5)

def short(rewards): return rewards[1:]
def nan(rewards): return [float("nan")] * len(rewards)
def raises(rewards): return 1 / 0
def misnamed(logps): return logps
def averaged(logprobs): return logprobs.mean()
def constant(advantages): return advantages
def in_place(logprobs): return logprobs.exp().mul_(2)
def ragged(rewards): return [[0.0] * 99] * len(rewards)
def wordy(logprobs): return -logprobs, {"note": "text"}
def needs_row(logprobs, row): return -logprobs
def sharpen(entropy): return entropy
def late(logprobs): return -logprobs if next(calls) < 12 else {}["in the second minibatch of step 2"]
"""


@pytest.fixture(scope="module")
def own(tmp_path_factory):
    (path := tmp_path_factory.mktemp("own") / "own.py").write_text(OWN)
    return path


@pytest.fixture(scope="module")
def groups():
    return rough_groups(make_model())


def test_user_functions_can_reproduce_a_built_in_algorithm(tiny_model, own, groups):
    shared = {"algorithm": "dr_grpo", "minibatches": 2, "adam_eps": 1e-3, "kl_coef": 0.1}
    mine = make_trainer(tiny_model, advantage=f"{own}:centred", loss=f"{own}:clipped", micro_batch_tokens=40, **shared)
    built_in = make_trainer(tiny_model, **shared)
    assert step(mine, groups)["loss"] == pytest.approx(step(built_in, groups)["loss"], abs=1e-5)
    torch.testing.assert_close(gradient(mine.policy), gradient(built_in.policy), atol=1e-4, rtol=1e-3)


def test_user_functions_get_args_rows_turns_and_the_entropy_and_return_metrics(tiny_model):
    model, losses, means, all_turns = make_model(spread=0.05), [], [], []
    groups = mixed_groups(model)
    for number, episode in ((number, episode) for number, group in enumerate(groups, 1) for episode in group):
        turn, advantages, count = -1, [], len(episode.samples)
        for sample in episode.samples:
            logits = model(torch.tensor([sample.prompt_ids + sample.output_ids])).logits[
                0, len(sample.prompt_ids) - 1 :
            ]
            for at in (at for at, kept in enumerate(sample.loss_mask) if kept):
                all_turns.append(turn := turn + (at == 0 or not sample.loss_mask[at - 1]))
                policy = torch.distributions.Categorical(logits=logits[at] / TEMPERATURE)
                own, teacher = policy.logits[sample.output_ids[at]], sample.per_token["teacher_logprobs"][at]
                advantages.append(
                    2 * episode.reward * number + count - turn + teacher + (policy.entropy() - own).item()
                )
                factor = number * count * 0.9**turn * math.exp(teacher)
                losses.append(-factor * advantages[-1] * own - 0.25 * policy.entropy())
        means.append(statistics.fmean(advantages))
    (loss := torch.stack(losses).mean()).backward()
    trainer = make_trainer(
        tiny_model,
        advantage={"path": "support.own_functions:by_surprise", "args": {"scale": 2}},
        loss={"path": "support.own_functions:weighted", "args": {"bonus": 0.25}},
        micro_batch_tokens=40,
    )
    metrics = step(trainer, groups)
    assert metrics["loss"] == pytest.approx(loss.item(), abs=1e-4)
    torch.testing.assert_close(gradient(trainer.policy), flat(p.grad for p in model.parameters()), atol=1e-4, rtol=1e-3)
    assert [episode.advantage for group in groups for episode in group] == pytest.approx(means, abs=1e-4)
    assert metrics["loss/turn"] == pytest.approx(statistics.fmean(all_turns)) and metrics["advantage/size"] == 2.5
    assert trainer.extras == ["messages", "row"]


def test_only_what_a_function_names_is_fetched(tiny_model, own, groups):
    trainer = make_trainer(tiny_model, advantage=f"{own}:centred", loss=f"{own}:sharpen")
    assert trainer.extras == [] and step(trainer, groups[:1])["grad_norm"] > 0
    with pytest.raises(ConfigError, match="takes `row`"):
        step(make_trainer(tiny_model, loss=f"{own}:needs_row"), groups[:1])


@pytest.mark.parametrize(
    ("args", "words"), [({"typo": 1}, "unexpected keyword argument 'typo'"), ({"row": 1}, "'row'")]
)
def test_args_that_do_not_fit_are_refused(own, args, words):
    with pytest.raises(ConfigError, match=words):
        UserLoss(FunctionConfig(path=f"{own}:needs_row", args=args))


def test_the_example_favours_the_better_episodes(tiny_model, groups):
    run = load_config(EXAMPLE)
    mine = make_trainer(tiny_model, advantage=run.trainer.advantage, loss=run.trainer.loss)
    for trainer in (mine, built_in := make_trainer(tiny_model)):
        step(trainer, groups)
    assert torch.cosine_similarity(gradient(mine.policy), gradient(built_in.policy), 0) > 0.7


@pytest.mark.parametrize(
    ("key", "name", "words"),
    [
        ("advantage", "short", "a finite number for each"),
        ("advantage", "nan", "a finite number for each"),
        ("advantage", "raises", r"(?s)ZeroDivisionError.*own\.py\", line \d+, in raises"),
        ("advantage", "centered", "did you mean 'centred'"),
        ("advantage", "ragged", "one for each of the episode's tokens"),
        ("loss", "wordy", "its metric 'note' should be a number"),
        ("loss", "calls", "should be a function"),
        ("loss", "misnamed", "'logps'.*by keyword: logprobs"),
        ("loss", "averaged", r"not the shape \[\]"),
        ("loss", "constant", "no gradient"),
        ("loss", "in_place", "inplace operation"),
    ],
)
def test_an_error_in_a_user_function_is_explained(tiny_model, own, groups, key, name, words):
    with pytest.raises(ConfigError, match=words) as caught:
        step(make_trainer(tiny_model, **{key: f"{own}:{name}"}), groups[:1])
    assert f"trainer.{key}" in str(caught.value)


@pytest.mark.parametrize(
    ("override", "words"), [("trainer.loss=gone.py:f", "no file .*gone.py"), ("trainer.overlong_tokens=7", "is 6")]
)
def test_some_mistakes_are_found_before_a_worker_starts(tmp_path, override, words):
    with pytest.raises(ConfigError, match=words):
        check_inputs(load_config(write_task(tmp_path, "model"), [override]))


def test_a_functions_path_is_relative_to_the_config_and_its_args_can_be_overridden(tmp_path):
    path = write_task(
        tmp_path, "model", trainer={"loss": "own.py:f", "advantage": {"path": "own.py:g", "args": {"y": 2}}}
    )
    assert load_config(path, ["trainer.loss.args.x=1", "trainer.advantage.args.x=3"]).trainer.own_functions == {
        "loss": FunctionConfig(path=f"{tmp_path}/own.py:f", args={"x": 1}),
        "advantage": FunctionConfig(path=f"{tmp_path}/own.py:g", args={"x": 3, "y": 2}),
    }


@pytest.mark.slow
def test_a_mistake_in_mid_step_ends_the_run_and_half_a_step_is_not_saved(tmp_path, tiny_model):
    (tmp_path / "own.py").write_text(OWN)
    run = train(write_task(tmp_path, tiny_model, trainer={"loss": "own.py:late", "minibatches": 2}), code=1)
    assert "KeyError" in run.output and "in late" in run.output and "restarted" not in run.output
    assert [line["step"] for line in run.metrics] in ([], [1])
    assert not list(run.folder.glob("checkpoints/step_*"))
