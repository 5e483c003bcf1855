"""The grammars for JSON schemas, against the `jsonschema` validator, and callers' own grammars. No model runs."""

import collections
import datetime
import decimal
import enum
import fractions
import ipaddress
import itertools
import json
import random
import re
import uuid
from pathlib import Path
from typing import Annotated, Any, Literal

import jsonschema
import llguidance
import pydantic
import pytest

from preheat.chat.given_grammars import as_lark
from preheat.chat.json_patterns import spelled_pattern
from preheat.chat.json_rules import json_rules
from preheat.chat.schemas import make_enforceable
from preheat_model.errors import GrammarError

BYTES = llguidance.LLTokenizer("byte")
# Written by Zod 4.7's `toJSONSchema`, and by zod-to-json-schema 3.25 for Zod 3.
ZOD = json.loads(Path(__file__).with_name("zod_schemas.json").read_text())
ORDERS = ["schema", "required", "any"]


def grammar_of(schema, order="required"):
    rules = json_rules("start", make_enforceable(schema, is_strict=False), order)
    return "".join(f"{name}: {body}\n" for name, body in rules.items())


def relaxed(schema):
    return [place.rpartition("/")[2] for place in make_enforceable(schema, is_strict=False).relaxed]


def accepts(grammar, text):
    matcher = llguidance.LLMatcher(BYTES, grammar, log_level=0)
    assert not matcher.is_error(), matcher.get_error()
    return matcher.consume_tokens(list(text.encode())) and matcher.is_accepting()


def random_text(grammar, chance):
    """A walk through the grammar, which must never reach a dead end. It leans to characters that close things."""
    matcher = llguidance.LLMatcher(BYTES, grammar, log_level=0)
    written = bytearray()
    while not matcher.is_accepting():
        allowed = [byte for byte, bias in enumerate(matcher.compute_logit_bias()[:255]) if bias]
        assert allowed, (written, matcher.get_error())
        written.append(chance.choices(allowed, [30 if byte in b'"]},' else 1 for byte in allowed])[0])
        assert matcher.consume_token(written[-1])
    return written.decode()


def check_walks(schema, order="required", count=8):
    """Whatever the grammar allows breaks no constraint but those that were listed."""
    validator = jsonschema.validators.validator_for(schema)(schema)
    grammar = grammar_of(schema, order)
    chance = random.Random(0)
    for _ in range(count):
        text = random_text(grammar, chance)
        if "pattern" not in relaxed(schema):  # Python cannot read some of those patterns.
            assert {error.validator for error in validator.iter_errors(json.loads(text))} <= {*relaxed(schema)}, text


def record(required=(), **properties):
    return {"type": "object", "properties": properties, "required": list(required), "additionalProperties": False}


@pytest.mark.parametrize("escape", [r"\u00e9", r"\u00E9", r"\/", r"\ud83e\udda9", r"\b", r"\"", r"\\", "\x7f", "🦩"])
def test_every_escape_is_allowed_and_counts_as_one_character(escape):
    assert accepts(grammar_of({"type": "object"}), f'{{"k{escape}": ["{escape}"]}}')
    short = grammar_of(record(["s"], s={"anyOf": [{"type": "string", "maxLength": 1}, {"type": "null"}]}))
    assert accepts(short, f'{{"s": "{escape}"}}')
    assert not accepts(short, f'{{"s": "a{escape}"}}')


@pytest.mark.parametrize(
    "pattern", ["^.+$", "é", r"^[^a/]\S*?$", r"^(?:caf[à-ü]|\/|\\)+$", "a|🦩", r"^\w\s?[^é]{1,2}$", r"^\"|\n$", ""]
)
def test_a_pattern_holds_for_the_text_however_it_is_escaped(pattern):
    schema = {"type": "string", "pattern": pattern, "maxLength": 5}
    grammar = grammar_of(schema)
    check_walks(schema)
    for text in ["café", "café/", "cafés!", "é", "a", "a b", "a\t中", "b🦩", '"x', "\\", "/", "\x01", "a\nb", ""]:
        expected = len(text) <= 5 and bool(re.search(pattern, text))
        assert accepts(grammar, json.dumps(text, ensure_ascii=False)) == expected, text
        if spelled_pattern(pattern):
            assert accepts(grammar, json.dumps(text).replace("/", r"\/")) == expected, text
    assert bool(spelled_pattern(pattern)) == (pattern not in ("a|🦩", r"^\"|\n$"))


@pytest.mark.parametrize("text", [r'"\ud83e"', r'"\udda9"', r'"\x41"', '"\n"'])
def test_broken_escapes_are_not(text):
    assert not accepts(grammar_of({"type": "string"}), text)


@pytest.mark.parametrize("order", ORDERS)
def test_which_orders_of_properties_are_allowed(order):
    inner = record("ac", **dict.fromkeys("abcd", True))
    grammar = grammar_of({"type": "array", "items": {"$ref": "#/$defs/inner"}, "$defs": {"inner": inner}}, order)
    for names in itertools.chain.from_iterable(itertools.product("abcd", repeat=count) for count in range(5)):
        expected = len(set(names)) == len(names) and {"a", "c"} <= set(names)
        if expected and order != "any":
            expected = list(names) == sorted(names) if order == "schema" else names.index("a") < names.index("c")
        assert accepts(grammar, "[{" + ", ".join(f'"{name}": 1' for name in names) + "}]") == expected, names


def test_objects_with_more_properties_than_a_rule_has_bits():
    names = [f"p{index}" for index in range(70)]
    properties = {name: {"type": "null"} for name in names}
    assert accepts(grammar_of(record(["p69"], **properties), "any"), json.dumps(dict.fromkeys(reversed(names))))
    for order, count in itertools.product(ORDERS, [64, 70]):
        schema = record(names[:count], **dict(list(properties.items())[:count]))
        assert accepts(grammar_of(schema, order), json.dumps(dict.fromkeys(names[:count])))
        assert not accepts(grammar_of(schema, order), json.dumps(dict.fromkeys(names[: count - 1])))


def random_schema(chance, depth):
    leaves = [
        True,
        {"type": ["string", "null"], "minLength": chance.randrange(3), "maxLength": 2},
        {"type": "integer", "minimum": 3, "maximum": 12},
        {"type": "string", "pattern": "^a+$"},
        {"enum": ["a", 1, None]},
    ]
    if depth == 0:
        return chance.choice(leaves)

    def inner():
        return random_schema(chance, chance.randrange(depth))

    def an_object():
        properties = {name: inner() for name in chance.sample("abcd", chance.randrange(4))} | {"never": False}
        required = [name for name in properties if name != "never" and chance.random() < 0.5]
        return record(required, **properties) | {"additionalProperties": chance.choice([False, True, inner()])}

    least = chance.randrange(3)
    return chance.choice([
        an_object(),
        an_object() | {"anyOf": [{"required": []}, {"properties": {"e": inner()}}]},
        {"allOf": [{"type": "object", "properties": {name: inner()}, "required": [name]} for name in "ab"]},
        {"type": "array", "items": inner(), "minItems": least, "maxItems": least + chance.randrange(3)},
        {"type": "array", "prefixItems": [inner()], "items": False},
        {"anyOf": [inner(), inner()]},
    ])  # fmt: skip


@pytest.mark.parametrize("order", ORDERS)
def test_random_schemas_allow_only_valid_values_and_all_that_llguidance_does(order):
    chance = random.Random(order)
    for _ in range(40):
        schema = random_schema(chance, 3)
        assert not relaxed(schema)
        check_walks(schema, order, count=3)
        compact = llguidance.LLMatcher.grammar_from_json_schema(schema, overrides={"whitespace_flexible": False})
        text = random_text(compact, chance)
        assert accepts(grammar_of(schema, order), text), (schema, text)


@pytest.mark.parametrize("name", ZOD)
def test_what_zod_writes(name):
    lost = {"duration": ["pattern"], "emoji": ["pattern"], "hostname": ["pattern"], "jwt": ["format"]}
    assert relaxed(ZOD[name]) == (lost | {"set": ["uniqueItems"]}).get(name.partition(": ")[2], [])
    check_walks(ZOD[name])


class Cat(pydantic.BaseModel):
    kind: Literal["cat"]
    kittens: list["Cat"] = []


class Dog(pydantic.BaseModel):
    kind: Literal["dog"]


Colour = enum.StrEnum("Colour", ["red", "blue"])


@pytest.mark.parametrize(
    ("kind", "lost"),
    [
        *((kind, []) for kind in (datetime.datetime, datetime.date, datetime.timedelta, uuid.UUID, pydantic.UUID4)),
        *((kind, []) for kind in (pydantic.HttpUrl, ipaddress.IPv4Address, tuple[int, str], dict[str, Any], Colour)),
        *((kind, []) for kind in (collections.deque[int], Cat, Annotated[Cat | Dog, pydantic.Discriminator("kind")])),
        *((kind, ["format"]) for kind in (Path, bytes, pydantic.SecretStr, re.Pattern, pydantic.IPvAnyAddress)),
        (dict[Colour, int], []),
        (dict[Annotated[str, pydantic.Field(pattern="^a$")], int], []),
        (dict[uuid.UUID, int], ["propertyNames"]),
        (set[bool], ["uniqueItems"]),
        (decimal.Decimal, None),
        (fractions.Fraction, None),
    ],
    ids=lambda value: str(value)[:40],
)
def test_what_pydantic_writes(kind, lost):
    schema = pydantic.create_model("Model", value=(kind, ...)).model_json_schema()
    assert lost is None or relaxed(schema) == lost
    check_walks(schema)


@pytest.mark.parametrize(
    ("schema", "keyword"),
    [
        ({"oneOf": [{"type": "integer"}, {"type": "number"}]}, "oneOf"),
        ({"type": "string", "maxLength": 3, "not": {"const": "a"}}, "not"),
        ({"type": "string", "maxLength": 3, "pattern": "(?=a)"}, "pattern"),
        ({"type": "array", "items": {"$ref": "other.json"}}, "$ref"),
        (record(a=True, b=True, c=True) | {"minProperties": 2}, "minProperties"),
    ],
    ids=lambda value: str(value)[:40],
)
def test_only_the_obstacle_is_relaxed_and_only_without_strict(schema, keyword):
    assert relaxed(schema) == [keyword]
    assert not accepts(grammar_of(schema), '"four"')
    with pytest.raises(GrammarError, match=re.escape(f"/{keyword}: ")):
        make_enforceable(schema, is_strict=True)


def test_references_by_anchor_and_to_the_root():
    schema = record(a={"$ref": "#leaf"}, b={"$ref": "#"}) | {"$defs": {"x": {"$anchor": "leaf", "type": "null"}}}
    assert accepts(grammar_of(schema), '{"b": {"a": null}}')
    assert not accepts(grammar_of(schema), '{"b": {"a": 1}}')


def test_a_small_schema_that_stands_for_a_huge_one_is_refused():
    definitions = {str(level): {"allOf": [{"$ref": f"#/$defs/{level + 1}"}] * 2} for level in range(40)}
    with pytest.raises(GrammarError, match="too complex"):
        grammar_of({"$ref": "#/$defs/0", "$defs": definitions | {"40": {"description": "", "const": "x" * 9000}}})


@pytest.mark.parametrize(
    ("grammar", "good", "bad"),
    [
        ('root ::= [a-z]+ "ing"  # A comment. With "a quote', "inking", "ink"),
        ('root ::= "(" root ")" | num-ber\nnum-ber ::= [0-9]{1,2}', "((12))", "(123)"),
        ('root ::= "caf\\u00e9" . start\r\nstart ::= [\\u4e00-\\u9fff&&]', "café\n中", "café\na"),
        ('?start: NUMBER "+" NUMBER\n%import common.NUMBER\n%ignore " "', "1 + 2", "1 +"),
    ],
)
def test_gbnf_and_lark(grammar, good, bad):
    assert accepts(as_lark(grammar), good)
    assert not accepts(as_lark(grammar), bad)


@pytest.mark.parametrize(
    ("grammar", "reason"),
    [
        ("root ::= absent", "Rule 'absent' not found"),
        ('start: text\ntext[stop="."]: /.*/', "`stop` is not supported"),
        ('start: "a"\n}\nother: "b"', "expecting rule"),
        ("start: r0\n" + "".join(f'r{index}: "a" r{index + 1}\n' for index in range(9000)), "nested too deeply"),
    ],
    ids=lambda value: value[:30],
)
def test_a_bad_grammar_is_explained(grammar, reason):
    with pytest.raises(GrammarError, match=reason):
        as_lark(grammar)
