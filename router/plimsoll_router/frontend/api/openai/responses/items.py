"""Divides a sequence's output into items: reasoning, messages and function calls."""

from collections.abc import Generator, Iterator
from enum import Enum, auto
from typing import NamedTuple

from plimsoll_router.frontend.requests.events import EventReader
from plimsoll_router.frontend.requests.outputs import SequenceOutput
from plimsoll_router.frontend.requests.replies import ReplyReader
from plimsoll_router.frontend.text.replies.parser import Kind, Part
from plimsoll_router.messages import FinishReason


class Item(NamedTuple):
    number: int
    kind: Kind  # REASONING, CONTENT or CALL
    name: str = ""
    call_id: str = ""


class Action(Enum):
    OPEN = auto()
    ADD = auto()
    CLOSE = auto()


class Step(NamedTuple):
    action: Action
    item: Item
    text: str = ""


class ItemReader:
    def __init__(self, events: EventReader) -> None:
        self.reply = ReplyReader(events)
        self.sequence = events.sequence
        self.count = 0  # items begun
        # These two are known once the last token is read.
        self.is_incomplete = False
        self._incomplete_item: Item | None = None
        self._open: Item | None = None

    def read(self) -> Iterator[Step | None]:
        """None follows each token, so that a long search does not hold the event loop."""
        for parts in self.reply.read_parts():
            for part in parts:
                yield from self._steps(part)
            yield None
        for event, parts in self.reply.read():
            for part in parts:
                yield from self._steps(part)
            if event.finish is not None:
                self.is_incomplete = event.finish is FinishReason.LENGTH or self.reply.is_cut_off
                if not self.count:  # clients expect at least one item
                    yield self._begin(Kind.CONTENT)
                self._incomplete_item = self._open if self.is_incomplete else None
                yield from self._close()
            yield None

    def status(self, item: Item) -> str:
        """Of an item that has been closed."""
        return "incomplete" if item == self._incomplete_item else "completed"

    def _steps(self, part: Part) -> Iterator[Step]:
        kind, text = part
        if kind is Kind.CALL_END:
            yield from self._close()
        elif kind is Kind.CALL:
            yield from self._close()
            yield self._begin(kind, text, self.reply.call_id)
        else:
            if kind is not Kind.ARGUMENTS and (self._open is None or self._open.kind is not kind):
                yield from self._close()
                yield self._begin(kind)
            assert self._open is not None
            yield Step(Action.ADD, self._open, text)

    def _begin(self, kind: Kind, name: str = "", call_id: str = "") -> Step:
        self._open = Item(self.count, kind, name, call_id)
        self.count += 1
        return Step(Action.OPEN, self._open)

    def _close(self) -> Iterator[Step]:
        if self._open is not None:
            item, self._open = self._open, None
            yield Step(Action.CLOSE, item)


class Rereader:
    """Reads closed items again, since their texts are not kept. It only moves forward."""

    def __init__(self, sequence: SequenceOutput) -> None:
        self._steps = ItemReader(EventReader(sequence)).read()

    def next_item(self) -> Generator[None, None, Item]:
        while (step := next(self._steps)) is None or step.action is not Action.OPEN:
            yield
        return step.item

    def text(self, item: Item) -> Iterator[str]:
        for step in self._steps:
            if step is None or step.item.number != item.number:
                yield ""
            elif step.action is Action.CLOSE:
                return
            else:
                yield step.text
