"""A response that lasts as long as a completion runs, and ends it when the client hangs up."""

import asyncio
import time
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Iterable, Iterator
from typing import ClassVar

from fastapi import Response
from starlette.types import Receive, Scope, Send

from preheat.api.body import Json
from preheat.api.errors import error_response
from preheat.api.json_writer import in_chunks, json_pieces, json_response
from preheat.billing.prices import dollars
from preheat.chat.assessment import Assessment
from preheat.chat.completion import Completion
from preheat.chat.output import Block, Delta
from preheat.chat.scored_tokens import ScoredToken
from preheat.errors import RequestError

_STREAM_HEADERS = {
    "content-type": "text/event-stream; charset=utf-8",
    "cache-control": "no-cache",
    "x-accel-buffering": "no",  # Otherwise nginx would hold the tokens back.
}


class Reply(ABC):
    """A completion in one dialect's wire format."""

    names_events: ClassVar[bool]
    """If true, each event is named after its `type`.

    Otherwise events have no names and the stream ends with `[DONE]`.
    """

    def __init__(self, completion: Completion) -> None:
        self.completion = completion
        self.id = completion.id
        self.created_at = int(time.time())

    @property
    def caveats(self) -> Json:
        """The fields that tell what was asked for and is not enforced."""
        relaxations = self.completion.prepared[0].reading.relaxations
        if relaxations:
            return {"relaxed_constraints": [each._asdict() for each in relaxations]}
        return {}

    @abstractmethod
    async def whole(self, assessment: Assessment) -> Json: ...

    @abstractmethod
    def events(self) -> AsyncIterator[Iterable[Json]]:
        """The stream, in batches that are ready at the same time."""

    @abstractmethod
    def failure(self, error: RequestError) -> Json:
        """The event that ends a stream which went wrong."""

    def keep_alive(self) -> list[Json]:
        """The events that keep a quiet stream open. If there are none, an SSE comment is sent."""
        return []


class BlockReply(Reply):
    """For a dialect with one choice, whose stream opens, extends and closes one block after another."""

    names_events = True

    def __init__(self, completion: Completion) -> None:
        super().__init__(completion)
        (self.output,) = completion.outputs
        self._opened: list[Block] = []
        self._unsent_logprobs: list[ScoredToken] = []

    @abstractmethod
    def open_block(self, index: int, block: Block) -> list[Json]: ...

    @abstractmethod
    def extend_block(self, index: int, block: Block, text: str, tokens: list[ScoredToken]) -> list[Json]: ...

    @abstractmethod
    def close_block(self, index: int, block: Block) -> list[Json]: ...

    def block_events(self, delta: Delta) -> list[Json]:
        events: list[Json] = []
        self._unsent_logprobs += delta.logprobs
        for block, text in delta.pieces:
            if block not in self._opened[-1:]:
                events += self._close_last() + self.open_block(len(self._opened), block)
                self._opened.append(block)
            tokens = []
            if block.kind == "text":
                tokens = self._unsent_logprobs
                self._unsent_logprobs = []
            if text:
                events += self.extend_block(len(self._opened) - 1, block, text, tokens)
        if delta.ending:
            events += self._close_last()
        return events

    def _close_last(self) -> list[Json]:
        if self._opened:
            return self.close_block(len(self._opened) - 1, self._opened[-1])
        return []


class LiveResponse(Response):
    def __init__(self, reply: Reply, headers: dict[str, str], *, streams: bool, keep_alive_seconds: float) -> None:
        super().__init__()
        self._reply = reply
        self._streams = streams
        self._keep_alive_seconds = keep_alive_seconds
        self._own_headers = headers
        self._keep_alive_at = time.monotonic() + keep_alive_seconds
        self._is_writing = False

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        work = asyncio.ensure_future(self._stream(send) if self._streams else self._send_whole(scope, receive, send))
        hang_up = asyncio.ensure_future(receive())  # The body has been read, so only a disconnect can follow.
        try:
            await asyncio.wait([work, hang_up], return_when=asyncio.FIRST_COMPLETED)
            if work.done():
                work.result()
        finally:
            work.cancel()
            hang_up.cancel()
            self._reply.completion.close()

    async def _send_whole(self, scope: Scope, receive: Receive, send: Send) -> None:
        completion = self._reply.completion
        try:
            async for _ in completion.deltas():
                pass
            assessment = await completion.settle()
            cost = {"x-litellm-response-cost": str(dollars(assessment.receipt.total_cost))}
            response = json_response(await self._reply.whole(assessment), headers=cost)
        except RequestError as error:
            completion.close()
            response = error_response(error, scope)
        response.headers.update(self._own_headers)
        await response(scope, receive, send)

    async def _stream(self, send: Send) -> None:
        headers = [(name.encode(), value.encode()) for name, value in (_STREAM_HEADERS | self._own_headers).items()]
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        keeping_alive = asyncio.create_task(self._keep_alive(send))
        ending = b""
        try:
            async for events in self._reply.events():
                await self._write(send, self._encode(events))
        except RequestError as error:
            ending = b"".join(self._encode([self._reply.failure(error)]))
        finally:
            keeping_alive.cancel()
        self._reply.completion.close()
        await send(
            {"type": "http.response.body", "body": ending + b"data: [DONE]\n\n" * (not self._reply.names_events)}
        )

    async def _keep_alive(self, send: Send) -> None:
        while True:
            await asyncio.sleep(self._keep_alive_at - time.monotonic())
            if time.monotonic() < self._keep_alive_at:
                continue
            self._keep_alive_at = time.monotonic() + self._keep_alive_seconds
            if not self._is_writing:  # Otherwise it could land in the middle of a long event.
                body = b"".join(self._encode(self._reply.keep_alive())) or b": keep-alive\n\n"
                await send({"type": "http.response.body", "body": body, "more_body": True})

    async def _write(self, send: Send, pieces: Iterable[bytes]) -> None:
        self._is_writing = True
        for index, chunk in enumerate(in_chunks(pieces)):
            if index:
                await asyncio.sleep(0)  # A send to a quick reader never waits, so nothing else would run.
            await send({"type": "http.response.body", "body": chunk, "more_body": True})
            self._keep_alive_at = time.monotonic() + self._keep_alive_seconds
        self._is_writing = False

    def _encode(self, events: Iterable[Json]) -> Iterator[bytes]:
        for event in events:
            if self._reply.names_events:
                yield b"event: %b\n" % event["type"].encode()
            yield b"data: "
            # The JSON is ASCII, because some clients split lines at U+2028 and similar characters.
            yield from json_pieces(event, ensure_ascii=True)
            yield b"\n\n"
