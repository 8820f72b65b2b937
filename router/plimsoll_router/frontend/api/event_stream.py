"""A call's server-sent events, on their way to its client."""

from collections.abc import Callable, Iterable, Iterator
from itertools import chain

from plimsoll_router.engine.scheduling.sequence import Sequence
from plimsoll_router.frontend.api.client import Client
from plimsoll_router.frontend.requests.events import Reader, Transcript
from plimsoll_router.frontend.requests.generation import Generation
from plimsoll_router.memory import WRITE_BYTES

# Proxies give up on a stream that is silent, as one in the queue is, often after 30 seconds.
# A silence can last two of these periods.
_KEEP_ALIVE_SECONDS = 7.5


class EventStream:
    __slots__ = ("_client", "_events", "_readers", "_transcript", "_unwritten")

    def __init__(
        self, client: Client, transcript: Transcript, events: Callable[[Reader], Iterator[bytes]]
    ) -> None:
        self._client, self._transcript, self._events = client, transcript, events
        self._readers: dict[Sequence, Reader] = {}
        self._unwritten: Iterable[bytes] = ()

    async def follow(self, generation: Generation) -> None:
        """To its end. The last events are left in the client's buffer, to go with what follows."""
        generation.nudge_when_silent(_KEEP_ALIVE_SECONDS)
        async for news in generation.updates(self._write_at_once):
            unwritten, self._unwritten = self._unwritten, ()
            pieces = chain(unwritten, chain.from_iterable(map(self._unread, news)))
            is_last = generation.call.unfinished == 0
            await self._client.add(pieces if news else [b":\n\n"])
            if not is_last:
                await self._client.flush()

    def _unread(self, sequence: Sequence) -> Iterator[bytes]:
        if sequence not in self._readers:
            self._readers[sequence] = self._transcript.reader(sequence)
        return self._events(self._readers[sequence])

    def _write_at_once(self, sequence: Sequence) -> bool:
        """Waking the call's task costs more than the write. False if it is needed after all."""
        reader, wire = self._readers.get(sequence), self._client.wire
        if reader is None or not wire.is_clear:
            return False
        body, pieces = b"", self._events(reader)
        for piece in pieces:
            body += piece
            if len(body) >= WRITE_BYTES:
                self._unwritten = chain([body], pieces)
                return False
        wire.write_chunk(body)
        return True
