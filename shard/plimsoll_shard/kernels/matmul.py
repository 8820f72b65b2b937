"""A weight matrix as the torch definitions hold it, and its matmul."""

import torch
import torch.nn.functional as F
from torch import Tensor

from plimsoll_shard.kernels.operation import Kernels
from plimsoll_shard.weights.matrix import Matrix, Quantization


class DenseMatmul:
    def __init__(self, kernels: Kernels, matrix: Matrix) -> None:
        dtype, device = kernels.dtype, kernels.device
        self.weight = torch.empty(matrix.rows, matrix.columns, dtype=dtype, device=device)
        for start, piece in matrix.pieces():
            self.weight[start : start + len(piece)] = piece
        self._bias = None if matrix.bias is None else matrix.bias.to(device, dtype)

    def __call__(self, x: Tensor) -> Tensor:
        return F.linear(x.to(self.weight.dtype), self.weight, self._bias)


class QuantizedMatmul:
    """Keeps the codes packed, and dequantizes a few rows of them at a time."""

    def __init__(self, kernels: Kernels, matrix: Matrix, how: Quantization) -> None:
        self._dtype, device = kernels.dtype, kernels.device
        self._groups, self._is_paired = how.groups.to(device), how.bits == 4
        self._pieces = []
        for start, codes in matrix.pieces():
            scales, zeros = how.read_groups(start, start + len(codes))
            if self._is_paired:
                low, high = F.pad(codes, (0, matrix.columns % 2)).chunk(2, dim=1)
                codes = low | high << 4
            self._pieces.append((codes.to(device), scales.to(device), zeros.to(device)))
        self._bias = None if matrix.bias is None else matrix.bias.to(device, self._dtype)

    def __call__(self, x: Tensor) -> Tensor:
        x, groups, parts = x.to(self._dtype), self._groups, []
        for codes, scales, zeros in self._pieces:
            if self._is_paired:
                codes = torch.cat((codes & 15, codes >> 4), dim=1)[:, : len(groups)]
            weight = (codes - zeros[:, groups]) * scales[:, groups]
            parts.append(F.linear(x, weight.to(self._dtype)))
        result = torch.cat(parts, dim=1)
        return result if self._bias is None else result + self._bias


def load_matmul(kernels: Kernels, matrix: Matrix) -> DenseMatmul | QuantizedMatmul:
    if matrix.quantization is None:
        return DenseMatmul(kernels, matrix)
    return QuantizedMatmul(kernels, matrix, matrix.quantization)
