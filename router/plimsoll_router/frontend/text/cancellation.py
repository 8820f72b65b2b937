"""Lets a job on a worker thread stop early once its client has hung up.

A thread cannot be interrupted, so every long loop calls `raise_if_cancelled`.
"""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from plimsoll_router.errors import HungUpError

_cancelled: ContextVar[threading.Event | None] = ContextVar("cancelled", default=None)


@contextmanager
def cancellable(event: threading.Event) -> Iterator[None]:
    """Wraps one job, on the thread that runs it. Any thread may set `event` to cancel the job."""
    token = _cancelled.set(event)
    try:
        yield
    finally:
        _cancelled.reset(token)


def raise_if_cancelled() -> None:
    """Does nothing outside `cancellable`."""
    event = _cancelled.get()
    if event is not None and event.is_set():
        raise HungUpError
