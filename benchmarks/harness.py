"""What the timed commands share: their flags, their processes and their reports.

The measuring process never imports torch, so it takes no share of the pages and threads that it measures.
"""

import argparse
import contextlib
import json
import multiprocessing
import os
import signal
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import psutil

from peer_env import go_offline
from realsys.models.source import find_model

REALSYS = [sys.executable, "-m", "realsys"]


def make_parser(description: str, systems: list[str], rounds: int) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a hub name or an absolute path")
    add("--dtype", choices=["auto", "float32", "bfloat16"], default="auto", help="of every system")
    add("--systems", nargs="*", choices=systems, default=systems, help="default: all")
    add("--rounds", type=int, default=rounds, help=f"default: {rounds}")
    add("--json", type=Path, metavar="FILE", help="where to write the figures, for chart.py")
    return parser


def begin(args: argparse.Namespace) -> None:
    """Fetch the model, leave the network, and settle the dtype."""
    args.model = find_model(args.model)
    go_offline()
    exit_on_signals()
    if args.dtype == "auto":
        args.dtype = apart(_auto_dtype)
    print(f"every system computes in {args.dtype}")


def exit_on_signals() -> None:
    for number in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) == signal.SIG_DFL:
            signal.signal(number, lambda *_: sys.exit(1))  # so that the children are ended


def _auto_dtype() -> str:
    import torch

    from realsys.models.loading import choose_dtype

    return str(choose_dtype("auto", torch.device("cpu"))).removeprefix("torch.")


def apart(function: Callable[..., Any], *args: Any) -> Any:
    """Its result, from a process that then ends."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        return pool.submit(function, *args).result()


def questions(model: str, data: Path, count: int) -> list[list[int]]:
    """GSM8K's first questions, through the chat template."""
    from realsys.models.tokenizer import load_tokenizer

    chats = [[{"role": "user", "content": row["question"]}] for row in read_lines(data)[:count]]
    return load_tokenizer(model).apply_chat_template(chats, add_generation_prompt=True, return_dict=False)


def read_lines(path: Path, start: int = 0) -> list[Any]:
    """Of a JSONL file, which may be being written."""
    return [json.loads(line) for line in path.read_bytes().split(b"\n")[start:-1]]


class Child:
    """A command, with all that it starts. Leaving the `with` block kills them."""

    def __init__(self, name: str, argv: list[Any], env: dict[str, str]) -> None:
        self.name, self._log = name, tempfile.TemporaryFile()  # noqa: SIM115
        # In its own session, since a group with a stopped member gets SIGHUP when the shell that started it ends.
        streams = {"stdin": subprocess.DEVNULL, "stdout": self._log, "stderr": self._log}
        self.process = psutil.Popen(argv, env=os.environ | env, start_new_session=True, **streams)

    def tree(self) -> list[psutil.Process]:
        try:
            return [self.process, *self.process.children(recursive=True)]
        except psutil.NoSuchProcess:
            return []

    def send(self, number: int) -> list[psutil.Process]:
        for process in (tree := self.tree()):
            with contextlib.suppress(psutil.NoSuchProcess):
                process.send_signal(number)
        return tree

    @contextlib.contextmanager
    def thawed(self) -> Iterator[None]:
        """Afterwards it is stopped, since an idle server may spin, and take a core from the one being timed."""
        self.send(signal.SIGCONT)
        yield
        self.send(signal.SIGSTOP)

    def __enter__(self) -> Any:
        return self

    def __exit__(self, kind: type | None, *_: object) -> None:
        state = "still ran" if (code := self.process.poll()) is None else f"had ended with code {code}"
        psutil.wait_procs(self.send(signal.SIGKILL), timeout=3)
        if kind and issubclass(kind, Exception):
            self._log.seek(0)
            last = self._log.read()[-4000:].decode(errors="replace")
            print(f"{self.name} {state}. It last wrote:\n{last}", file=sys.stderr)
        self._log.close()


def print_table(rows: dict[str, dict[str, float]]) -> None:
    """A column a system, and a line a figure."""
    names = dict.fromkeys(name for figures in rows.values() for name in figures)
    print(f"\n| | {' | '.join(rows)} |\n{'|---' * (len(rows) + 1)}|")
    for name in names:
        print(f"| {name} | {' | '.join(f'{row[name]:.4g}' if name in row else '' for row in rows.values())} |")


def report(args: argparse.Namespace, rows: dict[str, dict[str, float]], ratios: dict[str, dict[str, float]]) -> None:
    """`ratios` says, by subject and by peer, how many times better realsys is."""
    print_table(rows)
    ratios = {subject: peers for subject, peers in ratios.items() if peers}
    for subject, peers in ratios.items():
        print(f"\n{subject}: " + "; ".join(f"{ratio:.2f}x against {peer}" for peer, ratio in peers.items()))
    if args.json:
        args.json.write_text(json.dumps({"dtype": args.dtype, "figures": rows, "ratios": ratios}, indent=2) + "\n")
