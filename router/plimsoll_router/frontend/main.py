"""The router process: listen, wait for the shards, warm up, serve, stop."""

import asyncio
import contextlib
import gc
import logging
import os
import resource
import signal
import sys
from collections.abc import Iterator
from functools import partial
from multiprocessing.connection import Connection
from typing import TYPE_CHECKING, Any

import uvicorn

from plimsoll_proto.control import Listening, Ready
from plimsoll_proto.links import host_and_port
from plimsoll_proto.listening import BACKLOG, listen
from plimsoll_router.config import RouterConfig
from plimsoll_router.errors import GenerationError
from plimsoll_router.frontend.api.app import create_app
from plimsoll_router.frontend.api.fmaas.server import GrpcServer
from plimsoll_router.frontend.requests.model import start_model
from plimsoll_router.frontend.requests.service import Phase, Service
from plimsoll_router.frontend.transport.connection import BoundedHttpProtocol
from plimsoll_router.frontend.transport.event_loop import EventLoop
from plimsoll_router.frontend.transport.spare import SpareConnections
from plimsoll_router.pulse import answer_pings
from plimsoll_router.telemetry.collector import find_collector
from plimsoll_router.telemetry.replies import ReplyMetrics

if TYPE_CHECKING:
    from plimsoll_router.telemetry.traces import Traces

log = logging.getLogger(__name__)

_LAST_WORDS_SECONDS = 1
_FLUSH_SECONDS = 1
_POLL_SECONDS = 0.02
# libuv accepts one connection from a socket in each turn of the loop, and a probe may be behind
# hundreds. So it is given this many copies of the socket.
_ACCEPTS_A_TURN = 32
# Python's own 5 ms is as long as a GPU's step, and each turn of the loop may wait for a thread.
_THREAD_SWITCH_SECONDS = 0.002


class _HttpServer(uvicorn.Server):
    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield  # the router handles them


def run(config: RouterConfig, launcher: Connection) -> None:
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    sys.setswitchinterval(_THREAD_SWITCH_SECONDS)
    # The process exits without tidying the loop, which could wait for ever on a stuck client.
    EventLoop().run_until_complete(_serve(config, launcher))


class _Router:
    def __init__(self, config: RouterConfig, launcher: Connection) -> None:
        self._config, self._launcher = config, launcher
        self._traces = _start_traces(config)
        self._service = service = Service(config, self._traces)
        protocol: Any = partial(BoundedHttpProtocol, service, SpareConnections())
        self._http = _HttpServer(
            uvicorn.Config(
                create_app(service),
                interface="asgi3",
                http=protocol,
                ws="none",
                lifespan="off",
                log_config=None,
                access_log=False,
                server_header=False,
                proxy_headers=False,
                backlog=BACKLOG,
                timeout_keep_alive=round(config.client_timeout) or 1,
            )
        )
        self._grpc = GrpcServer(service)

    async def run(self) -> None:
        config, service = self._config, self._service
        terminate, interrupt = asyncio.Event(), asyncio.Event()
        asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, terminate.set)
        asyncio.get_running_loop().add_signal_handler(signal.SIGINT, interrupt.set)
        listener = listen(config.host, config.port, "--port")
        await self._grpc.start()
        copies = [listener.dup() for _ in range(_ACCEPTS_A_TURN - 1)]
        http = asyncio.create_task(self._http.serve([listener, *copies]))
        self._launcher.send(Listening(f"http://{host_and_port(*listener.getsockname()[:2])}"))

        model = asyncio.create_task(self._run_model())
        hurry: set[asyncio.Future[Any]] = {model, asyncio.create_task(interrupt.wait())}
        await _first_of({*hurry, http, asyncio.create_task(terminate.wait())})
        if service.is_ready and not any(task.done() for task in hurry):
            drain = asyncio.create_task(self._drain(http))
            await _first_of({*hurry, drain}, config.drain_seconds)
            if not drain.cancel():
                drain.result()

        failure = model.exception() if model.done() else None
        await self._enter(Phase.DRAINING if failure is None else Phase.FAILED)
        if service.model is not None:
            reason = failure or "told to"
            error = GenerationError(f"The server stopped: {reason}")
            service.model.engine.stop(error, has_lost_steps=failure is not None)
        await _first_of({asyncio.create_task(self._close(http))}, _LAST_WORDS_SECONDS)
        if self._traces is not None:
            flush = asyncio.create_task(asyncio.to_thread(self._traces.flush))
            await _first_of({flush}, _FLUSH_SECONDS)
        if failure is not None:
            raise failure
        if http.done():
            http.result()

    async def _run_model(self) -> None:
        service, is_traced = self._service, self._traces is not None
        model = await start_model(self._config, service.budget, self._launcher, is_traced)
        if service.phase is Phase.LOADING:
            service.model, limits = model, model.limits
            service.calls.replies = ReplyMetrics(
                model.config.name, limits.max_input_tokens, limits.max_total_tokens
            )
            gc.freeze()  # so that collections look only at what requests have made
            await self._enter(Phase.READY)
            self._launcher.send(Ready(model.pool_tokens))
            in_flight = model.engine.scheduler.in_flight
            pings = answer_pings(self._launcher, lambda: bool(in_flight))
            await asyncio.gather(model.engine.run(), pings)

    async def _drain(self, http: asyncio.Task[None]) -> None:
        """The ports stay open until the last call has ended, for the probes and the metrics."""
        await self._enter(Phase.LEAVING)
        await asyncio.sleep(self._config.drain_delay)
        await self._enter(Phase.DRAINING)
        log.info(f"Taking no more calls. {self._service.calls.in_progress} are in progress.")
        await self._grpc.send_clients_away(self._config.drain_seconds + _LAST_WORDS_SECONDS)
        await self._close(http)

    async def _close(self, http: asyncio.Task[None]) -> None:
        while self._service.calls.in_progress:  # noqa: ASYNC110
            await asyncio.sleep(_POLL_SECONDS)
        self._http.should_exit = True
        # Both wait until the ends of the replies have left.
        await asyncio.wait([http, asyncio.create_task(self._grpc.stop(_LAST_WORDS_SECONDS))])

    async def _enter(self, phase: Phase) -> None:
        self._service.phase = phase
        await self._grpc.update_health()


def _start_traces(config: RouterConfig) -> "Traces | None":
    if (collector := find_collector(config.traces.endpoint, os.environ)) is None:
        return None
    from plimsoll_router.telemetry.traces import Traces

    return Traces(collector, config.traces.service_name)


async def _serve(config: RouterConfig, launcher: Connection) -> None:
    await _Router(config, launcher).run()  # gRPC's objects belong to the loop that makes them


async def _first_of(tasks: set[asyncio.Future[Any]], seconds: float | None = None) -> None:
    await asyncio.wait(tasks, timeout=seconds, return_when=asyncio.FIRST_COMPLETED)
