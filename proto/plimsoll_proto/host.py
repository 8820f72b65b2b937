"""The memory and CPUs that this machine, or this container, lets Plimsoll use."""

import contextlib
import ctypes
import os
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from plimsoll_proto.cgroups import Cgroup, is_dedicated
from plimsoll_proto.process_memory import read_figures

# cgroup v1 reports "unlimited" as a number near 2**63.
_UNLIMITED = 2**60


@dataclass(frozen=True)
class MemoryLimit:
    bytes: int
    source: str
    # False if the memory is not reserved for us: it is only free now, or others share the limit.
    is_granted: bool = True


@dataclass(frozen=True)
class _CgroupLimit:
    chain: list[Cgroup]  # from this process's own cgroup up to the one that has the limit
    bytes: int
    used: int

    @property
    def room(self) -> int:
        return self.bytes - self.used


def cpu_time(pid: int) -> int:
    """The process's CPU time in nanoseconds, or 0 if it has gone. /proc's figure is too coarse."""
    clock = ctypes.c_int()
    with contextlib.suppress(OSError):
        if ctypes.CDLL(None).clock_getcpuclockid(pid, ctypes.byref(clock)) == 0:
            return time.clock_gettime_ns(clock.value)
    return 0


def trim_heap() -> None:
    """Give freed memory back to the kernel, so that what is measured is what is in use."""
    with contextlib.suppress(AttributeError):  # only glibc has it
        ctypes.CDLL(None).malloc_trim(0)


class Host:
    def __init__(self, root: Path = Path("/")) -> None:
        self._root = root

    def memory_limit(self, requested: int | None, ours: int) -> MemoryLimit:
        """The smallest of `requested`, the room in each cgroup, and free memory.

        `ours` is what Plimsoll's processes already use. It is added back to the last two.
        """
        ceilings = [] if requested is None else [(requested, "--memory-limit")]
        dedicated: list[int] = []
        shared: list[int] = []
        for limit in self._cgroup_limits():
            is_mostly_taken = limit.used - ours > limit.bytes // 2
            is_ours = is_dedicated(limit.chain, self._root / "proc", is_mostly_taken)
            (dedicated if is_ours else shared).append(limit.bytes)
            ceilings.append((limit.room + ours, "the cgroup" if is_ours else "a shared cgroup"))
        ceilings.append((self._free() + ours, "free memory"))
        # A container's limit sets nothing aside if it is larger than a shared limit above it.
        has_own_limit = bool(dedicated) and min(dedicated) <= min(shared, default=_UNLIMITED)
        size, source = min(ceilings, key=lambda ceiling: ceiling[0])
        return MemoryLimit(size, source, is_granted=requested is not None or has_own_limit)

    def available_memory(self) -> int:
        """How much more could be taken right now without triggering the OOM killer."""
        return min([self._free(), *(limit.room for limit in self._cgroup_limits())])

    def cpu_count(self) -> int:
        """The processors we may run on, or the CPU quota if that is less.

        The quota is rounded down: one thread too many gets them all throttled.
        """
        counts = [len(os.sched_getaffinity(0))]
        for chain in self._cgroups("cpu"):
            folder = chain[-1].folder
            quota = _words(folder / "cpu.max") or (
                _words(folder / "cpu.cfs_quota_us") + _words(folder / "cpu.cfs_period_us")
            )
            if len(quota) == 2 and quota[0].isdigit():
                counts.append(int(quota[0]) // int(quota[1]))
        return max(1, min(counts))

    def _free(self) -> int:
        return read_figures(self._root / "proc/meminfo")["MemAvailable"]

    def _cgroup_limits(self) -> Iterator[_CgroupLimit]:
        for chain in self._cgroups("memory"):
            folder = chain[-1].folder
            for limit_file, usage_file, prefix in (
                ("memory.max", "memory.current", ""),
                ("memory.high", "memory.current", ""),
                ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
            ):
                limit = "".join(_words(folder / limit_file))
                if not limit.isdigit() or int(limit) > _UNLIMITED:
                    continue
                stat = folder / "memory.stat"
                figures = read_figures(stat) if stat.exists() else {}
                # The kernel drops cached files, such as a checkpoint just read, before it kills.
                cached = sum(figures.get(f"{prefix}{a}_file", 0) for a in ("active", "inactive"))
                usage = int("".join(_words(folder / usage_file)) or 0)
                yield _CgroupLimit(chain, int(limit), max(0, usage - cached))

    def _cgroups(self, controller: str) -> Iterator[list[Cgroup]]:
        """This process's cgroup and its ancestors, any of which may carry the limit.

        Each is yielded as a chain: the list of cgroups from this process's own up to it.
        """
        paths = {}
        for line in _lines(self._root / "proc/self/cgroup"):
            _, controllers, path = line.split(":", 2)
            if controller in controllers.split(","):
                paths["cgroup"] = PurePosixPath(path)
            elif not controllers:
                paths["cgroup2"] = PurePosixPath(path)
        for line in _lines(self._root / "proc/self/mountinfo"):
            mount, _, filesystem = line.partition(" - ")
            (kind, *_, options), (mounted, point) = filesystem.split(), mount.split()[3:5]
            if kind not in paths or (kind == "cgroup" and controller not in options.split(",")):
                continue
            # A container's mount often starts at its own cgroup, whose path is the host's.
            is_below = paths[kind].is_relative_to(mounted) and ".." not in paths[kind].parts
            own = paths[kind].relative_to(mounted) if is_below else PurePosixPath()
            chain: list[Cgroup] = []
            for folder in (own, *own.parents):
                name = (mounted / folder).name
                chain = [*chain, Cgroup(self._root / point.lstrip("/") / folder, name)]
                yield chain


def _lines(path: Path) -> list[str]:
    try:
        return path.read_text().splitlines()
    except OSError:
        return []


def _words(path: Path) -> list[str]:
    return " ".join(_lines(path)).split()
