"""One gRPC request: its key, its limits, its messages and its status.

Every method is served as a stream of raw messages, which looks the same on the wire. That way we
decide when a message is read, can parse it off the event loop, and know when a response has left.
"""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass
from typing import Any
from urllib.parse import unquote
from weakref import WeakValueDictionary

import grpc

from plimsoll_router import errors
from plimsoll_router.config import FrontendConfig
from plimsoll_router.frontend.requests.byte_budget import ByteBudget, Charge
from plimsoll_router.frontend.requests.keys import Keys
from plimsoll_router.frontend.requests.shares import SharedLimit
from plimsoll_router.frontend.transport.access import (
    OnRefusal,
    certificate_name,
    check_caller,
    identify,
)
from plimsoll_router.memory import REQUEST_BYTES
from plimsoll_router.telemetry.record import Client

# A message's size is not known until it is whole, so each read is charged the most it could be.
_READS_AT_ONCE = 8
# How long a read may keep its slot while all slots are taken.
_SLOW_READ_SECONDS = 1
_RECHARGE_SECONDS = 1
_STALLED = "The client stalled (--client-timeout)"
_STATUSES = {
    errors.InvalidRequestError: grpc.StatusCode.INVALID_ARGUMENT,
    errors.UnauthorizedError: grpc.StatusCode.UNAUTHENTICATED,
    errors.ClientTimeoutError: grpc.StatusCode.CANCELLED,
    errors.OverloadedError: grpc.StatusCode.RESOURCE_EXHAUSTED,
    errors.UnavailableError: grpc.StatusCode.UNAVAILABLE,
    errors.ServerStoppedError: grpc.StatusCode.UNAVAILABLE,
    errors.RequestError: grpc.StatusCode.INTERNAL,
}


class _ReadSlots:
    """One of several callers gets half, so that its backlog does not queue ahead of the others."""

    def __init__(self, are_shared: bool) -> None:
        self.all = asyncio.Semaphore(_READS_AT_ONCE)
        self._each = _READS_AT_ONCE // 2 if are_shared else _READS_AT_ONCE
        self._by_caller = WeakValueDictionary[str | None, asyncio.Semaphore]()

    def of(self, caller: str | None) -> asyncio.Semaphore:
        return self._by_caller.setdefault(caller, asyncio.Semaphore(self._each))


class Rpc:
    def __init__(
        self,
        route: str,
        context: Any,
        budget: ByteBudget,
        config: FrontendConfig,
        keys: Keys,
        read_slots: _ReadSlots,
    ) -> None:
        self.route = route
        self.metadata: Mapping[str, str] = dict(context.invocation_metadata())
        authorization = self.metadata.get("authorization", "").encode()
        caller = identify(config, keys, authorization, b"", _certificate_name(context))
        self.client = Client(caller, _address(context))
        # Holds REQUEST_BYTES and, after `read`, the message. Released when the handler returns.
        self.charge = Charge(budget, caller=caller)
        self._context, self._budget, self._config = context, budget, config
        self._all_slots, self._own_slots = read_slots.all, read_slots.of(caller)
        self._stalled_write: tuple[asyncio.Future[object], int] | None = None

    async def read(self) -> bytes:
        async with self._own_slots, self._all_slots:
            with Charge(self._budget, caller=self.client.caller) as while_reading:
                while_reading.add(self._config.caps.payload_limit)
                try:
                    async with asyncio.timeout(self._config.client_timeout):
                        data = await self._read_unless_slow()
                except TimeoutError:
                    raise errors.ClientTimeoutError(_STALLED) from None
        if not isinstance(data, bytes):
            raise errors.MalformedBodyError("The request has no message")
        self.charge.add(len(data))
        return data

    async def write(self, data: bytes) -> None:
        """The caller has charged for `data`, and for the copy that gRPC makes of it."""
        writing = _start(self._context.write(data))
        if not (await asyncio.wait([writing], timeout=self._config.client_timeout))[0]:
            self._stalled_write = writing, 2 * len(data)
            raise errors.HungUpError
        try:
            writing.result()
        except (grpc.aio.InternalError, asyncio.InvalidStateError):
            raise errors.HungUpError from None

    async def wait_for_stalled_write(self) -> None:
        """gRPC cannot take a message back, and holds it until the client reads it or leaves."""
        if self._stalled_write is None:
            return
        writing, size = self._stalled_write
        self.charge.release()
        while not writing.done():
            # The handler has just freed as much, but the budget may be too full to charge it yet.
            with contextlib.suppress(errors.OverloadedError):
                self.charge.add(REQUEST_BYTES + size - self.charge.bytes)
            await asyncio.wait([writing], timeout=_RECHARGE_SECONDS)

    async def _read_unless_slow(self) -> object:
        reading = _start(self._context.read())
        while not (await asyncio.wait([reading], timeout=_SLOW_READ_SECONDS))[0]:
            if self._own_slots.locked() or self._all_slots.locked():
                raise errors.OverloadedError("Too many requests are slow to send their message")
        return reading.result()


def _certificate_name(context: Any) -> str | None:
    found = context.auth_context()
    names = *found.get("x509_common_name", ()), *found.get("x509_subject_alternative_name", ())
    return certificate_name(name.decode(errors="surrogateescape") for name in names)


def _address(context: Any) -> str:
    """gRPC writes it as a URI, such as ipv6:%5B::1%5D:80."""
    return unquote(context.peer().partition(":")[2])


def _start(operation: Awaitable[object]) -> asyncio.Future[object]:
    """Cancelling a read or a write would not stop it in gRPC's core, so each runs to its end."""
    task = asyncio.ensure_future(operation)
    # Its waiter may have given up, and asyncio logs an error that nobody has looked at.
    task.add_done_callback(lambda done: done.cancelled() or done.exception())
    return task


@dataclass(frozen=True)
class RpcService:
    name: str
    methods: Mapping[str, Callable[[Rpc], Awaitable[None]]]
    # The service's own names for the fields that errors mention.
    field_names: Mapping[str, str]


class RpcDispatcher:
    """Admits requests to a service's methods, and turns their errors into statuses."""

    def __init__(
        self,
        service: RpcService,
        budget: ByteBudget,
        config: FrontendConfig,
        keys: Keys,
        on_refusal: OnRefusal,
        limit: SharedLimit,
    ) -> None:
        self._service, self._budget, self._config = service, budget, config
        self._keys, self._on_refusal, self._limit = keys, on_refusal, limit
        self._read_slots = _ReadSlots(config.caps.has_named_callers)

    def generic_handler(self) -> grpc.GenericRpcHandler:
        methods = {name: self._method_handler(name) for name in self._service.methods}
        return grpc.method_handlers_generic_handler(self._service.name, methods)

    def _method_handler(self, name: str) -> Any:
        route, method = f"/{self._service.name}/{name}", self._service.methods[name]

        async def handle(_: object, context: Any) -> None:
            rpc = Rpc(route, context, self._budget, self._config, self._keys, self._read_slots)
            try:
                await self._run(method, rpc)
                return
            except errors.RequestError as error:
                status = next(code for kind, code in _STATUSES.items() if isinstance(error, kind))
                details = error.with_traceback(None).message(self._service.field_names)
            except errors.HungUpError:
                # A client that was only stalled must not take a part of its response for all of it.
                status, details = grpc.StatusCode.CANCELLED, _STALLED
            with contextlib.suppress(grpc.aio.InternalError):  # the client has gone
                await context.abort(status, details)

        return grpc.stream_stream_rpc_method_handler(handle)

    async def _run(self, method: Callable[[Rpc], Awaitable[None]], rpc: Rpc) -> None:
        try:
            self._admit(rpc)
        except errors.RequestError as error:
            self._on_refusal(rpc.route, error, rpc.client)
            raise
        self._limit.add(rpc.client.caller)
        try:
            await method(rpc)
        except errors.HungUpError as error:
            error.with_traceback(None)  # its frames hold the response
            await rpc.wait_for_stalled_write()
            raise
        finally:
            self._limit.remove(rpc.client.caller)
            rpc.charge.release()

    def _admit(self, rpc: Rpc) -> None:
        check_caller(rpc.client.caller)
        if not self._limit.has_room(rpc.client.caller):
            raise errors.OverloadedError(
                f"Model is overloaded: {self._limit.limit} gRPC requests are in progress"
            )
        rpc.charge.add(REQUEST_BYTES)


class UnknownMethods(grpc.GenericRpcHandler):
    """A server's last handler. It refuses as gRPC itself would, but reports the refusal."""

    def __init__(self, on_refusal: OnRefusal) -> None:
        self._on_refusal = on_refusal

    def service(self, handler_call_details: grpc.HandlerCallDetails) -> Any:
        async def refuse(_: object, context: Any) -> None:
            error = errors.NotFoundError(None, "Method not found")
            self._on_refusal(handler_call_details.method, error, Client(None, _address(context)))
            with contextlib.suppress(grpc.aio.InternalError):  # the client has gone
                await context.abort(grpc.StatusCode.UNIMPLEMENTED, str(error))

        return grpc.stream_stream_rpc_method_handler(refuse)
