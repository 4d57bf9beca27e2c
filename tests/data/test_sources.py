import json

import pytest
import yaml

from realsys.config.file import load_config
from realsys.config.recorded import config_text
from realsys.data import sources
from realsys.errors import ConfigError
from realsys.launch.run_code import taking_snapshot
from realsys.runs.folder.run_folder import RunFolder
from realsys.runs.own_code import own_code
from realsys.runs.preflight import check_inputs

TASKS = """
import itertools, os
def rows(count, seed): return [{"prompt": f"a {seed} {n}"} for n in range(count)]
def unseeded(): yield {"prompt": os.urandom(8).hex()}
def endless(): return ({"prompt": "a"} for _ in itertools.count())
def texts(): return ["a"]
def by_column(): return {"prompt": ["a"]}
def binary(): return [{"prompt": b"a"}]
def nothing(): return []
def unnamed(): return [{"prompt": "a", "answer": 1}, {"question": "a"}]
def broken(): raise KeyError("mine")
class Own:
    async def arun_episode(self, engine, data): ...
"""


def load(folder, data, *overrides, **settings):
    (folder / "tasks.py").write_text(TASKS)
    config = {"model": "m", "run_dir": "run", "reward": "exact_match", "data": data} | settings
    (folder / "task.yaml").write_text(yaml.safe_dump(config, sort_keys=False))
    return load_config(folder / "task.yaml", overrides)


def test_a_source_inherits_from_the_run_and_an_evaluation_set_from_its_source(tmp_path):
    words = {"path": "w.csv", "prompt_key": "q", "reward": "r.py:w", "sampling": {"temperature": 0.5}}
    data = {"train": {"sums": "s.jsonl", "words": words}, "system_prompt": "Hi"}
    data["eval"] = {"words": {"path": "wt.csv", "system_prompt": None}, "other": "tasks.py:rows"}
    overrides = "data.train.sums.weight=3", "data.train.sums.template={a}", "data.train.words.reward.0.weight=2"
    run = load(tmp_path, data, *overrides, sampling={"top_k": 5})
    for config in (run, load_config(run.plain())):  # as the workers and a resume read it
        found = {
            x.key: (x.path, x.weight, x.run.data.prompt_key, x.run.data.system_prompt, x.run.sampling.temperature)
            for x in config.sources
        }
        assert found == {
            "train.sums": (f"{tmp_path}/s.jsonl", 3, "prompt", "Hi", 1),
            "train.words": (f"{tmp_path}/w.csv", None, "q", "Hi", 0.5),
            "eval.words": (f"{tmp_path}/wt.csv", None, "q", None, 0.5),
            "eval.other": (f"{tmp_path}/tasks.py:rows", None, "prompt", "Hi", 1),
        }
        rewards = [(x.run.reward[0].path, x.run.reward[0].weight) for x in config.sources]
        assert rewards == [("exact_match", 1), *[(f"{tmp_path}/r.py:w", 2)] * 2, ("exact_match", 1)]
        assert {x.run.sampling.top_k for x in config.sources} == {5}
        assert config.train_sources["sums"].run.data.template == "{a}"


@pytest.mark.parametrize(
    ("data", "settings", "message"),
    [
        ({"train": {"a": {"path": "x", "weight": 0}, "b": {"path": "x", "weight": 0}}}, {}, "weight of 0"),
        ({"train": {"a": {"path": "x", "weight": -1}}}, {}, "data.train.a.weight should be greater"),
        ({"train": {"a": {"path": "x", "wieght": 1}}}, {}, "'data.train.a.wieght'; did you mean 'weight'"),
        ({"train": {"a": {"weight": 1}}}, {}, "data.train.a.path must be given"),
        ({"train": {"path": "x"}}, {}, "sources by name"),
        ({"train": {"path": "x", "weight": 1}}, {}, "sources by name"),
        ({"train": ["x", "y"]}, {}, "sources by name"),
        ({"train": {"a": {"path": "x", "rollout": {}}}}, {}, "did you mean 'rollout' at the top level"),
        ({"train": "x"}, {"models": {"judge": "http://localhost:1/v1"}}, "models.judge: .* goes under `url`"),
        ({"train": {}}, {}, "1 to 256 sources"),
        ({"train": {"a/b": "x"}}, {}, "a source's name"),
        ({"train": {"a": {"path": "x", "args": {"n": 1}}}}, {}, "args are for a function"),
        ({"train": "x", "eval": {"a": {"path": "x", "weight": 1}}}, {}, "eval.a.weight does not apply"),
        ({"train": {"a": {"path": "x", "weight": 1}}, "sampler": "s.py:S"}, {}, "the sampler chooses"),
        ({"train": {"a": {"path": "x", "sampling": {"temperature": 0}}}}, {}, "data.train.a.sampling: training needs"),
        ({"train": {"a": {"path": "x", "sampling": {"topk": 1}}}}, {}, "did you mean 'top_k'"),
        ({"train": {"a": {"path": "x", "reward": "r.py:r"}, "b": "x"}}, {"reward": None}, "train.b: reward must be"),
        ({"train": {"a": {"path": "x", "sampling": {"top_k": 5}}}}, {"server": {"backend": "vllm"}}, "train.a: top_p"),
    ],
)
def test_bad_sources_are_refused(tmp_path, data, settings, message):
    with pytest.raises(ConfigError, match=message):
        load(tmp_path, data, **settings)


@pytest.mark.parametrize("key", ["split", "subset"])
def test_a_file_refuses_its_own_split_or_subset_and_not_an_inherited_one(tmp_path, key):
    (tmp_path / "a.jsonl").write_text('{"prompt": "a"}')
    train = {"own": {"path": "a.jsonl", key: "test"}, "inherits": "a.jsonl"}
    own, inherits = load(tmp_path, {"train": train, "train_split": "train[:9]", "subset": "main"}).sources
    assert len(sources.open_source(inherits, {})) == 1
    with pytest.raises(ConfigError, match="own: split and subset don't apply to a file"):
        sources.open_source(own, {})


def test_null_turns_profiling_off(tmp_path):
    assert load(tmp_path, {"train": "x"}, "profile.steps=null", profile={"steps": [2]}).profile.steps == []


@pytest.mark.parametrize(
    ("function", "message"),
    [
        ("rows", "args don't fit .*count"),
        ("endless", "gives over 100 rows"),
        ("texts", "row 0 of .* should be a dict"),
        ("by_column", "should return or yield rows"),
        ("binary", "row 0 of .* type bytes"),
        ("nothing", "gave no rows"),
        ("unnamed", r"tasks.py:unnamed, row 1 has no 'prompt'"),
        ("broken", "KeyError: 'mine'"),
        ("rwos", "did you mean 'rows'"),
    ],
)
def test_a_bad_function_is_refused(tmp_path, monkeypatch, function, message):
    monkeypatch.setattr(sources, "MAX_FUNCTION_ROWS", 100)
    run = load(
        tmp_path,
        {"train": f"tasks.py:{function}"},
        reward="exact_match" if function == "unnamed" else None,
        workflow=None if function == "unnamed" else "tasks.py:Own",
    )
    with pytest.raises(ConfigError, match=message):
        check_inputs(run)


@taking_snapshot()
def test_a_resume_has_the_rows_that_a_random_function_gave_at_first(tmp_path, tiny_model):
    def check(earlier, *overrides):
        data = {"train": {"a": "tasks.py:unseeded", "b": {"path": "tasks.py:rows", "args": {"count": 2}}}}
        run = load(tmp_path, data, *overrides, model=tiny_model, seed=7, reward=None, workflow="tasks.py:Own")
        return run, check_inputs(run, earlier=earlier)

    run, first = check(None)
    assert first.first_rows["b"] == [{"prompt": "a 7 0"}, {"prompt": "a 7 1"}]
    folder = RunFolder(run.run_dir)
    folder.begin(run, first.digests)
    folder.keep_rows(first.function_rows)
    (folder.path / "metrics.jsonl").write_text(json.dumps({"step": 1, "loss": 0}) + "\n")
    assert folder.earlier_run(run, fresh=False) == folder.path  # although it was killed before its first checkpoint
    assert check(folder.path)[1].first_rows == first.first_rows != check(None)[1].first_rows
    folder.check(run, check(folder.path, "data.train.a.weight=2")[1].digests, fresh=False)
    for change, key in (("data.train.b.args.count=3", "b"), ("data.train.c=" + f"{tmp_path}/tasks.py:unseeded", "c")):
        with pytest.raises(ConfigError, match=f"^data.train.{key} changed since the run"):
            folder.check(run, check(folder.path, change)[1].digests, fresh=False)


@pytest.mark.parametrize("name", ["json_schema", "env"])
def test_the_name_of_a_source_does_not_decide_what_is_redacted(tmp_path, name):
    reward = {"path": "r.py:judge", "args": {"api_key": "sk-0123456789abcdef"}}
    source = {"path": "a.jsonl", "system_prompt": "Answer in few words", "reward": reward}
    text = config_text(load(tmp_path, {"train": {name: source}}))
    assert "sk-0123456789abcdef" not in text and "Answer in few words" in text


def test_a_resume_records_a_key_that_a_source_gains_and_a_section_that_is_turned_on(tmp_path):
    data = {"train": {"a": "a.jsonl"}}
    (folder := RunFolder(tmp_path / "run")).begin(load(tmp_path, data), {})
    (folder.path / "metrics.jsonl").write_text(json.dumps({"step": 1, "loss": 0}) + "\n")
    changes = folder.begin(load(tmp_path, data, "data.train.a.sampling.temperature=0.5", "trainer.distill.coef=2"), {})
    assert sorted(changes) == [
        "data.train.a.sampling.temperature: (not set) -> 0.5",
        "trainer.distill.coef: (not set) -> 2.0",
        'trainer.distill.teacher: (not set) -> "teacher"',
    ]


def test_an_evaluation_set_samples_as_it_says_whatever_eval_says(tmp_path):
    sets = {"own": {"path": "b.jsonl", "sampling": {"temperature": 0.7, "max_new_tokens": 9}}, "a": "b.jsonl"}
    sets["greedy"] = {"path": "b.jsonl", "sampling": {"temperature": 0}}
    data = {"train": {"a": {"path": "a.jsonl", "sampling": {"temperature": 0.5}}}, "eval": sets}
    run = load(tmp_path, data, eval={"temperature": 0.2, "max_new_tokens": 30})
    found = [(x.run.eval_sampling.temperature, x.run.eval_sampling.max_new_tokens) for x in run.eval_sources.values()]
    assert found == [(0.7, 9), (0.2, 30), (0, 30)]


@taking_snapshot()
def test_a_function_that_gives_the_training_rows_for_the_evaluation_is_named(tmp_path, tiny_model, capsys):
    def rows(**args):
        return {"path": "tasks.py:rows", "args": args}

    data = {"train": {"a": rows(count=9)}, "eval": {"same": rows(count=3), "other": rows(count=3, seed=1)}}
    check_inputs(load(tmp_path, data, model=tiny_model, reward=None, workflow="tasks.py:Own"))
    said = "".join(capsys.readouterr())
    assert "data.eval.same begins with the rows of data.train.a" in said and "data.eval.other" not in said


@pytest.mark.parametrize("adapter", ["verifiers", "openenv"])
def test_the_code_snapshot_has_the_environment_of_a_source_s_adapter(tmp_path, adapter):
    workflow = {"path": adapter, "args": {"environment": "tasks.py:Own"}}
    run = load(tmp_path, {"train": {"a": {"path": "a.jsonl", "workflow": workflow}}})
    assert ("workflow", f"{tmp_path}/tasks.py:Own") in own_code(run)


@pytest.mark.parametrize("written", [{"importance_cap": 2}, {"importance": {"high": 2}}])
@pytest.mark.parametrize("key", ["importance_cap", "importance.high"])
def test_an_override_of_the_importance_bound_holds_under_either_name(tmp_path, written, key):
    run = load(tmp_path, {"train": "a.jsonl"}, f"trainer.{key}=5", trainer=written)
    assert run.trainer.importance.high == 5


def test_a_function_takes_no_split(tmp_path):
    with pytest.raises(ConfigError, match="split and subset don't apply to a function"):
        load(tmp_path, {"train": "a.jsonl", "eval": {"a": {"path": "tasks.py:rows", "split": "test"}}})
