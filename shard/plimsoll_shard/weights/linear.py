"""A part of a linear layer's matrix, from whichever form the checkpoint holds it in."""

import logging
from dataclasses import replace

import torch
from torch import Tensor

from plimsoll_proto.errors import StartError
from plimsoll_shard.spec.quantization import QuantizedFormat
from plimsoll_shard.weights.checkpoint import Checkpoint
from plimsoll_shard.weights.matrix import Matrix, Part, Quantization, as_slice
from plimsoll_shard.weights.packed import read_packed
from plimsoll_shard.weights.stored import Stored

log = logging.getLogger(__name__)

_INT8_ZERO = 128


class Linears:
    def __init__(
        self, checkpoint: Checkpoint, quantized: QuantizedFormat | None, is_asked: bool = False
    ) -> None:
        """`is_asked` is whether the user named the format, and not a file."""
        self._checkpoint = checkpoint
        self._rounds = quantized is not None and quantized.name == "int8"
        self._packing = None if self._rounds else quantized
        is_packed = any(name.endswith(".qweight") for name in checkpoint.tensors)
        if self._packing and not is_packed:
            problem = f"The checkpoint holds no {self._packing.name} weights"
            if is_asked:
                raise StartError(f"{problem}. Only --quantize int8 quantizes at load.")
            log.warning(f"{problem}, whatever its settings say. Loading it as it is.")

    def __contains__(self, name: str) -> bool:
        return f"{name}.weight" in self._checkpoint or f"{name}.qweight" in self._checkpoint

    def matrix(self, name: str, part: Part, has_bias: bool = False) -> Matrix:
        checkpoint, bias, outputs = self._checkpoint, f"{name}.bias", part.shape[0]
        # A quantized checkpoint may leave any layer in floats.
        if self._packing and f"{name}.qweight" in checkpoint:
            matrix = read_packed(checkpoint, name, self._packing, part)
            # AutoGPTQ gave every layer a bias, of zeros where the model has none.
            if not has_bias and bias in checkpoint and checkpoint.vector(bias, outputs).any():
                raise checkpoint.unknown([bias])
        else:
            matrix = self._plain(checkpoint.claim(f"{name}.weight", part.shape), part)
        if not has_bias:
            return matrix
        return replace(matrix, bias=checkpoint.vector(bias, outputs)[as_slice(part.rows)])

    def one_of(self, name: str, count: int, index: int, part: Part) -> Matrix:
        """From a tensor that holds `count` matrices."""
        return self._plain(self._checkpoint.claim(name, (count, *part.shape)), part, index)

    def floats(self, name: str, part: Part) -> Matrix:
        """For the embedding, the output layer and the experts' router."""
        if f"{name}.qweight" in self._checkpoint:
            return self.matrix(name, part).in_floats()
        return _read_floats(self._checkpoint.claim(f"{name}.weight", part.shape), part)

    def _plain(self, stored: Stored, part: Part, *index: int) -> Matrix:
        if not self._rounds:
            return _read_floats(stored, part, *index)
        # A row's scale comes from all of it, so that the codes are the same on any shard count.
        whole_rows = part._replace(columns=range(part.shape[1]))
        return _round_to_int8(_read_floats(stored, whole_rows, *index), part.columns)


def _read_floats(stored: Stored, part: Part, *index: int) -> Matrix:
    def read(start: int, stop: int) -> Tensor:
        return stored[*index, as_slice(part.rows[start:stop]), as_slice(part.columns)]

    return Matrix(len(part.rows), len(part.columns), read)


def _round_to_int8(matrix: Matrix, columns: range) -> Matrix:
    """To the nearest of 255 levels, spread evenly up to each row's largest weight."""
    scales = torch.empty(matrix.rows, 1)
    for start, piece in matrix.pieces():
        scales[start : start + len(piece)] = piece.abs().amax(dim=1, keepdim=True)
    scales = torch.where(scales > 0, scales / 127, 1)

    def read_codes(start: int, stop: int) -> Tensor:
        levels = matrix.read(start, stop)[:, as_slice(columns)] / scales[start:stop]
        return levels.round_().add_(_INT8_ZERO).byte()

    def read_groups(start: int, stop: int) -> tuple[Tensor, Tensor]:
        return scales[start:stop], torch.full_like(scales[start:stop], _INT8_ZERO)

    quantization = Quantization(8, torch.zeros(len(columns), dtype=torch.int64), read_groups)
    return Matrix(matrix.rows, len(columns), read_codes, quantization=quantization)
