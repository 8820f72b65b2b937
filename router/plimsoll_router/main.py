"""The router process: listen, wait for the shards, warm up, serve, stop."""

import asyncio
import contextlib
import gc
import resource
import signal
from collections.abc import Iterator
from functools import partial
from multiprocessing.connection import Connection
from typing import Any

import uvicorn
import uvloop

from plimsoll_proto.control import Listening, Ready
from plimsoll_router.api.app import create_app
from plimsoll_router.api.connection import BoundedHttpProtocol
from plimsoll_router.api.fmaas.server import GrpcServer
from plimsoll_router.config import RouterConfig
from plimsoll_router.errors import GenerationError
from plimsoll_router.listening import BACKLOG, host_and_port, listen
from plimsoll_router.model import start_model
from plimsoll_router.service import Service

_LAST_WORDS_SECONDS = 1


class _HttpServer(uvicorn.Server):
    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield  # the router handles them


def run(config: RouterConfig, launcher: Connection) -> None:
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    # The process exits without tidying the loop, which could wait for ever on a stuck client.
    uvloop.new_event_loop().run_until_complete(_serve(config, launcher))


async def _serve(config: RouterConfig, launcher: Connection) -> None:
    service = Service(config)
    listener = listen(config.host, config.port, "--port")
    protocol: Any = partial(BoundedHttpProtocol, service)
    server = _HttpServer(
        uvicorn.Config(
            create_app(service),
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
    rpc_server = GrpcServer(service)
    await rpc_server.start()
    http = asyncio.create_task(server.serve([listener]))
    launcher.send(Listening(f"http://{host_and_port(*listener.getsockname()[:2])}"))

    drain, interrupt = asyncio.Event(), asyncio.Event()
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, drain.set)
    asyncio.get_running_loop().add_signal_handler(signal.SIGINT, interrupt.set)
    model = asyncio.create_task(_run_model(service, rpc_server, launcher))
    reasons_to_hurry: set[asyncio.Future[Any]] = {model, asyncio.create_task(interrupt.wait())}
    await _first_of({*reasons_to_hurry, http, asyncio.create_task(drain.wait())})

    service.why_unready, server.should_exit = "The server is shutting down", True
    longest = config.drain_seconds + _LAST_WORDS_SECONDS
    drained = asyncio.gather(http, rpc_server.drain(longest))
    await _first_of({*reasons_to_hurry, drained}, config.drain_seconds)
    failure = model.exception() if model.done() else None
    if service.model is not None:
        service.model.engine.stop(GenerationError(f"The server stopped: {failure or 'told to'}"))
    await _first_of({drained}, _LAST_WORDS_SECONDS)
    if failure is not None:
        raise failure
    if drained.done():
        drained.result()


async def _run_model(service: Service, rpc_server: GrpcServer, launcher: Connection) -> None:
    service.model = await start_model(service.config, service.budget, launcher)
    service.why_unready = None
    await rpc_server.set_ready(True)
    gc.freeze()  # so that collections look only at what requests have made
    launcher.send(Ready(service.model.pool_tokens))
    await service.model.engine.run()


async def _first_of(tasks: set[asyncio.Future[Any]], seconds: float | None = None) -> None:
    await asyncio.wait(tasks, timeout=seconds, return_when=asyncio.FIRST_COMPLETED)
