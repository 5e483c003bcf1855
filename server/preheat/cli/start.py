"""Starts the worker before the server's own libraries are imported, so that both processes import at once."""

import signal

import uvloop

from preheat.engine.process import WorkerProcess
from preheat.startup.settings import Settings


def run_server(settings: Settings) -> None:
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # A KeyboardInterrupt would wait for the download's threads.
    signal.signal(signal.SIGHUP, signal.SIG_IGN)  # It is ignored until there are prices to reload.
    uvloop.run(_start(settings))


async def _start(settings: Settings) -> None:
    worker = await WorkerProcess.spawn()
    try:
        from preheat.cli.serve import serve

        await serve(settings, worker)
    finally:
        await worker.end()
