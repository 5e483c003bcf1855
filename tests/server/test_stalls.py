"""What goes on while a client stops reading, or the database is locked."""

import contextlib
import socket
import sqlite3
import time
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

from preheat.billing.keys import STALE_SECONDS
from tests.support.live import LiveServer, events_of, user, wait_for
from tests.support.storage import Store

STALL_SECONDS = 5
LONG = 6000
ENDLESS = {"model": "any", "stream": True, "ignore_eos": True, "temperature": 0}
CHAT = "/v1/chat/completions"
BODIES = {
    CHAT: {"messages": user("Hi"), "max_tokens": LONG, "n": 4},
    "/v1/completions": {"prompt": "Hi", "max_tokens": LONG, "n": 4},
    "/v1/responses": {"input": "Hi", "max_output_tokens": LONG},
    "/v1/messages": {"messages": user("Hi"), "max_tokens": LONG},
}


@pytest.fixture(scope="module")
def books(tmp_path_factory):
    return Store(tmp_path_factory.mktemp("data"))


@pytest.fixture(scope="module")
def live(tiny_folder, books):
    secret = books.add_key("admin", role="admin")
    longer = ("--rope-scaling", '{"rope_type": "yarn", "factor": 8}', "--max-context", 8192)
    flags = (*longer, "--stall-seconds", STALL_SECONDS, "--no-preheat", "--cache-disk", 0, *books.flags)
    with LiveServer(tiny_folder, *flags, api_key=secret) as live:
        live.http.headers["x-api-key"] = secret
        yield live
        assert "Traceback" not in live.log


@contextlib.contextmanager
def unread(live, secret, route, body):
    """Small segments and a small window keep the kernel from taking megabytes of the stream."""
    options = [(socket.SOL_SOCKET, socket.SO_RCVBUF, 2048), (socket.IPPROTO_TCP, socket.TCP_MAXSEG, 536)]

    class Narrow(socket.socket):
        def connect(self, address):
            for option in options:
                self.setsockopt(*option)
            super().connect(address)

    with httpx.Client(base_url=live.url, headers={"x-api-key": secret}, timeout=60) as http:
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(socket, "socket", Narrow)
            response = http.send(http.build_request("POST", route, json=ENDLESS | body), stream=True)
        with contextlib.closing(response):
            yield response.raise_for_status()


def row_of(books, key):
    (row,) = wait_for(lambda: books.usage("request", key=key))
    return row


def wait_until_paused(live):
    def is_still():
        before = live.metric("computed_tokens_total")
        time.sleep(0.3)
        return live.metric("computed_tokens_total") == before

    wait_for(is_still)


def test_a_stalled_reader_is_paused_then_dropped_and_billed_for_all_that_was_computed(live, books):
    before = live.metric("computed_tokens_total")
    with contextlib.ExitStack() as stack:
        responses = [stack.enter_context(unread(live, books.add_key(route), route, BODIES[route])) for route in BODIES]
        rows = [row_of(books, route) for route in BODIES]
        for response in responses:
            with pytest.raises(httpx.TransportError):
                response.read()
    assert {row["outcome"] for row in rows} == {"cancelled"}
    assert all(0 < row["output_tokens"] < LONG for row in rows)
    billed = sum(row["plain_tokens"] + row["output_tokens"] for row in rows)
    # A choice's last token never goes through the model, and each choice runs its prompt's last token.
    assert abs(live.metric("computed_tokens_total") - before - billed) <= 10


def test_a_reader_that_comes_back_gets_the_whole_reply(live, books):
    body = BODIES[CHAT] | {"max_tokens": 700, "logprobs": True}
    with unread(live, books.add_key("slow"), CHAT, body) as response:
        wait_until_paused(live)
        assert live.metric("requests_open") == 1
        response.read()
    expected = live.ask("Hi", max_tokens=700, ignore_eos=True, logprobs=True).choices[0]
    choices = [choice for event in events_of(response) for choice in event["choices"] if choice["index"] == 3]
    assert "".join(choice["delta"].get("content", "") for choice in choices) == expected.message.content
    logprobs = [token["logprob"] for choice in choices if choice["logprobs"] for token in choice["logprobs"]["content"]]
    assert logprobs == [token.logprob for token in expected.logprobs.content]


def test_a_budget_ends_a_stream_that_nobody_reads(live, books):
    budget = 5 * 10**9  # It pays for about 1,000 tokens.
    before = live.metric("computed_tokens_total")
    with unread(live, books.add_key("tight", budget=budget), CHAT, BODIES[CHAT] | {"n": 16}):
        row = row_of(books, "tight")
    assert row["outcome"] == "completed"
    assert 0.99 * budget < row["cost"] <= budget
    assert live.metric("computed_tokens_total") - before < row["output_tokens"] + 2500


def test_with_a_locked_database_monitoring_answers_and_no_budget_is_run_past(live, books):
    body = BODIES[CHAT] | ENDLESS
    headers = {"x-api-key": books.add_key("waiting", budget=10**11)}
    pinned = {"cache_control": {"type": "ephemeral"}, "max_tokens": 1}
    before = live.metric("computed_tokens_total")
    with (
        ThreadPoolExecutor(41) as pool,
        contextlib.closing(sqlite3.connect(books.database.file, isolation_level=None)) as locker,
        live.http.stream("POST", CHAT, json=body | {"n": 16}, headers=headers) as stream,
    ):
        locker.execute("BEGIN IMMEDIATE")
        pinning = [pool.submit(live.ask, f"Pin number {number}.", **pinned) for number in range(40)]
        wait_for(lambda: live.metric("first_token_seconds_count") and live.metric("computed_tokens_total") > before)
        wait_until_paused(live)
        time.sleep(STALE_SECONDS)
        assert live.metric("computed_tokens_total") - before < 16 * LONG / 4
        assert live.http.get("/health").is_success
        # Had the answers above waited for the lock, some of these would have given up on it by now.
        assert not any(each.done() for each in pinning)
        stream.close()
        locker.rollback()
        assert {each.result().cache_report["pins"][0]["status"] for each in pinning} == {"pinned"}
