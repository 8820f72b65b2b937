"""The activation functions, which other operations apply."""

from collections.abc import Callable
from functools import partial

import torch.nn.functional as F
from torch import Tensor

from plimsoll_shard.spec.layers.mlp import Activation

ACTIVATIONS: dict[Activation, Callable[[Tensor], Tensor]] = {
    "silu": F.silu,
    "gelu": F.gelu,
    "gelu_tanh": partial(F.gelu, approximate="tanh"),
    "relu": F.relu,
}
