"""Uvicorn's HTTP connection, with two limits that it lacks."""

import asyncio
from typing import Any

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from preheat.sizes import format_bytes

MAX_HEAD_BYTES = 64 << 10


class LimitedConnection(HttpToolsProtocol):
    """It refuses endless headers, and drops a client that has stopped reading. The app sees that as a hang-up."""

    def __init__(self, *arguments: Any, stall_seconds: float, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self._stall_seconds = stall_seconds
        self._stall_timer: asyncio.TimerHandle | None = None
        self._num_head_bytes = 0

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        # Otherwise a reply's last bytes could wait for ever, with no timer running.
        transport.set_write_buffer_limits(0)

    def connection_lost(self, exc: Exception | None) -> None:
        self._stop_timer()
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        self._num_head_bytes += len(data)
        super().data_received(data)
        if self._num_head_bytes > MAX_HEAD_BYTES and not self.transport.is_closing():
            self.send_400_response(f"The request's URL and headers are larger than {format_bytes(MAX_HEAD_BYTES)}.")

    def on_headers_complete(self) -> None:
        self._num_head_bytes = 0
        super().on_headers_complete()

    def on_body(self, body: bytes) -> None:
        self._num_head_bytes = 0
        super().on_body(body)

    def pause_writing(self) -> None:
        super().pause_writing()
        self._start_timer()

    def resume_writing(self) -> None:
        self._stop_timer()
        super().resume_writing()

    def _start_timer(self) -> None:
        num_unsent = self.transport.get_write_buffer_size()
        self._stall_timer = self.loop.call_later(self._stall_seconds, self._check_progress, num_unsent)

    def _stop_timer(self) -> None:
        if self._stall_timer:
            self._stall_timer.cancel()

    def _check_progress(self, num_unsent: int) -> None:
        if self.transport.get_write_buffer_size() < num_unsent:
            self._start_timer()
        else:
            self.logger.warning("A client has read nothing for %g s, and is dropped.", self._stall_seconds)
            self.transport.abort()  # `close` would wait until the buffer has been sent.
