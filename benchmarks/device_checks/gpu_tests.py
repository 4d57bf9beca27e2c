"""The tests of tests/gpu that use the machine's GPU if it has one.

Those that always simulate are left out. They would say nothing about the card, and trials are cached for a process, so
the simulated device would answer for the real one.
"""

import sys
from pathlib import Path

import pytest
import torch

from device_checks.parts import ROOT

_FAIL_A_TRIAL_ON_PURPOSE = (
    "test_float32_logits_can_be_captured_in_a_graph[False]",
    "test_a_corrupted_buffer_is_refused_and_its_copy_is_freed",
)


def engine(scratch: Path, device: torch.device) -> None:
    _run(scratch, "test_cuda_engine.py", "test_sampler.py")


def trainer(scratch: Path, device: torch.device) -> None:
    _run(scratch, "test_cuda_training.py")


def ipc(scratch: Path, device: torch.device) -> None:
    _run(scratch, "test_cuda_weights.py")


class _OnTheDevice:
    def pytest_collection_modifyitems(self, items: list[pytest.Function]) -> None:
        items[:] = [item for item in items if _checks_the_card(item)]

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        """pytest keeps a passing test's log to itself, and a failed trial in it must be seen."""
        if report.when == "teardown" and report.caplog and not report.nodeid.endswith(_FAIL_A_TRIAL_ON_PURPOSE):
            print(f"\n{report.nodeid} logged: {report.caplog}")


def _checks_the_card(item: pytest.Function) -> bool:
    return "link" in item.fixturenames or "real_or_simulated" in item.function.__code__.co_names


def _run(scratch: Path, *files: str) -> None:
    options = ["-q", "--tb=short", "--disable-warnings", f"--basetemp={scratch / 'tests'}"]
    options += ["-p", "no:cacheprovider", "-p", "no:faulthandler"]
    # The machine's other plugins are no part of the check, and may not load beside our wheels.
    options += ["--disable-plugin-autoload", "-p", "pytest_timeout"]
    sys.exit(pytest.main([*options, *(str(ROOT / "tests" / "gpu" / file) for file in files)], [_OnTheDevice()]))
