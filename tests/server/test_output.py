"""From tokens to reasoning, text and tool calls, with Qwen3's tokenizer."""

import json
from itertools import cycle, islice

import pytest
import transformers
from hypothesis import given
from hypothesis import strategies as st

from preheat.chat.formats.hermes import Hermes
from preheat.chat.formats.llama3 import Llama3
from preheat.chat.formats.parts.markers import Markers
from preheat.chat.formats.parts.reply import Expectation
from preheat.chat.output import Delta
from preheat.chat.parser import OutputParser, Reading
from preheat.chat.stops import StopScanner, StopStrings
from preheat.engine.messages import Token
from preheat_model.checkpoint import Checkpoint
from preheat_model.text.template import CHATML, ChatTemplate
from preheat_model.text.tokenizer import Tokenizer
from tests.support.puppet import LIMA, OSLO, tagged

OSLO_CALL, LIMA_CALL = (("weather", f'{{"city": "{city}"}}') for city in ("Oslo", "Lima"))
BARE = '{"name": "weather", "parameters": {"city": "Oslo"}}'


@pytest.fixture(scope="module")
def parse(qwen_folder):
    tokenizer, official = Tokenizer(Checkpoint(qwen_folder)), transformers.AutoTokenizer.from_pretrained(qwen_folder)

    template = ChatTemplate(CHATML, {})
    formats = {
        "token": Hermes(template, tokenizer),
        "text": Hermes(template, tokenizer),
        "brace": Llama3(template, tokenizer),
    }
    formats["text"].markers = Markers(tokenizer, ["<think>", "</think>"])

    def run(
        *pieces,
        opener=None,
        steps=(1,),
        finish_reason="stop",
        thinking="possible",
        ends_after_one_call=False,
        **options,
    ):
        """The output and its deltas. `steps` are the numbers of tokens that arrive together."""
        tools = dict.fromkeys(["weather", "clock"] if opener else [])
        expected = Expectation(thinking, tools=tools, ends_after_one_call=ends_after_one_call)
        reading = Reading(tokenizer=tokenizer, reply_format=formats[opener or "token"], expected=expected, **options)
        parser, deltas = OutputParser(reading), []
        token_ids = [token_id for piece in pieces for token_id in official.encode(piece)]
        token_ids += [official.eos_token_id] * (finish_reason == "stop")
        tokens = iter(
            [Token(0, 0, token_id, None, None) for token_id in token_ids[:-1]]
            + [Token(0, 0, token_ids[-1], None, finish_reason)]
        )
        counts = cycle(steps)
        while not parser.output.ending:
            deltas.append(Delta(0))
            for token in islice(tokens, next(counts)):
                if not parser.output.ending:
                    parser.push(token, deltas[-1])
        return parser.output, deltas

    return run


def blocks(output):
    return [(block.name or block.kind, block.text) for block in output.blocks]


def texts(deltas):
    return ["".join(text for _, text in delta.pieces) for delta in deltas]


def test_reasoning_is_split_off_and_counted(parse):
    output, _ = parse("\n<think>\nOne\n\ntwo\n</think>\n\nThree\n")
    assert blocks(output) == [("reasoning", "One\n\ntwo"), ("text", "Three\n")]
    assert (output.num_reasoning_tokens, output.num_tokens) == (7, 12)


def test_a_template_may_open_the_reasoning(parse):
    assert blocks(parse("Hm\n</think>\n\nYes", thinking="open")[0]) == [("reasoning", "Hm"), ("text", "Yes")]


@pytest.mark.parametrize(
    "pieces", [("<", "think>a<", "/think>b"), ("Write <think>a</think>b",), (" \n",), ("<tool", "_call>", BARE)]
)
def test_tags_that_are_spelled_out_or_come_later_are_part_of_the_answer(parse, pieces):
    assert blocks(parse(*pieces, opener="token")[0]) == [("text", "".join(pieces))]


def test_stops_apply_to_the_answer_only(parse):
    output, _ = parse("<think>\nSTOP here\n</think>\n\nGo STOP on and on", stops=["STOP"])
    assert (blocks(output), output.num_tokens) == ([("reasoning", "STOP here"), ("text", "Go ")], 9)
    assert (output.ending, output.stop_string) == ("stop_string", "STOP")
    assert blocks(parse(OSLO, stops=["Oslo"], opener="token")[0]) == [OSLO_CALL]


def test_stops_wait_for_the_least_length(parse):
    assert blocks(parse("a. b. c. d", stops=["."], min_tokens=4)[0]) == [("text", "a. b. c")]


def test_a_possible_stop_is_held_back_and_a_near_miss_released(parse):
    _, deltas = parse("a one two four one two three b", stops=["one two three"])
    assert texts(deltas) == ["a", " ", "", "one two four", " ", "", ""]
    assert blocks(parse("a one two", stops=["one two three"])[0]) == [("text", "a one two")]


@pytest.mark.parametrize("opener", ["token", "text"])
@pytest.mark.parametrize(
    ("written", "expected"),
    [
        (f"Let me see.\n\n{OSLO}\n{LIMA}\n", [("text", "Let me see."), OSLO_CALL, LIMA_CALL]),
        (f"{OSLO}\nDone.", [OSLO_CALL, ("text", "Done.")]),
        (f"a << b <tool <{OSLO}", [("text", "a << b <tool <"), OSLO_CALL]),
        ('<tool_call>{"name":"clock"}</tool_call>', [("clock", "{}")]),
        (tagged("clock", "null"), [("clock", "{}")]),
        (tagged("invented", "{}"), [("invented", "{}")]),
        ('<tool_call>{"arguments": {"a": [1]}, "name": "clock"}', [("clock", '{"a":[1]}')]),
        (tagged("clock", r'"{\"a\": 1}"'), [("clock", '{"a":1}')]),
        (tagged("clock", r'{"a": "}\"</tool_call> 🦩"}'), [("clock", r'{"a": "}\"</tool_call> 🦩"}')]),
        (tagged("clock", "{}}"), [("clock", "{}")]),
        ('<tool_call>\n{"name": "clock", "arguments": {"a": 1}\n</tool_call>', [("clock", '{"a": 1}')]),
        ("Use <tool_call> tags </tool_call> ", None),
        ("<tool_call>\n{name: clock}\n</tool_call>", None),
        ('<tool_call>{"name": "\\ud800"}', None),
    ],
)
def test_tagged_calls(parse, opener, written, expected):
    output, _ = parse(written, opener=opener)
    assert blocks(output) == (expected or [("text", written)])
    assert output.ending == ("calls" if expected else "stop")


@pytest.mark.parametrize(
    ("written", "expected"),
    [
        (BARE, [OSLO_CALL]),
        (f" {BARE}; {BARE.replace('Oslo', 'Lima')}", [OSLO_CALL, LIMA_CALL]),
        ('{"type": "function", "name": "clock", "parameters": {}}', [("clock", "{}")]),
        ('{"name": "Ada", "parameters": {"age": 36}}', None),
        ('{"name": "weather", "mood": "grey"}', None),
        ('{"city": "Oslo"}\n', None),
        (f"Write {BARE}", None),
    ],
)
def test_bare_calls(parse, written, expected):
    assert blocks(parse(written, opener="brace")[0]) == (expected or [("text", written)])


def test_arguments_and_json_answers_come_as_they_are_written(parse):
    assert "".join(texts(parse(OSLO, opener="token")[1])[:-3]).startswith('{"city": "Os')
    assert texts(parse('{"city": "Oslo"}', opener="brace")[1])[:2] == ["", '{"city']


def test_one_call_can_be_the_end(parse):
    output, _ = parse(f"{OSLO}\n{LIMA}", opener="token", ends_after_one_call=True)
    assert (blocks(output), output.ending) == ([OSLO_CALL], "calls")


FRAGMENTS = st.sampled_from(
    [
        OSLO,
        LIMA,
        BARE,
        "<tool_call>",
        "</tool_call>",
        "<think>",
        "</think>",
        "\n",
        " ",
        "{",
        "}",
        '"',
        "\\",
        "<",
        "é🦩",
        "so",
        "END",
        '{"name": "clock"}',
    ]
)


@given(
    st.lists(FRAGMENTS, min_size=1, max_size=8),
    st.lists(st.integers(1, 9), min_size=1, max_size=4),
    st.sampled_from([None, "token", "text", "brace"]),
    st.sampled_from(["stop", "length"]),
)
def test_any_split_into_steps_parses_the_same(parse, pieces, steps, opener, finish_reason):
    options = {"opener": opener, "finish_reason": finish_reason, "stops": ["soEND"]}
    (expected, _), (output, deltas) = parse(*pieces, steps=[10**6], **options), parse(*pieces, steps=steps, **options)
    streamed = {}
    for block, text in (piece for delta in deltas for piece in delta.pieces):
        assert block not in list(streamed)[:-1]
        streamed[block] = streamed.get(block, "") + text
    assert [(block.name or block.kind, text) for block, text in streamed.items()] == blocks(expected) == blocks(output)
    assert [delta.ending for delta in deltas] == [None] * (len(deltas) - 1) + [expected.ending]


JSON_VALUES = st.recursive(
    st.none() | st.integers() | st.text('a"\\{}<>/\n🦩', max_size=6) | st.just("</tool_call>"),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text('a"}', max_size=2), inner, max_size=3),
)


@given(
    st.dictionaries(st.just("a") | st.just("name"), JSON_VALUES), st.integers(1, 7), st.sampled_from(["text", "brace"])
)
def test_any_arguments_come_out_as_written_however_they_are_tokenized(parse, arguments, size, opener):
    text = json.dumps(arguments, ensure_ascii=False)
    written = tagged("clock", text) if opener == "text" else f'{{"name": "clock", "parameters": {text}}}'
    pieces = [written[start : start + size] for start in range(0, len(written), size)]
    assert blocks(parse(*pieces, opener=opener)[0]) == [("clock", text)]


@given(st.lists(st.text("ab", max_size=4)), st.lists(st.text("ab", min_size=1, max_size=5), max_size=3))
def test_any_split_of_the_text_stops_at_the_same_place(pieces, stops):
    text, scanner, passed = "".join(pieces), StopScanner(StopStrings(stops)), ""
    for piece in pieces:
        passed += "" if scanner.found else scanner.push(piece)
    cuts = (
        text[: end - len(stop)]
        for end in range(len(text) + 1)
        for stop in sorted(stops, key=len)[::-1]
        if text[:end].endswith(stop)
    )
    assert passed + scanner.release() == next(cuts, text)
