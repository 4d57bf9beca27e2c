"""Which of a row's columns are saved with its evaluation answers."""

import json
import math

from realsys.config.data import DataConfig
from realsys.data.saved_columns import MAX_COLUMNS, MAX_VALUE_CHARACTERS, saved_columns

SETTINGS = DataConfig(train="rows.jsonl", template="{question}")


def test_only_plain_values_are_saved_and_no_secret_or_image():
    row = {"prompt": "?", "question": "?", "tools": "[]", "image": "aGk=", "scan": {"bytes": b"x"}, "raw": b"x"}
    row |= {"photos": ["data:image/png;base64,aGk="], "nan": math.nan, "calls": [{"api_key": "sesame"}]}
    row |= {"answerKey": "B", "big": 10**30, "options": [1, "b"], "url": "https://me:sesame@host"}
    row |= {"env": {"api_key": "sesame", "level": 0}}
    assert saved_columns(row, SETTINGS) == {
        "answerKey": "B",
        "big": str(10**30),
        "options": [1, "b"],
        "url": "https://(hidden)@host",
        "env.api_key": "(hidden)",
        "env.level": 0,
    }


def test_a_wide_row_is_bounded_and_keeps_the_end_of_its_answer():
    row = {f"c{n}": ["x" * 999] * 9 for n in range(99)} | {"answer": "Think. " * 999 + "#### 18"}
    saved = saved_columns(row, SETTINGS)
    assert len(saved) == MAX_COLUMNS and saved["answer"].endswith("#### 18")
    assert max(map(len, json.loads(json.dumps(saved)).values())) == MAX_VALUE_CHARACTERS
