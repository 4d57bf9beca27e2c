import asyncio
import base64
import io
import json
import socket
import subprocess
import sys

import pyarrow
import pyarrow.parquet
import pytest
import transformers
from PIL import Image

from realsys import Conversation
from realsys.config import DataConfig
from realsys.data.checks import check_images
from realsys.data.dataset import Dataset
from realsys.data.prompts import Prompts
from realsys.errors import ConfigError
from realsys.rollout.episode import WorkflowContext
from support.chat import Scripted, assert_exact
from support.serving import byte_tokenizer

TEMPLATE = (
    "{% for m in messages %}{{ m.role }}:{% for part in m.content %}"
    "{{ '<image>' if part.type == 'image' else part.text }}{% endfor %}{% endfor %}"
)
IMAGE, WHAT = {"type": "image"}, {"type": "text", "text": "What?"}


def png(colour, size=(32, 32)):
    Image.new("RGB", size, colour).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


RED, BLUE = png("red"), png("blue")
RED_URL = f"data:image/png;base64,{base64.b64encode(RED).decode()}"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    path = tmp_path_factory.mktemp("seeing")
    tokenizer = byte_tokenizer("<image>", "<fake_token_around_image>", "<global-img>", "<end_of_utterance>")
    images = transformers.Idefics3ImageProcessorPil(size={"longest_edge": 64}, max_image_size={"longest_edge": 32})
    transformers.Idefics3Processor(images, tokenizer, image_seq_len=4, chat_template=TEMPLATE).save_pretrained(path)
    transformers.Idefics3Config().save_pretrained(path)
    return str(path)


@pytest.fixture(scope="module")
def prompts(folder):
    return Prompts(
        transformers.AutoTokenizer.from_pretrained(folder), DataConfig(train="/elsewhere/train.jsonl"), folder
    )


@pytest.fixture
def saved(tmp_path):
    (tmp_path / "red.png").write_bytes(RED)

    def save(*rows):
        if "b'" in repr(rows):
            pyarrow.parquet.write_table(pyarrow.Table.from_pylist(list(rows)), tmp_path / "rows")
        else:
            (tmp_path / "rows").write_text("\n".join(map(json.dumps, rows)))
        return Dataset(str(tmp_path / "rows"))

    return save


def user(*parts):
    return [{"role": "user", "content": list(parts)}]


def reference(prompts, text, *files):
    pictures = [Image.open(io.BytesIO(file)) for file in files]
    return prompts.reader.processor(text=[text], images=[pictures])["input_ids"][0]


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": "What?", "image": "red.png"},
        {"prompt": "<image>What?", "images": [RED_URL]},
        {"prompt": "What?", "image": {"bytes": None, "path": "red.png"}},
        {"prompt": user(IMAGE, WHAT), "image": RED},
        {"prompt": [{"role": "user", "content": "<image>What?"}], "images": [{"bytes": RED, "path": "gone.png"}]},
        {"prompt": user(IMAGE | {"image": "red.png"}, WHAT)},
        {"prompt": user({"type": "image_url", "image_url": {"url": RED_URL}}, WHAT)},
    ],
)
def test_every_way_to_give_an_image_gives_the_processors_ids(prompts, saved, row):
    row = saved(row)[0]
    assert prompts.prompt(row) == user(IMAGE, WHAT)
    assert [*map(base64.b64decode, prompts.images(row))] == [RED]
    assert prompts.encode(row) == reference(prompts, "user:<image>What?", RED)


def test_images_keep_their_places_and_are_processed_once_a_group(prompts, monkeypatch):
    calls, expand = [], prompts.reader.expand
    monkeypatch.setattr(prompts.reader, "expand", lambda *args: calls.append(args) or expand(*args))
    row = {"prompt": "Is <image> like <image>?", "images": [BLUE, RED]}
    for _ in range(3):
        ids = prompts.encode(dict(row))
        assert ids == reference(prompts, "user:Is <image> like <image>?", BLUE, RED)
        ids.clear()
    assert (len(calls), [*map(base64.b64decode, prompts.images(row))]) == (1, [BLUE, RED])


def test_a_prompts_length_counts_its_images(prompts, saved):
    files = [png("red", (64, 16)), png("red", (64, 64))]
    short, long = (len(reference(prompts, "user:<image>a", file)) for file in files)
    dataset = saved(*({"prompt": "a", "image": file} for file in [*files, None]))
    assert [prompts.too_long(dataset, limit) for limit in (short - 1, short, long)] == [[0, 1], [1], []]


def test_images_that_cannot_be_used_are_named_and_no_url_is_fetched(folder, saved):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.setblocking(False)
        images = ["red.png", "gone.png", "rows", f"http://127.0.0.1:{listener.getsockname()[1]}/", ["red.png"] * 2]
        dataset = saved(*({"prompt": "<image>", "image": each} for each in images))
        faults = r"(?s)4 of the 5.*line 2.*gone.png.*line 3.*none of PNG.*line 4.*no URL.*line 5.*2 images for the 1"
        with pytest.raises(ConfigError, match=faults):
            check_images(dataset, DataConfig(train=""), folder)
        with pytest.raises(BlockingIOError):
            listener.accept()


def test_a_model_that_reads_no_images_does_not_drop_them_silently(tiny_model, saved):
    dataset = saved({"prompt": "a", "image": "red.png"})
    with pytest.raises(ConfigError, match=r"the model reads none.*image_key: false"):
        check_images(dataset, DataConfig(train=""), tiny_model)
    check_images(dataset, DataConfig(train="", image_key=False), tiny_model)
    with pytest.raises(ConfigError, match="the model reads none"):
        check_images(dataset, DataConfig(train="", image_key="image"), tiny_model)
    check_images(saved({"prompt": "a", "image": "python:3.11-slim"}), DataConfig(train=""), tiny_model)


def test_text_rows_for_a_model_that_reads_images(folder, saved):
    assert check_images(saved({"prompt": "a", "image": "red.png"}), DataConfig(train=""), folder)
    assert not check_images(saved({"prompt": "a", "image": "docker.io/python:3.11-slim"}), DataConfig(train=""), folder)
    markup = saved({"prompt": "What does <image> do in SVG?"})
    with pytest.raises(ConfigError, match="set it false if <image> is text"):
        check_images(markup, DataConfig(train=""), folder)
    assert not check_images(markup, DataConfig(train="", image_key=False), folder)


@pytest.mark.slow
@pytest.mark.parametrize("seeing", [False, True])
def test_a_fresh_process_imports_torch_only_for_images(folder, tiny_model, prompts, seeing):
    model, row = folder if seeing else tiny_model, {"prompt": "a", "image": RED}
    script = f"""
import sys
from transformers import PreTrainedTokenizerFast
from realsys.data.prompts import Prompts
from realsys.config import DataConfig
tokenizer = PreTrainedTokenizerFast.from_pretrained({model!r})
print(len(Prompts(tokenizer, DataConfig(train=""), {model!r}).encode({row!r})), "torch" in sys.modules)
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, timeout=200)
    assert done.stdout == f"{len(prompts.encode(row)) if seeing else 3} {seeing}\n", done.stderr


def test_a_conversation_keeps_its_images_and_a_new_one_extends_its_sample(prompts):
    row, engine = {"prompt": "what?", "image": png("red")}, Scripted("a", "b", "c")
    engine._given_context = WorkflowContext(prompts.reader.processor.tokenizer, prompts)
    blue = {"type": "image_url", "image_url": {"url": base64.b64encode(png("blue")).decode()}}

    async def talk():
        chat, messages = Conversation(engine), engine.messages(row)
        for content in ("sure?", [blue], None):
            messages += [(await chat.reply(messages)).message, {"role": "user", "content": content}]
        return chat.episode()

    (sample,) = (episode := asyncio.run(talk())).samples
    assert_exact(engine, episode)
    assert sample.prompt_ids == prompts.encode(row)
    assert [len(request.image_data) for request in engine.requests] == [1, 1, 2]
    assert sample.images == [*prompts.images(row), blue["image_url"]["url"]]
