"""The router's process: wait for the shards, warm them up, and run steps until it is killed."""

import asyncio
import gc
import logging
import os
import socket
from multiprocessing.connection import Connection
from typing import Any

import uvloop

from plimsoll_proto import shard_pb2 as pb
from plimsoll_proto.channel import Channel
from plimsoll_proto.control import RestartShards, WarmedUp
from plimsoll_proto.errors import StartError, describe
from plimsoll_proto.launcher_link import LauncherLink
from plimsoll_proto.process_memory import process_memory
from plimsoll_router import memory
from plimsoll_router.config import EngineConfig, ModelConfig
from plimsoll_router.engine.scheduling.scheduler import Scheduler
from plimsoll_router.engine.shards import Shards
from plimsoll_router.engine.step_loop import StepLoop
from plimsoll_router.grammar.client import GrammarClient
from plimsoll_router.messages import EngineFailed, EngineReady, FrontendLoaded

log = logging.getLogger(__name__)


def run(config: EngineConfig, launcher: Connection) -> None:
    async def serve() -> None:  # gRPC's objects belong to the loop that makes them
        await _Engine(config, LauncherLink(launcher)).run()

    uvloop.new_event_loop().run_until_complete(serve())


class _Engine:
    def __init__(self, config: EngineConfig, launcher: LauncherLink) -> None:
        self._config, self._launcher = config, launcher
        self._loaded: asyncio.Future[FrontendLoaded] = asyncio.get_running_loop().create_future()
        self._steps: StepLoop | None = None

    async def run(self) -> None:
        end = socket.socket(fileno=self._config.frontend_socket)
        frontend = await Channel.open(end, self._on_messages)
        try:
            # The router keeps running if the front end exits. The launcher stops it.
            await asyncio.gather(
                self._launcher.run(), frontend.wait_closed(), self._run_model(frontend)
            )
        except Exception as error:
            frontend.send(EngineFailed(describe(error)))
            await asyncio.sleep(0)  # the loop writes at the end of its turn
            raise

    def _on_messages(self, messages: list[Any]) -> None:
        if self._steps is None:
            (loaded,) = messages
            self._loaded.set_result(loaded)
        else:
            self._steps.handle(messages)

    async def _run_model(self, frontend: Channel) -> None:
        model: ModelConfig = await self._launcher.receive()
        grammars = await self._start_grammars(model)
        shards, capacity = await self._warm_up(model, await self._loaded, grammars)
        scheduler = Scheduler(
            capacity, model.step_tokens, model.batch_size, model.caches_prefixes, model.draft_tokens
        )
        self._steps = StepLoop(scheduler, shards, frontend, grammars)
        self._launcher.is_waiting = lambda: bool(scheduler.in_flight)
        gc.freeze()  # so that collections look only at what requests have made
        self._launcher.send(WarmedUp())
        frontend.send(EngineReady(capacity, has_grammars=grammars is not None))
        await self._steps.run()

    async def _start_grammars(self, model: ModelConfig) -> GrammarClient | None:
        if not self._config.has_grammars:
            return None
        text = model.text
        client = GrammarClient(
            text.tokenizer_file, model.vocab_size, sorted(text.end_tokens), self._config.logs
        )
        return client if await client.start() else None

    async def _warm_up(
        self, model: ModelConfig, frontend: FrontendLoaded, grammars: GrammarClient | None
    ) -> tuple[Shards, pb.Capacity]:
        # Libraries are counted once, with the front end: the others map little that it does not.
        others = [os.getppid(), os.getpid(), *([grammars.pid] if grammars else [])]
        grammar_bytes = memory.grammar_bytes(model.vocab_size, model.batch_size) if grammars else 0
        request = pb.WarmupRequest(
            router_bytes=frontend.resident_bytes + sum(process_memory(p).anonymous for p in others),
            request_bytes=frontend.request_bytes + grammar_bytes,
            router_bytes_per_page=memory.ROUTER_BYTES_PER_PAGE,
            max_top_tokens=frontend.max_top_tokens,
            max_biased_tokens=memory.MAX_LISTED_TOKENS,
            banned_tokens=sorted(model.text.banned_tokens),
        )
        while True:
            log.info("Warming up")
            shards = Shards(model.shards)
            response = await shards.warm_up(request)
            if response.HasField("failure"):
                raise StartError(response.failure)
            if response.HasField("capacity"):
                return shards, response.capacity
            log.warning(
                "A shard ran out of memory in a collective. Restarting with a smaller pool."
            )
            request.max_pages = response.restart.max_pages
            self._launcher.send(RestartShards())
            await shards.close()
            model = await self._launcher.receive()
