"""Dense matmuls through cuBLAS, with every kernel that it may choose loaded during warmup.

cuBLAS chooses a kernel for each size of matmul, by rules that it does not publish, and CUDA takes
memory for a kernel at its first launch. So a matmul with more rows than any before it first runs
with each smaller number. Warmup has the largest steps, which leaves no number new to serving.
"""

from collections.abc import Hashable

import torch
from torch import Tensor

# A larger matmul runs as a multiple of this many rows and the rest, so there are few sizes to try.
_MAX_ARBITRARY_ROWS = 2048
# The alignment of its operands, up to this many bytes, also decides which kernels cuBLAS can use.
_ALIGNMENT = 16


class Cublas:
    def __init__(self) -> None:
        self._most_rows: dict[Hashable, int] = {}  # by all else that describes a matmul

    def __call__(self, x: Tensor, weight: Tensor, bias: Tensor | None, out: Tensor) -> None:
        """out = x @ weight.mT + bias. Without a bias, each may be a batch of matrices."""
        rows, operands = x.shape[-2], (x, weight, out) if bias is None else (x, weight, out, bias)
        layouts = [(each.stride(), each.data_ptr() % _ALIGNMENT) for each in operands]
        for fewer in self.untried_rows((weight.shape, weight.dtype, *layouts), rows):
            if fewer < _MAX_ARBITRARY_ROWS or fewer % _MAX_ARBITRARY_ROWS == 0:
                _matmul(x[..., :fewer, :], weight, bias, out[..., :fewer, :])
        split = rows - rows % _MAX_ARBITRARY_ROWS
        if 0 < split < rows:
            _matmul(x[..., :split, :], weight, bias, out[..., :split, :])
            x, out = x[..., split:, :], out[..., split:, :]
        _matmul(x, weight, bias, out)

    def untried_rows(self, matmul: Hashable, rows: int) -> range:
        """The smaller numbers of rows that this kind of matmul has yet to run with."""
        most = self._most_rows.get(matmul, 0)
        self._most_rows[matmul] = max(most, rows)
        return range(most + 1, rows)


def _matmul(x: Tensor, weight: Tensor, bias: Tensor | None, out: Tensor) -> None:
    if bias is not None:
        torch.addmm(bias, x, weight.mT, out=out)
    elif weight.ndim == 2:
        torch.mm(x, weight.mT, out=out)
    else:
        torch.bmm(x, weight.mT, out=out)
