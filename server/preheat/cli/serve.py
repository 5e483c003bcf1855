"""`preheat serve`: starts the worker and the HTTP server, and stops them in order."""

import asyncio
import gc
import ipaddress
import os
import signal
import socket
from pathlib import Path

import uvicorn
import uvloop
from starlette.types import ASGIApp

from preheat.api.app import create_app
from preheat.billing.database import Database
from preheat.billing.keys import KEY_FILE, digest_key, stored_key_digest
from preheat.billing.pins import PinBook
from preheat.billing.prices import Prices
from preheat.chat.served_model import ServedModel
from preheat.chat.service import ChatService
from preheat.cli.banner import banner
from preheat.cli.settings import Settings, read_text_file
from preheat.engine.client import Engine
from preheat.engine.messages import CacheConfig, WorkerConfig
from preheat.errors import SettingsError
from preheat.logs import configure_logging
from preheat_model.checkpoint import Checkpoint
from preheat_model.config import ModelConfig


def run_server(settings: Settings) -> None:
    configure_logging()
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")  # its thread pool would take the kernels' cores
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # a KeyboardInterrupt would wait for the download's threads
    with _listen(settings) as listener:
        key_digest = _key_digest(settings)
        uvloop.run(_serve(settings, _worker_config(settings), listener, key_digest))


def _listen(settings: Settings) -> socket.socket:
    """First of all, so that a busy port is reported before a download."""
    try:
        found = socket.getaddrinfo(settings.host, settings.port, type=socket.SOCK_STREAM)
        family, _, _, _, address = min(found, key=lambda entry: entry[0])  # IPv4, where the name has both
        has_key = settings.api_key or settings.generate_api_key
        if not (ipaddress.ip_address(address[0]).is_loopback or has_key or settings.allow_no_key):
            raise SettingsError(
                f"--host {settings.host} opens the server to other machines. Set --api-key, or pass --allow-no-key."
            )
        return socket.create_server(address, family=family, backlog=2048)
    except (OSError, UnicodeError) as error:
        reason = str(getattr(error, "strerror", error)).partition(" (while")[0]
        raise SettingsError(
            f"Cannot listen on {settings.host}, port {settings.port}: {reason}. Choose another --port or --host."
        ) from None


def _key_digest(settings: Settings) -> str | None:
    if settings.api_key:
        return digest_key(settings.api_key)
    if not settings.generate_api_key:
        return None
    digest, new_key = stored_key_digest(settings.data_dir)
    if new_key:
        print(f"Your API key, shown only this once: {new_key}", flush=True)
    else:
        print(f"Using the API key made earlier. Delete {settings.data_dir / KEY_FILE} to get a new one.", flush=True)
    return digest


def _worker_config(settings: Settings) -> WorkerConfig:
    checkpoint = Checkpoint.fetch(settings.model, revision=settings.revision, with_weights=not settings.random_weights)
    model = ModelConfig.parse(checkpoint.read_json("config.json"), settings.rope_scaling)
    if settings.max_context and settings.max_context > model.max_context:
        raise SettingsError(f"--max-context: this model reads at most {model.max_context} tokens. See --rope-scaling.")
    return WorkerConfig(
        checkpoint=checkpoint,
        model=model,
        device=settings.device,
        threads=settings.threads,
        plain_torch=settings.plain_torch,
        random_weights=settings.random_weights,
        speculates=not settings.no_speculation,
        max_context=settings.max_context or model.max_context,
        cache=CacheConfig(
            device_bytes=settings.cache_device,
            ram_bytes=settings.cache_ram,
            disk_bytes=settings.cache_disk,
            data_dir=settings.data_dir.absolute(),
            disk_write_rate=settings.cache_write_rate,
            expiry_seconds=settings.cache_days * 24 * 3600,
            min_tokens=settings.min_cache_tokens,
        ),
    )


def _served_model(settings: Settings, config: WorkerConfig) -> ServedModel:
    folder = Path(settings.model).expanduser()
    return ServedModel(
        settings.model_name or (folder.resolve().name if folder.is_dir() else settings.model),
        config.checkpoint,
        vocab_size=config.model.vocab_size,
        template=read_text_file(settings.chat_template) if settings.chat_template else None,
        template_variables=settings.template_kwargs,
    )


class _DrainingServer(uvicorn.Server):
    """On SIGTERM or Ctrl-C it takes no new requests, and fails those that outlast the drain with a retryable error."""

    def __init__(self, app: ASGIApp, engine: Engine, drain_seconds: float) -> None:
        config = uvicorn.Config(
            app,
            log_config=None,
            access_log=False,
            lifespan="off",
            ws="none",
            proxy_headers=False,
            timeout_keep_alive=75,  # longer than clients and proxies keep an idle connection, so they close it
            timeout_graceful_shutdown=int(drain_seconds) + 3,
        )
        super().__init__(config)
        self._engine, self._drain_seconds = engine, drain_seconds

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        reason = "The server is shutting down. Try again."
        asyncio.get_running_loop().call_later(self._drain_seconds, self._engine.fail_all, reason)
        await super().shutdown(sockets)


async def _serve(settings: Settings, config: WorkerConfig, listener: socket.socket, key_digest: str | None) -> None:
    engine = Engine(config, max_jobs=settings.max_queue)
    await engine.spawn()
    try:
        pins = PinBook(Database(settings.data_dir), min_tokens=settings.min_cache_tokens)
        pins.list_live()  # migrates the file, or finds out now that it cannot be read
        service = ChatService(_served_model(settings, config), engine, Prices(), pins, preheats=not settings.no_preheat)
        app = create_app(
            service,
            key_digest=key_digest,
            local_only=not settings.allow_no_key,
            keep_alive_seconds=settings.keep_alive_seconds,
        )
        server = _DrainingServer(app, engine, settings.drain_seconds)
        url = _url_of(listener)

        async def run_engine() -> None:
            try:
                await engine.wait_until_ready()
                gc.freeze()
                facts = {"needs_key": bool(key_digest), "random_weights": settings.random_weights}
                print(banner(service, url, wanted_context=config.max_context, **facts), flush=True)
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
        supervisor.cancel()
    finally:
        await engine.stop()


def _url_of(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    if ipaddress.ip_address(host).is_unspecified:
        host = "::1" if ":" in host else "127.0.0.1"
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
