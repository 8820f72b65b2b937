"""Who may make a request: callers with an API key, and which web pages."""

import hmac
import os

from starlette.datastructures import Headers

from plimsoll_router.config import FrontendConfig
from plimsoll_router.errors import ForbiddenOriginError, UnauthorizedError
from plimsoll_router.frontend.transport.origins import is_foreign_form, is_from_foreign_page

_PROBES = {"/", "/health", "/health/live", "/ping"}
_OPEN_TO_GET = {*_PROBES, "/metrics", "/version", "/docs", "/api-doc/openapi.json"}
_FORBIDDEN_ORIGIN = "This origin is not allowed (--cors-allow-origin)"


def check_access(config: FrontendConfig, method: str, path: str, headers: Headers) -> None:
    """Raises UnauthorizedError or ForbiddenOriginError."""
    # Only its address protects such a server, and a browser on this machine can reach that.
    relies_on_loopback = not config.api_keys and config.is_loopback_only
    if relies_on_loopback and is_from_foreign_page(headers, config.allowed_origins):
        raise ForbiddenOriginError(_FORBIDDEN_ORIGIN)
    if method != "POST" and path in _OPEN_TO_GET:
        return
    authorization, api_key = headers.get("authorization", ""), headers.get("x-api-key", "")
    check_key(config, authorization.encode("latin-1"), api_key.encode("latin-1"))
    if not relies_on_loopback and is_foreign_form(method, headers, config.allowed_origins):
        raise ForbiddenOriginError(_FORBIDDEN_ORIGIN)


def check_key(config: FrontendConfig, authorization: bytes, api_key: bytes = b"") -> None:
    """Takes the values of Authorization and x-api-key, or empty ones. One right key is enough.

    Clients that are given a key of one kind may also send a placeholder of the other.
    """
    if not config.api_keys:
        return
    scheme, _, token = authorization.partition(b" ")
    given = [token.strip() if scheme.lower() == b"bearer" else b"", api_key.strip()]
    # Every key is compared, so the time taken does not show which one matched.
    matches = [
        hmac.compare_digest(each, os.fsencode(key))
        for each in filter(None, given)
        for key in config.api_keys
    ]
    if not any(matches):
        raise UnauthorizedError(
            "The API key is missing or wrong. Send it as Authorization: Bearer KEY, or over HTTP "
            "as x-api-key: KEY"
        )
