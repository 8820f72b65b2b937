"""From a router's logits to each token's experts. A program takes one token."""

import triton
import triton.language as tl
from torch import Tensor

from plimsoll_shard.kernels.routing import SoftmaxTopK


class CudaSoftmaxTopK(SoftmaxTopK):
    def __call__(self, logits: Tensor, expert_ids: Tensor, expert_weights: Tensor) -> None:
        rows, experts = logits.shape
        _softmax_top_k[rows,](
            logits,
            logits.stride(0),
            expert_ids,
            expert_ids.stride(0),
            expert_weights,
            expert_weights.stride(0),
            experts,
            triton.next_power_of_2(experts),
            expert_ids.shape[1],
            self._normalises,
            num_warps=1,
        )


@triton.jit
def _softmax_top_k(
    logits: tl.tensor,
    logits_stride: tl.tensor,
    expert_ids: tl.tensor,
    ids_stride: tl.tensor,
    expert_weights: tl.tensor,
    weights_stride: tl.tensor,
    experts: tl.constexpr,
    padded_experts: tl.constexpr,
    top_k: tl.constexpr,
    normalises: tl.constexpr,
) -> None:
    row, ids = tl.program_id(0).to(tl.int64), tl.arange(0, padded_experts)
    scores = tl.load(logits + row * logits_stride + ids, mask=ids < experts, other=-float("inf"))
    weights = tl.exp(scores.to(tl.float32) - tl.max(scores.to(tl.float32)))
    # A row of NaN must still pick distinct experts that exist, or their lists would overflow.
    remaining = tl.where(ids < experts, tl.where(weights == weights, weights, 0.0), -1.0)
    ranks = tl.full((padded_experts,), -1, tl.int32)
    for rank in range(top_k):
        is_best = ids == tl.min(tl.where(remaining == tl.max(remaining), ids, padded_experts))
        ranks, remaining = tl.where(is_best, rank, ranks), tl.where(is_best, -1.0, remaining)
    is_chosen = ranks >= 0
    total = tl.sum(tl.where(is_chosen, weights, 0.0) if normalises else weights)
    tl.store(expert_ids + row * ids_stride + ranks, ids, mask=is_chosen)
    tl.store(expert_weights + row * weights_stride + ranks, weights / total, mask=is_chosen)
