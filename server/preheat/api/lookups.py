"""Lookups are what the console asks in order to draw its page. They run no model, and are limited on their own."""

import asyncio
from collections import defaultdict
from collections.abc import Callable

from fastapi import Request, Response

from preheat.api.access import key_of
from preheat.api.body import Json, read_body
from preheat.api.json_writer import json_response
from preheat.billing.rates import RateLimiter
from preheat.errors import RequestError
from preheat.thread_pools import pool_for
from preheat_model.errors import LoadError


class Lookups:
    def __init__(self, limiter: RateLimiter) -> None:
        self._limiter = limiter
        self._locks_by_key = defaultdict[str, asyncio.Lock](asyncio.Lock)

    async def answer(self, request: Request, work: Callable[[bytes], Json]) -> Response:
        """A key's lookups run one at a time, so that they cannot fill the threads that all requests need."""
        key = key_of(request)
        self._limiter.take(key, "lookups", 1)
        data = await read_body(request)
        try:
            async with self._locks_by_key[key.name]:
                return await pool_for(len(data)).run(lambda: json_response(work(data)))
        except LoadError as error:
            raise RequestError(str(error)) from None


async def answer_lookup(request: Request, work: Callable[[bytes], Json]) -> Response:
    """`work` gets the request's body, in a thread."""
    lookups: Lookups = request.app.state.lookups
    return await lookups.answer(request, work)
