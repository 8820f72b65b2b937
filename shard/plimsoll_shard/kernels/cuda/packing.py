"""Weights laid out on the GPU as `matmul_kernels` reads them, a piece at a time."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from plimsoll_shard.weights.matrix import Matrix, Quantization

_DENSE_RUN = 64
# Longer runs are quicker, but pad more where groups are short or uneven.
_RUNS = (128, 64, 32)
_TOLERATED_PADDING = 1.07


class Bank(NamedTuple):
    """Matrices of one shape."""

    weights: Tensor
    bias: Tensor | None
    depth: int  # the columns, with their padding
    run: int = _DENSE_RUN
    bits: int = 0  # where the weights are quantized
    scaling: Tensor | None = None
    run_groups: Tensor | None = None
    # Which column belongs at each place, unless that is where it is.
    orders: Tensor | None = None


def pack(matrices: Sequence[Sequence[Matrix]], dtype: torch.dtype, device: torch.device) -> Bank:
    """Each matrix is given as parts, which go one below the other."""
    first = matrices[0]
    outputs, columns = sum(part.rows for part in first), first[0].columns
    biases = [part.bias for part in first if part.bias is not None]
    bias = torch.cat(biases).to(device, dtype) if biases else None
    formats = [parts[0].quantization for parts in matrices if parts[0].quantization]
    if formats:
        return _pack_quantized(matrices, formats, outputs, device)._replace(bias=bias)
    weights = torch.empty(len(matrices), outputs, columns, dtype=dtype, device=device)
    for whole, parts in zip(weights, matrices, strict=True):
        for target, part in zip(whole.split([part.rows for part in parts]), parts, strict=True):
            for start, piece in part.pieces():
                target[start : start + len(piece)] = piece
    return Bank(weights, bias, columns)


def _pack_quantized(
    matrices: Sequence[Sequence[Matrix]],
    formats: list[Quantization],
    outputs: int,
    device: torch.device,
) -> Bank:
    bits, columns = formats[0].bits, len(formats[0].groups)
    for run in _RUNS:
        layouts = [how.in_runs(run) for how in formats]
        depth = max(len(order) for order, _ in layouts)
        if depth <= _TOLERATED_PADDING * columns:
            break
    orders = torch.stack([F.pad(order, (0, depth - len(order)), value=-1) for order, _ in layouts])
    run_groups = torch.stack([F.pad(each, (0, depth // run - len(each))) for _, each in layouts])
    is_in_order = depth == columns and bool((orders == torch.arange(depth)).all())
    groups, orders = int(run_groups.max()) + 1, orders.to(device)

    weights = torch.empty(
        len(matrices), outputs, depth * bits // 8, dtype=torch.uint8, device=device
    )
    scaling = torch.zeros(len(matrices), groups, 2, outputs, dtype=torch.float16, device=device)
    for index, parts in enumerate(matrices):
        line = 0
        for part in parts:
            assert part.quantization is not None
            for start, codes in part.pieces():
                lines, line = slice(line, line + len(codes)), line + len(codes)
                pairs = torch.stack(part.quantization.read(start, start + len(codes)))
                # GPTQ's and AWQ's scales are float16. Others may need all their bits.
                if not torch.equal(pairs.half().float(), pairs):
                    scaling = scaling.float()
                scaling[index, : pairs.shape[2], :, lines] = pairs.permute(2, 0, 1).to(device)
                codes = codes.to(device)[:, orders[index]]
                weights[index, lines] = codes[:, ::2] | codes[:, 1::2] << 4 if bits == 4 else codes
    run_groups = run_groups.to(device, torch.int32)
    return Bank(
        weights, None, depth, run, bits, scaling, run_groups, None if is_in_order else orders.int()
    )
