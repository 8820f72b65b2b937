"""Reads GPTQ and AWQ weights. They are stored transposed, with several codes in an int32.

    GPTQ  qweight [inputs / n, outputs]    AWQ  qweight [inputs, outputs / n]
    both  qzeros  [groups, outputs / n]    scales [groups, outputs]
    GPTQ  g_idx   [inputs], the group of each input

An int32 word holds n = 32 / bits codes, from its lowest bits up. AWQ packs them in the order
0, 2, 4, 6, 1, 3, 5, 7.
"""

import torch
from torch import Tensor

from plimsoll_proto.sizes import ceil_div
from plimsoll_shard.spec.quantization import QuantizedFormat
from plimsoll_shard.weights.checkpoint import Checkpoint
from plimsoll_shard.weights.codes import PackedCodes, offsets
from plimsoll_shard.weights.groups import count_groups, read_groups
from plimsoll_shard.weights.matrix import (
    Layout,
    MatrixSlice,
    QuantizedMatrix,
    QuantizedRows,
    as_slice,
)
from plimsoll_shard.weights.stored import DTYPES

_WORD_DTYPES = ("I32",)
_AWQ_PLACES = torch.tensor([0, 4, 1, 5, 2, 6, 3, 7], dtype=torch.int32)


def read_gptq_or_awq(
    checkpoint: Checkpoint, name: str, part: MatrixSlice, is_awq: bool, quantized: QuantizedFormat
) -> QuantizedMatrix:
    (outputs, inputs), rows, columns = part
    bits, group_count = quantized.code.bits, count_groups(quantized, inputs)
    per_word = 32 // bits
    output_words = ceil_div(outputs, per_word)
    shape = (inputs, output_words) if is_awq else (ceil_div(inputs, per_word), outputs)
    codes = checkpoint.get(f"{name}.qweight", shape, _WORD_DTYPES)
    zeros = checkpoint.get(f"{name}.qzeros", (group_count, output_words), _WORD_DTYPES)
    scales = checkpoint.get(f"{name}.scales", (group_count, outputs))
    own_groups, groups = read_groups(checkpoint, f"{name}.g_idx", quantized, part)

    def words_of(items: range) -> slice:
        return slice(items.start // per_word, ceil_div(items.stop, per_word))

    def offsets_in_words(items: range, word_stride: int) -> Tensor:
        """In bits from the first of `words_of(items)`, which are `word_stride` words apart."""
        numbers = offsets(items, 1) - items.start // per_word * per_word
        places = _AWQ_PLACES[numbers % per_word] if is_awq else numbers % per_word
        return numbers // per_word * (32 * word_stride) + places * bits

    def packed_by_output(words: Tensor, own: range) -> PackedCodes:
        lines = offsets(range(len(words)), 32 * words.shape[1])
        return PackedCodes(words.view(-1).view(torch.uint8), bits, offsets_in_words(own, 1), lines)

    def read_codes(own: range) -> PackedCodes:
        if is_awq:
            return packed_by_output(codes[as_slice(columns), words_of(own)], own)
        data = codes[words_of(columns), as_slice(own)].view(-1).view(torch.uint8)
        row_offsets = offsets(range(len(own)), 32)
        return PackedCodes(data, bits, row_offsets, offsets_in_words(columns, len(own)))

    def read(start: int, stop: int) -> list[QuantizedRows]:
        own = rows[start:stop]
        stored = packed_by_output(zeros[:, words_of(own)][own_groups], own).unpack()
        # GPTQ's first format stores each zero point minus one, so 0 is stored as all ones.
        zero_points = (stored + quantized.zero_offset) & (2**bits - 1)
        own_scales = scales[:, as_slice(own)][own_groups].T
        return [QuantizedRows(read_codes(own), own_scales, zero_points)]

    layout = Layout(quantized.code, DTYPES[scales.dtype], has_zero_points=True)
    return QuantizedMatrix(len(rows), layout, groups, read)
