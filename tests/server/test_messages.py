"""/v1/messages, through Anthropic's SDK."""

import json

import anthropic
import pydantic
import pytest

from tests.support.checkpoints import SMOL
from tests.support.live import cached, events_of, user
from tests.support.puppet import LIMA, OSLO, WEATHER

TOOLS = [{"name": "weather", "description": WEATHER["description"], "input_schema": WEATHER["parameters"]}]
THINKING = {"type": "enabled", "budget_tokens": 1024}
PIN = {"cache_control": {"type": "ephemeral"}}
RULES = "Answer briefly, and never mention the weather in Bergen. " * 8


def request(messages, salt, options):
    messages = user(messages) if isinstance(messages, str) else messages
    return {
        "model": "any",
        "messages": messages,
        "max_tokens": 100,
        "extra_body": {"temperature": 0, "cache_salt": salt},
    } | options


def create(live, messages="Hi", salt="", **options):
    return live.anthropic.messages.create(**request(messages, salt, options))


def streamed(live, messages="Hi", salt="", **options):
    with live.anthropic.messages.stream(**request(messages, salt, options)) as stream:
        return stream.get_final_message()


def total_input(usage):
    return usage.input_tokens + usage.cache_read_input_tokens + usage.cache_creation_input_tokens


def test_it_shares_answer_and_cache_with_chat(server, salt):
    chat = server.ask(
        [{"role": "system", "content": "Be brief."}, *user("Name a colour.")], cache_salt=salt, max_tokens=100
    )
    for ask in (create, streamed):
        message = ask(server, "Name a colour.", salt, system="Be brief.")
        assert (message.content[0].text, message.stop_reason) == (chat.choices[0].message.content, "end_turn")
        usage = message.usage
        assert (usage.input_tokens, total_input(usage), usage.output_tokens) == (
            1,
            chat.usage.prompt_tokens,
            chat.usage.completion_tokens,
        )
    assert create(server)._request_id.startswith("msg_")


@pytest.mark.parametrize("ask", [create, streamed])
def test_a_tool_loop_with_thinking(puppet, ask, salt):
    puppet.will_say(f"<think>\nHm\n</think>\n\nChecking.\n{OSLO}\n{LIMA}", "Wet.")
    first = ask(puppet, "Hi", salt, tools=TOOLS, thinking=THINKING)
    thinking, text, *calls = first.content
    anthropic.types.Message.model_validate(first.model_dump())
    assert (thinking.thinking, bool(thinking.signature), text.text, first.stop_reason) == (
        "Hm",
        True,
        "Checking.",
        "tool_use",
    )
    assert [(call.name, call.input["city"]) for call in calls] == [("weather", "Oslo"), ("weather", "Lima")]
    picture = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AAAA"}}
    results = [
        {"type": "tool_result", "tool_use_id": calls[0].id, "content": "Rain", **PIN},
        {"type": "tool_result", "tool_use_id": calls[1].id, "content": [picture], "is_error": True},
        {"type": "text", "text": "Go on."},
    ]
    history = [*user("Hi"), {"role": "assistant", "content": first.content}]
    second = ask(puppet, [*history, *user(results[:2])], salt, tools=TOOLS, thinking=THINKING)
    assert second.content[0].text == "Wet."
    assert second.usage.cache_read_input_tokens == total_input(first.usage) + first.usage.output_tokens - 1
    assert create(puppet, [*history, *user(results)], tools=TOOLS).usage.prompt_breakdown["user"] == 4


def test_thinking_is_off_unless_asked_for_and_keeps_to_its_budget(puppet):
    puppet.will_say("<think>\nOne two three four")
    on = create(puppet, thinking={"type": "enabled", "budget_tokens": 2})
    assert (on.content[0].thinking, on.usage.output_tokens_details.thinking_tokens) == ("One", 4)
    assert total_input(create(puppet).usage) == total_input(on.usage) + 4
    assert total_input(create(puppet, thinking={"type": "adaptive"}).usage) == total_input(on.usage)


@pytest.mark.parametrize("ask", [create, streamed])
def test_reasons_to_stop(puppet, ask):
    stopped = ask(puppet.will_say("One two three"), stop_sequences=["four", "two"])
    assert (stopped.content[0].text, stopped.stop_reason, stopped.stop_sequence) == ("One ", "stop_sequence", "two")
    cut = ask(puppet.will_say(OSLO), tools=TOOLS, max_tokens=14)
    assert (cut.content[0].input, cut.stop_reason) == ({}, "max_tokens")
    assert ask(puppet, " a" * 2030).stop_reason == "model_context_window_exceeded"


@pytest.mark.parametrize(
    "choice", [{"type": "any", "disable_parallel_tool_use": True}, {"type": "tool", "name": "weather"}]
)
def test_a_forced_call(server, choice):
    (call,) = create(server, tools=TOOLS, tool_choice=choice).content
    assert call.input["city"] in ("Oslo", "Lima")


def test_a_prefill_and_a_format(server):
    class Verdict(pydantic.BaseModel):
        sure: bool

    messages = [*user("What is the capital of France?"), {"role": "assistant", "content": "Easy. It is"}]
    assert create(server, messages, max_tokens=3).content[0].text.startswith(" Paris")
    assert isinstance(
        server.anthropic.messages.parse(**request("Sure?", "", {"output_format": Verdict})).parsed_output, Verdict
    )


@pytest.mark.parametrize("ask", [create, streamed])
def test_pins_are_written_then_read(server, ask, salt):
    system = [{"type": "text", "text": RULES, "cache_control": {"type": "ephemeral", "ttl": "1h"}}]
    first, second = (ask(server, question, salt, system=system, max_tokens=1).usage for question in ("Why?", "How?"))
    assert first.cache_creation_input_tokens == first.cache_creation.ephemeral_1h_input_tokens > 90
    assert (first.cache_read_input_tokens, second.cache_creation_input_tokens) == (0, 0)
    assert second.cache_read_input_tokens >= first.cache_creation_input_tokens


def test_a_request_as_a_coding_agent_sends_it(server, salt):
    def send(build, day):
        system = [
            {"type": "text", "text": f"x-anthropic-billing-header: cc={build};"},
            {"type": "text", "text": f"{day}. {RULES}"},
        ]
        messages = [*user([{"type": "text", "text": "Hi"}]), {"role": "system", "content": "Hurry."}]
        body = {
            "model": "claude",
            "system": system,
            "messages": messages,
            "max_tokens": 2,
            "stream": True,
            "cache_salt": salt,
        }
        body |= {"thinking": {"type": "adaptive"}, "metadata": {"user_id": "u"}, "context_management": {"edits": []}}
        headers = {"anthropic-version": "2023-06-01", "anthropic-beta": "anything", "x-api-key": "k"}
        return events_of(server.http.post("/v1/messages?beta=true", json=body, headers=headers))

    start, *_, delta, stop = send(1, "Monday")
    assert [start["type"], delta["type"], stop["type"]] == ["message_start", "message_delta", "message_stop"]
    assert delta["usage"]["cost"] > 0
    assert send(2, "Monday")[0]["message"]["usage"]["input_tokens"] == 1
    assert send(3, "Friday")[0]["message"]["cache_report"]["miss"]["path"] == "system"
    assert server.http.head("/").status_code == 200


def test_counting_and_warming(server, salt):
    counted = server.anthropic.messages.count_tokens(model="any", messages=user("Hi"), tools=TOOLS, system=RULES)
    warmed = create(server, "Hi", salt, tools=TOOLS, system=RULES, max_tokens=0)
    assert (warmed.content, warmed.stop_reason, warmed.usage.input_tokens) == ([], "max_tokens", counted.input_tokens)
    chat = [{"role": "system", "content": RULES}, *user("Hi")]
    assert (
        cached(server.ask(chat, tools=[{"type": "function", "function": WEATHER}], cache_salt=salt))
        == counted.input_tokens - 1
    )
    assert server.anthropic.messages.count_tokens(model="any", messages=user("word " * 5000)).input_tokens == 5031


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"messages": user("word " * 5000)}, "prompt is too long: 5031 tokens > 4095 maximum"),
        ({"messages": user([{"type": "image", "source": {"type": "url"}}])}, "messages[0].content[0]: this model"),
        ({"messages": user("\ud800")}, "messages[0].content: holds a lone surrogate"),
        ({"messages": user([])}, "messages: there is no content"),
        ({"max_tokens": None}, "max_tokens: Field required"),
        ({"tools": [{"type": "web_search_20250305", "name": "web_search"}]}, "tools[0].type"),
        ({"tool_choice": {"type": "any"}}, "tool_choice"),
    ],
    ids=lambda value: str(value)[:40],
)
def test_errors_have_anthropics_shape(server, fields, message):
    response = server.http.post("/v1/messages", content=json.dumps({"messages": user("Hi"), "max_tokens": 1} | fields))
    assert (response.status_code, response.json()["type"]) == (400, "error")
    assert response.json()["error"]["type"] == "invalid_request_error"
    assert response.json()["error"]["message"].startswith(message)


def test_the_model_is_listed(server):
    (model,) = server.anthropic.models.list()
    assert anthropic.types.ModelInfo.model_validate(model.model_dump()).display_name == SMOL


@pytest.mark.parametrize(
    ("written", "expected"),
    [('{"city": "Os\nlo"}', {"city": "Os\nlo"}), ('{"city": True}', {"invalid_json": '{"city": True}'})],
)
def test_arguments_that_are_not_json_are_not_lost(puppet, written, expected):
    puppet.will_say(OSLO.replace('{"city": "Oslo"}', written))
    assert create(puppet, tools=TOOLS).content[0].input == expected
