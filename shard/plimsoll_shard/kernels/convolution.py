"""A causal depthwise convolution, whose state is its last inputs."""

import torch
import torch.nn.functional as F
from torch import Tensor

from plimsoll_shard.kernels.batch import Batch, PagedCache
from plimsoll_shard.kernels.operation import Kernels, Operation
from plimsoll_shard.kernels.state import states
from plimsoll_shard.spec.cache import CONVOLUTION_CHANNELS


class CausalConvolution(Operation):
    """Its state is the first parts of the layer's cache, as `convolution_parts` gives them.

    Each back end chooses its own layout within a part.
    """

    name = "causal convolution"
    is_capturable = False

    def __init__(
        self, kernels: Kernels, weight: Tensor, bias: Tensor | None, has_silu: bool
    ) -> None:
        """`weight` is float32 [taps, channels]. Its last row multiplies the token's own input."""
        self._weight, self._has_silu = weight.to(kernels.device).contiguous(), has_silu
        self._bias = None if bias is None else bias.to(kernels.device).contiguous()

    def __call__(self, x: Tensor, batch: Batch, cache: PagedCache, out: Tensor) -> None:
        """Both have the output dtype, and they do not overlap."""
        kept, channels = len(self._weight) - 1, x.shape[1]
        starts = range(0, channels, CONVOLUTION_CHANNELS)
        sizes = [kept * min(CONVOLUTION_CHANNELS, channels - start) for start in starts]
        for rows, state in states(batch, cache, 0, sizes):
            past = state.view(kept, channels)
            inputs = torch.cat((past, x[rows]))
            past.copy_(inputs[-kept:])
            total = torch.zeros_like(inputs[kept:])
            for tap, weights in enumerate(self._weight):
                total.addcmul_(inputs[tap : tap + len(total)], weights)
            if self._bias is not None:
                total += self._bias
            out[rows] = F.silu(total) if self._has_silu else total
