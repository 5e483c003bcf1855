"""Puts the HTTP app together, with the routes for operators."""

from importlib.metadata import version

from fastapi import FastAPI, Request, Response
from fastapi.responses import JSONResponse
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from preheat.api.access import AccessControl
from preheat.api.cache_routes import cache_routes
from preheat.api.openai.errors import error_response
from preheat.api.openai.routes import openai_routes
from preheat.chat.service import ChatService
from preheat.errors import RequestError


def create_app(service: ChatService, *, key_digest: str | None, local_only: bool) -> FastAPI:
    app = FastAPI(title="Preheat", version=version("preheat"), redoc_url=None)
    app.add_middleware(AccessControl, key_digest=key_digest, local_only=local_only)
    app.include_router(openai_routes(service))
    app.include_router(cache_routes(service))
    for kind in (RequestError, HTTPException, ClientDisconnect, Exception):
        app.add_exception_handler(kind, _explain)

    @app.get("/health")
    async def health() -> Response:
        """200 while the model can answer, and 503 while it starts, restarts or stops."""
        state = service.engine.state
        return JSONResponse({"status": state}, 200 if state == "ready" else 503)

    @app.get("/metrics")
    async def metrics() -> Response:
        return Response(generate_latest(service.metrics.registry), media_type=CONTENT_TYPE_LATEST)

    return app


async def _explain(request: Request, error: Exception) -> Response:
    if isinstance(error, RequestError):
        return error_response(error)
    if isinstance(error, HTTPException):
        explained = RequestError(f"{error.detail}: {request.method} {request.scope['path']}")
        explained.status = error.status_code
    else:
        explained = RequestError("The server failed on this request. Its log has the details.")
        explained.status = 500
    return error_response(explained)
