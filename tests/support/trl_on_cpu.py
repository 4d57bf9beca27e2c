"""Trains with TRL against a server: `python -m support.trl_on_cpu KIND MODEL URL FOLDER`.

A CPU forces three changes, and there are no others:
- The package `vllm` is a stand-in. TRL takes three functions from it, which here use gloo in place of NCCL.
- `VLLMClient.init_communicator` refuses a CPU, so it is told that the device is "cuda".
- `AsyncGRPOTrainer` needs FlashAttention, for which SDPA stands in, and asks for its GPU's peak rate.
"""

import importlib.machinery
import itertools
import json
import os
import sys
import types
from pathlib import Path
from unittest import mock

import torch

from realsys.weights.transports.process_group import host_store
from realsys.weights.transports.vllm_group import VllmGroup
from support.vllm_sender import packed

RELEASE = (0, 35)
STEPS = 3


def free_port():
    return host_store("127.0.0.1", 0, 1, 60).port


def install_vllm(folder, dies):
    def trainer_init(info):
        store = host_store(info["master_address"], info["master_port"], info["world_size"], 300)
        group = VllmGroup(store, 0, info["world_size"], 300, torch.device("cpu"))
        return types.SimpleNamespace(broadcast=group.broadcast, group=types.SimpleNamespace())

    def produce(iterator, group, src, post_iter_func):
        for buffer in packed(list(map(post_iter_func, iterator)), RELEASE, 1 << 30):
            if dies:
                os._exit(9)
            group.broadcast(buffer, src)

    transfer = "vllm.distributed.weight_transfer"
    modules = {
        "vllm": {"LLM": None, "RequestOutput": None, "SamplingParams": None},  # imported for the colocated mode
        "vllm.sampling_params": {"StructuredOutputsParams": None},
        "vllm.utils.network_utils": {"get_ip": lambda: "127.0.0.1", "get_open_port": free_port},
        f"{transfer}.nccl_common": {"trainer_init": trainer_init},
        f"{transfer}.packed_tensor": {"packed_nccl_broadcast_producer": produce},
    }
    for name, content in modules.items():
        sys.modules[name] = types.ModuleType(name)
        vars(sys.modules[name]).update(content, __spec__=importlib.machinery.ModuleSpec(name, None), __path__=[])
    (info := folder / "vllm.dist-info").mkdir(parents=True)
    (info / "METADATA").write_text("Name: vllm\nVersion: {}.{}.0\n".format(*RELEASE))
    (info / "top_level.txt").write_text("vllm\n")
    sys.path.append(str(folder))


def varlen_attention(q, k, v, cu_seqlens_q, cu_seqlens_k, softmax_scale, **options):
    parts = []
    for rows, keys in zip(*(itertools.pairwise(each.tolist()) for each in (cu_seqlens_q, cu_seqlens_k)), strict=True):
        heads = [each[slice(*span)].transpose(0, 1) for each, span in ((q, rows), (k, keys), (v, keys))]
        length, total = heads[0].shape[1], heads[1].shape[1]
        mask = torch.ones(length, total, dtype=torch.bool).tril(total - length)
        attend = torch.nn.functional.scaled_dot_product_attention
        parts.append(attend(*heads, mask, scale=softmax_scale, enable_gqa=True).transpose(0, 1))
    return torch.cat(parts)


def odd_ids(completion_ids, **columns):
    return [float(sum(token % 2 for token in ids)) for ids in completion_ids]


def main(kind, model, url, folder):
    install_vllm(folder, dies=kind == "dies")
    import datasets
    import trl
    from trl.generation.vllm_client import VLLMClient

    rows = [{"prompt": [{"role": "user", "content": f"a {letter} ?"}]} for letter in "abcdefghijklmnop"]
    settings = {"output_dir": str(folder), "use_cpu": True, "bf16": False, "report_to": "none", "save_strategy": "no"}
    settings |= {"max_steps": STEPS, "logging_steps": 1, "learning_rate": 0.01, "disable_tqdm": True}
    settings |= {"num_generations": 4, "max_completion_length": 8, "temperature": 0.8, "vllm_server_base_url": url}
    settings["top_k"] = 5 if kind.endswith("top_k") else 0
    if kind.startswith("images"):
        from support.vlms import picture

        rows = [row | {"image": picture(48, 24 + 8 * number)} for number, row in enumerate(rows[:6])]
    data = datasets.Dataset.from_list(rows)
    if kind.startswith("async"):
        from trl.trainer import async_grpo_trainer

        async_grpo_trainer._flash_attn = lambda: types.SimpleNamespace(flash_attn_varlen_func=varlen_attention)
        async_grpo_trainer.get_peak_flops_per_device = lambda *args: 1e12
        config = trl.AsyncGRPOConfig(**settings, max_staleness=1, max_concurrent_rollouts=8)
        trainer = trl.AsyncGRPOTrainer(model, odd_ids, args=config, train_dataset=data)
    else:
        connect = VLLMClient.init_communicator
        config = trl.GRPOConfig(**settings, use_vllm=True, vllm_mode="server", vllm_group_port=free_port())
        with mock.patch.object(VLLMClient, "init_communicator", lambda self, device: connect(self, "cuda")):
            trainer = trl.GRPOTrainer(model, odd_ids, config, train_dataset=data)
    trainer.train()
    if not kind.startswith("async"):  # it sends a version only when it next generates
        trainer.vllm_generation.sync_weights()
    torch.save(dict(trainer.model.named_parameters()), folder / "weights.pt")
    (folder / "log.json").write_text(json.dumps(trainer.state.log_history))


if __name__ == "__main__":
    main(*sys.argv[1:4], Path(sys.argv[4]))
