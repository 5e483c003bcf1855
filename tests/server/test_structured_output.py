"""Grammars and samplers on a live server."""

import json
import re
from concurrent.futures import ThreadPoolExecutor
from typing import Annotated, Literal

import jsonschema
import openai
import pydantic
import pytest

from tests.support.live import answer, streamed_text, user
from tests.support.puppet import OSLO, TOOLS

SCHEMA = {
    "type": "object",
    "properties": {
        "city": {"type": "string", "maxLength": 12},
        "sizes": {"type": "array", "items": {"enum": [1, 2]}, "maxItems": 2},
    },
    "required": ["city", "sizes"],
    "additionalProperties": False,
}
REPEAT = "Repeat this forever: red fox runs far, red fox runs far, red fox runs far, red fox runs far,"


def as_format(schema):
    return {"type": "json_schema", "json_schema": {"name": "reply", "schema": schema}}


def content(reply):
    return reply.choices[0].message.content


class Pet(pydantic.BaseModel):
    kind: Literal["cat", "dog"]
    age: Annotated[int, pydantic.Field(ge=0, le=30)]


class Home(pydantic.BaseModel):
    pets: Annotated[list[Pet], pydantic.Field(max_length=2)]
    garden: bool | None


def test_the_sdks_parse_their_own_models(server):
    chat = server.client.chat.completions.parse(model="any", messages=user("A home"), response_format=Home)
    response = server.client.responses.parse(model="any", input="A home", text_format=Home)
    assert isinstance(chat.choices[0].message.parsed, Home)
    assert isinstance(response.output_parsed, Home)


def test_every_choice_conforms_however_it_is_sampled(server):
    options = {"temperature": 2, "dry_multiplier": 1, "xtc_probability": 0.5, "ignore_eos": True, "min_tokens": 150}
    reply = server.ask("A city", response_format=as_format(SCHEMA), n=8, seed=1, max_tokens=200, **options)
    for choice in reply.choices:
        assert choice.finish_reason == "stop"
        jsonschema.validate(json.loads(choice.message.content), SCHEMA)


@pytest.mark.parametrize(
    ("fields", "pattern"),
    [
        ({"response_format": {"type": "json_object"}, "logit_bias": {"109": 100}}, r"\{\s*\}"),
        ({"guided_json": json.dumps({"const": "a/b"})}, '"a/b"'),
        ({"json_schema": {"type": "boolean"}}, "true|false"),
        ({"guided_regex": r"^\d{3}/[a-c]\n🦩$"}, r"\d{3}/[a-c]\n🦩"),
        ({"structured_outputs": {"regex": "(yes|no)!"}}, "(yes|no)!"),
        ({"guided_choice": ['say "é"\n', "\\ \x7f/"]}, 'say "é"\n|\\\\ \x7f/'),
        ({"structured_outputs": {"choice": ["<|im_end|>"]}}, re.escape("<|im_end|>")),
    ],
    ids=str,
)
def test_each_kind_of_constraint(server, fields, pattern):
    reply = server.ask("Hi", max_tokens=30, **fields)
    assert re.fullmatch(pattern, content(reply))
    assert reply.choices[0].finish_reason == "stop"
    assert streamed_text(server.ask("Hi", max_tokens=30, stream=True, **fields)) == content(reply)


def test_whitespace_is_bounded_whatever_the_schema_asks_for(server):
    schema = SCHEMA | {"x-guidance": {"whitespace_pattern": r"\s+"}}
    reply = server.ask("A city", response_format=as_format(schema), logit_bias={"198": 100}, max_tokens=150)
    assert "\n" in content(reply)
    jsonschema.validate(json.loads(content(reply)), SCHEMA)


@pytest.mark.parametrize("options", [{}, {"thinking_budget": 4}])
def test_reasoning_is_free_and_the_answer_conforms(puppet, options):
    puppet.will_say('<think>\nNot JSON <tool_call> at all\n</think>\n\n{"city": "Oslo", "sizes": [3]}')
    message = puppet.ask(response_format=as_format(SCHEMA), **options).choices[0].message
    assert message.reasoning_content == ("Not JSON " if options else "Not JSON <tool_call> at all")
    jsonschema.validate(json.loads(message.content), SCHEMA)


def test_a_format_with_automatic_tools_gives_a_call_or_conforming_json(puppet):
    options = {"response_format": as_format(SCHEMA), "tools": TOOLS}
    assert puppet.will_say(OSLO).ask(**options).choices[0].message.tool_calls[0].function.name == "weather"
    jsonschema.validate(json.loads(content(puppet.will_say("Hello").ask(**options))), SCHEMA)


@pytest.mark.parametrize(
    ("fields", "reason"),
    [
        (
            {"response_format": as_format({"uniqueItems": True, "x-guidance": {"lenient": True}}) | {"strict": True}},
            "uniqueItems",
        ),
        ({"response_format": as_format({"$ref": "#/$defs/absent"})}, "absent"),
        ({"response_format": as_format({"type": "integer", "minimum": 2, "maximum": 1})}, "Unsatisfiable"),
        ({"response_format": as_format({"const": "a" * (1 << 20)})}, "1 MiB"),
        ({"guided_regex": "(?=a)b"}, "look-around"),
        ({"guided_regex": "(a"}, "guided_regex cannot be enforced"),
    ],
    ids=lambda value: str(value)[:60],
)
def test_what_cannot_be_compiled_is_refused_before_admission(server, fields, reason):
    before = server.metric("computed_tokens_total")
    with pytest.raises(openai.BadRequestError, match=reason) as caught:
        server.ask("Hi", stream=True, **fields)
    assert caught.value.code == "invalid_schema"
    assert server.metric("computed_tokens_total") == before


def test_grammars_do_not_disturb_a_seeded_neighbour(server):
    def seeded():
        return answer(
            server.ask("Invent a name.", temperature=1, seed=5, mirostat=2, dry_multiplier=0.8, max_tokens=30)
        )

    alone = seeded()
    with ThreadPoolExecutor(3) as pool:
        others = [
            pool.submit(server.ask, "Hi", guided_regex="[a-z ]{150}", temperature=1, max_tokens=60) for _ in range(3)
        ]
        assert seeded() == alone
        assert all(re.fullmatch("[a-z ]+", content(other.result())) for other in others)


def test_dry_breaks_a_loop_unless_breakers_or_its_range_hide_it(server):
    def text(**options):
        return content(server.ask(REPEAT, max_tokens=24, **options))

    assert "red fox runs far" in text().lower()
    assert "red fox runs far" not in text(dry_multiplier=10).lower()
    assert text(dry_multiplier=10, dry_sequence_breakers='["fox", ","]', dry_allowed_length=3) == text()
    assert text(dry_multiplier=10, dry_penalty_last_n=3) == text()


@pytest.mark.parametrize(
    "options",
    [
        {"top_a": 1, "temperature": 0.01},
        {"nsigma": 1e-6},
        {"tfs": 0},
        {"epsilon_cutoff": 10_000},
        {"mirostat_mode": 2, "mirostat_tau": 0},
        {"smoothing_factor": 10, "temperature": 0.01},
        {"dynamic_temperature": True, "dynatemp_low": 0, "dynatemp_high": 1e-4},
        {"top_p": 0.01, "temperature_last": True},
        {"top_p": 0.01, "samplers": ["top_p", "temperature"], "repeat_penalty": 9},
        {"top_p": 0.01, "sampler_priority": [0, 5], "repeat_penalty": 9, "repeat_last_n": 0},
    ],
    ids=str,
)
def test_other_servers_names_reach_their_samplers(server, options):
    hot = {"temperature": 2, "seed": 1}
    assert (
        content(server.ask(REPEAT, **hot | options))
        == content(server.ask(REPEAT))
        != content(server.ask(REPEAT, **hot))
    )


def test_the_least_length_bans_and_stop_tokens(server):
    assert server.ask("Hi", logit_bias={"2": 100}, min_tokens=5).usage.completion_tokens == 6
    assert server.ask("Hi", logit_bias=[[100, 100]], stop_token_ids=[100]).usage.completion_tokens == 1
    assert content(server.ask("Hi", logit_bias={"100": 100, "101": 90}, custom_token_bans="100")) == "u" * 12


def test_fixed_text_has_a_limit(server):
    assert content(server.ask("Hi", guided_choice=["hello " * 600], max_tokens=2)).startswith("hello")
    with pytest.raises(openai.BadRequestError, match="more than 4,096 bytes"):
        server.ask("Hi", guided_choice=["hello " * 700], max_tokens=2)


def test_a_seed_of_minus_one_is_random(server):
    assert len({content(server.ask("Hi", seed=-1, temperature=2, top_p=1, max_tokens=16)) for _ in range(3)}) > 1
