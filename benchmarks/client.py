"""Times one streamed, greedy chat completion."""

import asyncio
import json
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import NamedTuple

import httpx

Messages = list[dict[str, str]]


class Timing(NamedTuple):
    text: str
    first_token_seconds: float
    decode_seconds: float
    output_tokens: int


class Client:
    def __init__(self, http: httpx.AsyncClient, model: str) -> None:
        self._http, self._model = http, model

    async def time(self, messages: Messages, max_tokens: int, **options: object) -> Timing:
        request = {
            "model": self._model,
            "messages": messages,
            "max_tokens": max_tokens,
            "temperature": 0,
            "stream": True,
            "stream_options": {"include_usage": True},
            **options,
        }
        pieces, arrivals, output_tokens = [], [], 0
        sent_at = time.perf_counter()
        async with self._http.stream("POST", "chat/completions", json=request) as response:
            async for line in response.raise_for_status().aiter_lines():
                event = json.loads(line[5:]) if line.startswith("data: {") else {}
                if "error" in event:
                    raise RuntimeError(event["error"])
                if event.get("usage"):
                    output_tokens = event["usage"]["completion_tokens"]
                delta = event["choices"][0]["delta"] if event.get("choices") else {}
                if delta.get("content") or delta.get("reasoning_content"):
                    pieces.append(delta.get("content") or "")
                    arrivals.append(time.perf_counter())
        arrivals.append(time.perf_counter())
        return Timing("".join(pieces), arrivals[0] - sent_at, arrivals[-1] - arrivals[0], output_tokens)

    async def time_together(self, questions: list[str], max_tokens: int, **options: object) -> float:
        started_at = time.perf_counter()
        await asyncio.gather(*(self.time(said_by("user", each), max_tokens, **options) for each in questions))
        return time.perf_counter() - started_at


@asynccontextmanager
async def connected(base_url: str, key: str = "none") -> AsyncIterator[Client]:
    """A client for a server that has answered one short request."""
    no_reuse = httpx.Limits(max_keepalive_connections=0)  # some servers drop a connection as it is reused
    async with httpx.AsyncClient(base_url=base_url, timeout=None, limits=no_reuse, headers={"x-api-key": key}) as http:
        client = Client(http, (await http.get("models")).raise_for_status().json()["data"][0]["id"])
        await client.time(said_by("user", "Hello"), 4)
        yield client


def said_by(role: str, text: str) -> Messages:
    return [{"role": role, "content": text}]
