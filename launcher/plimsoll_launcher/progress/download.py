"""Measures the download's progress, and tells a slow download from a stuck one.

CPU time alone is no sign of progress: the libraries' timers keep running while a connection hangs.
File sizes alone are not enough either: the libraries write only every 10 MB or more, which can take
minutes on a slow link. So the bytes that each TCP connection has received are read too.
"""

import contextlib
import os
import socket
import struct
import time
from collections import deque
from collections.abc import Iterator
from pathlib import Path

from plimsoll_proto.control import HEARTBEAT_SECONDS, Stage, StartProgress
from plimsoll_proto.host import cpu_time

# More CPU time per tick than this means real work, such as imports or building the tokenizer.
_BUSY_NANOSECONDS = 0.05 * HEARTBEAT_SECONDS * 1e9
# The rate is the mean over this many ticks.
_RATE_TICKS = 20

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
        self._cpu_time = 0
        self._received: dict[int, int] = {}
        self._cached_bytes = 0
        # Bytes received and bytes in the cache before the weights, which are not counted.
        self._received_before = self._cached_before = 0
        self._history: deque[tuple[float, int]] = deque(maxlen=_RATE_TICKS)
        self._is_downloading = False
        self._total: int | None = None

    def count_from_now(self, cache: Path) -> None:
        """Set the baseline, after the small files and before the weights. It reads the disk."""
        self._received = self._received | _bytes_received(self._pid)
        self._received_before = sum(self._received.values())
        self._cached_before = _folder_bytes(cache)
        self.cache = cache

    def begin_download(self, total_bytes: int | None) -> None:
        self._is_downloading, self._total = True, total_bytes
        self._history.clear()
        self._history.append((time.monotonic(), 0))

    def report(self) -> StartProgress:
        """Called once a tick. It uses what `has_advanced` last saw, so it never blocks."""
        if not self._is_downloading:
            return StartProgress(Stage.PREPARE)
        # The network is ahead of the disk, unless the data is compressed or another server is
        # downloading it. It also carries headers and retries, so it can pass the total.
        received = sum(self._received.values()) - self._received_before
        done = max(0, received, self._cached_bytes - self._cached_before)
        now, (then, done_then) = time.monotonic(), self._history[0]
        self._history.append((now, done))
        rate = round(max(0, done - done_then) / max(now - then, HEARTBEAT_SECONDS))
        return StartProgress(Stage.DOWNLOAD, min(done, self._total or done), self._total, rate)

    def has_advanced(self) -> bool:
        """Whether there has been any progress since the last call, one tick ago."""
        busy_time, received = cpu_time(self._pid), _bytes_received(self._pid)
        cached_bytes = _folder_bytes(self.cache) if self.cache else 0
        has_advanced = (
            busy_time - self._cpu_time > _BUSY_NANOSECONDS
            or any(count > self._received.get(inode, 0) for inode, count in received.items())
            or cached_bytes != self._cached_bytes
        )
        self._cpu_time, self._cached_bytes = busy_time, cached_bytes
        self._received = self._received | received  # connections that have closed still count
        return has_advanced


def _folder_bytes(folder: Path) -> int:
    """A symlink counts as its target, once: a finished file may move outside the folder."""
    sizes = {}
    for parent, _, names in os.walk(folder):
        for name in names:
            with contextlib.suppress(OSError):  # a finished file has been renamed
                status = Path(parent, name).stat()
                sizes[status.st_ino] = status.st_size
    return sum(sizes.values())


def _bytes_received(pid: int) -> dict[int, int]:
    """Bytes received on each of the process's TCP connections, by inode. Empty under gVisor."""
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
        kernel.settimeout(HEARTBEAT_SECONDS)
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
