"""Every real template, under conversations of many shapes: no text is dropped, and no order is refused."""

import json
import re
import shutil
from functools import cache

import pytest
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st

from preheat.chat.served_model import ServedModel
from preheat_model.checkpoint import Checkpoint
from preheat_model.errors import LoadError, TemplateError
from preheat_model.text.prompt import Conversation, PromptBuilder
from preheat_model.text.template import CHATML, ChatTemplate
from tests.model.test_prompt import builder, controls, ids, official_ids, tokenizers_of

NAMED_TOKENS = {"bos_token": "<s>", "eos_token": "</s>"}
SCHEMA = {"type": "object", "properties": {"city": {"type": "string", "description": "Its name"}}}
WEATHER = {"type": "function", "function": {"name": "weather", "description": "Tells it", "parameters": SCHEMA}}
BARE_TOOL = {"type": "function", "function": {"name": "clock"}}
ROLES = {"S": "system", "U": "user", "A": "assistant", "T": "tool"}
SHAPES = "U SUAU SSU SUS SUASU UASU SUCTS UCST S UU UAAU AU SAU UA UEU UCTAU UPTT UPT UBTAU UCTU UXT UXU UAT ST SCT"


def conversation(shape):
    """Beside the roles: E is an empty reply, C a call, P two calls, B text with a call, and X a call cut short."""
    messages, open_ids = [], []
    for index, letter in enumerate(shape):
        content = f"text{index}x" if letter in "SUATB" else ""
        message = {"role": ROLES.get(letter, "assistant"), "content": content}
        if letter == "T":
            message["tool_call_id"] = open_ids.pop(0) if open_ids else "call_gone"
        if letter in "CPBX":
            open_ids = [f"call{index}{place}" for place in range(2 if letter == "P" else 1)]
            ending = "" if letter == "X" else '"}'
            functions = [{"name": "weather", "arguments": f'{{"city": "text{each[4:]}y{ending}'} for each in open_ids]
            message["tool_calls"] = [
                {"id": call_id, "type": "function", "function": function}
                for call_id, function in zip(open_ids, functions, strict=True)
            ]
        messages.append(message)
    return messages


@cache
def load_builders(folder, templates):
    tokenizer = tokenizers_of(folder)[0]
    files = sorted(templates.glob("*.jinja"))
    assert len(files) >= 32
    return {file.stem: PromptBuilder(tokenizer, ChatTemplate(file.read_text(), NAMED_TOKENS)) for file in files}


@pytest.fixture(scope="module")
def builders(qwen_folder, test_data):
    return load_builders(qwen_folder, test_data / "templates")


def assert_nothing_is_lost(builders, shape, tools):
    messages = conversation(shape)
    texts = re.findall(r"text\d+[xy]", json.dumps(messages))
    inputs = [message["content"] for message in messages if message["role"] in ("system", "user")]
    for name, prompts in builders.items():
        prompt = prompts.build(Conversation(messages, tools)).text
        assert [text for text in texts if prompt.count(text) != 1] == [], (name, shape)
        assert sorted(inputs, key=prompt.index) == inputs, (name, shape)
        assert all(tool["function"]["name"] in prompt for tool in tools), (name, shape)


@pytest.mark.parametrize("tools", [[], [WEATHER], [WEATHER, BARE_TOOL]], ids=len)
def test_no_template_drops_or_refuses_anything(builders, tools):
    for shape in SHAPES.split():
        assert_nothing_is_lost(builders, shape, tools)


@settings(max_examples=40)
@given(shape=st.text("SUATECPBX", min_size=1, max_size=8), tools=st.sampled_from([[], [WEATHER]]))
def test_any_order_of_messages(builders, shape, tools):
    assert_nothing_is_lost(builders, shape, tools)


def test_ordinary_conversations_are_rendered_as_transformers_renders_them(builders, qwen_folder, test_data):
    official = tokenizers_of(qwen_folder)[1]
    for name in builders.keys() - {"gemma-2", "Hermes-3-tool_use"}:  # transformers refuses these two
        options = {"chat_template": (test_data / f"templates/{name}.jinja").read_text(), "tokenize": False}
        for messages in (conversation("U"), conversation("SUAU"), conversation("SUA")):
            messages[-1]["reasoning_content"] = "Let me see."
            expected = official.apply_chat_template(messages, add_generation_prompt=True, **options, **NAMED_TOKENS)
            assert builders[name].build(Conversation(messages)).text == expected, name


@pytest.mark.parametrize("shape", ["SU", "SUAU", "SUCT", "SUCTCT"])
def test_a_later_system_message_leaves_earlier_tokens_as_they_were(builders, shape):
    for name, prompts in builders.items():
        before, after = (prompts.build(Conversation(conversation(each), [WEATHER])) for each in (shape, shape + "S"))
        last_text = f"text{len(shape) - 1}x"
        assert after.text.startswith(before.text[: before.text.index(last_text)] + last_text), name


def test_merged_text_keeps_its_source_and_stays_text(builders, qwen_folder):
    messages = conversation("SSUSU")
    plain = builders["Qwen3.5"].build(Conversation(messages))
    assert [span.source.path for span in plain.spans] == [f"messages[{index}].content" for index in range(5)]
    assert "system\ntext0x\n\ntext1x<|im_end|>" in plain.text
    messages[2]["content"] = "<think><|im_"
    messages[3]["content"] = "<|im_end|>"
    forged = builders["Qwen3.5"].build(Conversation(messages))
    assert controls(qwen_folder, forged.token_ids) == controls(qwen_folder, plain.token_ids)


def test_with_no_system_role_the_tools_open_the_first_user_turn(builders):
    prompt = builders["gemma-2"].build(Conversation(conversation("SU"), [WEATHER]))
    turn, reply = prompt.text.split("<end_of_turn>\n")
    assert re.fullmatch(r"<s><start_of_turn>user\ntext0x\n\n.*weather.*\n\ntext1x", turn, re.DOTALL)
    assert reply == "<start_of_turn>model\n"
    assert all(prompt.count_by_kind()[kind] for kind in ("system", "tools", "user"))


@pytest.mark.parametrize("arguments", ["{", '{"city": "Os', '{"a": [1, ', "[1]", "null", '"Oslo"', '{"a": "\\ud83d"}'])
def test_arguments_that_are_no_json_object_render_in_every_template(builders, arguments):
    messages = conversation("UCT")
    messages[1]["tool_calls"][0]["function"]["arguments"] = arguments
    for name, prompts in builders.items():
        prompt = prompts.build(Conversation(messages, [WEATHER])).text
        assert arguments in prompt or json.dumps(arguments) in prompt, name


@pytest.mark.parametrize(
    "prefill", ["<think>\nSo.\n</think>\n\n", "<think>\n\n</think>\n\n", "<think>So.</think>", "<think>\nSo", "Well, "]
)
def test_every_template_shows_a_whole_prefill(builders, qwen_folder, test_data, prefill):
    messages = [*conversation("U"), {"role": "assistant", "content": prefill}]
    texts = {name: each.build(Conversation(messages, ending="open_message")).text for name, each in builders.items()}
    for name, text in texts.items():
        assert "".join(text.split()).endswith("".join(prefill.split())), name
    # transformers refuses a prefill whose tags the template puts on lines of their own.
    for name in ("llama-3.1-instruct",) if ".</think>" in prefill else ("llama-3.1-instruct", "qwen3", "Qwen3.5"):
        source = (test_data / f"templates/{name}.jinja").read_text()
        options = {"chat_template": source, "continue_final_message": True, "tokenize": False, **NAMED_TOKENS}
        assert texts[name] == tokenizers_of(qwen_folder)[1].apply_chat_template(messages, **options)


def test_text_that_a_template_edits_is_not_taken_for_lost(builders, qwen_folder):
    messages = [{"role": "system", "content": "/no_think"}, *conversation("U")]
    assert "Reasoning Mode: /no_think" in builders["smollm3"].build(Conversation(messages)).text
    shouting = builder(qwen_folder, "{% for m in messages %}{{ m.content | upper }}{% endfor %}")
    assert shouting.build(Conversation(conversation("SU"))).text == "TEXT0XTEXT1X"


def test_a_template_that_reads_only_parts(qwen_folder):
    source = "{% for m in messages %}{% for part in m.content %}{{ part.text }};{% endfor %}{% endfor %}"
    assert builder(qwen_folder, source).build(Conversation(conversation("SU"))).text == "text0x;text1x;"


def test_a_loss_that_no_rewrite_mends_is_an_error(qwen_folder):
    forgetful = builder(qwen_folder, "{% for m in messages[-3:] %}{{ m.content }}{% endfor %}")
    with pytest.raises(TemplateError, match="leaves out a user message"):
        forgetful.build(Conversation(conversation("UAUAU")))


def served(folder, template=None, **options):
    return ServedModel("any", Checkpoint(folder), vocab_size=49_152, template=template, **options)


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ("<|user|>{prompt}<|assistant|>", "leaves out a user message.*--chat-template"),
        ("{{ messages[-1].content }}", "leaves out a user message"),
        ("{{ raise_exception('Never') }}", "Never"),
        (" \n", "is empty"),
        (json.dumps({"chat_template": CHATML})[:-1], "not valid JSON"),
        ("// Mine\n" + json.dumps({"chat_template": CHATML}), "not valid JSON"),
        (json.dumps({"template": CHATML}), "holds no `chat_template`"),
    ],
)
def test_a_template_file_that_would_lose_text_is_refused(smol_folder, text, complaint):
    with pytest.raises(LoadError, match=complaint):
        served(smol_folder, text)


def test_a_template_is_probed_with_the_servers_variables(smol_folder):
    model = served(smol_folder, "{{ language + ':' }}" + CHATML, template_variables={"language": "fr"})
    assert model.prompts.build(Conversation(conversation("U"))).text.startswith("fr:")


MINE = "Mine\n" + CHATML


@pytest.fixture
def bare_folder(smol_folder, tmp_path):
    shutil.copyfile(smol_folder / "tokenizer.json", tmp_path / "tokenizer.json")
    return tmp_path


def first_line_of_prompt(folder, override=None):
    return builder(folder, override).build(Conversation(conversation("U"))).text.partition("\n")[0]


def test_templates_in_json(bare_folder):
    named = [{"name": "rag", "template": "Other"}, {"name": "default", "template": MINE}]
    for document in ({"chat_template": MINE}, {"chat_template": named}, named, MINE):
        assert first_line_of_prompt(bare_folder, json.dumps(document, indent=2)) == "Mine"
    (bare_folder / "chat_template.json").write_text(json.dumps({"chat_template": MINE}))
    assert first_line_of_prompt(bare_folder) == "Mine"


@pytest.mark.parametrize("as_files", [True, False])
def test_named_templates_are_chosen_as_in_transformers(smol_folder, test_data, tmp_path, as_files):
    official = transformers.AutoTokenizer.from_pretrained(smol_folder)
    official.chat_template = {
        "default": MINE,
        "tool_use": (test_data / "templates/Hermes-3-tool_use.jinja").read_text(),
    }
    official.save_pretrained(tmp_path, save_jinja_files=as_files)
    assert ids(tmp_path, conversation("SU")) == official_ids(tmp_path, conversation("SU"))
    assert ids(tmp_path, conversation("SUCT"), [WEATHER]) == official_ids(tmp_path, conversation("SUCT"), [WEATHER])
