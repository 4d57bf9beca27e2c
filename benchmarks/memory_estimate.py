"""The memory that `--dry-run` expects of the quickstart and of some variants, against their peaks in four steps."""

import argparse
import re
import subprocess
import tempfile
import time
from pathlib import Path

from footprint import OWN_SHM, TOTAL, Footprint
from harness import REALSYS, Child, print_table

CONFIG = Path(__file__).parent.parent / "examples" / "sums.yaml"
VARIANTS = {
    "float32": ["dtype=float32"],
    "bfloat16": ["dtype=bfloat16"],
    "LoRA": ["trainer.lora=true"],
    "activation checkpointing": ["trainer.activation_checkpointing=true"],
    "PPO with a KL": ["trainer.algorithm=ppo", "trainer.kl_coef=0.01"],
    "two ranks": ["workers.model_worker=2"],
}


def measure(overrides: list[str]) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as scratch:
        argv = [*REALSYS, "train", CONFIG, f"run_dir={scratch}", "trainer.steps=4", "data.eval=null", *overrides]
        plan = subprocess.run([*argv, "--dry-run"], capture_output=True, text=True, check=True).stdout
        with Child("the run", [*OWN_SHM, *argv], {}) as child:
            footprint, deadline = Footprint(child), time.monotonic() + 1800
            while child.process.poll() is None and time.monotonic() < deadline:
                footprint.sample()
                time.sleep(0.1)
            assert child.process.returncode == 0
    print(overrides, footprint.peaks, flush=True)
    return {"GB expected": float(re.findall(r"  this machine: ([\d.]+) GB", plan)[0]), TOTAL: footprint.peaks[TOTAL]}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--variants", nargs="+", choices=VARIANTS, default=VARIANTS)
    print_table({name: measure(VARIANTS[name]) for name in parser.parse_args().variants})


if __name__ == "__main__":
    main()
