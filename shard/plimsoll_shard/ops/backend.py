"""The interface between a model and the kernels that run it.

The residual stream and logits are float32. Everything else that passes between operations is in a
format of the back end's choosing, and stays valid only until the next operation of the same kind.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from plimsoll_shard.weights.matrix import Matrix


@dataclass(frozen=True)
class Batch:
    """Where a step's rows belong."""

    spans: Tensor  # int32 rows of: slot, first position, length
    block_tables: Tensor  # int32, a row for each slot
    rotation: Tensor  # for each row, the cosines and then the sines of its position


class Knobs(NamedTuple):
    """How one row is sampled. The filters apply in this order: top_k, top_p, min_p, typical_p."""

    temperature: float = 0  # greedy
    top_k: float = 0
    top_p: float = 1
    typical_p: float = 1
    min_p: float = 0
    uniform: float = 0  # picks the token, by cumulative probability in order of id


Transform = Callable[[Tensor], Tensor]

# Takes (qkv, batch, one layer's cache). It rotates, writes every row's key and value, and only
# then attends: one span may read blocks that another fills in the same step.
Attention = Callable[[Tensor, Batch, Tensor], Tensor]


class Projection(Protocol):
    def add_to(self, residual: Tensor, activations: Tensor) -> None: ...


class Vocabulary(Protocol):
    def lookup(self, token_ids: Tensor) -> Tensor:
        """A residual stream to start from. An id outside the matrix gives a row of zeros."""

    def project(self, activations: Tensor, out: Tensor) -> None: ...


class Backend(Protocol):
    name: str
    dtype: torch.dtype
    device: torch.device

    def block_elements(self, head_size: int) -> int:
        """The size of one head's keys and values in one block. Their order is the back end's."""

    def rms_norm(self, weight: Tensor, epsilon: float) -> Transform: ...

    def linear(self, matrix: Matrix) -> Transform:
        """For attention's input."""

    def gated_linear(self, gate: Matrix, up: Matrix) -> Transform:
        """silu(gate(x)) * up(x)"""

    def projection(self, matrix: Matrix) -> Projection: ...

    def vocabulary(self, matrix: Matrix) -> Vocabulary: ...

    def attention(self, query_heads: int, kv_heads: int, head_size: int) -> Attention: ...

    def sample(self, logits: Tensor, knobs: list[Knobs], out: Tensor) -> None:
        """Write each row's token to `out`, or -1 if its logits are not finite.

        Rows that are not greedy are left as the logits that were drawn from.
        """
