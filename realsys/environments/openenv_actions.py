"""How a model's reply becomes an OpenEnv action, and an observation becomes a message."""

import contextlib
import json
import typing
from dataclasses import dataclass
from typing import Any

import jsonschema
import referencing
from pydantic import BaseModel, ValidationError

from realsys.chat.messages import Tool
from realsys.errors import RealsysError
from realsys.rollout.observations import as_content

ACTION_TOOL = "act"
_NOT_SHOWN = ("done", "reward", "metadata")  # of an observation; its metadata may hold the answer


class InvalidAction(Exception):
    """The model's mistake, of which it is told."""


@dataclass
class ActionSpace:
    schema: dict[str, Any]
    kind: type[BaseModel] | None = None  # None if only a server's schema is known

    @classmethod
    def of_class(cls, owner: type) -> "ActionSpace | None":
        """The actions that a client's or an environment's class declares, in its bases or in its `step`."""
        from openenv.core import Action, CallToolAction, MCPClientBase, MCPEnvironment

        if issubclass(owner, MCPClientBase | MCPEnvironment):
            return cls(CallToolAction.model_json_schema())
        bases = (base for each in owner.__mro__ for base in vars(each).get("__orig_bases__", ()))
        declared = [argument for base in bases for argument in typing.get_args(base)[:1]]
        with contextlib.suppress(NameError):  # a hint that is imported only for type checkers
            declared[:0] = typing.get_type_hints(owner.step).values()  # type: ignore[attr-defined]
        kinds: list[Any] = [each for each in declared if isinstance(each, type) and issubclass(each, Action)]
        return next((cls(kind.model_json_schema(), kind) for kind in kinds if kind is not Action), None)

    @property
    def is_mcp(self) -> bool:
        return self.schema.get("title") in ("Action", "CallToolAction", "ListToolsAction")

    @property
    def text_field(self) -> str | None:
        """The field that takes the whole reply, if an action needs nothing but one string."""
        needed = self.schema.get("required") or list(self._fields)
        is_text = len(needed) == 1 and self._fields[needed[0]].get("type") == "string"
        return needed[0] if is_text and not self.is_mcp else None

    @property
    def tool(self) -> Tool:
        parameters = {key: self.schema[key] for key in ("type", "required", "$defs") if key in self.schema}
        description = self.schema.get("description") or "Take an action in the environment."
        return as_tool(ACTION_TOOL, description, parameters | {"properties": self._fields})

    def action(self, fields: dict[str, Any]) -> Any:
        """Checked here, since a server's error would not tell the model's mistake from its own."""
        try:
            if self.kind:
                return self.kind.model_validate(fields)
            # With an empty registry, a `$ref` to a URL is never fetched.
            jsonschema.Draft202012Validator(self.schema, registry=referencing.Registry()).validate(fields)
        except ValidationError as error:
            raise InvalidAction(
                "; ".join(f"{'.'.join(map(str, x['loc']))}: {x['msg']}" for x in error.errors())
            ) from None
        except jsonschema.ValidationError as error:
            raise InvalidAction(f"{'.'.join(map(str, error.path))}: {error.message}".removeprefix(": ")) from None
        return fields

    @property
    def _fields(self) -> dict[str, Any]:
        return {name: field for name, field in self.schema.get("properties", {}).items() if name != "metadata"}


def as_tool(name: str, description: str, parameters: dict[str, Any]) -> Tool:
    return {"type": "function", "function": {"name": name, "description": description, "parameters": parameters}}


def fields_of(observation: Any) -> dict[str, Any]:
    """As they are sent by a server, so that the model sees the same with any client, and with none."""
    if isinstance(observation, BaseModel):
        return observation.model_dump(mode="json", fallback=str)
    return observation if isinstance(observation, dict) else vars(observation)


def shown(observation: Any) -> Any:
    """A lone field as it is, several as JSON, and an MCP tool's result as its text."""
    fields = {name: value for name, value in fields_of(observation).items() if name not in _NOT_SHOWN}
    if fields.keys() == {"tool_name", "result", "error"}:
        return _tool_result(fields["result"], fields["error"])
    return as_content(next(iter(fields.values()), "") if len(fields) <= 1 else fields)


def _tool_result(result: Any, error: dict[str, str] | None) -> Any:
    if error and error["error_type"] in ("timeout", "transport_error"):  # not the model's fault
        raise RealsysError(f"a tool of the environment failed: {json.dumps(error)}")
    if error:
        return f"Error: {error['message']}"
    blocks = result.get("content") if isinstance(result, dict) else None
    return as_content([_part(block) for block in blocks] if isinstance(blocks, list) and blocks else result)


def _part(block: dict[str, Any]) -> dict[str, Any]:
    if block.get("type") == "image":
        return {"type": "image", "image": f"data:{block.get('mimeType', 'image/png')};base64,{block['data']}"}
    return {"type": "text", "text": block.get("text", json.dumps(block))}
