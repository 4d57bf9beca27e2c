import pytest

from realsys.config.file import load_config

BASE = {"model": "m", "data": {"train": "rows.jsonl"}, "reward": "math"}


@pytest.mark.parametrize("key", ["workflow", "workflows.chat"])
def test_a_workflow_given_by_name_takes_arguments(key):
    run = load_config(BASE, [f"{key}=multi_turn", f"{key}.args.max_turns=3"])
    workflow = run.workflow or run.workflows["chat"]
    assert (workflow.path, workflow.args) == ("multi_turn", {"max_turns": 3})
