"""The front end's process: listen, wait for the model, serve, drain, stop."""

import asyncio
import gc
import logging
import os
import resource
import signal
import socket
import sys
from multiprocessing.connection import Connection
from typing import TYPE_CHECKING, Any

from plimsoll_proto.control import Listening, Ready
from plimsoll_proto.launcher_link import LauncherLink
from plimsoll_proto.links import host_and_port
from plimsoll_proto.listening import listen
from plimsoll_proto.logs import flush_log
from plimsoll_router.config import FrontendConfig, FrontendStart
from plimsoll_router.errors import ServerStoppedError
from plimsoll_router.frontend.api.app import create_app
from plimsoll_router.frontend.api.fmaas.handlers import create_service
from plimsoll_router.frontend.api.refusals import error_body
from plimsoll_router.frontend.requests.retained_size import shared_ids
from plimsoll_router.frontend.requests.service import Phase, Service
from plimsoll_router.frontend.startup import load_model
from plimsoll_router.frontend.transport.event_loop import new_event_loop
from plimsoll_router.frontend.transport.grpc_server import GrpcServer
from plimsoll_router.frontend.transport.http_server import HttpServer
from plimsoll_router.telemetry.collector import find_collector
from plimsoll_router.telemetry.histograms import RequestHistograms
from plimsoll_router.telemetry.vllm import VllmMetrics

if TYPE_CHECKING:
    from plimsoll_router.telemetry.traces import Traces

log = logging.getLogger(__name__)

# For the ends of the last responses to leave, and then for the last spans.
_CLOSE_SECONDS = 1
_FLUSH_SECONDS = 1
_POLL_SECONDS = 0.02
# The event loop waits this long for the interpreter each time that a thread is tokenizing.
# Python's own 5 ms is as long as a GPU's step.
_THREAD_SWITCH_SECONDS = 0.002


def run(start: FrontendStart, launcher: Connection) -> None:
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    sys.setswitchinterval(_THREAD_SWITCH_SECONDS)

    async def serve() -> None:  # gRPC's objects belong to the loop that makes them
        frontend = _Frontend(start.config, LauncherLink(launcher))
        await frontend.run(socket.socket(fileno=start.engine_socket))

    # The process exits without tidying the loop, which could wait for ever on a stuck client.
    new_event_loop().run_until_complete(serve())


class _Frontend:
    def __init__(self, config: FrontendConfig, launcher: LauncherLink) -> None:
        self._config, self._launcher = config, launcher
        self._traces = _start_traces(config)
        self._service = service = Service(config, self._traces)
        budget, keys, on_refusal = service.budget, service.keys, service.tracker.refuse
        self._http = HttpServer(
            create_app(service), budget, config, keys, on_refusal, error_body, service.image_budget
        )
        self._grpc = GrpcServer(create_service(service), budget, config, keys, on_refusal)

    async def run(self, engine_socket: socket.socket) -> None:
        config, service = self._config, self._service
        terminate, interrupt = asyncio.Event(), asyncio.Event()
        asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, terminate.set)
        asyncio.get_running_loop().add_signal_handler(signal.SIGINT, interrupt.set)
        await service.engine.connect(engine_socket)
        await self._listen()

        # This ends only if the start, or another process, fails.
        serving = asyncio.gather(
            self._launcher.run(), service.engine.run(), service.keys.watch(), self._load()
        )
        urgent: set[asyncio.Future[Any]] = {serving, asyncio.create_task(interrupt.wait())}
        await _first_of({*urgent, asyncio.create_task(terminate.wait())})
        if service.is_ready and not any(task.done() for task in urgent):
            drain = asyncio.create_task(self._drain())
            await _first_of({*urgent, drain}, config.drain_seconds)
            if not drain.cancel():
                drain.result()
        await self._stop(serving.exception() if serving.done() else None)

    async def _listen(self) -> None:
        listener = listen(self._config.host, self._config.port, "--port")
        url = f"{self._config.http_scheme}://{host_and_port(*listener.getsockname()[:2])}"
        await self._enter(Phase.LOADING)
        await self._grpc.start()
        await self._http.start(listener)
        await asyncio.to_thread(flush_log)  # so that the launcher's line comes after ours
        self._launcher.send(Listening(url))

    async def _load(self) -> None:
        service, is_traced = self._service, self._traces is not None
        model = await load_model(service, await self._launcher.receive(), is_traced)
        await asyncio.to_thread(flush_log)
        if service.phase is not Phase.LOADING:
            return
        service.model, limits = model, model.limits
        service.preprocessor.shared = shared_ids(model)
        service.engine.metrics.set_draft_tokens(model.config.draft_tokens)
        service.tracker.histograms = RequestHistograms(
            model.config.name, limits.max_input_tokens, limits.max_total_tokens
        )
        vllm = VllmMetrics(model.config.name, limits.max_total_tokens)
        service.tracker.vllm = service.engine.metrics.vllm = vllm
        gc.freeze()  # so that collections look only at what requests have made
        await self._enter(Phase.READY)
        self._launcher.send(Ready(model.pool_tokens))
        if service.image_reader:
            await service.image_reader.client.run()

    async def _drain(self) -> None:
        """The ports stay open until the last request has ended, for the probes and the metrics."""
        await self._enter(Phase.LEAVING)
        await asyncio.sleep(self._config.drain_delay)
        await self._enter(Phase.DRAINING)
        log.info(
            f"Accepting no more requests. {self._service.tracker.in_progress} are in progress."
        )
        await self._grpc.send_clients_away(self._config.drain_seconds + _CLOSE_SECONDS)
        await self._close()

    async def _stop(self, failure: BaseException | None) -> None:
        engine = self._service.engine
        await self._enter(Phase.DRAINING if failure is None else Phase.FAILED)
        engine.stop(ServerStoppedError(f"The server stopped: {failure or 'it was shut down'}"))
        if failure is not None:
            engine.metrics.fail_steps_in_flight()
        await _first_of({asyncio.create_task(self._close())}, _CLOSE_SECONDS)
        if self._traces is not None:
            flush = asyncio.create_task(asyncio.to_thread(self._traces.flush))
            await _first_of({flush}, _FLUSH_SECONDS)
        if failure is not None:
            raise failure

    async def _close(self) -> None:
        while self._service.tracker.in_progress:  # noqa: ASYNC110
            await asyncio.sleep(_POLL_SECONDS)
        await asyncio.gather(self._http.close(), self._grpc.stop(_CLOSE_SECONDS))

    async def _enter(self, phase: Phase) -> None:
        service = self._service
        service.phase = phase
        if phase not in (Phase.LOADING, Phase.READY):
            self._http.disable_keep_alive()  # a client's next connection finds another replica
        await self._grpc.set_health(service.is_ready, service.is_alive)


def _start_traces(config: FrontendConfig) -> "Traces | None":
    if (collector := find_collector(config.traces.endpoint, os.environ)) is None:
        return None
    from plimsoll_router.telemetry.traces import Traces

    return Traces(collector, config.traces.service_name)


async def _first_of(tasks: set[asyncio.Future[Any]], seconds: float | None = None) -> None:
    await asyncio.wait(tasks, timeout=seconds, return_when=asyncio.FIRST_COMPLETED)
