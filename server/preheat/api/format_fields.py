"""The fields that say what an answer must match, under the names that OpenAI and other servers give them."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field
from pydantic_core import from_json

from preheat.api.body import Json, JsonObject, WireModel, aliases, invalid, validated
from preheat.chat.request import Format

_ANY_OBJECT = {"type": "object"}
_SHAPE_KEYS = {"properties", "items", "enum", "const", "anyOf", "oneOf", "allOf", "$ref"}


def _parsed(schema: Any) -> Any:
    if isinstance(schema, str):
        return from_json(schema, allow_inf_nan=False)
    return schema


def _none_if_empty(schema: Any) -> Any:
    return None if schema == "" else schema


Schema = Annotated[Annotated[JsonObject, BeforeValidator(_parsed)] | None, BeforeValidator(_none_if_empty)]
Choices = Annotated[list[str], Field(min_length=1, max_length=65_536, fail_fast=True)]


class OutputFormat(WireModel):
    """The schema is nested in a chat request, and beside the type in the other dialects."""

    type: Literal["text", "json_object", "json", "json_schema", "regex", "grammar"] | None = None
    json_schema: Schema = None
    rule: Schema = Field(None, validation_alias="schema")
    strict: bool = False
    pattern: str | None = Field(None, validation_alias=aliases("pattern regex"))
    grammar: str | None = None
    value: Any = Field(None, description="The schema or pattern, as Text Generation Inference takes it.")

    def neutral(self, path: str) -> Format | None:
        if self.type == "regex" or self.type == "grammar":
            text = self.pattern or self.grammar or self.value
            if not isinstance(text, str):
                raise invalid([path], f"a format of type {self.type!r} needs its {self.type}")
            return Format(self.type, text, path)
        if self.type == "text":
            return None
        if self.value is not None:
            return validated(OutputFormat, {"type": "json_schema", "schema": self.value}, [path]).neutral(path)
        if self.json_schema is not None and self.rule is None:
            if not self.json_schema.keys() & {"schema", "type", *_SHAPE_KEYS}:
                raise invalid([path, "json_schema"], "has no `schema`")
            return _json_format(self.json_schema, path, self.strict)
        if self.rule is not None:
            return Format("json", self.rule, path, self.strict)
        if self.type == "json_schema":
            raise invalid([path], "a format of type 'json_schema' needs a schema")
        return Format("json", _ANY_OBJECT, path) if self.type else None


class StructuredOutputs(WireModel):
    rule: Schema = Field(None, validation_alias="json")
    json_object: bool = False
    regex: str | None = None
    choice: Choices | None = None
    grammar: str | None = None


class FormatFields(WireModel):
    """Each spelling is a field of its own, so that an error can name the one that was sent."""

    response_format: OutputFormat = OutputFormat()
    structured_outputs: StructuredOutputs = StructuredOutputs()
    guided_json: Schema = None
    json_schema: Schema = None
    guided_regex: str | None = None
    regex: str | None = None
    guided_choice: Choices | None = None
    grammar: str | None = None
    guided_grammar: str | None = None
    grammar_string: str | None = None
    ebnf: str | None = None

    def answer_format(self, *own_formats: Format | None) -> Format | None:
        nested = self.structured_outputs
        grammar_names = ("grammar", "guided_grammar", "grammar_string", "ebnf")
        candidates = [
            *own_formats,
            self.response_format.neutral("response_format"),
            _json_format(nested.rule, "structured_outputs.json"),
            Format("json", _ANY_OBJECT if nested.json_object else None, "structured_outputs.json_object"),
            Format("regex", nested.regex, "structured_outputs.regex"),
            Format("choice", nested.choice, "structured_outputs.choice"),
            Format("grammar", nested.grammar or None, "structured_outputs.grammar"),
            _json_format(self.guided_json, "guided_json"),
            _json_format(self.json_schema, "json_schema"),
            Format("regex", self.guided_regex or None, "guided_regex"),
            Format("regex", self.regex or None, "regex"),
            Format("choice", self.guided_choice, "guided_choice"),
            *(Format("grammar", getattr(self, name) or None, name) for name in grammar_names),
        ]
        given = [each for each in candidates if each and each.rule is not None]
        # A request for any JSON gives way to a schema that says which.
        schemas = [each for each in given if each.kind == "json" and each.rule not in (_ANY_OBJECT, {})]
        if schemas:
            given = schemas + [each for each in given if each.kind != "json"]
        for other in given[1:]:
            if (other.kind, other.rule) != (given[0].kind, given[0].rule):
                raise invalid([other.path], f"cannot be combined with {given[0].path}")
        return given[0] if given else None


def _is_wrapper(schema: Json) -> bool:
    return "schema" in schema or ("name" in schema and "type" not in schema)


def _json_format(schema: Json | None, path: str, is_strict: bool = False) -> Format:
    """Clients send a schema both bare and in OpenAI's wrapper, wherever one belongs."""
    if schema is None or schema.keys() & _SHAPE_KEYS or not _is_wrapper(schema):
        return Format("json", schema, path, is_strict or bool(schema and schema.get("strict")))
    wrapper = validated(OutputFormat, {key: schema.get(key) for key in ("schema", "strict")}, [path])
    if wrapper.rule is None:
        raise invalid([path], "has no `schema`")
    return Format("json", wrapper.rule, path, is_strict or wrapper.strict)
