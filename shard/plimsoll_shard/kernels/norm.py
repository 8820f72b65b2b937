"""RMS norm, alone and fused with the addition to the residual stream."""

import torch.nn.functional as F
from torch import Tensor

from plimsoll_shard.kernels.operation import Kernels, Operation


class RmsNorm(Operation):
    name = "RMS norm"

    def __init__(self, kernels: Kernels, weight: Tensor, epsilon: float) -> None:
        self._weight, self._epsilon = weight.to(kernels.device), epsilon

    def __call__(self, x: Tensor, out: Tensor) -> None:
        """`x` is float32 or has the output dtype. `out` is `x`, or has the activation dtype."""
        out.copy_(F.rms_norm(x.float(), self._weight.shape, self._weight, self._epsilon))


class AddRmsNorm(Operation):
    """residual += x; out = norm(residual)"""

    name = "add and RMS norm"

    def __init__(self, kernels: Kernels, weight: Tensor, epsilon: float) -> None:
        self._norm = RmsNorm(kernels, weight, epsilon)

    def __call__(self, residual: Tensor, x: Tensor, out: Tensor) -> None:
        """`residual` is float32, `x` has the output dtype, and `out` the activation dtype."""
        self._norm(residual.add_(x), out)
