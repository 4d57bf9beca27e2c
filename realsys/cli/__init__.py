"""The `realsys` command. Each subcommand is a module with `declare` and `run`, and imports what it needs late."""

import argparse
import logging
import os
import signal
import sys

from realsys.cli import eval, pause, resume, scale, serve, status, stop, train
from realsys.errors import ConfigError, RealsysError, printable

COMMANDS = {each.__name__.rpartition(".")[2]: each for each in (train, eval, serve, status, scale, pause, resume, stop)}


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="realsys", description="Post-train language models with asynchronous RL.")
    commands = parser.add_subparsers(dest="command", required=True)
    parsers = {
        name: commands.add_parser(name, help=each.__doc__, description=each.__doc__) for name, each in COMMANDS.items()
    }
    for name, each in COMMANDS.items():
        each.declare(parsers[name])
    argv = sys.argv[1:] if argv is None else argv
    name = parser.parse_args(argv[:1]).command if not argv or argv[0] not in COMMANDS else argv[0]
    args = parsers[name].parse_intermixed_args(argv[1:])  # flags may stand between the overrides
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    handler = logging.StreamHandler()
    handler.emit = lambda record: print(printable(record.getMessage()), file=sys.stderr)  # type: ignore[method-assign]
    logging.getLogger("realsys").addHandler(handler)
    logging.getLogger("realsys").setLevel(logging.INFO)
    try:
        return COMMANDS[name].run(args) or 0
    except RealsysError as error:
        print(f"error: {printable(str(error))}", file=sys.stderr)
        return 2 if isinstance(error, ConfigError) else 1
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or the flush at exit would complain
        return 128 + signal.SIGPIPE
