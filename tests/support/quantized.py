"""Tiny models in the quantised formats that transformers can dequantise."""

import json

import torch
from safetensors.torch import load_file, save_file

from support.families import make_family
from support.tiny import make_tokenizer, save_model


def save_fp8(folder):
    """A dense model with a multi-token head. Returns the dequantised tensors."""
    save_model(folder, "qwen2")
    exact = load_file(folder / "model.safetensors") | {"mtp.up_proj.weight": torch.randn(32, 16)}
    stored = dict(exact)
    for name in [name for name in exact if name.endswith("_proj.weight")]:
        scales = torch.rand(exact[name].shape[0] // 16, exact[name].shape[1] // 16) + 0.5
        stored[name], stored[f"{name}_scale_inv"] = exact[name].to(torch.float8_e4m3fn), scales
        exact[name] = stored[name].float() * torch.kron(scales, torch.ones(16, 16))
    _save(folder, stored, quant_method="fp8", weight_block_size=[16, 16])
    return exact


def save_mxfp4(folder):
    """gpt-oss, with random experts. Returns the names of the dequantised tensors."""
    model = make_family("gpt_oss")
    model.config.intermediate_size = 32  # a block has 32 values
    type(model)(model.config).save_pretrained(folder)
    make_tokenizer().save_pretrained(folder)
    stored = load_file(folder / "model.safetensors")
    names = set(stored)
    for name in [name for name in stored if name.endswith("_proj")]:
        experts, inputs, outputs = stored.pop(name).shape
        stored[f"{name}_blocks"] = torch.randint(256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8)
        stored[f"{name}_scales"] = torch.randint(121, 124, (experts, outputs, inputs // 32), dtype=torch.uint8)
    _save(folder, stored, quant_method="mxfp4")
    return names


def _save(folder, tensors, **quantization):
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": quantization}))
