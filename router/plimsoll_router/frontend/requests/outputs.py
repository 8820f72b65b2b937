"""The output of a request in progress, as an API sees it."""

from __future__ import annotations

import asyncio
import time
from array import array
from collections.abc import AsyncIterator, Callable, Collection

from plimsoll_router import messages
from plimsoll_router.errors import GenerationError
from plimsoll_router.frontend.requests.byte_budget import Charge
from plimsoll_router.frontend.requests.output_budget import OutputBudget
from plimsoll_router.frontend.requests.request import AcceptedRequest
from plimsoll_router.frontend.requests.request_memory import bytes_per_token
from plimsoll_router.frontend.text.decoder import TextStream
from plimsoll_router.messages import FinishReason, Logprobs, Wait
from plimsoll_router.telemetry.record import RequestRecord, Timestamp
from plimsoll_router.telemetry.waits import RequestWaits, State

# A stream is paused once new tokens have arrived in this many turns of the event loop while it was
# still writing earlier ones.
_MAX_UNREAD_TURNS = 64


class SequenceOutput:
    """Tokens and logprobs are kept in arrays, and become text only as they are sent."""

    __slots__ = (
        "bytes_per_token",
        "cached_tokens",
        "charged_tokens",
        "finish",
        "has_stop_strings",
        "id",
        "index",
        "is_incomplete",
        "is_prompt_counted",
        "last_step",
        "logprobs",
        "max_new_tokens",
        "output",
        "prompt",
        "prompt_logprobs",
        "request",
        "stop_finder",
    )

    def __init__(self, request: AcceptedRequest, index: int, id_: int) -> None:
        params = request.params
        self.request, self.index, self.id = request, index, id_
        self.prompt, self.max_new_tokens, *_ = request.prompts[index // params.n]
        self.output = array("i")
        self.logprobs = Logprobs() if params.sampling.logprobs else None
        self.prompt_logprobs = Logprobs() if params.prompt_logprobs else None
        self.bytes_per_token = bytes_per_token(request)
        self.cached_tokens = 0
        self.is_prompt_counted = index % params.n > 0  # its first choice counts it
        self.charged_tokens = 0
        self.last_step: Timestamp | None = None  # that gave it a token, or ended it
        self.has_stop_strings = bool(request.text.stop)
        self.stop_finder: TextStream | None = None
        self.finish: FinishReason | None = None
        # Whether a stop left its grammar incomplete. None until that has been checked.
        self.is_incomplete: bool | None = None if request.output_cutter else False

    @property
    def seed(self) -> int:
        params = self.request.params
        return (params.seed + self.index % params.n) % 2**64

    def hits_stop(self, token: int) -> bool:
        """Given each token in turn: whether the text has now reached a stop string."""
        request = self.request
        if token in request.params.end_tokens:
            return False
        if self.stop_finder is None:
            self.stop_finder = TextStream(request.tokenizer, request.text)
        return self.stop_finder.hits_stop(token)


class RequestOutput:
    def __init__(
        self,
        id_: int,
        parts: list[AcceptedRequest],
        record: RequestRecord,
        waits: RequestWaits,
        is_streamed: bool,
        send: Callable[[object], None],
    ) -> None:
        self.id, self.record, self._waits = id_, record, waits
        self.sequences: list[SequenceOutput] = []
        for part in parts:
            first = id_ + len(self.sequences)
            indexes = range(part.sequence_count)
            self.sequences += [SequenceOutput(part, index, first + index) for index in indexes]
        self.unfinished = len(self.sequences)
        # False while the router compiles its grammars.
        self.is_queued = False
        # As the router last reported.
        self.is_running = self.lacks_mask = False
        self._is_queued_or_failed = asyncio.Event()
        self._is_streamed, self._send = is_streamed, send
        self._error: Exception | None = None
        self._has_update = asyncio.Event()
        self._updated: dict[SequenceOutput, None] = {}
        self._unread_turns = self._last_turn = 0
        self._is_in_router, self._is_paused = True, False
        self._unchecked = 0  # sequences that wait for a MatchChecked
        # Those of them whose CheckMatch has not been sent, and the task that sends it.
        self._to_check: list[SequenceOutput] = []
        self._checker: asyncio.Task[None] | None = None
        self._has_room = asyncio.Event()
        self._timer: asyncio.TimerHandle | None = None
        # Called once the router has been told that the request has ended.
        self.on_leave: Callable[[], None] = lambda: None

    def open(self, budget: OutputBudget, other: Charge, limit: int) -> None:
        self._budget = budget
        self._charge = budget.open(other.bytes, limit, self._update_pause, other.caller)

    def close(self) -> None:
        self._waits.close(is_abandoned=self._is_in_router and self.record.first is None)
        self._leave_router()
        if self._checker is not None:
            self._checker.cancel()
        if self._timer is not None:
            self._timer.cancel()
        # These are cycles. Left to the collector, their memory would outlast its charge.
        self.sequences, self._updated, self._error, self._checker = [], {}, None, None
        self._budget.close(self._charge)
        del self._charge

    # For the APIs.

    async def updates(self) -> AsyncIterator[Collection[SequenceOutput]]:
        """The sequences that have advanced, until all have ended. A unary request has one."""
        while True:
            await self._has_update.wait()
            self._has_update.clear()
            if self._error is not None:
                raise self._error
            updated, self._updated, self._unread_turns = self._updated, {}, 0
            is_last = self.is_done
            if self._is_paused:
                self._update_pause()
            yield updated
            if is_last:
                return

    async def result(self) -> list[SequenceOutput]:
        async for _ in self.updates():
            pass
        return self.sequences

    @property
    def is_done(self) -> bool:
        return not (self.unfinished or self._unchecked)

    def wake(self) -> None:
        """Have `updates` yield, even if no sequence has advanced."""
        self._has_update.set()

    def end_after(self, seconds: float) -> None:
        """The sequences that are left by then keep what they have produced."""
        self._timer = asyncio.get_running_loop().call_later(seconds, self._on_time_limit)

    def charge_response(self, size: int) -> None:
        """Charge a piece of a response that is built in memory."""
        self._budget.grow_response(self._charge, size)

    async def wait_for_room(self) -> None:
        """Wait while the budget is full. Build the next piece of a response straight afterwards.

        If each response waited only after its piece, many of them would overrun the budget.
        """
        while self._budget.pause_if_full(self._charge):
            self._has_room.clear()
            await self._has_room.wait()

    # For the router's messages.

    def set_queued(self) -> None:
        self.is_queued, self.record.submitted_at = True, time.monotonic()
        self._is_queued_or_failed.set()
        self.update_wait()

    def update_wait(self, at: float | None = None) -> None:
        state: State | Wait | None
        if not self._is_in_router:
            state = None
        elif self._is_paused:
            state = Wait.OUTPUT
        elif self.lacks_mask or not self.is_queued:
            state = Wait.GRAMMAR
        elif not self.is_running:
            state = State.QUEUED
        else:
            # Its first step has been planned, but may be behind another.
            state = State.RUNNING if self.record.started else Wait.PREFILL
        self._waits.enter(state, at)

    def count_prompt(self, sequence: SequenceOutput) -> None:
        if not sequence.is_prompt_counted:
            sequence.is_prompt_counted = True
            self.record.usage.prompt_tokens += len(sequence.prompt)
            self.record.usage.cached_tokens += sequence.cached_tokens

    async def wait_until_queued(self) -> None:
        await self._is_queued_or_failed.wait()
        if self._error is not None and not self.is_queued:
            raise self._error

    def advance(self, sequence: SequenceOutput, turn: int) -> None:
        """Charge and report the tokens that it has got in this turn of the event loop."""
        record, last_step = self.record, sequence.last_step
        if last_step is not None and (record.last is None or record.last.at < last_step.at):
            record.last = last_step
        tokens = len(sequence.output) - sequence.charged_tokens
        sequence.charged_tokens += tokens
        record.usage.generated_tokens += tokens
        self._budget.grow(self._charge, tokens * sequence.bytes_per_token)
        if self._is_streamed:
            self._updated[sequence] = None
            self._has_update.set()
            if turn != self._last_turn:
                self._last_turn = turn
                self._unread_turns += 1
                if self._unread_turns > _MAX_UNREAD_TURNS:
                    self._update_pause()

    def stop(self, sequence: SequenceOutput, reason: FinishReason) -> None:
        """End a sequence that the router would go on with. Its surplus tokens are dropped."""
        self._send(messages.StopSequence(self.id, sequence.id))
        self.finish(sequence, reason)

    def finish(self, sequence: SequenceOutput, reason: FinishReason) -> None:
        sequence.finish, sequence.stop_finder = reason, None
        self.unfinished -= 1
        self.count_prompt(sequence)  # one that timed out in the queue is in its response too
        if reason is FinishReason.ERROR:
            return self.fail(GenerationError("The model gave no token a finite probability"))
        cutter = sequence.request.output_cutter
        if cutter and cutter.may_be_incomplete(sequence.output, reason):
            return self._check_match(sequence)
        sequence.is_incomplete = False
        return self._report_end(sequence)

    def set_match(self, sequence: SequenceOutput, is_complete: bool) -> None:
        self._unchecked -= 1
        sequence.is_incomplete = not is_complete
        self._report_end(sequence)

    def fail(self, error: Exception) -> None:
        """End the request, and have `updates` raise the error."""
        if self._error is None:
            self._error = error
            self._leave_router()
            self._is_queued_or_failed.set()
            self.wake()

    def _on_time_limit(self) -> None:
        if self._error is not None:
            return
        if not self.is_queued:  # its grammars are still compiling
            self.set_queued()
        for sequence in self.sequences:
            if sequence.finish is None:
                self.stop(sequence, FinishReason.TIME_LIMIT)

    def _check_match(self, sequence: SequenceOutput) -> None:
        self._unchecked += 1
        self._to_check.append(sequence)
        if self._checker is None:
            self._checker = asyncio.create_task(self._send_checks())

    async def _send_checks(self) -> None:
        try:
            while self._to_check:
                sequence = self._to_check.pop(0)
                assert sequence.request.output_cutter is not None
                kept = await sequence.request.output_cutter.kept(sequence.output, sequence.finish)
                self._send(messages.CheckMatch(self.id, sequence.id, *kept))
        except Exception as error:  # asyncio would only log it, and the request would hang
            self.fail(error)
        self._checker = None

    def _report_end(self, sequence: SequenceOutput) -> None:
        if self._is_streamed:
            self._updated[sequence] = None
        if self.is_done:
            self._leave_router()  # now, since a slow client may take long over the response
        if self._is_streamed or self.is_done:
            self.wake()

    def _leave_router(self) -> None:
        if self._is_in_router:
            self._is_in_router, charge = False, self._charge
            self._send(messages.AbortRequest(self.id, charge.other_bytes + charge.bytes))
            self.on_leave()
            self.update_wait()

    def _update_pause(self) -> None:
        is_unread = self._unread_turns > _MAX_UNREAD_TURNS
        should_pause = is_unread or self._charge.is_paused
        if should_pause != self._is_paused:
            self._is_paused = should_pause
            self._send((messages.PauseRequest if should_pause else messages.ResumeRequest)(self.id))
            self.update_wait()
        self._has_room.set()
