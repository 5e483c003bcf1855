import asyncio
import time
from dataclasses import replace
from typing import Any

from fastapi import APIRouter, Request, Response

from preheat.api.body import documented, parse_body, read_body
from preheat.api.openai.chat_reply import ChatReply
from preheat.api.openai.chat_request import ChatBody
from preheat.api.openai.usage import assessment_fields
from preheat.api.responses import LiveResponse
from preheat.billing.prices import dollars
from preheat.chat.request import ChatRequest
from preheat.chat.service import ChatService
from preheat.errors import RequestError


async def _read_chat(request: Request) -> tuple[ChatBody, ChatRequest]:
    def parse(data: bytearray) -> tuple[ChatBody, ChatRequest]:
        body = parse_body(data, ChatBody)
        return body, body.neutral()

    return await asyncio.to_thread(parse, await read_body(request))


def openai_routes(service: ChatService) -> APIRouter:
    router, started_at = APIRouter(prefix="/v1"), int(time.time())

    @router.post("/chat/completions", openapi_extra=documented(ChatBody))
    async def create_chat_completion(request: Request) -> Response:
        try:
            body, chat = await _read_chat(request)
            completion = await service.start(chat)
        except RequestError:
            service.metrics.requests.labels("refused").inc()
            raise
        reply = ChatReply(body, completion, service.model)
        return LiveResponse(completion, reply.streamed if body.stream else reply.whole)

    @router.post("/quote", openapi_extra=documented(ChatBody))
    async def quote(request: Request) -> dict[str, Any]:
        """A chat request's receipt and cache report as of now, without running it."""
        _, chat = await _read_chat(request)
        assessment, max_output = await service.quote(chat)
        max_cost = dollars(replace(assessment.receipt, output_tokens=max_output).total_cost)
        limits = {"max_completion_tokens": max_output, "max_cost": max_cost}
        return {"object": "quote", "model": service.model.name} | assessment_fields(assessment) | limits

    def describe_model() -> dict[str, Any]:
        max_context = service.engine.require_info().max_context
        identity = {"id": service.model.name, "object": "model", "created": started_at, "owned_by": "preheat"}
        return identity | {"context_length": max_context, "max_model_len": max_context}

    @router.get("/models")
    async def list_models() -> dict[str, Any]:
        return {"object": "list", "data": [describe_model()]}

    @router.get("/models/{name:path}")
    async def retrieve_model(name: str) -> dict[str, Any]:
        """Any name stands for the loaded model."""
        return describe_model()

    return router
