"""Clients differ on whether `/v1` belongs to the base URL, so a route answers with it, without it, or with it twice."""

import re

from starlette.types import ASGIApp, Receive, Scope, Send

_VERSIONED = re.compile(r"(?:/v1){0,2}(/(?:chat|completions|responses|messages|models|quote|cache|usage)(?:/.*)?)")
_UNVERSIONED = re.compile(r"/v1(/(?:tokenize|detokenize|health))")


def canonical_path(path: str) -> str:
    if match := _VERSIONED.fullmatch(path):
        return "/v1" + match[1]
    if match := _UNVERSIONED.fullmatch(path):
        return match[1]
    return path


class CanonicalPaths:
    """It must be the outermost middleware, so that the key checks and limits see only one spelling of a path."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "http":
            scope["path"] = canonical_path(scope["path"])
        await self._app(scope, receive, send)
