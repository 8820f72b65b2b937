"""One HTTP call with a JSON body, from its first byte to its last, whichever API it speaks."""

import contextlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from starlette.datastructures import Headers
from starlette.types import Receive, Scope, Send

from plimsoll_router.errors import HungUpError, RequestError
from plimsoll_router.frontend.api.client import Client
from plimsoll_router.frontend.api.reply import Answer
from plimsoll_router.frontend.requests.json_input import parse_json
from plimsoll_router.frontend.requests.model import Model
from plimsoll_router.frontend.requests.service import Service
from plimsoll_router.frontend.transport.connection import UPLOAD, WIRE, Upload
from plimsoll_router.telemetry.record import TEXT_COMPLETION, RequestRecord

_ERROR_HEADERS = {415: {"accept-encoding": "identity"}, 429: {"retry-after": "1"}}


@dataclass(frozen=True)
class Dialect:
    """How an API reports errors and ends its streams."""

    # Takes an error and the API's names for fields. Gives a status and a body.
    describe: Callable[[RequestError, Mapping[str, str]], tuple[int, Any]]
    end_of_stream: bytes = b""


@dataclass(frozen=True)
class Endpoint:
    dialect: Dialect
    field_names: Mapping[str, str]
    translate: Callable[[Model, dict[str, Any]], Answer]
    # None if it generates nothing.
    operation: str | None = TEXT_COMPLETION
    # Other endpoints at the same path, by the key that marks a body as theirs.
    alternatives: Mapping[str, "Endpoint"] | None = None


@dataclass(frozen=True)
class EndpointApp:
    service: Service
    endpoint: Endpoint

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        record = RequestRecord(scope["path"], self.endpoint.operation, Headers(scope=scope))
        client = Client(self.service, record, scope[WIRE], receive, send)
        await _Exchange(self.service, self.endpoint, record).run(client, scope[UPLOAD], receive)


class _Exchange:
    def __init__(self, service: Service, endpoint: Endpoint, record: RequestRecord) -> None:
        self._service = service
        self._endpoint = endpoint
        self._record = record

    async def run(self, client: Client, upload: Upload, receive: Receive) -> None:
        with contextlib.suppress(HungUpError):
            try:
                await self._answer(client, upload, receive)
            except RequestError as error:
                # That is a cycle, which would keep the call's memory for a while.
                await self._report(client, error.with_traceback(None))

    async def _answer(self, client: Client, upload: Upload, receive: Receive) -> None:
        with self._service.calls.follow(self._record):
            answer = await self._prepare(upload, receive)
            client.end_of_stream = self._endpoint.dialect.end_of_stream
            with client.watched():
                await answer.deliver(client)

    async def _report(self, client: Client, error: RequestError) -> None:
        status, body = self._endpoint.dialect.describe(error, self._endpoint.field_names)
        if client.has_started:
            await client.end_stream([body])
        else:
            await client.write_json(status, _ERROR_HEADERS.get(status, {}), body)

    async def _prepare(self, upload: Upload, receive: Receive) -> Answer:
        upload.is_claimed = True
        try:
            model = self._service.ready_model()
            if self._endpoint.operation is not None:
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
                upload.size, lambda: self._translate(model, parse_json(b"".join(upload.pieces)))
            )
        finally:
            upload.is_claimed = False
            upload.release()

    def _translate(self, model: Model, data: dict[str, Any]) -> Answer:
        for key, endpoint in (self._endpoint.alternatives or {}).items():
            if data.get(key) is not None:
                self._endpoint, self._record.operation = endpoint, endpoint.operation
                break
        return self._endpoint.translate(model, data)
