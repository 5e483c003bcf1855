"""Pins, quotes and erasing, on a live server."""

import openai
import pytest

from tests.support.live import answer, cached, streamed_text, user

POLICY = " ".join(f"Policy {number} applies." for number in range(20))
CONTROL = {"type": "ephemeral"}
TOOLS = [{"type": "function", "function": {"name": name, "description": POLICY[:60]}} for name in ("find", "book")]


def part(text, **marker):
    return {"type": "text", "text": text, **marker}


def briefed(question="Hi", **marker):
    return [{"role": "system", "content": [part(POLICY, **marker)]}, *user(question)]


def written(reply):
    return reply.usage.prompt_tokens_details.cache_write_tokens


@pytest.mark.parametrize(
    ("marker", "seconds", "price"),
    [
        ({"cache_control": CONTROL}, 300, 1.25),
        ({"cache_control": CONTROL | {"ttl": "1h"}}, 3600, 2),
        ({"prompt_cache_breakpoint": {"mode": "explicit"}}, 1800, 1.25),
        ({"prompt_cache_breakpoint": {"mode": "explicit", "ttl": "12h"}}, 43_200, 2),
    ],
)
def test_a_pin_is_paid_for_once(server, salt, marker, seconds, price):
    first = server.ask(briefed(**marker), cache_salt=salt, max_tokens=1)
    pinned = 3 + first.usage.prompt_breakdown["system"]  # after "<|im_start|>system\n"
    report = {"path": "messages[0].content[0]", "tokens": pinned, "ttl_seconds": seconds, "status": "pinned"}
    assert (written(first), cached(first), first.cache_report["pins"]) == (pinned, 0, [report])
    assert first.usage.prompt_cache_miss_tokens == first.usage.prompt_tokens
    assert first.usage.cost * 1e6 == pytest.approx(pinned * price + first.usage.prompt_tokens - pinned + 5)
    second = server.ask(briefed("Bye", **marker), cache_salt=salt)
    assert (written(second), cached(second) > pinned, second.usage.cost_details["cache_write"]) == (0, True, 0)
    assert cached(server.ask(briefed(), cache_salt=salt)) == first.usage.prompt_tokens - 1  # no part of the prompt


def test_each_token_is_written_at_the_price_of_its_longest_pin(server, salt):
    server.ask(user(POLICY), cache_salt=salt, max_tokens=0)
    parts = [part(POLICY + " More text.", cache_control=CONTROL | {"ttl": "1h"}), part(" Then this one.")]
    reply = server.ask(user(parts), cache_salt=salt, cache_control=CONTROL, max_tokens=0)
    assert [pin["path"] for pin in reply.cache_report["pins"]] == ["messages[0].content[0]", "messages"]
    assert (written(reply), reply.usage.cost_details["cache_write"]) == (3 + 4, pytest.approx((3 * 2 + 4 * 1.25) / 1e6))


def test_a_marker_on_a_tool(server, salt):
    marked = server.ask("Hi", tools=[TOOLS[0] | {"cache_control": CONTROL}, TOOLS[1]], cache_salt=salt, max_tokens=0)
    (pin,) = marked.cache_report["pins"]
    assert (pin["path"], written(marked)) == ("tools[0]", pin["tokens"])
    assert cached(server.ask("Hi", tools=TOOLS, cache_salt=salt)) == marked.usage.prompt_tokens - 1
    assert 0 <= cached(server.ask("Hi", tools=TOOLS[:1], cache_salt=salt)) - pin["tokens"] <= 1


@pytest.mark.parametrize(
    ("parts", "param"),
    [
        ([part("a", cache_control=CONTROL)] * 5, "messages[0].content[4].cache_control"),
        ([part("a", cache_control={"ttl": "2d"})], "messages[0].content[0].cache_control.ttl"),
    ],
)
def test_bad_markers(server, parts, param):
    with pytest.raises(openai.BadRequestError) as caught:
        server.ask(user(parts))
    assert caught.value.param == param


def test_zero_tokens_warm_the_cache(server, salt):
    warming = server.ask(briefed(), cache_salt=salt, max_tokens=0, n=2)
    assert [(choice.message.content, choice.finish_reason) for choice in warming.choices] == [("", "length")] * 2
    assert warming.usage.cost == pytest.approx(warming.usage.prompt_tokens / 1e6)
    assert streamed_text(server.ask(briefed(), cache_salt=salt, max_tokens=0, stream=True)) == ""
    warm, cold = (server.ask(briefed(), cache_salt=name, logprobs=True) for name in (salt, salt + "cold"))
    assert (cached(warm), answer(warm)) == (warm.usage.prompt_tokens - 1, answer(cold))


def test_a_quote_is_the_receipt_and_changes_nothing(server, salt):
    def quote(messages):
        body = {"messages": messages, "cache_salt": salt, "max_tokens": 10, "n": 2}
        return server.http.post("/v1/quote", json=body).json()

    for messages in (briefed(cache_control=CONTROL), briefed("Bye", cache_control=CONTROL)):
        computed, pins = server.metric("computed_tokens_total"), len(server.http.get("/v1/cache").json()["pins"])
        quoted = quote(messages)
        assert quote(messages) == quoted
        assert (server.metric("computed_tokens_total"), len(server.http.get("/v1/cache").json()["pins"])) == (
            computed,
            pins,
        )
        reply = server.ask(messages, cache_salt=salt, max_tokens=0).to_dict()
        assert (quoted["usage"], quoted["cache_report"]) == (reply["usage"], reply["cache_report"])
        assert quoted["max_cost"] == pytest.approx(reply["usage"]["cost"] + 20 * 5e-6)
    assert quote(user("word " * 5000))["error"]["code"] == "context_length_exceeded"


@pytest.mark.parametrize("where", ["params", "json"])
def test_erasing_one_salt(server, salt, where):
    for name in (salt, salt + "kept"):
        server.ask(briefed(cache_control=CONTROL), cache_salt=name)
    assert server.http.request("DELETE", "/v1/cache", **{where: {"salt": salt}}).status_code == 400
    assert server.http.request("DELETE", "/v1/cache", **{where: {"cache_salt": salt}}).json()["deleted"]
    erased, kept = (server.ask(briefed(), cache_salt=name) for name in (salt, salt + "kept"))
    assert (cached(erased), erased.usage.cost_details["pin_credit"], erased.cache_report["miss"]) == (0, 0, None)
    assert cached(kept) == kept.usage.prompt_tokens - 1


def test_a_request_that_is_erased_midway_pins_nothing(server, salt):
    stream = server.ask(
        "word " * 2000, cache_salt=salt, cache_control=CONTROL, stream=True, stream_options={"include_usage": True}
    )
    server.http.delete("/v1/cache", params={"cache_salt": salt})
    assert written(list(stream)[-1]) == 0
    assert max((pin["tokens"] for pin in server.http.get("/v1/cache").json()["pins"]), default=0) < 2000
