"""Wakes the streams that have news, at a pace that leaves the event loop to the shards.

Woken all at once, hundreds of streams would keep a step's result waiting for longer than a GPU
takes over the next. A write also costs several times what a token in it does, so after a long
round there is a rest, in which tokens gather. A few streams are woken at once, and never rest.
"""

import asyncio
import time
from collections.abc import Callable
from typing import Protocol

_AT_ONCE = 16
_REST_FOR_EACH_SECOND = 2
_LONGEST_REST_SECONDS = 0.012


class Stream(Protocol):
    def wake(self) -> None: ...


class Pacer:
    def __init__(self) -> None:
        self.due: dict[Stream, None] = {}
        self._is_busy = False
        self._loop = asyncio.get_running_loop()

    def start(self, on_round: Callable[[float], None]) -> None:
        """See to what is due. `on_round` is told how many seconds the next round took."""
        self._on_next_round = on_round
        if not self._is_busy:
            self._begin_round()

    def _begin_round(self) -> None:
        self._is_busy = bool(self.due)
        if self.due:
            streams = list(self.due)
            self.due.clear()
            self._on_round = self._on_next_round
            self._wake_some(streams, 0, time.monotonic())

    def _wake_some(self, streams: list[Stream], first: int, began: float) -> None:
        if first < len(streams):
            try:
                for stream in streams[first : first + _AT_ONCE]:
                    stream.wake()
            finally:
                # This comes after their tasks, and after a look at the sockets.
                self._loop.call_soon(self._wake_some, streams, first + _AT_ONCE, began)
            return
        seconds = time.monotonic() - began
        self._on_round(seconds)
        if len(streams) > _AT_ONCE:
            rest = min(seconds * _REST_FOR_EACH_SECOND, _LONGEST_REST_SECONDS)
            self._loop.call_later(rest, self._begin_round)
        else:
            self._begin_round()
