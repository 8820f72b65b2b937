"""Splits a reply into reasoning, content and tool calls, as its text arrives.

The result does not depend on how the text is cut into pieces. Whenever tools can be called, a
grammar holds the calls to their format, so the parser only has to find its way through them.
"""

from collections.abc import Callable
from enum import Enum, auto
from typing import NamedTuple

from plimsoll_router.frontend.text.replies.arguments import TaggedReader
from plimsoll_router.frontend.text.replies.options import MAX_HELD_CHARACTERS, ReplyOptions, Start
from plimsoll_router.frontend.text.replies.patterns import (
    PARTIAL,
    SPACES,
    Match,
    Pattern,
    longest_match,
    match,
    spelling,
    strip,
)
from plimsoll_router.frontend.text.replies.scanning import padding_start, text_before
from plimsoll_router.frontend.text.replies.syntax import Enclosure
from plimsoll_router.frontend.text.replies.values import ValueReader
from plimsoll_router.frontend.text.stops import partial_match_start


class Kind(Enum):
    REASONING = auto()
    CONTENT = auto()
    CALL = auto()  # with the tool's name
    ARGUMENTS = auto()  # a piece of their JSON
    CALL_END = auto()


class Part(NamedTuple):
    kind: Kind
    text: str = ""


class ReplyParser:
    def __init__(self, options: ReplyOptions) -> None:
        self.calls = self.completed_calls = 0
        self.is_in_call = False
        self.is_reasoning = options.start is Start.IN_REASONING
        # The latest call's id, if the model wrote one before its arguments.
        self.written_id: str | None = None
        self._options, self._syntax = options, options.syntax
        self._held, self._parts, self._is_last = "", list[Part](), False
        # White space to drop from the start of the text that comes next.
        self._padding = ""
        # Each state reads what it can, and says whether to go on. It is not bound, which would
        # make a cycle.
        self._state: Callable[[ReplyParser], bool] = ReplyParser._read_start
        # A pattern to pass over before that state.
        self._skipped: Pattern = ()
        self._content: Enclosure | None = None
        self._marks: tuple[str, ...] = ()
        # The special tokens in the held text, which are dropped where they mark nothing.
        self._strays: tuple[str, ...] = ()
        self._tail: Pattern = ()
        self._arguments: ValueReader | TaggedReader | None = None
        # The arguments of a call whose name comes after them.
        self._unnamed: bytearray | None = None
        if reasoning := self._syntax.reasoning:
            if self.is_reasoning:
                self._state = ReplyParser._read_reasoning
            elif options.start is Start.AFTER_REASONING and not options.has_exact_padding:
                self._padding = self._padding_after(reasoning)

    @property
    def holds_mark(self) -> bool:
        """Whether the text so far ends with what may be the start of a mark."""
        return bool(self._held.strip(SPACES))

    def feed(self, text: str, is_last: bool = False) -> list[Part]:
        if self._options.hidden_marks:
            # One that is spelled out in ordinary tokens comes in pieces, and is text.
            arrived = tuple(mark for mark in self._options.hidden_marks if mark in text)
            self._strays = tuple({*self._strays, *arrived}) if self._held else arrived
        self._held += text
        self._parts, self._is_last = [], is_last
        while (not self._skipped or self._skip()) and self._state(self):
            pass
        return self._parts

    def _give(self, kind: Kind, text: str) -> None:
        if text:
            self._parts.append(Part(kind, text))

    def _skip(self) -> bool:
        found = match(self._skipped, self._held, 0, self._options.known)
        if found is PARTIAL and len(self._held) <= MAX_HELD_CHARACTERS:
            return False
        self._skipped = ()
        if isinstance(found, Match):
            self._held = self._held[found.end :]
            if self._unnamed is not None:
                self._begin_call(found.slots["name"])
                self._give(Kind.ARGUMENTS, self._unnamed.decode())
                self._unnamed = None
                self._end_call()
        return True

    def _may_wait(self) -> bool:
        return not self._is_last and len(self._held) <= MAX_HELD_CHARACTERS

    def _drop_padding(self) -> None:
        # Models vary the number of blank lines.
        if not self._padding.strip("\n") and (
            self.is_reasoning or not self._options.has_exact_padding
        ):
            self._held = self._held.lstrip(self._padding)
        else:
            while self._padding and self._held[:1] == self._padding[0]:
                self._padding, self._held = self._padding[1:], self._held[1:]
        if self._held:
            self._padding = ""

    def _padding_after(self, reasoning: Enclosure) -> str:
        is_json = self._options.is_constrained and not self._options.has_exact_padding
        return reasoning.next_padding or "\n" * is_json

    # Reasoning and content.

    def _read_start(self) -> bool:
        """Where reasoning, content or a call may begin."""
        options, syntax = self._options, self._syntax
        self._drop_padding()
        enclosures = [] if options.start is Start.IN_CONTENT else list(syntax.contents)
        if syntax.reasoning and options.may_open_reasoning:
            enclosures.append(syntax.reasoning)
        patterns = [each.opening for each in enclosures]
        # Some models close their reasoning twice, or close what the prompt has closed.
        closing = syntax.reasoning.closing if syntax.reasoning else ()
        is_tolerated = options.tolerates_reasoning_marks and options.start is not Start.IN_CONTENT
        if syntax.reasoning and is_tolerated and len(closing) == 1:
            repeated = match(closing, self._held)
            if repeated is PARTIAL and self._may_wait():
                return False
            if isinstance(repeated, Match):
                self._held, self._padding = (
                    self._held[repeated.end :],
                    syntax.reasoning.next_padding,
                )
                return True
        if options.tools:
            # A JSON answer may begin as a call does.
            whole = options.is_constrained
            patterns += [call.first_head if whole else call.trigger for call in self._options.calls]
        found = longest_match(patterns, self._held, self._options.known)
        if found is PARTIAL and self._may_wait():
            return False
        if found is PARTIAL and self._strays:  # a limit cut off the header of a message
            self._held = ""
        if isinstance(found, tuple) and found[0] < len(enclosures):
            self._held = self._held[found[1].end :]
            self._open(enclosures[found[0]])
        elif isinstance(found, tuple) or options.must_call:
            self.is_in_call, self._state = True, ReplyParser._read_head
        else:
            self._begin_content()
        return True

    def _open(self, enclosure: Enclosure) -> None:
        self._padding = enclosure.first_padding
        if enclosure is self._syntax.reasoning:
            self.is_reasoning, self._state = True, ReplyParser._read_reasoning
        else:
            self._content, self._state = enclosure, ReplyParser._read_opened_content

    def _read_opened_content(self) -> bool:
        """Some templates open calls as they open content."""
        self._drop_padding()
        heads = [call.first_head for call in self._options.calls] if self._options.tools else []
        found = longest_match(heads, self._held, self._options.known)
        if found is PARTIAL and self._may_wait():
            return False
        if isinstance(found, tuple) or self._options.must_call:
            self.is_in_call, self._state = True, ReplyParser._read_head
        else:
            self._begin_content()
        return True

    def _read_reasoning(self) -> bool:
        reasoning = self._syntax.reasoning
        assert reasoning is not None
        assert reasoning.end is not None
        if self._padding:
            self._drop_padding()
        mark = self._read_text(Kind.REASONING, (reasoning.end.text,), reasoning.last_padding)
        if mark == reasoning.end.text:
            self.is_reasoning, self._padding = False, self._padding_after(reasoning)
            self._skipped, self._state = reasoning.rest, ReplyParser._read_start
        return mark is not None

    def _begin_content(self) -> None:
        options, syntax = self._options, self._syntax
        marks = []
        if self._content and self._content.end:
            marks.append(self._content.end.text)
        if self.calls and syntax.end_of_turn:
            marks.append(spelling(syntax.end_of_turn))
        self._marks, self._state = tuple(marks), ReplyParser._read_content
        if options.is_constrained:
            self._state = ReplyParser._read_constrained_content
        elif options.tools and not options.calls[0].is_anchored:
            self._state = ReplyParser._read_content_before_calls

    def _read_constrained_content(self) -> bool:
        """It may have any text in it, so a mark closes it only at the very end."""
        self._drop_padding()
        closing = spelling(self._content.closing) if self._content else ""
        held, end = self._held, len(self._held)
        if closing and (held.endswith(closing) or not self._is_last):
            end = partial_match_start(held, closing + "\0")
        self._give(Kind.CONTENT, held[:end])
        self._held = held[end:]
        return False

    def _read_content(self) -> bool:
        content = self._content
        if self._padding:
            self._drop_padding()
        mark = self._read_text(Kind.CONTENT, self._marks, content.last_padding if content else "")
        if content and content.end and mark == content.end.text:
            self._content, self._skipped = None, content.rest
            self._padding, self._state = content.next_padding, ReplyParser._read_start
        return mark is not None

    def _read_content_before_calls(self) -> bool:
        held, trigger = self._held, self._options.calls[0].trigger
        padding = self._syntax.format.calls.after_content or ""
        at, found = -1, None
        while found is None and (at := held.find(trigger[0].text[0], at + 1)) >= 0:
            found = match(trigger, held, at, self._options.known)
            if found is PARTIAL and (self._is_last or len(held) - at > MAX_HELD_CHARACTERS):
                found = None
        end = len(held) if found is None else at
        start = end if self._is_last and found is None else padding_start(held, end, padding)
        # The content may end before that.
        was_last = self._is_last
        self._held, self._is_last = held[:start], was_last or isinstance(found, Match)
        has_mark = self._read_content()
        self._held, self._is_last = self._held + held[start:], was_last
        if isinstance(found, Match) and not has_mark:
            self.is_in_call, self._state = True, ReplyParser._read_head
        return has_mark or isinstance(found, Match)

    def _read_text(self, kind: Kind, marks: tuple[str, ...], padding: str) -> str | None:
        """Gives the text up to the first of the marks, and passes over that mark."""
        text, mark, self._held = text_before(self._held, marks + self._strays, padding)
        if mark is not None:
            self._held = self._held[len(mark) :]
        elif self._is_last:
            text, self._held = text + self._held, ""
        self._give(kind, text)
        return mark

    # Calls.

    def _read_head(self) -> bool:
        return self._match_head([call.first_head for call in self._options.calls]) is True

    def _match_head(self, heads: list[Pattern]) -> bool | None:
        """None if there is not enough text to tell."""
        found = longest_match(heads, self._held, self._options.known)
        if not isinstance(found, tuple):
            return None if found is PARTIAL else False
        index, (end, slots) = found
        self._held, self._tail = self._held[end:], self._options.calls[index].tail
        self.is_in_call, self.written_id = True, slots.get("id")
        self._arguments, self._state = ValueReader(), ReplyParser._read_arguments
        if "name" not in slots:
            self._unnamed = bytearray()
            return True
        self._begin_call(slots["name"])
        if tagged := self._syntax.arguments:
            self._arguments = TaggedReader(tagged, self._options.tools[slots["name"]], self._tail)
        return True

    def _begin_call(self, name: str) -> None:
        self.calls += 1
        self._parts.append(Part(Kind.CALL, name))

    def _end_call(self) -> None:
        self.completed_calls, self.is_in_call = self.completed_calls + 1, False
        self._parts.append(Part(Kind.CALL_END))

    def _read_arguments(self) -> bool:
        assert self._arguments is not None
        written, self._held = self._arguments.read(self._held)
        if self._unnamed is None:
            self._give(Kind.ARGUMENTS, written)
        else:
            self._unnamed += written.encode()
        if not self._arguments.is_done:
            return False
        if self._unnamed is None:
            self._end_call()
        self._arguments, self._skipped = None, self._tail
        self._state = ReplyParser._read_after_call
        return True

    def _read_after_call(self) -> bool:
        syntax = self._syntax
        found = self._match_head(
            [call.later_head for call in self._options.calls if call.later_head]
        )
        if found:
            return True
        closing = match(syntax.closing + syntax.end_of_turn, self._held)
        if found is None and len(self._held) <= MAX_HELD_CHARACTERS:
            # A call has begun once nothing else can follow.
            is_ending = closing is PARTIAL or not self.holds_mark
            self.is_in_call = not (is_ending or self._options.content_follows_calls)
            if not (self._is_last and self._options.content_follows_calls):
                return False
        self.is_in_call, self._content = False, None
        self._skipped = strip(syntax.closing)[1]
        self._state = ReplyParser._read_after_calls
        return True

    def _read_after_calls(self) -> bool:
        if not self._options.content_follows_calls:
            self._held = ""
        if not self.holds_mark and len(self._held) <= MAX_HELD_CHARACTERS:
            return False
        self._padding = "\n" * ("\n" in (self._syntax.format.calls.separator or ""))
        self._drop_padding()
        self._begin_content()
        return True
