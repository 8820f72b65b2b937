"""What a worker needs of the C library's heap, where llguidance and Python both allocate."""

import ctypes

from plimsoll_proto.process_memory import process_memory
from plimsoll_proto.sizes import KIB

_LIBC = ctypes.CDLL(None)
_LIBC.sbrk.restype = ctypes.c_void_p


class _MallocInfo(ctypes.Structure):
    """`struct mallinfo`, which every glibc has. Its figures wrap at 4 GiB."""

    _fields_ = (
        ("before", ctypes.c_uint * 4),
        ("hblkhd", ctypes.c_uint),
        ("between", ctypes.c_uint * 2),
        ("uordblks", ctypes.c_uint),
        ("after", ctypes.c_uint * 2),
    )


def allocated_bytes() -> int:
    """Unlike the heap's size, this leaves out what a compilation has freed again."""
    if not hasattr(_LIBC, "mallinfo"):
        return process_memory().data
    _LIBC.mallinfo.restype = _MallocInfo
    info = _LIBC.mallinfo()
    return int(info.uordblks + info.hblkhd)


def fill_holes() -> None:
    """Allocate the heap's free space, without touching its pages.

    The kernel limits only a heap's growth, so each worker could otherwise use that space for free.
    """
    heap_bytes = process_memory().data
    for size in 64 * KIB, 4 * KIB, 256:
        end = _LIBC.sbrk(None)
        for _ in range(heap_bytes // size):
            _LIBC.malloc(size)
            if _LIBC.sbrk(None) != end:
                break
