"""The module that takes the place of one of transformers', and what it runs without weights."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from plimsoll_proto.sizes import ceil_div
from plimsoll_shard.models.fallback.interface import AttentionCall
from plimsoll_shard.spec.fallback import FallbackLinear, FallbackSpec


@dataclass(frozen=True)
class _WeightDescription:
    """What a model may ask of a replaced weight. Computing with it fails, as it is no tensor."""

    shape: torch.Size
    dtype: torch.dtype
    device: torch.device


class Replacement(torch.nn.Module):
    """Calls `run`. It has the plain attributes of the module that it replaces."""

    def __init__(self, original: torch.nn.Module, run: Callable[..., Tensor], dtype: torch.dtype):
        super().__init__()
        vars(self).update({key: value for key, value in vars(original).items() if key[0] != "_"})
        # It moves with the model, whose own dtype and device are those of its first parameter.
        self._empty = torch.nn.Parameter(torch.empty(0, dtype=dtype), requires_grad=False)
        self._shape = getattr(original, "weight", self._empty).shape
        self.run = run

    @property
    def weight(self) -> _WeightDescription:
        return _WeightDescription(self._shape, self._empty.dtype, self._empty.device)

    def forward(self, *args: Tensor) -> Tensor:
        return self.run(*args)


def replace_modules(model: Any, spec: FallbackSpec, dtype: torch.dtype) -> dict[str, Replacement]:
    """Each runs a stand-in at first: a function of each row alone, which needs no weights."""
    stand_ins: dict[str, Callable[..., Tensor]] = {
        name: partial(_linear, each.outputs) if isinstance(each, FallbackLinear) else _experts
        for name, each in spec.modules.items()
    }
    if vocabulary := spec.vocabulary:
        stand_ins[vocabulary.embedding] = partial(_embedding, vocabulary.spec.hidden_size, dtype)
        stand_ins[vocabulary.head] = partial(_linear, vocabulary.spec.vocab_size)
    replacements = {}
    for name, run in stand_ins.items():
        replacements[name] = Replacement(model.get_submodule(name), run, dtype)
        model.set_submodule(name, replacements[name])
    return replacements


def attend_to_own_row(call: AttentionCall) -> Tensor:
    """Each row's result depends on its own query, key and value, and on no other row's."""
    group = call.query.shape[1] // call.key.shape[1]
    key, value = (part.repeat_interleave(group, dim=1) for part in (call.key, call.value))
    return (value * (call.query + key).sigmoid()).transpose(1, 2).contiguous()


def _embedding(width: int, dtype: torch.dtype, token_ids: Tensor) -> Tensor:
    """As small as a trained one, so that it does not drown the position embedding."""
    return (_noise(token_ids[..., None], width) / 64).to(dtype)


def _linear(outputs: int, x: Tensor) -> Tensor:
    repeated = x.flip(-1).tile(ceil_div(outputs, x.shape[-1]))[..., :outputs]
    factors = 2 * _noise(torch.tensor(outputs, device=x.device), outputs)
    return (repeated * factors.to(x.dtype)).clamp(-2, 2)


def _experts(x: Tensor, expert_ids: Tensor, expert_weights: Tensor) -> Tensor:
    return (x * expert_weights[:, :1].to(x.dtype)).clamp(-2, 2)


def _noise(seed: Tensor, width: int) -> Tensor:
    """Between -1 and 1. It is computed in integers, so a row's place cannot change its rounding."""
    columns = torch.arange(1, width + 1, device=seed.device)
    return (seed % 250 + 1) * (columns % 251) ** 2 % 251 / 128 - 1
