"""Rewrites patterns without the lookaheads and word boundaries that llguidance lacks."""

from collections.abc import Sequence
from itertools import takewhile

from plimsoll_router.frontend.requests.rewriting.automata import automaton
from plimsoll_router.frontend.requests.rewriting.budget import Budget
from plimsoll_router.frontend.requests.rewriting.elimination import regex_of
from plimsoll_router.frontend.requests.rewriting.pattern_syntax import (
    LOOKAHEADS,
    WORD_BOUNDARIES,
    Branches,
    Item,
    parsed,
    written,
)

NO_TEXT = r"^[^\s\S]$"
_START = Item("^")


def plain_patterns(pattern: str) -> list[str]:
    """A text has all of these exactly if it has the pattern.

    Leading lookaheads are kept apart, since one automaton for two bounds on length is very large.
    """
    budget = Budget()
    budget.spend(len(pattern))
    branches = parsed(pattern)
    if len(branches) > 1 or branches[0][:1] != (_START,):
        return [_plain([branches], [], budget)]
    leading = list(takewhile(_is_lookahead, branches[0][1:]))
    rest = (_START, *branches[0][1 + len(leading) :])
    patterns = [_plain([(rest,)], [], budget)]
    for item in leading:
        inner = tuple(b if b[:1] == (_START,) else (_START, *b) for b in item.branches)
        found, absent = ([inner], []) if item.text == "(?=" else ([], [inner])
        patterns.append(_plain(found, absent, budget))
    return patterns


def one_pattern(found: Sequence[str], absent: Sequence[str], budget: Budget) -> str:
    """A text has it exactly if it has each of `found` and none of `absent`."""
    budget.spend(sum(map(len, (*found, *absent))))
    return _plain(list(map(parsed, found)), list(map(parsed, absent)), budget)


def _plain(found: list[Branches], absent: list[Branches], budget: Budget) -> str:
    if len(found) == 1 and not absent and not _looks_around(found[0]):
        return written(found[0])
    regex = regex_of(automaton(found, absent, budget), budget)
    return NO_TEXT if regex is None else f"^{regex}$"


def _is_lookahead(item: Item) -> bool:
    return item.text in LOOKAHEADS and not item.quantifier


def _looks_around(branches: Branches) -> bool:
    return any(
        item.text in (*LOOKAHEADS, *WORD_BOUNDARIES) or _looks_around(item.branches)
        for branch in branches
        for item in branch
    )
