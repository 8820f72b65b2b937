"""Writes to new memory, since a host commits a page only when it is first written to."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import torch
from torch import Tensor

from plimsoll_proto.sizes import MIB

# Free memory is checked each time that this many more bytes are written.
_CHECKED_BYTES = 32 * MIB
_HUGE_PAGE_BYTES = 2 * MIB


def commit(memory: Tensor, threads: int, require_free: Callable[[int], None]) -> None:
    """Fill `memory` with zeros. `require_free` is called first with the size of each piece.

    Nearly all of the time goes on page faults, which threads can take side by side. With one
    thread, the caller's does the work, and so a GPU does it on the current stream.
    """
    if torch.get_num_threads() > 1:  # torch would start that many more for each of ours
        threads = 1
    with ThreadPoolExecutor(threads) as executor:
        for piece in memory.split(_CHECKED_BYTES):
            require_free(len(piece))
            if threads == 1 or len(piece) <= _HUGE_PAGE_BYTES:
                piece.zero_()
            else:
                parts = min(threads, len(piece) // _HUGE_PAGE_BYTES)
                list(executor.map(Tensor.zero_, piece.chunk(parts)))
