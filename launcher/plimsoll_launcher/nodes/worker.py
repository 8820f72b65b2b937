"""A node other than the first. It runs shards for its leader, and answers probes."""

import asyncio
import logging
import signal
import time
from dataclasses import replace
from pathlib import Path
from typing import NoReturn

from aiohttp import web

from plimsoll_launcher.nodes import facts, network
from plimsoll_launcher.nodes.child_configs import frontend_config
from plimsoll_launcher.nodes.link import Link, LinkLostError, sign
from plimsoll_launcher.nodes.machine import Machine
from plimsoll_launcher.nodes.messages import (
    End,
    Launch,
    Loaded,
    Prepared,
    Report,
    Serving,
    Signalled,
    WorkerFailed,
)
from plimsoll_launcher.nodes.placement import Placement
from plimsoll_launcher.progress.display import ProgressDisplay
from plimsoll_launcher.supervisor.processes import Supervisor, first_of
from plimsoll_proto.control import Failed, Ping
from plimsoll_proto.errors import StartError
from plimsoll_proto.links import host_and_port
from plimsoll_proto.listening import listen
from plimsoll_router.frontend.transport.tls_files import TlsFiles
from plimsoll_shard.config import Remote

log = logging.getLogger(__name__)

_CONNECT_SECONDS = 5
_RETRY_SECONDS = 0.5
# The time that the leader gets after its drain, to stop its router and tell the workers.
_LEADER_EXIT_SECONDS = 10


class Worker:
    def __init__(
        self, placement: Placement, private_folder: Path, display: ProgressDisplay
    ) -> None:
        self._began = time.monotonic()
        self._placement = placement
        self._settings = placement.settings
        self._supervisor = Supervisor(self._settings.logs, self._on_failure)
        self._machine = Machine(placement, self._supervisor, private_folder)
        self._display = display
        self._link: Link | None = None
        self._launches: asyncio.Queue[Launch] = asyncio.Queue()
        self._attempt = 0
        self._is_serving = self._is_stopping = False

    async def run(self) -> str | None:
        """Run until the leader says to stop or is lost. Returns the failure, if there was one."""
        try:
            await first_of(self._read_messages(), self._stop_when_told())
        except StartError as error:
            return str(error)
        finally:
            self._is_stopping = True
            self._display.finish()
            await self._supervisor.close()
        return None

    async def _read_messages(self) -> None:
        url = await self._answer_probes()
        log.info(f"Listening on {url}, for health probes only. Node 0 serves the requests.")
        link, session = await self._join()
        link.begin_starting(self._settings.startup_timeout)
        self._link = link
        self._supervisor.start(self._run_shards(link, session))
        try:
            while True:
                match message := await link.receive():
                    case Ping(timeout):
                        shards = self._machine.ping_shards(timeout)
                        progress = self._machine.startup_progress()
                        link.send(Report(self._attempt, shards, progress))
                        self._display.update(progress)
                    case Launch():
                        self._launches.put_nowait(message)
                    case Serving():
                        link.begin_serving()
                        self._is_serving = True
                        self._display.finish()
                        log.info(f"Ready after {time.monotonic() - self._began:.1f} s on {url}")
                    case End(None):
                        log.info("Stopping, because the leader has stopped")
                        return
                    case End(failure):
                        raise StartError(failure)
        except LinkLostError as error:
            failure = f"Node 0, the leader, {error}."
            self._on_failure("launcher", Failed(failure))  # for the leader's log, if it resumes
            raise StartError(failure) from None
        finally:
            link.close()

    async def _join(self) -> tuple[Link, str]:
        """The leader's pod may not be running yet, or not be in DNS."""
        settings, problems = self._settings, set()
        host, port = str(settings.master_addr).strip("[]"), network.rendezvous_port(settings)
        secret, ours = str(settings.group_secret), facts.of_settings(self._placement)
        leader, deadline = host_and_port(host, port), self._began + settings.startup_timeout
        while True:
            link = None
            try:
                async with asyncio.timeout(_CONNECT_SECONDS):
                    link = Link(*await asyncio.open_connection(host, port))
                return link, await link.join_leader(secret, settings.node_index, ours)
            except (OSError, UnicodeError) as error:
                problem = str(error) or "it does not answer"
            except LinkLostError as error:
                problem = f"it {error}"
            if link:
                link.close()
            if time.monotonic() > deadline:
                raise StartError(
                    f"The leader at {leader} was not reached in {settings.startup_timeout:g} s "
                    f"(--startup-timeout): {problem}"
                )
            if problem not in problems:
                log.info(f"Waiting for the leader at {leader}: {problem}")
                problems.add(problem)
            await asyncio.sleep(_RETRY_SECONDS)

    async def _run_shards(self, link: Link, session: str) -> NoReturn:
        machine, token = self._machine, sign(str(self._settings.group_secret), "shards", session)
        model = await machine.prepare()
        config = replace(model.shard, remote=Remote(link.own_host, token))
        link.send(Prepared(model.facts))
        while True:
            launch = await self._launches.get()
            await machine.kill_shards()
            self._attempt = launch.attempt
            url = f"tcp://{host_and_port(link.other_host, launch.rendezvous_port)}"
            machine.start_shards(replace(config, rendezvous=url), launch.attempt, link.own_host)
            addresses = await machine.shard_addresses()
            log.info(f"The shards listen for the router on {', '.join(addresses)}")
            link.send(Loaded(addresses))

    def _on_failure(self, _: str, failure: Failed) -> None:
        assert self._link is not None
        self._link.send(WorkerFailed(self._attempt, failure))

    async def _stop_when_told(self) -> None:
        """Forward signals to the leader, and keep the shards running until it has drained."""

        async def forward(link: Link, number: signal.Signals) -> NoReturn:
            while True:
                link.send(Signalled(number))
                number = await self._supervisor.signals.get()

        number = await self._supervisor.signals.get()
        self._display.finish()
        log.info(f"Stopping on {number.name}")
        self._is_stopping = True
        if self._link:
            seconds = self._settings.graceful_termination_timeout + _LEADER_EXIT_SECONDS
            await first_of(forward(self._link, number), seconds=seconds)

    async def _answer_probes(self) -> str:
        async def answer(request: web.BaseRequest) -> web.Response:
            if request.path in ("/health", "/ping"):
                is_ready = self._is_serving and not self._is_stopping
                return web.Response(status=200 if is_ready else 503)
            if request.path == "/health/live":
                return web.Response()
            return web.Response(status=404, text="This node is a worker. Send requests to node 0.")

        listener = listen(str(self._settings.hostname), self._settings.port, "--port")
        server = web.Server(answer, access_log=None)
        # All pods of a group have the same probes, so this port has the leader's scheme.
        config = frontend_config(self._placement)
        tls = config.http_tls
        context = TlsFiles(tls, "HTTP").current().context if tls else None
        await asyncio.get_running_loop().create_server(server, sock=listener, ssl=context)
        return f"{config.http_scheme}://{host_and_port(*listener.getsockname()[:2])}"
