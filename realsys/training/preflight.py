"""What can be checked of the trainer's settings before a worker starts. This needs no torch."""

import hashlib
import importlib.util
from pathlib import Path

from realsys.errors import ConfigError, needs
from realsys.loading import split_spec
from realsys.runs.config import RunConfig


def check_training(run: RunConfig) -> dict[str, str]:
    """Returns digests of the user's own advantage and loss, so that a resumed run can tell that they have changed."""
    settings, digests = run.trainer, {}
    settings.overlong_stretch(run.sampling.max_new_tokens)
    if settings.lora and not importlib.util.find_spec("peft"):
        with needs("lora"):
            importlib.import_module("peft")
    for key, spec in (("trainer.advantage", settings.advantage), ("trainer.loss", settings.loss or "")):
        if ":" in spec and (source := split_spec(spec)[0]).endswith(".py"):
            try:
                digests[key] = hashlib.sha256(Path(source).read_bytes()).hexdigest()
            except OSError as error:
                raise ConfigError(f"{key}: {source} can't be read: {error.strerror}") from None
    return digests
