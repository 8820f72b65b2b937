"""Splits a reply format's patterns into pieces, and matches them against text as it arrives."""

import re
from bisect import bisect_right
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from enum import Enum, auto
from typing import NamedTuple

from plimsoll_router.reply_format import SLOT

SPACES = " \t\r\n"
# Llama 3 writes one and most models the other, but each is known to slip into the other's.
ARGUMENTS_KEYS = ('"arguments"', '"parameters"')
# What fills a slot, apart from the names and keys that a request lists. Rust reads these too.
SLOT_PATTERNS = {
    "id": r"[A-Za-z0-9_-]{1,40}",
    "index": r"[0-9]{1,4}",
    "key": r"""[^\x00-\x20<>"':=,(){}\[\]][^\x00-\x1f<>"':=,(){}\[\]]{0,63}""",
}
_SLOT_REGEXES = {name: re.compile(pattern) for name, pattern in SLOT_PATTERNS.items()}


class PieceKind(Enum):
    TEXT = auto()
    SPACE = auto()
    # An added token, which a grammar has to name by its id.
    TOKEN = auto()
    SLOT = auto()


class Piece(NamedTuple):
    kind: PieceKind
    text: str


Pattern = tuple[Piece, ...]


class Match(NamedTuple):
    end: int
    slots: dict[str, str]


class _Partial(Enum):
    PARTIAL = auto()


# The text ends before it is known whether the pattern matches.
PARTIAL = _Partial.PARTIAL
Outcome = Match | _Partial | None


def split(pattern: str, tokens: Collection[str]) -> Pattern:
    present = sorted((token for token in tokens if token in pattern), key=len, reverse=True)
    marks = "|".join(map(re.escape, [*present, *ARGUMENTS_KEYS]))
    parts = re.split(rf"({marks}|\$(?:{SLOT.pattern[3:-1]})|[{SPACES}]+)", pattern)
    return tuple(_piece(part, present) for part in parts if part)


def _piece(text: str, tokens: Collection[str]) -> Piece:
    if text in tokens:
        return Piece(PieceKind.TOKEN, text)
    if SLOT.fullmatch(text):
        return Piece(PieceKind.SLOT, text[1:])
    return Piece(PieceKind.TEXT if text.strip(SPACES) else PieceKind.SPACE, text)


def around(pattern: Pattern, slot: str) -> tuple[Pattern, Pattern]:
    at = pattern.index(Piece(PieceKind.SLOT, slot))
    return pattern[:at], pattern[at + 1 :]


def has_slot(pattern: Pattern, slot: str) -> bool:
    return Piece(PieceKind.SLOT, slot) in pattern


def strip(pattern: Pattern) -> tuple[str, Pattern, str]:
    """The white space at its start, what is between, and the white space at its end."""
    before = after = ""
    while pattern and pattern[0].kind is PieceKind.SPACE:
        before, pattern = before + pattern[0].text, pattern[1:]
    while pattern and pattern[-1].kind is PieceKind.SPACE:
        after, pattern = pattern[-1].text + after, pattern[:-1]
    return before, pattern, after


def spelling(pattern: Pattern) -> str:
    return "".join(piece.text for piece in pattern)


class Choices:
    """What a slot may hold. A tool can have thousands of keys, so no search goes through all."""

    def __init__(self, values: Iterable[str]) -> None:
        # White space before a value may be the pattern's.
        self._values = {value.lstrip(SPACES): value for value in values}
        self._sorted = sorted(self._values)
        self._lengths = sorted(set(map(len, self._values)), reverse=True)

    def at_start_of(self, text: str) -> Iterator[str | _Partial]:
        """Longest first, since one may begin with another."""
        later = bisect_right(self._sorted, text)
        if later < len(self._sorted) and self._sorted[later].startswith(text):
            yield PARTIAL
        for length in self._lengths:
            if length <= len(text) and text[:length] in self._values:
                yield self._values[text[:length]]


Known = Mapping[str, Choices]


def match(pattern: Pattern, text: str, at: int = 0, known: Known | None = None) -> Outcome:
    """White space may come first, where the pattern has some, and after a token."""
    if all(piece.kind is PieceKind.SPACE for piece in pattern):
        return Match(at, {})
    return _match(pattern, text, _after_space(text, at), known or {})


def longest_match(
    patterns: Sequence[Pattern], text: str, known: Known | None = None
) -> tuple[int, Match] | _Partial | None:
    """The index of the pattern that matches most of the text's start, and its match."""
    outcomes = [match(pattern, text, 0, known) for pattern in patterns]
    if PARTIAL in outcomes:
        return PARTIAL
    matches = [(index, each) for index, each in enumerate(outcomes) if isinstance(each, Match)]
    return max(matches, key=lambda each: each[1].end, default=None)


def _match(pattern: Pattern, text: str, at: int, known: Known) -> Outcome:
    for index, (kind, expected) in enumerate(pattern):
        if kind is PieceKind.SPACE:
            continue
        if index and pattern[index - 1].kind in (PieceKind.SPACE, PieceKind.TOKEN):
            at = _after_space(text, at)
        if kind is PieceKind.SLOT:
            return _match_slot(expected, pattern[index + 1 :], text, at, known)
        spellings = ARGUMENTS_KEYS if expected in ARGUMENTS_KEYS else (expected,)
        found = next((each for each in spellings if text.startswith(each, at)), None)
        if found is None:
            return PARTIAL if any(_is_cut_in(each, text, at) for each in spellings) else None
        at += len(found)
    return Match(at, {})


def _match_slot(slot: str, rest: Pattern, text: str, at: int, known: Known) -> Outcome:
    start = _after_space(text, at)
    for value in _values(slot, text[start:], known):
        if value is PARTIAL:
            return PARTIAL
        if start > at and not value.startswith(text[at:start]):
            continue
        outcome = _match(rest, text, start + len(value.lstrip(SPACES)), known)
        if isinstance(outcome, Match):
            outcome.slots[slot] = value
        if outcome is not None:
            return outcome
    return None


def _values(slot: str, text: str, known: Known) -> Iterator[str | _Partial]:
    if not text:
        yield PARTIAL
    if slot in known:
        yield from known[slot].at_start_of(text)
    if (regex := _SLOT_REGEXES.get(slot)) and (found := regex.match(text)):
        yield PARTIAL if found.end() == len(text) else found[0]


def _after_space(text: str, at: int) -> int:
    while at < len(text) and text[at] in SPACES:
        at += 1
    return at


def _is_cut_in(expected: str, text: str, at: int) -> bool:
    return len(text) - at < len(expected) and expected.startswith(text[at:])
