"""The thin loop around the scheduler: it adds the shards, the clock and the readers."""

import asyncio
import time
from collections import Counter
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from plimsoll_proto import shard_pb2 as pb
from plimsoll_router.byte_budget import ByteBudget, Charge
from plimsoll_router.errors import CallError, GenerationError, OverloadedError
from plimsoll_router.grammar.masker import Masker
from plimsoll_router.request import AcceptedRequest
from plimsoll_router.scheduling.scheduler import Scheduler
from plimsoll_router.scheduling.sequence import Call, Finish, Sequence
from plimsoll_router.scheduling.step import Step
from plimsoll_router.shards import Shards

# A stream whose reader is this many steps behind gives up its place until it reads again.
_MAX_UNREAD_STEPS = 64


class HungUpError(Exception):
    """Nobody is left to answer."""


class Generation:
    """A call in progress, as an API sees it."""

    def __init__(self, engine: "Engine", call: Call, is_streamed: bool) -> None:
        self.call = call
        self.submitted_at = self.started_at = self.finished_at = time.monotonic()
        self.has_started = False
        self.error: Exception | None = None
        self._engine = engine
        self._is_streamed = is_streamed
        self._news: dict[Sequence, None] = {}
        self._unread_steps = 0
        self._has_news = asyncio.Event()

    async def updates(self) -> AsyncIterator[list[Sequence]]:
        """The sequences that have advanced, until all have ended. Unary calls get one update."""
        while True:
            await self._has_news.wait()
            self._has_news.clear()
            if self.error is not None:
                raise self.error
            news, is_last = list(self._news), self.call.unfinished == 0
            self._news, self._unread_steps = {}, 0
            if self.call.is_paused:
                self._engine.scheduler.resume(self.call)
                self._engine.pump()
            yield news
            if is_last:
                return

    async def result(self) -> list[Sequence]:
        async for _ in self.updates():
            pass
        return self.call.sequences

    def fail(self, error: Exception) -> None:
        """End what is left of the call, and have its reader raise `error`."""
        if self.error is None:
            self.error = error
            self._engine.scheduler.end(self.call, Finish.CANCELLED)
            self._has_news.set()

    def cut_short(self, finish: Finish) -> None:
        """End what is left of the call, keeping what it has produced."""
        if ended := self._engine.scheduler.end(self.call, finish):
            self.report(ended, time.monotonic())
            self._engine.pump()

    def nudge(self) -> None:
        """Have a stream's reader get an update, even an empty one."""
        self._has_news.set()

    def report(self, sequences: list[Sequence], now: float) -> None:
        """Take one step's news."""
        self.finished_at = now
        if any(sequence.finish is Finish.ERROR for sequence in sequences):
            self.fail(GenerationError("The model gave no token a finite probability"))
        elif self._is_streamed:
            self._news |= dict.fromkeys(sequences)
            self._unread_steps += 1
            self._has_news.set()
            if self._unread_steps > _MAX_UNREAD_STEPS:
                self._engine.scheduler.pause(self.call)
        elif self.call.unfinished == 0:
            self._has_news.set()


class Engine:
    def __init__(
        self,
        scheduler: Scheduler,
        shards: Shards,
        masker: Masker | None,
        budget: ByteBudget,
        max_calls: int,
    ) -> None:
        self.scheduler = scheduler
        self.steps = Counter(prefill=0, decode=0)
        self.step_seconds = 0.0
        self._shards = shards
        self._masker = masker
        self._budget = budget
        self._steps_to_mask: asyncio.Queue[Step] = asyncio.Queue()
        self._last_masked = -1
        self._max_calls = max_calls
        self._generations: dict[Call, Generation] = {}
        self._failure: CallError | None = None

    async def run(self) -> None:
        await asyncio.gather(self._shards.run(self._on_result), self._send_masks())

    def check_room(self) -> None:
        if self._failure is not None:
            raise type(self._failure)(*self._failure.args)
        if len(self._generations) >= self._max_calls:
            raise OverloadedError(
                f"Model is overloaded: {self._max_calls} requests are in progress, "
                "which is the limit (--max-concurrent-requests)"
            )

    @asynccontextmanager
    async def generate(
        self, request: AcceptedRequest, is_streamed: bool
    ) -> AsyncIterator[Generation]:
        """A call holds its slot and its bytes for exactly as long as this is open."""
        with Charge(self._budget) as charge:
            charge.add(request.bytes)
            if self._masker is not None and request.work.grammar is not None:
                await self._masker.check(request.work.grammar)
            self.check_room()
            call = self.scheduler.add(request.work)
            generation = self._generations[call] = Generation(self, call, is_streamed)
            try:
                self.pump()
                yield generation
            finally:
                self.scheduler.end(call, Finish.CANCELLED)
                del self._generations[call]
                # These are cycles. Left to the collector, their memory would outlast their charge.
                call.sequences.clear()
                generation.error = None
                self.pump()

    def stop(self, failure: CallError) -> None:
        """Fail every call that is still generating, and all that come later."""
        self._failure = failure
        for generation in self._generations.values():
            if generation.call.unfinished:
                generation.fail(type(failure)(*failure.args))

    def pump(self) -> None:
        while self._failure is None and (step := self.scheduler.plan()):
            self._shards.send(step.plan, step.is_prefill)
            self.steps["prefill" if step.is_prefill else "decode"] += 1
            for sequence in step.admitted:
                generation = self._generations[sequence.call]
                if not generation.has_started:
                    generation.has_started, generation.started_at = True, time.monotonic()
        # Masks follow from all the tokens before them, so only the oldest step's can be known.
        oldest = self.scheduler.in_flight[0] if self.scheduler.in_flight else None
        if oldest and oldest.masked and oldest.plan.number > self._last_masked:
            self._last_masked = oldest.plan.number
            self._steps_to_mask.put_nowait(oldest)

    async def _send_masks(self) -> None:
        while self._masker is not None:
            await self._mask(self._masker, await self._steps_to_mask.get())

    async def _mask(self, masker: Masker, step: Step) -> None:
        live = [sequence for sequence in step.masked if sequence.finish is None]
        masks = {}
        for sequence, mask in zip(live, await masker.masks(live), strict=True):
            if isinstance(mask, bytes):
                masks[sequence] = mask
            elif sequence.finish is None:
                self._generations[sequence.call].fail(
                    GenerationError(f"The grammar failed: {mask}")
                )
        in_order = [masks.get(sequence, b"") for sequence in step.masked]
        self._shards.send_masks(pb.StepMasks(number=step.plan.number, masks=in_order))

    def _on_result(self, result: pb.StepResult) -> None:
        self.step_seconds += result.seconds
        by_call: dict[Call, list[Sequence]] = {}
        for sequence in self.scheduler.complete(result):
            by_call.setdefault(sequence.call, []).append(sequence)
        # The shards come before the readers.
        self.pump()
        now = time.monotonic()
        for call, sequences in by_call.items():
            self._generations[call].report(sequences, now)
