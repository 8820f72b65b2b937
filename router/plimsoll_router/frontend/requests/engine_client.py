"""The thin loop around the scheduler: it adds the shards, the clock and the readers."""

import asyncio
import time
from collections import deque
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from itertools import repeat

from plimsoll_proto import shard_pb2 as pb
from plimsoll_router.engine.scheduling.scheduler import Scheduler
from plimsoll_router.engine.scheduling.sequence import Call, FinishReason, Sequence
from plimsoll_router.engine.scheduling.step import Step
from plimsoll_router.engine.shards import Shards
from plimsoll_router.errors import GenerationError, OverloadedError, RequestError
from plimsoll_router.frontend.requests.byte_budget import ByteBudget, Charge
from plimsoll_router.frontend.requests.generation import Generation
from plimsoll_router.frontend.requests.pacer import Pacer
from plimsoll_router.frontend.requests.request import AcceptedRequest
from plimsoll_router.grammar.masker import Masker
from plimsoll_router.telemetry.record import Mark, RequestRecord
from plimsoll_router.telemetry.steps import StepMetrics, method_of


class Engine:
    def __init__(
        self,
        scheduler: Scheduler,
        shards: Shards,
        masker: Masker | None,
        budget: ByteBudget,
        max_calls: int,
        metrics: StepMetrics,
    ) -> None:
        self.scheduler = scheduler
        self.metrics = metrics
        self.mark = Mark(time.monotonic(), steps=0, shard_seconds=0)  # of the last result
        self._sent_at: deque[float] = deque()  # for each step in flight
        self._pacer = Pacer(self._take_turn)
        self._last_marks: dict[Sequence, Mark] = {}  # of the step that last gave each a token
        self._shards = shards
        self._masker = masker
        self._budget = budget
        self._steps_to_mask: asyncio.Queue[Step] = asyncio.Queue()
        self._last_masked = -1
        self._max_calls = max_calls
        self._generations: dict[Call, Generation] = {}
        self._failure: RequestError | None = None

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
        self, request: AcceptedRequest, record: RequestRecord, is_streamed: bool
    ) -> AsyncIterator[Generation]:
        """A call holds its slot and its bytes for exactly as long as this is open."""
        with Charge(self._budget) as charge:
            charge.add(request.bytes)
            if self._masker is not None and request.work.grammar is not None:
                await self._masker.check(request.work.grammar)
            self.check_room()
            call = self.scheduler.add(request.work)
            record.submitted_at = record.submitted_at or time.monotonic()
            generation = Generation(
                call, record, self.scheduler, self._masker, self.pump, is_streamed
            )
            self._generations[call] = generation
            try:
                self.pump()
                yield generation
            finally:
                self.scheduler.end(call, FinishReason.CANCELLED)
                del self._generations[call]
                record.add(call)
                marks = [self._last_marks.pop(sequence, None) for sequence in call.sequences]
                record.last = max(filter(None, [record.last, *marks]), default=None)
                generation.close()
                self.pump()

    def stop(self, failure: RequestError, has_lost_steps: bool) -> None:
        """Fail every call that is still generating, and all that come later."""
        self._failure = failure
        for step in self.scheduler.in_flight if has_lost_steps else ():
            self.metrics.failed(step)
        for generation in self._generations.values():
            if generation.call.unfinished:
                generation.fail(type(failure)(*failure.args))

    def pump(self) -> None:
        began = time.monotonic()
        while self._failure is None and (step := self.scheduler.plan()):
            self._shards.send(step.plan, step.is_prefill)
            now = time.monotonic()
            self._sent_at.append(now)
            self.metrics.planned(step, len(self.scheduler.running), now - began)
            began = now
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
        step, before, now = self.scheduler.in_flight[0], self.mark, time.monotonic()
        began = max(before.at, self._sent_at.popleft())
        mark = self.mark = Mark(now, before.steps + 1, before.shard_seconds + result.seconds)
        lengths = {s: len(s.output) for s in step.sampled} if step.plan.drafts else {}
        news = self.scheduler.complete(result)
        self.metrics.answered(step, result, now - began, time.monotonic() - now)
        # The shards come before the readers.
        self.pump()
        generations = self._generations
        for sequence in step.admitted:
            generation = generations.get(sequence.call)
            if generation is not None and generation.record.started is None:
                generation.record.started = before._replace(at=began)
        # A call hears only of a sequence's first and last token. Its stream is the pacer's care.
        earlier = list(map(self._last_marks.get, news))
        self._last_marks.update(zip(news, repeat(mark)))
        for sequence, last in zip(news, earlier, strict=True):
            if last is None or sequence.finish is not None:
                generations[sequence.call].report(sequence, mark)
        self.metrics.advanced(news, lengths, earlier, now)
        self._pacer.add(news, self.metrics.delivering[method_of(step)].observe)

    def _take_turn(self, sequence: Sequence) -> bool:
        generation = self._generations.get(sequence.call)
        if generation is None or not generation.is_streamed:
            return False
        generation.take_turn(sequence)
        return True
