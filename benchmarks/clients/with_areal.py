"""AReaL's RemoteSGLangEngine, unpatched, through an update from disk and one over gloo, each in mid-generation."""

import asyncio
import json
import sys
import tempfile
import time
from pathlib import Path

import requests
import torch.distributed as dist
from areal.api import ModelRequest, ParamSpec, WeightUpdateMeta
from areal.api.alloc_mode import ModelAllocation
from areal.api.cli_args import GenerationHyperparameters, InferenceEngineConfig, NameResolveConfig
from areal.engine.core.distributed import init_custom_process_group
from areal.engine.sglang_remote import RemoteSGLangEngine
from areal.utils import name_resolve, names
from areal.utils.network import find_free_ports
from safetensors.torch import load_file

url, result, *folders = sys.argv[1:]
name_resolve.reconfigure(NameResolveConfig(nfs_record_root=tempfile.mkdtemp(dir=Path(result).parent)))
config = InferenceEngineConfig(backend="sglang:d1", experiment_name="e", trial_name="t", consumer_batch_size=1)
engine = RemoteSGLangEngine(config)
engine.initialize(addr=url.removeprefix("http://"), train_data_parallel_size=1)

(port,) = find_free_ports(1)
meta = WeightUpdateMeta(
    "xccl",
    gen_allocation=ModelAllocation.from_str("sglang:d1"),
    nccl_master_address="127.0.0.1",
    nccl_master_port=port,
    nccl_group_name="update",
)
joining = engine.init_weights_update_group(meta)
group = init_custom_process_group("gloo", f"tcp://127.0.0.1:{port}", world_size=2, rank=0, group_name="update")
joining.result()


def from_disk():
    name_resolve.add(names.update_weights_from_disk("e", "t", engine.get_version()), str(time.time()))
    engine.update_weights_from_disk(WeightUpdateMeta("disk", folders[1], clear_checkpoint_after_load=False)).result()


def over_gloo():
    tensors = list(load_file(Path(folders[2], "model.safetensors")).items())
    for bucket in (tensors[:7], tensors[7:]):
        specs = [ParamSpec(name, tuple(tensor.shape), "float32") for name, tensor in bucket]
        receiving = engine.update_weights_from_distributed(meta, specs)
        for _, tensor in bucket:
            dist.broadcast(tensor, 0, group)
        receiving.result()


def interrupt():
    for update in (from_disk, over_gloo):
        while not requests.get(f"{url}/v1/loads").json()["loads"][0]["num_running_reqs"]:
            time.sleep(0.01)
        engine.pause_generation()
        update()
        engine.set_version(engine.get_version() + 1)
        engine.continue_generation()


async def main():
    gconfig = GenerationHyperparameters(max_new_tokens=1500, max_tokens=2000, ignore_eos=True)
    return await asyncio.gather(
        engine.agenerate(ModelRequest(input_ids=[5, 6], gconfig=gconfig)), asyncio.to_thread(interrupt)
    )


reply, _ = asyncio.run(main())
engine.destroy()
assert (len(reply.output_tokens), set(reply.output_versions)) == (1500, {0, 1, 2})
Path(result).write_text(json.dumps([[[5, 6], reply.output_tokens, reply.output_logprobs, reply.output_versions]]))
