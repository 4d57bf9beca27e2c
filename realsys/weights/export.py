"""Exports a version as a model folder that SGLang and vLLM can load."""

import contextlib
import os
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from realsys.manifest import Checksums, additions, differences, read_manifest, write_manifest
from realsys.models.saving import copy_files, save_model


class Exporter:
    """With `untie`, a tied output head is exported as a tensor of its own."""

    def __init__(self, model: Any, source: Path, parent: Path, untie: bool = False) -> None:
        self.weights = dict(model.requires_grad_(False).named_parameters())  # under the trainer's names
        self._model, self._source, self._parent, self._untie = model, source, parent, untie
        self._draft, self._written, self._count = parent / ".draft", list[Path](), 0
        self.close()  # remove the exports that a killed worker left

    def write(self, tensors: Mapping[str, Tensor]) -> str:
        """Update the model with `tensors`, and export it. Returns the new folder.

        The previous folder is kept, because SGLang goes back to it if a load fails.
        """
        for name, tensor in tensors.items():
            self.weights[name].data = tensor
        if len(self._written) > 1:
            _remove_if_ours(self._written.pop(0))
        save_model(self._model, self._source, folder := self._draft, self._untie)
        if not self._written:  # a server reads the tokenizer and the processor only when it starts
            copy_files(self._source, folder)
        write_manifest(folder, None)
        self._count += 1
        while os.path.lexists(path := self._parent / str(self._count)):
            self._count += 1
        self._written.append(folder.rename(path))
        return str(path)

    def write_uniform(self) -> str:
        """Export weights that give every token the same probability. The next `write` must replace all weights."""
        head = self._model.get_output_embeddings()
        for layer in (self._model.get_input_embeddings(), head):
            layer.weight.data = torch.full_like(layer.weight, 0.01)
        if getattr(head, "bias", None) is not None:
            head.bias.data = torch.zeros_like(head.bias)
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
