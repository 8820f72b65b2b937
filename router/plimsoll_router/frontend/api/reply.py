"""What an API makes of a body. It keeps none of the body, and writes JSON that may be lazy."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Protocol

from plimsoll_router.engine.scheduling.sequence import Sequence
from plimsoll_router.frontend.api.client import Client, as_events
from plimsoll_router.frontend.api.event_stream import EventStream
from plimsoll_router.frontend.requests.byte_budget import Charge
from plimsoll_router.frontend.requests.events import Reader, Transcript
from plimsoll_router.frontend.requests.generation import Generation
from plimsoll_router.frontend.requests.model import Model
from plimsoll_router.frontend.requests.request import GenerationRequest
from plimsoll_router.memory import REQUEST_BYTES

_EVENT_STREAM = {
    "content-type": "text/event-stream",
    "cache-control": "no-cache",
    "x-accel-buffering": "no",
}


class Answer(Protocol):
    async def deliver(self, client: Client) -> None:
        """To the last byte, so that a wait for the client is always within the answer's charge."""


@dataclass(frozen=True)
class Lookup:
    """An answer that needs no generating, and holds `bytes` until it has been sent."""

    value: Any
    bytes: int

    async def deliver(self, client: Client) -> None:
        with Charge(client.service.budget) as charge:
            charge.add(REQUEST_BYTES + self.bytes)
            await client.write_json(200, {}, self.value)


class Reply(ABC):
    id: str | None = None

    def __init__(self, model: Model, request: GenerationRequest, is_streamed: bool) -> None:
        self.model = model
        self.is_streamed = is_streamed
        self.request = model.validator.accept(request)
        self.transcript = Transcript(self.request, model.tokenizer)

    def headers(self, generation: Generation, client: Client) -> dict[str, str]:
        return {}

    @abstractmethod
    def whole(self, sequences: list[Sequence]) -> Any: ...

    @abstractmethod
    def chunks(self, reader: Reader) -> Iterator[Any]:
        """The stream's messages for the events that `reader` has not read yet."""

    def events(self, reader: Reader) -> Iterator[bytes]:
        return as_events(self.chunks(reader))

    def last_chunks(self, sequences: list[Sequence]) -> Iterator[Any]:
        return iter(())

    async def deliver(self, client: Client) -> None:
        engine, client.record.response_id = self.model.engine, self.id
        async with engine.generate(self.request, client.record, self.is_streamed) as generation:
            client.waits_for(generation)
            if self.is_streamed:
                await self._stream(generation, client)
            else:
                sequences = await generation.result()
                await client.write_json(
                    200, self.headers(generation, client), self.whole(sequences)
                )

    async def _stream(self, generation: Generation, client: Client) -> None:
        await client.start(200, _EVENT_STREAM | self.headers(generation, client))
        await EventStream(client, self.transcript, self.events).follow(generation)
        await client.end_stream(self.last_chunks(generation.call.sequences))
