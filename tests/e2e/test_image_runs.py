"""A whole run with images in rows, from an environment, and in an agent's messages."""

import json
import shutil

import pytest
import transformers

from support import vlms
from support.runs import train
from support.tiny import write_task

SOURCE = """
import random, openai
from pictures import in_base64, picture

def length(completions, **columns):
    return [len(str(each)) % 7 for each in completions]

class Screen:
    def reset(self, n):
        self.turns = 0
        return picture(16, 24, n)

    def step(self, text):
        self.turns += 1
        return [picture(32, 16, random.randrange(99)), "Next."], len(text) % 3, self.turns == 3

def agent(row, base_url, api_key):
    client, items = openai.OpenAI(base_url=base_url, api_key=api_key), []
    for size in (16, 24):
        url = "data:image/png;base64," + in_base64(picture(size, 16))
        if row["n"] % 2:
            items.append({"role": "user", "content": [{"type": "input_image", "image_url": url}]})
            text = client.responses.create(model="any", input=items).output_text
        else:
            items.append({"role": "user", "content": [{"type": "image_url", "image_url": {"url": url}}]})
            text = client.chat.completions.create(model="any", messages=items).choices[0].message.content
        items.append({"role": "assistant", "content": text})
    return len(text or "") % 3
"""


@pytest.mark.slow
@pytest.mark.parametrize(("name", "ranks"), [("qwen3_vl", 1), ("gemma3", 2)])
def test_sampler_and_trainer_agree_on_images_from_every_source(tmp_path, name, ranks):
    workflows = {
        "screen": {"path": "multi_turn", "args": {"environment": "rewards.py:Screen"}},
        "agent": {"path": "agent", "args": {"agent": "rewards.py:agent"}},
    }
    task = write_task(
        tmp_path,
        vlms.save_vlm(tmp_path / "model", name),
        rewards=SOURCE,
        reward="rewards.py:length",
        workflows=workflows,
        workers={"model_worker": ranks},
        rollout={"max_staleness": 0},
        trainer={"steps": 2, "batch_size": 6, "freeze_vision": ranks == 1},
    )
    shutil.copy(vlms.__file__, tmp_path / "pictures.py")
    vlms.picture(40, 24).save(tmp_path / "shown.png")
    rows = [{"prompt": "Go.", "n": n, "image": "shown.png", "workflow": [None, *workflows][n % 3]} for n in range(6)]
    (tmp_path / "train.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    run = train(task)
    assert [each["sampling/sampling_logp_difference/mean"] < 1e-5 for each in run.metrics] == [True, True]
    samples = [each for of_step in run.samples.values() for each in of_step]
    assert len(samples) == 2 * 6 * 4  # no episode failed, and none began a second sample
    assert all(vlms.IMAGE in each["output_ids"] for each in samples if each["row"] % 3)
    final = transformers.AutoModelForImageTextToText.from_pretrained(run.folder / "final")
    assert type(final) is type(vlms.make_vlm(name))
