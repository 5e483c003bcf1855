"""The cache and the receipt, through the official SDK."""

import json
from concurrent.futures import ThreadPoolExecutor
from decimal import Decimal

import pytest
import transformers

from tests.support.checkpoints import SMOL
from tests.support.live import LiveServer, answer, cached, user

RULES = " ".join(f"Rule {number}: be kind to visitor {number * 7}." for number in range(14))
SCORED = {"logprobs": True, "top_logprobs": 3}


def briefed(question):
    return [{"role": "system", "content": RULES}, *user(question)]


@pytest.mark.parametrize("stream", [False, True])
def test_the_second_time_is_cached_and_cheaper(server, salt, stream):
    def usage():
        if not stream:
            return server.ask(briefed("Hi"), cache_salt=salt).usage
        return list(server.ask(briefed("Hi"), cache_salt=salt, stream=True, stream_options={"include_usage": True}))[
            -1
        ].usage

    cold, warm = usage(), usage()
    assert cold.prompt_tokens_details.cached_tokens == 0
    assert warm.prompt_tokens_details.cached_tokens == warm.prompt_tokens - 1
    assert warm.cost == pytest.approx(cold.cost - warm.cost_details["saved"])
    assert warm.cost < cold.cost / 2


def test_the_receipt_adds_up_exactly(server, salt, smol_folder):
    server.ask(briefed("Hi"), cache_salt=salt)
    body = {"messages": briefed("Name a fruit."), "max_tokens": 5, "ignore_eos": True, "cache_salt": salt}
    usage = json.loads(server.http.post("/v1/chat/completions", json=body).text, parse_float=Decimal)["usage"]
    tokenizer = transformers.AutoTokenizer.from_pretrained(smol_folder)
    total = len(tokenizer.apply_chat_template(body["messages"], add_generation_prompt=True, return_dict=False))
    system, question = len(tokenizer.encode(RULES)), len(tokenizer.encode("Name a fruit."))
    hit, million = system + 8, Decimal(10**6)  # the template puts 8 tokens around the system prompt
    costs = {"uncached_input": (total - hit) / million, "cached_input": hit / million / 10, "output": 25 / million}
    sources = {"template": total - system - question, "system": system, "user": question}
    assert usage == {
        "prompt_tokens": total,
        "completion_tokens": 5,
        "total_tokens": total + 5,
        "prompt_tokens_details": {"cached_tokens": hit, "cache_write_tokens": 0},
        "completion_tokens_details": {"reasoning_tokens": 0},
        "prompt_cache_hit_tokens": hit,
        "prompt_cache_miss_tokens": total - hit,
        "prompt_breakdown": sources | {"tools": 0, "assistant": 0, "tool": 0},
        "cost": sum(costs.values()),
        "cost_details": costs
        | {"currency": "USD", "cache_write": 0, "pin_credit": 0, "saved": 9 * costs["cached_input"]},
    }


def test_a_hit_changes_no_bit(server, salt):
    whole, half = user(RULES), user(RULES[: len(RULES) // 2])
    cold = server.ask(whole, cache_salt=salt, **SCORED)
    assert answer(server.ask(whole, cache_salt=salt, **SCORED)) == answer(cold)
    warm_half = server.ask(half, cache_salt=salt, **SCORED)
    assert cached(warm_half) > 80
    assert answer(warm_half) == answer(server.ask(half, cache_salt=salt + "other", **SCORED))


def test_the_models_own_reply_is_cached_for_the_next_turn(server, salt):
    first = server.ask("What is the capital of France?", cache_salt=salt, max_tokens=100)
    history = [*user("What is the capital of France?"), first.choices[0].message, *user("And of Spain?")]
    second = server.ask(history, cache_salt=salt, **SCORED)
    assert first.choices[0].finish_reason == "stop"
    assert cached(second) >= first.usage.total_tokens - 1
    assert answer(second) == answer(server.ask(history, cache_salt=salt + "other", **SCORED))


def test_requests_at_once_compute_their_prefix_once(server, salt):
    before = server.metric("computed_tokens_total")
    with ThreadPoolExecutor(6) as pool:
        replies = list(pool.map(lambda name: server.ask(briefed(name), cache_salt=salt, max_tokens=1), "abcdef"))
    first, *others = sorted(map(cached, replies))
    assert first == 0
    assert min(others) > 150
    assert server.metric("computed_tokens_total") - before == sum(r.usage.prompt_cache_miss_tokens for r in replies)


def test_choices_pay_for_the_prompt_once(server, salt):
    before = server.metric("computed_tokens_total")
    usage = server.ask(briefed("Hi"), cache_salt=salt, n=4, temperature=1, ignore_eos=True).usage
    assert (usage.prompt_cache_hit_tokens, usage.completion_tokens) == (0, 4 * 12)
    assert usage.cost == pytest.approx((usage.prompt_tokens + 5 * 48) / 1e6)
    assert server.metric("computed_tokens_total") - before <= usage.prompt_tokens + 48


def test_a_changing_billing_header_is_dropped(server, salt):
    def ask(system):
        return server.ask([{"role": "system", "content": system}, *user("Hi")], cache_salt=salt)

    plain = ask(RULES)
    blocks = [{"type": "text", "text": text} for text in ("x-anthropic-billing-header: cch=1;", RULES)]
    for system in (blocks, f"x-anthropic-billing-header: cch=2;\n{RULES}"):
        assert cached(ask(system)) == plain.usage.prompt_tokens - 1


def test_metrics_agree_with_the_receipts(server, salt):
    def totals():
        tokens = [server.metric("tokens_total", kind=kind) for kind in ("uncached_input", "cached_input", "output")]
        counts = [server.metric(f"{name}_seconds_count") for name in ("first_token", "queue")]
        return [*tokens, server.metric("cost_dollars_total", kind="output"), server.metric("cache_hits_total"), *counts]

    before = totals()
    usage = [server.ask("Hi", cache_salt=salt, ignore_eos=True).usage for _ in range(2)][-1]
    expected = [usage.prompt_tokens + 1, usage.prompt_tokens - 1, 24, 120e-6, 1, 2, 2]
    assert [new - old for old, new in zip(before, totals(), strict=True)] == pytest.approx(expected)
    assert 0 < server.metric("cache_stored_tokens") <= server.metric("cache_capacity_tokens")
    assert server.metric("token_gap_seconds_count") > 0


@pytest.mark.slow
def test_a_small_pool_preempts_evicts_and_still_answers_alike(server):
    questions = [f"Tell a story about the number {number}." for number in (11, 22, 33, 44, 55)]
    options = {"max_tokens": 90, "ignore_eos": True, "temperature": 1, "seed": 5} | SCORED
    with (
        LiveServer(SMOL, "--cache-device", "6MiB", "--cache-disk", 0, "--no-preheat") as small,
        ThreadPoolExecutor(5) as pool,
    ):
        assert "Context   272 tokens (lowered from 8,192" in small.log
        assert small.client.models.list().data[0].context_length == 272
        expected = list(pool.map(lambda question: server.ask(question, **options), questions))
        replies = list(pool.map(lambda question: small.ask(question, cache_salt=question, **options), questions))
        assert small.metric("preemptions_total") > 0
        assert list(map(cached, replies)) == [0] * 5
        assert list(map(answer, replies)) == list(map(answer, expected))
        assert answer(small.ask(questions[0], cache_salt=questions[0], **options)) == answer(expected[0])
        assert small.metric("cache_active_tokens") == 0

        filled = small.ask("word " * 230, max_tokens=1000, ignore_eos=True)
        assert (filled.choices[0].finish_reason, filled.usage.total_tokens) == ("length", 272)
