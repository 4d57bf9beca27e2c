"""A virtual environment for each peer, in `.peers/`. None of them is a dependency of realsys."""

import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
# Before a command: it runs in a network namespace that has only loopback, whatever a peer would like to reach.
OFFLINE = ["unshare", "--map-root-user", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]


def peer_python(name: str, *requirements: str, without_deps: tuple[str, ...] = (), remove: tuple[str, ...] = ()) -> str:
    """The interpreter of an environment that has `requirements`, made on first use."""
    folder = ROOT / ".peers" / name
    stamp = folder / "requirements.txt"
    recipe = [*requirements, *without_deps, *remove]
    if not stamp.exists() or stamp.read_text().split() != recipe:
        print(f"installing {' '.join(requirements)} into {folder}", flush=True)
        subprocess.run([sys.executable, "-m", "venv", folder], check=True)
        subprocess.run([folder / "bin/pip", "install", "-q", "-c", ROOT / "constraints.txt", *requirements], check=True)
        if without_deps:
            subprocess.run([folder / "bin/pip", "install", "-q", "--no-deps", *without_deps], check=True)
        if remove:
            subprocess.run([folder / "bin/pip", "uninstall", "-qy", *remove], check=True)
        stamp.write_text("\n".join(recipe))
    return str(folder / "bin/python")
