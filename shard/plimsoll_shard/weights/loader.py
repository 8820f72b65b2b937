"""Reads the weights that a layer's spec declares."""

from dataclasses import replace
from typing import Protocol

import torch
from torch import Tensor

from plimsoll_proto.errors import StartError
from plimsoll_shard.spec.decoder import TensorNames
from plimsoll_shard.spec.weights import KvScales, LinearWeight, Source, VectorWeight
from plimsoll_shard.weights.checkpoint import Checkpoint
from plimsoll_shard.weights.matrix import Matrix, MatrixSlice, as_slice
from plimsoll_shard.weights.matrix_reader import MatrixReader

# Within an attention layer, where {} is k or v: compressed-tensors' name, ModelOpt's, and old ones.
_KV_SCALE_NAMES = ("{}_scale", "{0}_proj.{0}_scale", "{}_proj.output_scale", "kv_scale")


class Loader(Protocol):
    """A weight's full name is the decoder's prefix, `scope` (such as `layers.3.`) and its own."""

    def has(self, scope: str, weight: LinearWeight) -> bool: ...

    def matrix(self, scope: str, weight: LinearWeight, expert: int = 0) -> Matrix: ...

    def vector(self, scope: str, weight: VectorWeight) -> Tensor: ...

    def kv_scales(self, scope: str, weight: KvScales) -> Tensor:
        """float32 [2, the rank's KV heads], for keys and values. The default is 1."""


class CheckpointLoader:
    def __init__(self, checkpoint: Checkpoint, reader: MatrixReader, names: TensorNames) -> None:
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
        layer, scales = self._full_name(scope, weight.name), torch.ones(2, weight.heads)
        for row, kind in zip(scales, "kv", strict=True):
            names = (f"{layer}.{each.format(kind)}" for each in _KV_SCALE_NAMES)
            if name := next((each for each in names if each in self._checkpoint), None):
                stored = self._checkpoint.read_any(name).float().flatten()
                is_valid = (stored.isfinite() & (stored > 0)).all()
                if len(stored) not in (1, weight.heads) or not is_valid:
                    raise StartError(
                        f"{name} is neither one positive number nor one for each KV head. "
                        "Leave out --kv-cache-dtype, or use fp8_e5m2, which needs no scales."
                    )
                row.copy_(stored)
        return scales[:, as_slice(weight.own)].contiguous()

    def _is_stored(self, scope: str, weight: LinearWeight, source: Source) -> bool:
        name = self._full_name(scope, source.name.format(expert=0))
        return self._reader.has(name, _is_stacked(weight, source))


def _is_stacked(weight: LinearWeight, source: Source) -> bool:
    return bool(weight.experts) and "{expert}" not in source.name
