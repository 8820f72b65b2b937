"""GPTQ's and AWQ's tensors. Each is stored transposed, with several codes in an int32.

    GPTQ  qweight [inputs / n, outputs]    AWQ  qweight [inputs, outputs / n]
    both  qzeros  [groups, outputs / n]    scales [groups, outputs]
    GPTQ  g_idx   [inputs], each one's group

A word holds n = 32 / bits codes, from its lowest bits up. AWQ puts the even ones first.
"""

import torch
from torch import Tensor

from plimsoll_proto.errors import StartError
from plimsoll_proto.sizes import ceil_div
from plimsoll_shard.spec.quantization import QuantizedFormat
from plimsoll_shard.weights.checkpoint import Checkpoint
from plimsoll_shard.weights.matrix import Matrix, Part, Quantization, as_slice

_WORDS = ("I32",)
_AWQ_PLACES = [0, 4, 1, 5, 2, 6, 3, 7]


def read_packed(checkpoint: Checkpoint, name: str, layout: QuantizedFormat, part: Part) -> Matrix:
    (outputs, inputs), rows, columns = part
    per_word, group_size = 32 // layout.bits, layout.group_size or inputs
    group_count, output_words = ceil_div(inputs, group_size), ceil_div(outputs, per_word)
    is_awq = layout.name == "awq"
    shape = (inputs, output_words) if is_awq else (ceil_div(inputs, per_word), outputs)
    codes = checkpoint.claim(f"{name}.qweight", shape, _WORDS)
    zeros = checkpoint.claim(f"{name}.qzeros", (group_count, output_words), _WORDS)
    scales = checkpoint.claim(f"{name}.scales", (group_count, outputs))

    groups = torch.arange(inputs) // group_size
    if (layout.is_reordered and group_count > 1) or f"{name}.g_idx" in checkpoint:
        groups = checkpoint.claim(f"{name}.g_idx", (inputs,), ("I32", "I64"))[...].long()
        if groups.min() < 0 or groups.max() >= group_count:
            raise StartError(f"{name}.g_idx names a group that {name}.scales does not have.")
    own_groups, groups = groups[as_slice(columns)].unique(return_inverse=True)

    def words_of(items: range) -> slice:
        return slice(items.start // per_word, ceil_div(items.stop, per_word))

    def unpack(words: Tensor, items: range) -> Tensor:
        """From rows of words_of(items) to rows of their codes."""
        fields = words.contiguous().view(torch.uint8)
        if layout.bits == 4:
            fields = torch.stack((fields & 15, fields >> 4), dim=2).flatten(1)
        if is_awq:
            fields = fields.unflatten(1, (-1, per_word))[:, :, _AWQ_PLACES].flatten(1)
        return fields.narrow(1, items.start % per_word, len(items))

    def read_codes(start: int, stop: int) -> Tensor:
        own = rows[start:stop]
        if is_awq:
            return unpack(codes[as_slice(columns), words_of(own)], own).T.contiguous()
        words = codes[words_of(columns), as_slice(own)]
        return unpack(words.T.clone(memory_format=torch.contiguous_format), columns).contiguous()

    def read_groups(start: int, stop: int) -> tuple[Tensor, Tensor]:
        own = rows[start:stop]
        # A zero point of 0, less one, has wrapped around.
        points = (unpack(zeros[:, words_of(own)], own) + layout.zero_offset) & (2**layout.bits - 1)
        steps = scales[:, as_slice(own)]
        return steps[own_groups].T.contiguous().float(), points[own_groups].T.contiguous().float()

    quantization = Quantization(layout.bits, groups, read_groups)
    return Matrix(len(rows), len(columns), read_codes, quantization=quantization)
