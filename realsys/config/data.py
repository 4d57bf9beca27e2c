"""The settings of the datasets and the rewards."""

import re
from typing import Annotated, Any, Literal, Self

from pydantic import Discriminator, Field, JsonValue, Tag, field_validator, model_serializer, model_validator

from realsys.config.base import Count, FunctionConfig, NonNegative, Number, PathSection, Section
from realsys.config.rollout import WorkflowConfig

_FILE_SUFFIXES = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".txt", ".parquet", ".pq", ".arrow", ".gz", ".xlsx")
MAX_SOURCES = 256


def could_be_on_hub(name: str) -> bool:
    """Whether `name` looks like a hub dataset. Hub names have dots too, so only a data file's suffix rules one out."""
    return bool(re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", name, re.ASCII)) and not name.lower().endswith(_FILE_SUFFIXES)


def names_function(path: str) -> bool:
    """Whether a dataset's path is `file.py:name` or `module:name`."""
    return bool(re.fullmatch(r"(.+\.py|[A-Za-z_][\w.]*):[A-Za-z_][\w.]*", path)) and not path.lower().endswith(
        _FILE_SUFFIXES
    )


class RewardConfig(PathSection):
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

    @model_serializer(mode="wrap")
    def _without_unset(self, dump: Any) -> dict[str, Any]:
        # A resumed run compares the whole reward list with its folder's, which is written without the unset keys.
        return {key: value for key, value in dump(self).items() if value is not None}


def as_rewards(value: Any) -> Any:
    return [value] if isinstance(value, str | dict) else [] if value is None else value


class RowsConfig(Section):
    """The keys of `data` that a source may also set for itself."""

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
    completion_key: str = "completion"
    """For [`sft`](algorithms.md#supervised-fine-tuning), the column with the answer to train on."""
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


class SourceConfig(RowsConfig, PathSection):
    path: str
    """A file, a folder, `owner/name` on the hub, or [a function](data.md#rows-from-a-function) that gives rows."""
    args: dict[str, JsonValue] = {}
    """Keyword arguments for that function."""
    weight: NonNegative | None = None
    """The source's share of the prompts, relative to the other weights. Training sources only. Default: 1 if another
    source has a weight, and otherwise its number of rows"""
    split: str | None = None
    """The split of a hub dataset or a folder. Default: `train_split` or `eval_split`"""
    reward: list[RewardConfig] = []
    """Replaces the run's [`reward`](#reward). Default: the run's"""
    workflow: WorkflowConfig | None = None
    """Replaces the run's [`workflow`](#workflow). Default: the run's"""
    sampling: dict[str, JsonValue] = {}
    """Keys of [`sampling`](#sampling) that differ for this source."""

    _one_reward = field_validator("reward", mode="before")(as_rewards)

    @model_validator(mode="after")
    def _keys_fit_the_path(self) -> Self:
        if self.args and not names_function(self.path):
            raise ValueError("args are for a function, and path is not of the form file.py:name or module:name")
        if names_function(self.path) and (self.split or self.subset):
            raise ValueError("split and subset don't apply to a function; give it what it needs in args")
        return self

    @model_serializer(mode="wrap")
    def _only_given_keys(self, dump: Any) -> dict[str, Any]:
        # A key that is left out is inherited, so writing its default would change the config's meaning.
        return {key: value for key, value in dump(self).items() if key in self.model_fields_set}


PathOrSources = Annotated[
    Annotated[str, Tag("<path>")] | Annotated[dict[str, SourceConfig], Tag("<sources>")],
    Discriminator(lambda value: "<sources>" if isinstance(value, dict) else "<path>"),
]


class DataConfig(RowsConfig):
    train: PathOrSources
    """The training data: a file, a folder or `owner/name` on the hub, in one of [these formats](data.md#formats); [a
    function](data.md#rows-from-a-function); or [several sources](data.md#several-sources) by name."""
    eval: PathOrSources | None = None
    """The evaluation data, given like `train`. Without it a run does not evaluate."""
    sampler: FunctionConfig | None = None
    """A class of yours that [chooses each next row](data.md#a-curriculum), given the rewards so far."""

    @field_validator("train", "eval", mode="before")
    @classmethod
    def _check_form(cls, sources: Any) -> Any:
        if isinstance(sources, list) or (isinstance(sources, dict) and "path" in sources):
            raise ValueError("should be a path, or sources by name, such as {sums: {path: sums.jsonl}}")
        return sources

    @field_validator("train", "eval")
    @classmethod
    def _check_names(cls, sources: Any) -> Any:
        if isinstance(sources, dict):
            if not 0 < len(sources) <= MAX_SOURCES:
                raise ValueError(f"should have 1 to {MAX_SOURCES} sources, not {len(sources)}")
            for name in sources:
                if not re.fullmatch(r"\w[\w-]{0,63}", name):
                    raise ValueError(f"a source's name has up to 64 letters, digits, _ and -, unlike {name!r:.80}")
        return sources

    @model_validator(mode="after")
    def _check_weights(self) -> Self:
        train = self.train if isinstance(self.train, dict) else {}
        if train and all(source.weight == 0 for source in train.values()):
            raise ValueError("every source of train has a weight of 0, so there is nothing to train on")
        for name, source in self.eval.items() if isinstance(self.eval, dict) else ():
            if source.weight is not None:
                raise ValueError(f"eval.{name}.weight does not apply: an evaluation asks every row")
        for name, source in train.items():
            if self.sampler and source.weight is not None:
                raise ValueError(f"train.{name}.weight does not apply, since the sampler chooses the rows")
        return self
