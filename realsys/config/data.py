"""The settings of the datasets and the rewards."""

import re
from typing import Annotated, Any, Literal

from pydantic import Field, JsonValue, field_validator, model_serializer, model_validator

from realsys.config.base import Count, Number, Section

_FILE_SUFFIXES = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".txt", ".parquet", ".pq", ".arrow", ".gz", ".xlsx")


def could_be_on_hub(name: str) -> bool:
    """Whether `name` looks like a hub dataset. Hub names have dots too, so only a data file's suffix rules one out."""
    return bool(re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", name, re.ASCII)) and not name.lower().endswith(_FILE_SUFFIXES)


class DataConfig(Section):
    train: str
    """The training data: a file, a folder, or `owner/name` on the hub, in one of [these formats](data.md#formats)."""
    eval: str | None = None
    """The evaluation data, given like `train`. Without it a run does not evaluate."""
    subset: str | None = None
    """Which subset of a hub dataset or a folder is read. Default: the dataset's default"""
    eval_subset: str | None = None
    """The subset of `eval`. Default: `subset`, if `train` and `eval` name the same dataset"""
    train_split: str = "train"
    """The split of `train`, if that is a hub dataset or a folder. Slices such as `train[:1000]` work, except in a
    folder that `save_to_disk` wrote."""
    eval_split: str = "test"
    """The split of `eval`, in the same way."""
    prompt_key: str = "prompt"
    """The column with the [prompt](data.md#prompts). Under the default, a row without that column may have `messages`
    instead."""
    image_key: str | Literal[False] | None = None
    """The column with the [images](data.md#images). With `false`, the model gets none from any column.
    Default: `images`, or else `image`"""
    tools_key: str | Literal[False] = "tools"
    """The column with the schemas of the [tools that the model is shown](data.md#tools). With `false`, no column is."""
    system_prompt: str | None = None
    """A system message for each prompt that has none of its own."""
    template: str | None = None
    """[Makes the prompt from the row's columns](data.md#templates), or rewords it."""
    chat: bool = True
    """Put text prompts through the model's chat template, if it has one."""
    chat_template_kwargs: dict[str, JsonValue] = {}
    """Arguments for the chat template, such as `{enable_thinking: false}`."""
    tool_format: str | dict[str, JsonValue] | None = None
    """[How the model writes tool calls](workflows.md#tool-formats): a format's name, a response template, or `text`.
    Default: the tokenizer's own response template, or else the format that reads the chat template's calls"""
    max_prompt_tokens: Count | None = None
    """A longer prompt is skipped, counted and named. The tokens of its images count. Default: the context, less 1"""
    shuffle: bool = True
    """Take the rows in a new order each epoch."""

    @field_validator("system_prompt", "template")
    @classmethod
    def _reject_control_characters(cls, text: str | None) -> str | None:
        if text and re.search("[\a\b\f\v\x1b]", text):
            raise ValueError(
                "it has a control character, as YAML makes of \\boxed or \\frac between double quotes; "
                "use single quotes or a | block"
            )
        return text


class RewardConfig(Section):
    path: str
    """`file.py:name`, `module:name`, or the name of [a built-in reward](rewards.md#built-in)."""
    weight: Number = 1.0
    """Its factor in the sum."""
    name: Annotated[str, Field(min_length=1)] | None = None
    """What metrics and messages call it. A repeated name gets `_2`. Default: the function's name"""
    args: dict[str, JsonValue] | None = None
    """Keyword arguments: for [the class or function that makes the reward](rewards.md#rewards-with-settings), or else
    for every call."""
    form: Literal["trl", "verl", "areal"] | None = None
    """Whose calling convention it follows: [TRL's](rewards.md#trls-form), [verl's](rewards.md#verls-form) or
    [AReaL's](rewards.md#areals-form). Default: `verl` if it takes `solution_str` and no `completions`, else `trl`"""

    @model_validator(mode="before")
    @classmethod
    def _path_alone(cls, value: Any) -> Any:
        return {"path": value} if isinstance(value, str) else value

    @model_serializer(mode="wrap")
    def _without_unset(self, dump: Any) -> dict[str, Any]:
        # A resumed run compares the whole reward list with its folder's, which is written without the unset keys.
        return {key: value for key, value in dump(self).items() if value is not None}
