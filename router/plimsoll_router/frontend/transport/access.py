"""Who makes a request, and who may: callers with a key or a certificate, and which web pages."""

from collections.abc import Callable, Iterable, Mapping
from hashlib import sha256
from typing import Any
from urllib.parse import quote

from starlette.datastructures import Headers

from plimsoll_router.config import FrontendConfig
from plimsoll_router.errors import ForbiddenOriginError, RequestError, UnauthorizedError
from plimsoll_router.frontend.requests.keys import DEFAULT, Keys
from plimsoll_router.frontend.transport.origins import is_foreign_form, is_from_foreign_page
from plimsoll_router.messages import ANONYMOUS
from plimsoll_router.telemetry.callers import OTHER
from plimsoll_router.telemetry.record import Client

# Is told of a request that a server refuses by itself, with its route.
OnRefusal = Callable[[str, RequestError, Client], None]

_PROBES = {"/", "/health", "/health/live", "/ping"}
_OPEN_TO_GET = {*_PROBES, "/metrics", "/version", "/docs", "/api-doc/openapi.json"}
_FORBIDDEN_ORIGIN = "This origin is not allowed (--cors-allow-origin)"
_WRONG_KEY = (
    "The API key is missing or wrong. Send it as Authorization: Bearer KEY, or over HTTP as "
    "x-api-key: KEY"
)
_NAME_CHARACTERS = 128


def identify(
    config: FrontendConfig,
    keys: Keys,
    authorization: bytes,
    api_key: bytes,
    certificate_name: str | None,
) -> str | None:
    """The caller, or None if it has no valid key. Takes the values of two headers, or empty ones.

    One right key is enough: clients that have one kind may send a placeholder of the other.
    """
    if not config.needs_key:
        return certificate_name or ANONYMOUS
    scheme, _, token = authorization.partition(b" ")
    given = token.strip() if scheme.lower() == b"bearer" else b"", api_key.strip()
    caller = next(filter(None, map(keys.caller_of, given)), None)
    # A named key goes before the certificate, which may be that of a gateway for many callers.
    return (certificate_name or caller) if caller == DEFAULT else caller


def identify_http(
    config: FrontendConfig,
    keys: Keys,
    headers: Iterable[tuple[bytes, bytes]],
    certificate: Mapping[str, Any] | None,
) -> str | None:
    """`certificate` is what `ssl` gives for a client's certificate that it has verified."""
    name = None
    if certificate:
        subject = (
            value for part in certificate["subject"] for key, value in part if key == "commonName"
        )
        alternatives = (value for _, value in certificate.get("subjectAltName", ()))
        name = certificate_name([*subject, *map(str, alternatives)])
    elif config.needs_http_certificate:
        return None
    found = dict(reversed(list(headers)))
    return identify(
        config, keys, found.get(b"authorization", b""), found.get(b"x-api-key", b""), name
    )


def certificate_name(names: Iterable[str]) -> str | None:
    """From a certificate's common names and then its alternative names. It is safe in a log."""
    if not (given := next(filter(None, names), None)):
        return None
    name = quote(given, safe="@:/*", errors="surrogateescape")
    if len(name) > _NAME_CHARACTERS:
        return f"{name[: _NAME_CHARACTERS - 33]}~{sha256(name.encode()).hexdigest()[:32]}"
    return f"CN={name}" if name in (ANONYMOUS, DEFAULT, OTHER) else name


def check_access(
    config: FrontendConfig, method: str, path: str, headers: Headers, caller: str | None
) -> None:
    """Raises UnauthorizedError or ForbiddenOriginError."""
    # Only its address protects such a server, and a browser on this machine can reach that.
    relies_on_loopback = not config.needs_key and config.is_loopback_only
    if relies_on_loopback and is_from_foreign_page(headers, config.allowed_origins):
        raise ForbiddenOriginError(_FORBIDDEN_ORIGIN)
    if method != "POST" and path in _OPEN_TO_GET:
        return
    if caller is None and config.needs_http_certificate:
        also = " and a valid API key" * config.needs_key
        raise UnauthorizedError(f"This server needs a client certificate{also}")
    check_caller(caller)
    if not relies_on_loopback and is_foreign_form(method, headers, config.allowed_origins):
        raise ForbiddenOriginError(_FORBIDDEN_ORIGIN)


def check_caller(caller: str | None) -> None:
    if caller is None:
        raise UnauthorizedError(_WRONG_KEY)
