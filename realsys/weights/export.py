"""Exports a version as a model folder that SGLang and vLLM can load."""

import contextlib
import json
import os
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from realsys.manifest import Checksums, additions, differences, read_manifest, write_manifest
from realsys.models.source import SMALL_FILES


class Exporter:
    """Exports always untie the output head, because vLLM keeps the old tied head at a reload."""

    def __init__(self, model: Any, source: Path, parent: Path) -> None:
        self.weights = dict(model.requires_grad_(False).named_parameters())  # under the trainer's names
        self._model, self._source, self._parent, self._count = model, source, parent, 0
        self._draft, self._written = parent / ".draft", list[Path]()
        self._embeddings, self._head = model.get_input_embeddings(), model.get_output_embeddings()
        self._tied = self._head.weight is self._embeddings.weight
        if self._tied:
            self._head.weight = torch.nn.Parameter(self._head.weight.clone(), requires_grad=False)
            model.config.tie_word_embeddings = model.config.get_text_config().tie_word_embeddings = False
        self.close()  # remove the exports that a killed worker left

    def write(self, tensors: Mapping[str, Tensor]) -> str:
        """Update the model with `tensors`, and export it. Returns the new folder.

        The previous folder is kept, because SGLang goes back to it if a load fails.
        """
        for name, tensor in tensors.items():
            self.weights[name].data = tensor
        if self._tied:
            self._head.weight.data = self._embeddings.weight.clone()
        if len(self._written) > 1:
            _remove_if_ours(self._written.pop(0))
        self._model.save_pretrained(folder := self._draft)
        # Copy the model's original config and tokenizer files: the server may have an older transformers, which would
        # misread those that our release writes.
        for path in (path for pattern in SMALL_FILES for path in self._source.glob(pattern)):
            if not self._written and not path.name.endswith(".index.json"):  # only the first export needs them
                shutil.copyfile(path, folder / path.name)
        config = json.loads((self._source / "config.json").read_bytes())
        for section in (config, config.get("text_config", {})):
            section["tie_word_embeddings"] = False
        (folder / "config.json").write_text(json.dumps(config))
        write_manifest(folder, None)
        self._count += 1
        while os.path.lexists(path := self._parent / str(self._count)):
            self._count += 1
        self._written.append(folder.rename(path))
        return str(path)

    def write_uniform(self) -> str:
        """Export weights that give every token the same probability. The next `write` must replace all weights."""
        for layer in (self._embeddings, self._head):
            layer.weight.data = torch.full_like(layer.weight, 0.01)
        if getattr(self._head, "bias", None) is not None:
            self._head.bias.data = torch.zeros_like(self._head.bias)
        return self.write({})

    def close(self) -> None:
        shutil.rmtree(self._draft, ignore_errors=True)
        for folder in self._parent.glob("[0-9]*"):
            if folder.name.isdecimal():
                _remove_if_ours(folder)
        with contextlib.suppress(OSError):  # not empty: the user has put files there
            self._parent.rmdir()


def _remove_if_ours(folder: Path) -> None:
    """Remove an export, unless the user has edited it or added files. Exports may be in the run's folder."""
    manifest = read_manifest(folder)
    if manifest and not additions(folder, manifest) and not differences(folder, manifest, Checksums(), True):
        shutil.rmtree(folder, ignore_errors=True)
