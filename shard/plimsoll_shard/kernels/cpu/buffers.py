"""Memory that is claimed while a model loads, and shared by all of its layers."""

import torch
from torch import Tensor


class Buffer:
    """Room for one kind of result."""

    def __init__(self, max_rows: int, width: int, stride: int, dtype: torch.dtype) -> None:
        self.stride = stride
        self._whole = torch.zeros(max_rows, self.stride, dtype=dtype)[:, :width]
        self._view, self._rows = self._whole, max_rows

    def take(self, rows: int) -> Tensor:
        if rows != self._rows:  # slicing costs more than a small kernel
            self._view, self._rows = self._whole.narrow(0, 0, rows), rows
        return self._view


class Workspace:
    """What a kernel needs only while it runs. It is as large as the most that any has reserved."""

    def __init__(self) -> None:
        self._bytes = torch.empty(0, dtype=torch.uint8)
        self.address = 0

    def reserve(self, size: int) -> None:
        if size > len(self._bytes):
            del self._bytes  # so that the old and the new are never both held
            self._bytes = torch.zeros(size, dtype=torch.uint8)
            self.address = self._bytes.data_ptr()
