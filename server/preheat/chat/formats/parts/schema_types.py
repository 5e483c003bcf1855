"""Which JSON types a tool's parameter may have. The schema is a caller's, and may be malformed in any way."""

from collections.abc import Iterator
from typing import Any

ALL_TYPES = frozenset({"object", "array", "string", "number", "integer", "boolean", "null"})

_TYPE_NAMES = {dict: "object", list: "array", str: "string", bool: "boolean", int: "integer", float: "number"}


def type_of(value: Any) -> str:
    return _TYPE_NAMES.get(type(value), "null")


def types_of_property(root: Any, key: str) -> frozenset[str]:
    """All of them, if the schema names none."""
    objects = list(_parts(root, [root]))
    schemas = [each["properties"].get(key) for each in objects if isinstance(each.get("properties"), dict)]
    if not any(schemas):
        schemas = [each.get("additionalProperties") for each in objects]
    types = {name for part in _parts(root, schemas) for name in _own_types(part) if isinstance(name, str)}
    return ALL_TYPES.intersection(types) or ALL_TYPES


def _own_types(schema: dict[str, Any]) -> list[Any]:
    if "const" in schema:
        return [type_of(schema["const"])]
    if isinstance(schema.get("enum"), list):
        return list(map(type_of, schema["enum"]))
    stated = schema.get("type")
    return stated if isinstance(stated, list) else [stated]


def _parts(root: Any, schemas: list[Any]) -> Iterator[dict[str, Any]]:
    """These schemas, and those that they refer to or are made of. References may form a loop."""
    pending = list(schemas)
    seen = set()
    while pending:
        schema = pending.pop()
        if not isinstance(schema, dict) or id(schema) in seen:
            continue
        seen.add(id(schema))
        yield schema
        for keyword in ("anyOf", "oneOf", "allOf"):
            if isinstance(schema.get(keyword), list):
                pending += schema[keyword]
        if isinstance(schema.get("$ref"), str):
            pending.append(_target(root, schema["$ref"]))


def _target(root: Any, reference: str) -> Any:
    target = root
    for step in reference.split("/")[1:]:
        if not isinstance(target, dict):
            return None
        target = target.get(step.replace("~1", "/").replace("~0", "~"))
    return target
