"""The wire format of a Channel, and blocking `send` and `receive` for processes without asyncio."""

import pickle
import socket
import struct
from typing import Any

# Each message is its length, followed by its pickle.
LENGTH = struct.Struct("<Q")


def send(end: socket.socket, message: object) -> None:
    data = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
    end.sendall(LENGTH.pack(len(data)) + data)


def receive(end: socket.socket) -> Any:
    """Blocks until a whole message has come. Raises EOFError if the other end has closed."""
    (length,) = LENGTH.unpack(_read(end, LENGTH.size))
    return pickle.loads(_read(end, length))


def _read(end: socket.socket, size: int) -> bytes:
    data = b""
    while len(data) < size:
        if not (more := end.recv(size - len(data), socket.MSG_WAITALL)):
            raise EOFError
        data += more
    return data
