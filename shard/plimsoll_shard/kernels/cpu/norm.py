"""RMS norms."""

from torch import Tensor

from plimsoll_shard.kernels.cpu.arguments import address, as_floats, rows
from plimsoll_shard.kernels.cpu.runtime import Runtime
from plimsoll_shard.kernels.norm import AddRmsNorm, RmsNorm


class _NormKernel:
    def __init__(self, kernels: Runtime, weight: Tensor, epsilon: float, groups: int = 1) -> None:
        self._library, self._weight = kernels.library, as_floats(weight)
        self._settings = address(self._weight), len(weight), groups, epsilon


class CpuRmsNorm(_NormKernel, RmsNorm):
    def __call__(self, x: Tensor, out: Tensor) -> None:
        self._library.rms_norm(*self._settings, rows(x), None, rows(out))


class CpuAddRmsNorm(_NormKernel, AddRmsNorm):
    def __call__(self, residual: Tensor, x: Tensor, out: Tensor) -> None:
        self._library.rms_norm(*self._settings, rows(residual), rows(x), rows(out))
