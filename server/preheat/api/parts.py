"""The parts of a message's content, in every dialect, as the text that the model reads."""

import base64
import codecs
import json
from collections.abc import Iterator
from typing import Annotated, Any

from pydantic import AliasChoices, BeforeValidator, ConfigDict, Field

from preheat.api.body import Json, JsonObject, Location, ShortList, WireModel, invalid, path_of, validated
from preheat.api.cache_markers import Markable
from preheat.api.json_reader import MAX_WIDE_BYTES
from preheat.chat.prompt_limits import json_length, require_prompt_room, too_much_prompt

_THOUGHTS = ("thinking", "redacted_thinking", "reasoning")
_FILES = ("document", "file", "input_file")
_RECORDS = ("search_result", "web_search_result", "tool_reference", "browser_state", "compaction", "resource")
_PICTURES = ("image", "screenshot")
_OTHER_MEDIA = ("audio", "video")
_NOT_FOR_READING = (
    "citations", "signature", "data", "blob", "encrypted_content", "encrypted_index", "encrypted_stdout",
)  # fmt: skip
_MAX_LOCATION_STEPS = 16


class Part(Markable):
    model_config = ConfigDict(extra="allow")

    type: str = "text"
    text: str | None = Field(default=None, validation_alias=AliasChoices("text", "refusal"))

    @property
    def is_thought(self) -> bool:
        return self.type in _THOUGHTS

    def read(self, role: str, location: Location) -> str:
        if self.text is not None:
            return self.text
        if self.type.endswith("text"):
            raise invalid([*location, "text"], "Field required")
        if (text := self._read_fields(role, location)) is not None:
            return text
        # An agent sends its tool results again with every turn, so a refusal would end the conversation for good.
        if role == "tool":
            if any(word in self.type for word in _PICTURES):
                kind = "An image"
            else:
                kind = "An attachment"
            return f"[{kind} was left out: this model reads only text.]"
        raise invalid(location, f"this model reads only text, and cannot take a part of type {self.type[:40]!r}")

    def _read_fields(self, role: str, location: Location) -> str | None:
        """None for a part that holds no text."""
        fields = validated(_Shallow, {"fields": self.model_extra}, location).fields
        if self.is_thought and role == "assistant":
            return "\n".join(_read_nested(fields, "thinking", role, location))
        if self.type in _FILES:
            return _read_file(fields, role, location)
        is_media = any(word in self.type for word in (*_PICTURES, *_OTHER_MEDIA))
        if self.type in _RECORDS or (role == "tool" and not is_media):
            readable = {name: value for name, value in fields.items() if name not in (*_NOT_FOR_READING, "content")}
            require_prompt_room(json_length(readable), path_of(location))
            return "\n".join([*_labelled(fields), *_read_nested(fields, "content", role, location)])
        return None


def as_parts(content: Any) -> Any:
    if isinstance(content, str):
        return [{"text": content}]
    if not isinstance(content, list):
        raise ValueError("must be a string or a list of parts")
    return content


def _as_nested_parts(content: Any) -> Any:
    """The result of a vendor's own tool may be a single part."""
    if isinstance(content, dict):
        return [content]
    return as_parts(content)


Parts = Annotated[ShortList[Part], BeforeValidator(as_parts, json_schema_input_type=str | list[Part])]


class _Shallow(WireModel):
    fields: JsonObject


class _Nested(WireModel):
    content: Annotated[ShortList[Part], BeforeValidator(_as_nested_parts)] = Field(
        [], validation_alias=AliasChoices("content", "thinking")
    )


def nested_parts(fields: Json, key: str, location: Location) -> list[Part]:
    """The parts under `key` in the part at `location`."""
    if len(location) > _MAX_LOCATION_STEPS:
        raise invalid(location, "is nested too deeply")
    return validated(_Nested, {key: fields.get(key)}, location).content


def _read_nested(fields: Json, key: str, role: str, location: Location) -> Iterator[str]:
    for place, part in enumerate(nested_parts(fields, key, location)):
        yield part.read(role, [*location, key, place])


def _labelled(fields: Json) -> Iterator[str]:
    for name, value in fields.items():
        if name != "content" and name not in _NOT_FOR_READING and value not in (None, ""):
            yield f"{name}: {value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)}"


def _read_file(fields: Json, role: str, location: Location) -> str | None:
    """Anthropic's `document`, Chat's `file`, or `input_file` in Responses."""
    text: str | None = None
    match fields:
        case {"file": dict(file)}:
            return _read_file(file, role, [*location, "file"])
        case {"source": {"type": "text", "data": str(data)}}:
            text = data
        case {"source": {"type": "content"}}:
            text = "\n".join(_read_nested(fields["source"], "content", role, [*location, "source"]))
        case {"source": {"type": "base64", "data": str(data)}} | {"file_data": str(data)}:
            text = _decoded_text(data, location)
    if text is None:
        return None
    require_prompt_room(len(text), path_of(location))
    labels = {name: fields.get(name) for name in ("filename", "title", "context")}
    return "\n".join([*_labelled(labels), text])


def _decoded_text(data: str, location: Location) -> str | None:
    """The text in base64 data, or in a data URL that holds such. None for any other kind of file."""
    encoded = data.rpartition(";base64,")[2].replace("\n", "").replace("\r", "")
    try:
        raw = base64.b64decode(encoded, validate=True)
        is_whole = len(raw) <= MAX_WIDE_BYTES  # As text, more could take four times its size.
        text = codecs.getincrementaldecoder("utf-8-sig")().decode(raw[:MAX_WIDE_BYTES], final=is_whole)
    except ValueError:
        return None
    if "\0" in text or text.startswith("%PDF-"):
        return None
    if not is_whole:
        raise too_much_prompt(MAX_WIDE_BYTES, "bytes in a text file", path_of(location))
    return text
