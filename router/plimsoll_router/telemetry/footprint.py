"""The memory that Plimsoll's processes on this machine really hold."""

import contextlib
import math
import os
import time
from collections import defaultdict
from pathlib import Path

from plimsoll_proto.process_memory import ProcessMemory, process_memory
from plimsoll_router.memory import GRAMMAR_FORK_BYTES

_FRESH_SECONDS = 1


class Footprint:
    def __init__(self) -> None:
        self._others: list[int] = []
        self._helpers: list[int] = []  # the grammar process, if there is one
        self._most_others = 0
        self._bytes, self._read_at = 0, -math.inf

    def bytes(self) -> int:
        if (now := time.monotonic()) - self._read_at >= _FRESH_SECONDS:
            self._bytes, self._read_at = self._read(), now
        return self._bytes

    def _read(self) -> int:
        """Counted as warmup counts. PSS would take the kernel milliseconds for each GiB."""
        others = _memory_of(self._others)
        if not others or len(others) < self._most_others:  # the grammar process can be replaced
            children, launcher = _children_by_parent(), os.getppid()
            siblings = [pid for pid in children[launcher] if pid != os.getpid()]
            self._helpers = [pid for sibling in siblings for pid in children[sibling]]
            self._others = [launcher, *siblings, *self._helpers]
            others = _memory_of(self._others)
            self._most_others = max(self._most_others, len(others))
        private = sum(memory.anonymous for memory in others)
        private += sum(map(_forked_bytes, self._helpers))
        # The shards all map the same libraries and the same shared memory.
        shared = (memory.resident - memory.anonymous for memory in others)
        return process_memory().resident + private + max(shared, default=0)


def _memory_of(pids: list[int]) -> list[ProcessMemory]:
    found = []
    for pid in pids:
        with contextlib.suppress(OSError):
            found.append(process_memory(pid))
    return [memory for memory in found if memory.resident]


def _forked_bytes(parent: int) -> int:
    """What the grammar process's workers hold beyond the pages that they share with it."""
    try:
        inherited = process_memory(parent).anonymous
        pids = Path(f"/proc/{parent}/task/{parent}/children").read_text().split()
    except OSError:
        return 0
    workers = _memory_of(list(map(int, pids)))
    return sum(max(0, worker.anonymous - inherited) + GRAMMAR_FORK_BYTES for worker in workers)


def _children_by_parent() -> defaultdict[int, list[int]]:
    children = defaultdict(list)
    for pid in filter(str.isdigit, os.listdir("/proc")):  # noqa: PTH208
        with contextlib.suppress(OSError, IndexError):
            _, _, after_name = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")
            children[int(after_name.split()[1])].append(int(pid))
    return children
