"""Reads what `preheat tokens` counts: texts, and requests in any of the server's dialects."""

import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from preheat.api.anthropic.message_request import CountBody
from preheat.api.body import parse_body
from preheat.api.generation_fields import GenerationBody
from preheat.api.openai.chat_request import ChatBody
from preheat.api.openai.completions import CompletionBody
from preheat.api.openai.response_request import ResponseBody
from preheat.errors import RequestError, SettingsError
from preheat.files import read_text_file, valid_text
from preheat_model.text.prompt import Conversation, RawPrompt

_BODIES: dict[str, type[GenerationBody]] = {
    "chat": ChatBody,
    "messages": CountBody,
    "responses": ResponseBody,
    "completions": CompletionBody,
}
_ANTHROPIC_FIELDS = {"system", "thinking", "stop_sequences", "output_config", "anthropic_version"}
_ANTHROPIC_BLOCKS = ("tool_use", "tool_result", "thinking", "redacted_thinking", "document", "search_result", "image")
# The start may follow comments, although JSON does not allow them.
_JSON_START = re.compile(r"\s*(//.*\n\s*)*(\[\s*)?\{")
_REQUEST_KEY = re.compile(r"""["'“](messages|role|input|prompt)["'”]\s*:""")


class Sample(NamedTuple):
    name: str
    source: Conversation | RawPrompt
    format: str = "text"

    @classmethod
    def of_text(cls, name: str, text: str) -> "Sample":
        return cls(name, RawPrompt(text, adds_opening=False, parses_controls=False))


def samples_of(files: list[Path], texts: list[str], file_format: str = "auto") -> list[Sample]:
    samples = [sample for file in files for sample in _read_file(file, file_format)]
    return samples + [Sample.of_text(text[:24], valid_text(text)) for text in texts]


def _read_file(file: Path, file_format: str) -> list[Sample]:
    """A request to Completions may hold several prompts."""
    text = read_text_file(Path("/dev/stdin") if file.name == "-" else file)
    may_be_request = (file.suffix.lower() == ".json" or _JSON_START.match(text)) and _REQUEST_KEY.search(text)
    if file_format == "text" or (file_format == "auto" and not may_be_request):
        return [Sample.of_text(str(file), text)]
    try:
        fields = _as_request(json.loads(text))
    except (ValueError, RecursionError) as error:
        raise SettingsError(f"{file} is not valid JSON: {error}. To count it as text, give --format text.") from None
    if file_format == "auto":
        file_format = _detect_format(fields)
    if file_format == "text":
        return [Sample.of_text(str(file), text)]
    try:
        body = parse_body(json.dumps(fields).encode(), _BODIES[file_format])
        if isinstance(body, ResponseBody) and body.previous_response_id:
            raise SettingsError(f"{file}: only the server knows what `previous_response_id` stands for.")
        sources: Sequence[Conversation | RawPrompt] = body.neutral("").prompts
    except RequestError as error:
        raise SettingsError(f"{file}, read as a {file_format} request: {error}") from None
    if len(sources) > 1:
        names = [f"{file}[{index}]" for index in range(len(sources))]
    else:
        names = [str(file)]
    return [Sample(name, source, file_format) for name, source in zip(names, sources, strict=True)]


def _as_request(document: Any) -> Any:
    """A bare list of messages stands for the request that holds it."""
    items = _objects_in(document)
    if not (items and "role" in items[0]):
        return document
    parts = [part for item in items for part in _objects_in(item.get("content"))]
    is_input = any("role" not in item for item in items) or any(part.get("type") == "input_text" for part in parts)
    return {"input" if is_input else "messages": document}


def _detect_format(fields: Any) -> str:
    if not isinstance(fields, dict):
        return "text"
    if "messages" in fields:
        return "messages" if _is_anthropic(fields) else "chat"
    for key, dialect in (("input", "responses"), ("prompt", "completions")):
        # Records of a data set often have these keys too, beside others that no request has.
        if key in fields and ("model" in fields or fields.keys() <= {"max_tokens", *_BODIES[dialect].model_fields}):
            return dialect
    return "text"


def _is_anthropic(fields: dict[str, Any]) -> bool:
    messages = _objects_in(fields["messages"])
    tools = _objects_in(fields.get("tools"))
    if any("function" in tool for tool in tools):
        return False
    if any("tool_calls" in message or message.get("role") in ("developer", "tool") for message in messages):
        return False
    blocks = [block for message in messages for block in _objects_in(message.get("content"))]
    return (
        any(fields.get(name) for name in _ANTHROPIC_FIELDS)
        or any("input_schema" in tool for tool in tools)
        or any(block.get("type") in _ANTHROPIC_BLOCKS for block in blocks)
        or str(fields.get("model")).startswith("claude")
    )


def _objects_in(value: Any) -> list[dict[str, Any]]:
    if isinstance(value, list):
        return [item for item in value if isinstance(item, dict)]
    return []
