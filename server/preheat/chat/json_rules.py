"""Writes Lark rules for the JSON values that fit a schema.

llguidance's own `%json` fixes the order of properties and forbids the escape `\\/`, so a model that writes either
is led astray. Objects, lists and most strings are therefore written here, and all else is left to `%json`.
"""

import json
from collections.abc import Collection
from typing import Literal

from preheat.chat.json_patterns import SURROGATE_PAIR, spelled_pattern
from preheat.chat.schemas import DEFINITIONS, Allowance, Enforceable, Keywords, Schema
from preheat_model.errors import GrammarError

Rules = dict[str, str]
Order = Literal["schema", "required", "any"]
"""Which properties keep the schema's order: all, the required ones, or none."""

_WHITESPACE = r" |\n{1,2}[ \t]{0,24}"  # Whitespace is bounded, or a model could fill its reply with it.
_HEX = "[0-9a-fA-F]"
_UNICODE_ESCAPE = rf"u([0-9a-cA-Ce-fE-F]{_HEX}{{3}}|[dD][0-7]{_HEX}{{2}})"
_SHARED_RULES = {
    "BLANK": f"/{_WHITESPACE}/",
    "CHARACTER": rf'/[^"\\\x00-\x1F]|\\(["\\\/bfnrt]|{_UNICODE_ESCAPE})|{SURROGATE_PAIR}/',
    "STRING": r'"\"" CHARACTER* "\""',
    "comma": 'BLANK? "," BLANK?',
    "colon": 'BLANK? ":" BLANK?',
}
_ANY_TYPE = ["object", "array", "string", "number", "boolean", "null"]
_OWN_KEYWORDS = {
    "object": {"properties", "required", "additionalProperties"},
    "array": {"items", "minItems", "maxItems"},
    "string": {"minLength", "maxLength", "pattern"},
}
_OTHER_KEYWORDS = {
    "object": {"patternProperties", "minProperties", "maxProperties"},
    "array": {"prefixItems"},
    "string": {"format"},
}
_NUM_BITS = 64  # A rule's parameter has this many bits.
_MAX_PROPERTIES = 1024  # This is limited by how many alternatives llguidance weighs at one place.


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", r"\u007f")


class JsonRules:
    """A method returns None for a schema that nothing can match. A subclass writes another notation."""

    opening = '"{" BLANK?'
    separator = "comma"
    closing = 'BLANK? "}"'
    empty = '"{" BLANK? "}"'
    any_key = "STRING"

    def __init__(self, prefix: str, definitions: dict[str, Schema], order: Order) -> None:
        self.rules: Rules = {}
        self._prefix = prefix
        self._definitions = definitions
        self._order = order
        self._symbols: dict[str, str | None] = {}
        self._allowance = Allowance()

    def write(self, schema: Schema) -> Rules:
        """The rule that is named by the prefix, and those that it needs."""
        if (start := self.symbol_for(schema)) is None:
            raise GrammarError("Unsatisfiable schema: no value can match it")
        return _SHARED_RULES | self.rules | {self._prefix: start}

    def key_terminal(self, key: str) -> str:
        return literal(json.dumps(key, ensure_ascii=False))

    def member_rule(self, key: str, value: str) -> str:
        return f"{key} colon {value}"

    def value_symbol(self, schema: Schema) -> str | None:
        """For the value of a property."""
        return self.symbol_for(schema)

    def symbol_for(self, schema: Schema) -> str | None:
        if schema is False:
            return None
        keywords = {} if schema is True else schema
        key = self._allowance.dump(keywords)
        if key not in self._symbols:
            # The name comes first, since the rule may refer to itself.
            name = self._symbols[key] = f"{self._prefix}_{len(self._symbols)}"
            if body := self._body(name, keywords):
                self.rules[name] = body
            else:
                self._symbols[key] = None
        return self._symbols[key]

    def _body(self, name: str, schema: Keywords) -> str | None:
        if "$ref" in schema or "allOf" in schema:
            merged = self._merged(schema)
            if merged is None:
                return self.delegated_rule(name, schema)
            return self.symbol_for(merged)
        if "anyOf" in schema:
            common = {key: value for key, value in schema.items() if key != "anyOf"}
            return self._any_of([{"allOf": [common, case]} if common else case for case in schema["anyOf"]])
        if "enum" in schema or "const" in schema:
            return self.delegated_rule(name, schema)
        kind = schema.get("type", _ANY_TYPE)
        if isinstance(kind, list):
            return self._any_of([schema | {"type": each} for each in kind])
        if kind not in _OWN_KEYWORDS or schema.keys() & _OTHER_KEYWORDS[kind]:
            return self.delegated_rule(name, schema)
        if kind == "object":
            return self.object_rule(name, schema)
        if kind == "array":
            return self.array_rule(schema)
        return self.string_rule(name, schema)

    def _any_of(self, cases: list[Schema]) -> str | None:
        return " | ".join(filter(None, map(self.symbol_for, cases))) or None

    def _merged(self, schema: Schema) -> Schema | None:
        """One schema for a schema and those that it includes. None if two of them speak of the same thing."""
        if isinstance(schema, bool):
            return schema
        self._allowance.dump(schema)
        own = {key: value for key, value in schema.items() if key not in ("$ref", "allOf")}
        parts: list[Schema | None] = []
        for key, value in schema.items():  # Their order decides the order of the properties.
            if key == "$ref":
                parts.append(self._merged(self._definitions[value.removeprefix(DEFINITIONS)]))
            elif key == "allOf":
                parts += map(self._merged, value)
            elif key == next(iter(own)):
                parts.append(own)
        if any(part is False for part in parts):
            return False
        if any(part is None for part in parts):
            return None
        return _intersection([part for part in parts if isinstance(part, dict)])

    def delegated_rule(self, name: str, schema: Keywords) -> str | None:
        is_scalar = schema.get("type") in ("string", "number", "integer", "boolean", "null")
        spacing = {"whitespace_flexible": False} if is_scalar else {"whitespace_pattern": _WHITESPACE}
        document = schema | {"x-guidance": spacing | {"json_allow_general_unicode_escapes": True}}
        if DEFINITIONS in json.dumps(schema):
            document["$defs"] = self._definitions
        return "%json " + self._allowance.dump(document)

    def string_rule(self, name: str, schema: Keywords) -> str | None:
        if not schema.keys() & _OWN_KEYWORDS["string"]:
            return "STRING"
        count = _times(int(schema.get("minLength", 0)), schema.get("maxLength"))
        content = f"CHARACTER{count}" if count else '""'
        if "pattern" in schema:
            if (regex := spelled_pattern(schema["pattern"])) is None:
                return self.delegated_rule(name, schema)
            self._allowance.dump({"pattern": regex})
            content = f"/{regex}/" if count == "{0,}" else f"({content} & /{regex}/)"
        self.rules[name.upper()] = rf'"\"" {content} "\""'
        return name.upper()

    def array_rule(self, schema: Keywords) -> str | None:
        least = int(schema.get("minItems", 0))
        most = schema.get("maxItems")
        options = [] if least else ['"[" BLANK? "]"']
        if most != 0 and (item := self.symbol_for(schema.get("items", True))):
            count = _times(max(least - 1, 0), most and most - 1)
            others = f"(comma {item}){count}" if count else ""
            options.append(f'"[" BLANK? {item} {others} BLANK? "]"')
        return " | ".join(options) or None

    def object_rule(self, name: str, schema: Keywords) -> str | None:
        required = dict.fromkeys(schema.get("required", ()))
        other_values = schema.get("additionalProperties", True)
        properties = schema.get("properties", {})
        properties = properties | {key: other_values for key in required if key not in properties}
        values = {key: symbol for key, value in properties.items() if (symbol := self.value_symbol(value))}
        if required.keys() - values.keys():
            return None
        is_too_wide = len(values if self._order == "schema" else required) > _NUM_BITS or len(values) > _MAX_PROPERTIES
        if is_too_wide:
            return self.delegated_rule(name, schema)

        other_member = None
        if other_value := self.value_symbol(other_values):
            other_key = self.any_key
            if properties:
                other_key = f"{name.upper()}_KEY"
                self.rules[other_key] = f"{self.any_key} & ~({' | '.join(map(self.key_terminal, properties))})"
            other_member = self.member_rule(other_key, other_value)
        if values:
            return self._listed_members(name, values, required, other_member)
        if other_member:
            return f"{self.opening} {other_member} ({self.separator} {other_member})* {self.closing} | {self.empty}"
        return self.empty

    def _listed_members(
        self, name: str, values: dict[str, str], required: Collection[str], other_member: str | None
    ) -> str:
        """Parametric rules, whose parameter has a bit set for each property that has been written."""
        keys = list(values)
        if self._order != "schema":
            keys.sort(key=lambda key: key not in required)
        conditions, is_complete = _conditions([key in required for key in keys], self._order)
        members = []
        for bit, (key, condition) in enumerate(zip(keys, conditions, strict=True)):
            state = f"set_bit({bit})" if bit < _NUM_BITS else "_"
            member = self.member_rule(self.key_terminal(key), values[key])
            members.append(f"{member} {name}_rest::{state} %if {condition}")
        # Names that the schema does not list come after the required ones, or a model might never get to those.
        if other_member:
            members.append(f"{other_member} {name}_rest::_ %if {is_complete}")

        if other_member or len(keys) > _NUM_BITS:
            has_more = "true"
        elif self._order == "schema":
            has_more = f"bit_clear({len(keys) - 1})"
        else:
            has_more = f"not(is_ones([0:{len(keys)}]))"
        self.rules[f"{name}_member::_"] = "\n  | ".join(members)
        more = f"{self.separator} {name}_member::_ %if {has_more}"
        self.rules[f"{name}_rest::_"] = f"{self.closing} %if {is_complete}\n  | {more}"
        filled = f"{self.opening} {name}_member::0"
        return filled if required else f"{filled} | {self.empty}"


def json_rules(name: str, schema: Enforceable, order: Order) -> Rules:
    """The rule `name`, and those that it needs."""
    return JsonRules(name, schema.definitions, order).write(schema.root)


def _conditions(are_required: list[bool], order: Order) -> tuple[list[str], str]:
    """When each property may come, and when all the required ones have. Unless all keep order, those come first."""
    conditions = []
    has_required = "true"  # This condition says that the required properties so far have been written.
    for bit, is_required in enumerate(are_required):
        if order == "schema":
            conditions.append(f"and(is_zeros([{bit}:{_NUM_BITS}]), {has_required})")
        elif order == "required" and is_required:
            conditions.append(f"and(bit_clear({bit}), {has_required})")
        else:
            conditions.append(f"bit_clear({bit})" if bit < _NUM_BITS else "true")
        if is_required:
            has_required = f"is_ones([0:{bit + 1}])" if order == "any" else f"bit_set({bit})"
    return conditions, has_required


def _intersection(parts: list[Keywords]) -> Keywords | None:
    merged: Keywords = {}
    for part in parts:
        for key, value in part.items():
            if key == "required":
                merged[key] = [*merged.get(key, ()), *value]
            elif key == "properties" and not merged.get(key, {}).keys() & value.keys():
                merged[key] = merged.get(key, {}) | value
            elif key in merged and (key != "type" or merged[key] != value):
                return None
            else:
                merged[key] = value
    # Each of these keywords means what the others in its own part leave over.
    for key, others in (("additionalProperties", ("properties", "patternProperties")), ("items", ("prefixItems",))):
        if any(key in part and part.get(other) != merged.get(other) for part in parts for other in others):
            return None
    return merged


def _times(least: int, most: float | None) -> str:
    """Lark's suffix for so many repeats. It has none for zero."""
    if most is None:
        return f"{{{least},}}"
    return f"{{{least},{int(most)}}}" if most else ""
