"""Puts the HTTP app together, with the routes for operators."""

from importlib.metadata import version

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.middleware.cors import CORSMiddleware
from fastapi.responses import JSONResponse
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from preheat.api.access import AccessControl, AccessRules
from preheat.api.anthropic.routes import message_routes
from preheat.api.body import invalid
from preheat.api.cache_routes import cache_routes
from preheat.api.errors import error_response
from preheat.api.gateway import Gateway
from preheat.api.lookups import Lookups
from preheat.api.model_routes import model_routes
from preheat.api.openai.response_routes import response_routes
from preheat.api.openai.routes import completion_routes
from preheat.api.paths import CanonicalPaths
from preheat.api.token_routes import token_routes
from preheat.api.usage_routes import usage_routes
from preheat.billing.keys import KeyRing
from preheat.chat.service import ChatService
from preheat.errors import RequestError


def create_app(service: ChatService, rules: AccessRules, *, keep_alive_seconds: float) -> FastAPI:
    app = FastAPI(title="Preheat", version=version("preheat"), redoc_url=None)
    app.add_middleware(AccessControl, keys=KeyRing(service.accounts.database), rules=rules)
    if rules.cors_origins:
        anything = ["*"]
        app.add_middleware(CORSMiddleware, list(rules.cors_origins), anything, anything, expose_headers=anything)
    app.state.lookups = Lookups(service.accounts.limiter)
    app.add_middleware(CanonicalPaths)
    gateway = Gateway(service, keep_alive_seconds)
    for routes in (completion_routes, response_routes, message_routes, token_routes):
        app.include_router(routes(gateway))
    app.include_router(model_routes(service))
    app.include_router(cache_routes(service))
    app.include_router(usage_routes(service.accounts.database))
    for kind in (RequestError, RequestValidationError, HTTPException, ClientDisconnect, Exception):
        app.add_exception_handler(kind, _explain)

    @app.get("/health")
    async def health() -> Response:
        """200 while the model can answer, and 503 while it starts, restarts or stops."""
        engine = service.engine
        if engine.state != "ready":
            return JSONResponse({"status": engine.state}, 503)
        reason = "; ".join(engine.reasons_for_path) or None
        info = engine.require_info()
        return JSONResponse({"status": "ready", "path": info.path, "reason": reason, "quantization": info.quantization})

    @app.get("/metrics")
    async def metrics() -> Response:
        return Response(generate_latest(service.metrics.registry), media_type=CONTENT_TYPE_LATEST)

    return app


async def _explain(request: Request, error: Exception) -> Response:
    if isinstance(error, RequestError):
        return error_response(error, request.scope)
    if isinstance(error, RequestValidationError):
        explained = invalid(error.errors()[0]["loc"][1:], error.errors()[0]["msg"])
    elif isinstance(error, HTTPException):
        explained = RequestError(f"{error.detail}: {request.method} {request.scope['path']}", headers=error.headers)
        explained.status = error.status_code
    else:
        explained = RequestError("The server failed on this request. Its log has the details.")
        explained.status = 500
    return error_response(explained, request.scope)
