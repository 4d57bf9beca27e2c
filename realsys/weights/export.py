"""A version as a folder that SGLang and vLLM load."""

import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor


class Exporter:
    """The output head is always a tensor of its own: where it is tied, vLLM keeps the old one at a reload."""

    def __init__(self, model: Any, tokenizer: Any, parent: Path) -> None:
        self.weights = dict(model.requires_grad_(False).named_parameters())  # under the trainer's names
        self._model, self._tokenizer, self._parent, self._count = model, tokenizer, parent, 0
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
        if self._count == 1:  # the one that a server is started from
            self._tokenizer.save_pretrained(folder)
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
