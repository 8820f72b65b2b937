"""The recurrences of linear attention: the gated delta rule, and Mamba-2's selective scan.

Each value head has a state S of [key size, value size]. For each token in turn:

    step = softplus(its time step + step_bias)
    S = exp(decay_rate * step) * S
    S = S + outer(key, update)
    out = query @ S

They differ in the update.
"""

import math
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from plimsoll_shard.kernels.batch import Batch, PagedCache
from plimsoll_shard.kernels.operation import Kernels, Operation
from plimsoll_shard.kernels.state import states

# Under the square root, where the delta rule scales queries and keys to unit length.
L2_EPSILON = 1e-6


@dataclass(frozen=True)
class StateHeads:
    """One layer's heads on one rank. Each key head serves an equal run of value heads."""

    keys: int
    values: int
    key_size: int
    value_size: int
    # The part of the layer's cache that has the first value head's state. The others follow. Each
    # back end chooses its own layout within a part, of the size that `recurrent_parts` gives.
    first_part: int


class Recurrence(Operation):
    is_capturable = False

    def __init__(
        self, kernels: Kernels, heads: StateHeads, decay_rates: Tensor, step_bias: Tensor
    ) -> None:
        """The tensors are float32, with a number for each value head. The rates are negative."""
        self._heads = heads
        self._decay_rates = decay_rates.to(kernels.device).contiguous()
        self._step_bias = step_bias.to(kernels.device).contiguous()

    def __call__(
        self, qkv: Tensor, gates: Tensor, batch: Batch, cache: PagedCache, out: Tensor
    ) -> None:
        """All have the output dtype. A row of `qkv` has the query, key and value heads.

        A row of `gates` starts with each value head's time step.
        """
        heads = self._heads
        width, group = heads.keys * heads.key_size, heads.values // heads.keys
        sizes = [heads.key_size * heads.value_size] * heads.values
        for rows, flat in states(batch, cache, heads.first_part, sizes):
            state = flat.view(heads.values, heads.key_size, heads.value_size)
            for row in range(rows.start, rows.stop):
                query, key, value = qkv[row].float().tensor_split([width, 2 * width])
                query, key = (
                    x.view(heads.keys, 1, -1).repeat_interleave(group, 0) for x in (query, key)
                )
                numbers = gates[row].float().view(-1, heads.values, 1, 1)
                step = F.softplus(numbers[0] + self._step_bias[:, None, None])
                value = value.view(heads.values, 1, -1)
                out[row] = self._advance(state, query, key, value, step, numbers).flatten()

    def _advance(
        self, state: Tensor, query: Tensor, key: Tensor, value: Tensor, step: Tensor, gates: Tensor
    ) -> Tensor:
        """Update the state with one token, and return its output. Vectors are [head, 1, size]."""
        raise NotImplementedError

    def _decay(self, state: Tensor, step: Tensor) -> None:
        state *= (self._decay_rates[:, None, None] * step).exp()


class GatedDeltaRule(Recurrence):
    """update = sigmoid(beta) * (value - key @ S). In `gates`, the betas follow the time steps.

    Keys are scaled to a length of 1, and queries to a length of key_size ** -0.5.
    """

    name = "gated delta rule"

    def _advance(
        self, state: Tensor, query: Tensor, key: Tensor, value: Tensor, step: Tensor, gates: Tensor
    ) -> Tensor:
        query, key = (x * (x.square().sum(2, True) + L2_EPSILON).rsqrt() for x in (query, key))
        self._decay(state, step)
        state += key.mT * (gates[1].sigmoid() * (value - key @ state))
        return query @ state / math.sqrt(self._heads.key_size)


class SelectiveScan(Recurrence):
    """update = step * value, with the step clamped to its limits. The output adds skip * value."""

    name = "selective scan"

    def __init__(
        self,
        kernels: Kernels,
        heads: StateHeads,
        decay_rates: Tensor,
        step_bias: Tensor,
        skip: Tensor,
        step_limits: tuple[float, float] = (0, math.inf),
    ) -> None:
        super().__init__(kernels, heads, decay_rates, step_bias)
        self._skip = skip.to(kernels.device).contiguous()
        self._step_limits = step_limits[0], min(step_limits[1], torch.finfo(torch.float32).max)

    def _advance(
        self, state: Tensor, query: Tensor, key: Tensor, value: Tensor, step: Tensor, gates: Tensor
    ) -> Tensor:
        step = step.clamp(*self._step_limits)
        self._decay(state, step)
        state += key.mT * (step * value)
        return query @ state + self._skip[:, None, None] * value
