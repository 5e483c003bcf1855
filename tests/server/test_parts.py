"""Every kind of part or item that holds text reaches the model, and a route answers however `/v1` is spelled."""

import base64
import json

import anthropic
import openai
import pytest

from preheat.api.anthropic.message_request import MessageBody
from preheat.api.openai.chat_request import ChatBody
from preheat.api.openai.response_request import ResponseBody
from tests.support.live import user
from tests.support.puppet import CLOCK, OSLO, WEATHER


def encoded(text):
    return base64.b64encode(text.encode()).decode()


def text(words):
    return {"type": "text", "text": words}


SEARCH_RESULT = {"type": "search_result", "source": "kb://ferry", "title": "Ferries", "content": [text("At nine.")]}
BLOCKS = [
    (SEARCH_RESULT, "source: kb://ferry\ntitle: Ferries\nAt nine."),
    (
        {"type": "document", "title": "Plan", "context": "Old", "source": {"type": "text", "data": "Row."}},
        "title: Plan\ncontext: Old\nRow.",
    ),
    ({"type": "document", "source": {"type": "content", "content": [text("One."), text("Two.")]}}, "One.\nTwo."),
    ({"type": "document", "source": {"type": "base64", "data": encoded("Café")}}, "Café"),
    ({"type": "tool_reference", "tool_name": "clock"}, "tool_name: clock"),
    ({"type": "compaction", "content": "So far.", "encrypted_content": "xx"}, "So far."),
    ({"type": "input_file", "filename": "a.csv", "file_data": encoded("a,b")}, "filename: a.csv\na,b"),
    ({"type": "file", "file": {"file_data": "data:text/plain;base64," + encoded("Note")}}, "Note"),
]


def messages_of(kind, **fields):
    return kind.model_validate({"max_tokens": 1} | fields if kind is MessageBody else fields).neutral("").conversation


@pytest.mark.parametrize(("part", "expected"), BLOCKS, ids=lambda value: str(value)[:40])
def test_a_part_is_read_in_every_dialect_and_place(part, expected):
    result = {"type": "tool_result", "tool_use_id": "1", "content": [part]}
    conversations = [
        messages_of(MessageBody, messages=user([part])),
        messages_of(MessageBody, messages=user([result])),
        messages_of(ChatBody, messages=user([part])),
        messages_of(ChatBody, messages=[{"role": "tool", "content": [part]}]),
        messages_of(ResponseBody, input=user([part])),
        messages_of(ResponseBody, input=[{"type": "function_call_output", "output": [part]}]),
    ]
    assert [each.messages[-1]["content"] for each in conversations] == [expected] * 6


def test_a_search_result_is_the_same_prompt_as_its_text(puppet, salt):
    def usage(content):
        options = {"max_tokens": 0, "extra_body": {"cache_salt": salt}}
        return puppet.anthropic.messages.create(model="any", messages=user(content), **options).usage

    first = usage(BLOCKS[0][1])
    assert usage([SEARCH_RESULT]).cache_read_input_tokens == first.input_tokens - 1


def test_a_file_that_is_not_text_is_refused_or_noted(puppet):
    pdf = {"type": "document", "source": {"type": "base64", "data": encoded("%PDF-1.7 plain")}}
    with pytest.raises(anthropic.BadRequestError, match=r"messages\[0\].content\[0\]: this model reads only text"):
        puppet.anthropic.messages.count_tokens(model="any", messages=user([pdf]))
    conversation = messages_of(MessageBody, messages=user([{"type": "tool_result", "content": [pdf, text("Rest")]}]))
    assert conversation.messages[0]["content"] == "[An attachment was left out: this model reads only text.]\nRest"


def test_parts_cannot_nest_without_end(puppet):
    part = text("Deep")
    for _ in range(20):
        part = {"type": "search_result", "content": [part]}
    with pytest.raises(openai.BadRequestError, match="nested too deeply"):
        puppet.ask(user([part]))


def test_thoughts_refusals_and_tools_in_chat_messages():
    thought = {"type": "thinking", "thinking": [text("Hm.")]}
    messages = [
        {"role": "system", "tools": [{"type": "function", "function": CLOCK}]},
        {"role": "assistant", "content": [thought, text("Yes.")]},
        {"role": "assistant", "refusal": "No."},
    ]
    conversation = messages_of(ChatBody, messages=messages)
    assert conversation.tools == messages[0]["tools"]
    assert conversation.messages[1:] == [
        {"role": "assistant", "content": "Yes.", "reasoning_content": "Hm."},
        {"role": "assistant", "content": "No."},
    ]


def test_another_servers_own_tools_in_a_messages_history():
    page = {"type": "document", "source": {"type": "text", "data": "Rain."}}
    content = [
        {"type": "server_tool_use", "id": "1", "name": "web_fetch", "input": {"url": "u"}},
        {"type": "web_fetch_tool_result", "tool_use_id": "1", "content": {"type": "web_fetch_result", "content": page}},
        text("It rains."),
    ]
    call, result, answer = messages_of(MessageBody, messages=[{"role": "assistant", "content": content}]).messages
    assert call["tool_calls"][0]["function"] == {"name": "web_fetch", "arguments": '{"url": "u"}'}
    assert result == {"role": "tool", "content": "Rain.", "tool_call_id": "1"}
    assert answer == {"role": "assistant", "content": "It rains."}


FOUND = {"type": "function", "name": "MARK", "parameters": None, "strict": None}
ITEMS = {
    "message": {"role": "user", "content": "MARK"},
    "reasoning": {"summary": [{"type": "summary_text", "text": "MARK"}]},
    "function_call": {"name": "f", "arguments": '{"a": "MARK"}'},
    "function_call_output": {"output": "MARK"},
    "custom_tool_call": {"name": "f", "input": "MARK"},
    "custom_tool_call_output": {"output": "MARK"},
    "additional_tools": {"role": "developer", "tools": [FOUND]},
    "tool_search_call": {"arguments": {"query": "MARK"}},
    "tool_search_output": {"tools": [FOUND]},
    "file_search_call": {"queries": ["q"], "results": [{"text": "MARK"}]},
    "web_search_call": {"action": {"type": "search", "query": "MARK"}},
    "computer_call": {"action": {"type": "type", "text": "MARK"}, "pending_safety_checks": []},
    "computer_call_output": {"call_id": "MARK", "output": {"type": "computer_screenshot"}},
    "image_generation_call": {"call_id": "MARK", "result": "AAAA"},
    "code_interpreter_call": {"container_id": "c", "code": "1", "outputs": [{"type": "logs", "logs": "MARK"}]},
    "local_shell_call": {"action": {"type": "exec", "command": ["MARK"], "env": {}}},
    "local_shell_call_output": {"output": "MARK"},
    "shell_call": {"action": {"commands": ["MARK"]}},
    "shell_call_output": {"output": [{"stdout": "MARK", "stderr": "", "outcome": {"type": "timeout"}}]},
    "apply_patch_call": {"operation": {"type": "delete_file", "path": "MARK"}},
    "apply_patch_call_output": {"output": "MARK"},
    "mcp_list_tools": {"server_label": "s", "tools": [{"name": "MARK", "input_schema": {}}]},
    "mcp_approval_request": {"server_label": "s", "name": "MARK", "arguments": "{}"},
    "mcp_approval_response": {"approval_request_id": "1", "approve": False, "reason": "MARK"},
    "mcp_call": {"server_label": "s", "name": "f", "arguments": "{}", "output": "MARK"},
    "program": {"code": "MARK", "fingerprint": "f"},
    "program_output": {"result": "MARK"},
}


def test_every_item_type_of_the_specification(puppet, test_data):
    schemas = json.loads((test_data / "openai-openapi.json").read_text())["components"]["schemas"]

    def values(schema, key):
        if "$ref" in schema:
            return values(schemas[schema["$ref"].rpartition("/")[2]], key)
        if cases := schema.get("oneOf") or schema.get("anyOf"):
            return {value for case in cases for value in values(case, key)}
        return values(schema["properties"][key], key) if "properties" in schema else set(schema.get("enum", ()))

    assert values(schemas["InputItem"], "type") == {*ITEMS, "item_reference", "compaction", "compaction_trigger"}
    history = []
    for kind, fields in ITEMS.items():
        items = [{"type": kind, "id": "1", "call_id": "1"} | fields, {"role": "assistant", "content": "Done."}]
        assert "MARK" in repr(messages_of(ResponseBody, input=items)), kind
        history += items
    assert puppet.will_say("Fine.").client.responses.create(model="any", input=history).output_text == "Fine."
    for kind in ("compaction", "compaction_trigger"):
        with pytest.raises(openai.BadRequestError, match=f"'{kind}' is not supported"):
            puppet.client.responses.create(model="any", input=[{"type": kind, "encrypted_content": "x"}])


def test_additional_tools_are_offered_and_inherited(puppet):
    added = {"type": "additional_tools", "role": "developer", "tools": [{"type": "function"} | WEATHER]}
    create = puppet.will_say(OSLO).client.responses.create
    first = create(model="any", input=[added, *user("Oslo?")], tool_choice="required")
    listed = create(model="any", input="Oslo?", tools=added["tools"])
    assert first.output[0].name == "weather"
    assert first.usage.prompt_breakdown == listed.usage.prompt_breakdown
    assert create(model="any", input="Again", previous_response_id=first.id).output[0].name == "weather"


@pytest.mark.filterwarnings("ignore::DeprecationWarning")  # The SDK deprecates Completions.
@pytest.mark.parametrize("prefix", ["", "/v1/v1"])
def test_routes_answer_however_the_version_is_spelled(puppet, prefix):
    client = puppet.will_say("Fine.").client.with_options(base_url=puppet.url + prefix)
    assert client.chat.completions.create(model="any", messages=user("Hi")).choices[0].message.content == "Fine."
    assert client.completions.create(model="any", prompt="Hi").choices[0].text == "Fine."
    assert client.responses.retrieve(client.responses.create(model="any", input="Hi").id).output_text == "Fine."
    assert client.models.list().data
    assert puppet.http.post(prefix + "/messages", json={}).json()["type"] == "error"
    assert puppet.http.post("/v1/tokenize", json={"prompt": "Hi"}).json()["count"] == 1
