"""Who may call: the API key, and which web pages."""

from starlette.datastructures import Headers
from starlette.responses import JSONResponse, Response
from starlette.types import ASGIApp, Receive, Scope, Send

from plimsoll_router.frontend.requests.service import Service
from plimsoll_router.frontend.transport.origins import is_foreign_form, is_from_foreign_page

_PROBES = {"/", "/health", "/health/live", "/ping"}
_OPEN_TO_GET = {*_PROBES, "/metrics", "/docs", "/api-doc/openapi.json"}


class Gate:
    def __init__(self, app: ASGIApp, service: Service) -> None:
        self._app = app
        self._service = service
        # Only its address protects such a server, and a browser on this machine can reach that.
        self._relies_on_loopback = not service.config.api_keys and service.config.is_loopback_only

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await (self._refusal(scope) or self._app)(scope, receive, send)

    def _refusal(self, scope: Scope) -> Response | None:
        headers, method, path = Headers(scope=scope), scope["method"], scope["path"]
        allowed = self._service.config.allowed_origins
        if self._relies_on_loopback and is_from_foreign_page(headers, allowed):
            return _origin_refused(path)
        if method != "POST" and path in _OPEN_TO_GET:
            return None
        if not self._service.is_authorised(headers.get("authorization", "").encode("latin-1")):
            return _key_refused(path)
        if not self._relies_on_loopback and is_foreign_form(method, headers, allowed):
            return _origin_refused(path)
        return None


def _key_refused(path: str) -> Response:
    challenge = {"www-authenticate": "Bearer"}
    if not path.startswith("/v1/"):
        return Response(status_code=401, headers=challenge)
    problem = "The API key is missing or wrong. Send it as Authorization: Bearer KEY"
    error = {"message": problem, "type": "authentication_error", "param": None, "code": 401}
    return JSONResponse({"error": error}, 401, challenge)


def _origin_refused(path: str) -> Response:
    problem = "This origin is not allowed (--cors-allow-origin)"
    if not path.startswith("/v1/"):
        return JSONResponse({"error": problem, "error_type": "validation"}, 403)
    error = {"message": problem, "type": "permission_error", "param": None, "code": 403}
    return JSONResponse({"error": error}, 403)
