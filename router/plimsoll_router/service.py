"""What all APIs share: the model once it is ready, the byte budget, and the preparing threads."""

import asyncio
import hmac
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import TypeVar

from plimsoll_router.byte_budget import SMALL_BODY_BYTES, ByteBudget, holding_bytes
from plimsoll_router.config import RouterConfig
from plimsoll_router.errors import CallError, NotReadyError
from plimsoll_router.model import Model

T = TypeVar("T")

_FAILURE_LABELS = {"template_error": "template", "healthcheck": "overloaded"}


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

    def is_authorised(self, authorization: bytes) -> bool:
        """Given the value of an Authorization header, or nothing."""
        key, (scheme, _, token) = self.config.api_key, authorization.partition(b" ")
        return key is None or (
            scheme.lower() == b"bearer" and hmac.compare_digest(token.strip(), key.encode())
        )

    @contextmanager
    def count_call(self) -> Iterator[None]:
        self.calls += 1
        outcome = "dropped"
        try:
            yield
            outcome = "success"
        except CallError as error:
            outcome = _FAILURE_LABELS.get(error.kind, error.kind)
            raise
        finally:
            self.outcomes[outcome] += 1

    async def prepare(self, body_bytes: int, work: Callable[[], T]) -> T:
        """Parse, check and tokenize off the event loop, one body at a time in each lane.

        That bounds the memory it takes, provided that no part of the parsed body is returned.
        """
        # A thread's queue keeps what is cancelled until its turn, so it is not given the body.
        waiting = [work]
        del work

        def without_traceback() -> T | CallError:
            try:
                return waiting[0]()
            except CallError as error:  # its frames hold the parsed body
                error.__context__ = error.__cause__ = None
                return error.with_traceback(None)

        lane = self._small_lane if body_bytes <= SMALL_BODY_BYTES else self._large_lane
        try:
            outcome = await asyncio.get_running_loop().run_in_executor(lane, without_traceback)
        finally:
            waiting.clear()
        if isinstance(outcome, CallError):
            raise outcome
        return outcome
