"""Finds which results a rank may compute only its own part of, by running the model's code.

A row-parallel linear layer is right wherever it stands, but costs an all-reduce. One before
attention or an activation can be column-parallel instead, if no rank reads another's heads or
channels of its output. To see that, the model runs with stand-ins for its weights, and those
heads or channels are set to NaN. Whatever the rank goes on to read must be unchanged.
"""

import copy
import math
import re
from collections import defaultdict
from collections.abc import Callable, Container, Mapping, Sequence
from dataclasses import replace
from functools import cache, partial
from itertools import count
from typing import Any

import torch
from torch import Tensor

from plimsoll_shard.models.fallback import interface
from plimsoll_shard.models.fallback.interface import AttentionCall
from plimsoll_shard.models.fallback.replacement import (
    Replacement,
    attend_to_own_row,
    replace_modules,
)
from plimsoll_shard.models.fallback.survey import holds_experts
from plimsoll_shard.spec.fallback import FallbackLayer, FallbackLinear, FallbackSpec, Units

# Each row is another rank: the one that owns the units whose index has one bit set, or clear. So
# for any two of 65,536 units, some row owns the first and not the second.
_ROWS = 32

Runs = tuple[Units, ...]


def split(model: Any, spec: FallbackSpec, order: Sequence[str | int]) -> FallbackSpec:
    """`order` is what a step calls: modules by name, and attention by its layer's index.

    This raises whatever the model does if it cannot run with the spec's modules replaced.
    """
    linears, layouts = _guess_layouts(spec, order)
    spec = replace(spec, modules={**spec.modules, **linears})
    trial, partial_outputs = _Trial(model, spec, layouts), {}
    # The layers of a model are alike, so all modules of one name are tried together.
    roles = defaultdict(list)
    for name in layouts:
        roles[re.sub(r"\.\d+\.", ".", name)].append(name)
    for names in roles.values():
        for guesses in zip(*(layouts[name] for name in names), strict=False):
            if trial.is_unchanged_by(guessed := dict(zip(names, guesses, strict=True))):
                partial_outputs.update(guessed)
                break
    for name, runs in partial_outputs.items():
        linears[name] = replace(linears[name], output_runs=runs)
    gathers = not trial.is_unchanged_by({}, splits_attention=True)
    layers = tuple(replace(layer, gathers_heads=gathers) for layer in spec.layers)
    return replace(spec, layers=layers, modules={**spec.modules, **linears})


def _guess_layouts(
    spec: FallbackSpec, order: Sequence[str | int]
) -> tuple[dict[str, FallbackLinear], dict[str, list[Runs]]]:
    """The linear layers with how their inputs divide, and how the outputs of some may."""
    linears = {key: each for key, each in spec.modules.items() if isinstance(each, FallbackLinear)}
    siblings: dict[str, dict[str, int]] = defaultdict(dict)
    for place, name in enumerate(order):
        if isinstance(name, str) and name in linears:
            siblings[name.rpartition(".")[0]].setdefault(name, place)
    layouts = {}
    for places in siblings.values():
        *earlier, (last, end) = places.items()
        inputs = linears[last].inputs
        for name, start in earlier:
            outputs = linears[name].outputs
            guesses: list[Runs] = [(inputs,), (inputs, inputs), (inputs._replace(size=2),)]
            for layer in (spec.layers[x] for x in order[start:end] if isinstance(x, int)):
                guesses = _head_layouts(layer)
                if inputs.width == layer.queries.width:
                    linears[last] = replace(linears[last], inputs=layer.queries)
            fitting = (runs for runs in guesses if sum(each.width for each in runs) == outputs)
            if found := list(dict.fromkeys(fitting)):
                layouts[name] = found
    return linears, layouts


def _head_layouts(layer: FallbackLayer) -> list[Runs]:
    """Alone; fused one after another; and fused head by head, with a gate or with K and V."""
    queries, keys = layer.queries, layer.keys
    by_head = [(queries._replace(size=parts * layer.head_size),) for parts in (2, 3)]
    return [(queries,), (keys,), (queries, keys, keys), (keys, keys), *by_head]


class _Trial:
    def __init__(self, on_meta: Any, spec: FallbackSpec, guessed: Container[str]) -> None:
        self._spec, self._guessed, model = spec, guessed, copy.deepcopy(on_meta)
        replacements = replace_modules(model, spec, torch.float32)
        _fill_in_weights(model)
        self._decoder = interface.find_decoder(model)
        self._partial_outputs: Mapping[str, Runs] = {}
        self._sums: list[float] = []  # of everything that the ranks read in one run
        self._called: set[str] = set()
        self._own = cache(_own_elements)
        token = torch.ones(1, dtype=torch.long)
        with torch.no_grad(), interface.use_attention(attend_to_own_row):
            model(**interface.step_inputs(token, token))  # the LM head runs only here
        for name, each in replacements.items():
            each.run = partial(self._run_module, name, each.run)
        self._expected = self._run({}, splits_attention=False)
        if not all(map(math.isfinite, self._expected)):
            raise ArithmeticError("the model's results on the stand-ins are not finite")

    def is_unchanged_by(self, outputs: Mapping[str, Runs], splits_attention: bool = False) -> bool:
        is_unchanged = self._run(outputs, splits_attention) == self._expected
        # Only the decoder runs, so this shows nothing about a layer that comes after it.
        return is_unchanged and outputs.keys() <= self._called

    @torch.no_grad()
    def _run(self, outputs: Mapping[str, Runs], splits_attention: bool) -> list[float]:
        self._partial_outputs, self._sums, layers = outputs, [], count()

        def attend(call: AttentionCall) -> Tensor:
            layer = self._spec.layers[next(layers)]
            for part, units in zip(call[:3], (layer.queries, layer.keys, layer.keys), strict=True):
                self._read(part.transpose(1, 2), units)
            result = torch.ones(1, _ROWS, layer.query_heads, layer.head_size)
            return self._spoil(result, (layer.queries,)) if splits_attention else result

        rows = torch.arange(_ROWS)
        inputs = interface.step_inputs(
            rows % self._spec.vocab_size, rows % self._spec.max_positions
        )
        with interface.use_attention(attend):
            self._read(self._decoder(**inputs).last_hidden_state)
        return self._sums

    def _run_module(self, name: str, stand_in: Callable[..., Tensor], *args: Tensor) -> Tensor:
        self._called.add(name)
        module = self._spec.modules.get(name)
        if not isinstance(module, FallbackLinear):
            return stand_in(*map(self._read, args))
        # One that may become column-parallel reads all of its input.
        result = stand_in(self._read(args[0], None if name in self._guessed else module.inputs))
        runs = self._partial_outputs.get(name)
        return self._spoil(result, runs) if runs else result

    def _read(self, x: Tensor, units: Units | None = None) -> Tensor:
        if units:
            x = x.reshape(_ROWS, -1).where(self._own(units), 0).view(x.shape)
        self._sums.append(float(x.sum(dtype=torch.float64)))
        return x

    def _spoil(self, x: Tensor, runs: Runs) -> Tensor:
        own = torch.cat([self._own(units) for units in runs], dim=1)
        return x.reshape(_ROWS, -1).where(own, math.nan).view(x.shape)


def _own_elements(units: Units) -> Tensor:
    """bool [rows, elements]. Runs that the ranks divide differently get their rows shuffled."""
    seed = hash((units.number, *(units.heads or ()))) % 2**32
    rows = torch.randperm(_ROWS, generator=torch.Generator().manual_seed(seed))[:, None]
    own = (torch.arange(units.number) >> rows // 2) % 2 == rows % 2
    return own.repeat_interleave(units.size, dim=1)


def _fill_in_weights(model: Any) -> None:
    """Give the weights that transformers keeps a value, which takes no memory."""
    for name, module in list(model.named_modules()):
        if holds_experts(module):  # they would take long to run, and mix all their channels
            model.set_submodule(name, Replacement(module, _mix_channels, torch.float32))
            continue
        tensors = *module.named_parameters(recurse=False), *module.named_buffers(recurse=False)
        for key, tensor in tensors:
            value = torch.tensor(0.5, dtype=None if tensor.is_floating_point() else tensor.dtype)
            value = value.expand(tensor.shape)
            is_parameter = isinstance(tensor, torch.nn.Parameter)
            setattr(module, key, torch.nn.Parameter(value, False) if is_parameter else value)


def _mix_channels(x: Tensor, *others: Tensor) -> Tensor:
    return (x + x.mean(-1, keepdim=True) + sum(each.sum() for each in others)).clamp(-2, 2)
