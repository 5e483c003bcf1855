"""Who may use the server, and as whom."""

import asyncio
import ipaddress
import time
from collections.abc import Collection
from typing import NamedTuple
from urllib.parse import urlsplit

from cachetools import LRUCache
from starlette.datastructures import Headers
from starlette.requests import Request
from starlette.types import ASGIApp, Receive, Scope, Send

from preheat.api.errors import error_response
from preheat.billing.keys import OPERATOR, STALE_SECONDS, Key, KeyRing, Lookup, digest_key
from preheat.errors import ForbiddenError, RequestError, StorageError, UnauthorizedError
from preheat.thread_pools import KEY_LOOKUPS

_OPEN_PATHS = ("/", "/health")
CONSOLE_FILES = "/console/"
_MONITORING_PATIENCE_SECONDS = 0.5


class AccessRules(NamedTuple):
    operator_digest: str | None = None
    """The digest of the key that was given at start-up."""
    local_only: bool = True
    """With no keys at all, keep web pages from using the server."""
    cors_origins: Collection[str] = ()


def key_of(request: Request) -> Key:
    key: Key = request.scope["preheat.key"]
    return key


class AccessControl:
    def __init__(self, app: ASGIApp, keys: KeyRing, rules: AccessRules) -> None:
        self._app = app
        self._keys = keys
        self._rules = rules
        self._lookups = LRUCache[tuple[str, ...], tuple[float, Lookup]](4096)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "http" and scope["path"] not in _OPEN_PATHS and not scope["path"].startswith(CONSOLE_FILES):
            try:
                is_for_metrics = scope["path"] == "/metrics"
                scope["preheat.key"] = key = await self._identify(Headers(scope=scope), is_for_metrics)
                needed_role = "metrics" if is_for_metrics else "user"
                if key.role not in ("admin", needed_role):
                    raise ForbiddenError(f"A key with the role {key.role!r} may not use this route.", code="wrong_role")
            except RequestError as error:
                return await error_response(error, scope)(scope, receive, send)
        return await self._app(scope, receive, send)

    async def _identify(self, headers: Headers, may_be_stale: bool) -> Key:
        scheme, _, token = headers.get("authorization", "").partition(" ")
        offered = [token if scheme.lower() == "bearer" else "", headers.get("x-api-key", "")]
        digests = tuple(digest_key(secret.strip()) for secret in offered if secret)
        if self._rules.operator_digest in digests:
            return OPERATOR
        lookup = await self._look_up(digests, may_be_stale)
        if lookup.key:
            return lookup.key
        if lookup.any_exist or self._rules.operator_digest:
            message = "The API key is missing, wrong or revoked. Send it as `Authorization: Bearer KEY`."
            raise UnauthorizedError(message, code="invalid_api_key")
        if self._rules.local_only:
            self._require_local(headers)
        return OPERATOR

    async def _look_up(self, digests: tuple[str, ...], may_be_stale: bool) -> Lookup:
        """Monitoring may go by an old answer, since it is needed most while the database is locked or down."""
        now = time.monotonic()
        known = self._lookups.get(digests)
        if known and now < known[0] + STALE_SECONDS:
            return known[1]
        may_give_up = known and may_be_stale
        try:
            async with asyncio.timeout(_MONITORING_PATIENCE_SECONDS if may_give_up else None):
                lookup = await KEY_LOOKUPS.run(self._keys.look_up, digests)
        except (StorageError, TimeoutError):
            if known and may_give_up:
                return known[1]
            raise
        self._lookups[digests] = now, lookup
        return lookup

    def _require_local(self, headers: Headers) -> None:
        origins = self._rules.cors_origins
        places = {"host": "//" + headers.get("host", "localhost"), "origin": headers.get("origin", "//localhost")}
        for name, url in places.items():
            if not (_names_this_machine(url) or (name == "origin" and (url in origins or "*" in origins))):
                message = f"Without an API key, the {name} header must name this machine. Create a key to lift this."
                raise ForbiddenError(message, code="foreign_origin")


def _names_this_machine(url: str) -> bool:
    host = ""
    try:
        host = urlsplit(url).hostname or ""
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost" or host.endswith(".localhost")
