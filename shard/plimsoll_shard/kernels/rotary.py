"""The angles of rotary position embedding."""

import torch
from torch import Tensor

from plimsoll_shard.kernels.operation import Kernels, Operation


class RotaryAngles(Operation):
    """Computed for each step, since a table for a long context would take tens of MiB."""

    name = "rotary angles"

    def __init__(self, kernels: Kernels, frequencies: Tensor, gain: float) -> None:
        self._frequencies, self._gain = frequencies.to(kernels.device), gain

    def __call__(self, positions: Tensor, out: Tensor) -> None:
        """Each float32 row of `out` gets its position's cosines, then its sines, times `gain`."""
        angles = positions[:, None] * self._frequencies
        torch.mul(torch.cat((angles.cos(), angles.sin()), dim=1), self._gain, out=out)
