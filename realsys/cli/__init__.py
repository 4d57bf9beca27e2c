"""The `realsys` command. A subcommand is a module with `EXAMPLE`, `declare` and `run`, which imports late."""

import argparse
import importlib.metadata
import logging
import os
import signal
import sys
import textwrap
from typing import Any

from realsys.cli import eval, init, pause, report, resume, scale, serve, status, stop, top, train
from realsys.errors import ConfigError, RealsysError, printable

_MODULES = (init, eval, train, top, report, status, scale, pause, resume, stop, serve)
COMMANDS = {module.__name__.rpartition(".")[2]: module for module in _MODULES}
_EXAMPLE = "realsys init my-task\nrealsys train my-task/run.yaml"


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser("realsys", **_help("Post-train language models with asynchronous RL.", _EXAMPLE))
    parser.add_argument("--version", action="version", version=f"realsys {importlib.metadata.version('realsys')}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    parsers = {}
    for name, module in COMMANDS.items():
        parsers[name] = commands.add_parser(name, help=module.__doc__, **_help(module.__doc__ or "", module.EXAMPLE))
        module.declare(parsers[name])
    argv = sys.argv[1:] if argv is None else argv
    name = argv[0] if argv and argv[0] in COMMANDS else parser.parse_args(argv[:1] or ["--help"]).command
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


def _help(description: str, example: str) -> dict[str, Any]:
    return {
        "description": textwrap.fill(description, 78),
        "epilog": f"example:\n{textwrap.indent(example, '  ')}",
        "formatter_class": argparse.RawDescriptionHelpFormatter,
    }
