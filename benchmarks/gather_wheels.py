"""Gathers the wheels that `check_device.py` needs on an offline machine that has torch and transformers.

They are the requirements in setup.py, peft, Pillow and pytest, with all that those need. torch, Triton and what
transformers requires are left out.

transformers itself comes along at the oldest release that realsys supports, in case the machine's is older. That
release is the likeliest to accept the machine's tokenizers and huggingface_hub.
"""

import argparse
import email
import re
import runpy
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path
from typing import Any
from unittest import mock

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name, parse_wheel_filename

ROOT = Path(__file__).resolve().parent.parent
FOLDER = ROOT / ".wheels"
EXTRAS = ("lora", "vision")  # which the GPU tests use
TEST_RUNNER = {"pytest", "pytest-timeout"}  # of the dev extra
COMMANDS = """\
python3 -m pip install -q --no-index --no-deps --no-build-isolation --upgrade --target /tmp/realsys .wheels/*.whl .
PYTHONPATH=$PWD:/tmp/realsys python3 benchmarks/check_device.py --json figures.json"""


class Target:
    """The other machine's CPython, on Linux with glibc."""

    def __init__(self, python: str, platform: str) -> None:
        found = re.fullmatch(r"manylinux_2_(\d+)_(\w+)", platform)
        if not found or not re.fullmatch(r"3\.\d+", python):
            sys.exit("give the Python version like 3.12, and the platform like manylinux_2_28_x86_64")
        glibc, machine = found.groups()
        # pip matches a platform exactly, so every older glibc is named too.
        platforms = [f"manylinux_2_{minor}_{machine}" for minor in range(int(glibc), 16, -1)]
        self._options = [f"--platform={each}" for each in (*platforms, f"manylinux2014_{machine}")]
        self._options += ["--implementation=cp", f"--python-version={python}", "--only-binary=:all:"]
        self._markers = {"python_version": python, "python_full_version": f"{python}.0", "platform_machine": machine}
        self._markers |= {"os_name": "posix", "sys_platform": "linux", "platform_system": "Linux", "extra": ""}

    def download(self, requirements: list[str], folder: Path) -> list[Path]:
        """Without their dependencies: pip would fetch torch, and would read markers as if for this machine."""
        before = set(folder.iterdir())
        argv = [sys.executable, "-m", "pip", "download", "-q", "--no-deps", "-d", folder, *self._options]
        if subprocess.call([*argv, *requirements]):
            sys.exit("pip could not fetch these wheels, and nothing has changed")
        return sorted(set(folder.iterdir()) - before)

    def needs(self, wheels: list[Path]) -> list[Requirement]:
        found = [Requirement(line) for wheel in wheels for line in _metadata(wheel).get_all("Requires-Dist", [])]
        return [each for each in found if not each.marker or each.marker.evaluate(self._markers)]


def _metadata(wheel: Path) -> Any:
    with zipfile.ZipFile(wheel) as archive:
        (name,) = (each for each in archive.namelist() if re.fullmatch(r"[^/]+\.dist-info/METADATA", each))
        return email.message_from_bytes(archive.read(name))


def declared() -> list[Requirement]:
    with mock.patch("setuptools.setup") as setup:
        runpy.run_path(str(ROOT / "setup.py"))
    given = setup.call_args.kwargs
    runner = [each for each in map(Requirement, given["extras_require"]["dev"]) if each.name in TEST_RUNNER]
    extras = [each for name in EXTRAS for each in given["extras_require"][name]]
    return [*map(Requirement, given["install_requires"] + extras), *runner]


def gather(target: Target, folder: Path) -> None:
    wanted = declared()
    (oldest,) = (
        b.version for each in wanted if each.name == "transformers" for b in each.specifier if b.operator == ">="
    )
    brought = target.needs(target.download([f"transformers=={oldest}.*"], folder))
    settled = {"torch", "triton", "transformers", *(canonicalize_name(each.name) for each in brought)}
    asked = list[Requirement]()
    while new := [each for each in wanted if canonicalize_name(each.name) not in settled]:
        settled |= {canonicalize_name(each.name) for each in new}
        wanted = target.needs(target.download([f"{each.name}{each.specifier}" for each in new], folder))
        asked += wanted
    versions = dict(parse_wheel_filename(wheel.name)[:2] for wheel in folder.iterdir())
    for each in asked:
        if (version := versions.get(canonicalize_name(each.name))) and version not in each.specifier:
            sys.exit(f"one wheel needs {each}, and another has brought {version}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--python-version", default="3.12", help="default: %(default)s")
    parser.add_argument("--platform", default="manylinux_2_28_x86_64", help="default: %(default)s")
    args = parser.parse_args()
    target = Target(args.python_version, args.platform)
    FOLDER.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory(dir=FOLDER) as fresh:
        gather(target, Path(fresh))
        for wheel in FOLDER.glob("*.whl"):  # two releases of a package would stop the install
            wheel.unlink()
        wheels = [wheel.rename(FOLDER / wheel.name) for wheel in list(Path(fresh).iterdir())]
    print(f"{FOLDER.name}/ has {len(wheels)} wheels, {sum(each.stat().st_size for each in wheels) / 2**20:.1f} MiB.")
    print(f"Copy the repository with that folder to the machine, and run in its root:\n\n{COMMANDS}")


if __name__ == "__main__":
    main()
