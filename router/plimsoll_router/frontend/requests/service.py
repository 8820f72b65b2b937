"""What all APIs share: the server's phase, the model, the byte budget and the way to the router."""

import asyncio
from enum import Enum
from typing import TYPE_CHECKING

from plimsoll_router.config import FrontendConfig
from plimsoll_router.errors import UnavailableError
from plimsoll_router.frontend.requests.byte_budget import ByteBudget
from plimsoll_router.frontend.requests.engine_client import EngineClient
from plimsoll_router.frontend.requests.model import Model
from plimsoll_router.frontend.requests.preprocessor import Preprocessor
from plimsoll_router.memory import byte_budget
from plimsoll_router.telemetry.requests import RequestTracker

if TYPE_CHECKING:
    from plimsoll_router.telemetry.traces import Traces


class Phase(Enum):
    LOADING = "The model is still loading"
    READY = "The server is ready"
    # Readiness is off, but requests are still accepted: load balancers notice late.
    LEAVING = "The server is about to shut down"
    DRAINING = "The server is shutting down"
    FAILED = "The server has failed, and is shutting down"


class Service:
    def __init__(self, config: FrontendConfig, traces: "Traces | None" = None) -> None:
        self.config = config
        self.budget = ByteBudget(byte_budget(config.caps, context=0))
        self.preprocessor = Preprocessor(self.budget, config.caps.payload_limit)
        self.engine = EngineClient(self.budget, config.caps.max_concurrent_requests)
        self.tracker = RequestTracker(traces)
        self.model: Model | None = None
        self.phase = Phase.LOADING
        self._turn = asyncio.Lock()

    @property
    def is_ready(self) -> bool:
        return self.phase is Phase.READY

    @property
    def is_alive(self) -> bool:
        return self.phase is not Phase.FAILED

    def ready_model(self) -> Model:
        if self.model is None or self.phase not in (Phase.READY, Phase.LEAVING):
            raise UnavailableError(self.phase.value)
        return self.model

    async def take_turn(self) -> None:
        """Call this between the pieces of a long unary response.

        Only one such response goes on in each turn of the event loop, however many there are, so
        they hardly delay streams and probes.
        """
        async with self._turn:
            await asyncio.sleep(0)
