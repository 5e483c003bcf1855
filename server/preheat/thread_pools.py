"""Where blocking work runs. Each kind has threads of its own, so that one which is stuck holds up no other."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import ParamSpec, TypeVar

from preheat.allocator import release_free_pages

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

_LARGE_BYTES = 1 << 20


class ThreadPool:
    def __init__(self, name: str, num_threads: int, *, releases_memory: bool = False) -> None:
        self._executor = ThreadPoolExecutor(num_threads, name)
        self._releases_memory = releases_memory

    def run(
        self, work: Callable[Arguments, Result], *args: Arguments.args, **kwargs: Arguments.kwargs
    ) -> asyncio.Future[Result]:
        done = asyncio.get_running_loop().run_in_executor(self._executor, partial(work, *args, **kwargs))
        if self._releases_memory:
            done.add_done_callback(lambda _: self._executor.submit(release_free_pages))
        return done


# Together these two stay within the 15 connections of SQLAlchemy's pool, with some left for the ledger.
KEY_LOOKUPS = ThreadPool("keys", 2)
STORAGE = ThreadPool("storage", 8)
"""For what may wait for a lock in the database, or for the disk."""

SMALL_REQUESTS = ThreadPool("requests", 8)
LARGE_REQUESTS = ThreadPool("large-requests", 1, releases_memory=True)
"""These take turns, so the memory that their parsing and tokenizing need does not add up."""


def pool_for(num_bytes: int) -> ThreadPool:
    """For parsing, rendering and tokenizing a request of this size."""
    return LARGE_REQUESTS if num_bytes > _LARGE_BYTES else SMALL_REQUESTS
