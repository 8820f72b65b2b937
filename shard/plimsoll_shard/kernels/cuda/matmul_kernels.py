"""The matmuls that cuBLAS cannot do: with quantized weights, and grouped by expert.

As usual, x is [m, k] and the result [m, n]. Weights are [matrix][n][k], four-bit ones two to a
byte, the low half first. Each tile of `tile_k` quantized columns lies in one quantization group.
The scales and zeros are [matrix][group][2][n].
"""

import triton
import triton.language as tl


@triton.jit
def _load_weights(
    weights: tl.tensor,
    scales_and_zeros: tl.tensor | None,
    tile_groups: tl.tensor | None,
    matrix: tl.tensor,
    outputs: tl.tensor,
    first_column: tl.tensor,
    n: tl.tensor,
    k: tl.tensor,
    group_count: tl.tensor,
    bits: tl.constexpr,
    tile_k: tl.constexpr,
) -> tl.tensor:
    """One tile of a matrix, as floats."""
    is_output = outputs < n
    rows = (matrix.to(tl.int64) * n + outputs)[:, None]
    if tile_groups is None or scales_and_zeros is None:
        columns = first_column + tl.arange(0, tile_k)[None, :]
        inside = is_output[:, None] & (columns < k)
        values = tl.load(weights + rows * k + columns, mask=inside, other=0)
    else:
        # Counting in whole tiles lets the compiler see that the bytes are aligned.
        tiles, tile = k // tile_k, first_column // tile_k
        offsets = (rows * tiles + tile) * (tile_k * bits // 8) + tl.arange(0, tile_k * bits // 8)
        codes = tl.load(weights + offsets, mask=is_output[:, None], other=0)
        if bits == 4:
            codes = tl.interleave(codes & 15, codes >> 4)
        group = matrix.to(tl.int64) * group_count + tl.load(tile_groups + matrix * tiles + tile)
        pair = scales_and_zeros + group * 2 * n + outputs
        scales = tl.load(pair, mask=is_output, other=0).to(tl.float32)
        zeros = tl.load(pair + n, mask=is_output, other=0).to(tl.float32)
        values = (codes.to(tl.float32) - zeros[:, None]) * scales[:, None]
    return values


@triton.jit(do_not_specialize=["m"])
def matmul(
    x: tl.tensor,
    x_stride: tl.tensor,
    m: tl.tensor,
    counts: tl.tensor | None,
    sorted_rows: tl.tensor | None,
    weights: tl.tensor,
    scales_and_zeros: tl.tensor | None,
    tile_groups: tl.tensor | None,
    bias: tl.tensor | None,
    out: tl.tensor,
    out_stride: tl.tensor,
    n: tl.tensor,
    k: tl.tensor,
    group_count: tl.tensor,
    bits: tl.constexpr,
    matrices: tl.constexpr,
    padded_matrices: tl.constexpr,
    sorted_rows_stride: tl.constexpr,
    top_k: tl.constexpr,
    tile_m: tl.constexpr,
    tile_n: tl.constexpr,
    tile_k: tl.constexpr,
    stages: tl.constexpr,
) -> None:
    """One tile of `out`, which has `top_k` consecutive rows for each row of `x`.

    `counts` and `sorted_rows` are those of ExpertRows.
    """
    tile, lanes = tl.program_id(0), tl.arange(0, tile_m)
    if counts is None or sorted_rows is None:
        matrix, rows = tl.full((), 0, tl.int32), tile * tile_m + lanes
        is_row = rows < m
    else:
        experts = tl.arange(0, padded_matrices)
        tile_counts = tl.cdiv(tl.load(counts + experts, mask=experts < matrices, other=0), tile_m)
        is_before = tl.cumsum(tile_counts) <= tile
        matrix = tl.sum(is_before.to(tl.int32))
        if matrix >= matrices:
            return
        indexes = (tile - tl.sum(tl.where(is_before, tile_counts, 0))) * tile_m + lanes
        is_row = indexes < tl.load(counts + matrix)
        rows = tl.load(sorted_rows + matrix * sorted_rows_stride + indexes, mask=is_row, other=0)
    rows = rows.to(tl.int64)[:, None]
    outputs = tl.program_id(1) * tile_n + tl.arange(0, tile_n)

    # A single row is summed across its columns only at the end.
    sums = tl.zeros((tile_n, tile_k) if tile_m == 1 else (tile_m, tile_n), tl.float32)
    # The launch's own `num_stages` applies only to loops that have a dot in them.
    for first_column in tl.range(0, k, tile_k, num_stages=stages):
        columns = first_column + tl.arange(0, tile_k)[None, :]
        inside = is_row[:, None] & (columns < k)
        inputs = tl.load(x + rows // top_k * x_stride + columns, mask=inside, other=0)
        values = _load_weights(
            weights,
            scales_and_zeros,
            tile_groups,
            matrix,
            outputs,
            first_column,
            n,
            k,
            group_count,
            bits,
            tile_k,
        )
        if tile_m == 1:
            sums += inputs.to(tl.float32) * values.to(tl.float32)
        else:
            sums = tl.dot(inputs, tl.trans(values.to(inputs.dtype)), sums, input_precision="ieee")
    result = tl.sum(sums, axis=1)[None, :] if tile_m == 1 else sums
    is_output = (outputs < n)[None, :]
    if bias is not None:
        result += tl.load(bias + outputs[None, :], mask=is_output, other=0).to(tl.float32)
    tl.store(out + rows * out_stride + outputs[None, :], result, mask=is_row[:, None] & is_output)


@triton.jit(do_not_specialize=["first", "stop"])
def dequantize(
    weights: tl.tensor,
    scales_and_zeros: tl.tensor,
    tile_groups: tl.tensor,
    out: tl.tensor,
    first: tl.tensor,
    stop: tl.tensor,
    n: tl.tensor,
    k: tl.tensor,
    group_count: tl.tensor,
    bits: tl.constexpr,
    tile_n: tl.constexpr,
    tile_k: tl.constexpr,
) -> None:
    """Write the first matrix's rows from `first` to `stop` as floats."""
    first_column, rows = tl.program_id(0) * tile_k, tl.program_id(1) * tile_n + tl.arange(0, tile_n)
    matrix, outputs = tl.full((), 0, tl.int32), first + rows
    values = _load_weights(
        weights,
        scales_and_zeros,
        tile_groups,
        matrix,
        outputs,
        first_column,
        n,
        k,
        group_count,
        bits,
        tile_k,
    )
    offsets = rows[:, None] * k + first_column + tl.arange(0, tile_k)[None, :]
    tl.store(out + offsets, values, mask=(outputs < stop)[:, None])


@triton.jit
def permute_columns(
    x: tl.tensor,
    x_stride: tl.tensor,
    permutations: tl.tensor,
    row_experts: tl.tensor | None,
    out: tl.tensor,
    k: tl.tensor,
    top_k: tl.constexpr,
    tile: tl.constexpr,
) -> None:
    """Put a row's columns in the order of its matrix's packed columns, with zeros for padding."""
    row = tl.program_id(0).to(tl.int64)
    targets = tl.program_id(1) * tile + tl.arange(0, tile)
    if row_experts is not None:
        permutations += tl.load(row_experts + row) * k
    sources = tl.load(permutations + targets, mask=targets < k, other=-1)
    values = tl.load(x + row // top_k * x_stride + sources, mask=sources >= 0, other=0)
    tl.store(out + row * k + targets, values, mask=targets < k)
