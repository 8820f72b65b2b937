"""From a router's logits to each token's experts. A program takes one token."""

import triton
import triton.language as tl
from torch import Tensor

from plimsoll_shard.kernels.cuda.elementwise import strided
from plimsoll_shard.kernels.cuda.launching import early_launch, wait_for_previous_kernel
from plimsoll_shard.kernels.routing import TINY_TOTAL, TopK

_TINY_TOTAL = tl.constexpr(TINY_TOTAL)


class CudaTopK(TopK):
    def __call__(self, logits: Tensor, expert_ids: Tensor, expert_weights: Tensor) -> None:
        routing = self._routing
        group_size = logits.shape[1] // routing.groups
        _top_k[len(logits),](
            *strided(logits),
            self._score_bias,
            self._expert_scales,
            *strided(expert_ids),
            *strided(expert_weights),
            float(routing.scale),
            routing.scoring,
            routing.groups,
            triton.next_power_of_2(routing.groups),
            group_size,
            triton.next_power_of_2(group_size),
            routing.top_groups,
            routing.per_token,
            routing.normalises,
            num_warps=1,
            **early_launch(),
        )


@triton.jit
def _group_ranks(keys: tl.tensor) -> tl.tensor:
    """For each row, how many others come before it by the sum of their two highest keys."""
    groups, members = tl.arange(0, keys.shape[0]), tl.arange(0, keys.shape[1])
    highest, best = tl.max(keys, axis=1, return_indices=True)
    sums = highest + tl.max(tl.where(members[None, :] == best[:, None], -float("inf"), keys), 1)
    wins_tie = (sums[None, :] == sums[:, None]) & (groups[None, :] < groups[:, None])
    return tl.sum(((sums[None, :] > sums[:, None]) | wins_tie).to(tl.int32), axis=1)


@triton.jit
def _top_k(
    logits: tl.tensor,
    logits_stride: tl.tensor,
    score_bias: tl.tensor | None,
    expert_scales: tl.tensor | None,
    expert_ids: tl.tensor,
    ids_stride: tl.tensor,
    expert_weights: tl.tensor,
    weights_stride: tl.tensor,
    scale: tl.tensor,
    scoring: tl.constexpr,
    groups: tl.constexpr,
    padded_groups: tl.constexpr,
    group_size: tl.constexpr,
    padded_group_size: tl.constexpr,
    top_groups: tl.constexpr,
    top_k: tl.constexpr,
    normalises: tl.constexpr,
) -> None:
    """The token's experts are a tile with a row for each group."""
    wait_for_previous_kernel()
    row, group = tl.program_id(0).to(tl.int64), tl.arange(0, padded_groups)[:, None]
    members = tl.arange(0, padded_group_size)[None, :]
    ids, exists = group * group_size + members, (group < groups) & (members < group_size)
    scores = tl.load(logits + row * logits_stride + ids, exists, -float("inf")).to(tl.float32)
    if scoring == "softmax":
        scores = tl.exp(scores - tl.max(scores))
        scores /= tl.sum(scores)
    else:
        scores = tl.sigmoid(scores)
    keys = scores if score_bias is None else scores + tl.load(score_bias + ids, exists, 0)
    # A row of NaN must still pick distinct experts that exist, or their lists would overflow.
    keys = tl.where(exists & (keys == keys), keys, -float("inf"))
    if groups > 1:
        keys = tl.where(_group_ranks(keys)[:, None] < top_groups, keys, -float("inf"))

    ranks = tl.full(ids.shape, -1, tl.int32)
    for rank in range(top_k):
        is_left = exists & (ranks < 0)
        is_highest = is_left & (keys == tl.max(tl.where(is_left, keys, -float("inf"))))
        best = tl.min(tl.where(is_highest, ids, groups * group_size))
        ranks = tl.where(is_highest & (ids == best), rank, ranks)
    is_chosen = ranks >= 0
    if normalises:
        scores /= tl.sum(tl.where(is_chosen, scores, 0.0)) + _TINY_TOTAL
    if expert_scales is not None:
        scores *= tl.load(expert_scales + ids, exists, 0)
    tl.store(expert_ids + row * ids_stride + ranks, ids, mask=is_chosen)
    tl.store(expert_weights + row * weights_stride + ranks, scores * scale, mask=is_chosen)
