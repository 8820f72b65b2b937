"""Gives each step the masks of its sequences that have a grammar.

A mask depends on the token before it. A sequence whose masks are quick is planned without waiting:
its mask is computed during the forward pass, and follows the plan. Any other sequence sits out
steps until its next mask is known, so it delays nobody. If a planned mask misses its deadline all
the same, the step goes on without it, and the sequence is preempted and samples that token again.
"""

from __future__ import annotations

import asyncio
import sys
import time
from bisect import bisect_right
from collections import deque
from collections.abc import Callable, Iterable
from functools import partial
from itertools import accumulate

from plimsoll_proto import shard_pb2 as pb
from plimsoll_proto.control import HEARTBEAT_SECONDS
from plimsoll_router import memory
from plimsoll_router.engine.scheduling.scheduler import Scheduler
from plimsoll_router.engine.scheduling.sequence import Sequence
from plimsoll_router.engine.scheduling.step import Step
from plimsoll_router.grammar.client import GrammarClient
from plimsoll_router.grammar.messages import Failure, Result
from plimsoll_router.grammar.state import Matcher
from plimsoll_router.messages import (
    AddRequest,
    CheckMatch,
    Grammar,
    GrammarFailed,
    GrammarsCompiled,
    MatchChecked,
)

# A step waits this long for its masks, or twice as long as the last step took.
_DEADLINE_SECONDS = 0.25
# A step's masks may take as long as its forward pass. With a very fast model they still get 0.25 ms
# each, which is enough for ordinary JSON schemas, up to 25 ms for the step.
_MASK_SECONDS, _STEP_MASK_SECONDS = 0.00025, 0.025
# A request keeps its grammar loaded until it starts. The time is limited, since it may be paused
# until another request ends, and that request may need the memory.
_LEASE_SECONDS = 10


class _Request:
    def __init__(self, message: AddRequest, client: GrammarClient) -> None:
        self.message = message
        used = [prompt.params.grammar for prompt in message.prompts]
        # Popped from the end, so that the first prompt's grammar is the one left loaded.
        self.uncompiled = list({grammar.key: grammar for grammar in used if grammar}.values())
        self.handle = client.register(message.id, self.uncompiled, message.caller)
        self.lease: Matcher | None = None
        self.states: set[_State] = set()
        self.stalled: set[_State] = set()  # those that sit out steps until they have a mask
        self._ends = list(accumulate(prompt.params.n for prompt in message.prompts))

    def grammar_of(self, sequence_id: int) -> Grammar | None:
        index = bisect_right(self._ends, sequence_id - self.message.id)
        return self.message.prompts[index].params.grammar


class _State:
    """The grammar's side of a sequence that has started."""

    __slots__ = "grammar", "mask", "matcher", "request", "sequence"

    def __init__(self, request: _Request, sequence: Sequence, grammar: Grammar) -> None:
        self.request, self.sequence, self.grammar = request, sequence, grammar
        self.matcher: Matcher | None = None
        # The mask that follows the sequence's output, once it is known.
        self.mask: bytes | None = None


class StructuredOutput:
    def __init__(
        self,
        client: GrammarClient,
        scheduler: Scheduler,
        send_masks: Callable[[pb.StepMasks], None],
        to_frontend: Callable[[object], None],
        wake: Callable[[], None],
    ) -> None:
        self._client, self._scheduler = client, scheduler
        self._send_masks, self._to_frontend, self._wake = send_masks, to_frontend, wake
        client.on_results = self._on_results
        # By id: whether a request is waiting for a mask, where that has changed.
        self.mask_changes: dict[int, bool] = {}
        self._requests: dict[int, _Request] = {}
        # The sequences that have a matcher, and the preempted ones that have only a mask.
        self._active: dict[Sequence, _State] = {}
        self._preempted: dict[Sequence, _State] = {}
        # The steps in flight whose masks have not been sent, and the oldest one's masks so far.
        self._unsent: deque[Step] = deque()
        self._collected: list[bytes] = []
        self._deadline: asyncio.TimerHandle | None = None
        self._is_overdue = self._needs_wake = False
        # Steps are timed from when they have their masks, so this is the model's time alone.
        self._step_began_at = self._step_seconds = 0.0
        self._failure: asyncio.Future[None] = asyncio.get_running_loop().create_future()

    async def run(self) -> None:
        await asyncio.gather(self._client.run(), self._sweep_between_steps(), self._failure)

    def add(self, message: AddRequest) -> None:
        """Compile a request's grammars, one at a time, and then give it to the scheduler."""
        request = self._requests[message.id] = _Request(message, self._client)
        self._compile_next(request)

    def release(self, request_id: int) -> None:
        if request := self._requests.pop(request_id, None):
            for state in request.states:
                self._active.pop(state.sequence, None)
                self._preempted.pop(state.sequence, None)
            request.states.clear()
            request.stalled.clear()
            self.mask_changes.pop(request_id, None)
            request.lease = None
            for matcher in list(request.handle.matchers):
                self._client.close(matcher)
            self._send_step_masks()

    def check_match(self, message: CheckMatch) -> None:
        request = self._requests.get(message.request_id)
        grammar = request.grammar_of(message.sequence_id) if request else None
        if request is None or grammar is None:
            self._to_frontend(MatchChecked(message.sequence_id, False))
            return

        def on_result(result: Result) -> None:
            self._client.close(matcher)
            self._to_frontend(MatchChecked(message.sequence_id, result is True))

        # The sequence's own matcher has gone past the stop string, so this one starts over.
        matcher = self._client.open(
            request.handle, grammar.key, message.tokens, on_result, ending=message.ending
        )
        self._client.ask(matcher)

    def on_planned(self, step: Step) -> None:
        if len(self._scheduler.in_flight) == 1:
            self._step_began_at = time.monotonic()
        if not self._requests:
            return
        for sequence in step.admitted:
            if sequence.params.grammar and sequence not in self._active:
                self._activate(sequence, sequence.params.grammar)
        if step.masked:
            self._unsent.append(step)
            self._send_step_masks()

    def on_completed(self, step: Step) -> None:
        now = time.monotonic()
        self._step_seconds, self._step_began_at = now - self._step_began_at, now
        if active := self._active:
            budget = max(self._step_seconds, min(len(active) * _MASK_SECONDS, _STEP_MASK_SECONDS))
            self._client.mask_allowance = budget / len(active)
            for sequence in step.masked:
                state = active.get(sequence)
                if state and sequence.finish is None and sequence not in step.discarded:
                    state.mask = None
                    self._ask(state)
            self._sweep(active)
        self._send_step_masks()

    # Compiling.

    def _compile_next(self, request: _Request) -> None:
        if request.lease:
            self._client.close(request.lease)
        grammar = request.uncompiled.pop()
        on_result = partial(self._on_compiled, request, grammar)
        request.lease = self._client.open(request.handle, grammar.key, (), on_result, is_lease=True)
        self._client.ask(request.lease)

    def _on_compiled(self, request: _Request, grammar: Grammar, result: Result) -> None:
        if isinstance(result, Failure):
            self.release(request.message.id)
            self._to_frontend(GrammarFailed(request.message.id, grammar.field, *result))
        elif request.uncompiled:
            # Not at once, which would recurse for each grammar that is already loaded.
            self._later(0, self._compile_next, request)
        else:
            self._scheduler.add(request.message)
            self._to_frontend(GrammarsCompiled(request.message.id))
            self._later(_LEASE_SECONDS, self._end_lease, request)
            self._needs_wake = True

    def _end_lease(self, request: _Request) -> None:
        if request.lease:
            self._client.close(request.lease)
            request.lease = None

    # Sequences.

    def _activate(self, sequence: Sequence, grammar: Grammar) -> None:
        request = self._requests[sequence.request_id]
        state = self._preempted.pop(sequence, None) or _State(request, sequence, grammar)
        self._active[sequence] = state
        request.states.add(state)
        on_result = partial(self._on_mask, state)
        limit = sequence.params.reasoning_limit
        state.matcher = self._client.open(
            request.handle, grammar.key, sequence.output, on_result, reasoning_limit=limit
        )
        self._end_lease(request)
        if state.mask is None:
            self._ask(state)

    def _ask(self, state: _State) -> None:
        sequence, matcher = state.sequence, state.matcher
        assert matcher is not None
        is_quick = matcher.is_quick
        sequence.masks_ready = sys.maxsize if is_quick else len(sequence.output)
        self._set_stalled(state, not is_quick)
        self._client.ask(matcher, is_urgent=is_quick or sequence.pending > 0)

    def _set_stalled(self, state: _State, is_stalled: bool) -> None:
        stalled = state.request.stalled
        if is_stalled != (state in stalled):
            stalled ^= {state}
            self.mask_changes[state.sequence.request_id] = bool(stalled)

    def _on_mask(self, state: _State, result: Result) -> None:
        self._set_stalled(state, False)
        if isinstance(result, Failure):
            self._fail(state, result)
            return
        assert isinstance(result, bytes)
        assert state.matcher is not None
        state.mask, sequence = result, state.sequence
        self._needs_wake |= sequence.masks_ready <= len(sequence.output) + sequence.pending
        sequence.masks_ready = sys.maxsize if state.matcher.is_quick else len(sequence.output) + 1
        if sequence.slot is None:
            self._sweep([sequence])

    def _fail(self, state: _State, failure: Failure) -> None:
        """The sequence may have passed a stop string, so the front end judges its request."""
        sequence, field = state.sequence, state.grammar.field
        self._scheduler.stop(sequence.request_id, sequence.id)
        self._sweep([sequence])
        self._to_frontend(GrammarFailed(sequence.request_id, field, *failure, sequence.id))
        self._needs_wake = True

    def _sweep(self, sequences: Iterable[Sequence]) -> None:
        """Close the matchers that no step needs, so that their grammars can be unloaded."""
        for sequence in [each for each in sequences if each.slot is None]:
            state = self._active[sequence]
            has_ended = sequence.finish is not None
            if not has_ended and (sequence.pending or state.mask is None):
                continue
            assert state.matcher is not None
            self._client.close(state.matcher)
            state.matcher = None
            del self._active[sequence]
            if has_ended:
                state.request.states.remove(state)
                self._set_stalled(state, False)
            else:
                sequence.masks_ready = len(sequence.output) + 1
                self._preempted[sequence] = state
        # Beyond this, a sequence's mask is computed again when the sequence resumes.
        while len(self._preempted) * self._client.mask_bytes > memory.PREEMPTED_MASK_BYTES:
            state = self._preempted.pop(next(iter(self._preempted)))
            state.request.states.remove(state)

    async def _sweep_between_steps(self) -> None:
        """Sequences are also paused and stopped while no step is running."""
        while True:
            await asyncio.sleep(HEARTBEAT_SECONDS)
            self._sweep(self._active)

    # Steps.

    def _on_results(self) -> None:
        self._send_step_masks()
        if self._needs_wake:
            self._needs_wake = False
            self._wake()

    def _send_step_masks(self) -> None:
        """Only the oldest step in flight has all the tokens that its masks depend on."""
        if not self._unsent or self._unsent[0] is not self._scheduler.in_flight[0]:
            return
        step, masks = self._unsent[0], self._collected
        for sequence in step.masked[len(masks) :]:
            state = self._active.get(sequence)
            if state is None or sequence.finish is not None or sequence in step.discarded:
                masks.append(b"")
            elif state.mask is not None:
                masks.append(state.mask)
            elif self._is_overdue or (state.matcher and state.matcher.needs_long_compile):
                self._give_up_on(state)
                masks.append(b"")
            else:
                if self._deadline is None:
                    seconds = max(_DEADLINE_SECONDS, 2 * self._step_seconds)
                    self._deadline = self._call_later(seconds, self._on_deadline)
                return
        self._send_masks(pb.StepMasks(number=step.plan.number, masks=masks))
        self._unsent.popleft()
        if self._deadline:
            self._deadline.cancel()
        self._collected, self._deadline, self._is_overdue = [], None, False
        self._step_began_at = time.monotonic()

    def _on_deadline(self) -> None:
        self._is_overdue = True
        self._on_results()

    def _give_up_on(self, state: _State) -> None:
        assert state.matcher is not None
        self._client.report_late(state.matcher)
        self._scheduler.discard_pending(state.sequence)
        state.sequence.masks_ready = len(state.sequence.output)
        self._set_stalled(state, True)

    def _later(self, seconds: float, act: Callable[[_Request], None], request: _Request) -> None:
        request_id = request.message.id  # the timer must not keep an ended request's prompts

        def act_unless_released() -> None:
            if request := self._requests.get(request_id):
                act(request)
                self._on_results()

        self._call_later(seconds, act_unless_released)

    def _call_later(self, seconds: float, callback: Callable[[], None]) -> asyncio.TimerHandle:
        def call() -> None:
            try:
                callback()
            except Exception as error:  # asyncio would only log it, and the step would hang
                self._failure.set_exception(error)

        return asyncio.get_running_loop().call_later(seconds, call)
