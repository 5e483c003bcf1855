"""Hang-ups, a full queue, a dead worker, and shutting down."""

import json
import signal
import socket
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import urlsplit

import openai
import psutil
import pytest

from tests.support.checkpoints import SMOL
from tests.support.live import LiveServer, answer, streamed_text, user, wait_for

ENDLESS = {"max_tokens": 4000, "ignore_eos": True}


def open_request(server, **body):
    """A connection that the test can drop at any moment."""
    address, data = urlsplit(server.url), json.dumps(body).encode()
    connection = socket.create_connection((address.hostname, address.port))
    head = f"POST /v1/chat/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(data)}\r\n\r\n"
    connection.sendall(head.encode() + data)
    return connection


def recorded(server, user_name):
    (row,) = wait_for(
        lambda: server.http.get("/v1/usage", params={"group_by": "request", "user": user_name}).json()["data"]
    )
    return row


def has_exited(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("words", [1, 3900], ids=["in decode", "in prefill"])
def test_a_hang_up_stops_the_work_and_frees_the_memory(server, salt, words, stream):
    computed, cancelled = server.metric("computed_tokens_total"), server.metric("requests_total", outcome="cancelled")
    with open_request(server, messages=user("word " * words), stream=stream, cache_salt=salt, user=salt, **ENDLESS):
        wait_for(lambda: server.metric("computed_tokens_total") > computed + 40)
    wait_for(lambda: server.metric("sequences_running") == 0)
    assert server.metric("computed_tokens_total") < computed + 3000
    row = recorded(server, salt)
    assert server.metric("cache_active_tokens") == server.metric("requests_open") == 0
    assert server.metric("requests_total", outcome="cancelled") == cancelled + 1
    used = row["plain_tokens"] + max(row["output_tokens"] - 1, 0)
    assert row["outcome"] == "cancelled"
    # Output that was on its way is not billed.
    assert 0 <= server.metric("computed_tokens_total") - computed - used <= (48 if row["output_tokens"] else 0)


def test_a_hang_up_while_queued(server, salt):
    body = {"messages": user("word " * 3900), "cache_salt": salt}
    with open_request(server, **body):
        wait_for(lambda: server.metric("sequences_running") == 1)
        with open_request(server, **body, user=salt):
            wait_for(lambda: server.metric("sequences_waiting") == 1)
        wait_for(lambda: server.metric("sequences_waiting") == 0)
        assert (server.metric("sequences_running"), server.metric("requests_open")) == (1, 1)
    wait_for(lambda: server.metric("sequences_running") == 0)
    assert recorded(server, salt)["cost"] == 0


@pytest.mark.slow
def test_a_full_queue_then_a_killed_worker_then_a_killed_parent():
    with LiveServer(SMOL, "--max-queue", 2) as live, ThreadPoolExecutor() as pool:
        expected = answer(live.ask("Hi"))
        stream, whole = live.ask("Hi", stream=True, **ENDLESS), pool.submit(live.ask, "Hi", **ENDLESS)
        wait_for(lambda: live.metric("sequences_running") == 2)
        with pytest.raises(openai.RateLimitError) as full:
            live.ask("Hi")
        assert full.value.response.headers["retry-after"] == "1"

        live.worker.kill()
        with pytest.raises(openai.APIError, match="worker stopped"):
            list(stream)
        assert whole.exception().status_code == 503
        health = live.http.get("/health")
        assert (health.status_code, health.json()) == (503, {"status": "restarting"})
        with pytest.raises(openai.InternalServerError, match="restarting") as refused:
            live.ask("Hi")
        assert "retry-after" in refused.value.response.headers
        wait_for(lambda: live.http.get("/health").status_code == 200)
        assert answer(live.ask("Hi")) == expected

        worker = live.worker
        live.process.kill()
        wait_for(lambda: has_exited(worker))


@pytest.mark.slow
def test_sigterm_drains_running_requests():
    with LiveServer(SMOL) as live:
        options = {"max_tokens": 150, "ignore_eos": True}
        expected, worker = live.ask("Hi", **options).choices[0].message.content, live.worker
        stream = live.ask("Hi", stream=True, **options)
        # A service manager signals every process of the service.
        live.process.send_signal(signal.SIGTERM)
        worker.send_signal(signal.SIGTERM)
        assert streamed_text(stream) == expected
        assert live.process.wait(30) == 0
        assert has_exited(worker)
        assert "Traceback" not in live.log


@pytest.mark.slow
def test_requests_that_outlast_the_drain_are_told_to_retry():
    with LiveServer(SMOL, "--drain-seconds", 0) as live:
        stream = live.ask("Hi", stream=True, **ENDLESS)
        live.process.send_signal(signal.SIGINT)
        with pytest.raises(openai.APIError, match="shutting down"):
            list(stream)
        assert live.process.wait(30) == 0
