"""Exports a version as a folder that SGLang and vLLM can load."""

import contextlib
import os
import shutil
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from realsys.manifest import Checksums, additions, differences, read_manifest, write_manifest
from realsys.models.cpu.weight_memory import release_spare_weights
from realsys.models.saving import copy_files, save_model


class ExportFolders:
    """Numbered folders in `parent`, of which the last `keep` stay. Each appears whole, by a rename."""

    def __init__(self, parent: Path, keep: int) -> None:
        self._parent, self._keep = parent, keep
        self._draft, self._written, self.count = parent / ".draft", list[Path](), 0
        self.close()  # remove the exports that a killed worker left

    def add(self, write: Callable[[Path], None]) -> str:
        """Returns a new folder, which `write` has filled."""
        if len(self._written) >= self._keep:
            _remove_if_ours(self._written.pop(0))
        write(self._draft)
        write_manifest(self._draft, None)
        self.count += 1
        while os.path.lexists(path := self._parent / str(self.count)):
            self.count += 1
        self._written.append(self._draft.rename(path))
        return str(path)

    def close(self) -> None:
        shutil.rmtree(self._draft, ignore_errors=True)
        for folder in self._parent.glob("[0-9]*"):
            if folder.name.isdecimal():
                _remove_if_ours(folder)
        with contextlib.suppress(OSError):  # not empty: the user has put files there
            self._parent.rmdir()


class Exporter:
    """Exports whole models. With `untie`, a tied output head is exported as a tensor of its own."""

    def __init__(
        self, model: Any, source: Path, parent: Path, untie: bool = False, end_ids: Collection[int] = ()
    ) -> None:
        self._end_ids = end_ids  # at which a server must stop
        self.weights = dict(model.requires_grad_(False).named_parameters())  # under the trainer's names
        self._model, self._source, self._untie = model, source, untie
        self._folders = ExportFolders(parent, keep=2)  # SGLang goes back to the previous folder if a load fails

    def write(self, tensors: Mapping[str, Tensor]) -> str:
        """Update the model with `tensors`, and export it. Returns the new folder."""
        for name, tensor in tensors.items():
            self.weights[name].data = tensor
        release_spare_weights()  # the folder may be in memory too
        return self._folders.add(self._save)

    def write_uniform(self) -> str:
        """Export weights that give every token the same probability. The next `write` must replace all weights."""
        head = self._model.get_output_embeddings()
        for layer in (self._model.get_input_embeddings(), head):
            layer.weight.data = torch.full_like(layer.weight, 0.01)
        if getattr(head, "bias", None) is not None:
            head.bias.data = torch.zeros_like(head.bias)
        return self.write({})

    def free_weights(self) -> None:
        """Free the model's memory, once no more exports are needed."""
        self.weights, self._model = {}, None
        release_spare_weights()

    def close(self) -> None:
        self._folders.close()

    def _save(self, folder: Path) -> None:
        save_model(self._model, self._source, folder, self._untie)
        if not self._folders.count:  # a server reads the tokenizer and the processor only when it starts
            copy_files(self._source, folder, self._end_ids)


def _remove_if_ours(folder: Path) -> None:
    """Remove an export, unless the user has edited it or added files. Exports may be in the run's folder."""
    manifest = read_manifest(folder)
    if manifest and not additions(folder, manifest) and not differences(folder, manifest, Checksums(), True):
        shutil.rmtree(folder, ignore_errors=True)
