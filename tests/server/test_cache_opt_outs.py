"""`cache_prompt: false` and `prompt_cache_retention: "in_memory"`, in every dialect."""

import sqlite3
from contextlib import closing

import openai
import pytest

from tests.support.live import LiveServer, cached, user, wait_for

TEXT = "The vault opens at nine, and the code changes on Mondays. " * 6
PINNED = {"cache_control": {"type": "ephemeral"}}
UNCACHED = {"cache_prompt": False}
IN_MEMORY = {"prompt_cache_retention": "in_memory"}


def cached_in_each_dialect(live, salt, **fields):
    def body(dialect):
        return {"model": "any", "extra_body": {"cache_salt": f"{salt} {dialect}", **fields}}

    return [
        cached(live.client.chat.completions.create(messages=user(TEXT), max_tokens=2, **body("chat"))),
        cached(live.client.completions.create(prompt=TEXT, max_tokens=2, **body("completions"))),
        live.client.responses.create(
            input=TEXT, max_output_tokens=2, **body("responses")
        ).usage.input_tokens_details.cached_tokens,
        live.anthropic.messages.create(
            messages=user(TEXT), max_tokens=2, **body("messages")
        ).usage.cache_read_input_tokens,
    ]


def test_with_no_cache_a_prompt_is_neither_read_nor_kept(puppet, salt):
    puppet.will_say("Noted.")
    assert not any(cached_in_each_dialect(puppet, salt, **UNCACHED))
    assert not any(cached_in_each_dialect(puppet, salt))
    assert not any(cached_in_each_dialect(puppet, salt, **UNCACHED))
    assert all(cached_in_each_dialect(puppet, salt, cache_prompt=True, store=False))


def test_with_no_cache_pins_are_neither_made_nor_credited(puppet, salt):
    puppet.will_say("Noted.")
    refused = puppet.ask(TEXT, cache_salt=salt, **PINNED, **UNCACHED)
    assert refused.cache_report["pins"][0]["status"] == "cache_off"
    assert puppet.ask(TEXT, cache_salt=salt, **PINNED).usage.cost_details["cache_write"] > 0
    again = puppet.ask(TEXT, cache_salt=salt, **UNCACHED)
    assert again.usage.cost == refused.usage.cost
    assert again.cache_report["miss"] is None
    quote = puppet.http.post("/v1/quote", json={"messages": user(TEXT), "cache_salt": salt, **UNCACHED}).json()
    assert quote["cache_report"] == again.cache_report


def test_a_misspelt_retention_is_refused(puppet):
    with pytest.raises(openai.BadRequestError, match="prompt_cache_retention"):
        puppet.ask(prompt_cache_retention="memory")


def test_neither_reaches_the_disk_by_preheating_pins_or_shutdown(tiny_folder, tmp_path):
    with LiveServer(tiny_folder, "--data-dir", tmp_path, "--cache-device", "4MiB") as live:
        live.ask(TEXT, cache_salt="off", **UNCACHED)
        assert not any(cached_in_each_dialect(live, "a", **IN_MEMORY))
        assert all(cached_in_each_dialect(live, "a", prompt_cache_retention="in-memory"))
        assert live.ask(TEXT, **PINNED, **IN_MEMORY).cache_report["pins"][0]["status"] == "pinned"
        wait_for(lambda: live.metric("preheated_tokens_total"))
        stored = live.ask("Hi", max_tokens=0, cache_salt="disk", prompt_cache_retention="24h")
        live.stop()
    with closing(sqlite3.connect(tmp_path / "cache/catalog.sqlite")) as catalog:
        assert catalog.execute("SELECT count(DISTINCT owner) FROM pages").fetchone() == (1,)
    assert stored.usage.prompt_tokens // 16 <= len(list((tmp_path / "cache/pages").iterdir())) <= 3
