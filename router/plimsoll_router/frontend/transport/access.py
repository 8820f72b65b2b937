"""Who may make a request: callers with an API key, and which web pages."""

import hmac
import os

from starlette.datastructures import Headers

from plimsoll_router.config import FrontendConfig
from plimsoll_router.errors import ForbiddenOriginError, UnauthorizedError
from plimsoll_router.frontend.transport.origins import is_foreign_form, is_from_foreign_page

_PROBES = {"/", "/health", "/health/live", "/ping"}
_OPEN_TO_GET = {*_PROBES, "/metrics", "/docs", "/api-doc/openapi.json"}
_FORBIDDEN_ORIGIN = "This origin is not allowed (--cors-allow-origin)"


def check_access(config: FrontendConfig, method: str, path: str, headers: Headers) -> None:
    """Raises UnauthorizedError or ForbiddenOriginError."""
    # Only its address protects such a server, and a browser on this machine can reach that.
    relies_on_loopback = not config.api_keys and config.is_loopback_only
    if relies_on_loopback and is_from_foreign_page(headers, config.allowed_origins):
        raise ForbiddenOriginError(_FORBIDDEN_ORIGIN)
    if method != "POST" and path in _OPEN_TO_GET:
        return
    check_key(config, headers.get("authorization", "").encode("latin-1"))
    if not relies_on_loopback and is_foreign_form(method, headers, config.allowed_origins):
        raise ForbiddenOriginError(_FORBIDDEN_ORIGIN)


def check_key(config: FrontendConfig, authorization: bytes) -> None:
    """`authorization` is the value of that header, or empty."""
    if not config.api_keys:
        return
    scheme, _, token = authorization.partition(b" ")
    # Every key is compared, so the time taken does not show which one matched.
    matches = [hmac.compare_digest(token.strip(), os.fsencode(key)) for key in config.api_keys]
    if scheme.lower() != b"bearer" or not any(matches):
        raise UnauthorizedError(
            "The API key is missing or wrong. Send it as Authorization: Bearer KEY"
        )
