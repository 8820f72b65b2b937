"""Ends every process that a part started, so that the next part finds the GPU's memory free."""

import contextlib
import ctypes
import os
import signal
import time
from collections.abc import Iterator
from pathlib import Path

_PR_SET_CHILD_SUBREAPER = 36
# A process that is stuck inside the GPU's driver does not die even of SIGKILL.
_DYING_SECONDS = 20


@contextlib.contextmanager
def killing_descendants() -> Iterator[None]:
    """On exit, kills what was started inside the block, and waits until it is gone.

    A server's processes each have their own session, so killing a process group would miss them.
    As a subreaper, this process becomes their parent when their own parent dies.
    """
    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    earlier = _children()
    try:
        yield
    finally:
        deadline = time.monotonic() + _DYING_SECONDS
        while (children := _children() - earlier) and time.monotonic() < deadline:
            for pid in children:
                os.kill(pid, signal.SIGKILL)
                os.waitpid(pid, os.WNOHANG)
            time.sleep(0.01)


def _children() -> set[int]:
    children = set()
    for pid in filter(str.isdecimal, os.listdir("/proc")):  # noqa: PTH208
        with contextlib.suppress(OSError, ValueError):  # it has just ended
            _, parent, *_ = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()
            if int(parent) == os.getpid():
                children.add(int(pid))
    return children
