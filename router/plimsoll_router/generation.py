"""A call in progress, as an API sees it."""

import asyncio
from collections.abc import AsyncIterator, Callable

from plimsoll_router.errors import GenerationError
from plimsoll_router.pacer import Pacer
from plimsoll_router.scheduling.scheduler import Scheduler
from plimsoll_router.scheduling.sequence import Call, Finish, Sequence
from plimsoll_router.telemetry.record import CallRecord, Mark

# A stream whose reader is this many updates behind gives up its place until it reads again.
_MAX_UNREAD_UPDATES = 64


class Generation:
    def __init__(
        self,
        call: Call,
        record: CallRecord,
        scheduler: Scheduler,
        pump: Callable[[], None],
        pacer: Pacer | None,
    ) -> None:
        """Only a stream has a `pacer`."""
        self.call = call
        self.record = record
        self._scheduler, self._pump, self._pacer = scheduler, pump, pacer
        self._error: Exception | None = None
        self._news: dict[Sequence, None] = {}
        self._unread = 0
        self._has_update = asyncio.Event()
        self._timer: asyncio.TimerHandle | None = None

    async def updates(self) -> AsyncIterator[dict[Sequence, None]]:
        """The sequences that have advanced, until all have ended. Unary calls get one update."""
        while True:
            await self._has_update.wait()
            self._has_update.clear()
            if self._error is not None:
                raise self._error
            news, is_last = self._news, self.call.unfinished == 0
            self._news, self._unread = {}, 0
            if self.call.is_paused:
                self._scheduler.resume(self.call)
                self._pump()
            yield news
            if is_last:
                return

    async def result(self) -> list[Sequence]:
        async for _ in self.updates():
            pass
        return self.call.sequences

    def fail(self, error: Exception) -> None:
        """End what is left of the call, and have its reader raise `error`."""
        if self._error is None:
            self._error = error
            self._scheduler.end(self.call, Finish.CANCELLED)
            self.nudge()

    def cut_short(self, finish: Finish) -> None:
        """End what is left of the call, keeping what it has produced."""
        if ended := self._scheduler.end(self.call, finish):
            self._news |= dict.fromkeys(ended)
            self.nudge()
            self._pump()

    def nudge(self) -> None:
        """Have the reader get an update, even an empty one."""
        self._has_update.set()

    def nudge_when_silent(self, seconds: float) -> None:
        """From now on, at the end of each period of that length in which it has had no news."""
        last = self.record.last

        def look() -> None:
            if self.record.last is last:
                self.nudge()
            self.nudge_when_silent(seconds)

        self._timer = asyncio.get_running_loop().call_later(seconds, look)

    def report(self, sequence: Sequence, mark: Mark) -> None:
        """Take a step's news of one sequence."""
        record = self.record
        record.last = mark
        if record.first is None:
            record.first = mark
        if self._pacer is not None:
            self._news[sequence] = self._pacer.due[self] = None
        if sequence.finish is None:
            return
        if sequence.finish is Finish.ERROR:
            self.fail(GenerationError("The model gave no token a finite probability"))
        elif self._pacer is None and self.call.unfinished == 0:
            self.nudge()

    def wake(self) -> None:
        """It is this stream's turn."""
        if self._news:
            self._has_update.set()
            self._unread += 1
            if self._unread > _MAX_UNREAD_UPDATES:
                self._scheduler.pause(self.call)
                self._pump()

    def close(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
        # These are cycles. Left to the collector, their memory would outlast their charge.
        self.call.sequences.clear()
        self._news, self._error = {}, None
