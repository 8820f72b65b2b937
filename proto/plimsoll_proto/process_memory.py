"""How much memory a process holds, on Linux and under gVisor.

gVisor's /proc/PID/status has only VmSize, VmRSS and VmData. No other module reads a process's
memory from /proc, so that none depends on a line that may be missing.
"""

import contextlib
import re
import resource
from dataclasses import dataclass
from pathlib import Path

from plimsoll_proto.sizes import KIB


@dataclass(frozen=True)
class ProcessMemory:
    """In bytes."""

    resident: int
    # The part of `resident` that is the process's own: its heap and stacks.
    anonymous: int
    # The part that maps files, such as libraries, which other processes may map too.
    file_backed: int
    address_space: int
    # The private, writable part of `address_space`.
    data: int


def read_figures(path: Path) -> dict[str, int]:
    """Read a kernel file with a name and a number on each line, as bytes where it says kB."""
    figures = {}
    for line in path.read_text(errors="replace").splitlines():
        match line.split():
            case [name, number, *unit] if number.isdigit():
                figures[name.rstrip(":")] = int(number) * (KIB if unit == ["kB"] else 1)
    return figures


def process_memory(pid: int | str = "self", proc: Path = Path("/proc")) -> ProcessMemory:
    """Raises OSError if the process has gone, or if permission is denied."""
    folder = proc / str(pid)
    status = read_figures(folder / "status")
    if "VmRSS" not in status:  # a zombie or a kernel thread, which has no memory
        return ProcessMemory(0, 0, 0, 0, 0)
    resident = status["VmRSS"]
    if "RssAnon" in status:
        anonymous, file_backed = status["RssAnon"], status["RssFile"]
    else:
        sizes = re.findall(rb"\nAnonymous: +(\d+) kB", (folder / "smaps").read_bytes())
        anonymous = sum(map(int, sizes)) * KIB
        file_backed = max(0, resident - anonymous)
    return ProcessMemory(resident, anonymous, file_backed, status["VmSize"], status["VmData"])


def limit_growth(size: int, since: ProcessMemory | None = None) -> None:
    """Have the kernel refuse to give this process more than `size` bytes beyond what it has.

    With `since`, beyond what it had then. A later call replaces the limit.
    """
    base = since or process_memory()
    # The data limit also covers address space that malloc has already reserved. gVisor applies it
    # to brk but not to mmap, so the address-space limit is set too.
    for kind, used in (resource.RLIMIT_DATA, base.data), (resource.RLIMIT_AS, base.address_space):
        _, hard = resource.getrlimit(kind)
        soft = used + size if hard == resource.RLIM_INFINITY else min(used + size, hard)
        resource.setrlimit(kind, (soft, hard))


class PeakMeter:
    """Measures this process's peak resident memory during each of several runs.

    gVisor cannot reset the peak: it keeps one for the process's whole life. A run that raises that
    peak is measured exactly. Any other run is assumed to grow by as much as the run before it did.
    Otherwise one run with too large a pool would make every smaller pool look too large as well.
    """

    def __init__(self) -> None:
        self._resident_at_start = self._peak_at_start = 0
        self._is_reset = False
        self._climb: int | None = None

    def start_run(self) -> None:
        self._is_reset = False
        with contextlib.suppress(OSError):
            Path("/proc/self/clear_refs").write_text("5")
            self._is_reset = True
        self._resident_at_start, self._peak_at_start = process_memory().resident, _kernel_peak()

    def peak(self) -> int:
        peak = _kernel_peak()
        if self._is_reset or peak > self._peak_at_start or self._climb is None:
            self._climb = peak - self._resident_at_start
            return peak
        return min(peak, max(process_memory().resident, self._resident_at_start + self._climb))


def _kernel_peak() -> int:
    # getrusage comes second because Linux carries its figure over from the parent process.
    peak = read_figures(Path("/proc/self/status")).get("VmHWM")
    return peak or resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * KIB
