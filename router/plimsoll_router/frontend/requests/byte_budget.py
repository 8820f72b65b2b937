"""The byte budget: the memory for requests, and each holder's part of it."""

import gc
from typing import Self

from plimsoll_proto.host import trim_heap
from plimsoll_proto.sizes import format_size
from plimsoll_router.errors import OverloadedError
from plimsoll_router.memory import CONNECTION_RESERVE


class ByteBudget:
    def __init__(self, size: int) -> None:
        self.size = size
        self.used = 0
        self._most_used = 0

    def give_back(self, count: int) -> None:
        self._most_used = max(self._most_used, self.used)
        self.used -= count
        if self._most_used - self.used > self.size // 4:
            # What a wave of calls has freed may be in cycles, or in pieces of the wrong size for
            # the next wave.
            self._most_used = self.used
            gc.collect()
            trim_heap()

    @property
    def largest_call(self) -> int:
        """What an idle router can always admit."""
        return self.size - 2 * CONNECTION_RESERVE


class Charge:
    """One holder's part of the budget."""

    def __init__(self, budget: ByteBudget, may_use_reserve: bool = False) -> None:
        self.bytes = 0
        self._budget = budget
        self._kept_back = 0 if may_use_reserve else CONNECTION_RESERVE

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.release()

    def add(self, count: int) -> None:
        budget = self._budget
        if budget.used + count > budget.size - self._kept_back:
            raise OverloadedError(
                f"Model is overloaded: the {format_size(budget.size)} for requests are in use"
            )
        budget.used += count
        self.bytes += count

    def remove(self, count: int) -> None:
        self.bytes -= count
        self._budget.give_back(count)

    def release(self) -> None:
        self.remove(self.bytes)
