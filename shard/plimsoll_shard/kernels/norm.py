"""RMS norm, alone, across shards, and fused with the addition to the residual stream."""

import torch.nn.functional as F
from torch import Tensor

from plimsoll_shard.kernels.operation import Kernels, Operation


class RmsNorm(Operation):
    name = "RMS norm"

    def __init__(self, kernels: Kernels, weight: Tensor, epsilon: float, groups: int = 1) -> None:
        """A row is so many equal groups, such as heads, each normalised on its own."""
        self._weight, self._epsilon, self._groups = weight.to(kernels.device), epsilon, groups

    def __call__(self, x: Tensor, out: Tensor) -> None:
        """`x` is float32 or has the output dtype. `out` is `x`, or has the activation dtype."""
        groups = x.float().unflatten(1, (self._groups, -1))
        out.copy_(F.rms_norm(groups, groups.shape[2:], eps=self._epsilon).flatten(1) * self._weight)


class SplitRmsNorm(Operation):
    """The RMS norm of rows of which each rank has a part. An all-reduce joins its two steps."""

    name = "RMS norm across shards"

    def __init__(self, kernels: Kernels, weight: Tensor, epsilon: float, size: int) -> None:
        """`size` is a whole row's, times the number of ranks that have this same part of it."""
        self._weight, self._epsilon, self._size = weight.to(kernels.device), epsilon, size

    def mean_square(self, x: Tensor, out: Tensor) -> None:
        """Write this rank's share of each row's mean square to the float32 column `out`."""
        out.copy_(x.float().square().sum(dim=1, keepdim=True) / self._size)

    def __call__(self, x: Tensor, mean_squares: Tensor, out: Tensor) -> None:
        out.copy_(x * (mean_squares + self._epsilon).rsqrt() * self._weight)


class AddRmsNorm(Operation):
    """residual += x; out = norm(residual)"""

    name = "add and RMS norm"

    def __init__(self, kernels: Kernels, weight: Tensor, epsilon: float) -> None:
        self._norm = RmsNorm(kernels, weight, epsilon)

    def __call__(self, residual: Tensor, x: Tensor, out: Tensor) -> None:
        """`residual` is float32, `x` has the output dtype, and `out` the activation dtype."""
        self._norm(residual.add_(x), out)
