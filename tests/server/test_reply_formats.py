"""Every reply format, against its real template. No model runs."""

import json
import random
from array import array
from functools import cache

import jsonschema
import numpy as np
import pytest

from preheat.chat.formats.detection import detect_format
from preheat.chat.request import Display, Format, ToolUse
from preheat.errors import RequestError
from preheat_model.text.template import ChatTemplate
from tests.support.readers import USER, Reader, blocks, tool
from tests.support.reply_families import FAMILIES

PLACE = {"type": "object", "properties": {"at": {"type": "array", "items": {"type": "number"}}}, "required": ["at"]}
PROPERTIES = {
    "code": {"type": "string"},
    "count": {"type": "integer", "minimum": 0},
    "day": {"type": "string", "format": "date"},
    "dry": {"type": "boolean"},
    "empty": {"type": "string"},
    "limit": {"anyOf": [{"type": "integer"}, {"type": "null"}]},
    "mode": {"type": "string", "enum": ["true", "fast"]},
    "place": {"$ref": "#/$defs/place"},
    "tags": {"type": "array", "items": {"type": "string", "maxLength": 8}},
    "zip": {"type": "string", "pattern": r"^\d{4}$"},
}
ARGUMENTS = {
    "code": '\n    if a < b:\n\treturn {"é🦩": "\\n", \'k\': [1]}  \n',
    "count": 12,
    "day": "2028-02-29",
    "dry": False,
    "empty": "",
    "limit": None,
    "mode": "true",
    "place": {"at": [59.9, -1e-05]},
    "tags": ["a, b", "}", ""],
    "zip": "1050",
}
CALLS = [("edit", ARGUMENTS), ("edit_all", {})]
REQUIRED = ToolUse("required")


def tools(strict=False):
    keywords = {"required": list(PROPERTIES), "$defs": {"place": PLACE | {"additionalProperties": False}}}
    return [tool("edit", PROPERTIES, strict=strict, **keywords), tool("edit_all", {}, strict=strict)]


@pytest.fixture(scope="module")
def readers(smol_folder, test_data, tmp_path_factory):
    @cache
    def reader_for(name):
        return Reader(FAMILIES[name], smol_folder, test_data / "templates", tmp_path_factory.mktemp("family"))

    return reader_for


@pytest.fixture(params=FAMILIES)
def reader(request, readers):
    return readers(request.param)


def example(reader, offered):
    """A reply's tokens, and the blocks that it holds."""
    calls = CALLS[:1] if reader.family.calls_once else CALLS
    reasoning = "One.\n\nTwo." if reader.family.reasons else ""
    return reader.written(offered, calls, reasoning), [("reasoning", reasoning)] * bool(reasoning) + calls


def test_what_the_template_renders_is_read_accepted_and_rendered_again(reader):
    assert type(reader.model.reply_format).__name__ == reader.family.reply_format
    written, expected = example(reader, tools(strict=True))
    strict = reader.prepare(tools(strict=True))
    grammars = [reader.prepare(tools(), tool_use=REQUIRED), strict]
    for token_ids in (reader.spell(written), written):
        for prepared in (*grammars, reader.prepare(tools())):
            output, streamed = reader.read(prepared, token_ids)
            assert (blocks(output), output.ending) == (expected, "calls")
            assert "".join(streamed) == "".join(block.text for block in output.blocks)
            assert max(map(len, streamed)) < 32
    assert all(reader.accepts(prepared, written) for prepared in grammars)

    message = output.as_message(with_reasoning=True)
    if reader.family.reply_format == "MistralList":  # An id follows its arguments, too late for a stream to carry it.
        for index, call in enumerate(message["tool_calls"]):
            call["id"] = f"a1b2c3d4{index}"
    results = [{"role": "tool", "content": "Done.", "tool_call_id": call["id"]} for call in message["tool_calls"]]
    next_prompt = reader.prepare(tools(strict=True), [USER, message, *results]).prompt
    computed = reader.encode(strict.prompt.text + reader.official.decode(written))
    assert next_prompt.token_ids[: len(computed)].tolist() == computed


def test_a_strict_grammar_refuses_what_the_schema_does(reader):
    prepared = reader.prepare(tools(strict=True), tool_use=REQUIRED)
    for wrong in ({"count": -1}, {"day": "2027-02-30"}, {"mode": "slow"}, {"zip": "10500"}, {"x": 1}):
        written = reader.written(tools(), [("edit", ARGUMENTS | wrong)], "So." * reader.family.reasons)
        assert not reader.accepts(prepared, written), wrong


def test_any_path_through_a_strict_grammar_is_read_as_a_valid_call(reader):
    offered = tools(strict=True)[:1]
    prepared = reader.prepare(offered, tool_use=ToolUse("required", is_parallel=False))
    short = [token_id for text, token_id in reader.official.get_vocab().items() if len(text) == 1]
    draws = random.Random(0)
    guide = reader.written(offered, CALLS[:1], "So." * reader.family.reasons)
    markers = list(reader.model.reply_format.markers.by_id)
    for _ in range(2):
        matcher = reader.matcher(prepared)
        output = array("i", guide[:12])
        while True:
            assert len(output) < 10_000
            mask = np.unpackbits(matcher.mask_after(output), bitorder="little")
            if mask[max(prepared.job.stop_token_ids)]:
                break
            # A walk of single characters would hardly ever spell a closing tag.
            start = draws.randrange(len(guide))
            run = array("i", guide[start : start + 12])
            if count := matcher.count_allowed(output, run):
                output += run[:count]
            else:
                allowed = [each for each in sorted(short) + markers if mask[each]]
                output.append(draws.choice(allowed or np.flatnonzero(mask).tolist()))
        *_, (name, arguments) = blocks(reader.read(prepared, output)[0])
        assert name == "edit"
        jsonschema.validate(arguments, offered[0]["function"]["parameters"], format_checker=jsonschema.FormatChecker())


def test_a_reply_that_is_cut_anywhere_holds_a_part_of_the_whole(reader):
    written, _ = example(reader, tools())
    prepared = reader.prepare(tools(), tool_use=REQUIRED)
    whole, _ = reader.read(prepared, written)
    for end in range(1, len(written)):
        output, _ = reader.read(prepared, written[:end], "length")
        assert output.ending == "context"
        assert [block.name for block in output.calls] == [block.name for block in whole.calls][: len(output.calls)]
        assert output.joined("text") == ""
        if output.calls and output.calls[0].text != whole.calls[0].text:
            with pytest.raises(json.JSONDecodeError):
                json.loads(output.calls[0].text)


def test_any_jumble_of_a_replys_tokens_can_be_read(reader):
    written, _ = example(reader, tools())
    markers = list(reader.model.reply_format.markers.by_id)
    stops = [reader.official.decode(token_id) + "never" for token_id in markers]
    preparations = [reader.prepare(tools(), stop=stops), reader.prepare(display=Display(reasoning="inline"))]
    draws = random.Random(0)
    for _ in range(150):
        token_ids = []
        for _ in range(4):
            start = draws.choice([0, draws.randrange(len(written))])
            token_ids += written[start : start + draws.randrange(30)] + draws.sample(markers, min(len(markers), 1))
        for prepared in preparations:
            output, streamed = reader.read(prepared, token_ids)
            assert "".join(streamed) == "".join(block.text for block in output.blocks)


def test_each_real_template_gets_its_format(readers, test_data):
    tokenizer = readers("qwen3").model.tokenizer
    by_prefix = {
        "QwenCoder": ("Qwen3-Coder", "Qwen3.", "Nemotron"),
        "Gemma4": ("gemma-4",),
        "Harmony": ("gpt-oss",),
        "Glimmer": ("Muse",),
        "Mistral": ("Mistral", "Ministral", "Devstral"),
        "Granite3": ("granite-3",),
        "Phi4": ("Phi",),
        "SmolLM3": ("smollm3",),
        "Llama3": ("llama",),
    }
    for file in (test_data / "templates").glob("*.jinja"):
        template = ChatTemplate(file.read_text(), {"bos_token": "<s>", "eos_token": "</s>"})
        expected = next((name for name, prefixes in by_prefix.items() if file.stem.startswith(prefixes)), "Hermes")
        assert type(detect_format(template, tokenizer, None)).__name__ == expected, file.stem


@pytest.mark.parametrize(
    ("name", "endings"),
    [
        ("gemma-4-31B", "<eos> <turn|> <|tool_response>"),
        ("gpt-oss", "<|return|> <|call|>"),
        ("Muse-Glimmer", "<|end_of_text|> <|eot|>"),
        ("Phi-4-mini", "<|endoftext|> <|end|>"),
        ("SmolLM3-3B", "<|im_end|> <|im_start|>"),
    ],
)
def test_a_turn_ends_at_tokens_that_the_checkpoint_does_not_list(readers, name, endings):
    assert readers(name).model.stop_token_ids == set(readers(name).encode(*endings.split()))


NEXT = "<|end|><|start|>assistant"
ANSWERS = {
    "Qwen3.5": "Why\n</think>\n\n%s",
    "gemma-4-31B": "<|channel>thought\nWhy\n<channel|>%s",
    "gpt-oss": f"<|channel|>analysis<|message|>Why{NEXT}<|channel|>final<|message|>%s",
    "Muse-Glimmer": " to=self<|message|>Why<|eom|><|start|>assistant to=user<|message|>%s",
    "Ministral-3-Reasoning": "[THINK]Why[/THINK]%s",
    "granite-3.3": "<think>Why</think>%s",
    "SmolLM3-3B": "<think>\nWhy</think>\n%s",
}


@pytest.mark.parametrize("name", ANSWERS)
def test_reasoning_before_an_answer(readers, name):
    reader = readers(name)
    written = reader.encode(ANSWERS[name] % "Yes")
    for token_ids in (written, reader.spell(written)):
        output, _ = reader.read(reader.prepare(), token_ids)
        assert blocks(output) == [("reasoning", "Why"), ("text", "Yes")]
        assert 0 < output.num_reasoning_tokens < len(token_ids)
    inline = reader.read(reader.prepare(display=Display(reasoning="inline")), written)[0]
    assert [block.kind for block in inline.blocks] == ["text"]
    assert inline.joined("text").startswith(ANSWERS[name].partition("Why")[0] + "Why")

    choice = Format("choice", ["Yes"], "guided_choice")
    for prepared in (reader.prepare(answer_format=choice), reader.prepare(tools(), answer_format=choice)):
        assert reader.accepts(prepared, written)
        assert not reader.accepts(prepared, reader.encode(ANSWERS[name] % "No"))
    assert reader.accepts(reader.prepare(tools(strict=True)), written)
    assert not reader.accepts(reader.prepare(tools(), tool_use=REQUIRED), written)


@pytest.mark.parametrize("name", ANSWERS)
def test_a_budget_closes_reasoning_that_is_still_open(readers, name):
    reader = readers(name)
    prepared = reader.prepare(thinking_budget=5)

    def generate(text):
        output = []
        for token_id in reader.encode(text):
            while (forced := prepared.job.thinking_budget.forced_at(len(output), output, 0)) is not None:
                output.append(forced)
            output.append(token_id)
        return output

    reasoning = reader.read(prepared, generate(ANSWERS[name].replace("Why", "a" + " a" * 20) % "Yes"))[0].blocks[0]
    assert (reasoning.kind, reasoning.text) == ("reasoning", "a a a a a" + "\n" * (name == "SmolLM3-3B"))
    brief = ANSWERS[name].replace("Why", "a.") % ("Yes" + " a" * 20)
    assert generate(brief) == reader.encode(brief)


@pytest.mark.parametrize("name", ANSWERS)
def test_a_continued_message_goes_on_as_text(readers, name):
    reader = readers(name)
    prepared = reader.prepare(messages=[USER, {"role": "assistant", "content": "It is"}], ending="open_message")
    assert blocks(reader.read(prepared, reader.encode(" to=be."))[0]) == [("text", " to=be.")]


def parameter(key, value):
    return f"<parameter={key}>\n{value}\n</parameter>\n"


def function(*parameters):
    return f"<function=edit>\n{''.join(parameters)}</function>"


EDIT = ("edit", {"count": 1})
JSON_CALL = '{"name": "edit", "arguments": {"count": 1}}'
HTML = "a\n</parameter>\nb</parameter>. </tool_call><parameter=c>"


@pytest.mark.parametrize(
    ("name", "written", "expected"),
    [
        ("Qwen3-Coder", f"See.\n\n{function(parameter('count', ' 1 '))}\n</tool_call>", [("text", "See."), EDIT]),
        ("Qwen3-Coder", function(parameter("code", HTML)), [("edit", {"code": HTML})]),
        (
            "Qwen3-Coder",
            function(parameter("dry", "true"), parameter("zip", "null")),
            [("edit", {"dry": True, "zip": "null"})],
        ),
        (
            "Qwen3-Coder",
            function(parameter("count", "NaN"), parameter("new", "[1]")),
            [("edit", {"count": "NaN", "new": [1]})],
        ),
        ("Qwen3-Coder", "<tool_call><function=edit><parameter=count>1</parameter></tool_call>", [EDIT]),
        ("Qwen3-Coder", "Use <tool_call> or <function=other> tags ", None),
        ("gemma-4-31B", "See.<|tool_call>call:edit{ count: 1 }<tool_call|>", [("text", "See."), EDIT]),
        ("gemma-4-31B", '<|tool_call>call:edit{<|"|>a b<|"|>:{c d:fast}}', [("edit", {"a b": {"c d": "fast"}})]),
        ("gemma-4-31B", "<|tool_call>no call", None),
        ("gpt-oss", '<|channel|>commentary to=functions.edit <|constrain|>json<|message|>{"count": 1}', [EDIT]),
        (
            "gpt-oss",
            f'<|channel|>commentary<|message|>See.{NEXT}<|channel|>analysis to=functions.edit<|message|>{{"count":1}}',
            [("text", "See."), EDIT],
        ),
        ("gpt-oss", "No header", None),
        ("Muse-Glimmer", " to=edit<|message|>No call", [("text", "No call")]),
        ("Ministral-3-Reasoning", 'See.[TOOL_CALLS]edit{"count": 1}', [("text", "See."), EDIT]),
        ("granite-3.3", "<think>Why</think>\n<response>Yes</response>", [("reasoning", "Why"), ("text", "Yes")]),
        ("granite-3.3", f"<tool_call>[{JSON_CALL},\n{JSON_CALL}]", [EDIT, EDIT]),
        ("granite-3.3", f"[\n  {JSON_CALL}\n]", [EDIT]),
        ("granite-3.3", '[{"name": "Ada", "arguments": {}}]', None),
        ("Phi-4-mini", "[A link](a) and [1, 2]\n", None),
    ],
)
def test_what_models_write_beside_their_templates(readers, name, written, expected):
    reader = readers(name)
    token_ids = reader.encode(written)
    for each in (token_ids, reader.spell(token_ids)):
        assert blocks(reader.read(reader.prepare(tools()), each)[0]) == (expected or [("text", written)])


@pytest.mark.parametrize(
    ("name", "written"),
    [
        ("Qwen3-Coder", "See.\n<function=%s>\n</function>\n</tool_call>"),
        ("granite-3.3", 'See.<tool_call>[{"name": "%s", "arguments": {}}]'),
        ("granite-3.3", '[{"name": "%s", "arguments": {}}]'),
    ],
)
def test_a_call_with_another_opening_follows_a_strict_grammar_too(readers, name, written):
    reader = readers(name)
    prepared = reader.prepare(tools(strict=True))
    assert reader.accepts(prepared, reader.encode(written % "edit_all"))
    assert not reader.accepts(prepared, reader.encode(written % "edit"))


def test_granite_gets_back_a_call_whose_name_came_last(readers):
    reader = readers("granite-3.1-1b-a400m-instruct")
    written = '<tool_call>[{"arguments": {"code": "Oslo", "count": 2}, "name": "edit"}]'
    prepared = reader.prepare(tools())
    message = reader.read(prepared, reader.encode(written))[0].as_message(with_reasoning=True)
    assert message["tool_calls"][0]["function"]["name"] == "edit"
    assert reader.prepare(tools(), [USER, message]).prompt.text.startswith(prepared.prompt.text + written)


def test_no_call_can_begin_when_calls_are_forbidden(reader):
    written, _ = example(reader, tools())
    prepared = reader.prepare(tools(), tool_use=ToolUse("none"))
    if prepared.job.grammar:
        assert not reader.accepts(prepared, written)
    elif set(written) & reader.model.reply_format.markers.by_id.keys():
        assert prepared.job.banned_token_ids.intersection(written)
    assert not reader.read(prepared, written)[0].calls


def test_a_schema_that_a_notation_cannot_follow_is_refused_or_relaxed(readers):
    reader = readers("gemma-4-31B")
    pair = {"pair": {"type": "array", "prefixItems": [{"type": "string"}]}}
    with pytest.raises(RequestError, match=r"tools\[0\] cannot be enforced.*prefixItems"):
        reader.prepare([tool("edit", pair, strict=True)])
    assert reader.prepare([tool("edit", pair)], tool_use=REQUIRED).reading.relaxations == [("tools[0]", "#")]


def test_markers_in_a_reply_that_is_sent_back_stay_text(reader):
    def special_ids(text):
        call = {
            "id": "call_1",
            "type": "function",
            "function": {"name": "edit", "arguments": json.dumps({"code": text})},
        }
        reply = {"role": "assistant", "content": "", "reasoning_content": text, "tool_calls": [call]}
        prompt = reader.prepare(
            tools(), [USER, reply, {"role": "tool", "content": text, "tool_call_id": "call_1"}]
        ).prompt
        return [token_id for token_id in prompt.token_ids if token_id in reader.model.tokenizer.special_ids]

    special = [text for text, control in reader.model.tokenizer.controls.items() if control.is_special]
    assert special_ids(" ".join(special[:24])) == special_ids("plain")
