"""The matmuls that cuBLAS cannot do: with quantized weights, and grouped by expert.

As usual, x is [m, k] and the result [m, n]. `dequantization` has the layout of the weights, and
biases are [matrix][n]. A tile is computed transposed, as weights times activations: Hopper's tensor
cores take only the first operand from registers, and only the second may have as few as 8 rows.
"""

import triton
import triton.language as tl

from plimsoll_shard.kernels.cuda.dequantization import decode_scales, load_weights
from plimsoll_shard.kernels.cuda.launching import wait_for_previous_kernel


@triton.jit(do_not_specialize=["m", "splits"])
def matmul(
    x: tl.tensor,
    x_stride: tl.tensor,
    x_scales: tl.tensor | None,
    m: tl.tensor,
    counts: tl.tensor | None,
    sorted_rows: tl.tensor | None,
    weights: tl.tensor,
    scales: tl.tensor | None,
    zero_points: tl.tensor | None,
    row_scales: tl.tensor | None,
    run_groups: tl.tensor | None,
    group_count: tl.tensor,
    bits: tl.constexpr,
    is_integer: tl.constexpr,
    scale_type: tl.constexpr,
    run: tl.constexpr,
    adjacent: tl.constexpr,
    has_fp8: tl.constexpr,
    bias: tl.tensor | None,
    out: tl.tensor,
    out_stride: tl.tensor,
    partial_sums: tl.tensor,
    arrivals: tl.tensor,
    splits: tl.tensor,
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
    """One of the `splits` of k, for one tile of `out`, which has `top_k` rows for each row of `x`.

    `counts` and `sorted_rows` are those of ExpertRows. The grid takes a few tiles of rows at a time
    through all columns, so that both their inputs and their weights stay in the L2 cache.
    """
    wait_for_previous_kernel()
    tile, lanes = tl.program_id(2) * tl.num_programs(0) + tl.program_id(0), tl.arange(0, tile_m)
    if counts is None or sorted_rows is None:
        if tile * tile_m >= m:
            return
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
    x_rows = (rows // top_k).to(tl.int64)
    x += x_rows[:, None] * x_stride
    column_tile, split = tl.program_id(1) // splits, tl.program_id(1) % splits
    outputs, k_tiles = column_tile * tile_n + tl.arange(0, tile_n), tl.cdiv(k, tile_k)

    # A single row is summed across its columns only at the end.
    sums = tl.zeros((tile_n, tile_k if tile_m == 1 else tile_m), tl.float32)
    first, stop = split * k_tiles // splits, (split + 1) * k_tiles // splits
    tl.assume(first < stop)
    # The launch's own `num_stages` applies only to loops that have a dot in them.
    for k_tile in tl.range(first, stop, num_stages=stages):
        columns = k_tile * tile_k + tl.arange(0, tile_k)[None, :]
        inputs = tl.load(x + columns, mask=is_row[:, None] & (columns < k), other=0.0)
        if x_scales is not None:
            own_weights = weights + (matrix.to(tl.int64) * n + outputs)[:, None] * k + columns
            values = tl.load(own_weights, (outputs < n)[:, None] & (columns < k), 0.0)
            if scales is None:
                sums = tl.dot(values, tl.trans(inputs), sums)
            else:
                tl.static_assert(tile_k == run)
                group = matrix.to(tl.int64) * group_count + k_tile
                factors = decode_scales(
                    tl.load(scales + group * n + outputs, outputs < n, 0), scale_type
                )
                sums += tl.dot(values, tl.trans(inputs)) * factors[:, None]
        else:
            values = load_weights(
                weights,
                scales,
                zero_points,
                run_groups,
                group_count,
                bits,
                is_integer,
                scale_type,
                run,
                adjacent,
                has_fp8,
                matrix,
                outputs,
                k_tile * tile_k,
                n,
                k,
                tile_k,
                inputs.dtype,
            )
            if tile_m == 1:
                sums += inputs.to(tl.float32) * values.to(tl.float32)
            else:
                sums = tl.dot(values, tl.trans(inputs), sums, input_precision="ieee")
    result = tl.sum(sums, axis=1, keep_dims=True) if tile_m == 1 else sums

    if splits > 1:
        # The last program to finish adds the splits up, always in the same order.
        index = tile * tl.cdiv(n, tile_n) + column_tile
        partial_sums += index * splits * tile_m * tile_n
        first_sums = partial_sums + lanes[None, :] * tile_n + tl.arange(0, tile_n)[:, None]
        tl.store(first_sums + split * tile_m * tile_n, result, is_row[None, :])
        tl.debug_barrier()
        if tl.atomic_add(arrivals + index, 1, sem="acq_rel") < splits - 1:
            return
        tl.store(arrivals + index, 0)
        result = tl.zeros_like(result)
        # Small tiles are loaded several at once. Large ones would take too many registers.
        at_once: tl.constexpr = max(1, 4096 // (tile_m * tile_n))
        for at in range(0, splits, min(at_once, 8)):
            for each in tl.static_range(min(at_once, 8)):
                own = first_sums + (at + each) * tile_m * tile_n
                is_sum = is_row[None, :] & (at + each < splits)
                result += tl.load(own, is_sum, 0, cache_modifier=".cg")

    is_output, by_output = (outputs < n)[:, None], (matrix * n + outputs)[:, None]
    if x_scales is not None:
        result *= tl.load(x_scales + x_rows, is_row, 0)[None, :]
    if row_scales is not None:
        result *= tl.load(row_scales + by_output, is_output, 0)
    if bias is not None:
        result += tl.load(bias + by_output, is_output, 0).to(tl.float32)
    out += rows.to(tl.int64)[None, :] * out_stride + outputs[:, None]
    tl.store(out, result, mask=is_row[None, :] & is_output)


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
    wait_for_previous_kernel()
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
