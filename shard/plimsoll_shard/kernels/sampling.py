"""Drawing a token from each row of logits."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from plimsoll_proto import NO_TOKEN
from plimsoll_shard.kernels.operation import Kernels, Operation


class SamplingParameters(NamedTuple):
    """How one row is sampled. The filters apply in this order: top_k, top_p, min_p, typical_p.

    All fields are floats, because the rows are passed to the kernel as one float32 tensor.
    """

    temperature: float = 0  # greedy
    top_k: float = 0
    top_p: float = 1
    typical_p: float = 1
    min_p: float = 0
    uniform: float = 0  # a random number in [0, 1), which picks the token by inverse CDF
    mask: float = -1  # the row of `masks` that is applied before the filters; -1 is none


class Sample(Operation):
    """It runs after the forward pass, and so never inside a CUDA graph."""

    name = "sampling"

    def __init__(self, kernels: Kernels) -> None:
        self._bit_shifts = torch.arange(8, dtype=torch.uint8, device=kernels.device)

    def __call__(self, logits: Tensor, parameters: Tensor, masks: Tensor, out: Tensor) -> None:
        """Write each row's token to `out`, or -1 if its logits are not finite.

        `parameters` has a float32 row of SamplingParameters for each. `masks` has uint8 rows of a
        bit for each token, the lowest first, set where it is allowed. Each row is left as the
        logits that were drawn from: masked, and unless it is greedy, scaled and filtered.
        """
        for index, (row, values) in enumerate(zip(logits, parameters.tolist(), strict=True)):
            own = SamplingParameters(*values)
            if own.mask >= 0:
                bits = masks[int(own.mask), :, None] >> self._bit_shifts & 1
                row.masked_fill_(bits.flatten()[: len(row)] == 0, -math.inf)
            out[index] = _sample_row(row, own)


def _sample_row(logits: Tensor, parameters: SamplingParameters) -> int:
    if not logits.max().isfinite():
        return NO_TOKEN
    if parameters.temperature == 0:
        return int(logits.argmax())
    logits.sub_(logits.max()).div_(parameters.temperature)
    if 0 < parameters.top_k < len(logits):
        logits[logits < logits.topk(int(parameters.top_k)).values[-1]] = -math.inf
    if parameters.top_p < 1:
        _keep_mass(logits, logits, parameters.top_p)
    if parameters.min_p > 0:
        logits[logits - logits.max() < math.log(parameters.min_p)] = -math.inf
    if parameters.typical_p < 1:
        entropy = torch.special.entr(logits.softmax(dim=0)).sum()
        _keep_mass(logits, -(logits.log_softmax(dim=0) + entropy).abs(), parameters.typical_p)
    cumulative = logits.double().softmax(dim=0).cumsum(dim=0)
    return int(torch.searchsorted(cumulative, cumulative[-1] * parameters.uniform, right=True))


def _keep_mass(logits: Tensor, merit: Tensor, mass: float) -> None:
    """Keep the fewest tokens of highest merit that have `mass` of the probability, and any ties."""
    ordered, order = merit.sort(descending=True)
    needed = int((logits.softmax(dim=0)[order].cumsum(dim=0) < mass).sum())
    logits[merit < ordered[min(needed, len(order) - 1)]] = -math.inf
