import asyncio
import base64
import io
import socket

import pytest
import torch
import transformers
from PIL import Image

import realsys
from realsys.models.loading import load_model
from support.serving import Served, request, save_seeing_model


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_seeing_model(tmp_path_factory.mktemp("seeing"))


@pytest.fixture(scope="module")
def seeing(folder):
    model = load_model(folder, torch.float32, torch.device("cpu"))
    with Served(model, transformers.AutoTokenizer.from_pretrained(folder)) as server:
        assert server.engine.batched
        yield server


def picture(colour):
    return Image.new("RGB", (40, 30), colour)


def encoded(colour):
    picture(colour).save(file := io.BytesIO(), "PNG")
    return base64.b64encode(file.getvalue()).decode()


def reference(folder, colour, output):
    inputs = transformers.AutoProcessor.from_pretrained(folder)(
        text=[TEXT], images=[[picture(colour)]], return_tensors="pt"
    )
    ids = torch.cat([inputs["input_ids"], torch.tensor([output])], 1)
    model = transformers.AutoModelForImageTextToText.from_pretrained(folder)
    logits = model(input_ids=ids, pixel_values=inputs["pixel_values"]).logits[0, -len(output) - 1 : -1]
    return inputs["input_ids"][0].tolist(), logits.log_softmax(-1)[range(len(output)), output].tolist()


TEXT = "<image>What is in this picture, and why?"


def test_images_give_transformers_logprobs_and_share_no_cache(seeing, folder):
    settings = {"max_new_tokens": 6, "temperature": 0, "ignore_eos": True}
    body = {"text": TEXT, "sampling_params": settings, "return_logprob": True}
    found = []
    for colour in ("red", "blue", "red"):
        reply = seeing.call("/generate", body | {"image_data": encoded(colour)})
        found.append([triple[0] for triple in reply["meta_info"]["output_token_logprobs"]])
        assert found[-1] == pytest.approx(reference(folder, colour, reply["output_ids"])[1], abs=1e-4)
    assert found[0] == pytest.approx(found[2], abs=1e-5)
    assert found[0] != pytest.approx(found[1], abs=1e-3)


@pytest.mark.parametrize("backend", ["builtin", "sglang"])
@pytest.mark.parametrize("expanded", [True, False])
def test_the_client_sends_images_with_ids(seeing, folder, backend, expanded):
    ids = (
        reference(folder, "red", [5])[0]
        if expanded
        else transformers.AutoTokenizer.from_pretrained(folder).encode(TEXT)
    )
    asked = realsys.LLMRequest("r", ids, request(4, temperature=0).gconfig, [picture("red")])
    with realsys.make_client(backend, seeing.url) as client:
        reply = asyncio.run(client.agenerate(asked))
    assert reply.output_logprobs == pytest.approx(reference(folder, "red", reply.output_tokens)[1], abs=1e-4)


def test_chat_anthropics_route_and_trl_take_the_same_image(seeing):
    image = {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{encoded('red')}"}}
    messages = [{"role": "user", "content": [image, {"type": "text", "text": TEXT.removeprefix("<image>")}]}]
    body = {"messages": messages, "temperature": 0, "max_tokens": 6, "return_token_ids": True}
    with realsys.TRLClient(seeing.url) as client:
        (ids,) = client.generate([TEXT], [picture("red")], temperature=0, max_tokens=6)
    assert seeing.call("/v1/chat/completions", body)["choices"][0]["token_ids"] == ids
    source = {"type": "base64", "media_type": "image/png", "data": encoded("red")}
    blocks = [{"role": "user", "content": [{"type": "image", "source": source}, messages[0]["content"][1]]}]
    reply = seeing.call("/v1/messages", {"messages": blocks, "temperature": 0, "max_tokens": 6})
    same = seeing.call("/v1/chat/completions", body)
    assert reply["content"][0]["text"] == same["choices"][0]["message"]["content"]
    assert reply["usage"]["input_tokens"] == same["usage"]["prompt_tokens"]


def test_no_url_is_fetched_and_no_path_is_opened(seeing, tmp_path):
    picture("red").save(path := tmp_path / "red.png")
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.setblocking(False)
        for image in (str(path), path.as_uri(), f"http://127.0.0.1:{listener.getsockname()[1]}/", encoded("red")[:60]):
            status, text = seeing.refusal("/generate", {"text": TEXT, "image_data": image})
            assert (status, "image_data" in text, "inline" in text) == (400, True, True)
        with pytest.raises(BlockingIOError):
            listener.accept()
