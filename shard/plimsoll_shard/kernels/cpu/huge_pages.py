"""Host memory straight from the kernel, so that it comes in huge pages and goes back when freed."""

import contextlib
import mmap

import torch
from torch import Tensor

from plimsoll_proto.sizes import format_size


def map_pages(size: int) -> Tensor:
    """Bytes that read as zero, and take no memory until they are written."""
    if size == 0:
        return torch.empty(0, dtype=torch.uint8)
    try:
        pages = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    except OSError as error:
        raise MemoryError(f"the kernel refused {format_size(size)}") from error
    with contextlib.suppress(OSError):  # a kernel without transparent huge pages
        pages.madvise(mmap.MADV_HUGEPAGE)
    return torch.frombuffer(pages, dtype=torch.uint8)
