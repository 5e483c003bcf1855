"""Writes the grammar that a reply must follow, in llguidance's dialect of Lark."""

import json
from collections.abc import Mapping
from typing import Any

from llguidance import regex_to_lark

from preheat.chat.parser import Reading
from preheat.chat.request import ChatRequest, Format
from preheat.chat.served_model import ServedModel
from preheat.errors import RequestError
from preheat_model.errors import GrammarError
from preheat_model.sampling.grammar_check import check_grammar
from preheat_model.text.tools import CALL_CLOSING, CALL_OPENING

MAX_GRAMMAR_BYTES = 1 << 20
_WHITESPACE = r" |\n{1,2}[ \t]{0,24}"  # bounded, or a model could fill its reply with it
_ANY_OBJECT = {"type": "object"}
_PLAIN_OBJECT_KEYS = {"type", "properties", "required", "title", "description", "$defs", "$schema"}


def reply_grammar(request: ChatRequest, model: ServedModel, reading: Reading) -> str | None:
    """None if the reply is free. Reasoning always is."""
    tools, use, answer_format = request.callable_tools, request.tool_use, request.answer_format
    limits_calls = tools and (use.names is not None or any(function.get("strict") for _, function in tools.values()))
    if not (answer_format or limits_calls or use.mode == "required"):
        return None
    rules = _call_rules(request, model, reading) if tools else {}
    if use.mode == "required":
        rules["answer"] = "calls"
    elif answer_format:
        rules |= {"answer": "formatted | calls" if tools else "formatted"} | _format_rules(answer_format)
    else:
        rules |= _prose_rules(reading)
    grammar = _lark(rules | _thinking_rules(model, reading))
    if tools:
        _require_valid(grammar, "tools")
    return grammar


def _thinking_rules(model: ServedModel, reading: Reading) -> dict[str, str]:
    if reading.thinking == "over" or not reading.think_tags:
        return {"start": "answer"}
    opening, closing = reading.think_tags
    endings = ",".join(map(str, sorted({closing, *model.stop_token_ids})))
    start = "thoughts answer" if reading.thinking == "open" else f"(<[{opening}]> thoughts)? answer"
    return {"start": start, "thoughts": rf"<[^{endings}]>* <[{closing}]> /\n{{1,2}}/?"}


def _format_rules(answer_format: Format) -> dict[str, str]:
    kind, rule, path = answer_format
    if kind == "json":
        rules = {"formatted": _json(rule)}
    else:
        pattern = f"/{regex_to_lark(rule, 'dw')}/" if kind == "regex" else " | ".join(map(_literal, rule))
        rules = {"formatted": "FORMATTED", "FORMATTED": pattern}
    _require_valid(_lark(rules | {"start": "formatted"}), path)
    return rules


def _call_rules(request: ChatRequest, model: ServedModel, reading: Reading) -> dict[str, str]:
    key = "parameters" if model.writes_bare_calls else "arguments"
    rules, bodies, is_forced = {}, [], request.tool_use.mode == "required"
    for name, (index, function) in request.callable_tools.items():
        rules[f"arguments_{index}"] = _arguments(
            function, request.origins.get(f"tools[{index}]", f"tools[{index}]"), is_forced
        )
        bodies.append(_literal(f'{{"name": {_literal(name)}, "{key}": ') + f" arguments_{index}")
    rules["body"] = f'({" | ".join(bodies)}) "}}"'
    if model.writes_bare_calls:
        announcement = model.tokenizer.control_id("<|python_tag|>")
        opening, rules["rest"], between = "" if announcement is None else f"<[{announcement}]>?", "body", r"/; |\n/"
    else:
        tags = model.call_tags
        opening, closing = (f"<[{tag}]>" for tag in tags) if tags else map(_literal, (CALL_OPENING, CALL_CLOSING))
        rules["rest"], between = rf'"\n" body "\n" {closing}', r'"\n"'
    rules["others"] = '""' if reading.ends_after_one_call else f"({between} {opening} rest)*"
    return rules | {"calls": f"{opening} rest others"}


def _prose_rules(reading: Reading) -> dict[str, str]:
    """Free text, or calls that follow the rules."""
    assert reading.call_syntax
    if reading.call_syntax.opener == "token":
        return {"answer": "PROSE? calls?", "PROSE": "/(?s:.+)/"}
    if reading.call_syntax.opener == "brace":
        return {"answer": "PROSE | calls", "PROSE": r"/\s*[^{\s](?s:.*)/"}
    return {"answer": "PROSE? | lead rest others", "PROSE": "/(?s:.+)/", "lead[lazy]": f"/(?s:.*){CALL_OPENING}/"}


def _arguments(function: Mapping[str, Any], path: str, is_forced: bool) -> str:
    """A strict tool's schema is enforced in full. Another's is enforced as far as it can be, if the call is forced."""
    schema = function.get("parameters") or {"properties": {}}
    if not isinstance(schema, dict):
        raise RequestError(f"{path}: the parameters must be a JSON schema.", param=path)
    schema = schema | _ANY_OBJECT
    properties, required = schema.get("properties"), schema.get("required", [])
    # Arguments that nobody asked for would be valid, but of no use.
    if isinstance(properties, dict) and isinstance(required, list) and schema.keys() <= _PLAIN_OBJECT_KEYS:
        schema["additionalProperties"] = not all(isinstance(name, str) and name in properties for name in required)
    is_strict = bool(function.get("strict"))
    if not (is_strict or is_forced):
        return _json(_ANY_OBJECT)
    rule = _json(schema, is_lenient=not is_strict)
    try:
        _require_valid(_lark({"start": rule}), path)
    except RequestError:
        if is_strict:
            raise
        return _json(_ANY_OBJECT)
    return rule


def _json(schema: Mapping[str, Any], *, is_lenient: bool = False) -> str:
    options = {"whitespace_pattern": _WHITESPACE, "lenient": is_lenient, "coerce_one_of": is_lenient}
    return "%json " + json.dumps({**schema, "x-guidance": options}, ensure_ascii=False)


def _literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", r"\u007f")


def _lark(rules: Mapping[str, str]) -> str:
    return "".join(f"{name}: {body}\n" for name, body in rules.items())


def _require_valid(grammar: str, path: str) -> None:
    try:
        if len(grammar) > MAX_GRAMMAR_BYTES:
            raise GrammarError("it is larger than 1 MiB")
        check_grammar(grammar)
    except GrammarError as error:
        raise RequestError(f"{path} cannot be enforced: {error}", param=path, code="invalid_schema") from None
