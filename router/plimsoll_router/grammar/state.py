"""The router's record of each grammar, matcher and worker.

It includes every matcher's tokens, so whatever a worker held can be rebuilt in another.
"""

from __future__ import annotations

import sys
import time
from bisect import insort
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from itertools import count

from plimsoll_router import memory
from plimsoll_router.grammar.messages import Compile, Drop, Open, Result, SetLimits
from plimsoll_router.grammar.processes import WorkerProcess
from plimsoll_router.messages import Grammar, ReasoningLimit

# A grammar counts as slow once its masks have exceeded their allowance by this much in total.
CREDIT_SECONDS = 0.05

# Grammars and matchers draw their ids from one counter, and get a new id in each worker.
_ids = count(1)


class Entry:
    """One grammar in the cache. It lives while a request uses it or a worker holds it."""

    def __init__(self, grammar: Grammar) -> None:
        self.grammar = grammar
        # The lowest of the compile levels at which it has not failed.
        self.level = 0
        # Its compiled size. Set only if it is small enough for a shared worker.
        self.shared_bytes: int | None = None
        self.needs_private_worker = False
        # Once a private worker has run out of memory: the lowest limit for the next one, and how
        # many matchers it may hold at a time.
        self.min_memory = 0
        self.max_open = sys.maxsize
        # How many workers in a row died under it, for reasons that were not its fault.
        self.lost_workers = 0
        self.credit = CREDIT_SECONDS
        self.used_at = 0.0

        self.worker: Worker | None = None
        self.id = 0
        self.first_mask: bytes | None = None  # set while it is loaded
        self.matchers: dict[Matcher, None] = {}
        self.open_count = 0  # how many of those the worker holds


class Request:
    """A request's grammars, and its place in the queue for workers."""

    def __init__(self, request_id: int, entries: dict[bytes, Entry], caller: str) -> None:
        self.id, self.entries, self.caller = request_id, entries, caller
        self.queued_at = time.monotonic()
        self.matchers: set[Matcher] = set()

    def pass_backlogs(self, waiting: Iterable[Request]) -> None:
        """Backdate a new request, so that its caller takes turns with those that have more waiting.

        It never passes another caller's first request, so nobody starves.
        """
        times: defaultdict[str, list[float]] = defaultdict(list)
        for other in waiting:
            insort(times[other.caller], other.queued_at)
        own = times.pop(self.caller, [])
        turn = len(own)
        places = [(each[turn] + each[turn + 1]) / 2 for each in times.values() if each[turn + 1 :]]
        self.queued_at = max([min(places, default=self.queued_at), *own[-1:]])


class Matcher:
    """Follows one output through a grammar. The grammar stays loaded until it is closed."""

    def __init__(
        self,
        request: Request,
        entry: Entry,
        tokens: Sequence[int],
        on_result: Callable[[Result], None],
        ending: str | None,
        is_lease: bool,
        reasoning_limit: ReasoningLimit | None = None,
    ) -> None:
        self.request, self.entry, self.tokens, self.on_result = request, entry, tokens, on_result
        self.ending, self.is_lease, self.reasoning_limit = ending, is_lease, reasoning_limit
        self.awaits_result = self.is_urgent = False
        # Its id in the worker, or 0, and how many tokens the worker has been sent.
        self.id = self.sent = 0
        # False while a worker has yet to replay its tokens.
        self.is_caught_up = not tokens
        # How many tokens it had when a mask last failed.
        self.failed_at: int | None = None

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
    def needs_long_compile(self) -> bool:
        """Whether a large grammar has to be compiled before its next mask."""
        return self.entry.first_mask is None and self.entry.level > 0


class Worker:
    """What one worker process holds. The methods change the record and tell the process."""

    process: WorkerProcess

    def __init__(self, limits: SetLimits, is_shared: bool) -> None:
        self.limits, self.is_shared = limits, is_shared
        self.entries: dict[int, Entry] = {}
        self.matchers: dict[int, Matcher] = {}
        self.matchers_opened = 0  # since it was forked
        self.used_bytes = 0
        # The latest `queued_at` among the requests that were admitted to it.
        self.newest_request_at = 0.0
        # Whether it has missed a step's deadline and sent nothing since.
        self.is_late = False

    @property
    def cost(self) -> int:
        return self.limits.memory + memory.GRAMMAR_FORK_BYTES

    @property
    def is_idle(self) -> bool:
        """Requests that are still waiting to be admitted to it do not count."""
        return all(
            each.is_lease and each.awaits_result and each.request.queued_at > self.newest_request_at
            for entry in self.entries.values()
            for each in entry.matchers
        )

    def set_limits(self, limits: SetLimits) -> None:
        self.limits = limits
        self.process.send(limits)

    def compile(self, entry: Entry, request: Request) -> None:
        entry.worker, entry.id = self, next(_ids)
        self.entries[entry.id] = entry
        _, _, syntax, source, outer_bytes = entry.grammar
        self.process.send(Compile(entry.id, request.id, syntax, source, outer_bytes))
        self.process.pending_results += 1

    def open(self, matcher: Matcher) -> None:
        matcher.id, matcher.sent = next(_ids), 0
        self.matchers[matcher.id] = matcher
        self.matchers_opened += 1
        matcher.entry.open_count += 1
        ids = matcher.id, matcher.request.id, matcher.entry.id
        self.process.send(Open(*ids, matcher.ending, matcher.reasoning_limit))

    def advance(self, matcher: Matcher) -> None:
        """Send the matcher's new tokens, and ask for the mask that follows them."""
        tokens = matcher.tokens
        new = (tokens[-1],) if len(tokens) == matcher.sent + 1 else tokens[matcher.sent :]
        matcher.sent = len(tokens)
        self.process.send((matcher.id, new, matcher.is_urgent))
        self.process.pending_results += 1

    def drop(self, matcher: Matcher) -> None:
        del self.matchers[matcher.id]
        self.process.send(Drop(matcher.id))
        self.process.pending_results -= matcher.awaits_result
        matcher.entry.open_count -= 1
        matcher.id = 0
