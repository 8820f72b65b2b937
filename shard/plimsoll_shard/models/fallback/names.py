"""Finds a model's parameters among a checkpoint's tensors, by transformers' conversion tables."""

import re
from collections import defaultdict
from collections.abc import Iterable
from typing import Any, NamedTuple

from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import (
    Concatenate,
    MergeModulelist,
    WeightConverter,
    WeightRenaming,
    dot_natural_key,
    rename_source_key,
)

# The tensors that make up one parameter. Usually that is [[name]]. Experts that are stored one by
# one have a list of them all for each matrix in the parameter, such as the gate and the up.
Sources = list[list[str]]


def float_name(tensor: str) -> str:
    """The name that a tensor of packed codes would have if it held floats."""
    return re.sub(r"_(packed|blocks)$", "", re.sub(r"\.qweight$", ".weight", tensor))


class Found(NamedTuple):
    # For each parameter that the checkpoint has. None if only transformers can convert it.
    sources: dict[str, Sources | None]
    tensors: set[str]  # all that are part of some parameter, by their names as floats


def find_sources(model: Any, tensors: Iterable[str]) -> Found:
    mapping, state = get_model_conversion_mapping(model), model.state_dict()
    renamings = [each for each in mapping if isinstance(each, WeightRenaming)]
    converters = [each for each in mapping if isinstance(each, WeightConverter)]
    prefix = model.base_model_prefix
    found: dict[str, dict[str | None, list[str]]] = defaultdict(lambda: defaultdict(list))
    for name in sorted(set(map(float_name, tensors)), key=dot_natural_key):
        target, pattern = rename_source_key(name, renamings, converters, prefix, state)
        if target not in state and name in state:
            target, pattern = name, None
        if target in state:
            found[target][pattern].append(name)

    def sources(target: str, by_pattern: dict[str | None, list[str]]) -> Sources | None:
        if by_pattern.keys() == {None}:
            return [by_pattern[None]] if len(by_pattern[None]) == 1 else None
        for converter in filter(_stacks_experts, converters):
            is_complete = all(len(names) == len(state[target]) for names in by_pattern.values())
            if is_complete and by_pattern.keys() == set(converter.source_patterns):
                return [by_pattern[pattern] for pattern in converter.source_patterns]
        return None

    return Found(
        {target: sources(target, by_pattern) for target, by_pattern in found.items()},
        {name for by_pattern in found.values() for names in by_pattern.values() for name in names},
    )


def _stacks_experts(converter: Any) -> bool:
    steps = [(type(each), getattr(each, "dim", None)) for each in converter.operations]
    expected = [(MergeModulelist, 0), (Concatenate, 1)][: len(converter.source_patterns)]
    return len(converter.target_patterns) == 1 and steps == expected
