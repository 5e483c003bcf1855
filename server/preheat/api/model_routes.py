"""The loaded model, with the fields of both vendors, since they share the path."""

from datetime import UTC, datetime

from fastapi import APIRouter

from preheat.api.body import Json
from preheat.chat.service import ChatService


def model_routes(service: ChatService) -> APIRouter:
    router = APIRouter(prefix="/v1/models")
    name = service.model.name
    started_at = datetime.now(UTC)

    def describe_model() -> Json:
        max_context = service.engine.require_info().max_context
        openai = {"id": name, "object": "model", "created": int(started_at.timestamp()), "owned_by": "preheat"}
        anthropic = {"type": "model", "display_name": name, "lifecycle": "active", "created_at": started_at}
        return openai | anthropic | dict.fromkeys(["context_length", "max_model_len", "max_input_tokens"], max_context)

    @router.get("")
    async def list_models() -> Json:
        return {"object": "list", "data": [describe_model()], "has_more": False, "first_id": name, "last_id": name}

    @router.get("/{any_name:path}")
    async def retrieve_model(any_name: str) -> Json:
        """Any name stands for the loaded model."""
        return describe_model()

    return router
