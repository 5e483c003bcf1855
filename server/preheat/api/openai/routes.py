import time
from typing import Any

from fastapi import APIRouter, Request, Response

from preheat.api.body import documented, read_body
from preheat.api.openai.chat_reply import ChatReply
from preheat.api.openai.chat_request import ChatBody
from preheat.api.responses import LiveResponse
from preheat.chat.service import ChatService
from preheat.errors import RequestError


def openai_routes(service: ChatService) -> APIRouter:
    router, started_at = APIRouter(prefix="/v1"), int(time.time())

    @router.post("/chat/completions", openapi_extra=documented(ChatBody))
    async def create_chat_completion(request: Request) -> Response:
        try:
            body = await read_body(request, ChatBody)
            completion = await service.start(body.neutral())
        except RequestError:
            service.metrics.requests.labels("refused").inc()
            raise
        reply = ChatReply(body, completion, service.model)
        return LiveResponse(completion, reply.streamed if body.stream else reply.whole)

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
