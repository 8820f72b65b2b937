"""Measures a device's memory before and after each stage, and adds the growth to a named term."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager

from plimsoll_shard.devices.memory import DeviceMemory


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
