"""What `cache_report.miss` says, and preheating, with Qwen3's real template."""

import json
import textwrap

import pytest
import transformers

from tests.support.checkpoints import save_scripted_qwen3
from tests.support.live import LiveServer, user, wait_for

WORDS = textwrap.dedent(json.__doc__).split()


def prose(index):
    return " ".join(f"{word}{index}" for word in WORDS[:25])


def chat(*contents):
    roles = ["system", *["user", "assistant"] * len(contents)]
    return [{"role": role, "content": content} for role, content in zip(roles, contents, strict=False)]


def tool(index):
    return {"type": "function", "function": {"name": f"tool_{index}", "description": prose(index)}}


@pytest.fixture(scope="module")
def qwen(qwen_folder):
    with LiveServer(qwen_folder, "--no-preheat") as live:
        yield live


@pytest.fixture
def miss(qwen, salt):
    return lambda messages, **options: qwen.ask(messages, cache_salt=salt, max_tokens=0, **options).cache_report["miss"]


def test_a_timestamp_in_the_system_prompt(qwen, miss, qwen_folder):
    before = qwen.metric("cache_misses_total", reason="changed")
    assert miss(chat(f"Grüße 🦩! Today is 1 March. {prose(1)}", "Hi")) is None
    report = miss(chat(f"Grüße 🦩! Today is 2 March. {prose(1)}", "Bye"))
    lost = len(transformers.AutoTokenizer.from_pretrained(qwen_folder).encode(f" March. {prose(1)}"))
    assert (report["reason"], report["path"], report["offset"]) == ("changed", "messages[0].content", 18)
    assert (report["tokens_lost"], report["hint"]) == (lost, "Move changing text to the end.")
    assert report["near"].startswith("Grüße 🦩! Today is 2 March")
    assert qwen.metric("cache_misses_total", reason="changed") == before + 1


@pytest.mark.parametrize(
    ("old", "new", "offset"),
    [("understanding", "understandable", 10), ("a 🦩", "a 🦚", 2), ("cat", "cats", 3), ("secret words", "secret", 6)],
)
def test_the_offset_is_the_first_differing_character(miss, old, new, offset):
    miss(chat("Be brief.", old, prose(1), "Go on"))
    report = miss(chat("Be brief.", new, prose(1), "Go on"))
    assert (report["reason"], report["path"], report["offset"], report["near"]) == (
        "changed",
        "messages[1].content",
        offset,
        new,
    )


def test_reordered_tools(miss):
    miss(user("Hi"), tools=[tool(1), tool(2), tool(3)])
    report = miss(user("Hi"), tools=[tool(1), tool(3), tool(2)])
    assert (report["reason"], report["path"], report["offset"]) == (
        "changed",
        "tools[1]",
        json.dumps(tool(3)).index("3"),
    )
    assert "same order" in report["hint"]


@pytest.mark.parametrize(
    ("kept", "path"), [([0, 3, 4, 5], "messages[1].content"), ([0, 1, 3, 4, 5], "messages[2].content")]
)
def test_removed_messages(miss, kept, path):
    history = chat("Be brief.", "First " + prose(1), "Second " + prose(2), "Third " + prose(3), prose(4), "Go on")
    miss(history)
    report = miss([history[index] for index in kept])
    assert (report["reason"], report["path"], report["offset"]) == ("changed", path, 0)


def test_an_edited_reply_is_found_among_other_conversations(miss):
    for index in range(9):
        miss(chat(prose(0), f"Question {index}", "Yes, " + prose(index + 1), "Go on"))
    report = miss(chat(prose(0), "Question 2", "No, " + prose(3), "Go on"))
    assert (report["reason"], report["path"], report["offset"]) == ("changed", "messages[2].content", 0)


def test_quiet_for_new_conversations_new_questions_and_new_turns(miss):
    for contents in (
        [prose(0), prose(1)],
        [prose(0), prose(2)],
        [prose(0), prose(1), prose(3), prose(4)],
        [prose(0), prose(1), prose(3), prose(5)],
        [prose(0), prose(1)],
        [prose(6), "Hi"],
    ):
        assert miss(chat(*contents)) is None


@pytest.mark.slow
def test_a_date_in_the_template(qwen_folder, test_data):
    with LiveServer(qwen_folder, "--chat-template", test_data / "templates/llama-3.2-instruct.jinja") as live:
        replies = [
            live.ask(chat(prose(1), "Hi"), chat_template_kwargs={"date_string": day}) for day in ("1 May", "2 May")
        ]
    assert replies[1].cache_report["miss"]["reason"] == "template"


def test_recorded_tool_conversations_compute_the_fewest_tokens_possible(qwen, qwen_folder, test_data, salt):
    tokenizer = transformers.AutoTokenizer.from_pretrained(qwen_folder)
    tools = json.loads((test_data / "prompts/tau_airline_tools.json").read_text())
    trie, fewest, computed = {}, 0, 0
    for line in (test_data / "prompts/tau_airline.jsonl").read_text().splitlines()[:3]:
        messages = json.loads(line)["messages"]
        for end in (index for index, message in enumerate(messages) if message["role"] == "assistant"):
            node = trie
            for token_id in tokenizer.apply_chat_template(
                messages[:end], tools, add_generation_prompt=True, return_dict=False
            ):
                fewest += token_id not in node
                node = node.setdefault(token_id, {})
            computed += qwen.ask(
                messages[:end], tools=tools, cache_salt=salt, max_tokens=1
            ).usage.prompt_cache_miss_tokens
    assert fewest * 0.99 <= computed <= fewest * 1.02


# The model thinks, and spells "Hello" in two tokens that the tokenizer would merge.
SCRIPTS = {
    "reasoning": ["\n<think>Perhaps so</think>\n\nHello there, my good friend!<|im_end|>"],
    "split word": ["\n", "Hel", "lo", " there, my good friend!<|im_end|>"],
}


@pytest.mark.slow
@pytest.mark.parametrize("script", SCRIPTS)
def test_a_rewritten_reply_costs_nothing_after_a_pause(script, qwen_folder, tmp_path):
    def two_turns(live, pause):
        first = live.ask(user("Hi"), max_tokens=50)
        pause()
        history = [*user("Hi"), first.choices[0].message, *user("And then?")]
        return live.ask(history, max_tokens=0, chat_template_kwargs={"enable_thinking": False})

    folder = save_scripted_qwen3(qwen_folder, tmp_path, SCRIPTS[script], " poison")
    with LiveServer(folder, "--no-preheat") as live:
        hurried = two_turns(live, lambda: None)
    report = hurried.cache_report["miss"]
    assert (report["reason"], report["path"], report["tokens_lost"]) == ("template", "messages[1].content", 7)
    with LiveServer(folder) as live:
        paused = two_turns(live, lambda: wait_for(lambda: live.metric("preheated_tokens_total")))
    new_message = "And then?<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\n"
    assert paused.usage.prompt_cache_miss_tokens == len(
        transformers.AutoTokenizer.from_pretrained(folder).encode(new_message)
    )
    assert (paused.usage.prompt_tokens, paused.cache_report["miss"]) == (hurried.usage.prompt_tokens, None)
