"""Tool calls and reasoning in Chat Completions, through the official SDKs."""

import json
from typing import Literal

import agents
import openai
import pydantic
import pytest

from tests.support.live import cached, events_of, user, wait_for
from tests.support.puppet import CLOCK, LIMA, OSLO, TOOLS, WEATHER, Puppet, tagged

STRICT = [{"type": "function", "function": WEATHER | {"strict": True}}]
NAMED = {"type": "function", "function": {"name": "weather"}}
THOUGHT = "<think>\nOne two three four five six\n</think>\n\n"


@pytest.fixture(scope="module")
def llama(qwen_folder, test_data):
    with Puppet(qwen_folder, "--chat-template", test_data / "templates/llama-3.2-instruct.jinja") as live:
        yield live


def calls(reply):
    return [
        (call.function.name, json.loads(call.function.arguments)) for call in reply.choices[0].message.tool_calls or ()
    ]


def accumulated(live, **options):
    state = openai.lib.streaming.chat.ChatCompletionStreamState()
    for chunk in live.ask("Hi", stream=True, **options):
        state.handle_chunk(chunk)
    return state.current_completion_snapshot


def results_for(reply):
    message = reply.choices[0].message
    return [message, *({"role": "tool", "tool_call_id": call.id, "content": "Rain"} for call in message.tool_calls)]


def test_parallel_calls_whole_and_streamed(puppet, check):
    puppet.will_say(f"{THOUGHT}Checking.\n{OSLO}\n{LIMA}")
    for reply in (puppet.ask(tools=TOOLS), accumulated(puppet, tools=TOOLS)):
        (choice,) = reply.choices
        assert calls(reply) == [("weather", {"city": "Oslo"}), ("weather", {"city": "Lima"})]
        assert (choice.message.content, choice.finish_reason) == ("Checking.", "tool_calls")
        assert choice.message.reasoning_content == "One two three four five six"
        assert len({call.id for call in choice.message.tool_calls}) == 2
    body = {"messages": user("Hi"), "tools": TOOLS, "logprobs": True}
    check("CreateChatCompletionResponse", puppet.http.post("/v1/chat/completions", json=body).json())
    for event in events_of(puppet.http.post("/v1/chat/completions", json=body | {"stream": True})):
        check("CreateChatCompletionStreamResponse", event)


def test_a_tool_turn_that_comes_back_is_cached(puppet, salt):
    first = puppet.will_say(f"{THOUGHT}{OSLO}\n{LIMA}", "Wet.").ask(tools=TOOLS, cache_salt=salt)
    second = puppet.ask([*user("Hi"), *results_for(first)], tools=TOOLS, cache_salt=salt)
    assert (first.choices[0].message.content, second.choices[0].message.content) == (None, "Wet.")
    assert cached(second) == first.usage.total_tokens - 1


@pytest.mark.parametrize("written", [tagged("clock", "{}"), '<tool_call>\n{"name": "clock"}\n</tool_call>'])
def test_a_call_with_no_arguments(puppet, written):
    (call,) = accumulated(puppet.will_say(written), tools=TOOLS).choices[0].message.tool_calls
    assert call.function.arguments == "{}"


def test_running_out_inside_the_arguments(puppet):
    puppet.will_say(OSLO)
    for reply in (puppet.ask(tools=TOOLS, max_tokens=14), accumulated(puppet, tools=TOOLS, max_tokens=14)):
        assert reply.choices[0].finish_reason == "length"
        assert reply.choices[0].message.tool_calls[0].function.arguments == '{"city":'


def test_parallel_calls_can_be_turned_off_and_so_can_all(puppet):
    puppet.will_say(f"{OSLO}\n{LIMA}")
    assert calls(puppet.ask(tools=TOOLS, parallel_tool_calls=False)) == [("weather", {"city": "Oslo"})]
    (choice,) = puppet.ask(tools=TOOLS, tool_choice="none", max_tokens=9).choices
    assert choice.message.tool_calls is None
    assert "<tool_call>" not in choice.message.content


def test_the_deprecated_functions(puppet):
    puppet.will_say(f"{OSLO}\n{LIMA}")
    for reply in (puppet.ask(functions=[WEATHER]), accumulated(puppet, functions=[WEATHER])):
        assert reply.choices[0].finish_reason == "function_call"
        assert reply.choices[0].message.function_call.arguments == '{"city": "Oslo"}'


@pytest.mark.slow
@pytest.mark.parametrize("live", ["puppet", "llama", "server"])
@pytest.mark.parametrize(
    "tool_choice",
    ["required", NAMED, {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": [NAMED]}}],
)
def test_a_call_can_be_forced_on_a_model_that_would_chat(request, live, tool_choice):
    live = request.getfixturevalue(live)
    if isinstance(live, Puppet):
        live.will_say("Hello there!")
    tools = TOOLS[:1] if tool_choice == "required" else TOOLS
    reply = live.ask(
        "Hi", tools=tools, tool_choice=tool_choice, parallel_tool_calls=False, max_tokens=100, reasoning_effort="none"
    )
    assert calls(reply) in ([("weather", {"city": "Oslo"})], [("weather", {"city": "Lima"})])
    assert (reply.choices[0].finish_reason, reply.choices[0].message.content) == ("tool_calls", None)


def test_forced_calls_may_follow_reasoning_and_be_several(puppet):
    reply = puppet.will_say(f"{THOUGHT}{OSLO}\n{LIMA}").ask(tools=TOOLS, tool_choice="required")
    assert len(calls(reply)) == 2
    assert reply.choices[0].message.reasoning_content == "One two three four five six"


def test_a_strict_tool_leaves_text_free_and_bends_its_arguments(puppet):
    assert puppet.will_say("Just {text}.").ask(tools=STRICT).choices[0].message.content == "Just {text}."
    puppet.will_say("Now\n" + OSLO.replace("Oslo", "Paris"))
    assert calls(puppet.ask(tools=TOOLS)) == [("weather", {"city": "Paris"})]
    reply = puppet.ask(tools=STRICT, parallel_tool_calls=False)
    assert (calls(reply)[0][1]["city"] in ("Oslo", "Lima"), reply.choices[0].message.content) == (True, "Now")


@pytest.mark.slow
def test_a_strict_tool_where_the_tags_are_only_text(smol_folder):
    with Puppet(smol_folder) as live:
        assert live.will_say("Just <tool> text.").ask(tools=STRICT).choices[0].message.content == "Just <tool> text."
        assert len(calls(live.will_say(f"Now\n{OSLO}\n{LIMA}").ask(tools=STRICT))) == 2
        live.will_say("Now\n" + OSLO.replace("Oslo", "Paris"))
        assert calls(live.ask(tools=STRICT, parallel_tool_calls=False))[0][1]["city"] in ("Oslo", "Lima")


def test_a_schema_beyond_the_compiler_fails_a_strict_tool_only(puppet):
    function = {"name": "clock", "parameters": {"properties": {"a": {"not": {"type": "string"}}}}}
    puppet.will_say(tagged("clock", '{"a": 1}'))
    assert calls(puppet.ask(tools=[{"type": "function", "function": function}], tool_choice="required")) == [
        ("clock", {"a": 1})
    ]
    with pytest.raises(openai.BadRequestError, match=r"tools\[1\] cannot be enforced.*not"):
        puppet.ask(tools=[*STRICT, {"type": "function", "function": function | {"strict": True}}])


def test_llama_calls_come_back_and_go_in_again(llama):
    bare = '{"name": "weather", "parameters": {"city": "Oslo"}}'
    llama.will_say(f'{bare}; {{"name": "clock", "parameters": {{}}}}', "Wet.")
    first = llama.ask(tools=TOOLS)
    assert calls(first) == calls(accumulated(llama, tools=TOOLS)) == [("weather", {"city": "Oslo"}), ("clock", {})]
    second = llama.ask([*user("Hi"), *results_for(first)], tools=TOOLS)  # its template takes one call at a time
    assert second.choices[0].message.content == "Wet."
    assert second.usage.prompt_breakdown["tool"] >= 2
    assert llama.will_say("Dry.").ask(tools=STRICT).choices[0].message.content == "Dry."


def test_a_tool_turn_is_preheated(llama, salt):
    before = llama.metric("preheated_tokens_total")
    first = llama.will_say('{"name":"clock","parameters":{}}').ask(tools=TOOLS, cache_salt=salt)
    wait_for(lambda: llama.metric("preheated_tokens_total") > before)
    second = llama.ask([*user("Hi"), *results_for(first)], tools=TOOLS, cache_salt=salt)
    assert cached(second) > first.usage.total_tokens


def test_the_sdk_parses_strict_arguments(server):
    class Weather(pydantic.BaseModel):
        city: Literal["Oslo", "Lima"]
        warm: bool

    tools = [openai.pydantic_function_tool(Weather)]
    options = {"tools": tools, "tool_choice": "required", "parallel_tool_calls": False}
    reply = server.client.chat.completions.parse(model="any", messages=user("Weather in Oslo?"), **options)
    assert isinstance(reply.choices[0].message.tool_calls[0].function.parsed_arguments, Weather)


@pytest.mark.parametrize("streams", [False, True])
@pytest.mark.parametrize("kind", [agents.OpenAIResponsesModel, agents.OpenAIChatCompletionsModel])
@pytest.mark.anyio
async def test_an_agent_runs_its_tools(puppet, kind, streams):
    asked = []

    @agents.function_tool
    def weather(city: str) -> str:
        """The weather in a city."""
        asked.append(city)
        return "Rain"

    puppet.will_say(f"{THOUGHT}{OSLO}\n{LIMA}", f"{THOUGHT}Wet in both.")
    async with openai.AsyncOpenAI(base_url=f"{puppet.url}/v1", api_key="unused") as client:
        agent = agents.Agent(name="Forecaster", instructions="Be brief.", tools=[weather], model=kind("any", client))
        if streams:
            result = agents.Runner.run_streamed(agent, "Weather?")
            assert [event async for event in result.stream_events()]
        else:
            result = await agents.Runner.run(agent, "Weather?")
    assert (sorted(asked), result.final_output) == (["Lima", "Oslo"], "Wet in both.")


@pytest.mark.parametrize("field", ["thinking_budget", "thinking_token_budget"])
def test_a_thinking_budget_closes_the_reasoning(puppet, field):
    reply = puppet.will_say("<think>\nOne two three four five six").ask(**{field: 3})
    message = reply.choices[0].message
    assert (message.reasoning_content, message.content) == ("One two", " four five six")
    assert reply.usage.completion_tokens_details.reasoning_tokens == 3 + 2
    assert puppet.will_say(f"{THOUGHT}a b c d").ask(**{field: 11}).choices[0].message.content == "a b c d"


def test_reasoning_effort(puppet):
    puppet.will_say("<think>" + " so" * 150 + "</think>Yes")
    minimal, high = (puppet.ask(reasoning_effort=effort).usage for effort in ("minimal", "high"))
    assert [usage.completion_tokens_details.reasoning_tokens for usage in (minimal, high)] == [130, 152]
    assert puppet.ask(reasoning_effort="none").usage.prompt_tokens == high.prompt_tokens + 4  # an empty pair of tags


def test_a_final_message_is_continued(server, puppet):
    messages = [*user("What is the capital of France?"), {"role": "assistant", "content": "Easy. It is"}]
    assert server.ask(messages, continue_final_message=True).choices[0].message.content.startswith(" Paris")
    thinking = [*user("Hi"), {"role": "assistant", "content": "", "reasoning_content": "Well"}]
    message = puppet.will_say(" then\n</think>\n\nHello").ask(thinking, continue_final_message=True).choices[0].message
    assert (message.reasoning_content, message.content) == (" then", "Hello")


def test_tools_reach_a_template_that_has_none(server):
    assert server.ask("Hi", tools=[{"type": "function", "function": CLOCK}]).usage.prompt_breakdown["tools"] > 20


def test_a_forced_call_that_is_cut_short_is_never_text(puppet):
    reply = puppet.will_say(OSLO).ask(tools=TOOLS, tool_choice="required", max_tokens=4)
    assert (calls(reply), reply.choices[0].finish_reason) == ([], "length")
    assert not reply.choices[0].message.content
