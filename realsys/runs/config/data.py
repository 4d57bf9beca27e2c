"""The settings of the datasets and the rewards."""

import re
from typing import Annotated, Any, Literal

from pydantic import Field, JsonValue, field_validator, model_serializer, model_validator

from realsys.runs.config.base import Count, Number, Section

_FILE_SUFFIXES = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".txt", ".parquet", ".pq", ".arrow", ".gz", ".xlsx")


def could_be_on_hub(name: str) -> bool:
    """By its spelling alone. Hub names have dots too, so only a data file's suffix rules one out."""
    return bool(re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", name, re.ASCII)) and not name.lower().endswith(_FILE_SUFFIXES)


class Data(Section):
    train: str
    eval: str | None = None
    subset: str | None = None
    eval_subset: str | None = None
    train_split: str = "train"
    eval_split: str = "test"
    prompt_key: str = "prompt"
    image_key: str | None = None
    system_prompt: str | None = None
    template: str | None = None
    chat: bool = True
    chat_template_kwargs: dict[str, JsonValue] = {}
    max_prompt_tokens: Count | None = None
    shuffle: bool = True

    @field_validator("system_prompt", "template")
    @classmethod
    def _backslashes_survived(cls, text: str | None) -> str | None:
        if text and re.search("[\a\b\f\v\x1b]", text):
            raise ValueError(
                "it has a control character, as YAML makes of \\boxed or \\frac between double quotes; "
                "use single quotes or a | block"
            )
        return text


class Reward(Section):
    path: str
    weight: Number = 1.0
    name: Annotated[str, Field(min_length=1)] | None = None
    args: dict[str, JsonValue] | None = None
    form: Literal["trl", "verl", "areal"] | None = None

    @model_validator(mode="before")
    @classmethod
    def _path_alone(cls, value: Any) -> Any:
        return {"path": value} if isinstance(value, str) else value

    @model_serializer(mode="wrap")
    def _without_unset(self, dump: Any) -> dict[str, Any]:
        # A resumed run compares the whole list with its folder's, which may be from before a key existed.
        return {key: value for key, value in dump(self).items() if value is not None}
