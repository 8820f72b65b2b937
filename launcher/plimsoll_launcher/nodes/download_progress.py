"""Whether the process that fetches the model is getting anywhere, however slowly.

That it runs at all proves nothing: its libraries' timers go on while a connection hangs. And they
write to the disk only every 10 MB or more, which a slow line takes minutes to bring.
"""

import contextlib
import os
import socket
import struct
from collections.abc import Iterator
from pathlib import Path

from plimsoll_proto.control import BEAT_SECONDS
from plimsoll_proto.host import processor_time

# More processor time in a beat than timers take: it is importing, or building the tokenizer.
_BUSY_NANOSECONDS = 0.05 * BEAT_SECONDS * 1e9

# From sock_diag(7), which is how `ss --info` learns the same.
_NETLINK_SOCK_DIAG, _SOCK_DIAG_BY_FAMILY, _DUMP_REQUEST = 4, 20, 0x301
_INET_DIAG_INFO, _ESTABLISHED = 2, 1
_REQUEST = struct.Struct("=IHH8xBBBxI48x")
_HEADER = struct.Struct("=IH10x")  # length and type
_SOCKET = struct.Struct("=68xI")  # inode
_ATTRIBUTE = struct.Struct("=HH")  # length and type
_TCP_INFO = struct.Struct("=128xQ")  # tcpi_bytes_received


class DownloadProgress:
    def __init__(self, pid: int) -> None:
        # The model's folder in the cache, once known. Another server may be the one filling it.
        self.cache: Path | None = None
        self._pid = pid
        self._processor_time = 0
        self._received: dict[int, int] = {}
        self._cached_bytes = 0

    def has_advanced(self) -> bool:
        """Since the last call, a beat ago."""
        time, received = processor_time(self._pid), _bytes_received(self._pid)
        cached_bytes = _folder_bytes(self.cache) if self.cache else 0
        has_advanced = (
            time - self._processor_time > _BUSY_NANOSECONDS
            or any(count > self._received.get(inode, 0) for inode, count in received.items())
            or cached_bytes != self._cached_bytes
        )
        self._processor_time, self._received, self._cached_bytes = time, received, cached_bytes
        return has_advanced


def _folder_bytes(folder: Path) -> int:
    total = 0
    for parent, _, names in os.walk(folder):
        for name in names:
            with contextlib.suppress(OSError):  # a finished file has been renamed
                total += Path(parent, name).lstat().st_size
    return total


def _bytes_received(pid: int) -> dict[int, int]:
    """On each of the process's TCP connections, by inode. Empty where a sandbox does not tell."""
    files, received = set(), {}
    with contextlib.suppress(OSError, struct.error):
        for descriptor in Path(f"/proc/{pid}/fd").iterdir():
            with contextlib.suppress(OSError):  # it has been closed
                files.add(descriptor.readlink().name)
        for family in (socket.AF_INET, socket.AF_INET6):
            for inode, count in _connections(family):
                if f"socket:[{inode}]" in files:
                    received[inode] = count
    return received


def _connections(family: int) -> Iterator[tuple[int, int]]:
    header = _REQUEST.size, _SOCK_DIAG_BY_FAMILY, _DUMP_REQUEST
    query = family, socket.IPPROTO_TCP, 1 << (_INET_DIAG_INFO - 1), 1 << _ESTABLISHED
    with socket.socket(socket.AF_NETLINK, socket.SOCK_DGRAM, _NETLINK_SOCK_DIAG) as kernel:
        kernel.settimeout(BEAT_SECONDS)
        kernel.send(_REQUEST.pack(*header, *query))
        while True:
            for kind, message in _records(kernel.recv(65536), _HEADER):
                if kind != _SOCK_DIAG_BY_FAMILY:  # the end of the list, or an error
                    return
                attributes = dict(_records(message[_SOCKET.size :], _ATTRIBUTE))
                if info := attributes.get(_INET_DIAG_INFO):
                    yield _SOCKET.unpack_from(message)[0], _TCP_INFO.unpack_from(info)[0]


def _records(data: bytes, header: struct.Struct) -> Iterator[tuple[int, bytes]]:
    """Netlink's messages and attributes: a length, a type and a body, padded to four bytes."""
    start = 0
    while start < len(data):
        length, kind = header.unpack_from(data, start)
        yield kind, data[start + header.size : start + length]
        start += (length + 3) & ~3
