"""Reads the weights that a layer's spec declares."""

from dataclasses import replace
from typing import Protocol

from torch import Tensor

from plimsoll_shard.spec.decoder import TensorNames
from plimsoll_shard.spec.weights import KvScales, LinearWeight, Source, VectorWeight
from plimsoll_shard.weights.checkpoint import Checkpoint
from plimsoll_shard.weights.kv_scales import KvScaleReader
from plimsoll_shard.weights.matrix import Matrix, MatrixSlice, as_slice
from plimsoll_shard.weights.matrix_reader import MatrixReader


class Loader(Protocol):
    """A weight's full name is the decoder's prefix, `scope` (such as `layers.3.`) and its own."""

    def has(self, scope: str, weight: LinearWeight) -> bool: ...

    def matrix(self, scope: str, weight: LinearWeight, expert: int = 0) -> Matrix: ...

    def vector(self, scope: str, weight: VectorWeight) -> Tensor: ...

    def kv_scales(self, scope: str, weight: KvScales) -> Tensor:
        """float32 [2, the rank's KV heads], for keys and values. The default is 1."""


class CheckpointLoader:
    def __init__(
        self,
        checkpoint: Checkpoint,
        reader: MatrixReader,
        names: TensorNames,
        kv_scales: KvScaleReader,
    ) -> None:
        self._kv_scales = kv_scales
        self._checkpoint, self._reader, self._full_name = checkpoint, reader, names.full_name

    def has(self, scope: str, weight: LinearWeight) -> bool:
        return any(self._is_stored(scope, weight, source) for source in weight.sources)

    def matrix(self, scope: str, weight: LinearWeight, expert: int = 0) -> Matrix:
        stored = (each for each in weight.sources if self._is_stored(scope, weight, each))
        source = next(stored, weight.sources[0])
        name = self._full_name(scope, source.name.format(expert=expert))
        rows = range(source.first_row + weight.rows.start, source.first_row + weight.rows.stop)
        part = MatrixSlice(
            (source.fused_rows or weight.outputs, weight.inputs), rows, weight.columns
        )
        if _is_stacked(weight, source):
            return self._reader.stacked_expert(name, weight.experts, expert, part)
        if not weight.is_quantizable:
            return self._reader.dequantized(name, part)
        matrix = self._reader.linear(name, part, weight.has_bias)
        # A row-parallel layer's outputs are all-reduced, so only rank 0 adds the bias.
        return matrix if weight.columns.start == 0 else replace(matrix, bias=None)

    def vector(self, scope: str, weight: VectorWeight) -> Tensor:
        stored = self._checkpoint.read_vector(self._full_name(scope, weight.name), weight.size)
        return stored + weight.offset

    def kv_scales(self, scope: str, weight: KvScales) -> Tensor:
        return self._kv_scales.read(scope, weight.heads)[:, as_slice(weight.own)].contiguous()

    def _is_stored(self, scope: str, weight: LinearWeight, source: Source) -> bool:
        name = self._full_name(scope, source.name.format(expert=0))
        return self._reader.has(name, _is_stacked(weight, source))


def _is_stacked(weight: LinearWeight, source: Source) -> bool:
    return bool(weight.experts) and "{expert}" not in source.name
