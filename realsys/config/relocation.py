"""Updates the absolute paths in a run's `config.yaml` after its folder was copied or moved."""

import json
import os
from pathlib import Path
from typing import Any


def follow_run_folder(settings: dict[str, Any], config_path: Path) -> dict[str, Any]:
    """The settings of a config that lies in a run's folder, for the place where that folder is now."""
    here, written = config_path.parent, settings["run_dir"]
    if not isinstance(written, str) or not os.path.isabs(written) or not _was_at(written, config_path):
        return settings
    if os.path.realpath(written) == os.path.realpath(here):
        return settings

    def follow(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: follow(item) for key, item in value.items()}
        if isinstance(value, list):
            return list(map(follow, value))
        if not isinstance(value, str) or not os.path.isabs(value):
            return value
        old = value.rpartition(":")[0] if ".py:" in value else value
        new = os.path.normpath(here / os.path.relpath(old, written))
        # An input from outside the folder stays where it is, unless it has moved along with the folder.
        has_moved = Path(old).is_relative_to(written) or not os.path.exists(old)
        return new + value.removeprefix(old) if has_moved and os.path.exists(new) else value

    return follow(settings) | {"run_dir": str(here)}


def _was_at(run_dir: str, config_path: Path) -> bool:
    """Whether the folder itself has been at `run_dir`. If not, the user has typed that path in, and means it."""
    try:
        record = json.loads(config_path.with_name("run.json").read_bytes())
        places = record.get("run_dirs") if "digests" in record else []
    except FileNotFoundError:
        return False
    except (OSError, ValueError, TypeError, AttributeError):
        places = None
    # The first release did not record `run_dirs`.
    return run_dir in places if isinstance(places, list) else config_path.name == "config.yaml"
