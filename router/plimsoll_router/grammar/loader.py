"""Decides which worker compiles and holds each grammar.

A new grammar is first compiled alone in a trial worker, under the smallest limits. If it fits
them, it moves to a shared worker. Any other grammar gets a private worker, as does one whose masks
turn out to be slow.
"""

import logging
import sys
import time
from collections.abc import Callable, Iterable
from operator import attrgetter

from plimsoll_proto.sizes import format_size
from plimsoll_router.grammar.messages import Compiled
from plimsoll_router.grammar.pool import COMPILE_LEVELS, WorkerPool
from plimsoll_router.grammar.state import Entry, Matcher, Request, Worker

log = logging.getLogger(__name__)

# For its trial, a grammar of 20 KB queues as if it had arrived a second later.
_TRIAL_DELAY_PER_BYTE = 50e-6


class Loader:
    def __init__(self, pool: WorkerPool, unload: Callable[[Entry], None]) -> None:
        self._pool, self._unload = pool, unload
        # One worker at a time for each level, so a cheap grammar never queues behind a costly one.
        self._compiling: list[Worker | None] = [None] * len(COMPILE_LEVELS)
        # The smallest grammar that no shared worker had room for in this pass.
        self._refused_bytes = sys.maxsize

    def begin_pass(self) -> None:
        """Call it before each pass over the waiting requests, which goes from oldest to newest."""
        self._refused_bytes = sys.maxsize
        self._pool.begin_pass()

    def compile_level(self, worker: Worker) -> int | None:
        """None unless it is a trial or private worker that is still compiling."""
        return self._compiling.index(worker) if worker in self._compiling else None

    def start_trial(self, untried: list[Matcher]) -> None:
        """Try the grammar of one of these matchers, unless a trial is running."""
        if untried and not self._compiling[0]:
            first = min(untried, key=_trial_order)
            worker = self._compiling[0] = self._pool.fork_trial()
            worker.compile(first.entry, first.request)

    def load(self, entry: Entry, request: Request) -> None:
        """Start to compile a grammar that has had its trial, if there is room for it now."""
        if entry.level == 0 and not entry.needs_private_worker:
            self._load_shared(entry, request)
        else:
            self._load_private(entry, request)

    def on_compiled(self, worker: Worker, entry: Entry, result: Compiled, used_bytes: int) -> None:
        if worker is self._compiling[0]:
            # The router keeps the source too. The first mask is in the worker's figure.
            entry.shared_bytes = result.size + sys.getsizeof(entry.grammar.source)
            self._unload(entry)
            return
        entry.first_mask = result.first_mask
        where = "a shared" if worker.is_shared else "a private"
        log.debug(f"Loaded a grammar of {format_size(result.size)} in {where} worker.")
        if not worker.is_shared:
            self.free_level(worker)
            self._pool.shrink(worker, used_bytes, entry.min_memory)

    def free_level(self, worker: Worker) -> None:
        self._compiling = [None if each is worker else each for each in self._compiling]

    def _load_shared(self, entry: Entry, request: Request) -> None:
        """Compiled grammars may take half of a shared worker. The rest is for their matchers."""
        if (size := _shared_bytes([entry])) >= self._refused_bytes:
            return
        for worker in self._pool.shared_workers():
            idle = [e for e in worker.entries.values() if e.first_mask and not e.matchers]
            excess = size + _shared_bytes(worker.entries.values()) - worker.limits.memory // 2
            if excess <= _shared_bytes(idle) and self._pool.admit(worker, request):
                worker.compile(entry, request)
                for each in sorted(idle, key=attrgetter("used_at")):
                    if excess > 0:
                        excess -= _shared_bytes([each])
                        self._unload(each)
                return
        if another := self._pool.fork_shared(request):
            another.compile(entry, request)
        else:
            self._refused_bytes = size

    def _load_private(self, entry: Entry, request: Request) -> None:
        level = max(entry.level, 1)
        limits = COMPILE_LEVELS[level]
        limits = limits._replace(memory=max(limits.memory, entry.min_memory))
        if not self._compiling[level] and (worker := self._pool.fork_private(limits, request)):
            self._compiling[level] = worker
            worker.compile(entry, request)
            if len(request.entries) > 1:  # its next grammar queues behind other requests
                request.queued_at = worker.newest_request_at = time.monotonic()


def _trial_order(matcher: Matcher) -> float:
    """Short grammars go first, but a long one is overtaken only for a while."""
    return matcher.request.queued_at + len(matcher.entry.grammar.source) * _TRIAL_DELAY_PER_BYTE


def _shared_bytes(entries: Iterable[Entry]) -> int:
    return sum(entry.shared_bytes or 0 for entry in entries)
