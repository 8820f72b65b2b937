"""The four RPCs.

Each is served as a stream of raw messages, which looks the same on the wire. That way the router
decides when a message is read, parses it off the event loop, and knows when a reply has left.
"""

import asyncio
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from typing import Any, TypeVar

import grpc
from google.protobuf.message import DecodeError, Message

from plimsoll_proto import generation_pb2 as fmaas
from plimsoll_router import errors
from plimsoll_router.engine.scheduling.sequence import FinishReason
from plimsoll_router.frontend.api.fmaas.translation import (
    FIELD_NAMES,
    Generate,
    Translation,
    tokenize,
)
from plimsoll_router.frontend.requests.byte_budget import Charge
from plimsoll_router.frontend.requests.generation import Generation
from plimsoll_router.frontend.requests.model import Model
from plimsoll_router.frontend.requests.service import Service
from plimsoll_router.memory import REQUEST_BYTES
from plimsoll_router.telemetry.record import TEXT_COMPLETION, RequestRecord

M = TypeVar("M", bound=Message)
T = TypeVar("T")

SERVICE_NAME = fmaas.DESCRIPTOR.services_by_name["GenerationService"].full_name
# A message's size is not known until it is whole, so each read is charged the most it could be.
_READS_AT_ONCE = 8
# How long a read may keep its place while all places are taken.
_PATIENCE_SECONDS = 1
_STATUSES = {
    errors.InvalidRequestError: grpc.StatusCode.INVALID_ARGUMENT,
    errors.OverloadedError: grpc.StatusCode.RESOURCE_EXHAUSTED,
    errors.UnavailableError: grpc.StatusCode.UNAVAILABLE,
    errors.RequestError: grpc.StatusCode.INTERNAL,
}


class _Rpc:
    def __init__(
        self, service: Service, context: Any, reads: asyncio.Semaphore, record: RequestRecord
    ) -> None:
        self.config = service.config.grpc
        self.model = service.ready_model()
        self.service, self._context, self._reads = service, context, reads
        self._record = record

    def charge(self) -> Charge:
        return Charge(self.service.budget)

    async def read(self, kind: type[M], translate: Callable[[Model, M], T]) -> T:
        config = self.service.config
        with self.charge() as charge:
            charge.add(REQUEST_BYTES)
            async with self._reads:
                with self.charge() as while_reading:
                    while_reading.add(config.caps.payload_limit)
                    async with asyncio.timeout(config.client_timeout):
                        data = await self._read_or_give_way()
            if not isinstance(data, bytes):
                raise errors.MalformedBodyError("The call has no request message")
            charge.add(len(data))

            def parse() -> T:
                try:
                    message = kind.FromString(data)
                except DecodeError:
                    raise errors.MalformedBodyError(f"This is not a {kind.__name__}") from None
                return translate(self.model, message)

            return await self.service.prepare(len(data), parse)

    async def _read_or_give_way(self) -> object:
        reading = asyncio.ensure_future(self._context.read())
        try:
            while not (await asyncio.wait([reading], timeout=_PATIENCE_SECONDS))[0]:
                if self._reads.locked():
                    raise errors.OverloadedError("Too many calls are slow to send their message")
            return reading.result()
        finally:
            reading.cancel()

    async def write(self, data: bytes) -> None:
        with self.charge() as charge:
            charge.add(2 * len(data))  # gRPC makes a copy
            try:
                async with asyncio.timeout(self.service.config.client_timeout):
                    await self._context.write(data)
            except (grpc.aio.InternalError, asyncio.InvalidStateError):
                raise errors.HungUpError from None

    async def translate(self, kind: type[Generate]) -> Translation:
        self.model.engine.check_room()
        return await self.read(kind, lambda model, given: Translation(model, self.config, given))

    @asynccontextmanager
    async def generate(self, call: Translation, is_streamed: bool) -> AsyncIterator[Generation]:
        assert call.request is not None
        engine = self.model.engine
        async with engine.generate(call.request, self._record, is_streamed) as generation:
            timer = None
            if call.time_limit:
                left = self._record.received_at + call.time_limit - time.monotonic()
                loop = asyncio.get_running_loop()
                timer = loop.call_later(left, generation.cut_short, FinishReason.TIME_LIMIT)
            try:
                yield generation
            finally:
                if timer is not None:
                    timer.cancel()


async def _generate(rpc: _Rpc) -> None:
    call = await rpc.translate(fmaas.BatchedGenerationRequest)
    if call.request is None:
        return await rpc.write(b"")
    async with rpc.generate(call, is_streamed=False) as generation:
        with rpc.charge() as charge:
            parts = []
            for sequence in await generation.result():
                parts.append(call.serialised(sequence))
                charge.add(len(parts[-1]))
                await rpc.service.take_turn()
            return await rpc.write(b"".join(parts))


async def _generate_stream(rpc: _Rpc) -> None:
    call = await rpc.translate(fmaas.SingleGenerationRequest)
    async with rpc.generate(call, is_streamed=True) as generation:
        (sequence,) = generation.call.sequences
        reader, is_open = call.transcript.reader(sequence), False
        if not sequence.call.work.scores_prompt:
            generation.nudge()  # the first message need not wait for the prompt to be computed
        async for _ in generation.updates():
            if not is_open:
                is_open = True
                await rpc.write(call.opening(sequence).SerializeToString())
            for response in call.deltas(reader):
                await rpc.write(response.SerializeToString())


async def _tokenize(rpc: _Rpc) -> None:
    await rpc.write(await rpc.read(fmaas.BatchedTokenizeRequest, tokenize))


async def _model_info(rpc: _Rpc) -> None:
    await rpc.read(fmaas.ModelInfoRequest, lambda *_: None)
    context = rpc.model.limits.max_total_tokens
    most = min(rpc.config.max_new_tokens, context - 1)
    info = fmaas.ModelInfoResponse(max_sequence_length=context, max_new_tokens=most)
    await rpc.write(info.SerializeToString())


def create_handler(service: Service, most_calls: int) -> grpc.GenericRpcHandler:
    reads, places = asyncio.Semaphore(_READS_AT_ONCE), asyncio.Semaphore(most_calls)

    def handler(name: str, method: Callable[[_Rpc], Awaitable[None]], operation: str | None) -> Any:
        async def handle(_: object, context: Any) -> None:
            metadata = dict(context.invocation_metadata())
            if not service.is_authorised(metadata.get("authorization", "").encode()):
                await context.abort(
                    grpc.StatusCode.UNAUTHENTICATED, "The API key is missing or wrong"
                )
            record = RequestRecord(f"/{SERVICE_NAME}/{name}", operation, metadata)
            try:
                with service.calls.follow(record):
                    if places.locked():
                        raise errors.OverloadedError(
                            f"Model is overloaded: {most_calls} gRPC calls are in progress"
                        )
                    async with places:
                        await method(_Rpc(service, context, reads, record))
                return
            except errors.RequestError as error:
                status = next(code for kind, code in _STATUSES.items() if isinstance(error, kind))
                details = error.with_traceback(None).message(FIELD_NAMES)
            except TimeoutError:
                status, details = grpc.StatusCode.CANCELLED, "The client stalled (--client-timeout)"
            except errors.HungUpError:
                return
            await context.abort(status, details)

        return grpc.stream_stream_rpc_method_handler(handle)

    methods = {
        name: handler(name, method, operation)
        for name, method, operation in (
            ("Generate", _generate, TEXT_COMPLETION),
            ("GenerateStream", _generate_stream, TEXT_COMPLETION),
            ("Tokenize", _tokenize, None),
            ("ModelInfo", _model_info, None),
        )
    }
    return grpc.method_handlers_generic_handler(SERVICE_NAME, methods)
