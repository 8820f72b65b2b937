"""Splits a reply format's patterns into pieces, and matches them against text as it arrives."""

import re
from collections.abc import Collection, Iterator, Mapping, Sequence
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
_SPACE = re.compile(f"[{SPACES}]*")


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


def match(
    pattern: Pattern, text: str, at: int = 0, known: Mapping[str, Collection[str]] | None = None
) -> Outcome:
    """White space may come before any piece. `known` has what each slot may hold."""
    for index, (kind, expected) in enumerate(pattern):
        if kind is PieceKind.SPACE:
            continue
        at = _SPACE.match(text, at).end()  # type: ignore[union-attr]
        if kind is PieceKind.SLOT:
            return _match_slot(expected, pattern[index + 1 :], text, at, known or {})
        spellings = ARGUMENTS_KEYS if expected in ARGUMENTS_KEYS else (expected,)
        found = next((each for each in spellings if text.startswith(each, at)), None)
        if found is None:
            return PARTIAL if any(_is_cut_in(each, text, at) for each in spellings) else None
        at += len(found)
    return Match(at, {})


def longest_match(
    patterns: Sequence[Pattern], text: str, known: Mapping[str, Collection[str]] | None = None
) -> tuple[int, Match] | _Partial | None:
    """The index of the pattern that matches most of the text's start, and its match."""
    outcomes = [match(pattern, text, 0, known) for pattern in patterns]
    if PARTIAL in outcomes:
        return PARTIAL
    matches = [(index, each) for index, each in enumerate(outcomes) if isinstance(each, Match)]
    return max(matches, key=lambda each: each[1].end, default=None)


def _match_slot(
    slot: str, rest: Pattern, text: str, at: int, known: Mapping[str, Collection[str]]
) -> Outcome:
    for value in _values(slot, text, at, known.get(slot, ())):
        if value is PARTIAL:
            return PARTIAL
        outcome = match(rest, text, at + len(value.lstrip(SPACES)), known)
        if isinstance(outcome, Match):
            outcome.slots[slot] = value
        if outcome is not None:
            return outcome
    return None


def _values(slot: str, text: str, at: int, known: Collection[str]) -> Iterator[str | _Partial]:
    """Longest first, since one name may begin with another."""
    if at == len(text) or any(_is_cut_in(each.lstrip(SPACES), text, at) for each in known):
        yield PARTIAL
    present = (each for each in known if text.startswith(each.lstrip(SPACES), at))
    yield from sorted(present, key=len, reverse=True)
    if (regex := _SLOT_REGEXES.get(slot)) and (found := regex.match(text, at)):
        yield PARTIAL if found.end() == len(text) else found[0]


def _is_cut_in(expected: str, text: str, at: int) -> bool:
    return len(text) - at < len(expected) and expected.startswith(text[at:])
