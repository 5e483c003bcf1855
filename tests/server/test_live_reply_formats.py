"""Two reply formats on live servers, through the SDKs: one of addressed messages, and one of tagged arguments."""

import json

import agents
import openai
import pydantic
import pytest

from tests.support.checkpoints import random_model
from tests.support.live import cached, user, wait_for
from tests.support.puppet import TOOLS, WEATHER, Puppet
from tests.support.reply_families import FAMILIES, save_tokenizer

pytestmark = pytest.mark.slow

ANALYSIS = "<|channel|>analysis<|message|>"
NEXT = "<|end|><|start|>assistant"
FINAL = "<|channel|>final<|message|>"
OSLO = '{"city": "Oslo"}'
CALL = f" to=functions.weather<|channel|>commentary json<|message|>{OSLO}<|call|>"


def serve(name, ending, smol_folder, test_data, folder):
    tokenizer = save_tokenizer(FAMILIES[name], smol_folder, test_data / "templates", folder)
    shape = {"vocab_size": len(tokenizer), "hidden_size": 32, "head_dim": 16, "max_position_embeddings": 2048}
    random_model("llama", **shape, eos_token_id=tokenizer.eos_token_id).bfloat16().save_pretrained(folder)
    with Puppet(folder, ending=ending) as live:
        yield live
        assert "Traceback" not in live.log


@pytest.fixture(scope="module")
def harmony(smol_folder, test_data, tmp_path_factory):
    yield from serve("gpt-oss", "<|return|>", smol_folder, test_data, tmp_path_factory.mktemp("harmony"))


@pytest.fixture(scope="module")
def qwen(smol_folder, test_data, tmp_path_factory):
    yield from serve("Qwen3.5", "<|im_end|>", smol_folder, test_data, tmp_path_factory.mktemp("qwen"))


def test_a_streamed_tool_loop_with_thinking_is_cached(harmony, salt):
    harmony.will_say(f"{ANALYSIS}Look it up.{NEXT}{CALL}", f"{FINAL}Rain.")
    options = {
        "model": "any",
        "max_tokens": 100,
        "tools": [{"name": "weather", "description": "The weather.", "input_schema": WEATHER["parameters"]}],
        "thinking": {"type": "enabled", "budget_tokens": 1024},
        "extra_body": {"cache_salt": salt},
    }
    with harmony.anthropic.messages.stream(messages=user("Hi"), **options) as stream:
        first = stream.get_final_message()
    thought, call = first.content
    assert (thought.thinking, call.name, call.input) == ("Look it up.", "weather", {"city": "Oslo"})
    assert first.stop_reason == "tool_use"

    result = {"type": "tool_result", "tool_use_id": call.id, "content": "Rain"}
    messages = [*user("Hi"), {"role": "assistant", "content": first.content}, *user([result])]
    second = harmony.anthropic.messages.create(messages=messages, **options)
    assert [block.text for block in second.content] == ["Rain."]
    assert second.usage.cache_read_input_tokens >= first.usage.input_tokens + first.usage.output_tokens - 1


def test_a_call_that_the_template_writes_otherwise_is_preheated(harmony, salt):
    harmony.will_say(
        f"{ANALYSIS}So.{NEXT}<|channel|>commentary to=functions.weather <|constrain|>json<|message|>{OSLO}<|call|>"
    )
    first = harmony.ask(tools=TOOLS, cache_salt=salt)
    message = first.choices[0].message
    result = {"role": "tool", "tool_call_id": message.tool_calls[0].id, "content": "Rain"}
    body = {"model": "any", "messages": [*user("Hi"), message.to_dict(), result], "tools": TOOLS, "cache_salt": salt}

    def count_uncached():
        return harmony.http.post("/v1/quote", json=body).json()["usage"]["prompt_cache_miss_tokens"]

    wait_for(lambda: count_uncached() < 10, seconds=30)
    assert cached(harmony.ask(body["messages"], tools=TOOLS, cache_salt=salt)) > first.usage.total_tokens


def test_a_budget_ends_the_reasoning_for_good(harmony):
    harmony.will_say(f"{ANALYSIS}a a a a<|start|>assistant{FINAL}Yes")
    message = harmony.ask(thinking_budget=3).choices[0].message
    assert (message.reasoning_content, message.content) == ("a a a", "Yes")
    harmony.will_say(f"{ANALYSIS}a a a a<|start|>assistant{ANALYSIS}More")
    assert harmony.ask(thinking_budget=3).choices[0].message.reasoning_content == "a a a"


def test_grammars_overrule_the_model(harmony):
    harmony.will_say(f"{FINAL}No")
    (call,) = harmony.ask(tools=TOOLS[:1], tool_choice="required").choices[0].message.tool_calls
    assert json.loads(call.function.arguments)["city"] in ("Oslo", "Lima")
    assert harmony.ask(guided_choice=["Yes"]).choices[0].message.content == "Yes"
    choice = harmony.will_say(CALL).ask(tools=TOOLS, tool_choice="none", max_tokens=20).choices[0]
    assert not choice.message.tool_calls


CODE = "    if a < b:\n\n        go()\n"
WRITE = (
    f"So.\n</think>\n\n<tool_call>\n<function=write>\n<parameter=code>\n{CODE}\n</parameter>\n"
    "<parameter=name>\n007\n</parameter>\n<parameter=line>\n7\n</parameter>\n</function>\n</tool_call>"
)


def test_the_sdk_parses_strict_tagged_arguments_from_a_stream(qwen):
    class Write(pydantic.BaseModel):
        code: str
        name: str
        line: int | None

    tools = [openai.pydantic_function_tool(Write, name="write")]
    qwen.will_say(WRITE)
    with qwen.client.chat.completions.stream(model="any", messages=user("Hi"), tools=tools) as stream:
        (call,) = stream.get_final_completion().choices[0].message.tool_calls
    assert call.function.parsed_arguments == Write(code=CODE, name="007", line=7)


@pytest.mark.anyio
async def test_an_agent_runs_a_tool_with_tagged_arguments(qwen):
    received = []

    @agents.function_tool
    def write(code: str, name: str, line: int) -> str:
        received.append((code, name, line))
        return "Written."

    qwen.will_say(WRITE, "Good.\n</think>\n\nDone.")
    async with openai.AsyncOpenAI(base_url=f"{qwen.url}/v1", api_key="unused") as client:
        agent = agents.Agent(name="coder", tools=[write], model=agents.OpenAIResponsesModel("any", client))
        result = await agents.Runner.run(agent, "Write it.")
    assert (received, result.final_output) == ([(CODE, "007", 7)], "Done.")
    first, second = (response.usage for response in result.raw_responses)
    assert second.input_tokens_details.cached_tokens >= first.total_tokens - 1
