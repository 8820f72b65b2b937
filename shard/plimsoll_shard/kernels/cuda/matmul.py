"""Products with a bank of weights: through cuBLAS where it can do them, else through Triton."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from triton import cdiv, next_power_of_2

from plimsoll_shard.kernels.cuda import matmul_kernels as kernels
from plimsoll_shard.kernels.cuda.packing import pack
from plimsoll_shard.kernels.cuda.workspace import Workspace
from plimsoll_shard.weights.matrix import Matrix

_EXPANDED_ELEMENTS = 2**25
_EXPANDED_TILE = 32
_PIECE = 1024


class Routes(NamedTuple):
    """Which rows go through which matrix of a bank."""

    counts: Tensor
    members: Tensor  # for each matrix, a list of its rows, with room for all
    row_matrices: Tensor


class Product:
    def __init__(
        self, workspace: Workspace, matrices: Sequence[Sequence[Matrix]], max_rows: int
    ) -> None:
        self._gpu = workspace.gpu
        self._bank = bank = pack(matrices, workspace.dtype, workspace.device)
        self.outputs = bank.weights.shape[1]
        self._groups = 0 if bank.scaling is None else bank.scaling.shape[1]
        needs_order = bank.orders is not None
        self._reordered = workspace.buffer("reordered", needs_order * max_rows * bank.depth)
        # Whole tiles keep each part of the result aligned, which cuBLAS is much quicker for.
        lines = _EXPANDED_ELEMENTS // bank.depth // _EXPANDED_TILE * _EXPANDED_TILE
        self._lines = min(self.outputs, lines)
        may_expand = bool(bank.bits) and len(matrices) == 1
        self._expanded = workspace.buffer("expanded", may_expand * self._lines * bank.depth)

    @property
    def weight(self) -> Tensor:
        return self._bank.weights[0]

    def __call__(self, activations: Tensor, out: Tensor, routes: Routes | None = None) -> Tensor:
        """With routes, `out` may have several rows for each row of activations."""
        bank = self._bank
        if bank.orders is not None:
            activations = self._reorder(activations, len(out), routes)
        if routes is None and not bank.bits:
            _cublas(activations, self.weight, bank.bias, out)
        elif routes is None and len(out) >= self._gpu.rows_worth_expanding(out.dtype):
            self._expand_and_multiply(activations, out)
        else:
            self._multiply(activations, out, routes)
        return out

    def _reorder(self, activations: Tensor, rows: int, routes: Routes | None) -> Tensor:
        bank = self._bank
        out = self._reordered.take(rows, bank.depth)
        kernels.reorder[rows, cdiv(bank.depth, _PIECE)](
            activations,
            bank.orders,
            routes and routes.row_matrices,
            out,
            activations.shape[1],
            bank.depth,
            rows // len(activations),
            _PIECE,
        )
        return out

    def _multiply(self, activations: Tensor, out: Tensor, routes: Routes | None) -> None:
        bank, rows = self._bank, len(out)
        matrices = len(bank.weights)
        tile = self._gpu.product_tile(cdiv(rows, matrices), out.dtype)
        # However the rows are routed, a matrix that has any wastes less than one tile.
        in_use = min(matrices, rows)
        tiles = in_use + (rows - in_use) // tile.rows
        kernels.multiply[tiles, cdiv(self.outputs, tile.columns)](
            activations,
            rows,
            routes and routes.counts,
            routes and routes.members,
            bank.weights,
            bank.scaling,
            bank.run_groups,
            bank.bias,
            out,
            self.outputs,
            bank.depth,
            self._groups,
            bank.bits,
            bank.run,
            matrices,
            next_power_of_2(matrices),
            routes.members.shape[1] if routes else 0,
            rows // len(activations),
            tile.rows,
            tile.columns,
            tile.stages,
            num_warps=tile.warps,
        )

    def _expand_and_multiply(self, activations: Tensor, out: Tensor) -> None:
        bank = self._bank
        for first in range(0, self.outputs, self._lines):
            stop = min(first + self._lines, self.outputs)
            weight = self._expanded.take(stop - first, bank.depth)
            kernels.expand[bank.depth // bank.run, cdiv(stop - first, _EXPANDED_TILE)](
                bank.weights,
                bank.scaling,
                bank.run_groups,
                weight,
                first,
                stop,
                self.outputs,
                bank.depth,
                self._groups,
                bank.bits,
                bank.run,
                _EXPANDED_TILE,
            )
            bias = None if bank.bias is None else bank.bias[first:stop]
            _cublas(activations, weight, bias, out[:, first:stop])


def _cublas(activations: Tensor, weight: Tensor, bias: Tensor | None, out: Tensor) -> None:
    if bias is None:
        torch.mm(activations, weight.T, out=out)
    else:
        torch.addmm(bias, activations, weight.T, out=out)
