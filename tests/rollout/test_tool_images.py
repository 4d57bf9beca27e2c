"""Images from tools and environments, under the real chat templates of the models that read them."""

import asyncio
import base64
import functools
import io
import json

import pytest
from PIL import Image

from realsys import Conversation
from realsys.chat.template import ChatTemplate
from realsys.config import DataConfig
from realsys.data.prompts import Prompts
from realsys.errors import ConfigError
from realsys.limits import MAX_IMAGES
from realsys.models.tokenizer import load_tokenizer
from realsys.rollout.episode import WorkflowContext
from realsys.rollout.observations import as_content
from realsys.rollout.workflows.multi_turn import MultiTurn
from support.chat import Scripted, assert_exact, trl_templates
from support.vlms import IMAGE, VLMS, in_base64, picture, save_vlm

FIRST, ZOOMED, LAST = picture(16, 16), picture(32, 16, 1), picture(16, 24, 2)
TEMPLATES = [
    name
    for name in trl_templates()
    if name.startswith(("qwen2_5_vl", "qwen3_vl", "qwen3_5", "gemma3", "gemma4")) and "training" not in name
]


def zoom() -> list:
    """Look more closely."""
    return [{"type": "image", "image": ZOOMED}, {"type": "text", "text": "Zoomed."}]


class Screen:
    def reset(self):
        self.steps = 0
        return FIRST

    def step(self, text):
        self.steps += 1
        return {"screen": LAST, "clicks": 1}, 1.0, self.steps == 2


@pytest.fixture(scope="module")
def engine_for(tmp_path_factory):
    @functools.cache
    def prompts_of(name):
        folder = save_vlm(tmp_path_factory.mktemp(name), name)
        return Prompts(load_tokenizer(folder), DataConfig(train=""), folder)

    def make(template, *answers):
        name = "qwen3_vl" if template.startswith("qwen") else template[:6]
        processor = (prompts := prompts_of(name)).reader.processor
        source = trl_templates()[template]
        processor.chat_template = source.replace("<start_of_image>", "<|image|>").replace("<|image|>", VLMS[name].mark)
        prompts.template = ChatTemplate(processor.tokenizer, processor)
        engine = Scripted(*answers, max_new_tokens=99)
        engine._given_context = WorkflowContext(processor.tokenizer, prompts)
        return engine, prompts.reader

    return make


def pixels(encoded):
    return [Image.open(io.BytesIO(base64.b64decode(each))).tobytes() for each in encoded]


@pytest.mark.parametrize(
    "template", [pytest.param(name, marks=[pytest.mark.slow] if "4_v" in name else []) for name in TEMPLATES]
)
def test_images_of_an_environment_and_a_tool_extend_one_sample(engine_for, template):
    closing = "</think>" if template.endswith("_think") else ""
    call = json.dumps({"name": "zoom", "arguments": {}})
    engine, reader = engine_for(template, closing + call, f"{closing}Click.", f"{closing}Done.")
    workflow = MultiTurn(tools=f"{__name__}:zoom", environment=f"{__name__}:Screen")
    episode = asyncio.run(workflow.arun_episode(engine, {"prompt": "Go."}))
    assert_exact(engine, episode)
    (sample,) = episode.samples
    assert pixels(sample.images) == [each.tobytes() for each in (FIRST, ZOOMED, LAST)]
    for count, request in enumerate(engine.requests, 1):
        ids, images = reader.read(request.input_ids, request.image_data)
        assert ids == request.input_ids and len(images.placed) == count
        assert ids.count(IMAGE) == sum(len(image.tokens) for _, image in images.placed)
    assert "Zoomed." in sample.text and '{"screen": "[image 1]", "clicks": 1}' in sample.text


def test_a_branch_from_an_earlier_reply_has_only_the_images_before_it(engine_for):
    engine, _ = engine_for("qwen3_vl", "a", "b", "c")

    async def talk():
        chat, messages = Conversation(engine), [{"role": "user", "content": [{"type": "image", "image": FIRST}]}]
        messages.append((await chat.reply(messages)).message)
        for shown in (ZOOMED, LAST):
            await chat.reply([*messages, {"role": "user", "content": [{"type": "image", "image": shown}]}])
        return chat.episode()

    assert_exact(engine, episode := asyncio.run(talk()))
    expected = [[FIRST.tobytes(), each.tobytes()] for each in (ZOOMED, LAST)]
    assert [pixels(sample.images) for sample in episode.samples] == expected


@pytest.mark.parametrize(
    ("urls", "reason"), [([in_base64(FIRST)] * MAX_IMAGES, "17 images"), (["A" * (33 << 20)], "24.8 MiB of images")]
)
def test_the_images_of_all_turns_count_towards_the_limits(engine_for, urls, reason):
    engine, _ = engine_for("qwen3_vl", "a")

    async def talk():
        chat, messages = Conversation(engine), [{"role": "user", "content": as_content(FIRST)}]
        new = {"role": "user", "content": [{"type": "image_url", "image_url": {"url": url}} for url in urls]}
        await chat.reply([*messages, (await chat.reply(messages)).message, new])

    with pytest.raises(ConfigError, match=f"the conversation has {reason}"):
        asyncio.run(talk())


def test_a_model_that_reads_no_images_fails_the_episode():
    engine = Scripted(json.dumps({"name": "zoom", "arguments": {}}), max_new_tokens=99)
    with pytest.raises(ConfigError, match="does not read images"):
        asyncio.run(MultiTurn(tools=f"{__name__}:zoom").arun_episode(engine, {"prompt": "Go."}))


@pytest.mark.parametrize("value", [["a", "b"], [], [{"type": "text", "text": "a", "id": 7}], {"type": "image"}])
def test_other_results_stay_json(value):
    assert as_content(value) == json.dumps(value)
