"""The interface between a model and the kernels that run it.

The residual stream and logits are float32. Everything else that passes between operations is in a
format of the back end's choosing, and stays valid only until the next operation of the same kind.
"""

from collections.abc import Callable, Sequence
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
    positions: Tensor  # int32, of each row
    rotation: Tensor  # for each row, the cosines and then the sines of its position
    # Warmup's worst case: every row goes to the same experts, whatever the router's weights say.
    crowds_experts: bool = False


@dataclass(frozen=True)
class Heads:
    """One layer's attention, on one rank."""

    queries: int
    kv: int
    size: int
    scale: float
    # A token sees this many, itself included. 0 is all.
    window: int = 0
    # Scaled scores become softcap * tanh(score / softcap). 0 is off.
    softcap: float = 0


class HeadNorms(NamedTuple):
    """RMS norms over each query head and each key head, before the rotation."""

    query: Tensor
    key: Tensor
    epsilon: float


class Expert(NamedTuple):
    """down(silu(gate(x)) * up(x)), without biases."""

    gate: Matrix
    up: Matrix
    down: Matrix


class Routing(NamedTuple):
    """A softmax over all experts, of which each row takes the likeliest; ties go to the first."""

    router: Matrix
    per_row: int
    # Whether the chosen weights are scaled to add up to 1.
    normalises: bool


class Knobs(NamedTuple):
    """How one row is sampled. The filters apply in this order: top_k, top_p, min_p, typical_p."""

    temperature: float = 0  # greedy
    top_k: float = 0
    top_p: float = 1
    typical_p: float = 1
    min_p: float = 0
    uniform: float = 0  # picks the token, by cumulative probability in order of id
    mask: float = -1  # which of the masks bans tokens first, if any


Transform = Callable[[Tensor], Tensor]

# Takes (qkv, batch, one layer's cache). It rotates, writes every row's key and value, and only
# then attends: one span may read blocks that another fills in the same step.
Attention = Callable[[Tensor, Batch, Tensor], Tensor]


# Takes (residual, batch, each layer's cache).
Stack = Callable[[Tensor, Batch, list[Tensor]], None]


class Projection(Protocol):
    def add_to(self, residual: Tensor, activations: Tensor) -> None: ...


class Experts(Protocol):
    def add_to(self, residual: Tensor, activations: Tensor, is_crowded: bool) -> None:
        """If crowded, the router's logits are taken to be all zero."""


class Vocabulary(Protocol):
    def lookup(self, token_ids: Tensor) -> Tensor:
        """A residual stream to start from. An id outside the matrix gives a row of zeros."""

    def project(self, activations: Tensor, out: Tensor) -> None: ...


class Backend(Protocol):
    name: str
    dtype: torch.dtype
    device: torch.device
    # What attention takes, for a model that makes its own queries, keys and values.
    qkv_dtype: torch.dtype
    # Whether no operation reads from the device, so that a graph can replay them.
    is_capturable: bool
    # Whether projections and experts sum their own results over the ranks.
    sums_across_ranks: bool

    def settle(self) -> None:
        """An addition to the residual may be put off until its next norm, or until this."""

    def record(self, layers: Stack) -> Stack:
        """The same work, perhaps faster. `layers` only calls operations, the same at each step."""

    def block_elements(self, head_size: int) -> int:
        """The size of one head's keys and values in one block. Their order is the back end's."""

    def rms_norm(self, weight: Tensor, epsilon: float) -> Transform: ...

    def linear(self, matrix: Matrix) -> Transform:
        """For attention's input."""

    def gated_linear(self, gate: Matrix, up: Matrix) -> Transform:
        """silu(gate(x)) * up(x)"""

    def projection(self, matrix: Matrix) -> Projection: ...

    def vocabulary(self, matrix: Matrix) -> Vocabulary: ...

    def experts(self, routing: Routing, experts: Sequence[Expert]) -> Experts:
        """Their workspace is claimed here, and holds any routing of a full step."""

    def attention(self, heads: Heads, norms: HeadNorms | None = None) -> Attention: ...

    def sample(self, logits: Tensor, knobs: Tensor, masks: Tensor, out: Tensor) -> None:
        """Write each row's token to `out`, or -1 if its logits are not finite.

        `knobs` has a float32 row of Knobs for each. `masks` has uint8 rows of a bit for each token,
        the lowest first, set where it is allowed. Each row is left as the logits that were drawn
        from: masked, and unless it is greedy, scaled and filtered.
        """
