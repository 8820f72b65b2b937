"""The angles of rotary position embedding."""

import triton
import triton.language as tl
from torch import Tensor

from plimsoll_shard.kernels.rotary import RotaryAngles


class CudaRotaryAngles(RotaryAngles):
    def __call__(self, positions: Tensor, out: Tensor) -> None:
        half = len(self._frequencies)
        _rotary_angles[len(out),](
            positions,
            self._frequencies,
            float(self._gain),
            out,
            out.stride(0),
            half,
            triton.next_power_of_2(half),
            num_warps=1,
        )


@triton.jit(do_not_specialize=["positions"])
def _rotary_angles(
    positions: tl.tensor,
    frequencies: tl.tensor,
    gain: tl.tensor,
    out: tl.tensor,
    out_stride: tl.tensor,
    half: tl.constexpr,
    padded_half: tl.constexpr,
) -> None:
    row, pairs = tl.program_id(0).to(tl.int64), tl.arange(0, padded_half)
    inside = pairs < half
    angles = tl.load(positions + row).to(tl.float32) * tl.load(frequencies + pairs, inside, 0)
    # These compile to libdevice's functions, which reduce any angle exactly. The hardware's
    # `cos.approx` would lose accuracy as the position grows.
    tl.store(out + row * out_stride + pairs, tl.cos(angles) * gain, mask=inside)
    tl.store(out + row * out_stride + half + pairs, tl.sin(angles) * gain, mask=inside)
