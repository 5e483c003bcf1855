"""The request fields of other servers: each works, is harmless, or is refused by name."""

import json
import re

import anthropic
import openai
import pytest

from preheat.api.field_table import HARMLESS, REFUSED, WORKING
from tests.support import field_docs
from tests.support.live import cached, streamed_text, user

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")  # The SDK deprecates Completions.

BODIES = {
    "chat/completions": {"messages": user("Hi")},
    "completions": {"prompt": "Hi"},
    "responses": {"input": "Hi"},
    "messages": {"messages": user("Hi")},
}


def names(rows):
    return [name for row in rows for name in row.names.split()]


def content(reply):
    return reply.choices[0].message.content


def complete(live, prompt="Hi", *, stream=False, **fields):
    fields = {"max_tokens": 30, "temperature": 0} | fields
    return live.client.completions.create(model="any", prompt=prompt, stream=stream, extra_body=fields)


def test_the_table_the_bodies_and_the_docs_agree():
    listed = names([*WORKING, *HARMLESS, *REFUSED])
    assert len(listed) == len(set(listed))
    assert [name for name in names(WORKING) if not field_docs.dialects_of(name)] == []
    assert [name for name in names(REFUSED) if field_docs.dialects_of(name)] == []
    assert field_docs.PAGE.read_text() == field_docs.page(), "Run `python -m tests.support.field_docs`."


@pytest.mark.parametrize("route", BODIES)
def test_refused_fields_are_named_and_the_others_change_nothing(puppet, route):
    def post(fields):
        return puppet.http.post(f"/v1/{route}", json=BODIES[route] | {"max_tokens": 9} | fields)

    puppet.will_say("Fine.")
    for name in names(REFUSED):
        outer, _, inner = name.partition(".")
        reply = post({outer: {inner: 7} if inner else 7})
        assert reply.status_code == 400
        assert reply.json()["error"]["message"].startswith(f"{name}: is not supported")
    harmless = {name: 7 for name in names(HARMLESS) if not field_docs.dialects_of(name)}
    neutral = {name: (*row.neutral, 0)[0] for row in REFUSED for name in row.names.split()}
    assert "Fine." in post(harmless | neutral | {"n": 1, "tools": [], "lora": [], "adaptive_target": -1}).text


def test_a_field_of_another_dialect_is_refused_by_name(puppet):
    with pytest.raises(openai.BadRequestError, match="system: is not supported on this route"):
        puppet.ask(system="Be brief.")
    with pytest.raises(anthropic.BadRequestError, match="n: is not supported on this route"):
        puppet.anthropic.messages.create(model="any", messages=user("Hi"), max_tokens=1, extra_body={"n": 2})


def test_special_tokens_and_stops_can_be_shown(puppet):
    puppet.will_say("a<|im_start|>b. c")
    assert content(puppet.ask()) == "ab. c"
    assert content(puppet.ask(skip_special_tokens=False)) == "a<|im_start|>b. c"
    assert complete(puppet, skip_special_tokens=False, no_stop_trim=True).choices[0].text.endswith("c<|im_end|>")
    assert streamed_text(puppet.ask(stop="b.", include_stop_str_in_output=True, stream=True)) == "ab."


@pytest.mark.parametrize(
    ("stop", "text", "offsets"),
    [
        ("<|im_start|>", "a", [0, 1]),
        ("<|im_start|>b c", "a", [0, 1, 1, 1]),
        ("<|im_start|>x", "ab c d", [0, 1, 1, 2, 4, 6]),
        (["start", "c d"], "ab ", [0, 1, 1, 2, 3]),
    ],
)
def test_a_stop_may_name_a_special_token_and_offsets_count_only_the_text(puppet, stop, text, offsets):
    puppet.will_say("a<|im_start|>b c d")
    whole = complete(puppet, "Hi", stop=stop, logprobs=0).choices
    streamed = [chunk.choices[0] for chunk in complete(puppet, "Hi", stop=stop, logprobs=0, stream=True)]
    for choices in (whole, streamed):
        assert "".join(choice.text for choice in choices) == text
        assert [offset - len("Hi") for choice in choices for offset in choice.logprobs.text_offset] == offsets
    assert content(puppet.ask(stop=stop)) == text


def test_messages_reports_a_special_stop(puppet):
    create = puppet.will_say("a<|im_start|>b").anthropic.messages.create
    reply = create(model="any", messages=user("Hi"), max_tokens=9, stop_sequences=["<|im_start|>"])
    assert (reply.content[0].text, reply.stop_sequence) == ("a", "<|im_start|>")


def test_a_prompt_is_truncated_only_on_request(puppet, salt):
    puppet.will_say("Fine.")
    for side, kept in [("left", " three four"), ("right", "one two")]:
        reply = complete(puppet, "one two three four", truncate_prompt_tokens=2, truncation_side=side, echo=True)
        assert (reply.choices[0].text, reply.usage.prompt_tokens) == (kept + "Fine.", 2)
    long = [{"role": "system", "content": "word " * 3000, "cache_control": {"type": "ephemeral"}}, *user("Hi")]
    reply = puppet.ask(long, truncate_prompt_tokens=-1, max_tokens=1900, cache_salt=salt)
    assert reply.usage.prompt_tokens == sum(reply.usage.prompt_breakdown.values()) == 2048 - 1900
    assert cached(puppet.ask(long, truncate_prompt_tokens=148, cache_salt=salt)) == 147
    with pytest.raises(openai.BadRequestError, match="maximum context length"):
        puppet.ask(long, truncate_prompt_tokens=2500)


def test_token_ids_come_back(puppet):
    reply = puppet.will_say("<think>\nHm\n</think>\n\nFine.").ask(return_token_ids=True)
    tokenized = puppet.http.post("/tokenize", json={"messages": user("Hi")}).json()["tokens"]
    token_ids = reply.choices[0].token_ids
    assert reply.prompt_token_ids == tokenized
    assert puppet.http.post("/detokenize", json={"tokens": token_ids}).json()["prompt"].endswith("Fine.<|im_end|>")
    chunks = [chunk.to_dict() for chunk in puppet.ask(return_token_ids=True, stream=True)]
    assert [chunk["prompt_token_ids"] for chunk in chunks if "prompt_token_ids" in chunk] == [tokenized]
    assert [each for chunk in chunks for each in chunk["choices"][0].get("token_ids", ())] == token_ids
    choice = complete(puppet, tokenized, return_token_ids=True, n_probs=1, return_tokens_as_token_ids=True).choices[0]
    assert (choice.prompt_token_ids, choice.token_ids) == (tokenized, token_ids)
    assert choice.logprobs.tokens == [f"token_id:{each}" for each in token_ids]


def test_reasoning_can_be_hidden_left_in_the_text_or_turned_off(puppet):
    said = "<think>\nHm\n</think>\n\nFine."
    puppet.will_say(said)
    for fields, expected in [({"include_reasoning": False}, "Fine."), ({"reasoning_format": "none"}, said)]:
        message = puppet.ask(**fields).choices[0].message
        assert (message.content, message.model_extra) == (expected, {})
    spellings = [{"enable_thinking": False}, {"thinking": {"type": "disabled"}}, {"reasoning_effort": "none"}]
    (size,) = {puppet.ask(**fields).usage.prompt_tokens for fields in spellings}
    assert size > puppet.ask().usage.prompt_tokens


def test_a_response_has_the_fields_of_open_responses(puppet, check):
    fields = {"presence_penalty": 0.5, "prompt_cache_key": "key", "tools": [{"type": "function", "name": "f"}]}
    response = puppet.will_say("Fine.").http.post("/v1/responses", json={"input": "Hi"} | fields).json()
    check("Response", response)
    stream = puppet.client.responses.create(model="any", input="Hi", stream=True, extra_body=fields)
    expected = {
        "background": False, "presence_penalty": 0.5, "frequency_penalty": 0, "max_tool_calls": None,
        "prompt_cache_key": "key", "safety_identifier": None, "service_tier": "default", "temperature": 0.6,
        "top_p": 0.95, "truncation": "disabled",
    }  # fmt: skip
    for each in [response, *(event.response.to_dict() for event in stream if hasattr(event, "response"))]:
        assert {name: each[name] for name in expected} == expected
        assert each.keys() >= {"completed_at", "usage"}
        assert each["tools"][0].keys() == {"type", "name", "description", "parameters", "strict"}


TASK = {
    "type": "object",
    "properties": {name: {"type": "string"} for name in ("title", "due", "owner")},
    "required": ["title", "owner"],
}


def task_tool(parameters=TASK, **fields):
    return [{"type": "function", "function": {"name": "task", "parameters": parameters} | fields}]


def test_a_forced_call_keeps_escapes_and_the_models_order(puppet):
    arguments = r'{"owner": "caf\u00e9 \/", "title": "\ud83e\udda9", "due": "May"}'
    puppet.will_say(f'<tool_call>\n{{"name": "task", "arguments": {arguments}}}\n</tool_call>')
    message = puppet.ask(tools=task_tool(), tool_choice="required").choices[0].message
    assert message.tool_calls[0].function.arguments == arguments
    assert content(puppet.will_say(arguments).ask(response_format={"type": "json_object"})) == arguments
    late = '{"title": "a", "owner": "b", "due": "May"}'
    assert content(puppet.will_say(late).ask(json_schema=TASK)) == late


def test_a_real_model_copies_an_escape(server):
    question = 'Copy this JSON exactly, and write nothing else: {"s": "caf\\u00e9"}'
    patterned = {"type": "object", "properties": {"s": {"type": "string", "pattern": "^.+$"}}, "required": ["s"]}
    for fields in ({"response_format": {"type": "json_object"}}, {"json_schema": patterned}):
        assert json.loads(content(server.ask(question, max_tokens=20, **fields))) == {"s": "café"}


ONLY = {"const": {"a": 1}}


@pytest.mark.parametrize(
    "fields",
    [
        {"response_format": {"type": "json_object"}, "json_schema": ONLY},
        {"response_format": {"type": "json_object"}, "guided_json": json.dumps(ONLY)},
        {"response_format": {"type": "json_object", "schema": ONLY}},
        {"response_format": {"type": "json_schema", "json_schema": ONLY}},
        {"response_format": {"type": "json", "value": ONLY}},
        {"response_format": {"json_schema": {"schema": ONLY}}},
        {"json_schema": {"name": "only", "schema": ONLY}, "grammar": ""},
        {"response_format": {"type": "regex", "pattern": r'\{"a":1\}'}},
        {"grammar": 'root ::= "{\\"a\\":" [1] "}"'},
        {"structured_outputs": {"grammar": 'start: "{" KEY ":1}"\nKEY: /"a"/'}},
    ],
    ids=str,
)
def test_each_spelling_of_a_format_is_enforced_after_the_reasoning(puppet, fields):
    puppet.will_say('<think>\nHm\n</think>\n\n{"b": 2}')
    message = puppet.ask(**fields).choices[0].message
    assert (message.reasoning_content, json.loads(message.content)) == ("Hm", {"a": 1})
    assert json.loads(puppet.client.responses.create(model="any", input="Hi", extra_body=fields).output_text) == {
        "a": 1
    }


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"response_format": {"type": "json_schema", "json_schema": {"name": "x"}}}, "json_schema: has no `schema`"),
        ({"response_format": {"type": "json_schema", "json_schema": {"name": "x", "schema": None}}}, "no `schema`"),
        ({"response_format": {"type": "json_schema"}, "regex": "a"}, "needs a schema"),
        ({"json_schema": ONLY, "regex": "a"}, "^regex: cannot be combined with json_schema"),
        ({"ebnf": "root ::= absent"}, "^ebnf cannot be enforced"),
        ({"custom_token_bans": [10**7]}, "^custom_token_bans"),
        ({"allowed_token_ids": [10**7]}, "^allowed_token_ids"),
        ({"allowed_token_ids": [5], "regex": "a"}, "^allowed_token_ids: cannot be combined"),
        ({"allowed_token_ids": [64], "bad_words": ["a"]}, "^bad_words: no token is left"),
    ],
    ids=lambda value: str(value)[:50],
)
def test_an_error_names_the_field_that_was_sent(puppet, fields, message):
    with pytest.raises(openai.BadRequestError) as caught:
        puppet.ask(**fields)
    assert re.search(message, caught.value.body["message"])


def test_every_dialect_lists_what_was_relaxed_and_strict_refuses_it(puppet):
    tags = {"type": "array", "uniqueItems": True, "maxItems": 0}
    schema = {"type": "object", "properties": {"tags": tags}, "additionalProperties": False}

    def listed(path):
        return [{"path": path, "keyword": "#/properties/tags/uniqueItems"}]

    puppet.will_say("{}")
    as_format = {"type": "json_schema", "name": "x", "schema": schema}
    assert puppet.ask(json_schema=schema).relaxed_constraints == listed("json_schema")
    assert next(puppet.ask(json_schema=schema, stream=True)).relaxed_constraints == listed("json_schema")
    assert next(complete(puppet, json_schema=schema, stream=True)).relaxed_constraints == listed("json_schema")
    assert puppet.ask(tools=task_tool(schema), tool_choice="required", max_tokens=1).relaxed_constraints == listed(
        "tools[0]"
    )
    response = puppet.client.responses.create(model="any", input="Hi", text={"format": as_format})
    assert response.relaxed_constraints == listed("text.format")
    message = puppet.anthropic.messages.create(
        model="any", messages=user("Hi"), max_tokens=9, output_config={"format": as_format}
    )
    assert message.relaxed_constraints == listed("output_config.format")
    assert "relaxed_constraints" not in puppet.ask(json_schema=ONLY).model_extra
    with pytest.raises(openai.BadRequestError, match="tags/uniqueItems"):
        puppet.ask(response_format={"type": "json_schema", "json_schema": as_format | {"strict": True}})
    with pytest.raises(openai.BadRequestError, match="tags/uniqueItems"):
        puppet.ask(tools=task_tool(schema, strict=True))


def test_only_allowed_tokens_are_drawn(server):
    reply = server.ask("Hi", allowed_token_ids=[100, 101], temperature=2, n=3, seed=1, return_token_ids=True)
    assert {each for choice in reply.choices for each in choice.token_ids} <= {100, 101}
    assert reply.usage.completion_tokens == 3 * 12


def test_a_real_model_finds_no_way_round_a_ban(server):
    def text(**fields):
        return (
            complete(server, "Paris, Paris, Paris. The capital of France is", max_tokens=12, **fields).choices[0].text
        )

    assert "Paris" in text()
    assert "Paris" not in text(bad_words=["Paris"])
    assert "paris" not in text(banned_strings=["ARIS"]).lower()
    assert text(bad_words=["aris", "paris"]) == text()
    assert text(regex=" [A-Z][a-z]{4}") == " Paris"
    assert re.fullmatch(" (?!Paris)[A-Z][a-z]{4}", text(bad_words=["Paris"], regex=" [A-Z][a-z]{4}"))


@pytest.mark.parametrize(
    ("fields", "kept"),
    [
        ({"bad_words": ["red fox"]}, "The end of a red"),
        ({"bad_words": ["flamingoes"]}, "The end of a red fox, flaming"),
        ({"banned_strings": ["D FO"]}, "The end of a red"),
        ({"banned_strings": ["É🦩"]}, "The end of a red fox, flamingoes café"),
        ({"banned_strings": ["im_end"], "bad_words": ["ed fox", "Fox"]}, None),
    ],
    ids=str,
)
def test_a_phrase_is_stopped_at_its_last_token(puppet, fields, kept):
    said = "The end of a red fox, flamingoes café🦩"
    reply = puppet.will_say(said).ask(prediction={"type": "content", "content": said}, **fields)
    if kept is None:
        assert (content(reply), reply.choices[0].finish_reason) == (said, "stop")
    else:
        assert content(reply).startswith(kept)
        assert not any(phrase.lower() in content(reply).lower() for (phrase,) in fields.values())
