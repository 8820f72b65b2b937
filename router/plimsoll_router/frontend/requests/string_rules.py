"""What a string schema allows, in Lark, for models that write a string without JSON's quoting."""

import re
from collections.abc import Iterator
from typing import Any

from plimsoll_router.errors import InvalidRequestError
from plimsoll_router.frontend.requests.rewriting.budget import RewriteError
from plimsoll_router.frontend.requests.rewriting.pattern_syntax import (
    for_whole_text,
    parsed,
    written,
)

_HEX = "[0-9a-fA-F]"
_LEAP_YEAR = "(?:[0-9]{2}(?:0[48]|[2468][048]|[13579][26])|(?:[02468][048]|[13579][26])00)"
_MONTH_AND_DAY = (
    "(?:(?:0[1-9]|1[0-2])-(?:0[1-9]|1[0-9]|2[0-8])|(?:0[13-9]|1[0-2])-(?:29|30)"
    "|(?:0[13578]|1[02])-31)"
)
_DATE = f"(?:[0-9]{{4}}-{_MONTH_AND_DAY}|{_LEAP_YEAR}-02-29)"
_HOUR_AND_MINUTE = "(?:[01][0-9]|2[0-3]):[0-5][0-9]"
_TIME = rf"{_HOUR_AND_MINUTE}:[0-5][0-9](?:\.[0-9]+)?(?:[zZ]|[+-]{_HOUR_AND_MINUTE})"
_DAYS = "(?:[0-9]+Y(?:[0-9]+M(?:[0-9]+D)?)?|[0-9]+M(?:[0-9]+D)?|[0-9]+D)"
_HOURS = "T(?:[0-9]+H(?:[0-9]+M(?:[0-9]+S)?)?|[0-9]+M(?:[0-9]+S)?|[0-9]+S)"
_LABEL = "[a-zA-Z0-9](?:[a-zA-Z0-9-]{0,61}[a-zA-Z0-9])?"
_HOSTNAME = rf"{_LABEL}(?:\.{_LABEL})*"
_OCTET = "(?:25[0-5]|2[0-4][0-9]|1[0-9]{2}|[1-9]?[0-9])"
_IPV4 = rf"{_OCTET}(?:\.{_OCTET}){{3}}"
_MAIL_WORD = "[a-zA-Z0-9!#$%&'*+/=?^_`{|}~-]+"


def _ipv6() -> str:
    """Eight groups, of which `::` stands for one or more, and an IPv4 address for the last two."""
    group = f"{_HEX}{{1,4}}"
    forms = [f"(?:{group}:){{7}}{group}", f"(?:{group}:){{6}}{_IPV4}"]
    for before in range(8):
        start = f"(?:{group}:){{{before}}}:" if before else "::"
        forms.append(start)
        if before < 7:
            forms.append(f"{start}(?:{group}:){{0,{6 - before}}}{group}")
        if before < 6:
            forms.append(f"{start}(?:{group}:){{0,{5 - before}}}{_IPV4}")
    return f"(?:{'|'.join(forms)})"


def _uri() -> str:
    def text(others: str) -> str:
        return f"(?:[a-zA-Z0-9._~!$&'()*+,;={others}-]|%{_HEX}{{2}})"

    authority = rf"(?:{text(':')}*@)?(?:\[{_ipv6()}\]|{text('')}*)(?::[0-9]*)?"
    path = f"(?://{authority}(?:/{text(':@/')}*)?|/?(?:{text(':@')}{text(':@/')}*)?)"
    return rf"[a-zA-Z][a-zA-Z0-9+.-]*:{path}(?:\?{text(':@/?')}*)?(?:#{text(':@/?')}*)?"


# The formats that llguidance enforces in JSON.
FORMATS = {
    "date": _DATE,
    "date-time": f"{_DATE}[tT]{_TIME}",
    "duration": f"P(?:{_DAYS}(?:{_HOURS})?|{_HOURS}|[0-9]+W)",
    "email": rf"{_MAIL_WORD}(?:\.{_MAIL_WORD})*@(?:{_HOSTNAME}|\[{_IPV4}\])",
    "hostname": _HOSTNAME,
    "ipv4": _IPV4,
    "ipv6": _ipv6(),
    "time": _TIME,
    "uri": _uri(),
    "uuid": f"{_HEX}{{8}}(?:-{_HEX}{{4}}){{3}}-{_HEX}{{12}}",
}
_ASCII_CLASSES = {r"\d": "[0-9]", r"\D": "[^0-9]", r"\w": "[0-9a-zA-Z_]", r"\W": "[^0-9a-zA-Z_]"}
_ESCAPE_OR_UNSAFE = re.compile(r"\\.|[/\x00-\x1f\x7f\x85\u2028\u2029]", re.DOTALL)


def raw_string_rule(field: str, schema: dict[str, Any]) -> str | None:
    """A Lark terminal expression for an adjusted schema's lengths, patterns and formats.

    None if it has none. The other keywords, `$ref` and `anyOf` among them, are the caller's.
    """
    regexes = dict.fromkeys(_regexes(field, schema))
    terms = [f"/{_ESCAPE_OR_UNSAFE.sub(_for_lark, regex)}/" for regex in regexes]
    return f"({' & '.join(terms)})" if terms else None


def _regexes(field: str, schema: dict[str, Any]) -> Iterator[str]:
    least, most = schema.get("minLength", 0), schema.get("maxLength")
    if least or most is not None:
        yield f"(?s:.{{{least:d},{'' if most is None else format(most, 'd')}}})"
    if "pattern" in schema:
        try:
            yield written(for_whole_text(parsed(schema["pattern"])))
        except RewriteError as error:
            raise InvalidRequestError(
                field, "has a `pattern` that cannot be used", str(error)
            ) from None
    if "format" in schema:
        yield FORMATS[schema["format"]]
    for part in schema.get("allOf", ()):
        if isinstance(part, dict):
            yield from _regexes(field, part)


def _for_lark(match: re.Match[str]) -> str:
    character = match[0][-1]
    if character == "/" or not character.isprintable():
        return f"\\x{{{ord(character):x}}}"
    return _ASCII_CLASSES.get(match[0], match[0])
