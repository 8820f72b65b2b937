"""Unpacks GPTQ and AWQ weights. They are stored transposed, with several codes in an int32.

    GPTQ  qweight [inputs / n, outputs]    AWQ  qweight [inputs, outputs / n]
    both  qzeros  [groups, outputs / n]    scales [groups, outputs]
    GPTQ  g_idx   [inputs], the group of each input

An int32 word holds n = 32 / bits codes, from its lowest bits up. AWQ packs them in the order
0, 2, 4, 6, 1, 3, 5, 7.
"""

import torch
from torch import Tensor

from plimsoll_proto.errors import StartError
from plimsoll_proto.sizes import ceil_div
from plimsoll_shard.spec.quantization import QuantizedFormat
from plimsoll_shard.weights.checkpoint import Checkpoint
from plimsoll_shard.weights.matrix import Matrix, MatrixSlice, Quantization, as_slice

_WORD_DTYPES = ("I32",)
_AWQ_REVERSE_ORDER = [0, 4, 1, 5, 2, 6, 3, 7]


def read_packed(
    checkpoint: Checkpoint, name: str, layout: QuantizedFormat, part: MatrixSlice
) -> Matrix:
    (outputs, inputs), rows, columns = part
    per_word, group_size = 32 // layout.bits, layout.group_size or inputs
    group_count, output_words = ceil_div(inputs, group_size), ceil_div(outputs, per_word)
    is_awq = layout.name == "awq"
    shape = (inputs, output_words) if is_awq else (ceil_div(inputs, per_word), outputs)
    codes = checkpoint.get(f"{name}.qweight", shape, _WORD_DTYPES)
    zeros = checkpoint.get(f"{name}.qzeros", (group_count, output_words), _WORD_DTYPES)
    scales = checkpoint.get(f"{name}.scales", (group_count, outputs))

    groups = torch.arange(inputs) // group_size
    if (layout.is_reordered and group_count > 1) or f"{name}.g_idx" in checkpoint:
        groups = checkpoint.get(f"{name}.g_idx", (inputs,), ("I32", "I64"))[...].long()
        if groups.min() < 0 or groups.max() >= group_count:
            raise StartError(f"{name}.g_idx names a group that {name}.scales does not have.")
    own_groups, groups = groups[as_slice(columns)].unique(return_inverse=True)

    def words_of(items: range) -> slice:
        return slice(items.start // per_word, ceil_div(items.stop, per_word))

    def unpack(words: Tensor, items: range) -> Tensor:
        """Each row has the words `words_of(items)`. Return the codes of `items` in each row."""
        fields = words.contiguous().view(torch.uint8)
        if layout.bits == 4:
            fields = torch.stack((fields & 15, fields >> 4), dim=2).flatten(1)
        if is_awq:
            fields = fields.unflatten(1, (-1, per_word))[:, :, _AWQ_REVERSE_ORDER].flatten(1)
        return fields.narrow(1, items.start % per_word, len(items))

    def read_codes(start: int, stop: int) -> Tensor:
        own = rows[start:stop]
        if is_awq:
            return unpack(codes[as_slice(columns), words_of(own)], own).T.contiguous()
        words = codes[words_of(columns), as_slice(own)]
        return unpack(words.T.clone(memory_format=torch.contiguous_format), columns).contiguous()

    def by_row(by_group: Tensor) -> Tensor:
        return by_group[own_groups].T.contiguous().float()

    def read_groups(start: int, stop: int) -> tuple[Tensor, Tensor]:
        own = rows[start:stop]
        # GPTQ's first format stores each zero point minus one, so 0 is stored as all ones.
        points = (unpack(zeros[:, words_of(own)], own) + layout.zero_offset) & (2**layout.bits - 1)
        own_scales = scales[:, as_slice(own)]
        return by_row(own_scales), by_row(points)

    quantization = Quantization(layout.bits, groups, read_groups)
    return Matrix(len(rows), len(columns), read_codes, quantization=quantization)
