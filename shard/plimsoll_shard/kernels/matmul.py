"""A weight matrix as the torch definitions hold it, and its matmul."""

import torch
import torch.nn.functional as F
from torch import Tensor

from plimsoll_shard.kernels.operation import Kernels
from plimsoll_shard.weights.codes import PackedCodes
from plimsoll_shard.weights.matrix import PIECE_ELEMENTS, FloatMatrix, Matrix, QuantizedMatrix


class DenseMatmul:
    def __init__(self, kernels: Kernels, matrix: FloatMatrix) -> None:
        dtype, device = kernels.dtype, kernels.device
        self.outputs = matrix.rows
        self.weight = torch.empty(matrix.rows, matrix.columns, dtype=dtype, device=device)
        for start, piece in matrix.pieces():
            self.weight[start : start + len(piece)] = piece
        self.bias = None if matrix.bias is None else matrix.bias.to(device, dtype)

    def __call__(self, x: Tensor) -> Tensor:
        return F.linear(x.to(self.weight.dtype), self.weight, self.bias)


class QuantizedMatmul:
    """Keeps the codes packed, and dequantizes a few rows of them at a time."""

    def __init__(self, kernels: Kernels, matrix: QuantizedMatrix) -> None:
        self._dtype, device = kernels.dtype, kernels.device
        self.outputs, self._code = matrix.rows, matrix.layout.code
        self._groups, self._pieces = matrix.groups.to(device), []
        for _, stored in matrix.pieces(PIECE_ELEMENTS):
            piece = stored.to(device)
            codes = piece.codes.unpack()
            if self._code.bits == 4:
                low, high = F.pad(codes, (0, matrix.columns % 2)).unflatten(1, (-1, 2)).unbind(2)
                codes = low | high << 4
            packed = PackedCodes.of_rows(codes, self._code.bits, range(matrix.columns))
            self._pieces.append(piece._replace(codes=packed).to(device))
        self._bias = None if matrix.bias is None else matrix.bias.to(device, self._dtype)

    def __call__(self, x: Tensor) -> Tensor:
        x = x.to(self._dtype)
        weights = (piece.dequantize(self._code, self._groups) for piece in self._pieces)
        result = torch.cat([F.linear(x, weight.to(self._dtype)) for weight in weights], dim=1)
        return result if self._bias is None else result + self._bias


def load_matmul(kernels: Kernels, matrix: Matrix) -> DenseMatmul | QuantizedMatmul:
    if isinstance(matrix, QuantizedMatrix):
        return QuantizedMatmul(kernels, matrix)
    return DenseMatmul(kernels, matrix)
