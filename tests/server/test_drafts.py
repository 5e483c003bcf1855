"""Drafts change no bit of a real model's output."""

import pytest

from tests.support.checkpoints import SMOL
from tests.support.live import LiveServer, answer

CODE = """def area(width, height):
    return width * height

def volume(width, height, depth):
    return area(width, height) * depth
"""
TASK = f"Repeat this code exactly:\n{CODE}"


@pytest.fixture(scope="module")
def undrafted():
    with LiveServer(SMOL, "--no-speculation", "--cache-device", "64MiB") as live:
        yield live
        assert live.metric("drafted_tokens_total") == 0


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"temperature": 0.7, "seed": 1, "top_p": 0.9, "n": 2},
        {"temperature": 0.5, "seed": 2, "repetition_penalty": 1.1, "frequency_penalty": 0.2, "dry_multiplier": 0.3},
        {"guided_json": {"type": "array", "minItems": 9, "items": {"enum": ["the first option", "the second one"]}}},
        {"stop": "depth)", "min_tokens": 5},
    ],
    ids=str,
)
def test_the_output_is_the_same(server, undrafted, salt, options):
    options = {"max_tokens": 48, "logprobs": True, "top_logprobs": 2, "cache_salt": salt} | options
    expected, before = undrafted.ask(TASK, **options), server.metric("accepted_draft_tokens_total")
    for _ in range(2):  # the second time, the first reply is a source of drafts
        reply = server.ask(TASK, **options)
        assert (answer(reply), reply.usage.completion_tokens) == (answer(expected), expected.usage.completion_tokens)
    assert server.metric("accepted_draft_tokens_total") > before


def test_a_prediction_is_used_and_changes_neither_reply_nor_bill(server, undrafted, salt):
    plain = undrafted.ask("Describe rain.", max_tokens=40, cache_salt=salt)
    prediction = {"type": "content", "content": plain.choices[0].message.content}
    reply = server.ask("Describe rain.", max_tokens=40, cache_salt=salt, prediction=prediction)
    assert (answer(reply), reply.usage.cost) == (answer(plain), plain.usage.cost)
    assert reply.usage.completion_tokens_details.accepted_prediction_tokens > 0
