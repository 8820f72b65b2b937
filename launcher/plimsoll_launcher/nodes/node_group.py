"""The workers, as their leader sees them. On one node there are none, and nothing listens."""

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
    Trouble,
)
from plimsoll_launcher.nodes.placement import Placement
from plimsoll_launcher.supervisor.processes import Blame, Supervisor, first_of
from plimsoll_launcher.supervisor.watchdog import Vitals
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
    shards: dict[int, Vitals] = field(default_factory=dict)
    progress: StartProgress | None = None
    has_left: asyncio.Event = field(default_factory=asyncio.Event)


class NodeGroup:
    def __init__(self, placement: Placement, supervisor: Supervisor, blame: Blame) -> None:
        self._placement = placement
        self._settings = placement.settings
        self._supervisor = supervisor
        self._blame = blame
        self._secret, self._session = self._settings.group_secret or "", secrets.token_hex()
        self._workers: dict[int, _Worker] = {}
        self._is_complete = asyncio.Event()
        self._attempt = 0

    @property
    def token(self) -> str:
        return sign(self._secret, "shards", self._session)

    @property
    def own_host(self) -> str:
        """This machine's address among the shards."""
        return self._workers[1].link.own_host if self._workers else LOOPBACK

    async def assemble(self) -> None:
        settings = self._settings
        if settings.num_nodes == 1:
            return
        leader, port = str(settings.master_addr), network.meeting_port(settings)
        host = await asyncio.to_thread(network.meeting_host, leader, str(settings.hostname))
        server = await asyncio.start_server(self._greet, sock=listen(host, port, "--master-port"))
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
        """Wait until all have the model."""
        for index, worker in self._workers.items():
            facts.require_same(ours, (await worker.inbox.get()).facts, index)

    def launch(self, rendezvous_port: int) -> None:
        self._tell(Launch(self._attempt, rendezvous_port))

    async def shard_addresses(self) -> list[str]:
        loaded = [await self._workers[index].inbox.get() for index in sorted(self._workers)]
        return [address for each in loaded for address in each.addresses]

    def disown_shards(self) -> None:
        """They are about to be replaced, and may die of losing the others."""
        self._attempt += 1
        for worker in self._workers.values():
            worker.shards, worker.progress = {}, None

    def ping_shards(self, patience: float) -> dict[int, Vitals]:
        self._tell(Ping(patience))
        return {rank: each for w in self._workers.values() for rank, each in w.shards.items()}

    def startup_progress(self) -> list[StartProgress | None]:
        return [worker.progress for worker in self._workers.values()]

    def begin_serving(self) -> None:
        self._tell(Serving())
        for worker in self._workers.values():
            worker.link.begin_serving()

    async def disband(self, failure: str | None) -> None:
        """Wait until each has hung up: closing first could throw the message away."""
        self._tell(End(failure))
        for worker in list(self._workers.values()):
            await worker.has_left.wait()

    def _tell(self, message: Message) -> None:
        for worker in self._workers.values():
            worker.link.send(message)

    async def _greet(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        link = Link(reader, writer)
        try:
            hello = await link.admit(self._secret, self._session)
        except LinkLostError as error:  # a stranger must not be able to stop the start
            log.warning(f"Turned away {link.other_host}, which {error}.")
            link.close()
        else:
            self._supervisor.start(self._follow(link, hello))

    async def _follow(self, link: Link, hello: Hello) -> None:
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
                self._hear(index, worker, await link.receive())
        except LinkLostError as error:
            ranks = share(range(self._placement.shard_count), self._settings.num_nodes, index)
            held = f"shard {ranks[0]}" if len(ranks) == 1 else f"shards {ranks[0]} to {ranks[-1]}"
            raise StartError(f"Node {index}, which holds {held}, {error}.") from None
        finally:
            worker.has_left.set()

    def _hear(self, index: int, worker: _Worker, message: Message) -> None:
        match message:
            case Report(attempt) | Trouble(attempt) if attempt < self._attempt:
                pass
            case Report():
                worker.shards = message.shards
                worker.progress = message.progress and replace(message.progress, node=index)
            case Trouble(_, failure):
                reason = f"On node {index}: {failure.reason}"
                self._blame(f"node {index}", replace(failure, reason=reason))
            case Signalled(number):
                log.info(f"Node {index} was told to stop")
                self._supervisor.signals.put_nowait(signal.Signals(number))
            case _:
                worker.inbox.put_nowait(message)
