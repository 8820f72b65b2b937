"""Splits an output incrementally into content and tool calls. A grammar guarantees their format."""

import json
import re
from collections.abc import Iterator
from enum import Enum, auto
from typing import NamedTuple

from plimsoll_router.frontend.text.stops import partial_match_start
from plimsoll_router.frontend.text.tool_format import OPENING_TAG

_HEAD = re.compile(r'\{"name": ("[^"]*"), "(?:arguments|parameters)": ')
# More leading whitespace than this is not held back in case a call follows.
_LONGEST_LEAD = 64


class Kind(Enum):
    CONTENT = auto()
    NAME = auto()
    ARGUMENTS = auto()
    END = auto()  # of a call's arguments


class Part(NamedTuple):
    kind: Kind
    text: str = ""


class Framing(NamedTuple):
    is_tagged: bool
    # Without tags: the texts that, at the start of an output, make it a call. "" if any does.
    openings: tuple[str, ...] = ()


class CallParser:
    def __init__(self, framing: Framing) -> None:
        self.begun = self.completed = 0
        self.is_in_call = False
        self._openings = framing.openings
        self._read = self._read_before_tag if framing.is_tagged else self._read_opening
        self._held = ""
        self._depth, self._is_in_string, self._is_escaped = 0, False, False

    def feed(self, text: str, is_last: bool) -> Iterator[Part]:
        self._held += text
        read = None
        while read != self._read:  # each state reads what it can, and may hand over to the next
            read = self._read
            yield from (part for part in read() if part.text or part.kind is Kind.END)
        if is_last and not (self.begun or self.is_in_call) and self._held:
            yield Part(Kind.CONTENT, self._take(len(self._held)))

    def _take(self, count: int) -> str:
        taken, self._held = self._held[:count], self._held[count:]
        return taken

    def _read_opening(self) -> Iterator[Part]:
        """Without tags, a call is the whole output or none of it."""
        start = self._held.lstrip()
        if start.startswith(self._openings):
            self._read, self.is_in_call = self._read_head, True
        elif not any(opening.startswith(start) for opening in self._openings):
            self._read = self._read_content
        else:
            yield Part(
                Kind.CONTENT, self._take(max(0, len(self._held) - len(start) - _LONGEST_LEAD))
            )

    def _read_content(self) -> Iterator[Part]:
        yield Part(Kind.CONTENT, self._take(len(self._held)))

    def _read_before_tag(self) -> Iterator[Part]:
        at = self._held.find(OPENING_TAG)
        if at >= 0:
            self._read, self.is_in_call = self._read_head, True
        yield Part(
            Kind.CONTENT,
            self._take(at if at >= 0 else partial_match_start(self._held, OPENING_TAG)),
        )

    def _read_head(self) -> Iterator[Part]:
        """All that comes between one call's arguments and the next's is framing."""
        if head := _HEAD.search(self._held):
            self._take(head.end())
            self.begun += 1
            self._read, self.is_in_call = self._read_arguments, True
            yield Part(Kind.NAME, json.loads(head[1]))
        elif OPENING_TAG in self._held:
            self.is_in_call = True

    def _read_arguments(self) -> Iterator[Part]:
        for index, character in enumerate(self._held):
            if self._is_escaped:
                self._is_escaped = False
            elif character == '"':
                self._is_in_string = not self._is_in_string
            elif self._is_in_string:
                self._is_escaped = character == "\\"
            elif character in "{}":
                self._depth += 1 if character == "{" else -1
                if self._depth == 0:
                    yield Part(Kind.ARGUMENTS, self._take(index + 1))
                    self.completed += 1
                    self._read, self.is_in_call = self._read_head, False
                    yield Part(Kind.END)
                    return
        yield Part(Kind.ARGUMENTS, self._take(len(self._held)))
