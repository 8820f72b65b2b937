"""Turns arguments that are written one by one, in tags, into a JSON object while they arrive."""

from collections.abc import Callable, Mapping

from plimsoll_proto.sizes import KIB
from plimsoll_router.frontend.text.replies.patterns import (
    PARTIAL,
    Choices,
    Pattern,
    PieceKind,
    longest_match,
    match,
    strip,
)
from plimsoll_router.frontend.text.replies.scanning import text_before
from plimsoll_router.frontend.text.replies.syntax import TaggedArguments
from plimsoll_router.frontend.text.replies.values import ANY_TYPE, ValueReader, ValueTypes, escape

# Longer than any word, and enough to see that a value is not a number.
_START_BYTES = 32
# A value that may be a string is one beyond this. Parsing it takes up to 30 times its size.
_MAX_UNDECIDED_BYTES = 64 * KIB


class ArgumentTypes:
    def __init__(
        self, named: Mapping[str, ValueTypes] | None = None, others: ValueTypes = ANY_TYPE
    ) -> None:
        self.named, self.others = named or {}, others
        self.keys = Choices(self.named)


class TaggedReader:
    """It has ValueReader's interface. It is done at the first piece of the call's `tail`."""

    def __init__(self, syntax: TaggedArguments, types: ArgumentTypes, tail: Pattern) -> None:
        self.is_done = False
        self._syntax, self._types, self._end = syntax, types, strip(tail)[1][:1]
        self._held, self._json, self._count = "", list[str](), 0
        # Each state reads what it can, and says whether to go on. It is not bound, which would
        # make a cycle.
        self._state: Callable[[TaggedReader], bool] = TaggedReader._read_key
        self._value = ValueReader()
        self._value_types = ANY_TYPE
        self._closing: Pattern = ()
        self._end_of_string = ""
        # The string so far, while it may yet turn out to be of another type.
        self._undecided: bytearray | None = None

    def read(self, text: str) -> tuple[str, str]:
        self._held, self._json = text, []
        while not self.is_done and self._state(self):
            pass
        return "".join(self._json), self._held

    def _read_key(self) -> bool:
        syntax = self._syntax
        separator = syntax.separator if self._count else ()
        patterns = [self._end, separator + syntax.opening]
        if syntax.string and not syntax.is_ambiguous:
            patterns.append(separator + syntax.string.opening)
        found = longest_match(patterns, self._held, {"key": self._types.keys})
        if found is PARTIAL:
            return False
        if found is None or found[0] == 0:
            self._json.append("}" if self._count else "{}")
            self.is_done = True
            return False
        index, (end, slots) = found
        self._json.append(f'{", " if self._count else "{"}"{escape(slots["key"])}": ')
        self._held, self._count = self._held[end:], self._count + 1
        self._value_types = ValueTypes(frozenset(["string"] * (index == 2)))
        if syntax.is_ambiguous:
            self._value_types = self._types.named.get(slots["key"], self._types.others)
        if "string" in self._value_types.types:
            self._state = TaggedReader._read_padding
        else:
            self._value, self._state = ValueReader(syntax.quote), TaggedReader._read_value
        return True

    def _read_value(self) -> bool:
        written, self._held = self._value.read(self._held)
        self._json.append(written)
        if self._value.is_done:
            self._closing, self._state = self._syntax.closing, TaggedReader._read_closing
        return self._value.is_done

    def _read_padding(self) -> bool:
        """A string that begins with the padding ends with it, so it may contain the closing tag."""
        string = self._syntax.string
        assert string is not None
        assert string.end is not None
        empty = string.first_padding + string.end.text
        if len(self._held) < len(empty) and empty.startswith(self._held):
            return False
        self._end_of_string = string.end.text
        is_padded = string.first_padding and self._held.startswith(string.first_padding)
        if is_padded and string.end.kind is PieceKind.TEXT and not self._held.startswith(empty):
            self._end_of_string = string.last_padding + string.end.text
        self._held = self._held.removeprefix(string.first_padding)
        self._undecided, self._state = bytearray(), TaggedReader._read_string
        return True

    def _read_string(self) -> bool:
        string, end = self._syntax.string, self._end_of_string
        assert string is not None
        padding = "" if end.startswith(string.last_padding) else string.last_padding
        text, mark, self._held = text_before(self._held, (end,), padding)
        if self._undecided is None:
            self._json.append(escape(text) + '"' * bool(mark))
        else:
            self._undecided += text.encode()
            start = self._undecided[:_START_BYTES].decode(errors="replace")
            is_too_long = len(self._undecided) > _MAX_UNDECIDED_BYTES
            if mark and not is_too_long:
                self._json.append(self._value_types.to_json(self._undecided.decode()))
            elif is_too_long or not self._value_types.may_not_be_string(start):
                self._json.append('"' + escape(self._undecided.decode()) + '"' * bool(mark))
                self._undecided = None
        if mark:
            self._held, self._undecided = self._held[len(mark) :], None
            self._closing, self._state = string.rest, TaggedReader._read_closing
        return bool(mark)

    def _read_closing(self) -> bool:
        found = match(self._closing, self._held)
        if found is PARTIAL:
            return False
        self._held, self._state = self._held[found.end if found else 0 :], TaggedReader._read_key
        return True
