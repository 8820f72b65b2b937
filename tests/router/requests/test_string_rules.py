"""Rules for raw strings, checked by llguidance against Python's `re`."""

import itertools
import re

import pytest

from plimsoll_router.errors import InvalidRequestError
from plimsoll_router.frontend.requests.schema import adjusted
from plimsoll_router.frontend.requests.string_rules import FORMATS, raw_string_rule
from tests.support.acceptor import acceptor

TEXTS = ["".join(t) for size in range(4) for t in itertools.product('ab1/\n"٣\\', repeat=size)]


def raw_acceptor(schema):
    rule = raw_string_rule("tools", adjusted("tools", {"type": "string"} | schema))
    assert len(rule.splitlines()) == 1
    accepts = acceptor(f'start: TEXT\nTEXT: "<" {rule} ">"')
    return lambda text: accepts(f"<{text}>")


@pytest.mark.parametrize(
    "pattern",
    [
        "ab",
        "^a|b$",
        "^a$|^$",
        "(^a|b)(1$|/)",
        "^(a|b)+$",
        "(?i)^A.$",
        r"^\d\w$",
        r"^[\D][^\W]$",
        r"^[$^|(]|a\$",
        "^a/b",
        r"^a\/b",
        r"^\\/",
        "a\nb",
        "a\\\nb",
        '/ | "a"\nstart: /',
        "^(?P<stop>a)b",
        "^[]a]{2}$",
    ],
)
def test_a_pattern_is_searched_for(pattern):
    accepts = raw_acceptor({"pattern": pattern})
    expected = re.compile(re.sub(r"(?<![\\\[])\$", r"\\Z", pattern), re.ASCII)
    assert [t for t in TEXTS if accepts(t)] == [t for t in TEXTS if expected.search(t)]


def test_lengths_count_characters_and_every_part_of_all_of_applies():
    accepts = raw_acceptor(
        {"minLength": 2, "allOf": [{"maxLength": 2}, {"allOf": [{"pattern": "٣"}]}]}
    )
    assert [t for t in TEXTS if accepts(t)] == [t for t in TEXTS if len(t) == 2 and "٣" in t]


def test_a_string_that_nothing_restricts_has_no_rule():
    schema = {"type": "string", "minLength": 0, "format": "path", "allOf": [{"title": "a"}]}
    assert raw_string_rule("tools", adjusted("tools", schema)) is None


@pytest.mark.parametrize("pattern", ["a\\", "a)(b", "(a", "[a", "*", "(" * 999 + ")" * 999])
def test_a_malformed_pattern_is_refused(pattern):
    with pytest.raises(InvalidRequestError, match="`pattern`"):
        raw_string_rule("tools", {"pattern": pattern})


EXAMPLES = {
    "date": ("2024-02-29 2000-02-29 2023-12-31", "2023-02-29 1900-02-29 2023-04-31 2023-1-01"),
    "date-time": ("2024-01-30T23:59:59.5+01:00", "2024-01-30T23:59:59 2024-01-30"),
    "duration": ("P1Y2M3DT4H5M6S PT1M P2W", "P PT P1W2D"),
    "email": ("a.b+c@d.example a@[127.0.0.1]", "a..b@c a@ a@-b"),
    "hostname": ("a-b.example x", "a-.example a..b " + "a" * 64),
    "ipv4": ("255.0.10.199", "256.0.0.1 1.2.3 01.2.3.4"),
    "ipv6": (":: ::1 1:: 1:2:3:4:5:6:7:8 1::3:4:5:6:7:8 ::ffff:1.2.3.4", "1::2::3 1:2:3:4:5:6:7"),
    "time": ("00:00:00Z", "24:00:00Z 00:00:00"),
    "uri": ("https://u@a.example:1/b%20?c=/#d urn:a:b file:///a x://[::1]", "a/b a:%2 a://b:c"),
    "uuid": ("01234567-89ab-cdef-ABCD-0123456789ab", "0123456789abcdefABCD0123456789ab"),
}


@pytest.mark.parametrize("name", FORMATS)
def test_formats(name):
    accepts = raw_acceptor({"format": name})
    valid, invalid = map(str.split, EXAMPLES[name])
    assert [text for text in valid + invalid if accepts(text)] == valid
