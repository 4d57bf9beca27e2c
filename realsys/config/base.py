"""The base classes and number types of the config's sections."""

from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, JsonValue, model_validator


def _reject_bool(value: Any) -> Any:
    if isinstance(value, bool):  # YAML reads `off` and `no` as False, which pydantic would take for 0
        raise ValueError(f"should be a number, not {str(value).lower()}")
    return value


Whole = Annotated[int, Field(ge=0, lt=1 << 62), BeforeValidator(_reject_bool)]
Count = Annotated[int, Field(ge=1, lt=1 << 62), BeforeValidator(_reject_bool)]
Number = Annotated[float, Field(allow_inf_nan=False), BeforeValidator(_reject_bool)]
NonNegative = Annotated[float, Field(ge=0, allow_inf_nan=False), BeforeValidator(_reject_bool)]
Positive = Annotated[float, Field(gt=0, allow_inf_nan=False), BeforeValidator(_reject_bool)]


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", coerce_numbers_to_str=True)

    @model_validator(mode="before")
    @classmethod
    def _none_as_empty(cls, value: Any) -> Any:
        return {} if value is None else value  # a section whose keys are all commented out


class PathSection(Section):
    """A section for which a string stands for `{path: ...}`."""

    @model_validator(mode="before")
    @classmethod
    def _path_alone(cls, value: Any) -> Any:
        return {"path": value} if isinstance(value, str) else value


class FunctionConfig(PathSection):
    """A user's function or class."""

    path: str
    """`file.py:name` or `module:name`."""
    args: dict[str, JsonValue] = {}
    """Keyword arguments."""
