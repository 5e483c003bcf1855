"""Who may use the server."""

import hmac
import ipaddress
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.requests import Request
from starlette.types import ASGIApp, Receive, Scope, Send

from preheat.api.errors import error_response
from preheat.billing.keys import digest_key
from preheat.cache.keys import Scope as CacheScope
from preheat.errors import ForbiddenError, RequestError, UnauthorizedError

_OPEN_PATHS = ("/", "/health", "/docs", "/openapi.json")


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost" or host.endswith(".localhost")


def tenant_of(request: Request) -> str:
    return CacheScope().tenant


class AccessControl:
    """With a key, requests must carry it. With none, `local_only` keeps web pages from using the server."""

    def __init__(self, app: ASGIApp, key_digest: str | None, local_only: bool) -> None:
        self._app, self._key_digest, self._local_only = app, key_digest, local_only

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "http" and scope["path"] not in _OPEN_PATHS:
            try:
                self._check(Headers(scope=scope))
            except RequestError as error:
                return await error_response(error, scope)(scope, receive, send)
        return await self._app(scope, receive, send)

    def _check(self, headers: Headers) -> None:
        if self._key_digest:
            scheme, _, token = headers.get("authorization", "").partition(" ")
            offered = [token if scheme.lower() == "bearer" else "", headers.get("x-api-key", "")]
            if not any(hmac.compare_digest(digest_key(key.strip()), self._key_digest) for key in offered):
                message = "The API key is missing or wrong. Send it as `Authorization: Bearer KEY`."
                raise UnauthorizedError(message, code="invalid_api_key")
        elif self._local_only:
            for name, prefix in (("host", "//"), ("origin", "")):
                if name in headers and not _names_this_machine(prefix + headers[name]):
                    message = f"Without an API key, the {name} header must name this machine. Start with --api-key."
                    raise ForbiddenError(message, code="foreign_origin")


def _names_this_machine(url: str) -> bool:
    try:
        return _is_loopback(urlsplit(url).hostname or "")
    except ValueError:
        return False
