"""Writes the grammar that a reply must follow, in llguidance's dialect of Lark."""

import contextlib
import json
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

from llguidance import regex_to_lark

from preheat.chat.formats.base import Allowed, ReplyFormat
from preheat.chat.given_grammars import as_lark
from preheat.chat.json_rules import Order, Rules, json_rules, literal
from preheat.chat.parser import Reading
from preheat.chat.request import ChatRequest, Format, Relaxation
from preheat.chat.schemas import Enforceable, make_enforceable
from preheat.chat.served_model import ServedModel
from preheat.errors import RequestError
from preheat_model.errors import GrammarError
from preheat_model.sampling.grammar_check import check_grammar

MAX_GRAMMAR_BYTES = 1 << 20
_MAX_RULES_BYTES = 4 << 20  # The rules for a schema can be longer than the schema.
_ANY_OBJECT = {"type": "object"}
_PLAIN_OBJECT_KEYS = {"type", "properties", "required", "title", "description", "$defs", "$schema"}

_Notation = Callable[[str, Enforceable, Order], Rules]


class Grammar(NamedTuple):
    text: str
    relaxations: list[Relaxation]


def reply_grammar(request: ChatRequest, model: ServedModel, reading: Reading) -> Grammar | None:
    """The grammar for the reply, or None if it is unconstrained. Reasoning is never constrained."""
    tools = request.callable_tools
    use = request.tool_use
    limits_calls = tools and (use.names is not None or any(function.get("strict") for _, function in tools.values()))
    reply_format = model.reply_format
    must_forbid_calls = request.forbids_calls and reply_format.call_token_ids is None
    if not (request.answer_format or limits_calls or must_forbid_calls or use.mode == "required"):
        return None
    relaxations: list[Relaxation] = []
    rules, arguments = _tool_rules(request, reply_format, relaxations)
    allowed = Allowed("free", arguments)
    if use.mode == "required":
        allowed = Allowed("none", arguments)
    elif request.answer_format:
        allowed = Allowed("formatted", arguments)
        rules |= _format_rules(request.answer_format, relaxations)
    rules |= reply_format.reply_rules(allowed, reading.expected, model.stop_token_ids)
    if tools:
        with _blaming(request.origins.get("tools[0]", "tools").partition("[")[0]):
            _check(rules)
    return Grammar(_lark(rules), relaxations)


def _format_rules(answer_format: Format, relaxations: list[Relaxation]) -> Rules:
    kind, rule, path, is_strict = answer_format
    with _blaming(path):
        _require_small(rule)
        if kind == "json":
            # Callers put a schema's properties in the order in which the model should think of them.
            rules, relaxed = _schema_rules("formatted", rule, "schema" if is_strict else "required", json_rules)
            relaxations += (Relaxation(path, keyword) for keyword in relaxed)
            return rules
        if kind == "grammar":
            rules = {"formatted": f"%lark {{\n{as_lark(rule)}\n}}"}
        elif kind == "regex":
            rules = {"formatted": "FORMATTED", "FORMATTED": f"/{regex_to_lark(rule, 'dw')}/"}
        else:
            rules = {"formatted": "FORMATTED", "FORMATTED": " | ".join(map(literal, rule))}
        _check(rules | {"start": "formatted"})
        return rules


def _tool_rules(
    request: ChatRequest, reply_format: ReplyFormat, relaxations: list[Relaxation]
) -> tuple[Rules, dict[str, str]]:
    """Also the name of the rule for each tool's arguments."""
    if not request.callable_tools:
        return {}, {}
    rules, _ = _schema_rules("any_object", _ANY_OBJECT, "any", reply_format.argument_rules)
    arguments = dict.fromkeys(request.callable_tools, "any_object")
    relaxed_length = 0
    for name, (index, function) in request.callable_tools.items():
        if function.get("strict") or request.tool_use.mode == "required":
            arguments[name] = f"arguments_{index}"
            path = request.origins.get(f"tools[{index}]", f"tools[{index}]")
            own_rules, relaxed = _argument_rules(arguments[name], function, path, reply_format.argument_rules)
            rules |= own_rules
            relaxations += (Relaxation(path, keyword) for keyword in relaxed)
            relaxed_length += sum(map(len, relaxed))
            with _blaming(path):
                _require_room(rules)
                if relaxed_length > _MAX_RULES_BYTES:
                    raise GrammarError("the list of what would be left out of the tools is too long")
    return rules, arguments


def _argument_rules(name: str, function: Mapping[str, Any], path: str, notation: _Notation) -> tuple[Rules, list[str]]:
    """A strict tool's schema is enforced in full. Another's is enforced as far as it can be."""
    schema = function.get("parameters") or {"properties": {}}
    if not isinstance(schema, dict):
        raise RequestError(f"{path}: the parameters must be a JSON schema.", param=path)
    schema = schema | _ANY_OBJECT
    properties = schema.get("properties")
    required = schema.get("required", [])
    # Arguments that nobody asked for would be valid, but of no use.
    if isinstance(properties, dict) and isinstance(required, list) and schema.keys() <= _PLAIN_OBJECT_KEYS:
        schema["additionalProperties"] = not all(isinstance(key, str) and key in properties for key in required)
    is_strict = bool(function.get("strict"))
    try:
        with _blaming(path):
            _require_small(schema)
            return _schema_rules(name, schema, "schema" if is_strict else "any", notation)
    except RequestError:
        if is_strict:
            raise
        return {name: "any_object"}, ["#"]


def _schema_rules(name: str, schema: Mapping[str, Any], order: Order, notation: _Notation) -> tuple[Rules, list[str]]:
    """Also the keywords that were left out. Only a strict schema keeps the order of all its properties."""
    enforceable = make_enforceable(schema, is_strict=order == "schema")
    rules = notation(name, enforceable, order)
    _check(rules | {"start": name})
    return rules, enforceable.relaxed


def _lark(rules: Rules) -> str:
    return "".join(f"{name}: {body}\n" for name, body in rules.items())


def _require_small(rule: Any) -> None:
    if len(json.dumps(rule, ensure_ascii=False)) > MAX_GRAMMAR_BYTES:
        raise GrammarError("it is larger than 1 MiB")


def _require_room(rules: Rules) -> None:
    if sum(map(len, rules.values())) > _MAX_RULES_BYTES:
        raise GrammarError("the grammar would be larger than 4 MiB")


def _check(rules: Rules) -> None:
    _require_room(rules)
    check_grammar(_lark(rules))


@contextlib.contextmanager
def _blaming(path: str) -> Iterator[None]:
    try:
        yield
    except (GrammarError, RecursionError) as error:
        if isinstance(error, RecursionError):
            reason = "its references go too deep"
        else:
            reason = str(error)
        raise RequestError(f"{path} cannot be enforced: {reason}", param=path, code="invalid_schema") from None
