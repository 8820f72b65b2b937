"""The activation functions, which other operations apply."""

from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from plimsoll_shard.spec.layers.mlp import SWIGLU_ALPHA, SWIGLU_LIMIT, Activation

_FUNCTIONS: dict[Activation, Callable[[Tensor], Tensor]] = {
    "silu": F.silu,
    "gelu": F.gelu,
    "gelu_tanh": partial(F.gelu, approximate="tanh"),
    "relu": F.relu,
    "relu2": lambda x: F.relu(x).square(),
    "sigmoid": torch.sigmoid,
    "identity": lambda x: x,
}


def activate(activation: Activation, gate: Tensor, up: Tensor | None) -> Tensor:
    """activation(gate) * up, or without `up` activation(gate)"""
    if activation == "clamped_swiglu":
        assert up is not None
        gate, up = gate.clamp(max=SWIGLU_LIMIT), up.clamp(-SWIGLU_LIMIT, SWIGLU_LIMIT)
        return gate * torch.sigmoid(SWIGLU_ALPHA * gate) * (up + 1)
    activated = _FUNCTIONS[activation](gate)
    return activated if up is None else activated * up
