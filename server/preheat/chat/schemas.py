"""Rewrites a JSON schema into one that llguidance can enforce, and notes what had to be left out."""

import json
from collections.abc import Mapping
from functools import cached_property
from typing import Any, NamedTuple

from referencing import Registry
from referencing.exceptions import Unresolvable
from referencing.jsonschema import DRAFT202012

from preheat_model.errors import GrammarError
from preheat_model.sampling.grammar_check import check_grammar

Keywords = dict[str, Any]
Schema = Keywords | bool

DEFINITIONS = "#/$defs/"

_MAX_PROBES = 4096
_MAX_CHARACTERS = 16 << 20
_CHARACTERS_PER_VISIT = 64
_PATH_WEIGHT = 4  # A path repeats the names above it, and is itself repeated for each keyword that is left out.
_HOLD_A_SCHEMA = {"items", "additionalProperties"}
_HOLD_A_LIST = {"prefixItems", "anyOf", "oneOf", "allOf"}
_HOLD_A_MAP = {"properties", "patternProperties"}
_HOLD_A_VALUE = {
    "type", "const", "enum", "required", "minItems", "maxItems", "minProperties", "maxProperties", "minLength",
    "maxLength", "pattern", "format", "minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf",
    "$ref",
}  # fmt: skip
_NOT_ENFORCEABLE = {
    "not", "if", "uniqueItems", "contains", "propertyNames", "dependencies", "dependentRequired", "dependentSchemas",
    "unevaluatedItems", "unevaluatedProperties", "$dynamicRef", "$recursiveRef",
}  # fmt: skip
_CONSTRAINTS = _HOLD_A_SCHEMA | _HOLD_A_LIST | _HOLD_A_MAP | _HOLD_A_VALUE | _NOT_ENFORCEABLE
_PLAIN_KEYWORDS = {"type", "properties", "required", "additionalProperties", "items"}
_TYPES = ("object", "array", "string", "number", "integer", "boolean", "null")
_KNOWN_FORMATS = ("date-time", "time", "date", "duration", "email", "hostname", "ipv4", "ipv6", "uuid", "uri")
_FORMATS_OF_ANY_TEXT = ("path", "password", "binary")
_FORMAT_PATTERNS = {
    f"uuid{version}": f"^[0-9a-f]{{8}}-[0-9a-f]{{4}}-{version}[0-9a-f]{{3}}-[89ab][0-9a-f]{{3}}-[0-9a-f]{{12}}$"
    for version in range(1, 9)
}


class Enforceable(NamedTuple):
    """A schema that holds only constraints, and in which every `$ref` names one of `definitions`."""

    root: Schema
    definitions: dict[str, Schema]
    relaxed: list[str]
    """Where the keywords that were left out stood, such as `#/properties/tags/uniqueItems`."""


class Allowance:
    """Bounds the work on a schema, since references let a small one stand for a huge one."""

    def __init__(self) -> None:
        self._characters_left = _MAX_CHARACTERS

    def dump(self, schema: Schema) -> str:
        text = json.dumps(schema, ensure_ascii=False)
        self.spend(len(text) + _CHARACTERS_PER_VISIT)
        return text

    def spend(self, num_characters: int) -> None:
        self._characters_left -= num_characters
        if self._characters_left < 0:
            raise GrammarError("it is too complex")


def make_enforceable(schema: Mapping[str, Any], *, is_strict: bool) -> Enforceable:
    """With `is_strict`, a constraint that cannot be enforced raises `GrammarError`."""
    rewriter = _Rewriter(schema, is_strict)
    return Enforceable(rewriter.rewrite(schema, "#"), rewriter.definitions, rewriter.relaxed)


class _Rewriter:
    def __init__(self, root: Mapping[str, Any], is_strict: bool) -> None:
        self.definitions: dict[str, Schema] = {}
        self.relaxed: list[str] = []
        self._root = root
        self._is_strict = is_strict
        self._names: dict[str, str] = {}  # It maps each reference to its definition's name.
        self._problems: dict[str, str] = {}
        self._allowance = Allowance()

    def rewrite(self, schema: Any, path: str) -> Schema:
        self._allowance.spend(len(path) * _PATH_WEIGHT)
        if isinstance(schema, bool):
            return schema
        if not isinstance(schema, Mapping):
            raise GrammarError(f"{path} must be a JSON schema")
        if schema.get("not") in ({}, True):  # This is how Zod writes `never` and `undefined`.
            return False
        keywords = {key: value for key, value in _in_supported_terms(schema).items() if key in _CONSTRAINTS}
        if "propertyNames" in keywords:
            names = self._dereferenced(self.rewrite(keywords["propertyNames"], f"{path}/propertyNames"))
            _replace_property_names(keywords, names)
        for key in [key for key in keywords if key in _NOT_ENFORCEABLE]:
            self._relax(keywords, key, path, "it is not supported")
        if keywords.get("format") in _FORMATS_OF_ANY_TEXT:
            del keywords["format"]
            self.relaxed.append(f"{path}/format")
        for key, value in keywords.items():
            keywords[key] = self._rewrite_members(key, value, f"{path}/{key}")
        if "$ref" in keywords:
            self._follow_reference(keywords, path)
        if "oneOf" in keywords:
            self._replace_one_of(keywords, path)
        return self._without_obstacles(keywords, path)

    def _rewrite_members(self, key: str, value: Any, path: str) -> Any:
        if key in _HOLD_A_SCHEMA:
            return self.rewrite(value, path)
        if key in _HOLD_A_LIST:
            if not isinstance(value, list):
                raise GrammarError(f"{path} must be a list")
            return [self.rewrite(member, f"{path}/{index}") for index, member in enumerate(value)]
        if key in _HOLD_A_MAP:
            if not isinstance(value, Mapping):
                raise GrammarError(f"{path} must be an object")
            return {name: self.rewrite(member, f"{path}/{name}") for name, member in value.items()}
        return value

    def _follow_reference(self, keywords: Keywords, path: str) -> None:
        reference = str(keywords["$ref"])
        if reference not in self._names:
            try:
                target = self._registry.resolver().lookup(reference).contents
            except (Unresolvable, AttributeError, TypeError, ValueError):  # The library expects a well-formed schema.
                if reference.startswith("#"):
                    raise GrammarError(f"{path}/$ref: the schema has no {reference[:200]}") from None
                self._relax(keywords, "$ref", path, "it names another document")
                return
            name = self._names[reference] = str(len(self._names))
            self.definitions[name] = self.rewrite(target, reference)
        keywords["$ref"] = DEFINITIONS + self._names[reference]

    @cached_property
    def _registry(self) -> Registry[Any]:
        """With no `retrieve` function, it never fetches a document."""
        registry: Registry[Any] = Registry().with_resource("", DRAFT202012.create_resource(self._root))
        return registry.crawl()

    def _dereferenced(self, schema: Schema) -> Schema:
        if isinstance(schema, dict) and schema.keys() == {"$ref"}:
            return self.definitions.get(schema["$ref"].removeprefix(DEFINITIONS), schema)
        return schema

    def _replace_one_of(self, keywords: Keywords, path: str) -> None:
        """`oneOf` is the same as `anyOf` if no value fits two of its cases."""
        cases = keywords["oneOf"]
        if _is_obstacle(self._problem({"oneOf": [self._outline(case) for case in cases]})):
            self._relax(keywords, "oneOf", path, "its cases may overlap")
        keywords.pop("oneOf", None)
        if "anyOf" in keywords:
            keywords["allOf"] = [*keywords.get("allOf", ()), {"anyOf": cases}]
        else:
            keywords["anyOf"] = cases

    def _outline(self, schema: Schema, depth: int = 4) -> Schema:
        """A wider schema with no references, which llguidance does not follow when it compares cases."""
        if isinstance(schema, bool):
            return schema
        if depth == 0:
            return True
        if "$ref" in schema:
            return self._outline(self.definitions.get(schema["$ref"].removeprefix(DEFINITIONS), True), depth - 1)
        outline: Keywords = {key: schema[key] for key in ("type", "const", "enum", "required") if key in schema}
        self._allowance.dump(outline | {"properties": list(schema.get("properties", ()))})
        if "anyOf" in schema:
            outline["anyOf"] = [self._outline(case, depth - 1) for case in schema["anyOf"]]
        required = schema.get("required", ())
        properties = {name: value for name, value in schema.get("properties", {}).items() if name in required}
        outline["properties"] = {name: self._outline(value, depth - 1) for name, value in properties.items()}
        if schema.get("additionalProperties") is False and "patternProperties" not in schema:
            outline["properties"] = dict.fromkeys(schema.get("properties", ()), True) | outline["properties"]
            outline["additionalProperties"] = False
        return outline

    def _without_obstacles(self, keywords: Keywords, path: str) -> Schema:
        """Asks the compiler about one level of the schema, and if it objects, about one keyword after another."""
        level = _one_level(keywords)
        if _is_plain(level) or not (problem := self._problem(level)):
            return keywords
        if not _is_obstacle(problem):
            return False
        accepted: Keywords = {key: level[key] for key in ("type", "properties") if key in level}
        if _is_obstacle(problem := self._problem(accepted)):
            raise GrammarError(f"{path}: {problem}")
        for key, value in level.items():
            if key in keywords and _is_obstacle(problem := self._problem(accepted | {key: value})):
                self._relax(keywords, key, path, problem)
            else:
                accepted[key] = value
        if "patternProperties" in level and "patternProperties" not in keywords:
            # Otherwise it would apply to the names that the patterns matched.
            keywords.pop("additionalProperties", None)
        return self._without_obstacles(keywords, path)

    def _problem(self, schema: Keywords) -> str:
        text = self._allowance.dump(schema)
        if text not in self._problems:
            if len(self._problems) == _MAX_PROBES:
                raise GrammarError(f"it has more than {_MAX_PROBES:,} different parts")
            try:
                check_grammar(f"start: %json {text}")
                self._problems[text] = ""
            except GrammarError as error:
                self._problems[text] = str(error).partition("JSON schema: ")[2].partition("\n   1 |")[0] or str(error)
        return self._problems[text]

    def _relax(self, keywords: Keywords, key: str, path: str, reason: str) -> None:
        if self._is_strict:
            raise GrammarError(f"{path}/{key}: {reason.rstrip('.')}. Without `strict`, it would be left out.")
        del keywords[key]
        self.relaxed.append(f"{path}/{key}")


def _is_obstacle(problem: str) -> bool:
    """A schema that nothing can match is no obstacle: it may belong to an optional property."""
    return bool(problem) and "Unsatisfiable" not in problem


def _is_plain(level: Keywords) -> bool:
    """Whether the level is surely enforceable. Most are, and asking the compiler about each would slow strict tools."""
    required = level.get("required", [])
    lists_names = isinstance(required, list) and all(isinstance(name, str) for name in required)
    return lists_names and level.keys() <= _PLAIN_KEYWORDS and level.get("type", "object") in _TYPES


def _one_level(keywords: Keywords) -> Keywords:
    level: Keywords = {}
    for key, value in keywords.items():
        if key in _HOLD_A_MAP:
            level[key] = dict.fromkeys(value, True)
        elif key == "prefixItems":
            level[key] = [True] * len(value)
        elif key in _HOLD_A_SCHEMA:
            level[key] = value is not False
        elif key in _HOLD_A_VALUE and key != "$ref":
            level[key] = value
    return level


def _in_supported_terms(schema: Mapping[str, Any]) -> Keywords:
    """The same constraints, where llguidance knows another way to say them."""
    keywords = dict(schema)
    if isinstance(keywords.get("items"), list):  # Before draft 2020-12, this is how a tuple is written.
        keywords["prefixItems"] = keywords["items"]
        keywords["items"] = keywords.get("additionalItems", True)
    if keywords.get("uniqueItems") is False:
        del keywords["uniqueItems"]
    # Zod spells out each format of its own as a pattern beside it.
    pattern = keywords.get("pattern") or _FORMAT_PATTERNS.get(str(keywords.get("format")))
    if pattern and "format" in keywords and keywords["format"] not in _KNOWN_FORMATS:
        keywords["pattern"] = pattern
        del keywords["format"]
    return keywords


def _replace_property_names(keywords: Keywords, names: Schema) -> None:
    """A record whose keys are any strings, one of some strings, or matches of a pattern."""
    if isinstance(names, bool):
        names = {} if names else {"enum": []}
    limits = {key: value for key, value in names.items() if (key, value) != ("type", "string")}
    if limits:
        if keywords.keys() & _HOLD_A_MAP:
            return
        values = keywords.get("additionalProperties", True)
        match limits:
            case {"enum": [*allowed], **others} if not others:
                keywords["properties"] = {name: values for name in allowed if isinstance(name, str)}
            case {"pattern": str(pattern), **others} if not others:
                keywords["patternProperties"] = {pattern: values}
            case _:
                return
        keywords["additionalProperties"] = False
    del keywords["propertyNames"]
