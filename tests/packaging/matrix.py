"""Run tests in an environment of their own: at the lower bounds of setup.py, or on another Python. It needs uv.

    python tests/packaging/matrix.py lowest                # Python 3.11, and each dependency at its lower bound
    python tests/packaging/matrix.py 3.15 tests/serving    # that Python (or a path to one), and the newest of each

Further arguments are pytest's. An environment takes several GB, with torch's CUDA build, and is kept in build/matrix.
"""

import argparse
import os
import re
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
# These need newer dependencies than our lower bounds, and have some without wheels. So their tests are left out too.
LEFT_OUT = ("openenv", "reasoning-gym", "verifiers")


def call(*argv):
    if code := subprocess.call(argv, cwd=ROOT):
        sys.exit(code)


def requirements(environment):
    """Those of realsys itself and of its dev extra."""
    (metadata,) = environment.glob("lib/*/site-packages/realsys-*.dist-info/METADATA")
    lines = re.findall(r"^Requires-Dist: (.*)", metadata.read_text(), re.MULTILINE)
    plain = (re.sub(r'(;| and) extra == "dev"', "", line) for line in lines)
    return [line for line in plain if "extra ==" not in line and not line.startswith(LEFT_OUT)]


def lower_bounds(wanted):
    """Exact pins, since uv's own lowest resolution would pass over a bound that can't be installed."""
    found = re.findall(r"^([\w.-]+)[^;\n]*>=([\d.]+)", "\n".join(wanted), re.MULTILINE)
    return sorted({f"{name}=={version}" for name, version in found})


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--folder", type=Path, default=ROOT / "build" / "matrix", help="where environments are kept")
    parser.add_argument("target", help="lowest, or a Python")
    parser.add_argument("pytest", nargs=argparse.REMAINDER)
    args = parser.parse_args()

    lowest, environment = args.target == "lowest", args.folder.resolve() / Path(args.target).name
    python = environment / "bin" / "python"
    install = ["uv", "pip", "install", "--quiet", "--python", python]
    version = "3.11" if lowest else args.target
    call("uv", "venv", "--quiet", "--seed", "--allow-existing", "--python", version, environment)
    call(*install, "--no-deps", "--editable", ".")
    wanted = requirements(environment)
    pins = lower_bounds(wanted) if lowest else []
    # Wheels only: a release that users would have to compile does not count as supported.
    call(*install, "--upgrade", "--only-binary", ":all:", *wanted, *pins)
    call("uv", "pip", "freeze", "--python", python)
    if lowest:
        os.environ["RAY_AUTH_MODE"] = "disabled"  # that Ray has no tokens
    call(python, "-m", "pytest", "--ignore=tests/environments", "-k", "not reasoning_gym", *args.pytest)


if __name__ == "__main__":
    main()
