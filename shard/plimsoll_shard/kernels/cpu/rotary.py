"""The angles of rotary position embedding."""

from torch import Tensor

from plimsoll_shard.kernels.cpu.arguments import address, as_floats, rows
from plimsoll_shard.kernels.cpu.runtime import Runtime
from plimsoll_shard.kernels.rotary import RotaryAngles


class CpuRotaryAngles(RotaryAngles):
    def __init__(self, kernels: Runtime, frequencies: Tensor, gain: float) -> None:
        self._library, self._frequencies = kernels.library, as_floats(frequencies)
        self._settings = address(self._frequencies), len(frequencies), gain

    def __call__(self, positions: Tensor, out: Tensor) -> None:
        self._library.rotary_angles(*self._settings, rows(positions, "positions"), rows(out))
