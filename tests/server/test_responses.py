"""/v1/responses, through OpenAI's SDK."""

import openai
import pytest

from preheat.cache.keys import Scope, Selection
from preheat.chat.history import History, LocalHistoryStore
from preheat.chat.shared_state import SharedHistoryStore
from tests.support.live import events_of, user
from tests.support.puppet import LIMA, OSLO, WEATHER, Puppet, tagged

TOOLS = [{"type": "function", **WEATHER}]
PATCH = {"type": "custom", "name": "patch", "format": {"type": "grammar", "syntax": "lark", "definition": 'start: "+"'}}
FILES = {
    "type": "namespace",
    "name": "mcp__files__",
    "description": "",
    "tools": [{"type": "function", "name": "list"}],
}
EVERYTHING = "<think>\nHm\n</think>\n\nChecking.\n" + "\n".join(
    [OSLO, tagged("patch", r'{"input": "+ \"a\"\n"}'), tagged("mcp__files__list", "{}")]
)


def create(live, text="Hi", salt="", **options):
    return live.client.responses.create(
        model="any", input=text, temperature=0, extra_body={"cache_salt": salt}, **options
    )


def streamed(live, text="Hi", salt="", **options):
    with live.client.responses.stream(
        model="any", input=text, temperature=0, extra_body={"cache_salt": salt}, **options
    ) as stream:
        return stream.get_final_response()


def cached(response):
    return response.usage.input_tokens_details.cached_tokens


def test_it_shares_answer_and_cache_with_chat(server, salt):
    chat = server.ask(
        [{"role": "system", "content": "Be brief."}, *user("Name a colour.")], cache_salt=salt, max_tokens=100
    )
    for ask in (create, streamed):
        response = ask(server, "Name a colour.", salt, instructions="Be brief.")
        assert (response.output_text, response.status) == (chat.choices[0].message.content, "completed")
        assert cached(response) == chat.usage.prompt_tokens - 1
    counted = server.client.responses.input_tokens.count(model="any", input="Name a colour.", instructions="Be brief.")
    assert counted.input_tokens == chat.usage.prompt_tokens


@pytest.mark.parametrize("ask", [create, streamed])
@pytest.mark.parametrize("way", ["resent", "referred to", "previous"])
def test_every_kind_of_item_goes_round(puppet, ask, way, salt):
    tools = [*TOOLS, PATCH, FILES, {"type": "web_search"}]
    first = ask(puppet.will_say(EVERYTHING, "Wet."), "Hi", salt, tools=tools)
    reasoning, message, function, custom, nested = first.output
    assert (reasoning.content[0].text, message.content[0].text) == ("Hm", "Checking.")
    assert (function.name, function.arguments, custom.type, custom.input) == (
        "weather",
        '{"city": "Oslo"}',
        "custom_tool_call",
        '+ "a"\n',
    )
    assert (nested.namespace, nested.name, first.skipped_tools) == ("mcp__files__", "list", ["web_search"])
    results = [
        {"type": "function_call_output", "call_id": function.call_id, "output": "Rain"},
        {"type": "custom_tool_call_output", "call_id": custom.call_id, "output": "Done"},
        {"type": "function_call_output", "call_id": nested.call_id, "output": [{"type": "input_image"}]},
    ]
    if way == "previous":
        second = ask(puppet, results, salt, tools=tools, previous_response_id=first.id)
    else:
        items = [
            item.to_dict() if way == "resent" else {"type": "item_reference", "id": item.id} for item in first.output
        ]
        second = ask(puppet, [*user("Hi"), *items, *results], salt, tools=tools)
    assert (second.output_text, cached(second)) == ("Wet.", first.usage.total_tokens - 1)


@pytest.mark.parametrize("max_output_tokens", [200, 20])
def test_replies_and_events_follow_openais_schema(puppet, check, max_output_tokens):
    puppet.will_say(EVERYTHING)
    body = {"input": "Hi", "tools": [*TOOLS, PATCH], "top_logprobs": 1, "max_output_tokens": max_output_tokens}
    whole = puppet.http.post("/v1/responses", json=body).json()
    check("Response", whole)
    openai.types.responses.Response.model_validate(whole)
    events = events_of(puppet.http.post("/v1/responses", json=body | {"stream": True}))
    for event in events:
        check("ResponseStreamEvent", event)
    assert [event["sequence_number"] for event in events] == list(range(len(events)))
    assert events[-1]["type"] == ("response.completed" if max_output_tokens == 200 else "response.incomplete")
    assert [event["item"] for event in events if event["type"] == "response.output_item.done"] == events[-1][
        "response"
    ]["output"]
    scores = [score for event in events if event["type"] == "response.output_text.delta" for score in event["logprobs"]]
    assert "".join(score["token"] for score in scores).strip() == "Checking."


def test_instructions_are_not_inherited(puppet):
    first = create(puppet.will_say("Hello"), instructions="Be brief.")
    second = create(puppet, "More", previous_response_id=first.id)
    third = create(puppet, "More", previous_response_id=second.id)
    assert (second.usage.prompt_breakdown["system"], third.usage.prompt_breakdown["assistant"]) == (0, 2)


def test_responses_are_kept_until_deleted_or_erased(puppet, salt):
    kept, deleted, erased = create(puppet.will_say("Hello")), create(puppet), create(puppet, "Hi", salt)
    unstored = create(puppet, store=False)
    puppet.client.responses.delete(deleted.id)
    puppet.http.delete("/v1/cache", params={"cache_salt": salt}).raise_for_status()
    assert puppet.client.responses.retrieve(kept.id) == kept
    for gone in (deleted, erased, unstored):
        with pytest.raises(openai.NotFoundError):
            puppet.client.responses.retrieve(gone.id)
        with pytest.raises(openai.BadRequestError) as caught:
            create(puppet, previous_response_id=gone.id)
        assert caught.value.code == "previous_response_not_found"


def test_each_tenants_store_is_bounded_and_its_own(store):
    store = SharedHistoryStore(store.database, 8000) if store.url else LocalHistoryStore(10_000)
    history = History(user("a" * 2000), {})
    store.put(Scope("quiet"), "0", history)
    for number in range(1, 10):
        store.put(Scope("busy"), str(number), history)
    assert [number for number in range(10) if store.get("busy", str(number))] == [7, 8, 9]
    store.erase(Selection("busy"))
    assert (store.get("quiet", "0"), store.get("busy", "9")) == (history, None)


def test_a_named_custom_tool_and_a_prewarm(puppet, salt):
    puppet.will_say("Hello" + tagged("patch", '{"input": "x"}'))
    forced = create(
        puppet, tools=[*TOOLS, PATCH], tool_choice={"type": "custom", "name": "patch"}, max_output_tokens=40
    )
    assert (forced.output[0].type, forced.output[0].name) == ("custom_tool_call", "patch")
    warmed = create(puppet, "Hi", salt, prompt_cache_options={"prewarm": True})
    assert (warmed.output, warmed.status, cached(create(puppet, "Hi", salt))) == (
        [],
        "completed",
        warmed.usage.input_tokens - 1,
    )


def test_an_overflow_as_the_sdk_and_as_codex_hear_of_it(server):
    with pytest.raises(openai.BadRequestError) as caught:
        create(server, "word " * 5000, stream=True)
    assert (caught.value.code, caught.value.param) == ("context_length_exceeded", "input")
    body = {"input": "word " * 5000, "stream": True}
    (event,) = events_of(server.http.post("/v1/responses", json=body, headers={"originator": "codex_cli_rs"}))
    assert (event["type"], event["response"]["error"]["code"]) == ("response.failed", "context_length_exceeded")


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"input": []}, "input"),
        ({"input": user([{"type": "input_image", "image_url": "x"}])}, "input[0].content[0]"),
        ({"input": [{"type": "telegram"}]}, "input[0].type"),
        ({"input": [{"type": "item_reference", "id": "absent"}]}, "input[0].id"),
        ({"tools": [{"type": "function"}]}, "tools[0].name"),
        ({"tools": [{"type": "web_search"}], "tool_choice": {"type": "web_search"}}, "tool_choice"),
        ({"text": {"format": {"type": "json_schema", "schema": {"not": {}}}}}, "text.format"),
        ({"background": True}, "background"),
    ],
    ids=lambda value: str(value)[:40],
)
def test_bad_input_is_named(server, fields, param):
    response = server.http.post("/v1/responses", json={"input": "Hi"} | fields)
    assert (response.status_code, response.json()["error"]["param"]) == (400, param)


@pytest.mark.slow
def test_streams_are_kept_alive_until_the_first_token(qwen_folder):
    with Puppet(qwen_folder, "--keep-alive-seconds", 0.001) as live:
        live.will_say(LIMA)

        def before(marker, path, **body):
            text = live.http.post(path, json=body | {"stream": True, "max_tokens": 3, "cache_salt": path}).text
            return text[: text.index(marker)]

        long = " a" * 8000
        assert ": keep-alive" in before("tool_call", "/v1/chat/completions", messages=user(long))
        assert "event: ping" in before("message_start", "/v1/messages", messages=user(long))
        assert before("output_item", "/v1/responses", input=long).count("event: response.in_progress") > 1
        assert streamed(live, long, tools=TOOLS).output[0].name == "weather"
        with live.anthropic.messages.stream(model="any", messages=user(long), max_tokens=1) as stream:
            assert stream.get_final_text() == "<tool_call>"
