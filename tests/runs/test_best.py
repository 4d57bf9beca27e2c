"""`best/` holds the best evaluation of the history, whatever befalls the run; and which metrics may choose it."""

import os
import random

import pytest

from realsys.config.file import load_config
from realsys.errors import ConfigError
from realsys.rollout.best_metric import check_best_metric
from realsys.runs.folder import best, files
from realsys.runs.folder.best import BestFolder, best_record
from realsys.runs.folder.files import by_step
from realsys.runs.folder.integrity import check_model
from realsys.runs.folder.run_folder import RunFolder
from support.run_folders import contents, save_step
from support.tiny import write_task

HIGHER = {"metric": "eval/reward", "mode": "max", "evaluation": "e"}


class Killed(BaseException):
    pass


def weights(text):
    return lambda folder: (folder / "model.safetensors").write_text(text) and None


def judge(folder, step, value, failed=0):
    folder.judge(step, {"eval/reward": value, "eval/failed": failed}, weights(f"{step} {value}"))


@pytest.mark.parametrize("seed", range(20))
def test_through_kills_and_rollbacks_it_is_the_best_of_the_history(tmp_path, monkeypatch, seed):
    rng, rename, mode = random.Random(seed), os.rename, ("max", "min")[seed % 2]

    def fatal_rename(*paths):
        if rng.random() < 0.1:
            raise Killed
        rename(*paths)

    for module in (best, files):
        monkeypatch.setattr(module, "sync", lambda *paths: None)
    monkeypatch.setattr(os, "rename", fatal_rename)
    history, folder = [], None
    while len(history) < 15:
        try:
            if not folder:
                del history[max(by_step(tmp_path / "checkpoints"), default=0) + 1 :]
                (folder := BestFolder(tmp_path, HIGHER | {"mode": mode})).rewind(max(0, len(history) - 1))
            step = len(history)
            value = (rng.randrange(6) + step // 2) * (1 if mode == "max" else -1) if step else 0
            if rng.random() < 0.5:
                judge(folder, step, value)
            else:  # the trainer has moved on
                folder.write_draft(step, weights(f"{step} {value}"))
                folder.write_draft(step + 1, weights("the next step's"))
                folder.judge(step, {"eval/reward": value}, None)
            history.append(value)
            record, winner = best_record(folder.path), history.index(max(history, key=abs))
            assert (record["step"], record["value"]) == (winner, history[winner]) and not check_model(folder.path)
            assert (folder.path / "model.safetensors").read_text() == f"{winner} {history[winner]}"
            assert len(by_step(tmp_path / "former_best")) <= max(1, len(by_step(tmp_path / "checkpoints")))
            if step and step % 3 == 0:
                save_step(tmp_path, step)
                folder.prune()
        except Killed:
            folder = None


def test_an_undone_best_is_set_aside_and_a_value_that_is_not_finite_never_wins(tmp_path):
    folder = BestFolder(tmp_path, HIGHER)
    for step, value in enumerate([1, float("nan"), float("inf"), None, 2]):
        judge(folder, step, value)
    assert best_record(folder.path)["step"] == 4
    BestFolder(tmp_path, HIGHER).rewind(0)
    assert best_record(folder.path)["step"] == 0 and best_record(tmp_path / "undone/best_step_4")["value"] == 2


def test_failed_episodes_do_not_win_where_lower_is_better(tmp_path):
    folder = BestFolder(tmp_path, HIGHER | {"mode": "min"})
    for step, (value, failed) in enumerate([(3, 1), (2, 1), (1, 2)]):
        judge(folder, step, value, failed)
    assert best_record(folder.path)["step"] == 1


@pytest.mark.parametrize("criterion", [HIGHER, HIGHER | {"mode": "min"}], ids=["added to", "another criterion"])
def test_a_best_that_can_t_be_simply_replaced_is_kept_whole(tmp_path, criterion):
    judge(BestFolder(tmp_path, HIGHER), 0, 1)
    if criterion == HIGHER:
        (tmp_path / "best/README.md").write_text("a model card")
    before = contents(tmp_path / "best")
    (folder := BestFolder(tmp_path, criterion)).rewind(0)
    judge(folder, 1, 2)
    assert contents(tmp_path / "best_step_0") == before and best_record(folder.path)["step"] == 1


def test_the_user_s_own_best_is_neither_replaced_nor_moved(tmp_path):
    path, run_dir = write_task(tmp_path, "a/model"), tmp_path / "run"
    (folder := RunFolder(run_dir)).begin(load_config(path), {})
    mine = contents(save_step(run_dir, 1).rename(run_dir / "best"))
    with pytest.raises(ConfigError, match="did not write"):
        folder.check(load_config(path, ["checkpoint.best=eval/reward"]), {}, fresh=False)
    BestFolder(run_dir, None).rewind(0)
    folder.set_aside()
    assert contents(run_dir / "best") == mine


def test_the_run_s_own_best_goes_with_fresh_and_is_no_input_of_it(tmp_path):
    path, run_dir = write_task(tmp_path, "a/model"), tmp_path / "run"
    (folder := RunFolder(run_dir)).begin(load_config(path), {})
    for step in (0, 1):
        judge(BestFolder(run_dir, HIGHER), step, step)
    with pytest.raises(ConfigError, match="would move or replace"):
        folder.check(load_config(path, [f"model={run_dir}/best"]), {}, fresh=False)
    with pytest.raises(ConfigError, match="has only weights"):
        RunFolder(tmp_path / "other").check(load_config(path, [f"branch_from={run_dir}/best"]), {}, fresh=False)
    assert {"best", "former_best"} <= set(os.listdir(folder.set_aside())) and not os.listdir(run_dir)


SETS = {"a": "test.jsonl", "b": "test.jsonl"}


@pytest.mark.parametrize(
    "metric, sets, reward, refusal",
    [
        ("eval/reward", None, "math", "set data.eval"),
        ("reward", "test.jsonl", "rewards.py:vowels", "did you mean 'eval/reward'"),
        ("eval/rewrd", "test.jsonl", "math", "did you mean 'eval/reward'"),
        ("eval/pass@8", "test.jsonl", "rewards.py:vowels", "follows from eval.samples"),
        ("eval/c/reward", SETS, "rewards.py:vowels", "did you mean 'eval/./reward'"),
        ("eval/logged", "test.jsonl", "rewards.py:vowels", None),
        ("eval/reward", SETS, "math", None),
        ("eval/b/pass@4", SETS, "math", None),
        ("eval/b/rewards/math/mean", SETS, "math", None),
        ("eval/b/rewards/maths/mean", SETS, "math", "did you mean 'eval/b/rewards/math/mean'"),
        ("eval/rewards/math/std", "test.jsonl", "math", "give no"),
        ("eval/rewards/vowls/mean", "test.jsonl", "rewards.py:vowels", "did you mean 'eval/rewards/vowels/mean'"),
        ("eval/rewards/vowels/logged", "test.jsonl", "rewards.py:vowels", None),
        ("eval/rewards/math_2/mean", "test.jsonl", ["math", "math"], None),
    ],
)
def test_a_metric_that_no_evaluation_can_give_is_refused(tmp_path, metric, sets, reward, refusal):
    settings = {"checkpoint": {"best": metric}, "eval": {"samples": 4, "temperature": 1}, "reward": reward}
    run = load_config(write_task(tmp_path, "a/model", data={"eval": sets}, **settings))
    if not refusal:
        return check_best_metric(run)
    with pytest.raises(ConfigError, match=refusal):
        check_best_metric(run)


def test_scores_under_another_reward_or_length_limit_are_not_compared(tmp_path):
    path = write_task(tmp_path, "a/model", data={"eval": SETS}, checkpoint={"best": "eval/reward"})

    def criterion(*overrides):
        return best.criterion_of(load_config(path, overrides), {})

    assert criterion() == criterion("trainer.lr=0.5", "eval.every=7", "sampling.temperature=0.5")
    for change in ("reward.0.weight=0.5", "data.eval.b.reward=math", "sampling.max_new_tokens=3"):
        assert criterion(change) != criterion()
    for key, one, other in [
        ("reward.0.args.threshold", "0.5", "0.6"),
        ("reward.0.args.rubric", "Is it polite?", "Is it right?"),
        ("reward", "{path: regex, args: {pattern: a+b}}", "{path: regex, args: {pattern: a*b}}"),
        ("workflow", "{path: multi_turn, args: {max_turns: 2}}", "{path: multi_turn, args: {max_turns: 3}}"),
        ("data.system_prompt", "Be brief.", "Think first."),
    ]:
        assert criterion(f"{key}={one}") != criterion(f"{key}={other}")
    for key, one, other in [
        ("password", "first", "second"),
        ("url", "http://a:1", "http://b:2"),
        ("f", "/a/x", "/b/x"),
    ]:
        assert criterion(f"reward.0.args.{key}={one}") == criterion(f"reward.0.args.{key}={other}")


def test_an_environment_may_give_a_reward_of_any_name(tmp_path):
    path = write_task(tmp_path, "a/model", data={"eval": "test.jsonl"}, checkpoint={"best": "eval/rewards/Game/mean"})
    check_best_metric(load_config(path, ["workflow={path: multi_turn, args: {environment: 'game.py:Game'}}"]))
    with pytest.raises(ConfigError, match="give no"):
        check_best_metric(load_config(path, ["workflow={path: multi_turn, args: {tools: 'game.py:move'}}"]))
