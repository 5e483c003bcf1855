"""Looking at the cache, and erasing from it."""

from typing import Any

from fastapi import APIRouter, Request
from pydantic import ConfigDict, Field

from preheat.api.access import key_of
from preheat.api.body import WireModel, invalid, parse_body, read_body
from preheat.cache.keys import Selection
from preheat.chat.service import ChatService
from preheat.engine.messages import MeasureUse
from preheat.errors import ForbiddenError
from preheat.thread_pools import STORAGE, pool_for
from preheat_model.batch import PAGE_SIZE


class EraseBody(WireModel):
    # A misspelt field must not erase everything. With `forbid`, pydantic would describe each of thousands.
    model_config = ConfigDict(extra="allow")

    cache_salt: str | None = Field(default=None, max_length=1024)


def cache_routes(service: ChatService) -> APIRouter:
    router = APIRouter(prefix="/v1")

    @router.get("/cache")
    async def describe_cache(request: Request, all_tenants: bool = False) -> dict[str, Any]:
        """The caller's use of each tier, and its live pins. An admin key may ask for those of all tenants."""
        key = key_of(request)
        if all_tenants and key.role != "admin":
            message = "Only an admin key may see other tenants' cache."
            raise ForbiddenError(message, param="all_tenants", code="wrong_role")
        tenant = None if all_tenants else key.tenant
        info = service.engine.require_info()
        use = await service.engine.ask(MeasureUse(tenant))
        sizes = {name: each.num_pages * PAGE_SIZE * info.bytes_per_token for name, each in use.items()}
        if info.draft_model:
            for name, each in (await service.engine.ask(MeasureUse(tenant, of_draft_model=True))).items():
                sizes[name] += each.num_pages * PAGE_SIZE * info.draft_model.bytes_per_token
        tiers = {
            name: {"tokens": use[name].num_tokens, "bytes": sizes[name], "capacity_tokens": capacity}
            for name, capacity in info.capacity_tokens.items()
        }
        pins = [
            {"id": pin.digest.hex()[:16], "tokens": pin.num_tokens, "ttl_seconds": pin.ttl_seconds}
            | {"expires_at": int(pin.expires_at), "model": model}
            for _, model, pin in await STORAGE.run(service.accounts.pins.list_live, tenant)
        ]
        return {"object": "cache", "tiers": tiers, "pins": pins}

    @router.delete("/cache")
    async def erase_cache(request: Request, cache_salt: str | None = None) -> dict[str, Any]:
        """Erase the caller's entries and pins from every tier, or only those of one `cache_salt`."""
        if unknown := request.query_params.keys() - {"cache_salt"}:
            raise invalid([min(unknown)], "is not a parameter of this route")
        data = await read_body(request) or b"{}"
        body = await pool_for(len(data)).run(parse_body, data, EraseBody)
        if body.model_extra:
            raise invalid([min(body.model_extra)[:80]], "is not a field of this route")
        if cache_salt is None:
            cache_salt = body.cache_salt
        await service.accounts.erasures.erase(Selection.of(key_of(request).tenant, cache_salt))
        return {"object": "cache", "deleted": True}

    return router
