"""uvloop, changed so that a local socket's reader is called until it has caught up.

Threads wake an event loop by writing a byte to a socket pair for each event, and gRPC's reader
takes only one byte in a call. If it were called once in each turn of a busy loop, the socket would
fill up. gRPC's thread would then sleep for some 200 turns, and every gRPC stream and probe with it.
Calling a reader while its socket has data is within `add_reader`'s contract, whoever's it is.
"""

import asyncio
import fcntl
import socket
import termios
from array import array
from collections.abc import Callable
from functools import partial
from typing import Any

import uvloop


class _EventLoop(uvloop.Loop):
    def __init__(self) -> None:
        super().__init__()
        self._local_readers: dict[socket.socket, Callable[[], object]] = {}

    def add_reader(self, fd: Any, callback: Callable[..., Any], *args: Any) -> None:  # type: ignore[override]
        if isinstance(fd, socket.socket) and fd.family == socket.AF_UNIX:
            self._local_readers[fd] = reader = partial(callback, *args)
            super().add_reader(fd, self._catch_up, fd, reader)
        else:
            super().add_reader(fd, callback, *args)

    def remove_reader(self, fd: Any) -> Any:
        self._local_readers.pop(fd, None)
        return super().remove_reader(fd)

    def _catch_up(self, sock: socket.socket, reader: Callable[[], object]) -> None:
        reader()
        # What arrives meanwhile waits for the next turn, so that this always ends.
        for _ in range(_unread_bytes(sock)):
            if self._local_readers.get(sock) is not reader or not _unread_bytes(sock):
                break
            reader()


def _unread_bytes(sock: socket.socket) -> int:
    count = array("i", [0])
    try:
        fcntl.ioctl(sock, termios.FIONREAD, count)
    except (OSError, ValueError):  # it is a listener, or the reader has closed it
        return 0
    return count[0]


def new_event_loop() -> asyncio.AbstractEventLoop:
    return _EventLoop()
