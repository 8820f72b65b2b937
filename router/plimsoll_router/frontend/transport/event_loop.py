"""uvloop, with a guard against a stall in gRPC.

gRPC's polling thread writes a byte to a socket for each event. Its reader handles all events, but
takes one byte in each turn of the loop. So on a busy loop the socket fills up, and then the thread
sleeps for some 200 turns, and every step and gRPC call with it.
"""

import asyncio
import socket
from collections.abc import Callable
from functools import partial
from typing import Any

import uvloop

_MOST_BYTES = 4096


class EventLoop(uvloop.Loop):
    def add_reader(self, fd: Any, callback: Callable[..., Any], *args: Any) -> None:  # type: ignore[override]
        if "PollerCompletionQueue" in repr(callback) and isinstance(fd, socket.socket):
            callback = partial(_after_backlog, fd, callback)
        super().add_reader(fd, callback, *args)


def _after_backlog(wakeups: socket.socket, handle_events: Callable[[], None]) -> None:
    if backlog := len(wakeups.recv(_MOST_BYTES, socket.MSG_PEEK)) - 1:
        wakeups.recv(backlog)
    handle_events()


def new_event_loop() -> asyncio.AbstractEventLoop:
    return EventLoop()
