"""A call in progress, as an API sees it."""

import asyncio
from collections.abc import AsyncIterator, Callable, Collection

from plimsoll_router.engine.scheduling.scheduler import Scheduler
from plimsoll_router.engine.scheduling.sequence import Call, FinishReason, Sequence
from plimsoll_router.errors import GenerationError
from plimsoll_router.grammar.masker import Masker
from plimsoll_router.telemetry.record import Mark, RequestRecord

# A stream whose reader is this many updates behind gives up its place until it reads again.
_MAX_UNREAD_UPDATES = 64

# Sees to a sequence's news without the reader's task, if it can, and says whether it did.
Shortcut = Callable[[Sequence], bool]


class Generation:
    def __init__(
        self,
        call: Call,
        record: RequestRecord,
        scheduler: Scheduler,
        masker: Masker | None,
        pump: Callable[[], None],
        is_streamed: bool,
    ) -> None:
        self.call = call
        self.record = record
        self.is_streamed = is_streamed
        self._scheduler, self._masker, self._pump = scheduler, masker, pump
        self._error: Exception | None = None
        self._news: dict[Sequence, int] = {}  # and how many turns each has waited for the reader
        self._longest_wait = 0
        self._shortcut: Shortcut | None = None  # only while the reader waits for an update
        self._is_silent = True
        self._has_update = asyncio.Event()
        self._timer: asyncio.TimerHandle | None = None

    async def updates(
        self, shortcut: Shortcut | None = None
    ) -> AsyncIterator[Collection[Sequence]]:
        """The sequences that have advanced, until all have ended. Unary calls get one update.

        While the reader waits here, news from the middle of a sequence is offered to `shortcut`.
        """
        while True:
            self._shortcut = shortcut
            await self._has_update.wait()
            self._shortcut = None
            self._has_update.clear()
            if self._error is not None:
                raise self._error
            news, is_last = self._news, self.call.unfinished == 0
            self._news, self._longest_wait = {}, 0
            if self.call.is_paused:
                self._scheduler.resume(self.call)
                self._pump()
            if self.call.work.kept_output is not None:
                await self._check_completeness(news if self.is_streamed else self.call.sequences)
            yield news
            if is_last:
                return

    async def result(self) -> list[Sequence]:
        async for _ in self.updates():
            pass
        return self.call.sequences

    async def _check_completeness(self, sequences: Collection[Sequence]) -> None:
        assert self._masker is not None
        for sequence in sequences:
            if sequence.finish is not None and sequence.is_incomplete is None:
                sequence.is_incomplete = await self._masker.is_incomplete(sequence)
                if self._error is not None:
                    raise self._error

    def fail(self, error: Exception) -> None:
        """End what is left of the call, and have its reader raise `error`."""
        if self._error is None:
            self._error = error
            self._scheduler.end(self.call, FinishReason.CANCELLED)
            self.nudge()

    def cut_short(self, finish: FinishReason) -> None:
        """End what is left of the call, keeping what it has produced."""
        if ended := self._scheduler.end(self.call, finish):
            self._news |= dict.fromkeys(ended, 0)
            self.nudge()
            self._pump()

    def nudge(self) -> None:
        """Have the reader get an update, even an empty one."""
        self._shortcut = None
        self._has_update.set()

    def nudge_when_silent(self, seconds: float) -> None:
        """From now on, at the end of each period of that length in which it has had no news."""
        self._is_silent = True

        def look() -> None:
            if self._is_silent:
                self.nudge()
            self.nudge_when_silent(seconds)

        self._timer = asyncio.get_running_loop().call_later(seconds, look)

    def report(self, sequence: Sequence, mark: Mark) -> None:
        """Take note of the step that began or ended a sequence's output."""
        record = self.record
        record.first, record.last = record.first or mark, mark
        if sequence.finish is FinishReason.ERROR:
            self.fail(GenerationError("The model gave no token a finite probability"))
        elif self.is_streamed:
            # Or a reader of many short sequences would never be far behind on any.
            self._news.setdefault(sequence, self._longest_wait)
        elif self.call.unfinished == 0:
            self.nudge()

    def take_turn(self, sequence: Sequence) -> None:
        """It has news, and now is the time to write it."""
        self._is_silent = False
        if self._shortcut and sequence.finish is None:
            try:
                if self._shortcut(sequence):
                    return
            except Exception as error:  # it is this call's alone, as if its task had raised it
                self.fail(error)
        self._news[sequence] = waited = self._news.get(sequence, 0) + 1
        self._longest_wait = max(self._longest_wait, waited)
        self.nudge()
        if waited > _MAX_UNREAD_UPDATES:
            self._scheduler.pause(self.call)
            self._pump()

    def close(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
        # These are cycles. Left to the collector, their memory would outlast their charge.
        self.call.sequences.clear()
        self._news, self._error, self._shortcut = {}, None, None
