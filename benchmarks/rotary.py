"""CPU time of a decode step and of a forward and backward pass, with three ways to apply rotary embeddings.

`ours` is the copied attention `forward` of realsys/models/elementwise.py. `kernelize` installs the same kernel through
the `kernels` package, and `plain` is transformers' own function.
"""

import argparse
import logging
import statistics
import time

import kernels
import torch

from realsys.models.elementwise import use_fused_kernels
from realsys.models.loading import choose_dtype, load_model
from realsys.models.source import find_model
from realsys.serving.engine import Engine
from realsys.serving.engine.sequence import Sequence


def kernel_repository(rotate):
    class Rotary(torch.nn.Module):
        def forward(self, q, k, cos, sin, unsqueeze_dim=1):
            return rotate(q, k, cos, sin)

    class Repository:
        def load(self):
            return Rotary

    return Repository()


def compare(name, model, work, rounds):
    ours = {layer.self_attn: vars(layer.self_attn)["forward"] for layer in model.model.layers}
    rotate = next(iter(ours.values())).func.__globals__["apply_rotary_pos_emb"]
    mapping = {"rotary_pos_emb": {"cpu": kernel_repository(rotate)}}
    seconds = {"ours": [], "kernelize": [], "plain": []}
    for number in range(rounds + 1):
        for way in list(seconds)[:: 1 if number % 2 else -1]:
            with kernels.use_kernel_mapping(mapping if way == "kernelize" else {}, inherit_mapping=False):
                for module, forward in ours.items():
                    kernels.kernelize(module, mode=kernels.Mode.TRAINING, device="cpu")
                    module.forward = forward
                    if way != "ours":
                        del module.forward
            start = time.process_time()
            work()
            if number:  # the first round warms up
                seconds[way].append(time.process_time() - start)
    print(f"{name}: {1000 * statistics.median(seconds['ours']):.1f} ms with ours")
    for way in ("kernelize", "plain"):
        ratios = [theirs / own - 1 for own, theirs in zip(seconds["ours"], seconds[way], strict=True)]
        low, median, high = statistics.quantiles(ratios)
        print(f"  {way}: {median:+.1%}, with quartiles {low:+.1%} and {high:+.1%}", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    folder, cpu = find_model(parser.parse_args().model), torch.device("cpu")
    logging.disable(logging.WARNING)  # `kernelize` warns about each layer that it leaves alone
    torch.set_num_threads(1)
    print(dtype := choose_dtype("auto", cpu))
    for batch in (1, 32):
        engine = Engine(load_model(folder, dtype, cpu), kv_cache_tokens=8192)
        for number in range(batch):
            engine.submit(Sequence([100 + number, 200], 100, 1.0))
        engine.step()
        compare(f"decode, batch of {batch}", engine._model_version.model, engine.step, 30)
    use_fused_kernels(model := load_model(folder, dtype, cpu))
    ids = torch.arange(512).view(1, -1)
    compare("512 tokens, forward and backward", model, lambda: model.model(ids)[0].square().mean().backward(), 6)


if __name__ == "__main__":
    main()
