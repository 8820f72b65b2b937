"""Decides which worker holds each grammar, and whose fault it is when a worker dies.

A new grammar is compiled alone in a fresh worker, under the smallest of three limits, and under the
next one if it fails. One that fits the smallest moves to a shared worker. Any other keeps a
private worker, as does one whose masks turn out to be slow. The workers' memory limits add up to
memory.GRAMMAR_WORKER_BYTES at most. A grammar is blamed only for what it does alone in a worker,
under the largest limit.

The router knows every matcher's tokens, so whatever a worker held can be rebuilt in another.
"""

from __future__ import annotations

import asyncio
import logging
import os
import sys
import time
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from itertools import count
from operator import attrgetter
from pathlib import Path
from typing import NamedTuple, NoReturn
from weakref import WeakValueDictionary

from plimsoll_proto.control import BEAT_SECONDS
from plimsoll_proto.errors import StartError, os_reason
from plimsoll_proto.logs import LogConfig
from plimsoll_proto.sizes import KIB, MIB, format_size
from plimsoll_router import memory
from plimsoll_router.grammar.messages import (
    Compile,
    Compiled,
    Drop,
    Failure,
    Open,
    Result,
    Results,
    SetLimits,
    TokenizerConfig,
)
from plimsoll_router.grammar.processes import (
    Death,
    GrammarProcess,
    UnreadableTokenizerError,
    WorkerProcess,
)
from plimsoll_router.messages import Grammar

log = logging.getLogger(__name__)


class _Limits(NamedTuple):
    memory: int
    seconds: float


# One grammar compiles at each level at a time, so a cheap one never waits for a costly one's turn.
_LEVELS = (
    _Limits(memory.GRAMMAR_TRIAL_BYTES, 0.03),
    _Limits(memory.GRAMMAR_MEDIUM_BYTES, 0.25),
    _Limits(memory.GRAMMAR_LIMIT_BYTES, 2),
)
_LARGEST = _LEVELS[-1]
_SHARED = _Limits(memory.GRAMMAR_SHARED_BYTES, 0.2)
# What a private worker may grow by before the router has to raise its limit.
_HEADROOM_BYTES = 2 * MIB
# For its trial, a grammar of 20 KB queues as if it had arrived a second later.
_TRIAL_DELAY_PER_BYTE = 50e-6
# A grammar's masks may take this much longer than their allowance, in all, before it is slow.
_CREDIT_SECONDS = 0.05
# A shared worker keeps a slow grammar only if its masks are shorter than this.
_SHARED_MASK_SECONDS = 0.002
# Requests fail, with a retryable error, after waiting this long for the grammar process, or
# after losing this many workers in a row.
_DOWN_SECONDS = 5
_MAX_LOSSES = 5
_UNAVAILABLE = Failure("the grammar process is restarting", is_retryable=True)


class _Entry:
    """What is known of a grammar. It lives while a request uses it or a worker holds it."""

    def __init__(self, grammar: Grammar) -> None:
        self.grammar = grammar
        # The lowest of _LEVELS that it has not failed at.
        self.level = 0
        # What it takes compiled, if it may go to a shared worker.
        self.shared_bytes: int | None = None
        self.needs_private_worker = False
        # These two are set when a private worker has run out of memory.
        self.least_memory = 0
        self.max_open = sys.maxsize
        self.losses = 0
        self.credit = _CREDIT_SECONDS
        self.used_at = 0.0

        self.worker: _Worker | None = None
        self.id = 0
        self.first_mask: bytes | None = None  # set while it is loaded
        self.matchers: dict[Matcher, None] = {}
        self.open_count = 0  # of the matchers that the worker holds


class _Worker:
    process: WorkerProcess

    def __init__(self, limits: _Limits) -> None:
        self.limits, self.is_shared = limits, limits is _SHARED
        self.entries: dict[int, _Entry] = {}
        self.matchers: dict[int, Matcher] = {}
        self.matchers_ever = 0
        self.used_bytes = 0
        # The latest turn among the requests that were let in to it.
        self.turn = 0.0
        # Whether it has missed a step's deadline and sent nothing since.
        self.is_late = False

    @property
    def cost(self) -> int:
        return self.limits.memory + memory.GRAMMAR_FORK_BYTES

    @property
    def is_idle(self) -> bool:
        """Requests that are still waiting to be let in do not count."""
        return all(
            matcher.is_lease and matcher.is_asking and matcher.request.turn > self.turn
            for entry in self.entries.values()
            for matcher in entry.matchers
        )


class Request:
    """A request's grammars, and its place in the queue for workers."""

    def __init__(self, request_id: int, entries: dict[bytes, _Entry]) -> None:
        self.id, self.entries = request_id, entries
        self.turn = time.monotonic()
        self.matchers: set[Matcher] = set()


class Matcher:
    """Follows one output through a grammar. The grammar stays loaded until it is closed."""

    def __init__(
        self,
        request: Request,
        entry: _Entry,
        tokens: Sequence[int],
        on_result: Callable[[Result], None],
        ending: str | None,
        is_lease: bool,
    ) -> None:
        self.request, self.entry, self.tokens, self.on_result = request, entry, tokens, on_result
        self.ending, self.is_lease = ending, is_lease
        self.is_asking = self.is_urgent = False
        # Its id in the worker, or 0, and how many tokens the worker has been sent.
        self.id = self.sent = 0
        self.is_caught_up = not tokens

    @property
    def is_quick(self) -> bool:
        """Whether its next masks can be expected within their allowance."""
        entry, worker = self.entry, self.entry.worker
        return (
            worker is not None
            and entry.first_mask is not None
            and entry.credit > 0
            and self.is_caught_up
            and not worker.is_late
            and entry.max_open >= len(entry.matchers)
        )

    @property
    def is_far_off(self) -> bool:
        """Whether a large grammar has to be compiled before its next mask."""
        return self.entry.first_mask is None and self.entry.level > 0


class GrammarClient:
    def __init__(
        self, tokenizer_file: Path, vocab_size: int, end_tokens: list[int], logs: LogConfig
    ) -> None:
        try:
            file = os.open(tokenizer_file, os.O_RDONLY)
        except OSError as error:
            raise StartError(f"Cannot read {tokenizer_file}: {os_reason(error)}.") from None
        self._process = GrammarProcess(TokenizerConfig(file, vocab_size, end_tokens), logs)
        self.mask_bytes = (vocab_size + 7) // 8
        # The time that a mask may take on average, for its grammar to count as quick.
        self.mask_allowance = 0.0
        # Called after each batch of results.
        self.on_results: Callable[[], None] = lambda: None
        self._entries: WeakValueDictionary[bytes, _Entry] = WeakValueDictionary()
        self._ids = count(1)
        # One shared worker has memory of its own, so that small grammars never wait for large ones.
        self._reserved: _Worker | None = None
        self._pool: list[_Worker] = []
        # The turn of the first request that the pool lacks room for, and the bytes that it needs.
        self._blocked: tuple[float, int] | None = None
        self._compiling: list[_Worker | None] = [None] * len(_LEVELS)
        # The matchers that are asking, and whose question no worker has yet.
        self._waiting: dict[Matcher, None] = {}
        self._has_changed = asyncio.Event()

    @property
    def pid(self) -> int:
        return self._process.pid

    async def start(self) -> bool:
        """False if llguidance cannot read the tokenizer. Such a model can still write text."""
        try:
            await self._process.start()
        except UnreadableTokenizerError as error:
            log.warning(f"{error} Structured output and tools will be refused.")
            return False
        return True

    async def run(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            self._process.supervise(tasks, on_restart=self._has_changed.set)
            tasks.create_task(self._fail_while_down())
            while True:
                await self._has_changed.wait()
                self._has_changed.clear()
                self._serve_waiting()
                self.on_results()

    def register(self, request_id: int, grammars: Iterable[Grammar]) -> Request:
        entries = {}
        for grammar in grammars:
            if grammar.key not in entries:
                entries[grammar.key] = self._entries.setdefault(grammar.key, _Entry(grammar))
        return Request(request_id, entries)

    def open(
        self,
        request: Request,
        key: bytes,
        tokens: Sequence[int],
        on_result: Callable[[Result], None],
        *,
        ending: str | None = None,
        is_lease: bool = False,
    ) -> Matcher:
        """`tokens` may grow between a result and the next `ask`.

        With an `ending`, the result is whether the tokens and that text are a complete match.
        A lease is for a request that has not started, which queues behind earlier ones.
        """
        matcher = Matcher(request, request.entries[key], tokens, on_result, ending, is_lease)
        matcher.entry.matchers[matcher] = None
        request.matchers.add(matcher)
        return matcher

    def ask(self, matcher: Matcher, is_urgent: bool = False) -> None:
        """For the mask that follows its tokens. `on_result` is called once, maybe at once."""
        matcher.is_asking, matcher.is_urgent = True, is_urgent
        is_queued = matcher.is_lease and matcher.entry.worker is not self._reserved
        if is_queued or not self._send(matcher):
            self._waiting[matcher] = None
            self._has_changed.set()

    def close(self, matcher: Matcher) -> None:
        entry, worker = matcher.entry, matcher.entry.worker
        if matcher not in entry.matchers:
            return
        del entry.matchers[matcher]
        matcher.request.matchers.remove(matcher)
        self._waiting.pop(matcher, None)
        entry.used_at = time.monotonic()
        if worker and matcher.id:
            self._drop(worker, matcher)
            entry.max_open = min(entry.max_open + 1, sys.maxsize)
        matcher.is_asking = False
        if worker and not entry.matchers and worker in self._compiling:
            self._unload(entry)  # nobody is waiting for it any more
        if self._waiting:
            self._has_changed.set()

    def report_late(self, matcher: Matcher) -> None:
        """A step has given up on this matcher's mask, so its worker is not to be relied on."""
        if matcher.id and matcher.entry.worker:
            matcher.entry.worker.is_late = True

    # Masks.

    def _send(self, matcher: Matcher) -> bool:
        """False if it has to wait."""
        entry, worker = matcher.entry, matcher.entry.worker
        if worker is None or entry.first_mask is None:
            return False
        if not matcher.id:
            if not matcher.tokens and matcher.ending is None:
                matcher.is_asking = False
                matcher.on_result(entry.first_mask)
                return True
            if entry.open_count >= entry.max_open:
                return False
            matcher.id, matcher.sent = next(self._ids), 0
            worker.matchers[matcher.id] = matcher
            worker.matchers_ever += 1
            entry.open_count += 1
            if not worker.is_shared:
                # llguidance gives each matcher a copy of the source, and room for a mask.
                worker.used_bytes += len(entry.grammar.source) + self.mask_bytes + 4 * KIB
                self._grow(worker)
            worker.process.send(Open(matcher.id, matcher.request.id, entry.id, matcher.ending))
        tokens = matcher.tokens
        new = (tokens[-1],) if len(tokens) == matcher.sent + 1 else tokens[matcher.sent :]
        matcher.sent = len(tokens)
        worker.process.send((matcher.id, new, matcher.is_urgent))
        worker.process.owed += 1
        return True

    def _drop(self, worker: _Worker, matcher: Matcher) -> None:
        del worker.matchers[matcher.id]
        worker.process.send(Drop(matcher.id))
        worker.process.owed -= matcher.is_asking
        matcher.entry.open_count -= 1
        matcher.id = 0

    def _on_results(self, worker: _Worker, results: Results) -> None:
        worker.is_late = False
        for job_id, result, seconds in results.rows:
            if matcher := worker.matchers.get(job_id):
                worker.process.owed -= 1
                self._on_mask(worker, matcher, result, seconds)
            elif entry := worker.entries.get(job_id):
                worker.process.owed -= 1
                self._on_compiled(worker, entry, result, results.memory)
        if not worker.is_shared and worker.entries:
            # Matchers that it has yet to make are in the estimate, and not in its own figure.
            floor = worker.used_bytes if worker.process.owed else 0
            worker.used_bytes = max(results.memory, floor)
            self._grow(worker)
        self.on_results()

    def _on_mask(self, worker: _Worker, matcher: Matcher, result: Result, seconds: float) -> None:
        entry = matcher.entry
        matcher.is_asking, entry.losses = False, 0
        if isinstance(result, Failure):
            self._unload(entry)
        elif matcher.is_caught_up:
            credit = entry.credit + self.mask_allowance - seconds
            entry.credit = max(-_CREDIT_SECONDS, min(credit, _CREDIT_SECONDS))
            is_too_slow = credit < -_CREDIT_SECONDS and seconds > _SHARED_MASK_SECONDS
            if is_too_slow and worker.is_shared:
                entry.needs_private_worker = True
                self._unload(entry)
        matcher.is_caught_up = matcher.id != 0
        matcher.on_result(result)

    # Loading.

    def _serve_waiting(self) -> None:
        """Requests get memory from the pool in turn. A later one may pass one that lacks room, but
        only into memory which that one will not need once the earlier ones have ended.
        """
        self._blocked = None
        untried: list[Matcher] = []
        for matcher in sorted(self._waiting, key=attrgetter("request.turn")):
            entry, request = matcher.entry, matcher.request
            if matcher not in self._waiting:  # an earlier one's callback has closed it
                continue
            if entry.worker is None and self._process.is_up:
                if entry.level == 0 and entry.shared_bytes is None:
                    untried.append(matcher)
                elif entry.level == 0 and not entry.needs_private_worker:
                    self._load_shared(entry, request)
                else:
                    self._load_private(entry, request)
            elif entry.worker and entry.first_mask:
                if matcher.is_lease and not self._let_in(entry.worker, request):
                    continue
                del self._waiting[matcher]
                if not self._send(matcher):
                    self._waiting[matcher] = None
        if untried and not self._compiling[0]:
            first = min(untried, key=_trial_order)
            trial = self._compiling[0] = self._fork(_LEVELS[0])
            self._load(trial, first.entry, first.request)

    def _load_shared(self, entry: _Entry, request: Request) -> None:
        """Compiled grammars may take half of a shared worker. The rest is for their matchers."""
        self._reserved = self._reserved or self._fork(_SHARED)
        for worker in self._reserved, *(w for w in self._pool if w.is_shared and w.entries):
            idle = [e for e in worker.entries.values() if e.first_mask and not e.matchers]
            excess = _shared_bytes([entry, *worker.entries.values()]) - _SHARED.memory // 2
            if excess <= _shared_bytes(idle) and self._let_in(worker, request):
                self._load(worker, entry, request)
                for each in sorted(idle, key=attrgetter("used_at")):
                    if excess > 0:
                        excess -= _shared_bytes([each])
                        self._unload(each)
                return
        if another := self._fork_from_pool(_SHARED, request):
            self._load(another, entry, request)

    def _load_private(self, entry: _Entry, request: Request) -> None:
        level = max(entry.level, 1)
        limits = _Limits(max(_LEVELS[level].memory, entry.least_memory), _LEVELS[level].seconds)
        if not self._compiling[level] and (worker := self._fork_from_pool(limits, request)):
            self._compiling[level] = worker
            self._load(worker, entry, request)
            if len(request.entries) > 1:  # its next grammar queues behind other requests
                request.turn = worker.turn = time.monotonic()

    def _fork_from_pool(self, limits: _Limits, request: Request) -> _Worker | None:
        cost = limits.memory + memory.GRAMMAR_FORK_BYTES
        if not self._may_pass(cost):
            return None
        if not self._make_room(cost):
            self._blocked = self._blocked or (request.turn, cost)
            return None
        self._pool.append(worker := self._fork(limits))
        worker.turn = request.turn
        return worker

    def _let_in(self, worker: _Worker, request: Request) -> bool:
        """New requests must not keep a worker busy for ever while another waits for room."""
        is_passing = self._blocked and (worker.turn <= self._blocked[0] or worker.is_idle)
        if is_passing and worker is not self._reserved and not self._may_pass(worker.cost):
            return False
        worker.turn = max(worker.turn, request.turn)
        return True

    def _may_pass(self, cost: int) -> bool:
        if self._blocked is None:
            return True
        turn, need = self._blocked
        passed = sum(w.cost for w in self._pool if w.turn > turn and not w.is_idle)
        return passed + cost + need <= memory.GRAMMAR_POOL_BYTES

    def _make_room(self, size: int) -> bool:
        """Whether the pool has this much free now. If not, idle workers may be killed for later."""
        free = memory.GRAMMAR_POOL_BYTES - sum(worker.cost for worker in self._pool)
        if free >= size:
            return True
        # Those that have been killed already come first.
        idle = sorted((worker for worker in self._pool if worker.is_idle), key=_last_use)
        if free + sum(worker.cost for worker in idle) >= size:
            for worker in idle:
                if free < size:
                    free += worker.cost
                    for entry in list(worker.entries.values()):
                        self._unload(entry)
        return False

    def _grow(self, worker: _Worker) -> None:
        """Raise a private worker's limit ahead of its use, if there is room."""
        limit = worker.limits.memory
        if limit - worker.used_bytes < _HEADROOM_BYTES and limit < _LARGEST.memory:
            wanted = _with_headroom(worker.used_bytes)
            if self._make_room(wanted - limit):
                self._set_limits(worker, _Limits(wanted, _LARGEST.seconds))

    def _fork(self, limits: _Limits) -> _Worker:
        worker = _Worker(limits)
        worker.process = self._process.fork(
            partial(self._on_results, worker), partial(self._on_exit, worker)
        )
        self._set_limits(worker, limits)
        return worker

    def _set_limits(self, worker: _Worker, limits: _Limits) -> None:
        worker.limits = limits
        worker.process.send(SetLimits(*limits))

    def _load(self, worker: _Worker, entry: _Entry, request: Request) -> None:
        entry.worker, entry.id = worker, next(self._ids)
        worker.entries[entry.id] = entry
        grammar = entry.grammar
        worker.process.send(Compile(entry.id, request.id, grammar.syntax, grammar.source))
        worker.process.owed += 1

    def _on_compiled(self, worker: _Worker, entry: _Entry, result: Result, grown: int) -> None:
        self._has_changed.set()
        if isinstance(result, Failure):
            self._unload(entry)
            self._fail(entry.matchers, result)
            return
        assert isinstance(result, Compiled)
        if worker is self._compiling[0]:
            # The router keeps the source too. The first mask is in the worker's figure.
            entry.shared_bytes = result.size + sys.getsizeof(entry.grammar.source)
            self._unload(entry)
        else:
            entry.first_mask = result.first_mask
            where = "a shared" if worker.is_shared else "a private"
            log.debug(f"Loaded a grammar of {format_size(result.size)} in {where} worker.")
            if not worker.is_shared:
                self._compiling[self._compiling.index(worker)] = None
                limit = min(max(_with_headroom(grown), entry.least_memory), worker.limits.memory)
                self._set_limits(worker, _Limits(limit, _LARGEST.seconds))

    def _unload(self, entry: _Entry) -> None:
        """Its matchers that are asking go back to waiting."""
        worker = entry.worker
        assert worker is not None
        for matcher in entry.matchers:
            if matcher.id:
                self._drop(worker, matcher)
            matcher.is_caught_up = not matcher.tokens
            if matcher.is_asking:
                self._waiting[matcher] = None
        del worker.entries[entry.id]
        if worker.entries or worker is self._reserved:
            worker.process.send(Drop(entry.id))
        else:
            self._process.kill(worker.process)
        entry.worker = entry.first_mask = None
        self._has_changed.set()

    # Failures.

    def _on_exit(self, worker: _Worker, death: Death, last_job: int) -> None:
        culprit = worker.matchers.get(last_job)
        suspect = culprit.entry if culprit else worker.entries.get(last_job)
        for entry in list(worker.entries.values()):
            open_count, was_loaded = entry.open_count, entry.first_mask is not None
            self._unload(entry)
            if death is Death.OTHER or (worker.is_shared and suspect is None):
                self._count_loss(entry)
            elif worker.is_shared:
                entry.needs_private_worker |= entry is suspect
            elif was_loaded:
                self._judge_mask(worker, entry, death, culprit, open_count)
            elif (level := self._compiling.index(worker) + 1) < len(_LEVELS):
                entry.level = level
            else:
                self._fail(entry.matchers, _too_complex(death))
        if worker is self._reserved:
            self._reserved = None
        self._pool = [each for each in self._pool if each is not worker]
        self._compiling = [None if each is worker else each for each in self._compiling]
        self._has_changed.set()

    def _judge_mask(
        self, worker: _Worker, entry: _Entry, death: Death, culprit: Matcher | None, open_count: int
    ) -> None:
        """A private worker has passed a limit. Try more memory, then fewer matchers at a time."""
        if death is Death.MEMORY_LIMIT and worker.limits.memory < _LARGEST.memory:
            entry.least_memory = min(2 * worker.limits.memory, _LARGEST.memory)
        elif death is Death.MEMORY_LIMIT and worker.matchers_ever > 1:
            entry.least_memory, entry.max_open = _LARGEST.memory, max(1, open_count // 2)
        elif culprit:
            self._fail([culprit], _too_complex(death))
        else:
            self._count_loss(entry)

    def _count_loss(self, entry: _Entry) -> None:
        entry.losses += bool(entry.matchers)
        if entry.losses == _MAX_LOSSES:
            entry.losses = 0
            self._fail(entry.matchers, _UNAVAILABLE)

    async def _fail_while_down(self) -> NoReturn:
        beats = 0
        while True:
            await asyncio.sleep(BEAT_SECONDS)
            beats = 0 if self._process.is_up else beats + 1
            if beats * BEAT_SECONDS >= _DOWN_SECONDS:
                self._fail(self._waiting, _UNAVAILABLE)
                self.on_results()

    def _fail(self, matchers: Iterable[Matcher], failure: Failure) -> None:
        for matcher in list(matchers):
            if matcher.is_asking:  # an earlier one's callback may have closed it
                self.close(matcher)
                matcher.on_result(failure)


def _trial_order(matcher: Matcher) -> float:
    """Short grammars go first, but a long one is passed only for a while."""
    return matcher.request.turn + len(matcher.entry.grammar.source) * _TRIAL_DELAY_PER_BYTE


def _last_use(worker: _Worker) -> float:
    return max((entry.used_at for entry in worker.entries.values()), default=-1)


def _shared_bytes(entries: list[_Entry]) -> int:
    return sum(entry.shared_bytes or 0 for entry in entries)


def _with_headroom(size: int) -> int:
    return min(size + size // 8 + 2 * _HEADROOM_BYTES, _LARGEST.memory)


def _too_complex(death: Death) -> Failure:
    is_time = death is Death.TIME_LIMIT
    limit = f"{_LARGEST.seconds:g} seconds" if is_time else format_size(_LARGEST.memory)
    return Failure(f"it is too complex, and takes more than {limit}")
