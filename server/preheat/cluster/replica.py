"""One model server, whose HTTP app is called through Ray instead of a socket."""

import asyncio
import contextlib
import gc
import logging
from collections.abc import AsyncIterator

from prometheus_client import Metric
from ray import serve
from starlette.types import Message, Scope

from preheat.logs import configure_logging
from preheat.startup.assembly import assembled, reload_prices, worker_config
from preheat.startup.settings import Settings

logger = logging.getLogger(__name__)


class Replica:
    async def __init__(self, settings: Settings, operator_digest: str | None) -> None:  # type: ignore[misc]
        """Ray awaits this, and sends no request until it has returned."""
        configure_logging()
        self._settings = settings
        self._resources = contextlib.AsyncExitStack()
        config = await asyncio.to_thread(worker_config, settings)
        self._app, self._service, _ = await self._resources.enter_async_context(
            assembled(settings, config, operator_digest)
        )
        info = await self._service.engine.wait_until_ready()
        for obstacle in info.obstacles:
            logger.warning("Running on the %s path, since %s.", info.path, obstacle)
        gc.freeze()
        self._supervisor = asyncio.create_task(self._service.engine.supervise())
        self._resources.callback(self._supervisor.cancel)
        self._calls: set[asyncio.Future[None]] = set()

    async def __del__(self) -> None:
        """Ray awaits this once the replica has been drained."""
        await self._resources.aclose()

    async def check_health(self) -> None:
        if self._supervisor.done():
            self._supervisor.result()

    async def reload_prices(self) -> None:
        reload_prices(self._settings, self._service.accounts)

    async def metrics(self) -> list[Metric]:
        families = list(self._service.metrics.registry.collect())
        label = {"replica": serve.get_replica_context().replica_tag}
        for family in families:
            family.samples = [sample._replace(labels=sample.labels | label) for sample in family.samples]
        return families

    async def respond(self, scope: Scope, body: bytes) -> AsyncIterator[list[Message]]:
        """The app's ASGI messages, as many at a time as are ready. Cancelling this is a hang-up."""
        incoming = asyncio.Queue[Message]()
        outgoing = asyncio.Queue[Message | None]()
        incoming.put_nowait({"type": "http.request", "body": body})
        call = asyncio.ensure_future(self._app(scope, incoming.get, outgoing.put))
        self._calls.add(call)  # The call goes on after a hang-up, to settle the bill.
        call.add_done_callback(self._calls.discard)
        call.add_done_callback(lambda _: outgoing.put_nowait(None))
        try:
            while True:
                messages = [await outgoing.get(), *(outgoing.get_nowait() for _ in range(outgoing.qsize()))]
                yield list(filter(None, messages))
                if messages[-1] is None:
                    return
        finally:
            incoming.put_nowait({"type": "http.disconnect"})
