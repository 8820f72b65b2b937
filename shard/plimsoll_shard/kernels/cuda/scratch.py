"""Memory that an operation needs only while it runs.

Operations run one after another on one stream, so all use the same memory, which is as large as
the largest of them needs. It grows only as they are built. A step allocates nothing large, so GPU
memory cannot fragment, and the addresses in a CUDA graph stay valid.
"""

import torch
from torch import Tensor

from plimsoll_proto.sizes import round_up

_ALIGNMENT = 256


class ScratchMemory:
    def __init__(self, device: torch.device) -> None:
        self.bytes = torch.empty(0, dtype=torch.uint8, device=device)

    def grow_to(self, size: int) -> None:
        if size > len(self.bytes):
            self.bytes = self.bytes.new_empty(0)  # so that the two never exist together
            self.bytes = self.bytes.new_empty(size)


class ScratchBuffer:
    def __init__(self, memory: ScratchMemory, start: int, stop: int, dtype: torch.dtype) -> None:
        self._memory, self._range, self._dtype = memory, slice(start, stop), dtype

    def view(self, rows: int, width: int) -> Tensor:
        """It holds whatever the previous operation left there."""
        size = rows * width * self._dtype.itemsize
        return self._memory.bytes[self._range][:size].view(self._dtype).view(rows, width)


class Scratch:
    """Hands out the buffers of one operation, which do not overlap each other."""

    def __init__(self, memory: ScratchMemory) -> None:
        self._memory, self.used = memory, 0

    def reserve(self, elements: int, dtype: torch.dtype) -> ScratchBuffer:
        start = self.used
        self.used += round_up(elements * dtype.itemsize, _ALIGNMENT)
        self._memory.grow_to(self.used)
        return ScratchBuffer(self._memory, start, self.used, dtype)
