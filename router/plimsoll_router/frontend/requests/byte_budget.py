"""The byte budget: the memory for requests in both processes, and each holder's part of it."""

import gc
from collections.abc import Callable
from typing import Self

from plimsoll_proto.host import trim_heap
from plimsoll_proto.sizes import format_size
from plimsoll_router.errors import InvalidRequestError, OverloadedError
from plimsoll_router.frontend.requests.shares import Shares
from plimsoll_router.memory import CONNECTION_RESERVE, OUTPUT_RESERVE


class ByteBudget:
    """As it fills, new requests are refused first, then outputs pause, and connections go last."""

    purpose = "requests"

    def __init__(self, size: int, caller_reserve: int = 0) -> None:
        self.size = size
        self.used = 0
        # Apart from `size` and `used`: for callers that another has crowded out. See shares.py.
        self.caller_reserve, self.borrowed = caller_reserve, 0
        self.shares = Shares()
        # Not in use, but kept so that one request can always finish: see output_budget.py.
        self.reserved = 0
        # The worst cases of the requests that are too large for that reserve. Others may use this
        # memory meanwhile, but idle connections may not, since they might never give it back.
        self.promised = 0
        self.on_promise: Callable[[], None] = lambda: None
        self.on_release: Callable[[], None] = lambda: None
        self._most_used = 0

    @property
    def free(self) -> int:
        return self.size - self.used - self.reserved

    @property
    def max_request_bytes(self) -> int:
        """What an idle server can always give one request."""
        return self.size - 2 * CONNECTION_RESERVE - OUTPUT_RESERVE

    def check_size(self, request_bytes: int) -> None:
        """A request that even an idle server has no room for must not be told to try again."""
        if request_bytes > self.max_request_bytes:
            raise InvalidRequestError(
                None,
                f"This request could take {format_size(request_bytes)} of memory, and the limit "
                f"is {format_size(self.max_request_bytes)} (max_call_bytes). Split it, or ask "
                "for fewer choices, tokens or logprobs",
            )

    def overloaded(self) -> OverloadedError:
        return OverloadedError(
            f"Model is overloaded: the {format_size(self.size)} for {self.purpose} are in use"
        )

    def borrow(self, caller: str | None, count: int) -> bool:
        """Take bytes from the callers' reserve, if this caller may. The borrower counts them."""
        allowed = self.shares.reserve_for(caller, self.caller_reserve)
        if self.borrowed + count >= allowed:
            return False
        self.borrowed += count
        return True

    def release(self, count: int) -> None:
        self._most_used = max(self._most_used, self.used)
        self.used -= count
        if self._most_used - self.used > self.size // 4:
            # What a wave of requests has freed may be in reference cycles, or in pieces of the
            # wrong size for the next wave.
            self._most_used = self.used
            gc.collect()
            trim_heap()
        self.on_release()


class Charge:
    """One holder's part of the budget."""

    def __init__(
        self, budget: ByteBudget, may_use_reserve: bool = False, caller: str | None = None
    ) -> None:
        self.caller = caller
        self.bytes = self.borrowed = 0
        self._budget = budget
        self._kept_back = 0 if may_use_reserve else CONNECTION_RESERVE + OUTPUT_RESERVE

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.release()

    def add(self, count: int, is_reserved: bool = False) -> None:
        """Raises OverloadedError, unless the bytes come from a reserve that the holder keeps."""
        budget = self._budget
        if is_reserved or count <= budget.free - self._kept_back:
            budget.used += count
        elif budget.borrow(self.caller, count):
            self.borrowed += count
        else:
            raise budget.overloaded()
        self.bytes += count
        budget.shares.add(self.caller, count)

    def move_to_caller_reserve(self, caller: str | None) -> None:
        budget, count = self._budget, self.bytes - self.borrowed
        if not budget.borrow(caller, count):
            raise budget.overloaded()
        self.borrowed += count
        budget.release(count)

    def remove(self, count: int) -> None:
        budget, repaid = self._budget, min(count, self.borrowed)
        self.bytes -= count
        self.borrowed -= repaid
        budget.borrowed -= repaid
        budget.shares.add(self.caller, -count)
        budget.release(count - repaid)

    def release(self) -> None:
        self.remove(self.bytes)
