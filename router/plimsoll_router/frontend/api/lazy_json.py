"""JSON written a piece at a time, so that a response of any size is never whole in memory."""

from collections.abc import Generator, Iterable, Iterator
from itertools import chain
from typing import Any

import orjson

_PIECE_CHARACTERS = 2048
# Valid in JSON, but some clients split an event stream into lines at these.
_LINE_BREAKS = [(c.encode(), b"\\u%04x" % ord(c)) for c in "\u0085\u2028\u2029"]


class LazyText:
    """Pieces of text that are written as one JSON string. An iterator is written as an array."""

    def __init__(self, *parts: Iterable[str]) -> None:
        self.parts = chain(*parts)


class LazyJson:
    """Pieces of text that make up one JSON value. They are written without being parsed."""

    def __init__(self, parts: Iterable[str]) -> None:
        self.parts = parts


class LazyObject:
    """Pairs of a key and a value, which are written as one JSON object."""

    def __init__(self, items: Iterable[tuple[str, Any]]) -> None:
        self._items = items

    def items(self) -> Iterable[tuple[str, Any]]:
        return self._items


class Deferred:
    """A value that is slow to compute. `steps` yields after each small step, and returns it."""

    def __init__(self, steps: Generator[None, None, Any]) -> None:
        self.steps = steps


class Encoded:
    """A value that may be long, encoded off the event loop and written in pieces."""

    def __init__(self, value: Any) -> None:
        # A copy, since orjson's result can hold spare room that its size does not show.
        self.data = bytes(memoryview(dumps(value)))


def dumps(value: Any) -> bytes:
    return _without_line_breaks(orjson.dumps(value))


def fill_in(before: bytes, texts: list[str], after: bytes) -> bytes:
    """The same JSON for each of one or more texts, with that text in its middle."""
    # One call encodes them all, each on a line of its own. No text has a raw newline in it.
    lines = _without_line_breaks(orjson.dumps(texts, option=orjson.OPT_INDENT_2))
    return before + lines[4:-2].replace(b",\n  ", after + before) + after


def _without_line_breaks(data: bytes) -> bytes:
    if not data.isascii():
        for raw, escaped in _LINE_BREAKS:
            data = data.replace(raw, escaped)
    return data


def pieces(value: Any) -> Iterator[bytes]:
    try:
        whole = dumps(value)
    except TypeError:  # there is something lazy in it
        yield from _lazy_pieces(value)
    else:
        yield whole


def _lazy_pieces(value: Any) -> Iterator[bytes]:
    if isinstance(value, LazyText):
        yield b'"'
        for part in value.parts:
            if len(part) <= _PIECE_CHARACTERS:
                yield dumps(part)[1:-1]
            else:
                for at in range(0, len(part), _PIECE_CHARACTERS):
                    yield dumps(part[at : at + _PIECE_CHARACTERS])[1:-1]
        yield b'"'
    elif isinstance(value, Encoded):
        for at in range(0, len(value.data), _PIECE_CHARACTERS):
            yield value.data[at : at + _PIECE_CHARACTERS]
    elif isinstance(value, LazyJson):
        for part in value.parts:
            for at in range(0, len(part) or 1, _PIECE_CHARACTERS):
                yield _without_line_breaks(part[at : at + _PIECE_CHARACTERS].encode())
    elif isinstance(value, Deferred):
        try:
            while True:
                next(value.steps)
                yield b""
        except StopIteration as done:
            result = done.value
        yield from pieces(result)
    elif isinstance(value, dict | LazyObject):
        yield b"{"
        for index, (key, item) in enumerate(value.items()):
            yield (b"," if index else b"") + dumps(key) + b":"
            yield from pieces(item)
        yield b"}"
    else:
        yield b"["
        for index, item in enumerate(value):
            if index:
                yield b","
            yield from pieces(item)
        yield b"]"
