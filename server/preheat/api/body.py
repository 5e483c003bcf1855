"""Reads a JSON request body into a model, or says which field is wrong."""

import io
from collections.abc import Sequence
from typing import Annotated, Any, TypeVar

from fastapi import Request
from pydantic import AfterValidator, AliasChoices, BaseModel, ConfigDict, Field, ValidationError, model_validator

from preheat.api.json_reader import LoneSurrogateError, parse_json
from preheat.chat.prompt_limits import json_length
from preheat.errors import RequestError, TooLargeError
from preheat.sizes import format_bytes

Json = dict[str, Any]
Location = Sequence[str | int]
Item = TypeVar("Item")
# Without `fail_fast`, pydantic would describe every item of a long, wrong list.
ShortList = Annotated[list[Item], Field(max_length=1024, fail_fast=True)]

MAX_BODY_BYTES = 32 << 20
MAX_DEPTH = 64
MAX_FIELD_CHARACTERS = 2_000_000
"""This limits each field outside the prompt. The prompt's fields share a limit of their own."""
_PROMPT_FIELDS = {
    "messages", "input", "prompt", "content", "tokens", "system", "instructions", "tools", "functions",
    "chat_template_kwargs",
}  # fmt: skip


def _shallow(value: Json) -> Json:
    level: list[Any] = [value]
    for _ in range(MAX_DEPTH):
        nested = (item for each in level for item in (each.values() if isinstance(each, dict) else each))
        if not (level := [item for item in nested if isinstance(item, dict | list)]):
            return value
    raise ValueError(f"is nested more than {MAX_DEPTH} levels deep")


JsonObject = Annotated[Json, AfterValidator(_shallow)]
"""A schema, a tool, or another object whose shape is the caller's own."""


class WireModel(BaseModel):
    """Unknown fields are ignored, and a null is the same as leaving the field out."""

    model_config = ConfigDict(allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, fields: Any) -> Any:
        if not isinstance(fields, dict):
            raise ValueError("must be a JSON object")
        return {name: value for name, value in fields.items() if value is not None}


Body = TypeVar("Body", bound=WireModel)


def aliases(names: str) -> AliasChoices:
    """If several are sent, the first counts."""
    return AliasChoices(*names.split())


async def read_body(request: Request) -> bytes:
    """The content type is not checked, since `curl -d` sends the wrong one."""
    data = io.BytesIO()  # It gives up its bytes with no copy.
    stated_size = int(request.headers.get("content-length", 0))
    async for chunk in request.stream():
        data.write(chunk)
        if max(stated_size, data.tell()) > MAX_BODY_BYTES:
            raise TooLargeError(
                f"The request body is larger than {format_bytes(MAX_BODY_BYTES)}.", code="body_too_large"
            )
    return data.getvalue()


def parse_body(data: bytes, model: type[Body]) -> Body:
    """A large body takes a while, so call this in a thread."""
    try:
        fields = parse_json(data)
    except LoneSurrogateError as error:
        raise invalid(error.location, "holds a lone surrogate, which is not valid Unicode") from None
    if len(data) > MAX_FIELD_CHARACTERS and isinstance(fields, dict):
        for name, value in fields.items():
            if name not in _PROMPT_FIELDS and json_length(value) > MAX_FIELD_CHARACTERS:
                raise invalid([name[:80]], f"is longer than {MAX_FIELD_CHARACTERS:,} characters of JSON")
    return validated(model, fields)


def validated(model: type[Body], fields: Any, location: Location = ()) -> Body:
    try:
        return model.model_validate(fields)
    except ValidationError as error:
        problem = error.errors(include_input=False)[0]
        raise invalid([*location, *problem["loc"]], problem["msg"].removeprefix("Value error, ")) from None


def documented(model: type[WireModel]) -> dict[str, Any]:
    """A route's `openapi_extra`, for a body that `parse_body` parses."""
    schema = model.model_json_schema()
    definitions = schema.pop("$defs", {})

    def inline(node: Any) -> Any:
        if isinstance(node, dict):
            if "$ref" in node:
                return inline(definitions[node["$ref"].rpartition("/")[2]])
            return {key: inline(value) for key, value in node.items()}
        if isinstance(node, list):
            return list(map(inline, node))
        return node

    return {"requestBody": {"required": True, "content": {"application/json": {"schema": inline(schema)}}}}


def path_of(location: Location) -> str:
    steps = (f"[{part}]" if isinstance(part, int) else f".{part}" for part in location if part != "[key]")
    return "".join(steps).removeprefix(".")


def invalid(location: Location, reason: str) -> RequestError:
    path = path_of(location)
    return RequestError(f"{path or 'The request body'}: {reason.rstrip('.')}.", param=path or None)
