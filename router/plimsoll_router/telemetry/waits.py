"""How long each request waits, and for what.

A request waits while none of its sequences is running, or while one lacks its grammar mask. Nobody
walks the queue to say why: the router reports what holds up its head, and the whole queue is taken
to be waiting for that.
"""

import time
from collections import OrderedDict
from collections.abc import Iterator
from enum import Enum, auto

from plimsoll_router.messages import Wait
from plimsoll_router.telemetry.record import RequestRecord
from plimsoll_router.telemetry.series import several

_PRIORITIES = "normal", "low"


class State(Enum):
    QUEUED = auto()
    RUNNING = auto()


class WaitMetrics:
    def __init__(self) -> None:
        self._bottleneck, self._since = Wait.PREFILL, time.monotonic()
        self._held_up = dict.fromkeys(Wait, 0.0)  # the queue, until `_since`
        # By priority: when each waiting request began to wait, oldest first.
        self.waiting = {name: OrderedDict[RequestWaits, float]() for name in _PRIORITIES}
        self.abandoned = dict.fromkeys(_PRIORITIES, 0)
        self.seconds = {reason.value: 0.0 for reason in Wait}

    def set_bottleneck(self, bottleneck: Wait) -> None:
        now = time.monotonic()
        self._held_up, self._bottleneck, self._since = self.held_up(now), bottleneck, now

    def held_up(self, now: float) -> dict[Wait, float]:
        """For how many seconds each reason has held up the queue, since the server started."""
        total = self._held_up[self._bottleneck] + now - self._since
        return self._held_up | {self._bottleneck: total}

    def series(self) -> Iterator[bytes]:
        now = time.monotonic()
        ages = {name: now - next(iter(each.values()), now) for name, each in self.waiting.items()}
        help_ = "How long the oldest waiting request has been waiting"
        yield several("gauge", "plimsoll_oldest_waiting_request_seconds", help_, "priority", ages)
        help_ = "Requests whose client left before their first token"
        yield several("counter", "plimsoll_abandoned_requests", help_, "priority", self.abandoned)
        help_ = "Time for which requests that ended had waited"
        yield several("counter", "plimsoll_wait_seconds", help_, "reason", self.seconds)


class RequestWaits:
    """Adds one request's waits to its record, and keeps the gauges."""

    __slots__ = "_held_up", "_metrics", "_priority", "_record", "_since", "_state"

    def __init__(self, metrics: WaitMetrics, record: RequestRecord, priority: int) -> None:
        self._metrics, self._record, self._priority = metrics, record, _PRIORITIES[priority > 0]
        self._state: State | Wait | None = None
        self._since = 0.0
        self._held_up: dict[Wait, float] = {}

    def enter(self, state: State | Wait | None, at: float | None = None) -> None:
        """None is the end. `at` is when the last wait ended, if that is known to be before now."""
        before, now = self._state, time.monotonic()
        if state is before:
            return
        waits, usage = self._record.waits, self._record.usage
        if before is State.QUEUED:
            for reason, seconds in self._metrics.held_up(now).items():
                if seconds > self._held_up[reason]:
                    waits[reason] = waits.get(reason, 0) + seconds - self._held_up[reason]
        elif isinstance(before, Wait):
            waits[before] = waits.get(before, 0) + max(0, (at or now) - self._since)
        self._state, self._since = state, now
        self._held_up = self._metrics.held_up(now) if state is State.QUEUED else {}

        usage.requests_running += (state is State.RUNNING) - (before is State.RUNNING)
        usage.requests_waiting += _is_kept_waiting(state) - _is_kept_waiting(before)
        if _is_kept_waiting(state):
            self._metrics.waiting[self._priority].setdefault(self, now)
        else:
            self._metrics.waiting[self._priority].pop(self, None)

    def close(self, is_abandoned: bool) -> None:
        self.enter(None)
        self._metrics.abandoned[self._priority] += is_abandoned
        for reason, seconds in self._record.waits.items():
            self._metrics.seconds[reason.value] += seconds
            self._record.usage.wait_seconds += seconds


def _is_kept_waiting(state: State | Wait | None) -> bool:
    """A client that does not read its output must not set off an alert."""
    return state not in (None, State.RUNNING, Wait.OUTPUT)
