"""Gives the streams that have news their turns, at a pace that leaves the event loop to the shards.

Written all at once, hundreds of streams would keep a step's result waiting for longer than a GPU
takes over the next. A write also costs several times what a token in it does, so after a long
round there is a rest, in which tokens gather. A few streams never rest.
"""

import asyncio
import time
from collections.abc import Callable, Iterable
from itertools import islice, repeat
from typing import Generic, TypeVar

T = TypeVar("T")

# A result and the next plan each take several passes of the loop, and wait for so many in each.
_AT_ONCE = 6
_FEW_STREAMS = 16
_REST_FOR_EACH_SECOND = 2
_LONGEST_REST_SECONDS = 0.008


class Pacer(Generic[T]):
    def __init__(self, take_turn: Callable[[T], bool]) -> None:
        """`take_turn` says whether it was given a stream. Others count for nothing."""
        self._take_turn = take_turn
        self._due: dict[T, None] = {}
        self._is_busy = False
        self._loop = asyncio.get_running_loop()

    def add(self, news: Iterable[T], on_round: Callable[[float], None]) -> None:
        """`on_round` is told how many seconds the next round took."""
        self._due.update(zip(news, repeat(None)))
        self._on_next_round = on_round
        if not self._is_busy:
            self._is_busy = True
            # After the next step's plan has left.
            self._loop.call_soon(self._begin_round)

    def _begin_round(self) -> None:
        self._is_busy = bool(self._due)
        if self._due:
            self._turns, self._due = filter(self._take_turn, self._due), {}
            self._on_round, self._began, self._streams = self._on_next_round, time.monotonic(), 0
            self._go_on()

    def _go_on(self) -> None:
        is_over = False
        try:
            taken = len(list(islice(self._turns, _AT_ONCE)))
            self._streams += taken
            is_over = taken < _AT_ONCE
        finally:
            # This comes after a look at the sockets.
            self._loop.call_soon(self._end_round if is_over else self._go_on)

    def _end_round(self) -> None:
        seconds = time.monotonic() - self._began
        if self._streams:
            self._on_round(seconds)
        if self._streams > _FEW_STREAMS:
            rest = min(seconds * _REST_FOR_EACH_SECOND, _LONGEST_REST_SECONDS)
            self._loop.call_later(rest, self._begin_round)
        else:
            self._begin_round()
