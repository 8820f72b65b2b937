"""The memory that Plimsoll's processes on this machine really hold."""

import contextlib
import math
import os
import time
from pathlib import Path

from plimsoll_proto.process_memory import process_memory
from plimsoll_router.grammar.masker import Masker

_FRESH_SECONDS = 1


class Footprint:
    def __init__(self, masker: Masker | None) -> None:
        self._masker = masker
        launcher = os.getppid()
        self._others = [launcher, *(_children(launcher) - {os.getpid()})]
        self._bytes, self._read_at = 0, -math.inf

    def bytes(self) -> int:
        if (now := time.monotonic()) - self._read_at >= _FRESH_SECONDS:
            self._bytes, self._read_at = self._read(), now
        return self._bytes

    def _read(self) -> int:
        """Counted as warmup counts. PSS would take the kernel milliseconds for each GiB."""
        others = []
        for pid in [*self._others, *([self._masker.pid] if self._masker else [])]:
            with contextlib.suppress(OSError):
                others.append(process_memory(pid))
        private = sum(memory.anonymous for memory in others)
        # The shards all map the same libraries and the same shared memory.
        shared = (memory.resident - memory.anonymous for memory in others)
        return process_memory().resident + private + max(shared, default=0)


def _children(parent: int) -> set[int]:
    found = set()
    for pid in filter(str.isdigit, os.listdir("/proc")):  # noqa: PTH208
        with contextlib.suppress(OSError):
            _, _, after_name = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")
            if after_name.split()[1:2] == [b"%d" % parent]:
                found.add(int(pid))
    return found
