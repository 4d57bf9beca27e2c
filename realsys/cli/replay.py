"""Train again on the rollouts that a run has saved, with no server. The same command again resumes."""

import argparse

from realsys.cli import train

EXAMPLE = (
    "realsys replay runs/a --output runs/again\n"
    "realsys replay runs/a trainer.algorithm=cispo --output runs/cispo --from-step 50"
)


def declare(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run_dir", metavar="RUN_DIR")
    parser.add_argument("overrides", nargs="*", default=[], metavar="key=value", help="such as trainer.lr=1e-6")
    parser.add_argument("--output", required=True, metavar="NEW_RUN_DIR", help="the replay's own run folder")
    parser.add_argument("--from-step", type=int, metavar="N", help="start from the run's checkpoint of that step")


def run(args: argparse.Namespace) -> int:
    from realsys.runs.replay.settings import replay_config

    config = replay_config(args.run_dir, args.overrides, args.output, args.from_step)
    return train.run(argparse.Namespace(config=config, overrides=[], fresh=False, dry_run=False))
