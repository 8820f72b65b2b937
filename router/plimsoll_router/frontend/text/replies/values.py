"""Turns one value, as a model writes it, into JSON while it arrives."""

import operator
import re
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import orjson

from plimsoll_router.frontend.text.replies.patterns import SPACES
from plimsoll_router.frontend.text.stops import partial_match_start

# Templates that print a value with Jinja's `string` give Python's spellings.
WORDS = {"true": "true", "false": "false", "null": "null"}
WORDS |= {"True": "true", "False": "false", "None": "null"}
_NUMBER_CHARACTERS = re.compile(r"[-+.eE0-9]+")
_STRING_TEXT = {'"': re.compile(r'[^"\\]+'), "'": re.compile(r"[^'\\]+")}
_ESCAPE_LENGTHS = {"x": 4, "U": 10}
_PYTHON_ESCAPE = re.compile(r"\\(x[0-9a-f]{2}|U000[1-9a-f][0-9a-f]{4})")
# Where a value may be a string, Python's spelling is read in one go, which is slow.
_LONGEST_PYTHON_VALUE = 4096
_INTEGER = re.compile(r"-?(0|[1-9][0-9]{0,999})")
NUMBER_CHECKS: dict[str, Callable[[float, float], bool]] = {
    "minimum": operator.ge,
    "maximum": operator.le,
    "exclusiveMinimum": operator.gt,
    "exclusiveMaximum": operator.lt,
    "multipleOf": lambda value, step: (
        bool(step) and abs(value) < 1e300 and round(value / step, 9) % 1 == 0
    ),
}
_JSON_TYPES = {dict: "object", list: "array", bool: "boolean", int: "integer", float: "number"}


def escape(text: str) -> str:
    """As it is written inside a JSON string."""
    return orjson.dumps(text)[1:-1].decode()


class ValueReader:
    """JSON passes unchanged. A grammar has checked the value, so this only finds its way."""

    __slots__ = ("_closers", "_expects_key", "_is_in_number", "_own_quote", "_quote", "is_done")

    def __init__(self, quote: str = '"') -> None:
        self.is_done = False
        self._own_quote = None if quote in _STRING_TEXT else quote
        self._closers = bytearray()  # of the arrays and objects that are open
        self._quote: str | None = None  # of the string that is open
        self._expects_key = self._is_in_number = False

    def read(self, text: str) -> tuple[str, str]:
        """The JSON for as much as can be read now, and the text that is left."""
        pieces, at = [], 0
        while at < len(text) and not self.is_done:
            step = self._read_string(text, at) if self._quote else self._read_structure(text, at)
            if step is None:
                break
            pieces.append(step[0])
            at = step[1]
        return "".join(pieces), text[at:]

    def _read_string(self, text: str, at: int) -> tuple[str, int] | None:
        quote = self._quote
        assert quote is not None
        if text.startswith(quote, at):
            self._quote, self.is_done = None, not self._closers
            return '"', at + len(quote)
        if quote == self._own_quote:
            end = text.find(quote, at)
            end = end if end >= 0 else partial_match_start(text, quote)
            return (escape(text[at:end]), end) if end > at else None
        if plain := _STRING_TEXT[quote].match(text, at):
            return plain[0] if quote == '"' else escape(plain[0]), plain.end()
        end = at + _ESCAPE_LENGTHS.get(text[at + 1 : at + 2], 2)
        if end > len(text):
            return None
        if text[at + 1] in _ESCAPE_LENGTHS:
            # What is left as it is is not JSON, so a value that may be a string stays one.
            is_valid = _PYTHON_ESCAPE.fullmatch(text, at, end)
            return escape(chr(int(text[at + 2 : end], 16))) if is_valid else text[at:end], end
        return "'" if text[at + 1] == "'" else text[at:end], end

    def _read_structure(self, text: str, at: int) -> tuple[str, int] | None:
        character, own_quote = text[at], self._own_quote
        if self._is_in_number or (character in "-0123456789" and not self._has_bare_key()):
            number = _NUMBER_CHARACTERS.match(text, at)
            self._is_in_number = number is not None
            self.is_done = not (number or self._closers)
            return (number[0], number.end()) if number else ("", at)
        if character in SPACES:
            return character * bool(self._closers), at + 1
        for quote in [own_quote] if own_quote else _STRING_TEXT:
            if text.startswith(quote, at):
                self._quote, self._expects_key = quote, False
                return '"', at + len(quote)
            if quote.startswith(text[at:]):
                return None
        if character in "{[]},:":
            return self._read_punctuation(character), at + 1
        return self._read_word(text, at)

    def _has_bare_key(self) -> bool:
        return self._expects_key and self._own_quote is not None

    def _read_punctuation(self, character: str) -> str:
        if character in "{[":
            self._closers += b"}" if character == "{" else b"]"
        elif character in "}]":
            del self._closers[-1:]
            self.is_done = not self._closers
        self._expects_key = character in "{," and self._closers.endswith(b"}")
        return f"{character} " if self._own_quote and character in ",:" else character

    def _read_word(self, text: str, at: int) -> tuple[str, int] | None:
        if self._has_bare_key():
            if (end := text.find(":", at)) < 0:
                return None
            self._expects_key = False
            return f'"{escape(text[at:end])}"', end
        for word, in_json in WORDS.items():
            if text.startswith(word, at):
                self.is_done = not self._closers
                return in_json, at + len(word)
        return None if any(word.startswith(text[at:]) for word in WORDS) else (text[at], at + 1)


class Scalars(NamedTuple):
    """The numbers, booleans and null that one branch of a schema allows."""

    types: frozenset[str]
    listed: list[Any] | None
    bounds: Mapping[str, float]

    def allows(self, value: Any, kind: str) -> bool:
        if kind not in self.types and not (kind == "integer" and "number" in self.types):
            return False
        if self.listed is not None:
            return any(
                each == value and (each is value or kind != "boolean") for each in self.listed
            )
        is_number = kind in ("integer", "number")
        return not is_number or all(NUMBER_CHECKS[k](value, v) for k, v in self.bounds.items())


class ValueTypes(NamedTuple):
    """What a schema allows for one argument. It settles whether `12` is a string or a number."""

    types: frozenset[str]
    # The strings that it lists in `enum` and `const`.
    strings: frozenset[str] = frozenset()
    # None if all values of its types are allowed.
    branches: tuple[Scalars, ...] | None = None

    @property
    def needs_whole_value(self) -> bool:
        """Whether a value of any length may have to end before its type is known."""
        return "string" in self.types and not self.types <= {"string", "null", "boolean"}

    def may_not_be_string(self, start: str) -> bool:
        """`start` is the first few characters of the value."""
        if not start:
            return True
        if start[0] in "{[":
            return ("object" if start[0] == "{" else "array") in self.types
        if start[0] in "-0123456789":
            is_number = _NUMBER_CHARACTERS.fullmatch(start) is not None
            return is_number and not self.types.isdisjoint({"integer", "number"})
        return len(self.types) > 1 and any(word.startswith(start) for word in WORDS)

    def to_json(self, text: str) -> str:
        if text not in self.strings and self.may_not_be_string(text[:8]):
            if text == text.strip() and self._allows(text):
                return text
            reader = ValueReader()
            written, rest = reader.read(text[:_LONGEST_PYTHON_VALUE] + " ")
            is_whole = reader.is_done and rest == " " and len(text) <= _LONGEST_PYTHON_VALUE
            if is_whole and self._allows(written):
                return written
        return f'"{escape(text)}"'

    def _allows(self, written: str) -> bool:
        try:
            value = int(written) if _INTEGER.fullmatch(written) else orjson.loads(written)
        except orjson.JSONDecodeError:
            return False
        kind = _JSON_TYPES.get(type(value), "null")
        if self.branches is None or kind in ("object", "array"):
            return Scalars(self.types, None, {}).allows(value, kind)
        return any(branch.allows(value, kind) for branch in self.branches)


ANY_TYPE = ValueTypes(frozenset([*_JSON_TYPES.values(), "null", "string"]))
