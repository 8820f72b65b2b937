"""Who may call: the API key, and which web pages."""

from starlette.datastructures import Headers
from starlette.responses import JSONResponse, Response
from starlette.types import ASGIApp, Receive, Scope, Send

from plimsoll_router.service import Service

_PROBES = {"/", "/health", "/health/live", "/ping"}
_OPEN_TO_GET = {*_PROBES, "/metrics", "/docs", "/api-doc/openapi.json"}


class Gate:
    def __init__(self, app: ASGIApp, service: Service) -> None:
        self._app = app
        self._service = service

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await (self._refusal(scope) or self._app)(scope, receive, send)

    def _refusal(self, scope: Scope) -> Response | None:
        headers, path = Headers(scope=scope), scope["path"]
        if scope["method"] != "POST" and path in _OPEN_TO_GET:
            return None
        if not self._service.is_authorised(headers.get("authorization", "").encode("latin-1")):
            challenge = {"www-authenticate": "Bearer"}
            if not path.startswith("/v1/"):
                return Response(status_code=401, headers=challenge)
            problem = "The API key is missing or wrong. Send it as Authorization: Bearer KEY"
            error = {"message": problem, "type": "authentication_error", "param": None, "code": 401}
            return JSONResponse({"error": error}, 401, challenge)
        # A browser asks first before it lets a page send JSON to another origin, but not a form.
        origin, allowed = headers.get("origin"), self._service.config.allowed_origins
        is_form = (
            scope["method"] == "POST"
            and "json" not in headers.get("content-type", "").partition(";")[0]
        )
        is_foreign = origin is not None and origin.partition("://")[2] != headers.get("host")
        if is_foreign and is_form and not {origin, "*"} & set(allowed):
            problem = "This origin is not allowed (--cors-allow-origin)"
            return JSONResponse({"error": problem, "error_type": "validation"}, 403)
        return None
