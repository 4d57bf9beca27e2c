"""The error message for a run that has ended because a disk is full."""

import contextlib
import shutil
from collections.abc import Callable
from pathlib import Path

from realsys.errors import no_space

NEARLY_FULL_BYTES = 1 << 30


def explain_full_disk(
    error: BaseException, places: dict[str, str | Path], latest_step: Callable[[], int]
) -> str | None:
    """Returns advice, or None if `error` has another cause.

    `places` maps a description to each folder that the run uses.
    """
    if not (reason := no_space(str(error))):
        return None
    lines = [reason]
    for contents, folder in places.items():
        with contextlib.suppress(OSError):
            if (free := shutil.disk_usage(folder).free) < NEARLY_FULL_BYTES:
                lines.append(f"  {folder}, which holds {contents}, has {free / 1e6:.1f} MB free")
    lines.append(f"Free some space, or raise the quota. The same command then resumes from step {latest_step()}")
    return "\n".join(lines)
