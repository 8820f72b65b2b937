"""Telling which web page, if any, is behind a request."""

from collections.abc import Collection
from urllib.parse import urlsplit

from starlette.datastructures import Headers

from plimsoll_proto.addresses import is_loopback


def is_from_foreign_page(headers: Headers, allowed: Collection[str]) -> bool:
    """Whether a browser sent this for a page that is neither on loopback nor in `allowed`.

    The page may have pointed its own name at 127.0.0.1 (DNS rebinding). To the browser the request
    is then same-origin, so it is sent without asking first, and a GET has no Origin header.
    """
    if "*" in allowed or not _is_from_browser(headers):
        return False
    return not any(_is_loopback(origin) or origin in allowed for origin in _page_origins(headers))


def is_foreign_form(method: str, headers: Headers, allowed: Collection[str]) -> bool:
    """A browser asks first before it lets a page send JSON to another origin, but not a form."""
    if method != "POST" or "origin" not in headers:
        return False
    origin = headers["origin"].lower()
    is_same_origin = origin.partition("://")[2] == headers.get("host", "").lower()
    is_json = "json" in headers.get("content-type", "").partition(";")[0].lower()
    return not (is_json or is_same_origin or origin in allowed or "*" in allowed)


def _is_from_browser(headers: Headers) -> bool:
    # Node's fetch sends Sec-Fetch-Mode, but not Sec-Fetch-Site.
    if "origin" in headers or "referer" in headers or "sec-fetch-site" in headers:
        return True
    # Over plain HTTP to a name, a page that withholds its Referer leaves only this mark. PowerShell
    # also begins with Mozilla, but only browsers go on to name Gecko.
    agent = headers.get("user-agent", "")
    return agent.startswith("Mozilla/") and "Gecko" in agent


def _page_origins(headers: Headers) -> list[str]:
    """The origins that the page may have. Empty if it is another site that does not say which."""
    if "origin" in headers:
        return [headers["origin"].lower()]
    # A link that opens in a tab, such as one to /docs, shows its result to the user alone.
    if headers.get("sec-fetch-dest") != "document":
        if "referer" in headers:
            return ["/".join(headers["referer"].lower().split("/", 3)[:3])]
        if headers.get("sec-fetch-site") == "cross-site":
            return []
    # A proxy in front may have ended TLS, so the scheme is not known.
    return [f"{scheme}://{headers.get('host', '').lower()}" for scheme in ("http", "https")]


def _is_loopback(origin: str) -> bool:
    try:
        return is_loopback(urlsplit(origin).hostname or "")
    except ValueError:
        return False
