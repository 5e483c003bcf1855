from fastapi import APIRouter, Request, Response

from preheat.api.anthropic.message_reply import MessageReply
from preheat.api.anthropic.message_request import CountBody, MessageBody
from preheat.api.body import Json, documented
from preheat.api.gateway import Gateway


def message_routes(gateway: Gateway) -> APIRouter:
    router = APIRouter(prefix="/v1/messages")
    model = gateway.service.model

    @router.post("", openapi_extra=documented(MessageBody))
    async def create_message(request: Request) -> Response:
        return await gateway.generate(request, MessageBody, lambda _, __, completion: MessageReply(completion, model))

    @router.post("/count_tokens", openapi_extra=documented(CountBody))
    async def count_message_tokens(request: Request) -> Json:
        return {"input_tokens": await gateway.count(request, CountBody)}

    return router
