"""Takes a request of any dialect to the one request path."""

import secrets
from collections.abc import Callable
from typing import TypeVar

from fastapi import Request, Response

from preheat.api.access import key_of
from preheat.api.body import parse_body, read_body
from preheat.api.generation_fields import GenerationBody
from preheat.api.rate_headers import rate_headers
from preheat.api.replies import LiveResponse, Reply
from preheat.chat.completion import Completion
from preheat.chat.request import ChatRequest
from preheat.chat.request_log import log_refusal
from preheat.chat.service import ChatService
from preheat.errors import RequestError
from preheat.thread_pools import pool_for

Body = TypeVar("Body", bound=GenerationBody)

AFFINITY = "preheat.affinity"
AFFINITY_LENGTH = 8
"""A cluster's ingress names the conversation in the scope. Ids start with that name, for routing follow-ups."""


class Gateway:
    def __init__(self, service: ChatService, keep_alive_seconds: float) -> None:
        self.service = service
        self._keep_alive_seconds = keep_alive_seconds

    async def read(self, request: Request, kind: type[Body]) -> tuple[Body, ChatRequest]:
        key = key_of(request)
        self.service.accounts.limiter.take(key, "requests", 1)

        def parse(data: bytes) -> tuple[Body, ChatRequest]:
            body = parse_body(data, kind)
            body.recall(self.service.accounts.histories, key.tenant)
            chat = body.neutral(key.tenant)
            _ = chat.num_characters  # They are counted now, so that the event loop does not have to.
            return body, chat

        data = await read_body(request)
        return await pool_for(len(data)).run(parse, data)

    async def generate(
        self, request: Request, kind: type[Body], reply: Callable[[Body, ChatRequest, Completion], Reply]
    ) -> Response:
        key = key_of(request)
        limiter = self.service.accounts.limiter
        request_id = kind.id_prefix + request.scope.get(AFFINITY, "") + secrets.token_hex(12)
        headers = {"x-request-id": request_id, "request-id": request_id}
        try:
            body, chat = await self.read(request, kind)
            completion = await self.service.start(chat, key, request_id)
        except RequestError as error:
            self.service.metrics.requests.labels("refused").inc()
            log_refusal(request_id, key, error)
            error.headers |= headers | rate_headers(limiter.rates(key))
            raise
        headers |= rate_headers(limiter.rates(key))
        try:
            written = reply(body, chat, completion)
        except BaseException:
            completion.close()
            raise
        return LiveResponse(written, headers, streams=body.stream, keep_alive_seconds=self._keep_alive_seconds)

    async def count(self, request: Request, kind: type[Body]) -> int:
        return await self.service.count_tokens((await self.read(request, kind))[1])
