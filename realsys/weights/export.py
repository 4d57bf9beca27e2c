"""A version as a folder that SGLang and vLLM load."""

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
    """The output head is always a tensor of its own: where it is tied, vLLM keeps the old one at a reload."""

    def __init__(self, model: Any, source: Path, parent: Path) -> None:
        self.weights = dict(model.requires_grad_(False).named_parameters())  # under the trainer's names
        self._model, self._source, self._parent, self._count = model, source, parent, 0
        self._draft, self._written = parent / ".draft", list[Path]()
        self._embeddings, self._head = model.get_input_embeddings(), model.get_output_embeddings()
        self._tied = self._head.weight is self._embeddings.weight
        if self._tied:
            self._head.weight = torch.nn.Parameter(self._head.weight.clone(), requires_grad=False)
            model.config.tie_word_embeddings = model.config.get_text_config().tie_word_embeddings = False
        self.close()  # what a killed worker has left

    def write(self, tensors: Mapping[str, Tensor]) -> str:
        """`tensors` replace the ones before. The folder before stays: SGLang goes back to it if a load fails."""
        for name, tensor in tensors.items():
            self.weights[name].data = tensor
        if self._tied:
            self._head.weight.data = self._embeddings.weight.clone()
        if len(self._written) > 1:
            _remove_if_ours(self._written.pop(0))
        self._model.save_pretrained(folder := self._draft)
        # The model's own files: the server may have an older transformers, which would misread those that ours writes.
        for path in (path for pattern in SMALL_FILES for path in self._source.glob(pattern)):
            if not self._written and not path.name.endswith(".index.json"):  # a server starts from the first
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
        """Weights under which every token is as likely as any other. Only a whole version may follow."""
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
        with contextlib.suppress(OSError):  # the user's files are in it
            self._parent.rmdir()


def _remove_if_ours(folder: Path) -> None:
    """Exports may lie in the run's folder. One that the user has added to or edited stays whole."""
    manifest = read_manifest(folder)
    if manifest and not additions(folder, manifest) and not differences(folder, manifest, Checksums(), True):
        shutil.rmtree(folder, ignore_errors=True)
