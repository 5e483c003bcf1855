"""From tokens to reasoning and answer, with Qwen3's tokenizer."""

import pytest
import transformers
from hypothesis import given
from hypothesis import strategies as st

from preheat.chat.output import Delta, OutputParser, StopScanner
from preheat.engine.messages import Token
from preheat_model.checkpoint import Checkpoint
from preheat_model.text.tokenizer import Tokenizer


@pytest.fixture(scope="module")
def parse(qwen_folder):
    tokenizer, official = Tokenizer(Checkpoint(qwen_folder)), transformers.AutoTokenizer.from_pretrained(qwen_folder)

    def run(*pieces, stops=(), starts_in_reasoning=False):
        parser, deltas = OutputParser(tokenizer, stops, starts_in_reasoning=starts_in_reasoning), []
        token_ids = [token_id for piece in pieces for token_id in official.encode(piece)]
        while not parser.is_finished:
            deltas.append(Delta(0))
            parser.push(Token(0, 0, token_ids.pop(0), None, None if token_ids else "length"), deltas[-1])
        return "".join(delta.reasoning for delta in deltas), [delta.content for delta in deltas], parser

    return run


def test_reasoning_is_split_off_and_counted(parse):
    reasoning, content, parser = parse("<think>\nOne\n\ntwo\n</think>\n\nThree\n")
    assert (reasoning, "".join(content)) == ("One\n\ntwo", "Three\n")
    assert (parser.num_reasoning_tokens, parser.num_tokens) == (7, 10)


def test_a_template_may_open_the_reasoning(parse):
    reasoning, content, _ = parse("Hm\n</think>\n\nYes", starts_in_reasoning=True)
    assert (reasoning, "".join(content)) == ("Hm", "Yes")


@pytest.mark.parametrize("pieces", [("<", "think>a<", "/think>b"), ("Write <think>a</think>b",)])
def test_tags_that_are_spelled_out_or_come_later_are_part_of_the_answer(parse, pieces):
    reasoning, content, _ = parse(*pieces)
    assert (reasoning, "".join(content)) == ("", "".join(pieces))


def test_stops_apply_to_the_answer_only(parse):
    reasoning, content, parser = parse("<think>\nSTOP here\n</think>\n\nGo STOP on and on", stops=["STOP"])
    assert (reasoning, "".join(content), parser.num_tokens) == ("STOP here", "Go ", 9)


def test_a_possible_stop_is_held_back_and_a_near_miss_released(parse):
    _, content, _ = parse("a one two four one two three b", stops=["one two three"])
    assert content == ["a", " ", "", "one two four", " ", "", ""]
    assert "".join(parse("a one two", stops=["one two three"])[1]) == "a one two"


@given(st.lists(st.text("ab", max_size=4)), st.lists(st.text("ab", min_size=1, max_size=5), max_size=3))
def test_any_split_of_the_text_stops_at_the_same_place(pieces, stops):
    text, scanner, passed = "".join(pieces), StopScanner(stops), ""
    for piece in pieces:
        passed += "" if scanner.has_stopped else scanner.push(piece)
    cuts = (
        text[: end - len(stop)]
        for end in range(len(text) + 1)
        for stop in sorted(stops, key=len)[::-1]
        if text[:end].endswith(stop)
    )
    assert passed + scanner.held == next(cuts, text)
