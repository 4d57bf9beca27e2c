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
    """`file.py:name`, `module:name` or a built-in reward's name."""
    weight: Number = 1.0
    """The reward's weight in the sum."""
    name: Annotated[str, Field(min_length=1)] | None = None
    """The name in metrics. A duplicate gets `_2`. Default: the function's name"""
    args: dict[str, JsonValue] | None = None
    """Keyword arguments for the reward, or for its factory."""
    form: Literal["trl", "verl", "areal"] | None = None
    """The calling convention. Default: `verl` if it takes `solution_str` but not `completions`, else `trl`"""

    @model_serializer(mode="wrap")
    def _without_unset(self, dump: Any) -> dict[str, Any]:
        # A resumed run compares the whole reward list with its folder's, which is written without the unset keys.
        return {key: value for key, value in dump(self).items() if value is not None}


def as_rewards(value: Any) -> Any:
    return [value] if isinstance(value, str | dict) else [] if value is None else value


class RowsConfig(Section):
    """The keys of `data` that a source may also set for itself."""

    subset: str | None = None
    """The subset of a hub dataset or folder."""
    eval_subset: str | None = None
    """The evaluation subset. Default: `subset`, for the same dataset"""
    train_split: str = "train"
    """The training split. Slices such as `train[:1000]` work, except in `save_to_disk` folders."""
    eval_split: str = "test"
    """The evaluation split."""
    prompt_key: str = "prompt"
    """The prompt column. By default, `messages` also works."""
    completion_key: str = "completion"
    """The answer column for `sft`."""
    image_key: str | Literal[False] | None = None
    """The image column, or `false` for none. Default: `images`, else `image`"""
    tools_key: str | Literal[False] = "tools"
    """The column of tool schemas, or `false` for none."""
    system_prompt: str | None = None
    """A system message for prompts that have none."""
    template: str | None = None
    """A [template](data.md#templates) that builds the prompt from columns."""
    chat: bool = True
    """Apply the model's chat template to text prompts."""
    chat_template_kwargs: dict[str, JsonValue] = {}
    """Chat template arguments, such as `{enable_thinking: false}`."""
    tool_format: str | dict[str, JsonValue] | None = None
    """[How the model writes tool calls](workflows.md#tool-formats). Default: detected"""
    max_prompt_tokens: Count | None = None
    """Longer prompts are skipped and reported. Image tokens count. Default: context length - 1"""
    shuffle: bool = True
    """Shuffle the rows each epoch."""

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
    """A named source's file, folder, hub name or function."""
    args: dict[str, JsonValue] = {}
    """Keyword arguments for the function."""
    weight: NonNegative | None = None
    """The source's relative share of training prompts. 0 leaves it out. Default: its row count, or 1 if others have
    weights"""
    split: str | None = None
    """The split to read. Default: `train_split` or `eval_split`"""
    reward: list[RewardConfig] = []
    """Replaces the run's `reward`."""
    workflow: WorkflowConfig | None = None
    """Replaces the run's `workflow`."""
    sampling: dict[str, JsonValue] = {}
    """Overrides keys of the run's `sampling`."""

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
    """The training data: a file, folder, hub name, function or [named sources](data.md#several-sources)."""
    eval: PathOrSources | None = None
    """The evaluation data, in the same forms."""
    sampler: FunctionConfig | None = None
    """Your [curriculum](data.md#a-curriculum) class, which chooses each next row."""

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
