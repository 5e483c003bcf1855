"""A streaming client light enough for 20,000 tokens a second, which httpx is not."""

import asyncio
import json
import time
from typing import Any, NamedTuple
from urllib.parse import urlsplit

import httptools

Json = dict[str, Any]


class Reply(NamedTuple):
    sent_at: float
    first_token_at: float
    ended_at: float
    receipt: Json
    """The last chunk, with the usage and the cache report."""

    @property
    def num_tokens(self) -> int:
        return int(self.receipt["usage"]["completion_tokens"])


class _Stream(asyncio.Protocol):
    def __init__(self, num_openings: int) -> None:
        """So many events come ahead of the first token."""
        self._parser = httptools.HttpResponseParser(self)
        self._num_openings = num_openings
        self.ended: asyncio.Future[float] = asyncio.get_running_loop().create_future()
        self.body = bytearray()
        self.first_token_at = 0.0

    def data_received(self, data: bytes) -> None:
        self._parser.feed_data(data)
        if not self.first_token_at and self.body.count(b"data: {") > self._num_openings:
            self.first_token_at = time.perf_counter()

    def on_body(self, body: bytes) -> None:
        self.body += body

    def connection_lost(self, _: Exception | None) -> None:
        self.ended.set_result(time.perf_counter())


async def stream(base_url: str, request: Json) -> Reply:
    """A chat if it has `messages`, and otherwise a completion. It runs to its `max_tokens`."""
    is_chat = "messages" in request
    address = urlsplit(base_url)
    body = json.dumps(
        request | {"stream": True, "stream_options": {"include_usage": True}, "ignore_eos": True}
    ).encode()
    head = (
        f"POST {address.path}{'/chat' * is_chat}/completions HTTP/1.1\r\nhost: {address.netloc}\r\n"
        f"content-type: application/json\r\ncontent-length: {len(body)}\r\nconnection: close\r\n\r\n"
    )
    transport, reply = await asyncio.get_running_loop().create_connection(
        lambda: _Stream(is_chat), str(address.hostname), address.port or 80
    )
    sent_at = time.perf_counter()
    transport.write(head.encode() + body)
    ended_at = await reply.ended
    receipt = json.loads(reply.body.rpartition(b"\n\ndata: [DONE]")[0].rpartition(b"data: ")[2] or b"{}")
    if not receipt.get("usage"):
        raise RuntimeError(f"The request failed: {reply.body[-500:].decode()}")
    return Reply(sent_at, reply.first_token_at, ended_at, receipt)
