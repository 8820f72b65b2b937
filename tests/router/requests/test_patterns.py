"""Patterns that look ahead, as llguidance enforces their rewrites, against Python's `re`."""

import itertools
import json
import random
import re

import pytest

from plimsoll_router.frontend.requests.constraint import from_schema
from tests.support.acceptor import GrammarError, acceptor

DECIMAL = r"^(?!^[-+.]*$)[+-]?0*"
LABEL = "[a-z0-9](?:[a-z0-9-]{0,61}[a-z0-9])?"


def texts(alphabet, longest):
    sizes = range(longest + 1)
    return ["".join(t) for size in sizes for t in itertools.product(alphabet, repeat=size)]


def string_acceptor(**keywords):
    accepts = acceptor(from_schema("format", {"type": "string"} | keywords).source)
    return lambda text: accepts(json.dumps(text, ensure_ascii=False))


def assert_exact(pattern, candidates):
    accepts = string_acceptor(pattern=pattern)
    expected = re.compile(pattern.replace("$", r"\Z"), re.ASCII)
    matching = list(filter(expected.search, candidates))
    assert list(filter(accepts, candidates)) == matching, pattern
    return matching


@pytest.mark.parametrize(
    ("pattern", "candidates"),
    [
        (DECIMAL + r"\d*\.?\d*$", texts("-.01x", 4)),
        (DECIMAL + r"(?:\d{0,1}|(?=[\d.]{1,4}0*$)\d{0,1}\.\d{0,2}0*$)", texts("-.01", 5)),
        (DECIMAL + r"(?:\d{0,2}$|(?=[\d.]{1,3}0*$)\d*\.\d*0*$)", texts(".01", 6)),
        (
            DECIMAL + r"(?:\d{0,38}$|(?=[\d.]{1,39}0*$)\d*\.\d*0*$)",
            ["1" * a + "." + "2" * b for a in (0, 1, 19, 38) for b in (0, 19, 20, 38, 39)],
        ),
        (r"^(?!\.)(?!.*\.\.)([a-z.]*)[a-z]@[a-z]+$", texts("a.@", 6)),
        (
            r"^P(?:\d+W|(?!.*W)(?=\d|T\d)(\d+D)?(T(?=\d)(\d+H)?)?)$",
            ["P" + t for t in texts("1WDTH", 4)],
        ),
        (
            rf"^(?=.{{1,253}}\.?$){LABEL}(?:\.{LABEL})*\.?$",
            ["a." * 126 + t for t in texts("a.", 3)],
        ),
        (r"^(?=.*[A-Z])(?=.*\d).{3,}$", texts("aA1\n", 4)),
        (r"^[A-Z]{2}(?!00|01)\d{2}$", ["AB" + t for t in texts("012", 3)]),
        (r"^(?!\s*$).+", texts(" \n\té", 3)),
        (r"\ba\b", texts("a_ é", 4)),
        (r"^(?![^\]\-a-c\\]|\x61\u0062)", texts("]-abd\\", 2)),
        (r"^\é\ \<[^[\]]$", ["é <" + t for t in texts("[]a", 2)]),
        (r"^a{,2}{$", texts("a{", 4)),
    ],
    ids=itertools.count(),
)
def test_a_rewritten_pattern_matches_the_same_texts(pattern, candidates):
    assert 0 < len(assert_exact(pattern, candidates)) < len(candidates)


def random_pattern(pick, depth=2):
    def item():
        if depth and pick.random() < 0.4:
            opening = pick.choice(["(", "(", "(?=", "(?!"])
            group = f"{opening}{random_pattern(pick, depth - 1)})"
            return group + pick.choice(["", "*", "{0,2}", "{2}"]) if opening == "(" else group
        if pick.random() < 0.2:
            return pick.choice(["^", "$", r"\b"])
        return pick.choice(["a", "b", ".", "[^a]", r"\W"]) + pick.choice(
            ["", "", "*", "+", "{1,3}"]
        )

    branches = range(pick.choice([1, 1, 2]))
    return "|".join("".join(item() for _ in range(pick.randint(1, 3))) for _ in branches)


def test_random_patterns():
    pick, candidates = random.Random(0), texts("ab-", 4)
    compared = 0
    for _ in range(100):
        start = pick.choice(["", "^"])
        pattern = f"{start}(?!{random_pattern(pick, 1)})(?:(?=){random_pattern(pick)})"
        if any(re.search(pattern, text) for text in candidates):
            assert_exact(pattern, candidates)
            compared += 1
    assert compared > 30


def test_a_local_time_is_accepted_though_it_is_called_a_time():
    accepts = string_acceptor(format="time", pattern=r"^\d\d:\d\d(?::\d\d)?$")
    assert accepts("12:30")
    assert not accepts("12:30:00Z")
    accepts = string_acceptor(format="time", pattern="^12")
    assert accepts("12:30:00Z")
    assert not accepts("12:30")


@pytest.mark.parametrize(
    "pattern",
    [
        "(?<=a)b",
        r"(a)(?!\1)",
        r"^(?!\p{L})",
        "(?!b)a.{40}$",
        "(?!b)((a{999}){999}){999}",
        "(?=a)" * 999,
    ],
    ids=itertools.count(),
)
def test_a_pattern_that_cannot_be_rewritten_is_refused(pattern):
    with pytest.raises(GrammarError, match="regex parse error"):
        string_acceptor(pattern=pattern)
