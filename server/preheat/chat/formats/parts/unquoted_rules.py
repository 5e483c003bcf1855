"""Lark rules for notations in which a string has no JSON quotes and no escapes."""

import re
from abc import ABC, abstractmethod
from typing import Any

from llguidance import regex_to_lark

from preheat.chat.formats.parts.markers import ANY_TEXT, lacking
from preheat.chat.formats.parts.schema_types import ALL_TYPES, type_of
from preheat.chat.formats.parts.tagged_values import ValueTags
from preheat.chat.json_rules import JsonRules, Order, literal
from preheat.chat.schemas import Keywords, Schema
from preheat_model.errors import GrammarError

_MONTH_AND_DAY = r"(0[1-9]|1[0-2])-(0[1-9]|1\d|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31"
_LEAP_YEAR = r"\d\d(0[48]|[2468][048]|[13579][26])|([02468][048]|[13579][26])00"
_DATE = rf"(\d{{4}}-({_MONTH_AND_DAY})|({_LEAP_YEAR})-02-29)"
_TIME = r"([01]\d|2[0-3]):[0-5]\d:[0-5]\d(\.\d+)?(Z|[+-]([01]\d|2[0-3]):[0-5]\d)"
_CLOCK_DURATION = r"T(\d+H(\d+M(\d+S)?)?|\d+M(\d+S)?|\d+S)"
_LABEL = r"[a-zA-Z0-9]([a-zA-Z0-9-]{0,61}[a-zA-Z0-9])?"
_OCTET = r"(25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d)"
_GROUP = "[0-9a-fA-F]{1,4}"
_SHORT_IPV6 = (f"({_GROUP}(:{_GROUP}){{0,{n}}})?::({_GROUP}(:{_GROUP}){{0,{5 - n}}})?" for n in range(6))
_URI_TEXT = r"([\w.~:/?@!$&'()*+,;=-]|%[0-9a-fA-F]{2})"
# llguidance has these too, but only between JSON's quotes.
_FORMATS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}T{_TIME}",
    "duration": rf"P(\d+W|(\d+Y(\d+M(\d+D)?)?|\d+M(\d+D)?|\d+D)({_CLOCK_DURATION})?|{_CLOCK_DURATION})",
    "email": rf"[\w%+'-]+(\.[\w%+'-]+)*@{_LABEL}(\.{_LABEL})+",
    "hostname": rf"{_LABEL}(\.{_LABEL})*",
    "ipv4": rf"{_OCTET}(\.{_OCTET}){{3}}",
    "ipv6": "|".join([f"{_GROUP}(:{_GROUP}){{7}}", *_SHORT_IPV6]),
    "uuid": r"[0-9a-fA-F]{8}(-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}",
    "uri": rf"[a-zA-Z][a-zA-Z0-9+.-]*:{_URI_TEXT}+(#{_URI_TEXT}*)?",
}
_ENDS_WITH_ANCHOR = re.compile(r"(?<!\\)(\\\\)*\$\Z")


class UnquotedRules(JsonRules, ABC):
    @abstractmethod
    def text_rule(self, name: str, terminal: str) -> str:
        """A string whose text matches the terminal."""

    @abstractmethod
    def constant_rule(self, value: Any) -> str: ...

    @abstractmethod
    def json_rule(self, schema: Keywords) -> str | None:
        """A value that is neither a string nor a constant, and that only llguidance's `%json` can express."""

    def string_rule(self, name: str, schema: Keywords) -> str:
        limits = [ANY_TEXT]
        if schema.keys() & {"minLength", "maxLength"}:
            most = int(schema["maxLength"]) if "maxLength" in schema else ""
            limits.append(f"/(?s:.{{{int(schema.get('minLength', 0))},{most}}})/")
        if "pattern" in schema:
            limits.append(_terminal(_as_whole_match(schema["pattern"])))
        if "format" in schema:
            limits.append(_terminal(_FORMATS[schema["format"]]))
        return self.text_rule(name, " & ".join(limits))

    def delegated_rule(self, name: str, schema: Keywords) -> str | None:
        if "const" in schema or "enum" in schema:
            values = [schema["const"]] if "const" in schema else schema["enum"]
            return " | ".join(self.constant_rule(value) for value in values if _has_type(value, schema)) or None
        if schema.keys() & {"$ref", "allOf"}:
            raise GrammarError("this model's calls cannot follow an `allOf` whose parts overlap")
        if schema.get("type") == "string":
            return self.string_rule(name, schema)
        return self.json_rule(schema)


class TaggedRules(JsonRules):
    """The arguments of a call, each in its own tag, and the tag that ends them."""

    separator = ""

    def __init__(self, prefix: str, definitions: dict[str, Schema], order: Order, tags: ValueTags) -> None:
        super().__init__(prefix, definitions, order)
        self._tags = tags
        self._values = _TaggedValueRules(f"{prefix}_value", definitions, order, tags)
        self._values.share_rules(self.rules)
        self.opening = ""
        self.closing = self.empty = literal(tags.after_all)
        self.any_key = rf'({literal(tags.before_key)} /[^<>"\n]+/ {literal(tags.after_key + tags.padding)})'

    def key_terminal(self, key: str) -> str:
        return literal(self._tags.before_key + key + self._tags.after_key + self._tags.padding)

    def member_rule(self, key: str, value: str) -> str:
        return f"{key} {value}"

    def value_symbol(self, schema: Schema) -> str | None:
        return self._values.symbol_for(schema)

    def delegated_rule(self, name: str, schema: Keywords) -> str | None:
        raise GrammarError("this model's calls can follow only a plain list of at most 64 parameters")


class _TaggedValueRules(UnquotedRules):
    """One value and its closing tag. What is inside a list or an object is JSON."""

    def __init__(self, prefix: str, definitions: dict[str, Schema], order: Order, tags: ValueTags) -> None:
        super().__init__(prefix, definitions, order)
        self._tags = tags
        self._closing = literal(tags.padding + tags.after_value + "\n")
        self._json = JsonRules(f"{prefix}_json", definitions, order)

    def share_rules(self, rules: dict[str, str]) -> None:
        self.rules = self._json.rules = rules

    def text_rule(self, name: str, terminal: str) -> str:
        # The closing tag is part of the terminal, since the lexer never goes back to where a text could have ended.
        self.rules[name.upper()] = f"({terminal} & {lacking(self._tags.after_value)}) {self._closing}"
        return name.upper()

    def constant_rule(self, value: Any) -> str:
        if isinstance(value, str):
            return literal(value + self._tags.padding + self._tags.after_value + "\n")
        return self.json_rule({"const": value, "type": type_of(value)}) or ""

    def json_rule(self, schema: Keywords) -> str | None:
        if (symbol := self._json.symbol_for(schema)) is None:
            return None
        words = [word for word in (True, False, None) if _has_type(word, schema)]
        spellings = [literal(str(word)) for word in words if schema.get("const", word) is word]
        return f"({' | '.join([symbol, *spellings])}) {self._closing}"

    def object_rule(self, name: str, schema: Keywords) -> str | None:
        return self.json_rule(schema)

    def array_rule(self, schema: Keywords) -> str | None:
        return self.json_rule(schema)


def _has_type(value: Any, schema: Keywords) -> bool:
    stated = schema.get("type", ALL_TYPES)
    types = {stated} if isinstance(stated, str) else set(stated)
    return type_of(value) in types or (type_of(value) == "integer" and "number" in types)


def _as_whole_match(pattern: str) -> str:
    """A schema's pattern may match anywhere in a string, unless it is anchored."""
    before = "" if pattern.startswith("^") else "(?s:.*)"
    after = "" if _ENDS_WITH_ANCHOR.search(pattern) else "(?s:.*)"
    body = pattern if after else pattern[:-1]
    return f"{before}(?:{body.removeprefix('^')}){after}"


def _terminal(pattern: str) -> str:
    return f"/{regex_to_lark(pattern, 'dw')}/"
