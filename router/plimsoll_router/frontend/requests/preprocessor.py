"""Parses, validates and tokenizes bodies off the event loop, and charges for the result.

Every body of every route goes through here. While it is processed, it uses a fixed workspace.
Whatever the route keeps of it is measured and charged before the next body can begin, so no route
has to count its own memory.
"""

import asyncio
import threading
from collections.abc import Callable, Collection
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from typing import Any, TypeVar

from plimsoll_router.errors import HungUpError, RequestError
from plimsoll_router.frontend.requests.byte_budget import ByteBudget, Charge
from plimsoll_router.frontend.requests.retained_size import retained_size
from plimsoll_router.frontend.text.allowance import Allowance, limited_by
from plimsoll_router.frontend.text.cancellation import cancellable
from plimsoll_router.memory import workspaces

T = TypeVar("T")

# A turn of a busy event loop can take 10 ms, so a thread has to be handed many small bodies in one.
_MOST_JOBS_AT_ONCE = 32


class _Backlog:
    """One caller's bodies that wait for a worker."""

    def __init__(self) -> None:
        # The size and the job of each result that is not begun, oldest first.
        self.jobs: dict[asyncio.Future[Any], tuple[int, Callable[[], Any]]] = {}
        # The smallest and the oldest take turns: a small body passes a backlog, and none starves.
        self.is_turn_of_smallest = False

    def first(self) -> asyncio.Future[Any]:
        if self.is_turn_of_smallest:
            return min(self.jobs, key=lambda each: self.jobs[each][0])
        return next(iter(self.jobs))


class _Worker:
    """A thread for bodies of up to `limit` bytes. Its queued bodies add up to at most that."""

    def __init__(self, limit: int) -> None:
        self.limit = limit
        self._thread = ThreadPoolExecutor(1, f"bodies-to-{limit}")
        self._room = limit
        self._waiting: dict[str | None, _Backlog] = {}  # by caller, in the order of their turns

    async def run(self, caller: str | None, size: int, job: Callable[[], T]) -> T:
        result: asyncio.Future[T] = asyncio.get_running_loop().create_future()
        backlog = self._waiting.setdefault(caller, _Backlog())
        backlog.jobs[result] = max(size, self.limit // _MOST_JOBS_AT_ONCE), job
        self._start_waiting()
        try:
            return await result
        finally:
            if backlog.jobs.pop(result, None):  # it was cancelled
                if not backlog.jobs:
                    del self._waiting[caller]
                self._start_waiting()

    def _start_waiting(self) -> None:
        waiting = self._waiting
        while waiting and self._room:
            caller, backlog = next(iter(waiting.items()))
            result = backlog.first()
            if backlog.jobs[result][0] > self._room:
                return
            size, job = backlog.jobs.pop(result)
            self._room -= size
            backlog.is_turn_of_smallest = not backlog.is_turn_of_smallest
            del waiting[caller]
            if backlog.jobs:
                waiting[caller] = backlog
            end = partial(self._end, result, size)
            self._thread.submit(job).add_done_callback(partial(_call_on, result.get_loop(), end))

    def _end(self, result: asyncio.Future[T], size: int, job: Future[T]) -> None:
        """Also if the caller was cancelled, the workspace is in use until now."""
        if not result.cancelled():
            if error := job.exception():
                result.set_exception(error)
            else:
                result.set_result(job.result())
        # After the caller has woken and charged for the result.
        result.get_loop().call_soon(self._release, size)

    def _release(self, size: int) -> None:
        self._room += size
        self._start_waiting()


def _call_on(loop: asyncio.AbstractEventLoop, callback: Callable[[T], None], value: T) -> None:
    loop.call_soon_threadsafe(callback, value)


class Preprocessor:
    def __init__(self, budget: ByteBudget, payload_limit: int) -> None:
        self._budget = budget
        self._workers = [_Worker(limit) for limit in workspaces(payload_limit)]
        # The ids of the objects that all requests share, which none of them is charged for.
        self.shared: Collection[int] = ()

    async def run(self, body: bytes, charge: Charge, translate: Callable[[bytes], T]) -> T:
        """In `charge`, the result takes the place of the body, which the caller must not keep."""
        is_cancelled = threading.Event()

        # The type is quoted so that the union is not built on every call.
        def job(allowance: Allowance) -> "tuple[T, int] | Exception":
            try:
                with cancellable(is_cancelled), limited_by(allowance):
                    if is_cancelled.is_set():
                        raise HungUpError
                    result = translate(body)
                return result, retained_size(result, self.shared)
            except (RequestError, HungUpError) as error:  # its frames hold the parsed body
                error.__context__ = error.__cause__ = None
                return error.with_traceback(None)

        try:
            # A small body that turns out to be costly starts again on the next larger thread.
            for worker in self._workers:
                if len(body) <= worker.limit:
                    allowance = Allowance(worker.limit)
                    outcome = await worker.run(charge.caller, len(body), partial(job, allowance))
                    if not allowance.is_exceeded:
                        break
        finally:
            is_cancelled.set()
        charge.remove(len(body))
        body = b""
        try:
            if isinstance(outcome, Exception):
                raise outcome
            self._budget.check_size(charge.bytes + outcome[1])
            charge.add(outcome[1])
            return outcome[0]
        finally:
            del outcome  # or an error's traceback would keep it
