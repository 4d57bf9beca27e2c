"""What a step saves, and what the reader makes of files that have been changed."""

import gzip
import json
import random

import pytest

from realsys.errors import ConfigError
from realsys.rollout.episode import Episode, Sample, from_plain
from realsys.runs.folder.history import History
from realsys.runs.folder.saved_steps import read_step
from realsys.training.saving import StepSaver


def random_groups(seed, count=3):
    draw = random.Random(seed)

    def sample():
        length = draw.randint(1, 5)
        ids, logprobs = [draw.randrange(1 << 17) for _ in range(length)], [-draw.random() for _ in range(length)]
        span = {"start": 0, "length": 1, "earlier": [], "sampling": {"top_p": 0.9}, "masks": [[ids[0], 3]]}
        images = draw.sample(["red", "green", "blue"], draw.randint(0, 2))
        extra = {"per_token": {"x": [1.0] * length}, "shaping": [span], "routing": [draw.randbytes(4)] * length}
        return Sample([1, 2], ids, [1] * length, logprobs, [0] * length, "stop", "é\n\u2028", images, **extra)

    def episode():
        samples, messages = [sample(), sample()], [{"role": "tool", "content": "4"}]
        return Episode(
            samples, draw.choice([0.0, 1.0]), {"turns": 2.0}, messages, row={"n": 3}, advantage=draw.random()
        )

    return [[episode() for _ in range(draw.randint(1, 3))] for _ in range(count)]


def encode(groups, max_bytes=1 << 20, during=lambda: None):
    leases = [{"id": "a", "source": "sums", "row": 7, "epoch": 0, "tokens": n} for n in range(len(groups))]
    saver = StepSaver(leases, dict(enumerate(groups)), max_bytes, ["row", "messages"])
    during()
    return saver.gather({"batch": {"step": 1, "groups": leases}, "resolved": {"dtype": "float32"}})


@pytest.fixture
def files(tmp_path):
    encoded, history = encode(random_groups(0)), History(tmp_path)
    history.save_rollouts(1, encoded.lines, encoded.batch)
    return history.step_file("rollouts", 1), history.step_file("batches", 1)


def test_all_that_the_trainer_was_given_comes_back(files):
    saved, groups = read_step(*files), random_groups(0)
    found = [[from_plain(each, group.images) for each in group.episodes] for group in saved.groups]
    assert found == groups and found[0][0].row == {"n": 3} and not saved.rescored
    assert [lease["tokens"] for lease in saved.header["batch"]["groups"]] == [0, 1, 2]
    lines = [json.loads(text) for text in files[0].read_bytes().splitlines()]
    expected = [("sums", n, e.advantage) for group in groups for n, e in enumerate(group) for _ in e.samples]
    assert [(line["source"], line["episode"], line["advantage"]) for line in lines] == expected
    assert not {"images", "routing", "shaping"} & lines[0].keys()


def test_what_an_advantage_does_to_the_episodes_is_not_saved():
    def change():
        groups[0][0].reward, groups[0][0].samples[0].per_token["x"][0] = 9.0, 9.0

    groups = random_groups(1)
    assert encode(groups, during=change) == encode(random_groups(1))


def test_a_step_keeps_to_its_limit_and_has_its_batch_only_if_all_fits():
    whole = encode(groups := random_groups(2, count=5))
    assert whole.needed_bytes == sum(map(len, [*whole.lines, *whole.batch]))
    assert encode(groups, whole.needed_bytes) == whole
    ends = [sum(len(e.samples) for group in groups[:count] for e in group) for count in range(6)]
    for limit in [0, *random.Random(0).sample(range(whole.needed_bytes), 30), whole.needed_bytes - 1]:
        part = encode(groups, limit)
        assert part.batch is None and part.needed_bytes > limit
        assert part.lines == whole.lines[: max(end for end in ends if sum(map(len, whole.lines[:end])) <= limit)]


def test_a_rollback_sets_the_batch_aside_with_its_lines(files, tmp_path):
    History(tmp_path).rewind(0)
    assert not any(path.exists() for path in files)
    assert read_step(*(tmp_path / "undone/after_step_0" / path.relative_to(tmp_path) for path in files)).groups


def edited(lines, number, **changes):
    return [json.dumps(json.loads(x) | changes) + "\n" if at == number else x for at, x in enumerate(lines, 1)]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda lines: [*lines[:2], lines[2][:40]], "line 3 is damaged: it is not whole JSON"),
        (lambda lines: lines[:4], "line 5 is missing"),
        (lambda lines: [lines[1], lines[0], *lines[2:]], "line 1 is not the sample"),
        (lambda lines: [*lines, lines[0]], r"line \d+ is not a sample"),
        (lambda lines: ["[]\n", *lines[1:]], "line 1 is damaged"),
        (lambda lines: ["{}\n", *lines[1:]], "line 1 is damaged: it lacks 'row'"),
        (lambda lines: edited(lines, 2, prompt_ids=[1, 3]), "line 2 is not the sample"),
        (lambda lines: edited(lines, 2, prompt_ids="12"), "line 2 is damaged"),
        (lambda lines: edited(lines, 2, reward="1"), "line 2 is damaged: its reward"),
        (lambda lines: edited(lines, 2, reward=0.5), "line 2: the reward does not fit"),
    ],
)
def test_a_damaged_line_is_refused_by_file_and_line(files, change, message):
    files[0].write_text("".join(change(files[0].read_text().splitlines(True))))
    with pytest.raises(ConfigError, match=rf"rollouts/step_1\.jsonl, {message}"):
        read_step(*files)


def test_rewards_may_be_edited_and_lines_saved_by_another_program(files):
    before, lines = read_step(*files), files[0].read_text().splitlines(True)
    files[0].write_text(
        "\ufeff" + "".join(edited(lines, 1, note="mine")).replace("1.0]", "1]").replace("}\n", "}\r\n\n")
    )
    assert read_step(*files) == before
    files[0].write_text("".join(edited(edited(lines, 1, reward=0.5), 2, reward=0.5)))
    assert (saved := read_step(*files)).rescored and saved.groups[0].episodes[0]["reward"] == 0.5


def test_a_damaged_batch_is_refused(files):
    whole = files[1].read_bytes()
    flipped = whole[:-20] + bytes([whole[-20] ^ 1]) + whole[-19:]
    for content in (b"", whole[:-9], flipped, whole[: whole.rindex(whole[:4])], gzip.compress(b"\x01")):
        files[1].write_bytes(content)
        with pytest.raises(ConfigError, match=r"step_1\.msgpack\.gz is damaged"):
            read_step(*files)
