"""A trainer's publisher in a process of its own, on a real or a simulated GPU. It obeys lines of JSON."""

import gc
import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch

from realsys.control.security import Secret
from realsys.weights.shards import LocalShard
from realsys.weights.sync import Publisher
from realsys.weights.version import version_of
from support.simulated_cuda.card import current

PATIENCE = 120


def weights_of(number, device="cpu"):
    """Version `number`. From one to the next, an element in 50 of the largest tensor changes."""
    generator = torch.Generator().manual_seed(0)
    large = torch.randn(2200, 2500, generator=generator).bfloat16()  # more chunks than are in flight at once
    large.view(torch.int16).view(-1)[::50] += number
    small = {"odd": large[0, :3].clone(), "scalar": torch.tensor(float(number))}
    small["transposed"] = torch.randn(8, 50, generator=generator).T + number
    return {name: tensor.to(device) for name, tensor in {"large": large, **small}.items()}


class TrainerProcess:
    """`trainer("publish", 3)` calls that method of `_Trainer` there."""

    def __init__(self, environment):
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        self.process = subprocess.Popen([sys.executable, "-m", __name__], env=environment, text=True, **pipes)
        self._reader = ThreadPoolExecutor(1)

    def __call__(self, *order):
        print(json.dumps(order), file=self.process.stdin, flush=True)
        return json.loads(self._reader.submit(self.process.stdout.readline).result(PATIENCE))

    def close(self):
        self.process.kill()
        self.process.communicate(timeout=PATIENCE)
        self._reader.shutdown()


class _Trainer:
    publishers = ()

    def start(self, folder, secret_file, ranks=1):
        for publisher in self.publishers:
            publisher.close()
        self.weights, self.publishers = weights_of(0, "cuda"), []
        for rank in range(ranks):
            os.makedirs(own := f"{folder}/{rank}", exist_ok=True)
            self.publishers.append(Publisher(own, Secret(Path(secret_file)), "127.0.0.1", on_gpu=True))
        gc.collect()  # or the last test's tensors would be freed in the middle of this one
        self.counts()

    def publish(self, number):
        for name, tensor in weights_of(number).items():
            self.weights[name].copy_(tensor)
        shards = [LocalShard(self.weights, None, rank, len(self.publishers)) for rank in range(len(self.publishers))]
        version = version_of((0, number), [each.publish((0, number), shards.pop(0)) for each in self.publishers])
        for tensor in self.weights.values():
            tensor.zero_()  # the next step is under way
        return version

    def release(self, number):
        for publisher in self.publishers:
            publisher.release((0, number))

    def corrupt(self):
        self.publishers[0]._copy.buffer.tensor[70_000] ^= 1
        torch.cuda.synchronize()

    def counts(self):
        """Since the last call, on the simulated card."""
        if card := current.card:
            counts = {"used": card.used, "peak": card.peak, "to host": card.copied["to host"]}
            card.reset_counts()
            return counts


if __name__ == "__main__":
    trainer = _Trainer()
    for line in sys.stdin:
        method, *args = json.loads(line)
        print(json.dumps(getattr(trainer, method)(*args)), flush=True)
