"""Reads a slice of a weight matrix: floats, GPTQ or AWQ, or floats quantized to int8 at load."""

import logging
from dataclasses import replace

import torch
from torch import Tensor

from plimsoll_proto.errors import StartError
from plimsoll_shard.spec.quantization import QuantizedFormat
from plimsoll_shard.weights.checkpoint import Checkpoint
from plimsoll_shard.weights.gptq_awq import read_packed
from plimsoll_shard.weights.matrix import Matrix, MatrixSlice, Quantization, as_slice
from plimsoll_shard.weights.stored import StoredTensor

log = logging.getLogger(__name__)

_INT8_ZERO_POINT = 128


class MatrixReader:
    def __init__(
        self, checkpoint: Checkpoint, quantized: QuantizedFormat | None, is_from_flag: bool = False
    ) -> None:
        """`is_from_flag` is whether --quantize named the format, and not the model's files."""
        self._checkpoint = checkpoint
        self._quantizes_at_load = quantized is not None and quantized.name == "int8"
        self._packed_format = None if self._quantizes_at_load else quantized
        is_packed = any(name.endswith(".qweight") for name in checkpoint.tensors)
        if self._packed_format and not is_packed:
            problem = f"The checkpoint holds no {self._packed_format.name} weights"
            if is_from_flag:
                raise StartError(f"{problem}. Only --quantize int8 quantizes at load.")
            log.warning(f"{problem}, whatever its settings say. Loading it as it is.")

    def __contains__(self, name: str) -> bool:
        return f"{name}.weight" in self._checkpoint or f"{name}.qweight" in self._checkpoint

    def linear(self, name: str, part: MatrixSlice, has_bias: bool = False) -> Matrix:
        checkpoint, bias, outputs = self._checkpoint, f"{name}.bias", part.full_shape[0]
        # A quantized checkpoint may leave any layer unquantized.
        if self._packed_format and f"{name}.qweight" in checkpoint:
            matrix = read_packed(checkpoint, name, self._packed_format, part)
            # AutoGPTQ gave every layer a bias, of zeros where the model has none.
            if not has_bias and bias in checkpoint and checkpoint.read_vector(bias, outputs).any():
                raise checkpoint.unexpected_error([bias])
        else:
            matrix = self._from_floats(checkpoint.get(f"{name}.weight", part.full_shape), part)
        if not has_bias:
            return matrix
        return replace(matrix, bias=checkpoint.read_vector(bias, outputs)[as_slice(part.rows)])

    def stacked_expert(self, name: str, count: int, index: int, part: MatrixSlice) -> Matrix:
        """One expert's matrix, from a tensor that stacks those of `count` experts."""
        return self._from_floats(self._checkpoint.get(name, (count, *part.full_shape)), part, index)

    def dequantized(self, name: str, part: MatrixSlice) -> Matrix:
        """Always as floats: for the embedding, the output layer and the experts' router."""
        if f"{name}.qweight" in self._checkpoint:
            return self.linear(name, part).dequantize()
        return _read_floats(self._checkpoint.get(f"{name}.weight", part.full_shape), part)

    def _from_floats(self, stored: StoredTensor, part: MatrixSlice, *index: int) -> Matrix:
        if not self._quantizes_at_load:
            return _read_floats(stored, part, *index)
        # Take the scale from the whole row, so that the codes are the same on any shard count.
        whole_rows = part._replace(columns=range(part.full_shape[1]))
        return _quantize_to_int8(_read_floats(stored, whole_rows, *index), part.columns)


def _read_floats(stored: StoredTensor, part: MatrixSlice, *index: int) -> Matrix:
    def read(start: int, stop: int) -> Tensor:
        return stored[*index, as_slice(part.rows[start:stop]), as_slice(part.columns)]

    return Matrix(len(part.rows), len(part.columns), read)


def _quantize_to_int8(matrix: Matrix, columns: range) -> Matrix:
    """Symmetric round-to-nearest, with one scale for each row. Only `columns` are kept."""
    scales = torch.empty(matrix.rows, 1)
    for start, piece in matrix.pieces():
        scales[start : start + len(piece)] = piece.abs().amax(dim=1, keepdim=True)
    scales = torch.where(scales > 0, scales / 127, 1)

    def read_codes(start: int, stop: int) -> Tensor:
        levels = matrix.read(start, stop)[:, as_slice(columns)] / scales[start:stop]
        return levels.round_().add_(_INT8_ZERO_POINT).byte()

    def read_groups(start: int, stop: int) -> tuple[Tensor, Tensor]:
        return scales[start:stop], torch.full_like(scales[start:stop], _INT8_ZERO_POINT)

    quantization = Quantization(8, torch.zeros(len(columns), dtype=torch.int64), read_groups)
    return Matrix(matrix.rows, len(columns), read_codes, quantization=quantization)
