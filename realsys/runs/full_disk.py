"""What to tell the user when a run has ended for want of disk space."""

import contextlib
import shutil
from collections.abc import Callable
from pathlib import Path

from realsys.errors import no_space

NEARLY_FULL_BYTES = 1 << 30


def explain_full_disk(
    error: BaseException, places: dict[str, str | Path], latest_step: Callable[[], int]
) -> str | None:
    """`places` are the folders that a run writes to, by what it keeps there. None if `error` has another cause."""
    if not (reason := no_space(str(error))):
        return None
    lines = [reason]
    for contents, folder in places.items():
        with contextlib.suppress(OSError):
            if (free := shutil.disk_usage(folder).free) < NEARLY_FULL_BYTES:
                lines.append(f"  {folder}, which holds {contents}, has {free / 1e6:.1f} MB free")
    lines.append(f"Free some space, or raise the quota. The same command then resumes from step {latest_step()}")
    return "\n".join(lines)
