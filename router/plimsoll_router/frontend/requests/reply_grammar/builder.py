"""Collects the rules of a Lark grammar, and writes a reply format's patterns in Lark.

llguidance's lexer is greedy and never goes back. So wherever two things may begin alike, each has
to be one terminal until they differ, or they have to be cut into terminals alike.
"""

import re
from collections.abc import Iterable, Mapping, Sequence
from itertools import groupby

from plimsoll_router.errors import InvalidRequestError
from plimsoll_router.frontend.requests.constraint import literal
from plimsoll_router.frontend.text.allowance import current_allowance
from plimsoll_router.frontend.text.cancellation import raise_if_cancelled
from plimsoll_router.frontend.text.replies.patterns import (
    ARGUMENTS_KEYS,
    SLOT_PATTERNS,
    Pattern,
    Piece,
    PieceKind,
    strip,
)
from plimsoll_router.messages import FALLBACK_PREFIX

ANY = "/(?s:.*)/"
SOME = "/(?s:.+)/"
ANY_SPACE = r"/[ \t\r\n]*/"
_SYMBOL = re.compile(r'[rR]\d+|"(?:[^"\\]|\\.)*"')
_JSON_PUNCTUATION = re.compile(r'([{}\[\],:"])')


def either(options: Iterable[str]) -> str:
    """Each group and each rule takes llguidance 1 to 3 KiB, so a lone symbol is left bare."""
    joined = " | ".join(dict.fromkeys(options))
    return joined if _SYMBOL.fullmatch(joined) else f"({joined})"


def without(expression: str, starts: Sequence[str] = (), inside: Sequence[str] = ()) -> str:
    """The texts that begin with none of `starts`, and contain none of `inside`."""
    if starts:
        expression = f"({expression}) & ~({either(starts)} {ANY})"
    if inside:
        expression = f"({expression}) & ~({ANY} {either(inside)} {ANY})"
    return f"({expression})"


def optional_space(written: str) -> str:
    """It is bounded, or a model may generate white space until its token limit."""
    if written == " ":
        return "/ ?/"
    return rf"/[ \n\t]{{0,{len(written) + 1}}}/" if written else '""'


class Builder:
    def __init__(self, token_ids: Mapping[str, int]) -> None:
        self.token_ids = token_ids
        self._lines: list[str] = []
        self._names: dict[str, str] = {}
        self._count, self._allowance = 0, current_allowance()

    def source(self) -> str:
        return "\n".join(self._lines)

    def new_name(self) -> str:
        self._count += 1
        return f"r{self._count}"

    def define(self, name: str, body: str, fallbacks: Sequence[str] = ()) -> None:
        """If `body` does not compile, the first of `fallbacks` that does takes its place."""
        self._lines += f"{name}: {body}", *(FALLBACK_PREFIX + each for each in fallbacks)
        self.charge(len(body) + sum(map(len, fallbacks)))

    def charge(self, characters: int) -> None:
        raise_if_cancelled()
        self._allowance.grammar_characters_left -= characters
        if self._allowance.grammar_characters_left < 0:
            self._allowance.is_exceeded = True
            raise InvalidRequestError("tools", "have schemas that are too complex")

    def rule(self, body: str, fallbacks: Sequence[str] = (), attributes: str = "") -> str:
        key = f"{attributes}:{body}"
        if key not in self._names:
            self._names[key] = self.new_name()
            self.define(self._names[key] + attributes, body, fallbacks)
        return self._names[key]

    def terminal(self, body: str, fallbacks: Sequence[str] = ()) -> str:
        if not fallbacks and _SYMBOL.fullmatch(body):
            return body
        if body not in self._names:
            self._names[body] = self.new_name().upper()
            self.define(self._names[body], body, fallbacks)
        return self._names[body]

    def lazy(self, body: str) -> str:
        """A terminal that ends at its first match."""
        return self.rule(self.terminal(body), attributes="[lazy]")

    def token(self, text: str) -> str:
        """A rule, since llguidance makes a new terminal each time that a token is written out."""
        return self.rule(f"<[{self.token_ids[text]}]>")

    def sequence(self, pattern: Pattern, as_json: bool = False, **slots: str) -> str:
        """`slots` has terminal expressions. With `as_json`, it is cut into terminals as JSON is."""
        symbols: list[str] = []
        for is_token, group in groupby(pattern, lambda piece: piece.kind is PieceKind.TOKEN):
            run = tuple(group)
            if is_token:
                symbols += (self.token(piece.text) for piece in run)
                continue
            # Sentencepiece tokenizers put a space after an added token.
            if symbols and run[0].kind is not PieceKind.SPACE:
                run = (Piece(PieceKind.SPACE, " "), *run)
            for part in _json_lexemes(run) if as_json else [run]:
                symbols.append(self.terminal(" ".join(_expression(p, slots) for p in part)))
        return " ".join(symbols) or '""'

    def loosely(self, pattern: Pattern, **slots: str) -> str:
        """All the text that the parser takes for this pattern, but for white space before it."""
        terms = []
        for piece in strip(pattern)[1]:
            terms.append(ANY_SPACE if piece.kind is PieceKind.SPACE else _expression(piece, slots))
            terms += [ANY_SPACE] * (piece.kind is PieceKind.TOKEN)
        return " ".join(terms)

    def text_until(self, end: Piece, marks: str, starts: Sequence[str] = ()) -> str:
        """Any text, with any of the tokens `marks` in it, through the first `end`."""
        spelled = literal(end.text)
        if end.kind is PieceKind.TOKEN:
            return f"{self.text(marks, starts, [spelled])} {self.token(end.text)}"
        return self.text_through(spelled, marks, starts)

    def text_through(self, end: str, marks: str, starts: Sequence[str] = ()) -> str:
        first = self.lazy(without(f"{ANY} {end}", starts))
        if not marks:
            return first
        text, last = self.text(marks, starts, [end]), self.lazy(f"{ANY} {end}")
        return either([first, f"{text} {marks} {last}"])

    def text(self, marks: str, starts: Sequence[str] = (), inside: Sequence[str] = ()) -> str:
        """Any text, or none. Added tokens are not text to llguidance, so `marks` names them."""
        first = self.terminal(without(SOME, starts, inside))
        later = self.terminal(without(SOME, inside=inside))
        return self.rule(f"{first}? ({marks} {later}?)*" if marks else f"{first}?")


def _expression(piece: Piece, slots: Mapping[str, str]) -> str:
    if piece.kind is PieceKind.SLOT:
        return slots.get(piece.text) or f"/{SLOT_PATTERNS[piece.text]}/"
    if piece.kind is PieceKind.SPACE:
        return optional_space(piece.text)
    if piece.text in ARGUMENTS_KEYS:
        return either(map(literal, ARGUMENTS_KEYS))
    return literal(piece.text)


def _json_lexemes(run: Pattern) -> list[Pattern]:
    lexemes: list[Pattern] = []
    is_in_string = False
    for piece in run:
        is_plain = piece.kind is PieceKind.TEXT and piece.text not in ARGUMENTS_KEYS
        for text in filter(None, _JSON_PUNCTUATION.split(piece.text) if is_plain else [piece.text]):
            last = lexemes[-1][-1].text if lexemes else ""
            follows_separator = piece.kind is PieceKind.SPACE and last in (",", ":")
            if not (is_in_string or follows_separator):
                lexemes.append(())
            lexemes[-1] += (piece._replace(text=text),)
            is_in_string ^= text == '"'
    # The last key and its colon are one terminal, which outlasts the answer's. So what the parser
    # takes for a call can go on only as a call.
    ends_with_key = len(lexemes) > 1 and lexemes[-1][0].text == ":"
    return [*lexemes[:-2], lexemes[-2] + lexemes[-1]] if ends_with_key else lexemes
