"""A run's config as it may leave the run folder: in a report, or for a tracker."""

import re
from typing import Any

from realsys.runs.config import RunConfig

HIDDEN = "(hidden)"
_SECRET_NAME = re.compile(r"key$|token$|secret|passw|auth|credential|^command$", re.IGNORECASE)
_URL_SECRETS = re.compile(r"(?<=://)[^/\s]*@|(?<=[?&])(?:password|token|key|api_key)=[^&\s]*&?")


def shareable(run: RunConfig) -> dict[str, Any]:
    """Without the places in which people keep credentials."""
    settings = _screened(run.plain())
    settings["server"]["args"] = settings["server"]["args"] and HIDDEN
    return settings


def without_credentials(url: str) -> str:
    return _URL_SECRETS.sub("", url)


def _screened(value: Any, key: str = "", own: bool = False) -> Any:
    """`own` says that `key` is one of the user's, and not one of the config's."""
    if own and _SECRET_NAME.search(key):
        return HIDDEN
    if isinstance(value, dict) and key == "env":
        return dict.fromkeys(value, HIDDEN)
    if isinstance(value, dict):
        return {name: _screened(item, name, own or key in ("args", "config")) for name, item in value.items()}
    if isinstance(value, list):
        return [_screened(item, own=own) for item in value]
    return without_credentials(value) if isinstance(value, str) else value
