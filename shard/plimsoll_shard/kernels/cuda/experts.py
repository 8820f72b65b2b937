"""The experts of a mixture, as two grouped GEMMs.

An assignment is one token sent to one expert, and is numbered `token * top_k + rank`. Each has its
own row in the intermediate buffers, so the memory that a step needs does not depend on the routing.
"""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import torch
import triton
import triton.language as tl
from torch import Tensor

from plimsoll_shard.kernels.cuda.elementwise import activate_projection
from plimsoll_shard.kernels.cuda.launching import early_launch, wait_for_previous_kernel
from plimsoll_shard.kernels.cuda.matmul import ExpertRows
from plimsoll_shard.kernels.cuda.projection import Projection
from plimsoll_shard.kernels.cuda.scratch import Scratch
from plimsoll_shard.kernels.experts import Expert, FusedExperts
from plimsoll_shard.spec.layers.mlp import Activation

if TYPE_CHECKING:
    from plimsoll_shard.kernels.cuda.kernels import CudaKernels

_TILE = 1024


class CudaFusedExperts(FusedExperts):
    is_capturable = True

    def __init__(
        self,
        kernels: "CudaKernels",
        experts: Sequence[Expert],
        activation: Activation,
        per_token: int,
    ) -> None:
        self._activation, self._inner = activation, experts[0].gate.rows
        self._count, self._top_k, self._max_tokens = len(experts), per_token, kernels.max_rows
        scratch, assignments = Scratch(kernels.scratch), kernels.max_rows * per_token
        gate_ups = [[gate, up] if up else [gate] for gate, up, _ in experts]
        self._gate_up = Projection(kernels, scratch, gate_ups, assignments)
        self._down = Projection(
            kernels, scratch, [[expert.down] for expert in experts], assignments
        )
        self.rounds_inputs = self._gate_up.rounds_inputs or self._down.rounds_inputs
        self._counts = scratch.reserve(len(experts), torch.int32)
        self._sorted_rows = scratch.reserve(len(experts) * kernels.max_rows, torch.int32)
        self._row_experts = scratch.reserve(assignments, torch.int32)
        widest = max(self._gate_up.outputs, self._down.outputs)
        # For the results of both GEMMs: the first's have been read before the second starts.
        self._results = scratch.reserve(assignments * widest, kernels.dtype)
        self._gated = scratch.reserve(assignments * self._inner, kernels.dtype)

    def __call__(self, x: Tensor, expert_ids: Tensor, expert_weights: Tensor, out: Tensor) -> None:
        (tokens, width), top_k = out.shape, self._top_k
        assignments = tokens * top_k
        rows = ExpertRows(
            self._counts.view(self._count, 1),
            self._sorted_rows.view(self._count, self._max_tokens),
            self._row_experts.view(assignments, 1),
        )
        _sort_by_expert[self._count,](
            expert_ids,
            expert_ids.stride(0),
            assignments,
            *rows[:3],
            top_k,
            self._max_tokens,
            _TILE,
            **early_launch(),
        )
        gate_up = self._results.view(assignments, self._gate_up.outputs)
        self._gate_up(x, gate_up, rows)
        gated = self._gated.view(assignments, self._inner)
        activate_projection(self._activation, gate_up, gated)
        results = self._results.view(assignments, width)
        self._down(gated, results, rows)
        _weighted_sum[tokens, triton.cdiv(width, _TILE)](
            results,
            expert_weights,
            expert_weights.stride(0),
            out,
            out.stride(0),
            width,
            top_k,
            _TILE,
            **early_launch(),
        )


@triton.jit(do_not_specialize=["assignments"])
def _sort_by_expert(
    expert_ids: tl.tensor,
    ids_stride: tl.tensor,
    assignments: tl.tensor,
    counts: tl.tensor,
    sorted_rows: tl.tensor,
    row_experts: tl.tensor,
    top_k: tl.constexpr,
    max_tokens: tl.constexpr,
    tile: tl.constexpr,
) -> None:
    """List one expert's assignments. It has at most one for each token."""
    wait_for_previous_kernel()
    expert = tl.program_id(0)
    count = 0
    for first in range(0, assignments, tile):
        rows = first + tl.arange(0, tile)
        ids = tl.load(
            expert_ids + rows // top_k * ids_stride + rows % top_k, rows < assignments, -1
        )
        is_own = ids == expert
        indexes = count + tl.cumsum(is_own.to(tl.int32)) - 1
        tl.store(sorted_rows + expert * max_tokens + indexes, rows, mask=is_own)
        tl.store(row_experts + rows, ids, mask=is_own)
        count += tl.sum(is_own.to(tl.int32))
    tl.store(counts + expert, count)


@triton.jit
def _weighted_sum(
    results: tl.tensor,
    expert_weights: tl.tensor,
    weights_stride: tl.tensor,
    out: tl.tensor,
    out_stride: tl.tensor,
    width: tl.constexpr,
    top_k: tl.constexpr,
    tile: tl.constexpr,
) -> None:
    wait_for_previous_kernel()
    token = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * tile + tl.arange(0, tile)
    total = tl.zeros((tile,), tl.float32)
    for rank in tl.static_range(top_k):
        result = tl.load(results + (token * top_k + rank) * width + columns, columns < width, 0)
        total += tl.load(expert_weights + token * weights_stride + rank) * result.to(tl.float32)
    tl.store(out + token * out_stride + columns, total, mask=columns < width)
