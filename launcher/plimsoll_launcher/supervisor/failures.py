"""Finds the root cause among several failures.

When one process fails, others fail moments later, and their reports may arrive first.
"""

import asyncio
from typing import NoReturn

from plimsoll_proto.control import Failed
from plimsoll_proto.errors import StartError

_GATHERING_SECONDS = 0.2
# How long to wait for a root cause after a secondary failure. A silent node is noticed sooner.
_ROOT_CAUSE_SECONDS = 5


class FailureCollector:
    def __init__(self) -> None:
        self._failures: list[tuple[str, Failed]] = []
        self._has_any, self._has_cause = asyncio.Event(), asyncio.Event()

    @property
    def has_failure(self) -> bool:
        return bool(self._failures)

    def add(self, process: str, failure: Failed) -> None:
        self._failures.append((process, failure))
        self._has_any.set()
        if not failure.is_secondary:
            self._has_cause.set()

    async def raise_root_cause(self) -> NoReturn:
        await self._has_any.wait()
        try:
            await asyncio.wait_for(self._has_cause.wait(), _ROOT_CAUSE_SECONDS)
            await asyncio.sleep(_GATHERING_SECONDS)
        except TimeoutError:
            pass
        # A shard's own report is preferred to the router's report about that shard.
        _, first = min(self._failures, key=lambda each: (each[1].is_secondary, each[0] == "router"))
        raise StartError(first.reason)
