"""Reads the formats that store a row of codes for each output: all but GPTQ and AWQ.

Their tensors are named by adding to the name of the float tensor that they replace.

    codes        nothing         FP8 or int8; ModelOpt's FP4, two to a byte
                 _packed         compressed-tensors: FP4 two to a byte, or integers in int32 words
                 _blocks         gpt-oss: FP4 as [rows, groups, 16 bytes]
    scales       _scale, _scales, or _scale_inv, which despite its name also multiplies
    NVFP4        _scale_2 multiplies the scales, and _global_scale divides them
    zero points  _zero_point     int8, or packed down the rows in int32 words

Codes fill a byte or a word from its lowest bits up. Packed integers are offset to be unsigned.
"""

import math
from collections.abc import Callable, Collection
from dataclasses import replace

import torch
from torch import Tensor

from plimsoll_proto.errors import StartError
from plimsoll_proto.sizes import ceil_div
from plimsoll_shard.spec.quantization import Code, QuantizedFormat
from plimsoll_shard.weights.checkpoint import FLOAT_DTYPES, Checkpoint
from plimsoll_shard.weights.codes import PackedCodes, as_integers
from plimsoll_shard.weights.groups import count_groups, read_groups
from plimsoll_shard.weights.matrix import (
    Layout,
    MatrixSlice,
    QuantizedMatrix,
    QuantizedRows,
    Stack,
    as_slice,
)
from plimsoll_shard.weights.stored import DTYPES, StoredTensor

CODE_SUFFIXES = ("_packed", "_blocks", "")
SCALE_SUFFIXES = ("_scale", "_scale_inv", "_scales")
_CODE_DTYPES = {
    Code.INT4: ("I32", "I8"),
    Code.INT8: ("I32", "I8"),
    Code.FP4: ("U8",),
    Code.FP8: ("F8_E4M3",),
}
_EXPONENT_DTYPES = ("U8", "F8_E8M0")


def read_row_major(
    checkpoint: Checkpoint,
    name: str,
    part: MatrixSlice,
    stack: Stack | None,
    quantized: QuantizedFormat,
) -> QuantizedMatrix:
    return _Reader(checkpoint, name, quantized, part, stack).matrix()


class _Reader:
    def __init__(
        self,
        checkpoint: Checkpoint,
        name: str,
        quantized: QuantizedFormat,
        part: MatrixSlice,
        stack: Stack | None,
    ) -> None:
        self._checkpoint, self._name, self._format, self._part = checkpoint, name, quantized, part
        self._stack = stack
        self._own_groups, self._groups = read_groups(checkpoint, f"{name}_g_idx", quantized, part)

    def matrix(self) -> QuantizedMatrix:
        read_codes, (read_scales, scale_dtype) = self._codes(), self._scales()
        read_zero_points, global_scale = self._zero_points(), self._global_scale()

        def read(start: int, stop: int) -> list[QuantizedRows]:
            own = self._part.rows[start:stop]
            zero_points = read_zero_points(own) if read_zero_points else None
            row_scales = None if global_scale is None else global_scale.expand(len(own))
            return [QuantizedRows(read_codes(own), read_scales(own), zero_points, row_scales)]

        has_zero_points, has_row_scales = read_zero_points is not None, global_scale is not None
        code, rounds_inputs = self._format.code, self._format.rounds_inputs
        layout = Layout(code, scale_dtype, has_zero_points, has_row_scales, rounds_inputs)
        return QuantizedMatrix(len(self._part.rows), layout, self._groups, read)

    def _codes(self) -> Callable[[range], PackedCodes]:
        (outputs, inputs), columns = self._part.full_shape, self._part.columns
        name, bits = self._find(CODE_SUFFIXES), self._format.code.bits
        dtype = self._checkpoint.dtype_of(name, _CODE_DTYPES[self._format.code])
        per_item = 1 if dtype == "I8" else 8 * DTYPES[dtype].itemsize // bits
        stored = self._get(name, (outputs, ceil_div(inputs, per_item)), [dtype])
        items = slice(columns.start // per_item, ceil_div(columns.stop, per_item))
        first = columns.start % per_item

        def read(rows: range) -> PackedCodes:
            data = stored[as_slice(rows), items]
            if dtype == "I8":  # a signed code in each byte, even if it has 4 bits
                return PackedCodes.of_bytes(data.view(torch.uint8) + 2 ** (bits - 1), bits)
            return PackedCodes.of_rows(data, bits, range(first, first + len(columns)))

        return read

    def _scales(self) -> tuple[Callable[[range], Tensor], torch.dtype]:
        name, quantized = self._find(SCALE_SUFFIXES), self._format
        if quantized.has_global_scale:
            read, dtype = self._by_group(name, ["F8_E4M3"]), torch.float8_e4m3fn
            return lambda rows: read(rows).view(dtype), dtype
        stored = self._checkpoint.dtype_of(name, [*FLOAT_DTYPES, *_EXPONENT_DTYPES])
        read = self._by_group(name, [stored])
        dtype = torch.float8_e8m0fnu if stored in _EXPONENT_DTYPES else DTYPES[stored]
        # Small groups keep the checkpoint's type. Others have the one that `plan` counts.
        kept = torch.float32 if quantized.scale_bytes == 4 else dtype
        return lambda rows: read(rows).view(dtype).to(kept), kept

    def _zero_points(self) -> Callable[[range], Tensor] | None:
        name, bits = f"{self._name}_zero_point", self._format.code.bits
        if not self._format.has_zero_points:
            # Early versions of compressed-tensors saved them even where they are all zero.
            if name in self._checkpoint and as_integers(self._checkpoint.read_any(name)).any():
                raise StartError(f"{name} is not zero, but config.json says symmetric.")
            return None
        if self._checkpoint.dtype_of(name, ["I32", "I8"]) == "I8":
            signed = self._by_group(name, ["I8"])
            return lambda rows: signed(rows) + 2 ** (bits - 1)
        (outputs, inputs), per_word = self._part.full_shape, 32 // bits
        shape = ceil_div(outputs, per_word), count_groups(self._format, inputs)
        stored = self._get(name, shape, ["I32"])

        def read(rows: range) -> Tensor:
            words = stored[rows.start // per_word : ceil_div(rows.stop, per_word), :]
            first = rows.start % per_word
            own = range(first, first + len(rows))
            return PackedCodes.of_rows(words[:, self._own_groups].T, bits, own).unpack().T

        return read

    def _global_scale(self) -> Tensor | None:
        if not self._format.has_global_scale:
            return None
        name = self._find(("_scale_2", "_global_scale"))
        scale = self._get(name, (1,), FLOAT_DTYPES)[...].float()
        return scale if name.endswith("_2") else 1 / scale

    def _by_group(self, name: str, dtypes: Collection[str]) -> Callable[[range], Tensor]:
        """Gives the bits of a value for each of some rows, and each of the slice's groups."""
        outputs, inputs = self._part.full_shape
        group_count, block_rows = count_groups(self._format, inputs), self._format.block_rows
        shape = self._checkpoint.shape_of(name)
        if group_count == 1 and math.prod(shape[1:] if self._stack else shape) == 1:
            block_rows = outputs  # one for the whole tensor
        stored = self._get(name, (ceil_div(outputs, block_rows), group_count), dtypes)

        def read(rows: range) -> Tensor:
            blocks = torch.arange(rows.start, rows.stop) // block_rows
            values = as_integers(stored[int(blocks[0]) : int(blocks[-1]) + 1, :])
            if len(self._own_groups) < group_count:
                values = values[:, self._own_groups]
            return values[blocks - blocks[0]] if block_rows > 1 else values

        return read

    def _find(self, suffixes: tuple[str, ...]) -> str:
        names = [self._name + suffix for suffix in suffixes]
        return next((name for name in names if name in self._checkpoint), names[0])

    def _get(self, name: str, shape: tuple[int, ...], dtypes: Collection[str]) -> StoredTensor:
        """This matrix's part of a tensor. Tools differ in how they split and pad its dimensions."""
        count, index, is_transposed = self._stack or Stack(1, 0)
        if is_transposed := is_transposed and len(shape) == 2:
            shape = shape[::-1]
        whole, found = (count, *shape), self._checkpoint.shape_of(name)
        if not _is_same_order(found, whole):
            raise self._checkpoint.shape_error(name, found, whole if self._stack else shape)
        stored = self._checkpoint.get(name, found, dtypes)
        if not stored.is_contiguous:
            raise StartError(f"{name} is not contiguous. Convert the checkpoint to safetensors.")
        size = stored.nbytes // count
        offset = stored.offset + index * size
        part = replace(stored, offset=offset, shape=shape, nbytes=size, strides=None)
        return part.transposed() if is_transposed else part


def _is_same_order(found: tuple[int, ...], wanted: tuple[int, ...]) -> bool:
    """Whether they differ only in dimensions of 1, and in a last dimension that is split."""
    have, want = ([size for size in shape if size != 1] for shape in (found, wanted))
    return have[: len(want) - 1] == want[:-1] and math.prod(have) == math.prod(want)
