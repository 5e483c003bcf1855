"""`preheat serve`: gives the worker its model, starts the HTTP server, and stops them in order."""

import asyncio
import contextlib
import gc
import ipaddress
import signal
import socket
from functools import partial

import uvicorn
from starlette.types import ASGIApp

from preheat.api.connection import LimitedConnection
from preheat.cli.banner import banner
from preheat.engine.client import Engine
from preheat.engine.messages import WorkerConfig
from preheat.engine.process import WorkerProcess
from preheat.errors import SettingsError
from preheat.logs import configure_logging
from preheat.startup.assembly import assembled, reload_prices, worker_config
from preheat.startup.authentication import needs_key, operator_digest, require_guarded
from preheat.startup.settings import Settings


async def serve(settings: Settings, worker: WorkerProcess) -> None:
    configure_logging()
    settings.read_prices()  # A mistake in the prices is reported before a download.
    with _listen(settings) as listener:
        key_digest = operator_digest(settings)
        await _serve(settings, worker_config(settings), worker, listener, key_digest)


def _listen(settings: Settings) -> socket.socket:
    """Bind the port. This comes first, so that a busy port is reported before a download."""
    try:
        found = socket.getaddrinfo(settings.host, settings.port, type=socket.SOCK_STREAM)
        # IPv4 is preferred where the name has both kinds of address.
        family, _, _, _, address = min(found, key=lambda entry: entry[0])
        require_guarded(settings, is_loopback=ipaddress.ip_address(address[0]).is_loopback)
        return socket.create_server(address, family=family, backlog=2048)
    except (OSError, UnicodeError) as error:
        reason = str(getattr(error, "strerror", error)).partition(" (while")[0]
        raise SettingsError(
            f"Cannot listen on {settings.host}, port {settings.port}: {reason}. Choose another --port or --host."
        ) from None


class _DrainingServer(uvicorn.Server):
    """On SIGTERM or Ctrl-C it takes no new requests, and fails those that outlast the drain with a retryable error."""

    def __init__(self, app: ASGIApp, engine: Engine, settings: Settings) -> None:
        config = uvicorn.Config(
            app,
            http=partial(LimitedConnection, stall_seconds=settings.stall_seconds),  # type: ignore[arg-type]
            log_config=None,
            access_log=False,
            lifespan="off",
            ws="none",
            proxy_headers=False,
            # This is longer than clients and proxies keep an idle connection, so they close it first.
            timeout_keep_alive=75,
            timeout_graceful_shutdown=int(settings.drain_seconds) + 3,
        )
        super().__init__(config)
        self._engine = engine
        self._drain_seconds = settings.drain_seconds

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        reason = "The server is shutting down. Try again."
        asyncio.get_running_loop().call_later(self._drain_seconds, self._engine.fail_all, reason)
        await super().shutdown(sockets)


async def _serve(
    settings: Settings, config: WorkerConfig, worker: WorkerProcess, listener: socket.socket, key_digest: str | None
) -> None:
    async with assembled(settings, config, key_digest, worker) as (app, service, leftovers):
        asyncio.get_running_loop().add_signal_handler(signal.SIGHUP, reload_prices, settings, service.accounts)
        engine = service.engine
        server = _DrainingServer(app, engine, settings)
        url = _url_of(listener)

        async def run_engine() -> None:
            try:
                await engine.wait_until_ready()
                gc.freeze()
                facts = {"needs_key": needs_key(settings), "random_weights": settings.random_weights}
                text = banner(service, leftovers, url, wanted_context=config.max_context, **facts)
                with contextlib.suppress(OSError):  # The terminal may have been closed while the model loaded.
                    print(text, flush=True)
                await engine.supervise()
            finally:
                server.should_exit = True

        supervisor = asyncio.create_task(run_engine())
        # Uvicorn raises the signal again after draining. Ignoring it then lets the worker be stopped in order.
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, lambda *_: None)
        await server.serve([listener])
        if supervisor.done():
            supervisor.result()
        await service.accounts.finish_billing()  # The worker must still be running, to say what it computed.
        supervisor.cancel()


def _url_of(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    if ipaddress.ip_address(host).is_unspecified:
        host = "::1" if ":" in host else "127.0.0.1"
    if ":" in host:
        return f"http://[{host}]:{port}"
    return f"http://{host}:{port}"
