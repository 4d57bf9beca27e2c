"""A version as a folder that SGLang and vLLM load."""

import json
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from realsys.models.source import SMALL_FILES


class Exporter:
    """The output head is always a tensor of its own: where it is tied, vLLM keeps the old one at a reload."""

    def __init__(self, model: Any, source: Path, parent: Path) -> None:
        self.weights = dict(model.requires_grad_(False).named_parameters())  # under the trainer's names
        self._model, self._source, self._parent, self._count = model, source, parent, 0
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
        self._count += 1
        shutil.rmtree(self._parent / str(self._count - 2), ignore_errors=True)
        self._model.save_pretrained(folder := self._parent / str(self._count))
        # The model's own files: the server may have an older transformers, which would misread those that ours writes.
        for path in (path for pattern in SMALL_FILES for path in self._source.glob(pattern)):
            if self._count == 1 and not path.name.endswith(".index.json"):  # a server starts from the first
                shutil.copyfile(path, folder / path.name)
        config = json.loads((self._source / "config.json").read_bytes())
        for section in (config, config.get("text_config", {})):
            section["tie_word_embeddings"] = False
        (folder / "config.json").write_text(json.dumps(config))
        return str(folder)

    def write_uniform(self) -> str:
        """Weights under which every token is as likely as any other. Only a whole version may follow."""
        for layer in (self._embeddings, self._head):
            layer.weight.data = torch.full_like(layer.weight, 0.01)
        if getattr(self._head, "bias", None) is not None:
            self._head.bias.data = torch.zeros_like(self._head.bias)
        return self.write({})

    def close(self) -> None:
        shutil.rmtree(self._parent, ignore_errors=True)
