"""The memory plan counts a hybrid's recurrent states, and the dry run knows that it can't be divided."""

import math

import pytest

from realsys.config import ServerConfig
from realsys.config.file import load_config
from realsys.errors import ConfigError
from realsys.launch.hardware import Memory
from realsys.memory.entry_points import engine_options
from realsys.memory.estimate import Device
from realsys.memory.planner import make_plan
from realsys.memory.workload import run_workload
from realsys.models.attention import use_fast_path
from realsys.models.outline import Mixers, outline, outline_of
from realsys.runs.preflight import check_inputs
from support.families import make_family, save_family
from support.tiny import write_task


@pytest.mark.parametrize(
    "family", ["qwen3_next", "olmo_hybrid", "kimi_linear", "lfm2", "granitemoehybrid", "nemotron_h", "falcon_h1"]
)
def test_the_files_tell_the_size_of_a_sequence_s_states(tmp_path, family):
    model = make_family(family)
    model.save_pretrained(tmp_path)
    held = 4 * sum(map(math.prod, use_fast_path(model).states.values()))
    assert outline(str(tmp_path)).mixers.state_bytes == outline_of(model).mixers.state_bytes == held > 0


def test_the_states_shrink_with_the_cache_until_the_server_fits():
    mixers = Mixers(48, 10240, 4, 48, 128, 6144, True)  # 157 MB a sequence, like Qwen3.5-27B's
    shape = outline_of(make_family("lfm2"))._replace(mixers=mixers, cached=32768, context=32768, context_limit=32768)
    run = load_config({"model": "m", "data": {"train": "t"}, "reward": "math"}, ["trainer.batch_size=64"])
    work, states = run_workload(run, shape, "bfloat16", 300), []
    for size in (20 * 10**9, 200 * 10**9):
        outcome = make_plan(work, [Device("GPU 0", True, Memory(size, size, True), servers=1)])
        states.append(engine_options(outcome.plan, ServerConfig())["recurrent_states"])
        assert outcome.fits and outcome.needs[0].parts["recurrent states"] > states[-1] * mixers.state_bytes
    assert 32 < states[0] < work.sequences < states[1] < 2 * work.sequences


def test_the_dry_run_refuses_tensor_parallelism(tmp_path):
    path = write_task(tmp_path, save_family(tmp_path / "model", "lfm2"), server={"tensor_parallel": 2})
    with pytest.raises(ConfigError, match="can't divide this model's recurrent layers"):
        check_inputs(load_config(path))
