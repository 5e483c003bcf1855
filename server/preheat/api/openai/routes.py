from dataclasses import replace

from fastapi import APIRouter, Request, Response

from preheat.api.body import Json, documented
from preheat.api.gateway import Gateway
from preheat.api.openai.chat_reply import ChatReply
from preheat.api.openai.chat_request import ChatBody
from preheat.api.openai.completions import CompletionBody, CompletionReply
from preheat.api.usage import completion_receipt
from preheat.billing.prices import dollars


def completion_routes(gateway: Gateway) -> APIRouter:
    router = APIRouter(prefix="/v1")
    service = gateway.service
    model = gateway.service.model

    @router.post("/chat/completions", openapi_extra=documented(ChatBody))
    async def create_chat_completion(request: Request) -> Response:
        return await gateway.generate(request, ChatBody, lambda body, _, completion: ChatReply(body, completion, model))

    @router.post("/completions", openapi_extra=documented(CompletionBody))
    async def create_completion(request: Request) -> Response:
        return await gateway.generate(
            request, CompletionBody, lambda body, _, completion: CompletionReply(body, completion, model)
        )

    @router.post("/quote", openapi_extra=documented(ChatBody))
    async def quote(request: Request) -> Json:
        """A chat request's receipt and cache report as of now, without running it."""
        _, chat = await gateway.read(request, ChatBody)
        assessment, max_output = await service.quote(chat)
        max_cost = dollars(replace(assessment.receipt, output_tokens=max_output).total_cost)
        limits = {"max_completion_tokens": max_output, "max_cost": max_cost}
        return {"object": "quote", "model": model.name} | completion_receipt(assessment) | limits

    return router
