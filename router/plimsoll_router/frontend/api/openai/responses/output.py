"""A response's output items, whole and as the events of a stream."""

from collections import defaultdict
from collections.abc import Generator, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

from plimsoll_router.frontend.api.lazy_json import Deferred, LazyText
from plimsoll_router.frontend.api.openai.responses.input import REASONING_PREFIX
from plimsoll_router.frontend.api.openai.responses.items import (
    Action,
    Item,
    ItemReader,
    Rereader,
    Step,
)
from plimsoll_router.frontend.text.replies.parser import Kind

# The places that repeat a text. A whole item has three, and a stream's `done` events four more.
PLACES_IN_ITEM, PLACES_IN_STREAM = 3, 7
_ID_PREFIXES = {Kind.REASONING: "rs", Kind.CONTENT: "msg", Kind.CALL: "fc"}


@dataclass(frozen=True)
class _TextKind:
    """A place for an item's text, and the names of the events that stream it."""

    type: str
    # The item's field that lists such parts.
    field: str
    text_events: str
    part_events: str

    def part(self, text: Any) -> dict[str, Any]:
        part = {"type": self.type, "text": text}
        return part | {"annotations": [], "logprobs": []} if self is _ANSWER else part


_ANSWER = _TextKind("output_text", "content", "response.output_text", "response.content_part")
_REASONING = _TextKind(
    "reasoning_text", "content", "response.reasoning_text", "response.content_part"
)
_SUMMARY = _TextKind(
    "summary_text", "summary", "response.reasoning_summary_text", "response.reasoning_summary_part"
)


@dataclass(frozen=True)
class ItemFormat:
    # What the ids of one response's items have in common.
    id: str
    # Whether reasoning is repeated as its own summary, which is all that some clients display.
    has_summaries: bool
    # The namespace and name of each function in a namespace, by the name that the model calls.
    namespaced: Mapping[str, tuple[str, str]]


class ItemWriter:
    """Writes one sequence's items, in order, each at most once.

    A text is repeated in several places. Each place has its own reader, so the output is read a
    fixed number of times, however many items it has.
    """

    def __init__(self, format_: ItemFormat, reader: ItemReader) -> None:
        self._format, self.reader = format_, reader
        self._rereaders = defaultdict[str, Rereader](partial(Rereader, reader.sequence))

    def whole_items(self) -> Iterator[Deferred]:
        """Once `reader` has read the last token."""
        return (Deferred(self._next_item()) for _ in range(self.reader.count))

    def events(self) -> Iterator[dict[str, Any] | None]:
        for step in self.reader.read():
            if step is None:
                yield None
            elif step.item.kind is Kind.CALL:
                yield from self._call_events(step)
            else:
                yield from self._text_events(step)

    def _next_item(self) -> Generator[None, None, dict[str, Any]]:
        item = yield from self._rereaders["content"].next_item()
        return self._item(item, is_done=True)

    def _call_events(self, step: Step) -> Iterator[dict[str, Any]]:
        action, item, text = step
        kind = "response.function_call_arguments"
        if action is Action.ADD:
            yield {"type": f"{kind}.delta", **self._place(item), "delta": text}
            return
        if action is Action.CLOSE:
            name, arguments = self._name(item)["name"], self._text(item, "content event")
            yield {
                "type": f"{kind}.done",
                **self._place(item),
                "name": name,
                "arguments": arguments,
            }
        yield self._item_event(step)

    def _text_events(self, step: Step) -> Iterator[dict[str, Any]]:
        action, item, text = step
        if action is Action.OPEN:
            yield self._item_event(step)
        for kind in self._text_kinds(item):
            place = self._place(item) | {f"{kind.field}_index": 0}
            of_text = place | {"logprobs": []} if kind is _ANSWER else place
            if action is Action.ADD:
                yield {"type": f"{kind.text_events}.delta", **of_text, "delta": text}
            elif action is Action.OPEN:
                yield {"type": f"{kind.part_events}.added", **place, "part": kind.part("")}
            else:
                whole = self._text(item, f"{kind.field} event")
                yield {"type": f"{kind.text_events}.done", **of_text, "text": whole}
                part = kind.part(self._text(item, kind.part_events))
                yield {"type": f"{kind.part_events}.done", **place, "part": part}
        if action is Action.CLOSE:
            yield self._item_event(step)

    def _item_event(self, step: Step) -> dict[str, Any]:
        is_done = step.action is Action.CLOSE
        return {
            "type": "response.output_item.done" if is_done else "response.output_item.added",
            "output_index": step.item.number,
            "item": self._item(step.item, is_done),
        }

    def _item(self, item: Item, is_done: bool) -> dict[str, Any]:
        status = self.reader.status(item) if is_done else "in_progress"
        fields: dict[str, Any] = {"id": self._id(item), "status": status}
        if item.kind is Kind.CALL:
            fields |= {"type": "function_call", "call_id": item.call_id, **self._name(item)}
            return fields | {"arguments": self._text(item, "content") if is_done else ""}
        if item.kind is Kind.CONTENT:
            fields |= {"type": "message", "role": "assistant", "content": []}
        else:
            fields |= {"type": "reasoning", "summary": [], "content": []}
        if is_done:
            for kind in self._text_kinds(item):
                fields[kind.field] = [kind.part(self._text(item, kind.field))]
            if item.kind is Kind.REASONING:
                text = self._rereaders["encrypted_content"].text(item)
                fields["encrypted_content"] = LazyText([REASONING_PREFIX], text)
        return fields

    def _text_kinds(self, item: Item) -> tuple[_TextKind, ...]:
        if item.kind is Kind.CONTENT:
            return (_ANSWER,)
        return (_REASONING, _SUMMARY) if self._format.has_summaries else (_REASONING,)

    def _text(self, item: Item, place: str) -> LazyText:
        return LazyText(self._rereaders[place].text(item))

    def _id(self, item: Item) -> str:
        return f"{_ID_PREFIXES[item.kind]}_{self._format.id}_{item.number}"

    def _place(self, item: Item) -> dict[str, Any]:
        return {"item_id": self._id(item), "output_index": item.number}

    def _name(self, item: Item) -> dict[str, str]:
        if item.name not in self._format.namespaced:
            return {"name": item.name}
        namespace, name = self._format.namespaced[item.name]
        return {"namespace": namespace, "name": name}
