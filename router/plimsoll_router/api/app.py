"""The HTTP routes."""

from importlib.metadata import version
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.openapi.docs import get_swagger_ui_html
from fastapi.responses import JSONResponse
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, generate_latest
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware

from plimsoll_router.api import tokenizing
from plimsoll_router.api.exchange import Endpoint, Exchange
from plimsoll_router.api.gate import Gate
from plimsoll_router.api.openai import common as openai
from plimsoll_router.api.openai.chat import CHAT
from plimsoll_router.api.openai.completions import COMPLETIONS
from plimsoll_router.api.openapi import describe_api
from plimsoll_router.api.tgi import clouds
from plimsoll_router.api.tgi import generate as tgi
from plimsoll_router.errors import CallError, InvalidRequestError
from plimsoll_router.model import Model
from plimsoll_router.service import Service
from plimsoll_router.telemetry.metrics import Metrics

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


def create_app(service: Service) -> FastAPI:
    app = FastAPI(title="Plimsoll", version=_VERSION, openapi_url=None)
    metrics = Metrics(service)
    app.add_middleware(Gate, service=service)
    if origins := service.config.allowed_origins:
        app.add_middleware(
            CORSMiddleware,
            allow_origins=origins,
            allow_methods=["GET", "POST"],
            allow_headers=["*"],
        )

    def add(path: str, endpoint: Endpoint) -> None:
        @app.post(path)
        async def generate() -> Response:
            return Exchange(service, endpoint)

    for path, endpoint in _ENDPOINTS.items():
        add(path, endpoint)

    @app.api_route("/health", methods=["GET", "HEAD"])
    @app.get("/ping")
    @app.get("/")
    async def health() -> Response:
        service.ready_model()
        return Response()

    @app.get("/info")
    async def info() -> dict[str, Any]:
        return _info(service.ready_model())

    @app.get("/v1/models")
    async def models() -> dict[str, Any]:
        name = service.ready_model().config.name
        model = {"id": name, "object": "model", "created": 0, "owned_by": name}
        return {"object": "list", "data": [model]}

    @app.get("/tokenizer_info")
    async def tokenizer_info() -> dict[str, Any]:
        text = service.ready_model().config.text
        return {**text.special_tokens, "chat_template": text.chat_templates.get("default")}

    @app.get("/api-doc/openapi.json")
    async def description() -> Response:
        return JSONResponse(describe_api(_VERSION))

    @app.get("/docs")
    async def documentation() -> Response:
        return get_swagger_ui_html(openapi_url="api-doc/openapi.json", title="Plimsoll")

    @app.get("/metrics")
    async def scrape() -> Response:
        return Response(generate_latest(metrics), media_type=CONTENT_TYPE_PLAIN_0_0_4)

    @app.exception_handler(CallError)
    async def on_call_error(request: Request, error: CallError) -> Response:
        status, body = _describe(request, error)
        return JSONResponse(body, status)

    @app.exception_handler(HTTPException)
    async def on_wrong_route(request: Request, error: HTTPException) -> Response:
        problem = f"{error.detail}: {request.method} {request.scope['path'][:200]}"
        _, body = _describe(request, InvalidRequestError(None, problem))
        if isinstance(body["error"], dict):
            body["error"]["code"] = error.status_code
        return JSONResponse(body, error.status_code, error.headers)

    return app


def _describe(request: Request, error: CallError) -> tuple[int, Any]:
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
