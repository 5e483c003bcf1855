import logging

from fastapi import APIRouter, Request, Response
from pydantic_core import to_json

from preheat.api.access import key_of
from preheat.api.body import Json, documented
from preheat.api.gateway import Gateway
from preheat.api.json_writer import json_response
from preheat.api.openai.response_reply import ResponseReply, started_response
from preheat.api.openai.response_request import RESPONSE_PREFIX, ResponseBody
from preheat.chat.completion import Completion
from preheat.chat.history import History
from preheat.chat.request import ChatRequest
from preheat.errors import ContextLengthError, NotFoundError, StorageError
from preheat.thread_pools import STORAGE

logger = logging.getLogger(__name__)


def response_routes(gateway: Gateway) -> APIRouter:
    router = APIRouter(prefix="/v1/responses")
    service = gateway.service
    histories = service.accounts.histories
    erasures = service.accounts.erasures

    def reply(body: ResponseBody, chat: ChatRequest, completion: Completion) -> ResponseReply:
        async def keep(response: Json) -> None:
            if body.store and chat.conversation and not erasures.was_erased(chat.scope, completion.arrived_at):
                # A later response does not inherit the instructions.
                messages = list(chat.conversation.messages[bool(body.instructions) :])
                messages += (output.as_message(with_reasoning=True) for output in completion.outputs if output.blocks)
                try:
                    await STORAGE.run(histories.put, chat.scope, response["id"], History(messages, response))
                except StorageError as error:  # The response has been paid for, so it is sent all the same.
                    logger.error("%s The response %s was not stored.", error, response["id"])
                    response["store"] = False

        return ResponseReply(body, completion, service.model, keep)

    @router.post("", openapi_extra=documented(ResponseBody))
    async def create_response(request: Request) -> Response:
        try:
            return await gateway.generate(request, ResponseBody, reply)
        except ContextLengthError as error:
            if not request.headers.get("originator", "").startswith("codex"):
                raise
            # Codex learns that its history is too long only from an event.
            response = started_response(RESPONSE_PREFIX, service.model.name)
            response |= {"status": "failed", "error": {"code": error.code, "message": str(error)}}
            event = to_json({"type": "response.failed", "sequence_number": 0, "response": response})
            return Response(b"event: response.failed\ndata: %b\n\n" % event, media_type="text/event-stream")

    @router.post("/input_tokens", openapi_extra=documented(ResponseBody))
    async def count_input_tokens(request: Request) -> Json:
        return {"object": "response.input_tokens", "input_tokens": await gateway.count(request, ResponseBody)}

    @router.get("/{response_id}")
    async def retrieve_response(request: Request, response_id: str) -> Response:
        if not (history := await STORAGE.run(histories.get, key_of(request).tenant, response_id)):
            raise _not_found(response_id)
        return json_response(history.reply)

    @router.delete("/{response_id}")
    async def delete_response(request: Request, response_id: str) -> Json:
        if not await STORAGE.run(histories.delete, key_of(request).tenant, response_id):
            raise _not_found(response_id)
        return {"id": response_id, "object": "response.deleted", "deleted": True}

    return router


def _not_found(response_id: str) -> NotFoundError:
    return NotFoundError(f"Response with id {response_id[:80]!r} not found.")
