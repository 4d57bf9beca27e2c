"""Servers in the test's own process, whose engines can be held at a step, and plain ways to call them."""

import asyncio
import contextlib
import json
import threading
import urllib.error
import urllib.request
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

import realsys
from realsys.serving.api.http import HttpServer, bind
from realsys.serving.engine import Engine
from realsys.serving.standalone import Standalone
from support.control import until
from support.tiny import TEMPLATE, make_model, make_tokenizer, plain_logprobs

_opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))


class _Metered(Engine):
    allowed = 1 << 60  # steps

    @property
    def busy(self):
        return self.allowed > 0 and super().busy

    def step(self):
        busy, news = self.busy, super().step()
        self.allowed -= busy
        return news


class Served:
    def __init__(self, model=None, tokenizer=None, key=None, port=0, engine=None, name="m", **options):
        self.engine, self.key = _Metered(model or make_model(), **engine or {}), key
        http = HttpServer(bind("127.0.0.1", port, key), key)
        self.url, self._server = http.url, Standalone(self.engine, tokenizer or make_tokenizer(), http, name, **options)
        self._thread = threading.Thread(target=self._server.run)
        self._thread.start()

    def allow(self, steps=1 << 60):
        self.engine.allowed = steps
        self._server._wakeup.set()

    def run_for(self, steps, requests=1):
        """Let that many requests, once they are there, make that many steps."""
        until(lambda: sum(not x.cancelled for x in [*self.engine.waiting, *self.engine.running]) == requests)
        self.allow(steps)
        until(lambda: self.engine.allowed == 0)

    def open(self, path, body=None, headers=None):
        data = body if isinstance(body, bytes | None) else json.dumps(body).encode()
        headers = ({"Authorization": f"Bearer {self.key}"} if self.key else {}) | (headers or {})
        return _opener.open(urllib.request.Request(self.url + path, data, headers), timeout=60)

    def call(self, path, body=None):
        with self.open(path, body) as reply:
            return json.load(reply) if "json" in reply.headers.get_content_type() else reply.read()

    def events(self, path, body):
        with self.open(path, body | {"stream": True}) as reply:
            *events, done = [line[6:] for line in reply if line.startswith(b"data: ")]
        assert done == b"[DONE]\n"
        return [json.loads(event) for event in events]

    def refusal(self, path, body=None, headers=None):
        with pytest.raises(urllib.error.HTTPError) as caught:
            self.open(path, body, headers)
        with caught.value as reply:
            return reply.code, reply.read().decode()

    def generate(self, prompt=(5, 6), **settings):
        settings = {"max_new_tokens": 9, "ignore_eos": True, "sampling_seed": 1} | settings
        return self.call("/generate", {"input_ids": list(prompt), "sampling_params": settings, "return_logprob": True})

    def serves(self, model):
        """Whether its log-probabilities are those of `model`. The prompt fills a block of the prefix cache."""
        reply = self.generate(prompt := list(range(5, 25)))
        return agree([x[0] for x in reply["meta_info"]["output_token_logprobs"]], model, prompt, reply["output_ids"])

    def close(self):
        self._server.stop()
        self._thread.join()

    def __enter__(self):
        return self

    def __exit__(self, *exc_info):
        self.close()


def agree(logprobs, model, prompt, output, temperature=1.0):
    with torch.no_grad():
        return logprobs == pytest.approx(plain_logprobs(model, prompt, output, temperature).tolist(), abs=1e-4)


def request(tokens=32, prompt=(5, 6), seed=3, **settings):
    gconfig = {"max_new_tokens": tokens, "ignore_eos": True} | settings
    return realsys.LLMRequest(input_ids=list(prompt), gconfig=gconfig, seed=seed)


def ask(client, *args, **options):
    return asyncio.run(client.agenerate(request(*args, **options)))


def beside(function, *args, **options):
    """A future of the call, made in another thread."""
    pool = ThreadPoolExecutor(1)
    with contextlib.ExitStack() as stack:
        stack.callback(pool.shutdown, wait=False)
        return pool.submit(function, *args, **options)


def byte_tokenizer(*special):
    """One token for each byte, so that any text can be written."""
    words = ["<eos>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    inner = Tokenizer(models.BPE({word: index for index, word in enumerate(words)}, []))
    inner.pre_tokenizer, inner.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    inner.add_special_tokens(list(special))
    return transformers.PreTrainedTokenizerFast(tokenizer_object=inner, eos_token="<eos>", chat_template=TEMPLATE)


def byte_model(seed=0):
    config = make_model().config
    config.vocab_size, config.max_position_embeddings = 257, 2048
    torch.manual_seed(seed)
    return transformers.AutoModelForCausalLM.from_config(config).eval()


PARTS_TEMPLATE = (
    "{% for m in messages %}{% for part in m.content %}{{ '<image>' if part.type == 'image' else part.text }}"
    "{% endfor %}{% endfor %}"
)


def save_seeing_model(path):
    tokenizer = byte_tokenizer("<image>", "<fake_token_around_image>", "<global-img>", "<end_of_utterance>")
    text = byte_model().config
    text.vocab_size, text.tie_word_embeddings = len(tokenizer), False
    vision = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.Idefics3Config(
        text_config=text.to_dict(),
        vision_config=vision | {"image_size": 32, "patch_size": 8},
        image_token_id=tokenizer.convert_tokens_to_ids("<image>"),
        pad_token_id=0,
    )
    torch.manual_seed(0)
    transformers.Idefics3ForConditionalGeneration(config).save_pretrained(path)
    sizes = {"size": {"longest_edge": 32}, "max_image_size": {"longest_edge": 32}, "do_image_splitting": False}
    images = transformers.Idefics3ImageProcessorPil(**sizes)
    transformers.Idefics3Processor(images, tokenizer, image_seq_len=4, chat_template=PARTS_TEMPLATE).save_pretrained(
        path
    )
    return str(path)
