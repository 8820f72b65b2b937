"""The four RPCs."""

from collections.abc import Awaitable, Callable, Iterator
from contextlib import AbstractAsyncContextManager
from typing import TypeVar

from google.protobuf.message import DecodeError, Message

from plimsoll_proto import generation_pb2 as fmaas
from plimsoll_router.errors import MalformedBodyError
from plimsoll_router.frontend.api.fmaas.responses import batch_entry_header
from plimsoll_router.frontend.api.fmaas.translation import (
    FIELD_NAMES,
    Generate,
    Translation,
    tokenize,
)
from plimsoll_router.frontend.requests.events import EventReader
from plimsoll_router.frontend.requests.model import Model
from plimsoll_router.frontend.requests.outputs import RequestOutput
from plimsoll_router.frontend.requests.service import Service
from plimsoll_router.frontend.transport.grpc_server import Rpc, RpcService
from plimsoll_router.telemetry.record import TEXT_COMPLETION, RequestRecord

M = TypeVar("M", bound=Message)
T = TypeVar("T")

SERVICE_NAME = fmaas.DESCRIPTOR.services_by_name["GenerationService"].full_name
# A response is in memory twice: as pieces and joined, and then joined and in gRPC's buffers.
_COPIES = 2
_PIECE_OVERHEAD = 64


class _Handler:
    def __init__(self, service: Service, rpc: Rpc, record: RequestRecord) -> None:
        self._service, self._rpc, self._record = service, rpc, record
        self._model = service.ready_model()

    async def generate(self) -> None:
        translation = await self._translate(fmaas.BatchedGenerationRequest)
        if translation.request is None:
            return await self._rpc.write(b"")
        async with self._generate(translation, is_streamed=False) as output:
            pieces: list[bytes] = []
            for sequence in await output.result():
                entry = await self._gather(output, translation.responses.whole(sequence))
                pieces += batch_entry_header(sum(map(len, entry))), *entry
            del entry
            return await self._write(pieces)

    async def generate_stream(self) -> None:
        translation = await self._translate(fmaas.SingleGenerationRequest)
        responses = translation.responses
        async with self._generate(translation, is_streamed=True) as output:
            (sequence,) = output.sequences
            reader, is_open = EventReader(sequence), False
            if sequence.prompt_logprobs is None:
                output.wake()  # the first message need not wait for the prefill
            async for _ in output.updates():
                if not is_open:
                    is_open = True
                    await self._write(await self._gather(output, responses.opening(sequence)))
                for delta in responses.deltas(reader):
                    await self._rpc.write(delta)

    async def tokenize(self) -> None:
        response = await self._read(fmaas.BatchedTokenizeRequest, tokenize)
        self._rpc.charge.add(len(response))  # gRPC makes a copy
        await self._rpc.write(response)

    async def model_info(self) -> None:
        await self._read(fmaas.ModelInfoRequest, lambda *_: None)
        context = self._model.limits.max_total_tokens
        most = min(self._service.config.grpc.max_new_tokens, context - 1)
        info = fmaas.ModelInfoResponse(max_sequence_length=context, max_new_tokens=most)
        await self._rpc.write(info.SerializeToString())

    async def _read(self, kind: type[M], translate: Callable[[Model, M], T]) -> T:
        def parse(data: bytes) -> T:
            try:
                message = kind.FromString(data)
            except DecodeError:
                raise MalformedBodyError(f"The message is not a {kind.__name__}") from None
            return translate(self._model, message)

        return await self._service.preprocessor.run(await self._rpc.read(), self._rpc.charge, parse)

    async def _translate(self, kind: type[Generate]) -> Translation:
        self._service.engine.check_room(self._rpc.client.caller)
        config = self._service.config.grpc
        return await self._read(kind, lambda model, message: Translation(model, config, message))

    def _generate(
        self, translation: Translation, is_streamed: bool
    ) -> AbstractAsyncContextManager[RequestOutput]:
        request, record = translation.request, self._record
        assert request is not None
        record.adapter = translation.adapter_name
        response_bytes = _COPIES * translation.responses.expected_bytes(request, is_streamed)
        return self._service.engine.generate(
            [request], self._rpc.charge, record, is_streamed, response_bytes, translation.time_limit
        )

    async def _gather(self, output: RequestOutput, pieces: Iterator[bytes]) -> list[bytes]:
        """A message has to be whole before it is sent, so it is charged as it is built."""
        gathered = []
        await output.wait_for_room()
        for piece in pieces:
            gathered.append(piece)
            output.charge_response(_COPIES * len(piece) + _PIECE_OVERHEAD)
            await self._service.take_turn(self._rpc.client.caller)
            await output.wait_for_room()
        return gathered

    async def _write(self, pieces: list[bytes]) -> None:
        message = b"".join(pieces)
        pieces.clear()
        await self._rpc.write(message)


def create_service(service: Service) -> RpcService:
    def tracked(
        method: Callable[[_Handler], Awaitable[None]], operation: str | None
    ) -> Callable[[Rpc], Awaitable[None]]:
        async def handle(rpc: Rpc) -> None:
            record = RequestRecord(rpc.route, operation, rpc.metadata, rpc.client)
            record.field_names = FIELD_NAMES
            with service.tracker.track(record):
                await method(_Handler(service, rpc, record))

        return handle

    methods = {
        "Generate": tracked(_Handler.generate, TEXT_COMPLETION),
        "GenerateStream": tracked(_Handler.generate_stream, TEXT_COMPLETION),
        "Tokenize": tracked(_Handler.tokenize, None),
        "ModelInfo": tracked(_Handler.model_info, None),
    }
    return RpcService(SERVICE_NAME, methods, FIELD_NAMES)
