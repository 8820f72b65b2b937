"""How a device's memory is read. Importing this does not load torch."""

from typing import Protocol

from plimsoll_proto.host import MemoryLimit
from plimsoll_proto.sizes import MIB


def safety_margin(limit: int) -> int:
    """For what no process is shown as using: page tables, socket buffers, allocators' slack."""
    return 16 * MIB + limit // 100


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
