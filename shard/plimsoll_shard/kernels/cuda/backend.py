"""The operations, as launches on buffers that are allocated once."""

from collections.abc import Sequence

import torch
from torch import Tensor

from plimsoll_shard.kernels.backend import (
    Attention,
    Expert,
    HeadNorms,
    Heads,
    Routing,
    Stack,
    Transform,
)
from plimsoll_shard.kernels.cuda import rows, sampling
from plimsoll_shard.kernels.cuda.attention import PagedAttention
from plimsoll_shard.kernels.cuda.experts import RoutedExperts
from plimsoll_shard.kernels.cuda.layout import Layouts
from plimsoll_shard.kernels.cuda.matmul import Product
from plimsoll_shard.kernels.cuda.workspace import Workspace
from plimsoll_shard.spec.cache import BLOCK_TOKENS
from plimsoll_shard.spec.workspace import LOGIT_ROWS
from plimsoll_shard.weights.matrix import Matrix


class _Linear:
    def __init__(self, workspace: Workspace, role: str, parts: list[Matrix], rows: int) -> None:
        self.product = Product(workspace, [parts], rows)
        self._out = workspace.buffer(role, rows * self.product.outputs)

    def __call__(self, activations: Tensor) -> Tensor:
        return self.product(activations, self._out.take(len(activations), self.product.outputs))


class _Projection:
    def __init__(self, workspace: Workspace, matrix: Matrix) -> None:
        self._workspace = workspace
        self._linear = _Linear(workspace, "addition", [matrix], workspace.max_rows)

    def add_to(self, residual: Tensor, activations: Tensor) -> None:
        self._workspace.settle()
        self._workspace.owe(residual, self._linear(activations))


class _Vocabulary:
    def __init__(self, workspace: Workspace, matrix: Matrix) -> None:
        self._linear = _Linear(workspace, "logits", [matrix], LOGIT_ROWS)
        elements = workspace.max_rows * matrix.columns
        self._residual = workspace.buffer("residual", elements, torch.float32)

    def lookup(self, token_ids: Tensor) -> Tensor:
        weight = self._linear.product.weight
        residual = self._residual.take(len(token_ids), weight.shape[1])
        rows.lookup(token_ids, weight, residual)
        return residual

    def project(self, activations: Tensor, out: Tensor) -> None:
        out.copy_(self._linear(activations))


class CudaBackend:
    name = "cuda"
    is_capturable = True
    # A product is summed before it joins the float32 residual, which halves the traffic.
    sums_across_ranks = True

    def __init__(self, workspace: Workspace) -> None:
        self.dtype = self.qkv_dtype = workspace.dtype
        self.device = workspace.device
        self._workspace = workspace
        self._layouts = Layouts(workspace)

    def settle(self) -> None:
        self._workspace.settle()
        self._layouts.forget()

    def record(self, layers: Stack) -> Stack:
        return layers  # graphs record more than this

    def block_elements(self, head_size: int) -> int:
        return 2 * BLOCK_TOKENS * head_size

    def rms_norm(self, weight: Tensor, epsilon: float) -> Transform:
        workspace, weight = self._workspace, weight.to(self.device)
        buffer = workspace.buffer("norm", workspace.max_rows * len(weight))

        def normalise(residual: Tensor) -> Tensor:
            out = buffer.take(*residual.shape)
            rows.add_and_norm(residual, workspace.collect(residual), weight, float(epsilon), out)
            return out

        return normalise

    def linear(self, matrix: Matrix) -> Transform:
        return _Linear(self._workspace, "wide", [matrix], self._workspace.max_rows)

    def gated_linear(self, gate: Matrix, up: Matrix) -> Transform:
        workspace, width = self._workspace, gate.rows
        linear = _Linear(workspace, "wide", [gate, up], workspace.max_rows)
        buffer = workspace.buffer("gated", workspace.max_rows * width)

        def apply(activations: Tensor) -> Tensor:
            out = buffer.take(len(activations), width)
            rows.gate(linear(activations), out)
            return out

        return apply

    def projection(self, matrix: Matrix) -> _Projection:
        return _Projection(self._workspace, matrix)

    def vocabulary(self, matrix: Matrix) -> _Vocabulary:
        return _Vocabulary(self._workspace, matrix)

    def experts(self, routing: Routing, experts: Sequence[Expert]) -> RoutedExperts:
        return RoutedExperts(self._workspace, routing, experts)

    def attention(self, heads: Heads, norms: HeadNorms | None = None) -> Attention:
        return PagedAttention(self._workspace, self._layouts, heads, norms)

    def sample(self, logits: Tensor, knobs: Tensor, masks: Tensor, out: Tensor) -> None:
        sampling.sample(logits, knobs, masks, out)
