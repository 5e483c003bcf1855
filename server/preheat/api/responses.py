"""Responses that last as long as a completion runs, and end it when the client hangs up."""

import asyncio
import json
from collections.abc import Awaitable, Callable
from typing import Any

from fastapi import Response
from starlette.types import Receive, Scope, Send

from preheat.chat.completion import Completion

_to_ascii_json = json.JSONEncoder(separators=(",", ":")).encode


class LiveResponse(Response):
    """Runs `respond`, an ASGI app, for as long as the client stays."""

    def __init__(self, completion: Completion, respond: Callable[[Scope, Receive, Send], Awaitable[None]]) -> None:
        super().__init__()
        self._completion, self._respond = completion, respond

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        work = asyncio.ensure_future(self._respond(scope, receive, send))
        hang_up = asyncio.ensure_future(receive())  # the body has been read, so only the end can follow
        try:
            await asyncio.wait([work, hang_up], return_when=asyncio.FIRST_COMPLETED)
            if work.done():
                work.result()
        finally:
            work.cancel()
            hang_up.cancel()
            self._completion.close()


class EventStream:
    """Server-sent events."""

    def __init__(self, send: Send) -> None:
        self._send = send

    async def open(self, request_id: str) -> None:
        headers = [
            (b"content-type", b"text/event-stream; charset=utf-8"),
            (b"cache-control", b"no-cache"),
            (b"x-accel-buffering", b"no"),  # or nginx would hold the tokens back
            (b"x-request-id", request_id.encode()),
        ]
        await self._send({"type": "http.response.start", "status": 200, "headers": headers})

    async def write(self, events: list[dict[str, Any]]) -> None:
        if events:
            # ASCII, because some clients split lines at U+2028 and its kin.
            body = "".join(f"data: {_to_ascii_json(event)}\n\n" for event in events).encode()
            await self._send({"type": "http.response.body", "body": body, "more_body": True})

    async def close(self, last_data: bytes) -> None:
        await self._send({"type": "http.response.body", "body": b"data: " + last_data + b"\n\n"})
