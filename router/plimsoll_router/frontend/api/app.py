"""The HTTP routes."""

from collections.abc import Awaitable, Callable
from importlib.metadata import version
from typing import Any

from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import Request
from starlette.responses import HTMLResponse, JSONResponse, Response
from starlette.routing import Route
from starlette.types import ASGIApp, Receive, Scope, Send

from plimsoll_router.errors import InvalidRequestError, RequestError, UnavailableError
from plimsoll_router.frontend.api import tokenizing
from plimsoll_router.frontend.api.exchange import EndpointApp
from plimsoll_router.frontend.api.openai import common as openai
from plimsoll_router.frontend.api.openai.chat import CHAT
from plimsoll_router.frontend.api.openai.completions import COMPLETIONS
from plimsoll_router.frontend.api.openapi import DOCUMENTATION_PAGE, describe_api
from plimsoll_router.frontend.api.tgi import clouds
from plimsoll_router.frontend.api.tgi import generate as tgi
from plimsoll_router.frontend.requests.model import Model
from plimsoll_router.frontend.requests.service import Service
from plimsoll_router.frontend.transport.gate import Gate
from plimsoll_router.telemetry.metrics import scrape

_VERSION = version("plimsoll")
_ENDPOINTS = {
    "/v1/completions": COMPLETIONS,
    "/v1/chat/completions": CHAT,
    "/generate": tgi.GENERATE,
    "/generate_stream": tgi.GENERATE_STREAM,
    "/": tgi.ROOT,
    "/invocations": clouds.INVOCATIONS,
    "/vertex": clouds.VERTEX,
    "/tokenize": tokenizing.TOKENIZE,
    "/chat_tokenize": tokenizing.CHAT_TOKENIZE,
    "/detokenize": tokenizing.DETOKENIZE,
}


def create_app(service: Service) -> ASGIApp:
    posts = {path: EndpointApp(service, endpoint) for path, endpoint in _ENDPOINTS.items()}
    routes = [Route(path, _as_handler(page, service)) for path, page in _PAGES.items()]
    routes += [Route(path, post, methods=["POST"]) for path, post in posts.items()]
    handlers: Any = {RequestError: _on_call_error, HTTPException: _on_wrong_route}
    routed = Starlette(routes=routes, exception_handlers=handlers)

    def dispatch(scope: Scope, receive: Receive, send: Send) -> Awaitable[None]:
        # A stream would pass through each of the framework's layers for each token.
        post = posts.get(scope["path"]) if scope["method"] == "POST" else None
        return (post or routed)(scope, receive, send)

    app: ASGIApp = Gate(dispatch, service)
    if origins := service.config.allowed_origins:
        app = CORSMiddleware(app, origins, ["GET", "POST"], allow_headers=["*"])
    return app


def _probe(service: Service, passes: bool) -> Response:
    if not passes:
        raise UnavailableError(service.phase.value)
    return Response()


def _readiness(service: Service) -> Response:
    return _probe(service, service.is_ready)


def _models(service: Service) -> Response:
    name = service.ready_model().config.name
    model = {"id": name, "object": "model", "created": 0, "owned_by": name}
    return JSONResponse({"object": "list", "data": [model]})


def _tokenizer_info(service: Service) -> Response:
    text = service.ready_model().config.text
    template = text.chat_templates.get("default")
    return JSONResponse({**text.special_tokens, "chat_template": template})


_PAGES: dict[str, Callable[[Service], Response]] = {
    "/metrics": lambda service: Response(scrape(service), media_type=CONTENT_TYPE_PLAIN_0_0_4),
    "/health": _readiness,
    "/health/live": lambda service: _probe(service, service.is_alive),
    "/ping": _readiness,
    "/": _readiness,
    "/info": lambda service: JSONResponse(_info(service.ready_model())),
    "/v1/models": _models,
    "/tokenizer_info": _tokenizer_info,
    "/api-doc/openapi.json": lambda _: JSONResponse(describe_api(_VERSION)),
    "/docs": lambda _: HTMLResponse(DOCUMENTATION_PAGE),
}


def _as_handler(
    page: Callable[[Service], Response], service: Service
) -> Callable[[Request], Awaitable[Response]]:
    async def handle(_: Request) -> Response:  # a plain function would be run on a thread
        return page(service)

    return handle


async def _on_call_error(request: Request, error: RequestError) -> Response:
    status, body = _describe(request, error)
    return JSONResponse(body, status)


async def _on_wrong_route(request: Request, error: HTTPException) -> Response:
    problem = f"{error.detail}: {request.method} {request.scope['path'][:200]}"
    _, body = _describe(request, InvalidRequestError(None, problem))
    if isinstance(body["error"], dict):
        body["error"]["code"] = error.status_code
    return JSONResponse(body, error.status_code, error.headers)


def _describe(request: Request, error: RequestError) -> tuple[int, Any]:
    api = openai if request.scope["path"].startswith("/v1/") else tgi
    status, body = api.describe_error(error, {})
    return status, body


def _info(model: Model) -> dict[str, Any]:
    config, limits, caps = model.config, model.limits, model.limits.caps
    return {
        "model_id": config.name,
        "model_sha": config.sha,
        "model_dtype": f"torch.{config.dtype}",
        "model_device_type": config.device,
        "model_pipeline_tag": "text-generation",
        "max_concurrent_requests": caps.max_concurrent_requests,
        "max_best_of": caps.max_best_of,
        "max_stop_sequences": caps.max_stop_sequences,
        "max_top_n_tokens": caps.max_top_n_tokens,
        "max_client_batch_size": caps.max_client_batch_size,
        "max_input_tokens": limits.max_input_tokens,
        "max_input_length": limits.max_input_tokens,
        "max_total_tokens": limits.max_total_tokens,
        "max_batch_total_tokens": model.pool_tokens,
        "max_batch_prefill_tokens": config.step_tokens,
        "max_batch_size": config.batch_size,
        "payload_limit": caps.payload_limit,
        "max_call_bytes": limits.max_call_bytes,
        "num_shard": len(config.shards.addresses),
        "memory": {term.name: term.bytes for term in model.capacity.memory},
        "memory_limit": model.capacity.memory_limit,
        # TGI's clients expect these, though nothing here depends on them.
        "validation_workers": 2,
        "waiting_served_ratio": 0.3,
        "max_waiting_tokens": 20,
        "sha": None,
        "docker_label": None,
        "router": "plimsoll",
        "version": _VERSION,
    }
