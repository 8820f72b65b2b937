"""What all APIs share: the server's phase, the model, the byte budget and the preparing threads."""

import asyncio
import hmac
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from enum import Enum
from typing import TYPE_CHECKING, TypeVar

from plimsoll_router.config import RouterConfig
from plimsoll_router.errors import RequestError, UnavailableError
from plimsoll_router.frontend.requests.byte_budget import ByteBudget
from plimsoll_router.frontend.requests.model import Model
from plimsoll_router.memory import SMALL_BODY_BYTES, holding_bytes
from plimsoll_router.telemetry.calls import Calls

if TYPE_CHECKING:
    from plimsoll_router.telemetry.traces import Traces

T = TypeVar("T")


class Phase(Enum):
    LOADING = "The model is still loading"
    READY = "The server is ready"
    # Readiness is off, but calls are still taken: load balancers notice late.
    LEAVING = "The server is about to shut down"
    DRAINING = "The server is shutting down"
    FAILED = "The server has failed, and is shutting down"


class _Lane:
    """A thread that is handed only a few jobs at a time.

    It takes the interpreter whenever the event loop makes a system call. With a long queue of its
    own, it would stretch one turn of the loop to seconds.
    """

    def __init__(self, name: str, jobs_at_once: int) -> None:
        self._thread = ThreadPoolExecutor(1, name)
        self._places = asyncio.Semaphore(jobs_at_once)

    async def run(self, job: Callable[[], T]) -> T:
        async with self._places:
            return await asyncio.get_running_loop().run_in_executor(self._thread, job)


class Service:
    def __init__(self, config: RouterConfig, traces: "Traces | None" = None) -> None:
        self.config = config
        self.budget = ByteBudget(holding_bytes(config.caps, context=0))
        self.model: Model | None = None
        self.phase = Phase.LOADING
        self.calls = Calls(traces)
        self._turn = asyncio.Lock()
        self._small_lane = _Lane("small-bodies", jobs_at_once=8)
        self._large_lane = _Lane("large-bodies", jobs_at_once=1)

    @property
    def is_ready(self) -> bool:
        return self.phase is Phase.READY

    @property
    def is_stopping(self) -> bool:
        return self.phase not in (Phase.LOADING, Phase.READY)

    @property
    def is_alive(self) -> bool:
        return self.phase is not Phase.FAILED

    def ready_model(self) -> Model:
        if self.model is None or self.phase not in (Phase.READY, Phase.LEAVING):
            raise UnavailableError(self.phase.value)
        return self.model

    def is_authorised(self, authorization: bytes) -> bool:
        """Given the value of an Authorization header, or nothing."""
        if not self.config.api_keys:
            return True
        scheme, _, token = authorization.partition(b" ")
        # Every key is compared, so the time taken does not show which one matched.
        matches = [hmac.compare_digest(token.strip(), os.fsencode(k)) for k in self.config.api_keys]
        return scheme.lower() == b"bearer" and any(matches)

    async def take_turn(self) -> None:
        """Between the pieces of a long unary reply. However many there are, one goes on at a time,
        so that a turn of the event loop stays short for the steps and the probes.
        """
        async with self._turn:
            await asyncio.sleep(0)

    async def prepare(self, body_bytes: int, work: Callable[[], T]) -> T:
        """Parse, check and tokenize off the event loop, one body at a time in each lane.

        That bounds the memory it takes, provided that no part of the parsed body is returned.
        """
        # A thread's queue keeps what is cancelled until its turn, so it is not given the body.
        waiting = [work]
        del work

        # The type is quoted so that the union is not built on every call.
        def without_traceback() -> "T | RequestError":
            try:
                return waiting[0]()
            except RequestError as error:  # its frames hold the parsed body
                error.__context__ = error.__cause__ = None
                return error.with_traceback(None)

        lane = self._small_lane if body_bytes <= SMALL_BODY_BYTES else self._large_lane
        try:
            outcome = await lane.run(without_traceback)
        finally:
            waiting.clear()
        if isinstance(outcome, RequestError):
            raise outcome
        return outcome
