"""Charges outputs to the byte budget as they grow, and pauses requests while it is full.

Paused requests cannot wait for each other for ever. The budget keeps a reserve that is as large as
the largest output that any request may still have. The first request that would have to pause gets
the use of it, and so can finish and free its memory. Then the oldest paused one does.

A reserve for a very large output would leave others no room. Such requests stay outside it, and
are accepted only while their worst cases fit the budget together. So they can finish too, at the
latest when the other requests have.

A request of a caller that another has crowded out is neither refused nor paused, if it can borrow
all that its output may still take from the callers' reserve.
"""

from bisect import insort
from collections.abc import Callable
from itertools import count
from operator import attrgetter

from plimsoll_router.frontend.requests.byte_budget import ByteBudget
from plimsoll_router.memory import CONNECTION_RESERVE, OUTPUT_RESERVE

# In free bytes. A new request needs more than a paused one needs to resume, so new requests never
# overtake paused ones.
_PAUSE_BELOW = CONNECTION_RESERVE
_RESUME_FROM = CONNECTION_RESERVE + OUTPUT_RESERVE // 2
_LARGEST_RESERVE_SHARE = 1 / 4


class OutputCharge:
    """What one request's output holds, out of the `limit` that it may reach."""

    __slots__ = (
        "arrival", "borrowed", "bytes", "caller", "is_covered", "is_paused", "limit", "on_change",
        "other_bytes", "prepaid",
    )  # fmt: skip

    def __init__(
        self,
        arrival: int,
        other_bytes: int,
        limit: int,
        on_change: Callable[[], None],
        caller: str | None,
    ) -> None:
        self.arrival, self.other_bytes, self.limit = arrival, other_bytes, limit
        self.on_change, self.caller = on_change, caller
        self.bytes = 0
        # From the callers' reserve, and how much of that the output has yet to grow into.
        self.borrowed = self.prepaid = 0
        # Whether the reserve covers it, or its worst case is promised.
        self.is_covered = False
        self.is_paused = False


class OutputBudget:
    def __init__(self, budget: ByteBudget) -> None:
        self._budget = budget
        budget.on_release = self._resume
        self._arrivals = count()
        self._limits: list[int] = []  # sorted, of the requests that the reserve covers
        self._paused: set[OutputCharge] = set()
        self._reserve_user: OutputCharge | None = None
        self._reserve_used = 0
        self.on_pause: Callable[[], None] = lambda: None

    @property
    def paused(self) -> int:
        return len(self._paused)

    def open(
        self, other_bytes: int, limit: int, on_change: Callable[[], None], caller: str | None = None
    ) -> OutputCharge:
        """Accept a request that is already charged `other_bytes`, or refuse it.

        `on_change` is called when it has to pause, and when it may resume.
        """
        budget = self._budget
        budget.check_size(other_bytes + limit)
        charge = OutputCharge(next(self._arrivals), other_bytes, limit, on_change, caller)
        charge.is_covered = self._cover(charge)
        if not (charge.is_covered or self._prepay(charge)):
            raise budget.overloaded()
        return charge

    def grow(self, charge: OutputCharge, size: int) -> None:
        """Charge output that has already arrived. This never fails, but may pause the request."""
        charge.bytes += size
        if charge.borrowed:
            prepaid = min(size, charge.prepaid)
            charge.prepaid -= prepaid
            if not (size := size - prepaid):
                return
        self._budget.used += size
        self._budget.shares.add(charge.caller, size)
        if charge is self._reserve_user:
            self._reserve_used += size
            self._update_reserve()
        elif self._budget.free < _PAUSE_BELOW:
            self.pause_if_full(charge)

    def pause_if_full(self, charge: OutputCharge) -> bool:
        """Pause the request if it has no room to grow. Return whether it is paused."""
        if charge.is_paused or self._budget.free >= _PAUSE_BELOW:
            return charge.is_paused
        if charge is self._reserve_user or charge.borrowed or self._prepay(charge):
            return False
        if self._reserve_user is None and not self._is_large(charge):
            self._reserve_user = charge
            return False
        self._paused.add(charge)
        charge.is_paused = True
        charge.on_change()
        self.on_pause()
        return True

    def grow_response(self, charge: OutputCharge, size: int) -> None:
        """For a response whose size was an estimate. What it takes beyond that may be refused."""
        if charge.bytes + size > charge.limit:
            self._budget.check_size(charge.other_bytes + charge.bytes + size)
            if size > self._budget.free - _PAUSE_BELOW:
                raise self._budget.overloaded()
        self.grow(charge, size)

    def close(self, charge: OutputCharge) -> None:
        self._paused.discard(charge)
        budget = self._budget
        if charge.is_covered and self._is_large(charge):
            budget.promised -= charge.other_bytes + charge.limit
        elif charge.is_covered:
            self._limits.remove(charge.limit)
        if charge is self._reserve_user:
            self._reserve_user, self._reserve_used = None, 0
        self._update_reserve()
        budget.borrowed -= charge.borrowed
        budget.shares.add(charge.caller, -charge.bytes - charge.prepaid)
        budget.release(charge.bytes + charge.prepaid - charge.borrowed)

    @property
    def _reserve(self) -> int:
        return self._limits[-1] if self._limits else 0

    def _cover(self, charge: OutputCharge) -> bool:
        """Make sure that it can finish within the byte budget. Return whether it can."""
        budget, worst_case = self._budget, charge.other_bytes + charge.limit
        if self._is_large(charge):
            if budget.promised + worst_case > budget.max_request_bytes:
                return False
            budget.promised += worst_case
            budget.on_promise()
        else:
            more_reserve = max(0, charge.limit - self._reserve)
            if more_reserve > budget.free - CONNECTION_RESERVE - OUTPUT_RESERVE:
                return False
            insort(self._limits, charge.limit)
            self._update_reserve()
        return True

    def _prepay(self, charge: OutputCharge) -> bool:
        rest = max(1, charge.limit - charge.bytes)
        if not self._budget.borrow(charge.caller, rest):
            return False
        charge.borrowed = charge.prepaid = rest
        self._budget.shares.add(charge.caller, rest)
        return True

    def _is_large(self, charge: OutputCharge) -> bool:
        return charge.limit > self._budget.size * _LARGEST_RESERVE_SHARE

    def _update_reserve(self) -> None:
        self._budget.reserved = max(0, self._reserve - self._reserve_used)

    def _resume(self) -> None:
        if not self._paused:
            return
        resumed = []
        if self._budget.free >= _RESUME_FROM:
            resumed = sorted(self._paused, key=attrgetter("arrival"))
        elif self._reserve_user is None:
            covered = (charge for charge in self._paused if not self._is_large(charge))
            self._reserve_user = min(covered, key=attrgetter("arrival"), default=None)
            resumed = [self._reserve_user] if self._reserve_user else []
        for charge in resumed:
            self._paused.remove(charge)
            charge.is_paused = False
            charge.on_change()
