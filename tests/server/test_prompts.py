"""Prefills, miss reports about a prompt's opening, and `preheat tokens count`, beside a live server."""

import json

import pytest

from tests.server.test_misses import chat, prose, tool
from tests.support.live import user
from tests.support.puppet import TOOLS, WEATHER
from tests.tools.test_toolkit import run, run_json


@pytest.mark.parametrize("prefill", ["<think>\nSo.\n</think>\n\n", "<think>\n\n</think>\n\n", "<think>So.</think>"])
def test_the_answer_follows_a_closed_think_block(puppet, prefill):
    messages = [*user("Hi"), {"role": "assistant", "content": prefill}]
    message = puppet.will_say("Hello").ask(messages, continue_final_message=True).choices[0].message
    assert (message.content, getattr(message, "reasoning_content", None)) == ("Hello", None)
    reply = puppet.anthropic.messages.create(model="any", max_tokens=9, messages=messages)
    assert [(block.type, block.text) for block in reply.content] == [("text", "Hello")]


def test_a_miss_names_what_was_removed(puppet, salt):
    def miss(messages, **options):
        return puppet.ask(messages, cache_salt=salt, max_tokens=0, **options).cache_report["miss"]

    miss(chat("Be brief.", prose(1)), tools=[tool(1)])
    report = miss(chat("Be brief.", prose(1)))
    assert (report["reason"], report["path"], report["near"]) == ("changed", "tools", "")
    assert report["hint"].startswith("Tools were removed")
    report = miss(user(prose(1)))
    assert (report["reason"], report["path"]) == ("changed", "system")
    assert report["hint"].startswith("The system prompt was removed")


def test_the_command_line_counts_as_the_server_does(puppet, qwen_folder, tmp_path):
    use = {"type": "tool_use", "id": "1", "name": "weather", "input": {"city": "Oslo"}}
    result = {"type": "tool_result", "tool_use_id": "1", "content": "Sunny"}
    exchange = [*user("Hi"), {"role": "assistant", "content": [use]}, {"role": "user", "content": [result]}]
    anthropic_tool = {"name": "weather", "input_schema": WEATHER["parameters"]}
    requests = [
        ("messages", {"system": prose(1), "messages": user("Hi")}),
        ("messages", {"messages": user("Hi"), "tools": [anthropic_tool]}),
        ("messages", {"messages": exchange}),
        ("chat", {"messages": chat(prose(1), "Hi"), "tools": TOOLS}),
        ("responses", {"instructions": prose(1), "input": "Hi", "tools": [{"type": "function", **WEATHER}]}),
        ("completions", {"prompt": "<|im_start|>Once upon"}),
    ]
    expected, files = [], []
    for dialect, body in requests:
        route = "chat/completions" if dialect == "chat" else dialect
        limit = {"max_output_tokens" if dialect == "responses" else "max_tokens": 1}
        usage = puppet.http.post(f"/v1/{route}", json=body | limit).raise_for_status().json()["usage"]
        count = usage.get("prompt_tokens") or usage["input_tokens"] + usage.get("cache_read_input_tokens", 0)
        expected.append((dialect, count))
        files.append(tmp_path / f"{len(files)}.json")
        files[-1].write_text(json.dumps(body | limit))
    counts = json.loads(run("tokens", "count", *files, "-m", qwen_folder, "--json"))["counts"]
    assert [(row["format"], row["tokens"]) for row in counts] == expected


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ('{"messages": [{"role": "user", "content": "Hi"},]}', "is not valid JSON: Expecting value: line 1 column 49"),
        ("[{'role': 'user', 'content': 'Hi'}]", "is not valid JSON"),
        ('// A test\n{"messages": []}', "is not valid JSON"),
        ('{"input": "Hi", "previous_response_id": "resp_1"}', "only the server knows"),
        ('{"system": 5, "messages": [{"role": "user", "content": "Hi"}]}', "read as a messages request: system"),
    ],
)
def test_a_request_that_cannot_be_counted_is_named(smol_folder, tmp_path, text, complaint):
    (tmp_path / "request").write_text(text)
    assert complaint in run("tokens", "count", tmp_path / "request", "-m", smol_folder, status=1)


def test_formats_and_templates_on_the_command_line(smol_folder, tmp_path):
    def count(document, *flags):
        (tmp_path / "input.json").write_text(json.dumps(document))
        rows = run_json("tokens", "count", tmp_path / "input.json", "-m", smol_folder, *flags)["counts"]
        return [(row["format"], row["characters"]) for row in rows]

    record = {"input": "2 + 2", "output": "4"}
    assert count(record) == [("text", len(json.dumps(record)))]
    assert count(user("Hi"), "--format", "text") == [("text", len(json.dumps(user("Hi"))))]
    assert count({"prompt": ["a", "bc"]}) == [("completions", 1), ("completions", 2)]
    (tmp_path / "template").write_text("{{ greeting }}{{ messages[0].content }}")
    flags = ["--chat-template", tmp_path / "template", "--template-kwargs", '{"greeting": "Ho"}']
    assert count(user("Hi"), *flags) == [("chat", 4)]
