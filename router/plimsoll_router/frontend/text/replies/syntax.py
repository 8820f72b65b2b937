"""A reply format taken apart, once, into what the parser and the grammar both work from."""

import re
from collections.abc import Collection
from dataclasses import dataclass

from plimsoll_router.frontend.text.replies.patterns import (
    Pattern,
    Piece,
    PieceKind,
    around,
    has_slot,
    split,
    strip,
)
from plimsoll_router.reply_format import ArgumentFormat, CallFormat, ReplyFormat

# A tag that is ordinary text to the tokenizer, or the start of one such as <function=.
_TAG = re.compile(r"<[^<>]+>|\[[A-Z_/]+\]|<[^<>]{2,}$")


@dataclass(frozen=True)
class Enclosure:
    """Free text between two patterns, such as reasoning, or a string that has no escapes."""

    opening: Pattern
    # The white space that the template puts before the text, and after it.
    first_padding: str
    last_padding: str
    # The piece that ends the text, if any does, and the rest of the closing pattern.
    end: Piece | None
    rest: Pattern
    # The white space after all that.
    next_padding: str

    @classmethod
    def of(cls, pattern: Pattern, slot: str) -> "Enclosure":
        opening, closing = around(pattern, slot)
        first_padding = ""
        if opening and opening[-1].kind is PieceKind.SPACE:
            opening, first_padding = opening[:-1], opening[-1].text
        last_padding, closing, next_padding = strip(closing)
        if not closing and slot == "value" and last_padding:  # one argument on each line
            closing, last_padding = (Piece(PieceKind.TEXT, last_padding),), ""
        end, rest = _first_mark(closing) if closing else (None, ())
        return cls(opening, first_padding, last_padding, end, rest, next_padding)

    @property
    def closing(self) -> Pattern:
        return (self.end, *self.rest) if self.end else ()


@dataclass(frozen=True)
class TaggedArguments:
    # Around a value that is written as in JSON.
    opening: Pattern
    closing: Pattern
    string: Enclosure | None
    separator: Pattern
    quote: str
    # Whether strings and other values have the same tags, so that only a schema tells them apart.
    is_ambiguous: bool

    @classmethod
    def of(cls, form: ArgumentFormat, tokens: Collection[str]) -> "TaggedArguments":
        opening, closing = around(split(form.value, tokens), "value")
        string = Enclosure.of(split(form.string, tokens), "value") if form.string else None
        is_ambiguous = string is not None and strip(string.opening)[1] == strip(opening)[1]
        separator = split(form.separator, tokens)
        return cls(opening, closing, string, separator, form.quote, is_ambiguous)


@dataclass(frozen=True)
class CallSyntax:
    """One way to write a call."""

    # What comes before the arguments in the first call of a reply, and in a later one.
    first_head: Pattern
    later_head: Pattern | None
    tail: Pattern
    # The start of `first_head` by which a call is told from content, and the rest of it.
    trigger: Pattern
    after_trigger: Pattern
    # Whether a call may begin only where content may. Otherwise it may also follow content.
    is_anchored: bool

    @classmethod
    def of(cls, call: str, form: CallFormat, tokens: Collection[str]) -> "CallSyntax":
        head, tail = around(split(call, tokens), "arguments")
        first = (*split(form.opening, tokens), *head)
        later = None if form.separator is None else (*split(form.separator, tokens), *head)
        body = first[bool(strip(first)[0]) :]
        starts_with_mark = bool(body) and (
            body[0].kind is PieceKind.TOKEN or _TAG.match(body[0].text) is not None
        )
        if starts_with_mark and len(form.call) == 1:
            mark, rest = _first_mark(body)
            return cls(first, later, tail, (mark,), rest, is_anchored=False)
        trigger, rest = _through_name(body)
        can_follow_content = (
            form.after_content is not None
            and len(form.call) == 1
            and trigger[0].kind is trigger[-1].kind is PieceKind.TEXT
            and not any(piece.kind is PieceKind.TOKEN for piece in trigger)
        )
        if not rest and form.arguments is None and strip(trigger)[1][-1].kind is PieceKind.SLOT:
            # Or any word that begins with a tool's name would be a call.
            trigger += (Piece(PieceKind.TEXT, "{"),)
        return cls(first, later, tail, trigger, rest, is_anchored=not can_follow_content)


class Syntax:
    def __init__(self, form: ReplyFormat, tokens: Collection[str]) -> None:
        """`tokens` are the added tokens that a grammar does not take for text."""
        self.format, calls = form, form.calls
        self.reasoning: Enclosure | None = None
        if form.reasoning is not None:
            self.reasoning = Enclosure.of(split(form.reasoning, tokens), "reasoning")
        enclosures = (Enclosure.of(split(each, tokens), "content") for each in form.content)
        # Content may always come without any of these.
        self.contents = [each for each in enclosures if each.opening]
        self.calls = [CallSyntax.of(call, calls, tokens) for call in calls.call]
        # Where content is free, a call in a spelling that is not known would pass for content.
        self.calls_beside_content = self.calls
        if len(self.calls) == 1 and self.calls[0].is_anchored and not calls.opening:
            others = _other_json_spellings(calls.call[0])
            self.calls_beside_content = [CallSyntax.of(each, calls, tokens) for each in others]
        self.arguments = TaggedArguments.of(calls.arguments, tokens) if calls.arguments else None
        self.closing = split(calls.closing, tokens)
        self.end_of_turn = split(calls.end_of_turn, tokens)

        def tokens_in(*patterns: str | None) -> frozenset[str]:
            pieces = (piece for each in patterns if each for piece in split(each, tokens))
            return frozenset(text for kind, text in pieces if kind is PieceKind.TOKEN)

        tagged = calls.arguments or ArgumentFormat("")
        self.text_tokens = tokens_in(form.reasoning, *form.content)
        self.call_tokens = tokens_in(
            *calls.call, calls.opening, calls.separator, calls.closing, calls.end_of_turn
        ) | tokens_in(tagged.value, tagged.string, tagged.separator, tagged.quote)

    @property
    def names_come_last(self) -> bool:
        return not has_slot(self.calls[0].first_head, "name")


def _other_json_spellings(call: str) -> list[str]:
    """Spread over lines, and with the type that the prompt's list of tools has."""
    if not (call.startswith('{"name": ') and call.endswith("$arguments}")):
        return [call]
    lines = call[1:-1].replace(", ", ",\n    ")
    return [f"{{\n    {first}{lines}\n}}" for first in ("", '"type": "function",\n    ')]


def _first_mark(pattern: Pattern) -> tuple[Piece, Pattern]:
    first, rest = pattern[0], pattern[1:]
    tag = _TAG.match(first.text) if first.kind is PieceKind.TEXT else None
    if tag is None or tag.end() == len(first.text):
        return first, rest
    return first._replace(text=tag[0]), (first._replace(text=first.text[tag.end() :]), *rest)


def _through_name(head: Pattern) -> tuple[Pattern, Pattern]:
    """Cuts after the character that ends the name, since `{"name": "Ada"}` is not a call."""
    if not has_slot(head, "name"):
        return head, ()
    end = len(around(head, "name")[0]) + 1
    while end < len(head) and head[end].kind is PieceKind.SPACE:
        end += 1
    if end == len(head) or head[end].kind is not PieceKind.TEXT:
        return head[: end + 1], head[end + 1 :]
    first, others = head[end].text[0], head[end].text[1:]
    rest = (Piece(PieceKind.TEXT, others),) if others else ()
    return (*head[:end], Piece(PieceKind.TEXT, first)), (*rest, *head[end + 1 :])
