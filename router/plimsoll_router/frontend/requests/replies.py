"""A chat sequence's events, with their text split into reasoning, content and tool calls."""

from collections.abc import Iterator
from itertools import pairwise

from plimsoll_router.frontend.requests.events import Event, EventReader
from plimsoll_router.frontend.requests.outputs import SequenceOutput
from plimsoll_router.frontend.text.call_ids import new_call_id
from plimsoll_router.frontend.text.replies.parser import Kind, Part, ReplyParser
from plimsoll_router.messages import FinishReason

# For a token that completes no part. It adds nothing, inside a tool call or outside one.
_NO_PART = Part(Kind.ARGUMENTS, "")


class ReplyReader:
    def __init__(self, events: EventReader) -> None:
        options = events.sequence.request.reply
        assert options is not None
        self.events, self._options, self._parser = events, options, ReplyParser(options)
        self.calls = self.completed_calls = 0
        self.call_id = ""  # of the latest call
        # A token of reasoning is undecided while it may be part of the closing mark.
        self.reasoning_tokens = self._undecided_tokens = 0

    def read(self) -> Iterator[tuple[Event, list[Part]]]:
        """A token with many parts is followed by events that have no token and no text."""
        for event in self.events.read():
            is_dropped = event.token is None or event.finish is FinishReason.END_TOKEN
            parts = self._feed(event.text, event.finish is not None, counts=not is_dropped)
            if event.finish is FinishReason.END_TOKEN and self._has_answered_in_reasoning():
                yield event._replace(finish=None), parts
                yield from self._reasoning_as_content()
                event, parts = Event(None, "", None, event.finish), []
            later = Event(None, "", None, event.finish)
            for index, group in enumerate(groups := _by_call(parts)):
                self._count(group)
                piece = later if index else event
                yield piece if group is groups[-1] else piece._replace(finish=None), group

    def _has_answered_in_reasoning(self) -> bool:
        """After a tool's result, some models give the answer there, and end without closing it."""
        options = self._options
        return self._parser.is_reasoning and bool(options.tools) and options.is_free

    def _reasoning_as_content(self) -> Iterator[tuple[Event, list[Part]]]:
        parser, nothing = ReplyParser(self._options), Event(None, "", None, None)
        for event in EventReader(self.events.sequence).read():
            parts = parser.feed(event.text, event.finish is not None)
            yield (
                nothing,
                [Part(Kind.CONTENT, text) for kind, text in parts if kind is Kind.REASONING],
            )

    def read_parts(self) -> Iterator[list[Part]]:
        """Quicker than `read`, but with no events, and never for the sequence's last token."""
        while texts := self.events.read_texts():
            for text in texts:
                for group in _by_call(self._feed(text)):
                    self._count(group)
                    yield group

    def _feed(self, text: str, is_last: bool = False, counts: bool = True) -> list[Part]:
        parser = self._parser
        was_reasoning, parts = parser.is_reasoning, parser.feed(text, is_last)
        if was_reasoning and not parser.is_reasoning:
            self._undecided_tokens = 0
        elif was_reasoning:
            self._undecided_tokens += counts
            if not parser.holds_mark:
                self.reasoning_tokens += self._undecided_tokens
                self._undecided_tokens = 0
        return parts

    def _count(self, parts: list[Part]) -> None:
        sequence = self.events.sequence
        for kind, _ in parts:
            self.completed_calls += kind is Kind.CALL_END
            if kind is Kind.CALL:
                unique = f"{self._options.nonce} {sequence.index} {self.calls}"
                self.call_id = new_call_id(unique, self._parser.written_id)
                self.calls += 1

    @property
    def has_begun_call(self) -> bool:
        return self._parser.is_in_call or self.calls > 0

    @property
    def is_cut_off(self) -> bool:
        """Whether a limit or a stop left a call or a constrained answer incomplete."""
        parser, sequence = self._parser, self.events.sequence
        if parser.is_in_call or parser.completed_calls:
            return parser.is_in_call
        if self._options.is_constrained and sequence.finish is FinishReason.LENGTH:
            return True
        return self._options.must_call or bool(sequence.is_incomplete)

    def parts(self) -> Iterator[Part]:
        """At least one for each token, so that no search through them holds the event loop."""
        for _, parts in self.read():
            yield from parts or [_NO_PART]


def parts(sequence: SequenceOutput) -> Iterator[Part]:
    return ReplyReader(EventReader(sequence)).parts()


def _by_call(parts: list[Part]) -> list[list[Part]]:
    """In groups that begin at most one call each, so that `call_id` is that call's."""
    if len(parts) < 2:
        return [parts]
    starts = [index for index, part in enumerate(parts) if part.kind is Kind.CALL]
    return [parts[start:stop] for start, stop in pairwise([0, *starts[1:], len(parts)])]
