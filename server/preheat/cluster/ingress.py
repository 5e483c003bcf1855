"""Takes HTTP from Ray's proxy, and relays each request to its conversation's replica."""

import asyncio
from collections.abc import AsyncIterator
from dataclasses import dataclass
from typing import Any

from fastapi import Request, Response
from fastapi.responses import StreamingResponse
from prometheus_client import CONTENT_TYPE_LATEST, Metric, generate_latest
from pydantic_core import to_json
from ray.exceptions import RayError
from ray.serve.exceptions import RayServeException
from ray.serve.handle import DeploymentHandle
from starlette.types import Message

from preheat.api.body import read_body
from preheat.api.errors import anthropic_error, error_response, openai_error
from preheat.api.gateway import AFFINITY
from preheat.api.paths import canonical_path
from preheat.cluster.affinity import affinity_of
from preheat.errors import RequestError, UnavailableError
from preheat.thread_pools import pool_for

_SCOPE_FIELDS = ("type", "http_version", "method", "scheme", "path", "raw_path", "query_string", "headers")
_REPLICA_FAILURES = (RayError, RayServeException)


class Ingress:
    def __init__(self, replicas: DeploymentHandle[Any]) -> None:
        self._replicas = replicas

    async def __call__(self, request: Request) -> Response:
        request.scope["path"] = canonical_path(request.scope["path"])
        try:
            response = await self._relay(request)
            # A 200 means that the replica accepted the caller's key.
            is_scrape = request.scope["path"] == "/metrics" and response.status_code == 200
            return await self._all_metrics() if is_scrape else response
        except _REPLICA_FAILURES:
            return error_response(_replica_stopped(), request.scope)
        except RequestError as error:
            return error_response(error, request.scope)

    async def _relay(self, request: Request) -> Response:
        body = await read_body(request)
        scope = {name: request.scope[name] for name in _SCOPE_FIELDS if name in request.scope}
        conversation = await pool_for(len(body)).run(affinity_of, body) if body else None
        affinity = conversation or ""
        scope[AFFINITY] = affinity
        call: Any = self._replicas.options(method_name="respond", stream=True, session_id=affinity).remote(scope, body)
        messages = _flattened(call)
        start = await anext(messages)
        # Ray's proxy adds an x-request-id of its own.
        headers = {name.decode(): value.decode() for name, value in start["headers"] if name != b"x-request-id"}
        if headers.get("content-type", "").startswith("text/event-stream"):
            return StreamingResponse(_events(messages, request), start["status"], headers)
        if "content-length" not in headers:  # It is a large reply, which comes in chunks.
            return StreamingResponse((message["body"] async for message in messages), start["status"], headers)
        return Response(b"".join([message.get("body", b"") async for message in messages]), start["status"], headers)

    async def _all_metrics(self) -> Response:
        """Merge the metrics of all replicas. A scrape of one at random would make every counter jump about."""
        merged: dict[str, Metric] = {}
        for answer in await self._replicas.broadcast("metrics").results_async(timeout_s=5, return_exceptions=True):
            if isinstance(answer, BaseException):
                continue
            for family in answer:
                total = merged.setdefault(family.name, Metric(family.name, family.documentation, family.type))
                total.samples += family.samples
        return Response(generate_latest(_Families(list(merged.values()))), media_type=CONTENT_TYPE_LATEST)


@dataclass
class _Families:
    families: list[Metric]

    def collect(self) -> list[Metric]:
        return self.families


async def _flattened(call: Any) -> AsyncIterator[Message]:
    try:
        async for messages in call:
            for message in messages:
                yield message
    except (asyncio.CancelledError, GeneratorExit):
        call.cancel()
        raise


async def _events(messages: AsyncIterator[Message], request: Request) -> AsyncIterator[bytes]:
    try:
        async for message in messages:
            yield message["body"]
    except _REPLICA_FAILURES:
        if request.scope["path"].startswith("/v1/messages"):
            shape = anthropic_error
        else:
            shape = openai_error
        yield b"event: error\ndata: %b\n\n" % to_json(shape(_replica_stopped()))


def _replica_stopped() -> UnavailableError:
    return UnavailableError("The replica stopped. Try again.", code="worker_stopped")
