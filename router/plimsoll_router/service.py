"""What all APIs share: the model once it is ready, the byte budget, and the preparing threads."""

import asyncio
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from plimsoll_router.byte_budget import SMALL_BODY_BYTES, ByteBudget, holding_bytes
from plimsoll_router.config import RouterConfig
from plimsoll_router.errors import CallError, NotReadyError
from plimsoll_router.model import Model

T = TypeVar("T")


class Service:
    def __init__(self, config: RouterConfig) -> None:
        self.config = config
        self.budget = ByteBudget(holding_bytes(config.caps, context=0))
        self.model: Model | None = None
        self.why_unready: str | None = "The model is still loading"
        self.calls = 0
        self.outcomes: Counter[str] = Counter()
        self._small_lane = ThreadPoolExecutor(1, "small-bodies")
        self._large_lane = ThreadPoolExecutor(1, "large-bodies")

    def ready_model(self) -> Model:
        if self.model is None or self.why_unready:
            raise NotReadyError(self.why_unready)
        return self.model

    async def prepare(self, body_bytes: int, work: Callable[[], T]) -> T:
        """Parse, check and tokenize off the event loop, one body at a time in each lane.

        That bounds the memory it takes, provided that no part of the parsed body is returned.
        """

        def without_traceback() -> T | CallError:
            try:
                return work()
            except CallError as error:  # its frames hold the parsed body
                error.__context__ = error.__cause__ = None
                return error.with_traceback(None)

        lane = self._small_lane if body_bytes <= SMALL_BODY_BYTES else self._large_lane
        outcome = await asyncio.get_running_loop().run_in_executor(lane, without_traceback)
        if isinstance(outcome, CallError):
            raise outcome
        return outcome
