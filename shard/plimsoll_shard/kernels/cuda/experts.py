"""A mixture of experts. Each row has a fixed place for each of its choices, whoever they are."""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from plimsoll_shard.kernels.backend import Expert, Routing
from plimsoll_shard.kernels.cuda import rows as row_kernels
from plimsoll_shard.kernels.cuda.matmul import Product, Routes
from plimsoll_shard.kernels.cuda.workspace import Workspace

_PIECE = 1024


class RoutedExperts:
    def __init__(self, workspace: Workspace, routing: Routing, experts: Sequence[Expert]) -> None:
        self._workspace, self._count = workspace, len(experts)
        self._per_row, self._normalises = routing.per_row, routing.normalises
        rows, choices = workspace.max_rows, workspace.max_rows * routing.per_row
        self._router = Product(workspace, [[routing.router]], rows)
        self._gate_up = Product(workspace, [[each.gate, each.up] for each in experts], choices)
        self._down = Product(workspace, [[each.down] for each in experts], choices)
        self._logits = workspace.buffer("router", rows * len(experts))
        self._counts = workspace.buffer("counts", len(experts), torch.int32)
        self._members = workspace.buffer("members", len(experts) * rows, torch.int32)
        self._chosen = workspace.buffer("chosen", choices, torch.int32)
        self._shares = workspace.buffer("shares", choices, torch.float32)
        self._wide = workspace.buffer(
            "wide", choices * max(self._gate_up.outputs, self._down.outputs)
        )
        self._gated = workspace.buffer("gated", choices * self._gate_up.outputs // 2)
        self._addition = workspace.buffer("addition", rows * self._down.outputs)

    def add_to(self, residual: Tensor, activations: Tensor, is_crowded: bool) -> None:
        self._workspace.settle()
        rows, width = residual.shape
        choices = rows * self._per_row
        logits = self._router(activations, self._logits.take(rows, self._count))
        if is_crowded:
            logits.zero_()
        routes = Routes(
            self._counts.take(self._count, 1).zero_(),
            self._members.take(self._count, self._workspace.max_rows),
            self._chosen.take(choices, 1),
        )
        shares = self._shares.take(choices, 1)
        _route[rows,](
            logits,
            *routes,
            shares,
            self._count,
            triton.next_power_of_2(self._count),
            self._per_row,
            self._normalises,
            self._workspace.max_rows,
            num_warps=1,
        )
        wide = self._gate_up(activations, self._wide.take(choices, self._gate_up.outputs), routes)
        gated = self._gated.take(choices, self._gate_up.outputs // 2)
        row_kernels.gate(wide, gated)
        results = self._down(gated, self._wide.take(choices, width), routes)
        addition = self._addition.take(rows, width)
        grid = rows, triton.cdiv(width, _PIECE)
        _combine[grid](results, shares, addition, width, self._per_row, _PIECE)
        self._workspace.owe(residual, addition)


@triton.jit
def _route(
    logits: tl.tensor,
    counts: tl.tensor,
    members: tl.tensor,
    chosen: tl.tensor,
    shares: tl.tensor,
    experts: tl.constexpr,
    side: tl.constexpr,
    per_row: tl.constexpr,
    normalises: tl.constexpr,
    room: tl.constexpr,
) -> None:
    row, each = tl.program_id(0), tl.arange(0, side)
    scores = tl.load(logits + row * experts + each, mask=each < experts, other=-float("inf"))
    weights = tl.exp(scores.to(tl.float32) - tl.max(scores.to(tl.float32)))
    # A row of NaN must still pick distinct experts that exist, or their lists would overflow.
    left = tl.where(each < experts, tl.where(weights == weights, weights, 0.0), -1.0)
    turns = tl.full((side,), -1, tl.int32)
    for turn in range(per_row):
        is_best = each == tl.min(tl.where(left == tl.max(left), each, side))
        turns, left = tl.where(is_best, turn, turns), tl.where(is_best, -1.0, left)
    is_chosen, choices = turns >= 0, row * per_row + turns
    total = tl.sum(tl.where(is_chosen, weights, 0.0) if normalises else weights)
    tl.store(shares + choices, weights / total, mask=is_chosen)
    tl.store(chosen + choices, each, mask=is_chosen)
    places = tl.atomic_add(counts + each, 1, mask=is_chosen, sem="relaxed")
    tl.store(members + each * room + places, choices, mask=is_chosen)


@triton.jit
def _combine(
    results: tl.tensor,
    shares: tl.tensor,
    out: tl.tensor,
    width: tl.constexpr,
    per_row: tl.constexpr,
    piece: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * piece + tl.arange(0, piece)
    total = tl.zeros((piece,), tl.float32)
    for turn in tl.static_range(per_row):
        choice = row * per_row + turn
        result = tl.load(results + choice * width + columns, mask=columns < width, other=0)
        total += tl.load(shares + choice) * result.to(tl.float32)
    tl.store(out + row * width + columns, total, mask=columns < width)
