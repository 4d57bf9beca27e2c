"""Bytes to another host for each update, in real steps on the quickstart's sums."""

import argparse
import contextlib
import json
import random
import runpy
import socket
import statistics
import tempfile
import threading
import time
from pathlib import Path

import torch

from realsys import config
from realsys.control.security import Secret
from realsys.launch.resources import memory_backed_folder
from realsys.models.loading import load_model
from realsys.models.source import find_model
from realsys.models.tokenizer import load_tokenizer
from realsys.rollout.episode import Episode, Sample
from realsys.serving.engine import Engine
from realsys.serving.engine.sequence import Sequence
from realsys.training.policy import Policy
from realsys.training.trainer import Trainer
from realsys.weights.sync import Publisher, Receiver
from realsys.weights.version import version_of

SUMS = Path(__file__).parent.parent / "examples" / "sums"
CPU, NEW_TOKENS = torch.device("cpu"), 16


class Meter:
    """A TCP relay for one connection, which counts what passes either way: encryption and requests too."""

    def __init__(self, endpoint: str) -> None:
        self._listener, self._counts = socket.create_server(("127.0.0.1", 0)), [0, 0]
        self.endpoint = f"tcp://127.0.0.1:{self._listener.getsockname()[1]}"
        threading.Thread(target=self._relay, args=(int(endpoint.rpartition(":")[2]),), daemon=True).start()

    @property
    def bytes(self) -> int:
        return sum(self._counts)

    def _relay(self, port: int) -> None:
        near, far = self._listener.accept()[0], socket.create_connection(("127.0.0.1", port))
        threading.Thread(target=self._pass, args=(near, far, 0), daemon=True).start()
        self._pass(far, near, 1)

    def _pass(self, source: socket.socket, sink: socket.socket, way: int) -> None:
        sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        with contextlib.suppress(OSError):
            while data := source.recv(1 << 20):
                self._counts[way] += len(data)
                sink.sendall(data)


def roll_out(engine: Engine, tokenizer, rows: list[dict], size: int, rng: random.Random) -> list[list[Episode]]:
    """A group for each row, scored as examples/sums.yaml does."""
    rewards, stops, groups = runpy.run_path(str(SUMS / "rewards.py")), frozenset([tokenizer.eos_token_id]), []
    for row in rows:
        chat = [{"role": "user", "content": row["prompt"]}]
        prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=False)
        groups.append([Sequence(prompt, NEW_TOKENS, stop_ids=stops, seed=rng.getrandbits(62)) for _ in range(size)])
        for sequence in groups[-1]:
            engine.submit(sequence)
    while engine.busy:
        engine.step()

    def episode(row: dict, s: Sequence) -> Episode:
        text = tokenizer.decode(s.output, skip_special_tokens=True)
        (right,), (finished,) = rewards["right"]([text], [row["answer"]]), rewards["finished"]([s.finish])
        sample = Sample(s.prompt, s.output, [1] * len(s.output), s.logprobs, s.versions, s.finish)
        return Episode([sample], 0.6 * (right and finished) + 0.2 * right + 0.2 * finished)

    return [[episode(row, sequence) for sequence in group] for row, group in zip(rows, groups, strict=True)]


def differing(ours: dict, theirs: dict) -> int:
    """The elements whose bits differ."""
    assert ours.keys() == theirs.keys()
    return sum(int((ours[name].view(torch.int16) != theirs[name].view(torch.int16)).sum()) for name in ours)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--steps", type=int, default=10)
    parser.add_argument("--lr", type=float, default=1e-5)
    parser.add_argument("--prompts", type=int, default=4)
    parser.add_argument("--group-size", type=int, default=8)
    parser.add_argument("--every", type=int, default=1, help="fetch only each n-th version, as a server that lags")
    args = parser.parse_args()
    model, settings, rng = find_model(args.model), config.TrainerConfig(lr=args.lr), random.Random(0)
    sources = {"train": config.Sampling(temperature=1.0, max_new_tokens=NEW_TOKENS)}
    trainer = Trainer(Policy(model, torch.bfloat16, CPU, settings), settings, sources)
    engine, tokenizer = Engine(load_model(model, torch.bfloat16, CPU), kv_cache_tokens=4096), load_tokenizer(model)
    rows = [json.loads(line) for line in (SUMS / "train.jsonl").read_text().splitlines()]
    held, sent = engine.weights, []
    size, elements = sum(each.nbytes for each in held.values()), sum(each.numel() for each in held.values())
    print(f"{args.model} in bfloat16 is {size:,} bytes. The server has version 0 already.")
    print(f"{'version':>7}{'grad norm':>11}{'changed':>9}{'bytes':>13}{'of the model':>14}{'CPU s, both ends':>18}")
    with contextlib.ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory(dir=memory_backed_folder(3 * size)))
        secret = Secret.for_new_run(folder)
        source = stack.enter_context(contextlib.closing(Publisher(folder, secret)))
        receiver, meter = stack.enter_context(contextlib.closing(Receiver(secret, None))), Meter(source.address)
        for number in range(args.steps + 1):
            if number:
                work = trainer.step(roll_out(engine, tokenizer, rng.sample(rows, args.prompts), args.group_size, rng))
                try:
                    while True:
                        next(work)
                except StopIteration as end:
                    norm = end.value["grad_norm"]
            if number % args.every:
                continue
            version = version_of(
                (0, number), [source.publish((0, number), trainer.policy.shard) | {"source": meter.endpoint}]
            )
            before, started = meter.bytes, time.process_time()
            arrived = receiver.receive(version, held)
            count, seconds, changed = meter.bytes - before, time.process_time() - started, differing(arrived, held)
            assert differing(arrived, trainer.policy.weights) == 0, f"version {number} is not the trainer's"
            engine.swap(held := arrived, number)
            source.release((0, number))
            sent += [count] * (number > 0)
            shares = f"{changed / elements:9.2%}{count:13,}{count / size:14.2%}"
            print(f"{number:7}{f'{norm:.2f}' if number else '':>11}{shares}{seconds:18.2f}", flush=True)
    for name, count in (("mean", statistics.fmean(sent)), ("largest", max(sent))):
        print(f"{name} update: {count:,.0f} bytes, {count / size:.2%} or 1/{size / count:.0f} of the model")
    print("every version arrived bit-identical")


if __name__ == "__main__":
    main()
