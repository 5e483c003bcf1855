"""Qwen3's real tokenizer, template and defaults on a live server. The weights are random."""

import openai
import pytest

from tests.support.checkpoints import save_scripted_qwen3
from tests.support.live import LiveServer, cached, streamed_text, user

IM_END = "151645"
CALL = {"id": "1", "type": "function", "function": {"name": "look", "arguments": "{}"}}
RESULT = {"role": "tool", "tool_call_id": "1", "content": "Nothing"}


@pytest.fixture(scope="module")
def qwen(qwen_folder):
    with LiveServer(qwen_folder, "--model-name", "qwen", "--template-kwargs", '{"enable_thinking": false}') as live:
        yield live


@pytest.fixture(scope="module")
def scripted(qwen_folder, tmp_path_factory):
    script = ["\n<think>Perhaps STOP now</think>\n\nHello 🦩 there!<|im_end|>"]
    with LiveServer(save_scripted_qwen3(qwen_folder, tmp_path_factory.mktemp("scripted"), script, " poison")) as live:
        yield live


def test_reasoning_is_split_from_the_answer(scripted):
    reply = scripted.ask("Hi", max_tokens=50, stop="STOP")
    message = reply.choices[0].message
    assert (message.reasoning_content, message.content) == ("Perhaps STOP now", "Hello 🦩 there!")
    assert reply.usage.completion_tokens_details.reasoning_tokens == 5
    deltas = [chunk.choices[0].delta for chunk in scripted.ask("Hi", max_tokens=50, stream=True)]
    assert "".join(getattr(delta, "reasoning_content", "") for delta in deltas) == "Perhaps STOP now"


def test_a_stream_cut_inside_an_emoji_equals_the_whole_reply(scripted):
    texts = [scripted.ask("Hi", max_tokens=count).choices[0].message.content for count in range(6, 13)]
    assert [streamed_text(scripted.ask("Hi", max_tokens=count, stream=True)) for count in range(6, 13)] == texts
    assert {"Hello \ufffd", "Hello 🦩"} <= set(texts)


def test_a_prefill_that_yields_nan_fails_alone_and_is_not_cached(scripted, salt):
    for _ in range(2):
        with pytest.raises(openai.InternalServerError, match="not a finite number"):
            scripted.ask("Some words poison", cache_salt=salt)
    with pytest.raises(openai.APIError, match="not a finite number"):
        list(scripted.ask("A poison", stream=True, cache_salt=salt))
    healthy = scripted.ask("Some words", max_tokens=50, cache_salt=salt)
    assert (cached(healthy), healthy.choices[0].message.content) == (0, "Hello 🦩 there!")
    assert scripted.metric("worker_restarts_total") == 0


def test_thinking_follows_the_servers_default_and_the_request(qwen):
    off, on = qwen.ask("Hi"), qwen.ask("Hi", chat_template_kwargs={"enable_thinking": True})
    assert off.model == "qwen"
    assert off.usage.prompt_tokens == on.usage.prompt_tokens + 4  # an empty pair of tags


def test_sampling_defaults_and_stop_tokens_come_from_the_checkpoint(qwen):
    def text(**options):
        return qwen.ask("Hi", seed=1, **options).choices[0].message.content

    assert text(temperature=None) == text(temperature=0.6, top_k=20, top_p=0.95) != text(temperature=0.6, top_k=0)
    for token_id in (IM_END, "151643"):
        reply = qwen.ask("Hi", logit_bias={token_id: 100})
        assert (reply.choices[0].finish_reason, reply.usage.completion_tokens) == ("stop", 1)
    assert qwen.ask("Hi", logit_bias={IM_END: 100}, ignore_eos=True).usage.completion_tokens == 12


def test_both_spellings_of_reasoning_give_the_same_tokens(qwen, salt):
    def ask(**reasoning):
        return qwen.ask(
            [*user("Look"), {"role": "assistant", "tool_calls": [CALL], **reasoning}, RESULT], cache_salt=salt
        )

    first, second = ask(reasoning="I should look."), ask(reasoning_content="I should look.")
    assert cached(second) == first.usage.prompt_tokens - 1 > ask().usage.prompt_tokens


def test_a_system_message_after_a_tool_result_moves_nothing(qwen, salt):
    history = [*user("Look"), {"role": "assistant", "tool_calls": [CALL]}, RESULT]
    options = {"cache_salt": salt, "chat_template_kwargs": {"enable_thinking": True}}
    first = qwen.ask(history, **options)
    second = qwen.ask([*history, {"role": "system", "content": "Hurry."}], **options)
    assert cached(second) == first.usage.prompt_tokens - 2  # all but "assistant\n"
