"""Reads the weights that a layer's spec declares."""

from dataclasses import replace
from typing import Protocol

from torch import Tensor

from plimsoll_shard.spec.decoder import TensorNames
from plimsoll_shard.spec.weights import LinearWeight, Source, VectorWeight
from plimsoll_shard.weights.checkpoint import Checkpoint
from plimsoll_shard.weights.linear import Linears
from plimsoll_shard.weights.matrix import Matrix, Part


class Loader(Protocol):
    """A weight's name is relative to `scope`, such as `layers.3.`, and that to the decoder."""

    def has(self, scope: str, weight: LinearWeight) -> bool: ...

    def matrix(self, scope: str, weight: LinearWeight, expert: int = 0) -> Matrix: ...

    def vector(self, scope: str, weight: VectorWeight) -> Tensor: ...


class CheckpointLoader:
    def __init__(self, checkpoint: Checkpoint, linears: Linears, names: TensorNames) -> None:
        self._checkpoint, self._linears, self._names = checkpoint, linears, names

    def has(self, scope: str, weight: LinearWeight) -> bool:
        return any(self._is_stored(scope, weight, source) for source in weight.sources)

    def matrix(self, scope: str, weight: LinearWeight, expert: int = 0) -> Matrix:
        stored = (each for each in weight.sources if self._is_stored(scope, weight, each))
        source = next(stored, weight.sources[0])
        name = self._full_name(scope, source.name.format(expert=expert))
        rows = range(source.first_row + weight.rows.start, source.first_row + weight.rows.stop)
        part = Part((source.fused_rows or weight.outputs, weight.inputs), rows, weight.columns)
        if _is_stacked(weight, source):
            return self._linears.one_of(name, weight.experts, expert, part)
        if not weight.is_quantizable:
            return self._linears.floats(name, part)
        matrix = self._linears.matrix(name, part, weight.has_bias)
        # Where the ranks' results are summed, only the first may add the bias.
        return matrix if weight.columns.start == 0 else replace(matrix, bias=None)

    def vector(self, scope: str, weight: VectorWeight) -> Tensor:
        stored = self._checkpoint.vector(self._full_name(scope, weight.name), weight.size)
        return stored + weight.offset

    def _is_stored(self, scope: str, weight: LinearWeight, source: Source) -> bool:
        name = self._full_name(scope, source.name.format(expert=0))
        return name in (self._checkpoint if _is_stacked(weight, source) else self._linears)

    def _full_name(self, scope: str, name: str) -> str:
        if scope + name == "lm_head":  # the one weight that lies outside the decoder
            return self._names.head
        return f"{self._names.decoder}.{scope}{name}"


def _is_stacked(weight: LinearWeight, source: Source) -> bool:
    return bool(weight.experts) and "{expert}" not in source.name
