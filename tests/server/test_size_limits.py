"""Requests past a limit on size are refused by name, and large replies are whole."""

import json
import socket
from urllib.parse import urlsplit

import openai
import pytest
from hypothesis import given
from hypothesis import strategies as st

from preheat.api import json_reader
from preheat.api.json_reader import parse_json
from preheat.api.json_writer import LazyList, in_chunks, json_pieces
from preheat.errors import TooLargeError
from tests.support.live import user

CHAT = "/v1/chat/completions"
TRICKY = st.text('"\\[{,:aé', max_size=6)
VALUES = st.recursive(
    st.integers() | TRICKY, lambda inner: st.lists(inner, max_size=4) | st.dictionaries(TRICKY, inner, max_size=3)
)


def chat(content="Hi", **fields):
    return {"messages": user(content), "max_tokens": 1} | fields


def tools(parameters):
    return [{"type": "function", "function": {"name": "f", "parameters": parameters}}]


def deep(value):
    for _ in range(60):
        value = {"a": value}
    return value


MANY = {"properties": {f"{number}": {"uniqueItems": True} for number in range(1000)}}
SCORED = {"echo": True, "logprobs": 20, "prompt_logprobs": 20, "n": 128}
REFUSALS = {
    "scored prompt": ("/v1/completions", lambda: {"prompt": "7" * 1500, **SCORED}, 400, "2,000,000"),
    "scored output": (CHAT, lambda: chat(logprobs=True, top_logprobs=20, n=128, max_tokens=1000), 400, "2,688,000"),
    "quoted": ("/v1/quote", lambda: chat(logprobs=True, top_logprobs=20, n=128, max_tokens=1000), 400, "logprobs"),
    "echo": ("/v1/completions", lambda: {"prompt": " " * 140_000, "echo": True, "n": 128}, 400, "would repeat"),
    "lists": (CHAT, lambda: chat(unknown=[[]] * 150_001), 413, "150,000 JSON objects and lists"),
    "strings": ("/tokenize", lambda: chat(unknown=[""] * 400_001), 413, "400,000 JSON strings"),
    "numbers": ("/detokenize", lambda: {"tokens": [0] * 2_000_001}, 413, "2,000,000 JSON values"),
    "wide text": ("/v1/messages", lambda: chat("🙂" + "a" * (12 << 20)), 413, "not all ASCII"),
    "field": ("/v1/responses", lambda: {"input": "Hi", "metadata": {"a": "a" * 2_000_000}}, 400, "metadata: is longer"),
    "digits": (CHAT, lambda: chat("7" * 8_000_000), 400, "maximum context length is 2048"),
    "parts": (CHAT, lambda: chat([{"text": "a" * 4_000_000}] * 2), 400, "6,000,000 characters"),
    "indentation": (CHAT, lambda: chat(tools=tools(deep([0] * 30_000))), 400, "6,000,000 characters"),
    "schema": (CHAT, lambda: chat(guided_json={"properties": {"a" * 100_000: MANY}}), 400, "too complex"),
    "controls": ("/tokenize", lambda: {"prompt": "<|im_end|>" * 150_001}, 400, "150,000 control tokens"),
}


@pytest.mark.parametrize("name", REFUSALS)
def test_a_request_past_a_limit_is_refused_before_anything_is_computed(puppet, name):
    route, body, status, words = REFUSALS[name]
    before = puppet.metric("computed_tokens_total")
    response = puppet.http.post(route, json=body())
    assert response.status_code == status
    assert words in response.json()["error"]["message"]
    assert puppet.metric("computed_tokens_total") == before


def test_detokenizing_refuses_to_spell_too_much(puppet):
    (longest,) = puppet.http.post("/tokenize", json={"prompt": " " * 128}).json()["tokens"]
    error = puppet.http.post("/detokenize", json={"tokens": [longest] * 140_000}).json()["error"]
    assert (error["code"], error["param"]) == ("reply_too_large", "tokens")


def test_a_large_picture_and_punctuation_in_text_count_for_nothing(puppet):
    picture = {"type": "image_url", "image_url": {"url": "data:image/png;base64," + "A" * (13 << 20)}}
    messages = [*user("Look 🙂"), {"role": "tool", "content": [picture], "tool_call_id": "1"}]
    assert puppet.will_say("Nice").ask(messages, unknown='[{"\\' * 150_000).choices[0].message.content == "Nice"


def test_endless_headers_are_refused(puppet):
    address = urlsplit(puppet.url)
    with socket.create_connection((address.hostname, address.port)) as connection:
        connection.sendall(b"GET /health HTTP/1.1\r\nx-long: " + b"a" * (64 << 10))
        assert b"headers are larger than" in connection.makefile("rb").read()


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_reply_that_comes_in_chunks_is_the_same_as_its_stream(puppet):
    options = {"model": "any", "prompt": "é" + "7" * 200, "echo": True, "logprobs": 20, "n": 2, "seed": 1}
    options |= {"max_tokens": 100, "extra_body": {"ignore_eos": True}}
    response = puppet.will_say().client.completions.with_raw_response.create(**options)
    assert response.headers["transfer-encoding"] == "chunked"
    chunks = [chunk.choices[0] for chunk in puppet.client.completions.create(**options, stream=True)]
    for choice in response.parse().choices:
        own = [chunk for chunk in chunks if chunk.index == choice.index]
        assert choice.text == "".join(chunk.text for chunk in own)
        for name, values in choice.logprobs.model_dump().items():
            assert len(values) == 301
            assert values == [value for chunk in own for value in getattr(chunk.logprobs, name)]


def test_a_stored_response_keeps_its_long_list_of_logprobs(puppet):
    response = puppet.will_say("7" * 100).client.responses.create(model="any", input="Hi", top_logprobs=2)
    assert len(response.output[0].content[0].logprobs) == 100
    assert puppet.client.responses.retrieve(response.id) == response


def test_references_cannot_multiply_a_stored_item(puppet):
    stored = puppet.will_say("a" + " " * 6400).client.responses.create(model="any", input="Hi")
    references = [{"type": "item_reference", "id": stored.output[0].id}] * 1000
    with pytest.raises(openai.BadRequestError) as caught:
        puppet.client.responses.create(model="any", input=references)
    assert caught.value.code == "prompt_too_large"


def count_containers(value):
    if not isinstance(value, dict | list):
        return 0
    return 1 + sum(map(count_containers, value.values() if isinstance(value, dict) else value))


@given(VALUES)
def test_only_punctuation_outside_of_strings_is_counted(value):
    data = json.dumps([value]).encode()
    count = count_containers([value])
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(json_reader, "_ALWAYS_FITTING_BYTES", 0)
        patch.setattr(json_reader, "_SLICE_BYTES", 3)
        patch.setattr(json_reader, "_LIMITS", [("containers", b"{[", 1, count)])
        assert parse_json(data) == [value]
        with pytest.raises(TooLargeError):
            parse_json(b"[%b]" % data)


@given(VALUES, st.integers(1, 3))
def test_lazy_lists_are_written_as_lists(value, batch_size):
    def lazily(value):
        if isinstance(value, dict):
            return {key: lazily(item) for key, item in value.items()}
        return LazyList(lazily, value, batch_size) if isinstance(value, list) else value

    assert json.loads(b"".join(in_chunks(json_pieces(lazily(value))))) == value
