"""The leader's view of the worker nodes. With a single node it is empty, and opens no port."""

import asyncio
import logging
import secrets
import signal
from dataclasses import dataclass, field, replace
from typing import Any

from plimsoll_launcher.nodes import facts, network
from plimsoll_launcher.nodes.link import Link, LinkLostError, sign
from plimsoll_launcher.nodes.messages import (
    End,
    Facts,
    Hello,
    Launch,
    Message,
    Report,
    Serving,
    Signalled,
    WorkerFailed,
)
from plimsoll_launcher.nodes.placement import Placement
from plimsoll_launcher.supervisor.processes import OnFailure, Supervisor, first_of
from plimsoll_launcher.supervisor.watchdog import Liveness
from plimsoll_proto.addresses import LOOPBACK
from plimsoll_proto.control import Ping, StartProgress
from plimsoll_proto.errors import StartError
from plimsoll_proto.listening import listen
from plimsoll_shard.spec.partition import share

log = logging.getLogger(__name__)


@dataclass
class _Worker:
    link: Link
    inbox: asyncio.Queue[Any] = field(default_factory=asyncio.Queue)
    shards: dict[int, Liveness] = field(default_factory=dict)
    progress: StartProgress | None = None
    has_left: asyncio.Event = field(default_factory=asyncio.Event)


class NodeGroup:
    def __init__(self, placement: Placement, supervisor: Supervisor, on_failure: OnFailure) -> None:
        self._placement = placement
        self._settings = placement.settings
        self._supervisor = supervisor
        self._on_failure = on_failure
        self._secret, self._session = self._settings.group_secret or "", secrets.token_hex()
        self._workers: dict[int, _Worker] = {}
        self._is_complete = asyncio.Event()
        self._attempt = 0

    @property
    def token(self) -> str:
        return sign(self._secret, "shards", self._session)

    @property
    def own_host(self) -> str:
        """The address at which the other nodes' shards reach this machine."""
        return self._workers[1].link.own_host if self._workers else LOOPBACK

    async def wait_for_workers(self) -> None:
        settings = self._settings
        if settings.num_nodes == 1:
            return
        leader, port = str(settings.master_addr), network.rendezvous_port(settings)
        host = await asyncio.to_thread(network.rendezvous_host, leader, str(settings.hostname))
        server = await asyncio.start_server(self._accept, sock=listen(host, port, "--master-port"))
        log.info(f"Waiting on port {port} of {host} for the rest of the {settings.num_nodes} nodes")
        try:
            await first_of(self._is_complete.wait(), seconds=settings.startup_timeout)
        finally:
            server.close()
        if missing := [str(i) for i in range(1, settings.num_nodes) if i not in self._workers]:
            raise StartError(
                f"Node {', '.join(missing)} did not join in {settings.startup_timeout:g} s "
                "(--startup-timeout)."
            )

    async def require_same(self, ours: Facts) -> None:
        """Wait until every worker has its model, and fail if one differs from ours."""
        for index, worker in self._workers.items():
            facts.require_same(ours, (await worker.inbox.get()).facts, index)

    def launch(self, rendezvous_port: int) -> None:
        self._broadcast(Launch(self._attempt, rendezvous_port))

    async def shard_addresses(self) -> list[str]:
        loaded = [await self._workers[index].inbox.get() for index in sorted(self._workers)]
        return [address for each in loaded for address in each.addresses]

    def forget_shards(self) -> None:
        """Ignore the workers' current shards, which may fail while they are being replaced."""
        self._attempt += 1
        for worker in self._workers.values():
            worker.shards, worker.progress = {}, None

    def ping_shards(self, timeout: float) -> dict[int, Liveness]:
        self._broadcast(Ping(timeout))
        return {rank: each for w in self._workers.values() for rank, each in w.shards.items()}

    def startup_progress(self) -> list[StartProgress | None]:
        return [worker.progress for worker in self._workers.values()]

    def begin_serving(self) -> None:
        self._broadcast(Serving())
        for worker in self._workers.values():
            worker.link.begin_serving()

    async def stop_workers(self, failure: str | None) -> None:
        """Wait for each worker to disconnect: if we closed first, the message could be lost."""
        self._broadcast(End(failure))
        for worker in list(self._workers.values()):
            await worker.has_left.wait()

    def _broadcast(self, message: Message) -> None:
        for worker in self._workers.values():
            worker.link.send(message)

    async def _accept(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        link = Link(reader, writer)
        try:
            hello = await link.accept_worker(self._secret, self._session)
        except LinkLostError as error:  # an outsider must not be able to make startup fail
            log.warning(f"Rejected a connection from {link.other_host}, which {error}.")
            link.close()
        else:
            self._supervisor.start(self._read_messages(link, hello))

    async def _read_messages(self, link: Link, hello: Hello) -> None:
        index, worker = hello.index, _Worker(link)
        try:
            facts.require_same(facts.of_settings(self._placement), hello.facts, index)
            if index in self._workers:
                raise StartError(f"Two nodes have the index {index}. See --node-index.")
        except StartError as error:
            link.send(End(str(error)))
            raise
        log.info(f"Node {index} has joined from {link.other_host}")
        link.begin_starting(self._settings.startup_timeout)
        self._workers[index] = worker
        if len(self._workers) + 1 == self._settings.num_nodes:
            self._is_complete.set()
        try:
            while True:
                self._handle(index, worker, await link.receive())
        except LinkLostError as error:
            ranks = share(range(self._placement.shard_count), self._settings.num_nodes, index)
            held = f"shard {ranks[0]}" if len(ranks) == 1 else f"shards {ranks[0]} to {ranks[-1]}"
            raise StartError(f"Node {index}, which holds {held}, {error}.") from None
        finally:
            worker.has_left.set()

    def _handle(self, index: int, worker: _Worker, message: Message) -> None:
        match message:
            case Report(attempt) | WorkerFailed(attempt) if attempt < self._attempt:
                pass
            case Report():
                worker.shards = message.shards
                worker.progress = message.progress and replace(message.progress, node=index)
            case WorkerFailed(_, failure):
                reason = f"On node {index}: {failure.reason}"
                self._on_failure(f"node {index}", replace(failure, reason=reason))
            case Signalled(number):
                log.info(f"Node {index} was told to stop")
                self._supervisor.signals.put_nowait(signal.Signals(number))
            case _:
                worker.inbox.put_nowait(message)
