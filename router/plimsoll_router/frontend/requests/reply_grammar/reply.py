"""The rules around the arguments: reasoning, content, and the framing of calls.

They allow what ReplyParser reads, and no content that it would take for something else.
"""

from collections.abc import Iterator, Mapping
from itertools import dropwhile
from typing import NamedTuple

from plimsoll_router.frontend.requests.constraint import literal
from plimsoll_router.frontend.requests.reply_grammar.builder import (
    ANY_SPACE,
    Builder,
    either,
    optional_space,
)
from plimsoll_router.frontend.text.replies.options import ReplyOptions, Start
from plimsoll_router.frontend.text.replies.patterns import Pattern, Piece, PieceKind, strip
from plimsoll_router.frontend.text.replies.syntax import CallSyntax, Enclosure
from plimsoll_router.messages import ANSWER_GRAMMAR, REASONING_CLOSED, REASONING_OPENED

# Before the first mark of a reply.
_LEADING_SPACE = (Piece(PieceKind.SPACE, "\n" * 7),)


class AllowedTokens(NamedTuple):
    """In Lark, the added tokens that free text may have. Empty if there are none."""

    in_reasoning: str
    in_content: str


class ReplyGrammar:
    def __init__(
        self,
        builder: Builder,
        options: ReplyOptions,
        arguments: Mapping[str, str],
        marks: AllowedTokens,
        is_parallel: bool,
    ) -> None:
        """`arguments` maps each tool's name to the rule for its arguments."""
        self._builder, self._options, self._syntax = builder, options, options.syntax
        self._arguments, self._marks = arguments, marks
        self._may_repeat = is_parallel and self._syntax.format.calls.separator is not None
        # Before a constrained answer, white space would commit the model to something else.
        self._leading = () if options.is_constrained else _LEADING_SPACE
        self._contents = [] if options.start is Start.IN_CONTENT else self._syntax.contents

    def write(self) -> None:
        builder, options, reasoning = self._builder, self._options, self._syntax.reasoning
        answer = builder.rule(
            either(self._free_answers() if self._options.is_free else self._answers())
        )
        if reasoning is None or options.start is Start.IN_CONTENT:
            return builder.define("start", answer)
        padded = answer
        if not self._options.is_free:
            padding = reasoning.next_padding
            space = f"{literal(padding)}?" if padding.strip("\n") else r"/\n{0,3}/"
            if options.has_exact_padding:
                space = literal(padding * (options.start is not Start.AFTER_REASONING))
            padded = f"{builder.terminal(space)} {answer}"
        if options.start is Start.AFTER_REASONING:
            return builder.define("start", padded)

        assert reasoning.end is not None
        marks = self._marks.in_reasoning
        builder.define(f"{REASONING_CLOSED}[capture]", builder.text_until(reasoning.end, marks))
        rest = f"{REASONING_CLOSED} {builder.sequence(reasoning.rest)} {padded}"
        if options.is_free:  # a model that wants to end there and may not goes on without end
            rest = either([rest, builder.text(marks, inside=[literal(reasoning.end.text)])])
        if options.start is Start.IN_REASONING:
            return builder.define("start", rest)
        opening = builder.sequence(self._leading + reasoning.opening)
        builder.define(f"{REASONING_OPENED}[capture]", opening)
        return builder.define("start", f"{REASONING_OPENED} {rest} | {answer}")

    def _answers(self) -> Iterator[str]:
        """Calls, or content that has a grammar of its own."""
        builder = self._builder
        if self._arguments:
            yield self._calls()
            yield from (f"{opening} {self._calls()}" for opening in self._openings_of_calls())
        if self._options.must_call:
            return
        answer = builder.rule(f"@{ANSWER_GRAMMAR}")
        yield answer
        for content in self._contents:
            if content.closing == self._contents[0].closing:  # others only lead up to an answer
                padding = builder.terminal(optional_space(content.first_padding))
                closing = f"({builder.sequence(content.closing)})?"
                yield f"{builder.sequence(content.opening)} {padding} {answer} {closing}"

    def _openings_of_calls(self) -> Iterator[str]:
        """A template may write the same opening before calls as before content."""
        if len(self._contents) == 1 and not self._contents[0].closing:
            builder, content = self._builder, self._contents[0]
            # Where content is free, a terminal of white space would commit the model to a call.
            space = optional_space(content.first_padding * self._options.is_constrained)
            yield f"{builder.sequence(self._leading + content.opening)} {builder.terminal(space)}"

    def _free_answers(self) -> Iterator[str]:
        builder, marks = self._builder, self._marks.in_content
        openings = [content.opening for content in self._contents]
        if self._syntax.reasoning and self._options.may_open_reasoning:
            openings.append(self._syntax.reasoning.opening)
        starts = [f"{ANY_SPACE} {builder.loosely(each)}" for each in openings]
        anchored = [
            f"{ANY_SPACE} {self._trigger(call)}"
            for call in self._options.calls
            if self._arguments and call.is_anchored
        ]
        endings = list(self._content_and_calls(starts + anchored, None))
        if anchored:
            endings.append(self._calls())
            endings += (f"{opening} {self._calls()}" for opening in self._openings_of_calls())
        closed = []
        for content in self._contents:
            opening = builder.sequence(self._leading + content.opening)
            endings += (f"{opening} {each}" for each in self._content_and_calls(anchored, content))
            if content.end:
                text = builder.text(marks, anchored, self._inside_content(content))
                if content.end.kind is PieceKind.TEXT:
                    text = builder.text_until(content.end, marks, anchored)
                else:
                    text = f"{text} {builder.token(content.end.text)}"
                closed.append(f"{opening} {text} {builder.sequence(content.rest)}")
        yield f"{either(closed)}* {either(endings)}" if closed else either(endings)

    def _inside_content(self, content: Enclosure | None) -> list[str]:
        """What would end content."""
        call = self._options.calls[0]
        ends = [literal(content.end.text)] if content and content.end else []
        return [*ends, self._trigger(call)] if self._arguments and not call.is_anchored else ends

    def _content_and_calls(self, starts: list[str], content: Enclosure | None) -> Iterator[str]:
        builder, marks = self._builder, self._marks.in_content
        yield builder.text(marks, starts, self._inside_content(content))
        if not self._arguments or self._options.calls[0].is_anchored:
            return
        symbols = [self._calls_after_content(starts, content)]
        if self._options.content_follows_calls:
            if self._may_repeat:
                symbols.append(f"{self._calls_after_content([], None)}*")
            symbols += builder.text(marks, inside=self._inside_content(None)), self._end_of_turn()
        yield " ".join(symbols)

    def _calls_after_content(self, starts: list[str], content: Enclosure | None) -> str:
        builder, marks, call = self._builder, self._marks.in_content, self._options.calls[0]
        firsts = []
        for name in self._arguments:
            if call.trigger[0].kind is PieceKind.TOKEN:
                text = builder.text(marks, starts, self._inside_content(content))
                lead = f"{text} {builder.token(call.trigger[0].text)}"
                head = (Piece(PieceKind.SPACE, " "), *call.after_trigger)
            else:
                trigger = builder.loosely(call.trigger, name=literal(name))
                lead, head = builder.text_through(trigger, marks, starts), call.after_trigger
            firsts.append(f"{builder.rule(lead)} {self._call(call, head, name)}")
        if self._options.content_follows_calls and not self._syntax.closing:
            return builder.rule(either(firsts))  # the next call comes after content, if empty
        return self._after_first(firsts)

    def _trigger(self, call: CallSyntax) -> str:
        names = self._builder.terminal(either(map(literal, self._arguments)))
        return self._builder.loosely(call.trigger, name=names)

    def _calls(self) -> str:
        return self._after_first(
            [
                self._call(call, self._leading + call.first_head, name)
                for call in self._options.calls
                for name in self._arguments
            ]
        )

    def _call(self, call: CallSyntax, head: Pattern, name: str) -> str:
        # A JSON answer may begin as a call does.
        builder, as_json = self._builder, self._options.is_constrained
        written = literal(name)
        tail = builder.sequence(call.tail, name=written)
        return f"{builder.sequence(head, as_json, name=written)} {self._arguments[name]} {tail}"

    def _after_first(self, firsts: list[str]) -> str:
        builder, options, syntax = self._builder, self._options, self._syntax
        # White space is a terminal of its own, so that it commits the model to nothing.
        before_next = strip(options.calls[0].later_head or ())[0]
        before_closing, closing, _ = strip(syntax.closing)
        space = builder.terminal(optional_space(max(before_next, before_closing, key=len)))
        symbols = [builder.rule(either(firsts))]
        if self._may_repeat:
            later = [
                self._call(call, _without_leading_space(call.later_head or ()), name)
                for call in options.calls
                for name in self._arguments
            ]
            symbols.append(f"({space} {builder.rule(either(later))})*")
        symbols += space, builder.sequence(closing)
        if not options.content_follows_calls:
            symbols.append(self._end_of_turn())
        elif options.calls[0].is_anchored:
            symbols += self._content_after_anchored_calls(), self._end_of_turn()
        return builder.rule(" ".join(symbols))

    def _content_after_anchored_calls(self) -> str:
        builder = self._builder
        names = builder.terminal(either(map(literal, self._arguments)))
        heads = [call.later_head for call in self._options.calls if call.later_head]
        starts = [f"{ANY_SPACE} {builder.loosely(head, name=names)}" for head in heads]
        return builder.text(self._marks.in_content, starts)

    def _end_of_turn(self) -> str:
        mark = self._syntax.end_of_turn
        return f"({self._builder.sequence(mark)})?" if mark else ""


def _without_leading_space(pattern: Pattern) -> Pattern:
    return tuple(dropwhile(lambda piece: piece.kind is PieceKind.SPACE, pattern))
