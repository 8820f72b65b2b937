"""Reads a slice of a weight matrix, in whichever format the checkpoint has that layer."""

import logging
from collections.abc import Callable
from dataclasses import replace
from functools import partial

from torch import Tensor

from plimsoll_proto.errors import StartError
from plimsoll_shard.spec.quantization import QuantizationConfig, QuantizedFormat
from plimsoll_shard.weights.checkpoint import FLOAT_DTYPES, Checkpoint
from plimsoll_shard.weights.gptq_awq import read_gptq_or_awq
from plimsoll_shard.weights.matrix import (
    FloatMatrix,
    Matrix,
    MatrixSlice,
    QuantizedMatrix,
    Stack,
    as_slice,
)
from plimsoll_shard.weights.rounding import round_rows
from plimsoll_shard.weights.row_major import CODE_SUFFIXES, SCALE_SUFFIXES, read_row_major

log = logging.getLogger(__name__)

_QUANTIZED_SUFFIXES = (".qweight", *SCALE_SUFFIXES)
# Reads some rows and columns of a matrix of floats.
ReadFloats = Callable[[tuple[slice, slice]], Tensor]


class MatrixReader:
    """A layer's tensors show whether it is quantized, and the checkpoint's settings say how."""

    def __init__(
        self, checkpoint: Checkpoint, quantization: QuantizationConfig, is_from_flag: bool = False
    ) -> None:
        """`is_from_flag` is whether --quantize named the format."""
        self._checkpoint, self._quantization = checkpoint, quantization
        self._expects_codes = bool(quantization.formats) and not quantization.is_at_load
        has_codes = any(name.endswith(_QUANTIZED_SUFFIXES) for name in checkpoint.tensors)
        if self._expects_codes and not has_codes:
            problem = f"The checkpoint holds no {quantization.method} weights"
            if is_from_flag:
                raise StartError(f"{problem}. Only --quantize int8, int4 and fp8 quantize at load.")
            log.warning(f"{problem}, whatever its settings say. Loading it as it is.")

    def has(self, name: str, is_stacked: bool = False) -> bool:
        tensor = name if is_stacked else f"{name}.weight"
        names = f"{name}.qweight", *(tensor + suffix for suffix in CODE_SUFFIXES)
        return any(each in self._checkpoint for each in names)

    def linear(self, name: str, part: MatrixSlice, has_bias: bool = False) -> Matrix:
        matrix: Matrix | None = self._quantized(name, part)
        if matrix is None:
            matrix = self.from_floats(self._floats(f"{name}.weight", part), part)
        return replace(matrix, bias=self._bias(name, part, has_bias))

    def stacked_expert(
        self, name: str, stack: Stack, part: MatrixSlice, has_bias: bool = False
    ) -> Matrix:
        matrix: Matrix
        if self._has_codes(name):
            stack = stack._replace(is_transposed=stack.is_transposed and name in self._checkpoint)
            read = partial(read_row_major, self._checkpoint, name, part, stack)
            matrix = self._in_its_format(name, read)
        else:
            matrix = self.from_floats(self._floats(name, part, stack), part)
        if not has_bias:
            return matrix
        biases = self._checkpoint.get(f"{name}_bias", (stack.experts, part.full_shape[0]))
        return replace(matrix, bias=biases[stack.expert, as_slice(part.rows)].float())

    def dequantized(self, name: str, part: MatrixSlice, has_bias: bool = False) -> FloatMatrix:
        """Always as floats: for the embedding, the output layer and the experts' router."""
        if matrix := self._quantized(name, part):
            floats = matrix.dequantize()
        else:
            floats = float_slice(self._floats(f"{name}.weight", part), part)
        return replace(floats, bias=self._bias(name, part, has_bias))

    def _bias(self, name: str, part: MatrixSlice, has_bias: bool) -> Tensor | None:
        checkpoint, bias, outputs = self._checkpoint, f"{name}.bias", part.full_shape[0]
        if has_bias:
            return checkpoint.read_vector(bias, outputs)[as_slice(part.rows)]
        # AutoGPTQ gave every layer a bias, of zeros where the model has none.
        is_padded = bias in checkpoint and f"{name}.qweight" in checkpoint
        if is_padded and checkpoint.read_vector(bias, outputs).any():
            raise checkpoint.unexpected_error([bias])
        return None

    def _quantized(self, name: str, part: MatrixSlice) -> QuantizedMatrix | None:
        checkpoint, method, tensor = self._checkpoint, self._quantization.method, f"{name}.weight"
        if method in ("gptq", "awq"):
            read = partial(read_gptq_or_awq, checkpoint, name, part, method == "awq")
            return self._in_its_format(name, read) if f"{name}.qweight" in checkpoint else None
        read = partial(read_row_major, checkpoint, tensor, part, None)
        return self._in_its_format(name, read) if self._has_codes(tensor) else None

    def _has_codes(self, tensor: str) -> bool:
        found = (self._checkpoint.tensors.get(tensor + suffix) for suffix in CODE_SUFFIXES)
        stored = next(filter(None, found), None)
        return self._expects_codes and stored is not None and stored.dtype not in FLOAT_DTYPES

    def _in_its_format(
        self, name: str, read: Callable[[QuantizedFormat], QuantizedMatrix]
    ) -> QuantizedMatrix:
        """The settings may know a layer by another name than its tensors have.

        So if those do not fit the format for this name, the checkpoint's other formats are tried.
        """
        errors, quantization = [], self._quantization
        for quantized in filter(None, [quantization.format_of(name), *quantization.formats]):
            try:
                return read(quantized)
            except StartError as error:
                errors.append(error)
        raise errors[0]

    def from_floats(self, read: ReadFloats, part: MatrixSlice) -> Matrix:
        """Rounded, if the model is quantized as it loads."""
        if not self._quantization.is_at_load:
            return float_slice(read, part)
        whole_rows = float_slice(read, part._replace(columns=range(part.full_shape[1])))
        return round_rows(whole_rows, self._quantization.formats[0], part.columns)

    def _floats(self, tensor: str, part: MatrixSlice, stack: Stack | None = None) -> ReadFloats:
        count, index = ([stack.experts], [stack.expert]) if stack else ([], [])
        if stack and stack.is_transposed:
            stored = self._checkpoint.get(tensor, (*count, *part.full_shape[::-1])).transposed()
        else:
            stored = self._checkpoint.get(tensor, (*count, *part.full_shape))
        return lambda where: stored[*index, *where]


def float_slice(read: ReadFloats, part: MatrixSlice) -> FloatMatrix:
    def read_rows(start: int, stop: int) -> Tensor:
        return read((as_slice(part.rows[start:stop]), as_slice(part.columns)))

    return FloatMatrix(len(part.rows), len(part.columns), read_rows)
