"""A run's backend for SGLang or vLLM in the test's own process, with models in the place of a trainer."""

import contextlib
import copy
import inspect

import torch

from realsys.clients.builtin import BuiltinServer
from realsys.clients.connection import Connections
from realsys.clients.generation import generate
from realsys.config import Job
from realsys.config.file import load_config
from realsys.models.lora import Adapter
from realsys.serving.api.http import HttpServer, bind
from realsys.serving.backends.external import ExternalBackend
from support.serving import request
from support.tiny import plain_logprobs, write_task

PROBE = [5, 9, 7, 12, 6, 20, 11, 8]


class Driven(contextlib.ExitStack):
    """`settings` are sections of the run's config."""

    def __init__(self, folder, model_folder, **settings):
        super().__init__()
        self.run = load_config(write_task(folder, str(model_folder), **settings), [])
        (folder / "run" / "logs").mkdir(parents=True)
        (folder / "weights").mkdir()
        job = Job(run=self.run, model_folder=str(model_folder), weights_folder=str(folder / "weights"), digests={})
        http = HttpServer(bind("127.0.0.1", 0, None), None)
        self.callback(http.close, (connections := Connections(None)).close)
        try:
            self.backend = ExternalBackend(job, 0, http, lambda: None, lambda *_: self._published, self)
        except BaseException:
            self.close()
            raise
        self._background = http.background
        self._proxy = BuiltinServer(http.url, connections, 600, self.backend.info()["context"])

    def ask(self, tokens, prompt):
        """Begin to generate as a rollout worker does. Returns the reply's future."""

        async def route(prompt, failed):
            return self._proxy

        return self._background.submit(generate(request(tokens, prompt), route, 600))

    def load(self, model, number, probed=None):
        """Begin an update to `model`, whose probe is that of `probed` if given. Returns the update's future."""
        self._published = {name: each.detach().clone() for name, each in model.named_parameters() if each.requires_grad}
        with torch.no_grad():
            logprobs = plain_logprobs(probed or model, PROBE[:1], PROBE[1:]).tolist()
        return self.backend.load({"number": number, "rollback": 0, "probe_ids": PROBE, "probe_logprobs": logprobs})

    def adapted(self, model, seed):
        """A copy of `model` with a random adapter of the run's settings."""
        torch.manual_seed(seed)
        adapter = Adapter(model := copy.deepcopy(model), self.run.trainer.lora, self.run.trainer.freeze_vision)
        for weight in adapter.weights.values():
            weight.data.normal_(std=0.05)
        return model


@torch.no_grad()
def switch_point(reply, old, new, keeps_cache, tolerance=1e-4):
    """How many of the reply's tokens `old` sampled before `new` went on, or None if no such point explains them all.

    With `keeps_cache`, `new` went on from the KV cache that `old` had made.
    """
    prompt, output, got = reply.input_tokens, reply.output_tokens, torch.tensor(reply.output_logprobs)
    agrees = (plain_logprobs(old, prompt, output) - got).abs() < tolerance
    point = int(agrees.cumprod(0).sum())
    if point == len(output):
        return point
    ids, cached = torch.tensor([prompt + output]), len(prompt) + point - 1 if keeps_cache and point else 0
    cache = old(ids[:, :cached], use_cache=True).past_key_values if cached else None
    key = "cache" if "cache" in inspect.signature(new.forward).parameters else "past_key_values"  # its older name
    logits = new(ids[:, cached:], **{key: cache}).logits[0, len(prompt) + point - 1 - cached : -1]
    expected = logits.log_softmax(-1)[range(len(logits)), output[point:]]
    return point if (expected - got[point:]).abs().max() < tolerance else None
