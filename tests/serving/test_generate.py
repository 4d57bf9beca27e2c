import asyncio
import json
import random
import re

import aiohttp
import pytest
import torch
import transformers

from realsys.errors import ConfigError
from realsys.launch.resources import raise_descriptor_limit
from realsys.serving.api.http import bind
from support.control import until
from support.serving import Served, agree, beside, byte_tokenizer
from support.tiny import EOS, make_model, make_tokenizer

BODY = {
    "input_ids": [5, 6],
    "sampling_params": {"max_new_tokens": 9, "ignore_eos": True, "sampling_seed": 1},
    "return_logprob": True,
}


def logprobs_of(reply):
    return [triple[0] for triple in reply["meta_info"]["output_token_logprobs"]]


def test_whole_and_streamed_answers_agree_with_each_other_and_with_transformers(server):
    whole, last = server.call("/generate", BODY), server.events("/generate", BODY)[-1]
    assert (last["output_ids"], last["text"]) == (whole["output_ids"], whole["text"])
    assert whole["meta_info"]["finish_reason"] == {"type": "length", "length": 9}
    assert agree(logprobs_of(whole), make_model(), [5, 6], whole["output_ids"])


def test_a_batch_with_n_is_flat_and_in_order(server):
    settings = BODY["sampling_params"] | {"n": 3, "temperature": 0.6, "top_p": 0.8}
    replies = server.call("/generate", BODY | {"input_ids": [[5, 6], [7, 8, 9]], "sampling_params": settings})
    assert len({tuple(reply["output_ids"]) for reply in replies}) == 6
    for reply, prompt in zip(replies, [[5, 6]] * 3 + [[7, 8, 9]] * 3, strict=True):
        assert agree(logprobs_of(reply), make_model(), prompt, reply["output_ids"], 0.6)
    events = server.events("/generate", {"text": ["a b", "c"], "sampling_params": settings})
    assert sorted(each["index"] for each in events if each["meta_info"]["finish_reason"]) == list(range(6))


def test_the_prompt_is_scored(server):
    body = {"input_ids": [5, 6, 7, 8], "sampling_params": {"max_new_tokens": 0}, "logprob_start_len": 0}
    first, *rest = server.call("/generate", BODY | body)["meta_info"]["input_token_logprobs"]
    assert first == [None, 5, None]
    assert agree([triple[0] for triple in rest], make_model(), [5], [6, 7, 8])


def test_penalties_follow_their_formulas(server):
    reply = server.generate(max_new_tokens=20, repetition_penalty=1.4, frequency_penalty=0.5, presence_penalty=-0.3)
    model, ids, expected = make_model(), reply["output_ids"], []
    for place, token in enumerate(ids):
        row = torch.tensor([[5, 6, *ids[:place]]])
        logits = transformers.RepetitionPenaltyLogitsProcessor(1.4)(row, model(row).logits[:, -1].detach())[0]
        for seen in set(ids[:place]):
            logits[seen] -= 0.5 * ids[:place].count(seen) - 0.3
        expected.append(logits.log_softmax(-1)[token].item())
    assert logprobs_of(reply) == pytest.approx(expected, abs=1e-4)


def test_min_p_keeps_what_transformers_keeps(server):
    row = torch.tensor([[5, 6]])
    kept = transformers.MinPLogitsWarper(0.3)(row, make_model()(row).logits[:, -1])[0].isfinite().nonzero().flatten()
    replies = server.generate(max_new_tokens=1, n=500, min_p=0.3)
    assert {reply["output_ids"][0] for reply in replies} == set(kept.tolist())
    assert 1 < len(kept) < 20


def test_stops_and_the_minimum_length(server):
    ids = server.generate(max_new_tokens=20, logit_bias={"0": -100, "1": -100})["output_ids"]
    settings = {"max_new_tokens": 20, "logit_bias": {"0": -100, "1": -100}, "ignore_eos": False}
    assert server.generate(**settings, stop_token_ids=[ids[4]])["output_ids"] == ids[: ids.index(ids[4]) + 1]
    text, string = (make_tokenizer().decode(part) for part in (ids, ids[6:9]))
    reply = server.generate(**settings, stop=string)
    assert (reply["text"], reply["meta_info"]["finish_reason"]["matched"]) == (text.partition(string)[0], string)
    assert server.generate(**settings, stop=string, no_stop_trim=True)["text"] == text.partition(string)[0] + string
    eager = server.generate(ignore_eos=False, logit_bias={"0": 100}, min_new_tokens=4)["output_ids"]
    assert (len(eager), eager.index(EOS)) == (5, 4)


def test_guided_answers_match_their_regex_or_schema(writer):
    options = {"ignore_eos": False, "max_new_tokens": 200, "n": 8}
    for reply in writer.generate(regex=r"(yes|no), é\d{2,4}", **options):
        assert re.fullmatch(r"(yes|no), é\d{2,4}", reply["text"])
    schema = {"type": "object", "properties": {"ok": {"type": "boolean"}, "n": {"enum": [1, 22]}}}
    schema |= {"required": ["ok", "n"], "additionalProperties": False}
    for reply in writer.generate(json_schema=json.dumps(schema), **options):
        assert json.loads(reply["text"]) in [{"ok": ok, "n": n} for ok in (True, False) for n in (1, 22)]
    assert "regex" in writer.refusal("/generate", {"text": "a", "sampling_params": {"regex": "("}})[1]


def test_a_stream_never_shows_half_a_character(writer):
    body = {"prompt": "a", "guided_regex": "é€😀{3}", "max_tokens": 40}
    assert "".join(each["choices"][0]["text"] for each in writer.events("/v1/completions", body)) == "é€😀😀😀"
    assert len(byte_tokenizer().encode("😀")) == 4


def test_a_later_turn_hits_the_prefix_cache(server):
    first = server.generate(range(5, 25), max_new_tokens=30)
    prompt = [*range(5, 25), *first["output_ids"], 7, 8]
    second = server.generate(prompt)
    assert (first["meta_info"]["cached_tokens"], second["meta_info"]["cached_tokens"]) == (0, 48)
    assert agree(logprobs_of(second), make_model(), prompt, second["output_ids"])
    server.call("/flush_cache")
    assert server.generate(prompt)["meta_info"]["cached_tokens"] == 0


def test_shared_prefixes_in_a_small_cache_change_nothing():
    rng, model = random.Random(0), make_model()
    stems = [rng.choices(range(2, 32), k=60) for _ in range(3)]
    prompts = [
        rng.choice(stems)[: rng.randint(1, 60)] + rng.choices(range(2, 32), k=rng.randint(0, 9)) for _ in range(80)
    ]
    with Served(engine={"kv_cache_tokens": 256}) as server:
        replies = server.call("/generate", BODY | {"input_ids": prompts})
    assert sum(reply["meta_info"]["cached_tokens"] > 0 for reply in replies) > 10
    for prompt, reply in zip(prompts, replies, strict=True):
        assert agree(logprobs_of(reply), model, prompt, reply["output_ids"])


def sampling(**settings):
    return BODY | {"sampling_params": settings}


CHAT = {"messages": [{"role": "user", "content": "a"}]}


@pytest.mark.parametrize(
    ("path", "body", "status", "word"),
    [
        ("/generate", b"{", 400, "JSON"),
        ("/generate", b"[" * 100_000, 400, "JSON"),
        ("/generate", b"[]", 400, "object"),
        ("/generate", {}, 400, "input_ids"),
        ("/generate", BODY | {"input_ids": [999]}, 400, "input_ids"),
        ("/generate", BODY | {"input_ids": [-1]}, 400, "input_ids"),
        ("/generate", BODY | {"input_ids": [5, "a"]}, 400, "input_ids"),
        ("/generate", BODY | {"input_ids": [5] * 125}, 400, "context"),
        ("/generate", {"text": "\ud800"}, 400, "text"),
        ("/generate", BODY | {"lora_path": "x"}, 400, "lora_path"),
        ("/generate", BODY | {"image_data": "aGk="}, 400, "image_data"),
        ("/generate", sampling(temperature=-1), 400, "temperature"),
        ("/generate", sampling(temperature=float("nan")), 400, "temperature"),
        ("/generate", sampling(top_k=0), 400, "top_k"),
        ("/generate", sampling(top_p=0), 400, "top_p"),
        ("/generate", sampling(n=10**9), 400, "sampling_params.0.n"),
        ("/generate", sampling(max_new_tokens=2, min_new_tokens=3), 400, "min_new_tokens"),
        ("/generate", sampling(max_new_tokens=2, logit_bias={"99": 1}), 400, "logit_bias"),
        ("/generate", sampling(ebnf="x"), 400, "ebnf"),
        ("/generate", sampling(mirostat=1), 400, "mirostat"),
        ("/generate/", {"prompts": "a"}, 400, "prompts"),
        ("/generate/", {"prompts": ["a"], "generation_kwargs": {"beams": 2}}, 400, "beams"),
        ("/async_generate", {"prompts": []}, 400, "prompts"),
        ("/v1/completions", {"prompt": [5], "model": "other"}, 404, "model"),
        ("/v1/completions", {"prompt": [5], "echo": True}, 400, "echo"),
        ("/v1/completions", {"prompt": [5], "logprobs": 21}, 400, "logprobs"),
        ("/v1/chat/completions", {"messages": [{"role": "cat"}]}, 400, "role"),
        ("/v1/chat/completions", CHAT | {"tool_choice": "required"}, 400, "tool_choice"),
        ("/v1/chat/completions", CHAT | {"chat_template_kwargs": {"chat_template": "x"}}, 400, "chat_template"),
        ("/pause?mode=nap", {}, 400, "mode"),
        ("/collective_rpc", {"method": "other"}, 400, "method"),
        ("/update_weights_from_disk", {}, 400, "model_path"),
        ("/nothing", {}, 404, "/nothing"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_bad_request_is_refused_by_name_and_disturbs_no_other(server, path, body, status, word):
    expected = server.generate()["output_ids"]
    server.allow(0)
    other = beside(server.generate)
    server.run_for(4)
    found, text = server.refusal(path, body)
    assert (found, word in text) == (status, True), text
    server.allow()
    assert other.result()["output_ids"] == expected


def test_an_oversized_body_is_refused_before_it_is_read(server):
    assert server.refusal("/generate", b"{}", {"Content-Length": str(1 << 30)})[0] == 413


def test_a_full_queue_says_to_retry():
    with Served(max_queued=4) as server:
        server.allow(0)
        queued = beside(server.generate, n=4)
        until(lambda: len(server.engine.waiting) == 4)
        status, text = server.refusal("/generate", BODY)
        assert (status, "try again" in text) == (503, True)
        server.allow()
        assert len(queued.result()) == 4


def test_a_client_that_leaves_frees_its_place(server):
    server.allow(3)
    with server.open("/generate", sampling(max_new_tokens=100, ignore_eos=True) | {"stream": True}):
        until(lambda: server.engine.running)
    until(lambda: server.call("/v1/loads")["loads"] == [{"num_running_reqs": 0, "num_waiting_reqs": 0}])


def test_a_thousand_concurrent_requests_lose_none(server):
    async def one(session, number):
        body = sampling(max_new_tokens=1 + number % 5, ignore_eos=True) | {"rid": str(number)}
        async with session.post(f"{server.url}/generate", json=body) as reply:
            meta = (await reply.json())["meta_info"]
            return meta["id"], meta["completion_tokens"]

    async def many():
        async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as session:
            return await asyncio.gather(*(one(session, number) for number in range(1000)))

    raise_descriptor_limit()
    server.allow(0)
    replies = beside(asyncio.run, many())
    until(lambda: len(server.engine.waiting) == 1000, 60)
    server.allow()
    assert replies.result() == [(str(number), 1 + number % 5) for number in range(1000)]


def test_a_key_guards_all_but_health():
    with Served(key="secret") as server:
        for path in ("/generate", "/pause_generation", "/update_weights_from_disk", "/sleep", "/init_communicator/"):
            assert server.refusal(path, {}, {"Authorization": "Bearer other"})[0] == 401
        assert server.open("/health", headers={"Authorization": ""}).status == 200
        assert server.serves(make_model())


def test_without_a_key_it_stays_on_loopback_and_refuses_web_pages(server):
    with pytest.raises(ConfigError, match="needs a key"):
        bind("0.0.0.0", 0, None)
    assert server.refusal("/generate", BODY, {"Origin": "http://page.test"})[0] == 403
