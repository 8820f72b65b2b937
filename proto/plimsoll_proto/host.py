"""What this machine, or the container on it, really allows: memory and processors."""

import contextlib
import ctypes
import os
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

# cgroup v1 has no word for "unlimited", only a number near 2**63.
_UNLIMITED = 2**60


@dataclass(frozen=True)
class MemoryLimit:
    bytes: int
    source: str
    # False when nobody set the memory aside for us: it is merely free.
    is_granted: bool = True


def read_figures(path: Path) -> dict[str, int]:
    """Read a kernel file with a name and a number on each line, as bytes where it says kB."""
    figures = {}
    for line in path.read_text().splitlines():
        match line.split():
            case [name, number, *unit] if number.isdigit():
                figures[name.rstrip(":")] = int(number) * (1024 if unit == ["kB"] else 1)
    return figures


def process_memory(pid: int | str = "self") -> dict[str, int]:
    return read_figures(Path(f"/proc/{pid}/status"))


def processor_time(pid: int) -> int:
    """Nanoseconds that all its threads have run, or 0 once it is gone. /proc has only ticks."""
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
        """The least of what was asked for, the cgroup's room and free memory.

        `ours` is what Plimsoll's processes already hold, which the other two count as taken.
        """
        limits = [] if requested is None else [MemoryLimit(requested, "--memory-limit")]
        limits += [MemoryLimit(room + ours, "the cgroup") for room in self._cgroup_room()]
        free = MemoryLimit(self._free() + ours, "free memory", is_granted=bool(limits))
        return min([*limits, free], key=lambda limit: limit.bytes)

    def available_memory(self) -> int:
        """How much more could be taken right now without waking the out-of-memory killer."""
        return min([self._free(), *self._cgroup_room()])

    def cpu_count(self) -> int:
        """The processors we may run on, or the CPU quota if that is less.

        The quota is rounded down: one thread too many gets them all throttled.
        """
        counts = [len(os.sched_getaffinity(0))]
        for folder in self._cgroup_folders("cpu"):
            quota = _words(folder / "cpu.max") or (
                _words(folder / "cpu.cfs_quota_us") + _words(folder / "cpu.cfs_period_us")
            )
            if len(quota) == 2 and quota[0].isdigit():
                counts.append(int(quota[0]) // int(quota[1]))
        return max(1, min(counts))

    def _free(self) -> int:
        return read_figures(self._root / "proc/meminfo")["MemAvailable"]

    def _cgroup_room(self) -> Iterator[int]:
        for folder in self._cgroup_folders("memory"):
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
                yield int(limit) - max(0, usage - cached)

    def _cgroup_folders(self, controller: str) -> Iterator[Path]:
        """This process's cgroup and its ancestors, any of which may carry the limit."""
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
            for folder in (own, *own.parents):
                yield self._root / point.lstrip("/") / folder


def _lines(path: Path) -> list[str]:
    try:
        return path.read_text().splitlines()
    except OSError:
        return []


def _words(path: Path) -> list[str]:
    return " ".join(_lines(path)).split()
