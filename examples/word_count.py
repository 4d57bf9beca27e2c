"""The commonest words of some text files, counted by a pool of workers. It has nothing to do with RL.

Try `python examples/word_count.py docs/*.md`. Kill a reader meanwhile, and the result is the same.
"""

import argparse
import re
from collections import Counter
from pathlib import Path

from pydantic import BaseModel

from realsys import RealsysError, Worker, WorkerGroup, command, make_controller


class ReaderConfig(BaseModel, extra="forbid"):
    min_length: int = 1


class Reader(Worker):
    def configure(self, config: ReaderConfig) -> None:
        self.word = re.compile(rf"\w{{{config.min_length},}}")

    @command
    def count(self, path: str) -> dict[str, int]:
        words = self.word.findall(Path(path).read_text(errors="replace").lower())
        print(f"{len(words)} words in {path}")
        return Counter(words)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="+")
    parser.add_argument("--readers", type=int, default=2)
    parser.add_argument("--min-length", type=int, default=4)
    options = parser.parse_args()

    config = ReaderConfig(min_length=options.min_length)
    total: Counter[str] = Counter()
    with make_controller("zmq", "word-count", "example") as controller:
        controller.start([WorkerGroup("reader", Reader, options.readers, config, on_failure="restart")])
        # Counting a file twice does no harm, so a call whose reader dies may be repeated.
        for counts in controller.pool("reader").map("count", [{"path": path} for path in options.files], retries=2):
            total.update(counts)
    for word, times in total.most_common(10):
        print(times, word)


# Each reader imports this file to find its class, and must not start a run of its own.
if __name__ == "__main__":
    try:
        main()
    except RealsysError as error:
        raise SystemExit(f"error: {error}") from None
