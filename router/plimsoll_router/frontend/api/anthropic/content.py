"""From the parts of a reply to content blocks, whole or as the events of a stream."""

from collections.abc import Generator, Iterable, Iterator
from itertools import groupby
from typing import Any

from plimsoll_router.frontend.api.anthropic.blocks import SIGNATURE
from plimsoll_router.frontend.api.lazy_json import Deferred, LazyJson, LazyText
from plimsoll_router.frontend.requests import replies
from plimsoll_router.frontend.requests.events import EventReader
from plimsoll_router.frontend.requests.outputs import SequenceOutput
from plimsoll_router.frontend.requests.replies import ReplyReader
from plimsoll_router.frontend.text.replies.parser import Kind, Part


class Blocks:
    """Given each part in turn, it tells which block that part is in."""

    def __init__(self) -> None:
        self.index = -1
        # Of the part that began the block.
        self.kind: Kind | None = None

    def begins_with(self, part: Part) -> bool:
        is_text = part.kind in (Kind.REASONING, Kind.CONTENT)
        return part.kind is Kind.CALL or (is_text and part.kind is not self.kind)

    def add(self, part: Part) -> int:
        if self.begins_with(part):
            self.index, self.kind = self.index + 1, part.kind
        return self.index


def whole_blocks(sequence: SequenceOutput, count: int, omits_reasoning: bool) -> Iterator[Deferred]:
    """The first `count` blocks. Each has to be written before the next is taken."""
    reader = ReplyReader(EventReader(sequence))
    groups = groupby(reader.parts(), Blocks().add)

    def next_block() -> Generator[None, None, dict[str, Any]]:
        index, parts = next(groups)
        if index < 0:
            for _ in parts:
                yield
            _, parts = next(groups)
        kind, first = next(parts)
        rest = (part.text for part in parts)
        if kind is Kind.CALL:
            return _tool_use(reader, first, LazyJson(rest))
        if kind is Kind.CONTENT:
            return {"type": "text", "text": LazyText([first], rest)}
        if omits_reasoning:
            return _thinking("", LazyText([SIGNATURE, first], rest))
        return _thinking(LazyText([first], rest), SIGNATURE)

    return (Deferred(next_block()) for _ in range(count))


class BlockStream:
    def __init__(self, events: EventReader, omits_reasoning: bool) -> None:
        self.reader = ReplyReader(events)
        self._blocks, self._is_open = Blocks(), False
        # A signature is sent in one event, so omitted reasoning is read again when its block ends.
        # This second reading always stays behind the first.
        self._again: Iterator[Part] | None = None
        self._omitted_characters = 0
        if omits_reasoning:
            self._again = replies.parts(events.sequence)

    def read(self) -> Iterator[dict[str, Any] | None]:
        for part in self.reader.parts():
            if self._blocks.begins_with(part):
                yield from self.close()
                self._blocks.add(part)
                self._is_open = True
                yield self._event("start", content_block=self._empty_block(part))
            if part.kind is Kind.CALL_END:
                yield from self.close()
            else:
                yield self._delta(part)

    def close(self) -> Iterator[dict[str, Any]]:
        if self._is_open:
            self._is_open = False
            if self._blocks.kind is Kind.REASONING:
                signature = LazyText([SIGNATURE], self._omitted_reasoning())
                delta = {"type": "signature_delta", "signature": signature}
                yield self._event("delta", delta=delta)
            yield self._event("stop")

    def _empty_block(self, first: Part) -> dict[str, Any]:
        if first.kind is Kind.CALL:
            return _tool_use(self.reader, first.text, {})
        return _thinking("", "") if first.kind is Kind.REASONING else {"type": "text", "text": ""}

    def _delta(self, part: Part) -> dict[str, Any] | None:
        kind, text = part
        if kind is Kind.CALL or not text:
            return None
        if kind is Kind.CONTENT:
            return self._event("delta", delta={"type": "text_delta", "text": text})
        if kind is Kind.ARGUMENTS:
            return self._event("delta", delta={"type": "input_json_delta", "partial_json": text})
        if self._again is not None:
            # The event is still sent, since clients and proxies give up on a silent stream.
            self._omitted_characters += len(text)
            text = ""
        return self._event("delta", delta={"type": "thinking_delta", "thinking": text})

    def _omitted_reasoning(self) -> Iterable[str]:
        while self._again is not None and self._omitted_characters:
            part = next(self._again)
            text = part.text if part.kind is Kind.REASONING else ""
            self._omitted_characters -= len(text)
            yield text

    def _event(self, name: str, **fields: Any) -> dict[str, Any]:
        return {"type": f"content_block_{name}", "index": self._blocks.index, **fields}


def _thinking(text: Any, signature: Any) -> dict[str, Any]:
    return {"type": "thinking", "thinking": text, "signature": signature}


def _tool_use(reader: ReplyReader, name: str, arguments: Any) -> dict[str, Any]:
    return {"type": "tool_use", "id": reader.call_id, "name": name, "input": arguments}
