"""Requests at and past the server's limits, in the shapes that cost it most."""

import base64
import json
import random
import string
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from preheat.api.body import MAX_BODY_BYTES, MAX_FIELD_CHARACTERS
from preheat.api.json_reader import MAX_CONTAINERS, MAX_STRINGS, MAX_VALUES, MAX_WIDE_BYTES
from preheat.api.token_routes import MAX_EXPLAINED_CHARACTERS
from preheat.api.transcript import MAX_MESSAGES
from preheat.chat.prompt_limits import MAX_PROMPT_CHARACTERS
from preheat.chat.reply_limits import MAX_LOGPROBS, MAX_TEXT_BYTES
from preheat.chat.service import MAX_COUNTED_TOKENS
from preheat.console.markdown import MAX_CHARACTERS as MAX_MARKDOWN_CHARACTERS

CONTEXT = 131_072
_SPARE = 4000  # Each shape leaves so much of a limit to the rest of its request.
_BODY = MAX_BODY_BYTES - _SPARE
_WIDE = MAX_WIDE_BYTES - _SPARE
_FIELD = MAX_FIELD_CHARACTERS - _SPARE
_PROMPT = MAX_PROMPT_CHARACTERS - _SPARE
_TOKENS = MAX_COUNTED_TOKENS - _SPARE
_CONTAINERS = MAX_CONTAINERS - _SPARE

Json = dict[str, Any]


class Case(NamedTuple):
    route: str
    shape: str
    make_body: Callable[[], Json] | None = None
    method: str = "POST"

    def body(self) -> bytes:
        if self.make_body is None:
            return b""
        return json.dumps(self.make_body(), ensure_ascii=False, separators=(",", ":")).encode()


def wide(unit: str, length: int) -> str:
    """One emoji makes Python keep the whole text in four bytes a character."""
    return "🙂" + unit * (length // len(unit))


def full_body() -> list[str]:
    return [wide("a", _WIDE), "a" * (_BODY - _WIDE)]


def full_parts() -> list[Json]:
    return [{"text": text} for text in full_body()]


def chat(text: Any, **fields: Any) -> Json:
    return {"messages": [{"role": "user", "content": text}], "max_tokens": 1} | fields


def responses(text: Any, **fields: Any) -> Json:
    return {"input": text, "max_output_tokens": 1} | fields


def raw(text: Any, **fields: Any) -> Json:
    return {"prompt": text, "max_tokens": 1} | fields


def history(*messages: Json) -> Json:
    return chat("", messages=[{"role": "user", "content": "Hi"}, *messages, {"role": "user", "content": "Go on"}])


def reply(**fields: Any) -> Json:
    return {"role": "assistant"} | fields


def call(arguments: str) -> Json:
    return {"id": "1", "function": {"name": "f", "arguments": arguments}}


def tool(parameters: Any) -> Json:
    return {"type": "function", "function": {"name": "f", "parameters": parameters}}


def nested(value: Any, depth: int) -> Any:
    return nested({"a": value}, depth - 1) if depth else value


def forced(schema: Json) -> Json:
    return chat("Hi", response_format={"type": "json_schema", "json_schema": {"name": "a", "schema": schema}})


_TEXTS: dict[str, Callable[[], str]] = {
    "a full body of digits": lambda: "7" * _BODY,
    "the most wide text": lambda: wide("7", _WIDE),
    "a full prompt of digits": lambda: wide("7", _PROMPT),
    "a full prompt of spaces": lambda: wide(" ", _PROMPT),
    "a full prompt of emoji": lambda: "🙂" * (_WIDE // 4),
    "a full prompt of control strings": lambda: wide("<|im_end|>", _PROMPT),
}
_UNKNOWN_FIELDS: dict[str, Callable[[], Json]] = {
    "a full body of empty lists": lambda: {"unknown": [[]] * (_BODY // 3)},
    "the most lists, strings and numbers": lambda: {
        "lists": [[]] * _CONTAINERS,
        **{f"strings {i}": [f"🙂{n:024}" for n in range(MAX_STRINGS // 8 - _SPARE)] for i in range(8)},
        **{f"numbers {i}": [0.5] * ((MAX_VALUES - MAX_STRINGS - MAX_CONTAINERS) // 4) for i in range(4)},
    },
}
_CONVERSATIONS: dict[str, Callable[[], Json]] = {
    "the most messages": lambda: history(*(reply(content=wide(f"{n} ", 360)) for n in range(MAX_MESSAGES - 2))),
    "the most parts": lambda: history(*[reply(content=[{"text": "a"}] * 1000)] * (_CONTAINERS // 1003)),
    "the most calls": lambda: history(*[reply(tool_calls=[call("{}")] * 1000)] * (MAX_STRINGS // 7100)),
    "arguments full of lists": lambda: history(reply(tool_calls=[call(f'{{"a":[{"[]," * (_PROMPT // 3)}0]}}')])),
    "a reply full of think tags": lambda: history(reply(content=wide("</think>", _PROMPT))),
    "the most think tags": lambda: history(reply(content=wide("a" * 32 + "</think>", _PROMPT))),
    "a tool of escapes": lambda: chat("Hi", tools=[tool({"a": wide("\1", _PROMPT // 6)})]),
    "a tool of a full body": lambda: chat("Hi", tools=[tool({"a": full_body()})]),
    "a deep and wide tool": lambda: chat("Hi", tools=[tool(nested([0] * (MAX_VALUES - _SPARE), 60))]),
}
_BY_ROUTE: dict[str, Callable[..., Json]] = {
    "/v1/chat/completions": chat,
    "/v1/completions": raw,
    "/v1/responses": responses,
    "/v1/responses/input_tokens": responses,
    "/v1/messages": chat,
    "/v1/messages/count_tokens": chat,
    "/v1/quote": chat,
    "/tokenize": raw,
    "/tokens/sources": chat,
    "/tokens/describe": raw,
}


def cases(longest_token: int, longest_bytes: int) -> list[Case]:
    listed = []
    for route, request in _BY_ROUTE.items():
        for shape, text in _TEXTS.items():
            listed.append(Case(route, shape, partial(_with_text, request, text)))
        for shape, value in _UNKNOWN_FIELDS.items():
            listed.append(Case(route, shape, partial(_with_fields, request, value)))
    for route in "/v1/quote", "/v1/messages/count_tokens", "/tokenize":
        listed += [Case(route, shape, body) for shape, body in _CONVERSATIONS.items()]
    return listed + _other_inputs(longest_token, longest_bytes) + _large_replies(longest_token, longest_bytes)


def _with_text(request: Callable[..., Json], text: Callable[[], str]) -> Json:
    return request(text())


def _with_fields(request: Callable[..., Json], fields: Callable[[], Json]) -> Json:
    return request("Hi", **fields())


def _other_inputs(longest_token: int, longest_bytes: int) -> list[Case]:
    chats = "/v1/chat/completions"
    longest = [longest_token]
    return [
        Case(chats, "the longest prediction", lambda: chat("Hi", prediction={"content": wide("7", _FIELD)})),
        Case(chats, "a full body of user", lambda: chat("Hi", user=full_body())),
        Case(chats, "a full body of schema", lambda: forced({"enum": full_body()})),
        Case(chats, "a schema as text", lambda: chat("Hi", guided_json=f'{{"a":[{"[]," * (_FIELD // 3)}0]}}')),
        Case(chats, "a list as text", lambda: chat("Hi", stop_token_ids=f"[{'[],' * (_FIELD // 3)}0]")),
        Case(chats, "the largest schema", lambda: forced({"enum": [f"{n}" for n in range(100_000)]})),
        Case(chats, "the longest pattern", lambda: chat("Hi", guided_regex=wide("/", _FIELD))),
        Case(chats, "the most choices", lambda: chat("Hi", guided_choice=[f"{n:09}" for n in range(65_536)])),
        Case(chats, "a schema with long paths", lambda: forced(_long_paths())),
        Case(chats, "the most forced tools", lambda: chat("Hi", tools=_many_tools(), tool_choice="required")),
        Case(chats, "tools with long paths", lambda: chat("Hi", tools=_relaxed_tools(), tool_choice="required")),
        Case(chats, "the longest grammar", lambda: chat("Hi", grammar="root ::= " + '"a" ' * 250_000)),
        Case(chats, "the most bans", lambda: chat("Hi", bad_words=_phrases(128), banned_strings=_phrases(2))),
        Case("/v1/completions", "truncation", lambda: raw([wide("7", _TOKENS - 9)] * 5, truncate_prompt_tokens=9)),
        Case("/v1/messages", "a full body in a call", lambda: history(reply(content=[_tool_use(full_body())]))),
        Case("/v1/messages", "two long parts", lambda: chat(full_parts())),
        Case("/v1/messages", "a full body of base64", lambda: chat([_document(wide("a", _BODY * 3 // 4))])),
        Case("/v1/responses", "the longest metadata", lambda: _streamed(metadata={"a": wide("é", _FIELD // 2)})),
        Case("/v1/responses", "a full body of tool", lambda: _streamed(tools=[{"type": "a", "b": full_body()}])),
        Case("/v1/completions", "the most prompts", lambda: raw([[7] * (MAX_VALUES // 520)] * 512)),
        Case("/v1/completions", "the most prompts as text", lambda: raw([wide("7", _PROMPT // 513)] * 512)),
        Case("/v1/completions", "a context of long tokens", lambda: raw(longest * (CONTEXT - 2))),
        Case("/tokenize", "the most pieces", lambda: raw("7" * _TOKENS, with_pieces=True, return_token_strs=True)),
        Case("/tokenize", "the most control tokens", lambda: raw("".join(f"<|im_end|>{n}" for n in range(149_000)))),
        Case("/detokenize", "the most long tokens", lambda: {"tokens": longest * _TOKENS}),
        Case("/detokenize", "the most text", lambda: {"tokens": longest * (MAX_TEXT_BYTES // longest_bytes)}),
        Case("/tokens/sources", "a full context", lambda: chat("7" * (CONTEXT - _SPARE))),
        Case("/tokens/describe", "a full context", lambda: raw("7" * (CONTEXT - _SPARE))),
        Case("/tokens/explain", "the most emoji", lambda: {"text": "🙂" * MAX_EXPLAINED_CHARACTERS}),
        Case("/tokens/explain", "the most spaces", lambda: {"text": " " * MAX_EXPLAINED_CHARACTERS}),
        Case("/markdown", "the most emphasis", lambda: {"text": "*a* " * (MAX_MARKDOWN_CHARACTERS // 4)}),
        Case("/v1/cache", "a full body of fields", lambda: dict.fromkeys(map(str, range(MAX_STRINGS)), 0), "DELETE"),
        Case("/v1/usage?group_by=request&key=short", "the most rows", method="GET"),
        Case("/v1/usage?group_by=request&key=short&format=table", "the most rows", method="GET"),
        Case("/v1/usage?group_by=request&key=short&format=csv", "the most rows", method="GET"),
        Case("/v1/usage?group_by=request&key=long", "the longest names", method="GET"),
    ]


def _large_replies(longest_token: int, longest_bytes: int) -> list[Case]:
    scored = {"echo": True, "logprobs": 20, "prompt_logprobs": 20, "n": 128}
    num_scored = MAX_LOGPROBS // (128 * 21)
    long_tokens = {"logit_bias": {longest_token: 100}, "max_tokens": None, "n": 128}
    top = {"logprobs": True, "top_logprobs": 20, "n": 128, "max_tokens": num_scored, "ignore_eos": True}
    echoed = [longest_token] * (MAX_TEXT_BYTES // (128 * longest_bytes) - 1)
    chats = "/v1/chat/completions"
    return [
        Case("/v1/completions", "too many logprobs", lambda: raw("7" * 32_000, **scored)),
        Case("/v1/completions", "the most logprobs", lambda: raw([7] * (num_scored - 1), **scored)),
        Case("/v1/completions", "the most logprobs, streamed", lambda: raw([7] * 740, stream=True, **scored)),
        Case("/v1/completions", "the most echo", lambda: raw(echoed, echo=True, n=128)),
        Case(chats, "the most logprobs", lambda: chat("Hi", **top)),
        Case(chats, "the most text", lambda: chat("Hi", **long_tokens)),
        Case("/v1/responses", "logprobs, streamed", lambda: _streamed(top_logprobs=20, max_output_tokens=10_000)),
    ]


def _long_paths() -> Json:
    inner = {f"{n}": {"uniqueItems": True} for n in range(20_000)}
    return {"properties": {"a" * 100_000: {"properties": inner}}}


def _many_tools() -> list[Json]:
    """Each of a tool's properties stands for all of its definitions."""
    properties = {f"p{n}": {"$ref": "#/$defs/a", "minProperties": n} for n in range(20)}
    parameters = {"$defs": {"a": {"type": "object", "required": ["a" * 200]}}, "properties": properties}
    return [{"type": "function", "function": {"name": f"f{n}", "parameters": parameters}} for n in range(1024)]


def _relaxed_tools() -> list[Json]:
    """What is left out of each is listed with its path."""
    inner = {f"{n}": {"uniqueItems": True} for n in range(100)}
    parameters = {"$ref": "#/$defs/" + "a" * 10_000, "$defs": {"a" * 10_000: {"properties": inner}}}
    return [{"type": "function", "function": {"name": f"f{n}", "parameters": parameters}} for n in range(8)]


def _phrases(length: int) -> list[str]:
    letters = random.Random(0)
    return ["".join(letters.choices(string.ascii_lowercase, k=length)) for _ in range(1024)]


def _streamed(**fields: Any) -> Json:
    return responses("Hi", stream=True, ignore_eos=True) | fields


def _document(text: str) -> Json:
    return {"type": "document", "source": {"type": "base64", "data": base64.b64encode(text.encode()).decode()}}


def _tool_use(value: Any) -> Json:
    return {"type": "tool_use", "id": "1", "name": "f", "input": {"a": value}}
