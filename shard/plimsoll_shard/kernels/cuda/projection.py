"""Matrices that have the same input, as one matmul wherever their formats allow."""

from collections.abc import Sequence
from copy import copy
from itertools import groupby
from typing import TYPE_CHECKING

from torch import Tensor

from plimsoll_shard.kernels.cuda.matmul import ExpertRows, Matmul
from plimsoll_shard.kernels.cuda.scratch import Scratch
from plimsoll_shard.weights.matrix import Matrix, fuse, layout_of

if TYPE_CHECKING:
    from plimsoll_shard.kernels.cuda.kernels import CudaKernels


class Projection:
    def __init__(
        self,
        kernels: "CudaKernels",
        scratch: Scratch,
        experts: Sequence[Sequence[Matrix]],
        max_rows: int,
    ) -> None:
        """For each expert, the matrices whose outputs follow each other. A dense layer has one."""
        self.outputs = sum(matrix.rows for matrix in experts[0])
        self._parts: list[tuple[range, slice, Matmul]] = []
        # The matmuls run one after another, so their buffers may overlap.
        before, own = copy(scratch), range(0)
        for _, group in groupby(map(fuse, experts), lambda x: [(m.rows, layout_of(m)) for m in x]):
            alike, first = list(group), 0
            own = range(own.stop, own.stop + len(alike))
            for matrices in zip(*alike, strict=True):
                matmul = Matmul(kernels, shared := copy(before), matrices, max_rows)
                scratch.used = max(scratch.used, shared.used)
                self._parts.append((own, slice(first, first + matmul.outputs), matmul))
                first += matmul.outputs

    @property
    def rounds_inputs(self) -> bool:
        return any(matmul.rounds_inputs for _, _, matmul in self._parts)

    def result(self, x: Tensor, buffer: Tensor) -> Tensor:
        """As `Matmul.result`."""
        if len(self._parts) == 1:
            return self._parts[0][2].result(x, buffer)
        self(x, buffer)
        return buffer

    def __call__(self, x: Tensor, out: Tensor, rows: ExpertRows | None = None) -> None:
        for experts, columns, matmul in self._parts:
            matmul(x, out[:, columns], rows and rows.of(experts))
