"""What all layers share on a GPU. A step allocates nothing large, so memory cannot fragment."""

from collections.abc import Callable

import torch
from torch import Tensor

from plimsoll_shard.kernels.cuda.tiles import Gpu


class Buffer:
    """Room for one kind of result. All its users say what they need before the first step."""

    def __init__(self, dtype: torch.dtype, device: torch.device) -> None:
        self._memory = torch.empty(0, dtype=dtype, device=device)
        self._elements = 0

    def reserve(self, elements: int) -> None:
        self._elements = max(self._elements, elements)

    def take(self, rows: int, width: int) -> Tensor:
        if len(self._memory) < self._elements:
            self._memory = self._memory.new_zeros(self._elements)
        return self._memory[: rows * width].view(rows, width)


class Workspace:
    def __init__(
        self,
        gpu: Gpu,
        dtype: torch.dtype,
        device: torch.device,
        max_rows: int,
        sum_over_ranks: Callable[[Tensor], None],
    ) -> None:
        self.gpu, self.dtype, self.device, self.max_rows = gpu, dtype, device, max_rows
        self._sum_over_ranks = sum_over_ranks
        self._buffers: dict[tuple[str, torch.dtype], Buffer] = {}
        self._owed: tuple[Tensor, Tensor] | None = None

    def buffer(self, role: str, elements: int, dtype: torch.dtype | None = None) -> Buffer:
        key = role, dtype or self.dtype
        if key not in self._buffers:
            self._buffers[key] = Buffer(key[1], self.device)
        self._buffers[key].reserve(elements)
        return self._buffers[key]

    def owe(self, residual: Tensor, addition: Tensor) -> None:
        """The next norm adds it, as it has to read the residual anyway."""
        self._sum_over_ranks(addition)
        self._owed = residual, addition

    def collect(self, residual: Tensor) -> Tensor | None:
        """What is owed to this residual, which the caller now has to add."""
        if self._owed is None or self._owed[0] is not residual:
            self.settle()
            return None
        (_, addition), self._owed = self._owed, None
        return addition

    def settle(self) -> None:
        if self._owed is not None:
            (residual, addition), self._owed = self._owed, None
            residual += addition
