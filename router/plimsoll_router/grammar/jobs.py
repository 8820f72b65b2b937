"""A worker's loop: it compiles grammars and computes masks, and requests take turns."""

import select
import signal
import socket
import time
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NoReturn

from llguidance import LLMatcher

from plimsoll_proto import framing
from plimsoll_proto.process_memory import limit_growth, process_memory
from plimsoll_router.grammar.heap import allocated_bytes
from plimsoll_router.grammar.matching import Vocabulary, consume
from plimsoll_router.grammar.messages import (
    Compile,
    Compiled,
    Drop,
    Failure,
    Job,
    Open,
    Result,
    Results,
    SetLimits,
)
from plimsoll_router.grammar.reasoning import ReasoningCloser

# Each message wakes the router, which costs more than a mask, so results are sent in batches.
_RESULTS_PER_BATCH = 32
_HOLD_SECONDS = 0.002
_MEASURE_EVERY_SECONDS = 0.02
# This reason is logged, and llguidance's own may quote the grammar or the output.
_MASK_FAILED = Failure("it allows no next token, or has too many ways to go on")

# A job in progress. Each step of it is a short slice of work, and the last one gives its result.
_Slices = Iterator[Result | None]


class _Turns:
    """Each request's jobs run in order, and requests get one slice each in turn."""

    def __init__(self) -> None:
        self.queues: dict[int, deque[tuple[int, _Slices]]] = {}

    def add(self, request_id: int, job_id: int, slices: _Slices) -> None:
        self.queues.setdefault(request_id, deque()).append((job_id, slices))

    def take(self) -> tuple[int, int, _Slices]:
        request_id = next(iter(self.queues))
        queue = self.queues.pop(request_id)
        job = queue.popleft()
        if queue:
            self.queues[request_id] = queue
        return request_id, *job

    def put_back(self, request_id: int, job_id: int, slices: _Slices) -> None:
        self.queues.setdefault(request_id, deque()).appendleft((job_id, slices))


@dataclass(slots=True)
class _Matcher:
    opened: Open
    closer: ReasoningCloser | None
    # Copied from the grammar when its first job runs.
    state: LLMatcher | None = None


class JobLoop:
    def __init__(self, vocabulary: Vocabulary, router: socket.socket, last_job: memoryview) -> None:
        """`last_job` is shared with the parent, which reads it if this process dies."""
        self._vocabulary, self._router, self._last_job = vocabulary, router, last_job
        self._at_fork = process_memory()
        self._seconds = 0.0
        self._grammars: dict[int, LLMatcher] = {}
        self._matchers: dict[int, _Matcher] = {}
        # The masks that a step is waiting for go before everything else.
        self._urgent, self._other = _Turns(), _Turns()
        self._results: list[tuple[int, Result, float]] = []
        self._send_at = self._measure_at = 0.0
        self._memory = 0

    def run(self) -> NoReturn:
        poll = select.poll()
        poll.register(self._router, select.POLLIN)
        while True:
            while poll.poll(0) or not (self._urgent.queues or self._other.queues):
                for job in framing.receive(self._router):
                    self._accept(job)
            turns = self._urgent if self._urgent.queues else self._other
            self._run_slice(turns)
            if self._results and (
                not turns.queues
                or len(self._results) == _RESULTS_PER_BATCH
                or time.monotonic() > self._send_at
            ):
                self._send_results()

    def _accept(self, job: Job) -> None:
        match job:
            case Open():
                self._matchers[job.matcher_id] = _Matcher(
                    job, job.reasoning_limit and ReasoningCloser(job.reasoning_limit)
                )
            case Drop():
                self._matchers.pop(job.id, None)
                self._grammars.pop(job.id, None)
            case Compile():
                self._other.add(job.request_id, job.grammar_id, self._compile(job))
            case SetLimits():
                limit_growth(job.memory, self._at_fork)
                self._seconds = job.seconds
            case matcher_id, tokens, is_urgent:
                turns = self._urgent if is_urgent else self._other
                request_id = self._matchers[matcher_id].opened.request_id
                turns.add(request_id, matcher_id, self._advance(matcher_id, tokens))

    def _run_slice(self, turns: _Turns) -> None:
        request_id, job_id, slices = turns.take()
        self._last_job[0] = job_id
        # SIGPROF ends the process. It counts CPU time, so a busy machine changes no verdict.
        signal.setitimer(signal.ITIMER_PROF, self._seconds)
        began, cpu_began = time.monotonic(), time.thread_time()
        try:
            result = next(slices)
        except StopIteration:  # it was dropped
            return
        finally:
            signal.setitimer(signal.ITIMER_PROF, 0)
        if result is None:
            turns.put_back(request_id, job_id, slices)
            return
        if not self._results:
            self._send_at = began + _HOLD_SECONDS
        # Under gVisor, CPU time moves in ticks of 10 ms.
        seconds = min(time.thread_time() - cpu_began, time.monotonic() - began)
        self._results.append((job_id, result, seconds))

    def _compile(self, job: Compile) -> _Slices:
        self._measure_at = 0
        before = allocated_bytes()
        outer, source = job.source[: job.outer_bytes], job.source[job.outer_bytes :]
        compiled = self._vocabulary.compile(job.syntax, source.decode(), outer.decode())
        if isinstance(compiled, Failure):
            yield compiled
            return
        mask = self._vocabulary.mask(compiled)
        if isinstance(mask, Failure):
            yield mask
            return
        self._grammars[job.grammar_id] = compiled
        yield Compiled(mask, allocated_bytes() - before)

    def _advance(self, matcher_id: int, tokens: Sequence[int]) -> _Slices:
        if (matcher := self._find(matcher_id)) is None:
            return
        grammar_id, ending = matcher.opened.grammar_id, matcher.opened.ending
        state = matcher.state = matcher.state or self._grammars[grammar_id].deep_copy()
        if matcher.closer:
            matcher.closer.add(tokens)
        if ending is None:  # with ignore_eos, an output goes on after an end token
            tokens = [token for token in tokens if token not in self._vocabulary.end_tokens]
        for _ in consume(state, tokens):
            yield None
            if self._find(matcher_id) is None:
                return
        if ending is None:
            mask = self._vocabulary.mask(state)
            if isinstance(mask, Failure):
                yield _MASK_FAILED
            else:
                yield matcher.closer.restrict(state, mask) if matcher.closer else mask
        elif self._vocabulary.is_complete(state, ending):
            yield True
        else:
            # A lexer that another matcher has broken rejects everything, even at the start.
            first_mask = self._vocabulary.mask(self._grammars[grammar_id].deep_copy())
            yield _MASK_FAILED if isinstance(first_mask, Failure) else False

    def _find(self, matcher_id: int) -> _Matcher | None:
        """None if it has been dropped, or its grammar has."""
        matcher = self._matchers.get(matcher_id)
        return matcher if matcher and matcher.opened.grammar_id in self._grammars else None

    def _send_results(self) -> None:
        if (now := time.monotonic()) >= self._measure_at:
            self._memory = process_memory().data - self._at_fork.data
            self._measure_at = now + _MEASURE_EVERY_SECONDS
        framing.send(self._router, Results(self._results, self._memory))
        self._results = []
