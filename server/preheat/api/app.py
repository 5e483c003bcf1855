"""Puts the HTTP app together, with the routes for operators."""

from importlib.metadata import version

from fastapi import FastAPI, Request, Response
from fastapi.responses import JSONResponse
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from preheat.api.access import AccessControl
from preheat.api.anthropic.routes import message_routes
from preheat.api.cache_routes import cache_routes
from preheat.api.errors import error_response
from preheat.api.gateway import Gateway
from preheat.api.model_routes import model_routes
from preheat.api.openai.response_routes import response_routes
from preheat.api.openai.routes import completion_routes
from preheat.chat.service import ChatService
from preheat.errors import RequestError


def create_app(service: ChatService, *, key_digest: str | None, local_only: bool, keep_alive_seconds: float) -> FastAPI:
    app = FastAPI(title="Preheat", version=version("preheat"), redoc_url=None)
    app.add_middleware(AccessControl, key_digest=key_digest, local_only=local_only)
    gateway = Gateway(service, keep_alive_seconds)
    for routes in (completion_routes, response_routes, message_routes):
        app.include_router(routes(gateway))
    app.include_router(model_routes(service))
    app.include_router(cache_routes(service))
    for kind in (RequestError, HTTPException, ClientDisconnect, Exception):
        app.add_exception_handler(kind, _explain)

    @app.head("/", include_in_schema=False)
    async def probe() -> None:
        """Some clients ask this before anything else."""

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
        return error_response(error, request.scope)
    if isinstance(error, HTTPException):
        explained = RequestError(f"{error.detail}: {request.method} {request.scope['path']}")
        explained.status = error.status_code
    else:
        explained = RequestError("The server failed on this request. Its log has the details.")
        explained.status = 500
    return error_response(explained, request.scope)
