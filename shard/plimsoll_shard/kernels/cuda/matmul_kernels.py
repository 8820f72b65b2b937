"""The matmuls that cuBLAS cannot do: with quantized weights, and grouped by expert.

As usual, x is [m, k] and the result [m, n]. Weights are [matrix][n][k], four-bit ones two to a
byte, the low half first. Each `run` of quantized columns lies in one quantization group. Scales and
zero points are [matrix][group][n], and row scales and biases [matrix][n].
"""

import triton
import triton.language as tl

from plimsoll_shard.kernels.cuda.float8 import E2M1_FACTOR, E4M3_FACTOR, decode_e2m1, decode_e4m3


@triton.jit
def _decode_scales(bits: tl.tensor, scale_type: tl.constexpr) -> tl.tensor:
    """They are held as integers, since an older GPU has no bfloat16 and no 8-bit floats."""
    if scale_type == "float16":
        scales = bits.to(tl.float16, bitcast=True).to(tl.float32)
    elif scale_type == "float8_e4m3fn":
        scales = decode_e4m3(bits).to(tl.float32) * E4M3_FACTOR
    else:
        shift: tl.constexpr = (
            0 if scale_type == "float32" else 16 if scale_type == "bfloat16" else 23
        )
        scales = (bits.to(tl.int32) << shift).to(tl.float32, bitcast=True)
    return scales


@triton.jit
def _load_weights(
    weights: tl.tensor,
    scales: tl.tensor | None,
    zero_points: tl.tensor | None,
    row_scales: tl.tensor | None,
    run_groups: tl.tensor | None,
    group_count: tl.tensor,
    code: tl.constexpr,
    scale_type: tl.constexpr,
    run: tl.constexpr,
    matrix: tl.tensor,
    outputs: tl.tensor,
    first_column: tl.tensor,
    n: tl.tensor,
    k: tl.tensor,
    tile_n: tl.constexpr,
    tile_k: tl.constexpr,
) -> tl.tensor:
    """One tile of a matrix, as floats."""
    is_output = (outputs < n)[:, None]
    rows = (matrix.to(tl.int64) * n + outputs)[:, None]
    if scales is None or run_groups is None:
        columns = first_column + tl.arange(0, tile_k)[None, :]
        values = tl.load(weights + rows * k + columns, mask=is_output & (columns < k), other=0)
    else:
        # Counting in whole tiles lets the compiler see that the bytes are aligned.
        tiles, tile = k // tile_k, first_column // tile_k
        tile_bytes: tl.constexpr = tile_k // 2 if code == "int4" or code == "fp4" else tile_k
        offsets = (rows * tiles + tile) * tile_bytes + tl.arange(0, tile_bytes)
        codes = tl.load(weights + offsets, mask=is_output, other=0)
        if tile_bytes < tile_k:
            codes = tl.interleave(codes & 15, codes >> 4)

        runs: tl.constexpr = tile_k // run
        groups = tl.load(run_groups + (matrix * tiles + tile) * runs + tl.arange(0, runs))
        places = (matrix.to(tl.int64) * group_count + groups[None, :]) * n + outputs[:, None]
        factors = _decode_scales(tl.load(scales + places, mask=is_output, other=0), scale_type)
        if row_scales is not None:
            factors *= tl.load(row_scales + rows, mask=is_output, other=0)
        if code == "fp8":
            values, factors = decode_e4m3(codes).to(tl.float32), factors * E4M3_FACTOR
        elif code == "fp4":
            values, factors = decode_e2m1(codes).to(tl.float32), factors * E2M1_FACTOR
        elif zero_points is None:
            values = codes.to(tl.float32) - (8 if code == "int4" else 128)
        else:
            points = tl.load(zero_points + places, mask=is_output, other=0).to(tl.float32)
            values = codes.to(tl.float32) - _for_each_column(points, tile_n, runs, run)
        values *= _for_each_column(factors, tile_n, runs, run)
    return values


@triton.jit
def _for_each_column(
    by_run: tl.tensor, tile_n: tl.constexpr, runs: tl.constexpr, run: tl.constexpr
) -> tl.tensor:
    if runs > 1:
        by_run = by_run[:, :, None].broadcast_to(tile_n, runs, run).reshape(tile_n, runs * run)
    return by_run


@triton.jit(do_not_specialize=["m"])
def matmul(
    x: tl.tensor,
    x_stride: tl.tensor,
    m: tl.tensor,
    counts: tl.tensor | None,
    sorted_rows: tl.tensor | None,
    weights: tl.tensor,
    scales: tl.tensor | None,
    zero_points: tl.tensor | None,
    row_scales: tl.tensor | None,
    run_groups: tl.tensor | None,
    group_count: tl.tensor,
    code: tl.constexpr,
    scale_type: tl.constexpr,
    run: tl.constexpr,
    bias: tl.tensor | None,
    out: tl.tensor,
    out_stride: tl.tensor,
    n: tl.tensor,
    k: tl.tensor,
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
            scales,
            zero_points,
            row_scales,
            run_groups,
            group_count,
            code,
            scale_type,
            run,
            matrix,
            outputs,
            first_column,
            n,
            k,
            tile_n,
            tile_k,
        )
        if tile_m == 1:
            sums += inputs.to(tl.float32) * values.to(tl.float32)
        else:
            sums = tl.dot(inputs, tl.trans(values.to(inputs.dtype)), sums, input_precision="ieee")
    result = tl.sum(sums, axis=1)[None, :] if tile_m == 1 else sums
    is_output = (outputs < n)[None, :]
    if bias is not None:
        bias += matrix * n
        result += tl.load(bias + outputs[None, :], mask=is_output, other=0).to(tl.float32)
    tl.store(out + rows * out_stride + outputs[None, :], result, mask=is_row[:, None] & is_output)


@triton.jit(do_not_specialize=["first", "stop"])
def dequantize(
    weights: tl.tensor,
    scales: tl.tensor | None,
    zero_points: tl.tensor | None,
    row_scales: tl.tensor | None,
    run_groups: tl.tensor | None,
    group_count: tl.tensor,
    code: tl.constexpr,
    scale_type: tl.constexpr,
    run: tl.constexpr,
    out: tl.tensor,
    first: tl.tensor,
    stop: tl.tensor,
    n: tl.tensor,
    k: tl.tensor,
    tile_n: tl.constexpr,
    tile_k: tl.constexpr,
) -> None:
    """Write the first matrix's rows from `first` to `stop` as floats."""
    first_column, rows = tl.program_id(0) * tile_k, tl.program_id(1) * tile_n + tl.arange(0, tile_n)
    matrix, outputs = tl.full((), 0, tl.int32), first + rows
    values = _load_weights(
        weights,
        scales,
        zero_points,
        row_scales,
        run_groups,
        group_count,
        code,
        scale_type,
        run,
        matrix,
        outputs,
        first_column,
        n,
        k,
        tile_n,
        tile_k,
    )
    offsets = rows[:, None] * k + first_column + tl.arange(0, tile_k)[None, :]
    tl.store(out + offsets, values, mask=(outputs < stop)[:, None])


@triton.jit(do_not_specialize=["first_expert"])
def permute_columns(
    x: tl.tensor,
    x_stride: tl.tensor,
    permutations: tl.tensor,
    row_experts: tl.tensor | None,
    first_expert: tl.tensor,
    matrices: tl.constexpr,
    out: tl.tensor,
    k: tl.tensor,
    top_k: tl.constexpr,
    tile: tl.constexpr,
) -> None:
    """Put a row's columns in the order of its matrix's packed columns, with zeros for padding."""
    row = tl.program_id(0).to(tl.int64)
    targets = tl.program_id(1) * tile + tl.arange(0, tile)
    if row_experts is not None:
        matrix = tl.load(row_experts + row) - first_expert
        if (matrix < 0) | (matrix >= matrices):
            return
        permutations += matrix * k
    sources = tl.load(permutations + targets, mask=targets < k, other=-1)
    values = tl.load(x + row // top_k * x_stride + sources, mask=sources >= 0, other=0)
    tl.store(out + row * k + targets, values, mask=targets < k)
