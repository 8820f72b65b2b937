"""Attributes a device's memory to named terms, by reading it before and after each stage."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Protocol

from plimsoll_proto.host import MemoryLimit


class DeviceMemory(Protocol):
    """All that warmup knows of a device's memory. Figures are the driver's or the kernel's."""

    limit: MemoryLimit
    # True where the ranks, the router and swap space all draw on this one limit.
    is_host: bool

    def used(self) -> int:
        """By this rank."""

    def peak(self) -> int:
        """The highest `used` since `reset_peak`."""

    def reset_peak(self) -> None: ...

    def available(self) -> int:
        """What could be taken at this moment, given what other programs hold."""

    def headroom(self) -> int:
        """Of a device that is not the host: the limit less a recent `used`. Cheap to call."""


class Meter:
    def __init__(self, memory: DeviceMemory) -> None:
        self._memory = memory
        self.terms = Counter(weights=0, scratch=0, graphs=0, collectives=0, runtime=memory.used())

    @contextmanager
    def count(self, term: str) -> Iterator[None]:
        """Add to `term` the memory that the enclosed work leaves in use."""
        before = self._memory.used()
        yield
        self.terms[term] += max(0, self._memory.used() - before)

    def move(self, size: int, source: str, target: str) -> None:
        self.terms[source] -= size
        self.terms[target] += size
