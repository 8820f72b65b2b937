"""Both are rendered once and kept, since anyone may ask for them without a key."""

from base64 import b64encode
from functools import cache
from hashlib import sha256
from importlib.resources import files

import orjson
from jinja2 import Environment
from starlette.responses import HTMLResponse, Response

from plimsoll_router.frontend.api.openapi import describe_api

_FILES = files("plimsoll_router.frontend.api.docs")


def description(version: str) -> Response:
    return Response(_encoded_description(version), media_type="application/json")


def page(version: str) -> Response:
    html, policy = _rendered_page(version)
    return HTMLResponse(html, headers={"content-security-policy": policy})


@cache
def _encoded_description(version: str) -> bytes:
    return orjson.dumps(describe_api(version))


@cache
def _rendered_page(version: str) -> tuple[bytes, str]:
    """The page, and a policy under which a key that is typed into it can go only to this server."""
    template, style, script = (
        (_FILES / name).read_text("utf-8") for name in ("page.html", "page.css", "page.js")
    )
    environment = Environment(autoescape=True, trim_blocks=True, lstrip_blocks=True)
    environment.filters["json"] = _json
    html = environment.from_string(template).render(
        api=describe_api(version), style=style, script=script
    )
    policy = (
        f"default-src 'none'; style-src {_digest(style)}; script-src {_digest(script)}; "
        "connect-src 'self'; form-action 'none'; base-uri 'none'"
    )
    return html.encode(), policy


def _json(value: object, is_indented: bool = False) -> str:
    return orjson.dumps(value, option=orjson.OPT_INDENT_2 * is_indented).decode()


def _digest(source: str) -> str:
    return f"'sha256-{b64encode(sha256(source.encode()).digest()).decode()}'"
