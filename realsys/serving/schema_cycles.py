"""Finds a `$ref` that no finite JSON value can satisfy. llguidance compiles those, and fails when it gets there."""

import collections
import urllib.parse
from typing import Any

_MAPS = ("properties", "patternProperties")
_LISTS = ("allOf", "anyOf", "oneOf", "prefixItems")


def endless_reference(root: Any) -> str | None:
    """Returns a `$ref` that only an infinite value could satisfy, or None.

    A schema is finite once all of its requirements are met, and a requirement is met by any one finite choice.
    """
    unmet: dict[int, set[int]] = {}  # by the id of a schema: the numbers of its requirements
    waiting = collections.defaultdict[int, list[tuple[int, int]]](list)
    references: list[tuple[str, int]] = []
    pending = [(root, root)]
    while pending:
        schema, document = pending.pop()
        if id(schema) in unmet:
            continue
        unmet[id(schema)] = set()
        if not isinstance(schema, dict):
            continue
        document = schema if isinstance(schema.get("$id"), str) else document
        requirements = _requirements(schema)
        if (target := _resolve(schema.get("$ref"), document)) is not None:
            references.append((schema["$ref"], id(target)))
            requirements.append([target])
            pending.append((target, document))
        for number, choices in enumerate(requirements):
            unmet[id(schema)].add(number)
            for choice in choices:
                waiting[id(choice)].append((id(schema), number))
        pending += [(part, document) for part in _parts(schema)]
    finite = [schema for schema, numbers in unmet.items() if not numbers]
    while finite:
        for schema, number in waiting.pop(finite.pop(), ()):
            unmet[schema].discard(number)
            if not unmet[schema]:
                finite.append(schema)
    return next((reference for reference, target in references if unmet[target]), None)


def _get(schema: dict[str, Any], key: str, kind: type) -> Any:
    return schema[key] if isinstance(schema.get(key), kind) else kind()


def _parts(schema: dict[str, Any]) -> list[Any]:
    parts = [part for key in _MAPS for part in _get(schema, key, dict).values()]
    parts += [part for key in _LISTS for part in _get(schema, key, list)]
    return parts + [schema[key] for key in ("items", "additionalProperties") if key in schema]


def _requirements(schema: dict[str, Any]) -> list[list[Any]]:
    found = [[part] for part in _get(schema, "allOf", list)]
    found += [choices for key in ("anyOf", "oneOf") if (choices := _get(schema, key, list))]
    if schema.get("type") in ("object", ["object"]):
        required = set(map(str, _get(schema, "required", list)))
        found += [[part] for name, part in _get(schema, "properties", dict).items() if name in required]
    if schema.get("type") in ("array", ["array"]) and _get(schema, "minItems", int) > 0:
        found += [[first] for first in [*_get(schema, "prefixItems", list), schema.get("items")][:1] if first]
    return found


def _resolve(reference: Any, document: Any) -> Any:
    """The target of a JSON pointer into `document`. None for other references, which llguidance checks."""
    if not isinstance(reference, str) or not (reference == "#" or reference.startswith("#/")):
        return None
    for part in urllib.parse.unquote(reference).split("/")[1:]:
        entries = {str(place): item for place, item in enumerate(document)} if isinstance(document, list) else document
        document = entries.get(part.replace("~1", "/").replace("~0", "~")) if isinstance(entries, dict) else None
    return document
