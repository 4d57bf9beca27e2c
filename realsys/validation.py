"""Turns pydantic's validation errors into messages that name the key and suggest the right one."""

import re
import typing
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError

from realsys.errors import ConfigError, suggestion
from realsys.masking import SECRET_NAME

Model = TypeVar("Model", bound=BaseModel)


def validate(model: type[Model], data: Any) -> Model:
    try:
        return model.model_validate(data)
    except ValidationError as error:
        # A misspelt key also makes the right one go missing; the misspelling is the one to read first.
        problems = sorted(error.errors(), key=lambda problem: problem["type"] != "extra_forbidden")
        raise ConfigError("\n".join(_explain(model, problem) for problem in problems[:10])) from None


def _explain(model: type[BaseModel], problem: Any) -> str:
    # pydantic adds a union's tag to the location. Ours are written as <tag>.
    problem["loc"] = tuple(part for part in problem["loc"] if not re.fullmatch(r"<\w+>", str(part)))
    key = ".".join(map(str, problem["loc"]))
    if problem["type"] == "extra_forbidden" and (glued := re.match(r"(.*?[:=])\S", key)):  # as in {api_key:VALUE}
        return f"unknown key {glued[1] + '...'!r}; a key is followed by a colon and a space"
    if problem["type"] == "extra_forbidden":
        return f"unknown key {key!r}{_hint(model, problem['loc'])}"
    if problem["type"] == "missing":
        return f"{key} must be given"
    if problem["type"] == "value_error":
        return f"{key}: {problem['ctx']['error']}".removeprefix(": ")
    message = "Input should be a mapping of keys to values" if problem["type"] == "model_type" else problem["msg"]
    complaint = message.removeprefix("Input") if message.startswith("Input") else f": {message}"
    if problem["type"] in ("too_short", "too_long"):  # pydantic's message already ends with the given length
        return f"{key or 'it'}{complaint}"
    return f"{key or 'it'}{complaint}, not {_shown(problem)}"


def _shown(problem: Any) -> str:
    """The refused value, if it looks like a mistyped number or choice. Anything else might be a secret."""
    value, names = problem["input"], [part for part in problem["loc"] if isinstance(part, str)]
    wants_a_word = problem["type"].partition("_")[0] in ("int", "float", "bool", "literal", "enum", "finite")
    is_plain = (
        re.fullmatch(r"[A-Za-z_ -]{0,24}\d{0,2}|[\d.,_ e+%-]{1,12}[A-Za-z]{0,3}", value)
        if isinstance(value, str)
        else None
    )
    if value is None or isinstance(value, bool):
        return repr(value)
    if not any(map(SECRET_NAME.search, names[-1:])) and (isinstance(value, int | float) or (wants_a_word and is_plain)):
        return f"{value!r:.80}"
    kinds = {str: "text", list: "a list", dict: "a mapping", int: "a number", float: "a number"}
    return (
        "the text given"
        if wants_a_word and isinstance(value, str)
        else kinds.get(type(value), f"a {type(value).__name__}")
    )


def _hint(model: type[BaseModel], location: tuple[Any, ...]) -> str:
    word = str(location[-1])
    if ours := getattr(model, "OTHER_TRAINERS_KEYS", {}).get(word):
        return f"; did you mean {ours!r}?"
    if elsewhere := [path for path in _paths(model) if path.rpartition(".")[2] == word]:
        named = (f"{path!r} at the top level" if path == word else repr(path) for path in elsewhere)
        return f"; did you mean {' or '.join(named)}?"
    for part in location[:-1]:
        model = _sections(model).get(part, model)
    return suggestion(word, _keys(model))


def _keys(model: type[BaseModel]) -> list[str]:
    return [field.alias or name for name, field in model.model_fields.items()]


def section_in(annotation: Any) -> type[BaseModel] | None:
    """The model that a field's type holds, at any depth: as in `dict[str, Model] | None`."""
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        return annotation
    return next(filter(None, map(section_in, typing.get_args(annotation))), None)


def _sections(model: type[BaseModel]) -> dict[str, type[BaseModel]]:
    found = {name: section_in(field.annotation) for name, field in model.model_fields.items()}
    return {name: kind for name, kind in found.items() if kind and kind is not model}


def _paths(model: type[BaseModel]) -> list[str]:
    """The keys at the top and one level down."""
    return _keys(model) + [f"{name}.{key}" for name, section in _sections(model).items() for key in _keys(section)]
