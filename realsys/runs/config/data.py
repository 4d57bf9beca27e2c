"""The settings of the datasets and the rewards."""

from typing import Any

from pydantic import JsonValue, model_validator

from realsys.runs.config.base import Count, Number, Section


class Data(Section):
    train: str
    eval: str | None = None
    prompt_key: str = "prompt"
    chat: bool = True
    chat_template_kwargs: dict[str, JsonValue] = {}
    max_prompt_tokens: Count | None = None
    shuffle: bool = True


class Reward(Section):
    path: str
    weight: Number = 1.0

    @model_validator(mode="before")
    @classmethod
    def _path_alone(cls, value: Any) -> Any:
        return {"path": value} if isinstance(value, str) else value
