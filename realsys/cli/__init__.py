"""The `realsys` command. A subcommand is a module with `EXAMPLE`, `declare` and `run`; `run` does the slow imports."""

import argparse
import importlib.metadata
import logging
import signal
import sys
import textwrap
from typing import Any

from realsys.cli import eval, init, pause, replay, report, resume, scale, serve, status, stop, top, train
from realsys.errors import ConfigError, RealsysError, no_space, printable
from realsys.launch.signals import Signalled, stop_on_signals
from realsys.launch.streams import LAST_OUTPUT_SECONDS, guarded_streams

_MODULES = (init, eval, train, replay, top, report, status, scale, pause, resume, stop, serve)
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
    handler = logging.StreamHandler()
    handler.emit = lambda record: print(printable(record.getMessage()), file=sys.stderr)  # type: ignore[method-assign]
    logging.getLogger("realsys").addHandler(handler)
    logging.getLogger("realsys").setLevel(logging.INFO)
    # Most commands' output is their result, so at exit they wait for a slow reader such as a pager. Jobs don't.
    is_job = name in ("serve", "replay") or (name == "train" and not args.dry_run)
    try:
        patience = LAST_OUTPUT_SECONDS if is_job else None
        # In an evaluation, reward processes print straight to the command's own streams. A debugger needs the terminal.
        with guarded_streams(
            patience, children=name in ("train", "replay"), any_target=name == "eval" and not args.debug
        ):
            return _run(name, args)
    except KeyboardInterrupt:
        return 128 + signal.SIGINT


def _run(name: str, args: argparse.Namespace) -> int:
    try:
        with stop_on_signals():
            return COMMANDS[name].run(args) or 0
    except Signalled as stop:
        return 128 + stop.number
    except (RealsysError, OSError) as error:
        if isinstance(error, OSError) and not no_space(str(error)):
            raise
        print(f"error: {printable(str(error))}", file=sys.stderr)
        return 2 if isinstance(error, ConfigError) else 1


def _help(description: str, example: str) -> dict[str, Any]:
    return {
        "description": textwrap.fill(description, 78),
        "epilog": f"example:\n{textwrap.indent(example, '  ')}",
        "formatter_class": argparse.RawDescriptionHelpFormatter,
    }
