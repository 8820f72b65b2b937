"""One generating call over HTTP, from its body to its last byte, whichever API it speaks."""

import asyncio
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from itertools import chain
from typing import Any

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from plimsoll_router.api import lazy_json
from plimsoll_router.api.body import parse_json
from plimsoll_router.api.connection import UPLOAD, Upload
from plimsoll_router.byte_budget import WRITE_BYTES
from plimsoll_router.engine import Generation, HungUpError
from plimsoll_router.errors import CallError
from plimsoll_router.events import Reader, Transcript
from plimsoll_router.model import Model
from plimsoll_router.request import GenerationRequest
from plimsoll_router.scheduling.sequence import Sequence
from plimsoll_router.service import Service

_JSON = {"content-type": "application/json"}
_EVENT_STREAM = {
    "content-type": "text/event-stream",
    "cache-control": "no-cache",
    "x-accel-buffering": "no",
}
_FAILURE_LABELS = {"template_error": "template", "healthcheck": "overloaded"}


@dataclass(frozen=True)
class Dialect:
    """How an API reports errors and ends its streams."""

    # Takes an error and the API's names for fields. Gives a status and a body.
    describe: Callable[[CallError, Mapping[str, str]], tuple[int, Any]]
    end_of_stream: bytes = b""


class Reply(ABC):
    """An API's reading of one body. It keeps none of the body, and writes JSON that may be lazy."""

    def __init__(self, model: Model, request: GenerationRequest, is_streamed: bool) -> None:
        self.model = model
        self.is_streamed = is_streamed
        self.request = model.validator.accept(request)
        self.transcript = Transcript(self.request, model.tokenizer)

    def headers(self, generation: Generation, received_at: float) -> dict[str, str]:
        return {}

    @abstractmethod
    def whole(self, sequences: list[Sequence]) -> Any: ...

    @abstractmethod
    def chunks(self, reader: Reader) -> Iterator[Any]:
        """The stream's messages for the events that `reader` has not read yet."""

    def last_chunks(self, sequences: list[Sequence]) -> Iterator[Any]:
        return iter(())


@dataclass(frozen=True)
class Endpoint:
    dialect: Dialect
    field_names: Mapping[str, str]
    translate: Callable[[Model, dict[str, Any]], Reply]


class _Writer:
    def __init__(self, send: Send) -> None:
        self.has_started = False
        self.is_abandoned = False
        self._send = send

    async def start(self, status: int, headers: dict[str, str]) -> None:
        self.has_started = True
        encoded = [(name.encode(), value.encode()) for name, value in headers.items()]
        await self._send({"type": "http.response.start", "status": status, "headers": encoded})

    async def write(self, pieces: Iterable[bytes], is_last: bool = False) -> None:
        buffer = bytearray()
        for piece in pieces:
            buffer += piece
            if len(buffer) >= WRITE_BYTES:
                await self._send({"type": "http.response.body", "body": buffer, "more_body": True})
                buffer = bytearray()
                await asyncio.sleep(0)  # a long reply must not hold up the steps
                if self.is_abandoned:
                    raise HungUpError
        await self._send({"type": "http.response.body", "body": buffer, "more_body": not is_last})

    async def write_json(self, status: int, headers: dict[str, str], value: Any) -> None:
        pieces, head = lazy_json.pieces(value), bytearray()
        for piece in pieces:
            head += piece
            if len(head) >= WRITE_BYTES:
                break
        else:
            headers = headers | {"content-length": str(len(head))}
        await self.start(status, _JSON | headers)
        await self.write(chain([bytes(head)], pieces), is_last=True)


class Exchange(Response):
    def __init__(self, service: Service, endpoint: Endpoint) -> None:
        self.background = None
        self._service = service
        self._endpoint = endpoint
        self._received_at = time.monotonic()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        service, writer = self._service, _Writer(send)
        service.calls += 1
        try:
            await self._answer(await self._prepare(scope[UPLOAD], receive), receive, writer)
            service.outcomes["success"] += 1
        except HungUpError:
            service.outcomes["dropped"] += 1
        except CallError as error:
            service.outcomes[_FAILURE_LABELS.get(error.kind, error.kind)] += 1
            dialect = self._endpoint.dialect
            status, body = dialect.describe(error, self._endpoint.field_names)
            error.__traceback__ = None  # a cycle, which would keep the call's memory for a while
            if writer.has_started:
                await writer.write(chain(_events([body]), [dialect.end_of_stream]), is_last=True)
            else:
                await writer.write_json(status, {"retry-after": "1"} if status == 429 else {}, body)

    async def _prepare(self, upload: Upload, receive: Receive) -> Reply:
        upload.is_claimed = True
        try:
            model = self._service.ready_model()
            model.engine.check_room()
            is_complete = False
            while not is_complete and upload.refusal is None:
                message = await receive()
                if message["type"] == "http.disconnect":
                    raise HungUpError
                is_complete = not message.get("more_body")
            if upload.refusal is not None:
                raise upload.refusal
            return await self._service.prepare(
                len(upload.body), lambda: self._endpoint.translate(model, parse_json(upload.body))
            )
        finally:
            upload.is_claimed = False
            upload.release()

    async def _answer(self, reply: Reply, receive: Receive, writer: _Writer) -> None:
        with reply.model.engine.generate(reply.request, reply.is_streamed) as generation:

            async def notice_hang_up() -> None:
                while (await receive())["type"] != "http.disconnect":
                    pass
                writer.is_abandoned = True
                generation.fail(HungUpError())

            watcher = asyncio.create_task(notice_hang_up())
            try:
                if reply.is_streamed:
                    await self._stream(reply, generation, writer)
                else:
                    async for _ in generation.updates():
                        pass
                    headers = reply.headers(generation, self._received_at)
                    await writer.write_json(200, headers, reply.whole(generation.call.sequences))
            finally:
                watcher.cancel()

    async def _stream(self, reply: Reply, generation: Generation, writer: _Writer) -> None:
        await writer.start(200, _EVENT_STREAM | reply.headers(generation, self._received_at))
        readers: dict[Sequence, Reader] = {}

        def chunks(sequences: list[Sequence]) -> Iterator[Any]:
            for sequence in sequences:
                if sequence not in readers:
                    readers[sequence] = reply.transcript.reader(sequence)
                yield from reply.chunks(readers[sequence])

        async for sequences in generation.updates():
            await writer.write(_events(chunks(sequences)))
        ending = _events(reply.last_chunks(generation.call.sequences))
        await writer.write(chain(ending, [self._endpoint.dialect.end_of_stream]), is_last=True)


def _events(values: Iterable[Any]) -> Iterator[bytes]:
    for value in values:
        yield b"data: "
        yield from lazy_json.pieces(value)
        yield b"\n\n"
