"""The products that cuBLAS cannot do: of quantized weights, and of rows routed to experts.

A bank is matrices of one shape. Its weights are [matrix][output][column], four-bit ones two to a
byte, the low half first. Quantized columns come in runs, each of one group, and the scales and
zeros are [matrix][group][2][output].
"""

import triton
import triton.language as tl


@triton.jit
def _weights(
    weights: tl.tensor,
    scaling: tl.tensor | None,
    run_groups: tl.tensor | None,
    matrix: tl.tensor,
    outputs: tl.tensor,
    at: tl.tensor,
    output_count: tl.tensor,
    depth: tl.tensor,
    group_count: tl.tensor,
    bits: tl.constexpr,
    run: tl.constexpr,
) -> tl.tensor:
    """The run of columns from `at`, of some outputs, as floats."""
    is_output = outputs < output_count
    lines = (matrix.to(tl.int64) * output_count + outputs)[:, None]
    if run_groups is None or scaling is None:
        columns = at + tl.arange(0, run)[None, :]
        inside = is_output[:, None] & (columns < depth)
        values = tl.load(weights + lines * depth + columns, mask=inside, other=0)
    else:
        # The depth is whole runs. Saying so lets the compiler see that the bytes are aligned.
        runs = depth // run
        places = (lines * runs + at // run) * (run * bits // 8) + tl.arange(0, run * bits // 8)
        codes = tl.load(weights + places, mask=is_output[:, None], other=0)
        if bits == 4:
            codes = tl.interleave(codes & 15, codes >> 4)
        group = matrix.to(tl.int64) * group_count + tl.load(run_groups + matrix * runs + at // run)
        pair = scaling + group * 2 * output_count + outputs
        scales = tl.load(pair, mask=is_output, other=0).to(tl.float32)
        zeros = tl.load(pair + output_count, mask=is_output, other=0).to(tl.float32)
        values = (codes.to(tl.float32) - zeros[:, None]) * scales[:, None]
    return values


@triton.jit(do_not_specialize=["row_count"])
def multiply(
    activations: tl.tensor,
    row_count: tl.tensor,
    counts: tl.tensor | None,
    members: tl.tensor | None,
    weights: tl.tensor,
    scaling: tl.tensor | None,
    run_groups: tl.tensor | None,
    bias: tl.tensor | None,
    out: tl.tensor,
    output_count: tl.tensor,
    depth: tl.tensor,
    group_count: tl.tensor,
    bits: tl.constexpr,
    run: tl.constexpr,
    matrices: tl.constexpr,
    matrices_side: tl.constexpr,
    room: tl.constexpr,
    shared_by: tl.constexpr,
    tile_rows: tl.constexpr,
    tile_outputs: tl.constexpr,
    stages: tl.constexpr,
) -> None:
    """One tile of `out`. Each row of activations is `shared_by` consecutive rows of it.

    With `counts`, each matrix has that many rows, which its `room` in `members` lists.
    """
    tile, lanes = tl.program_id(0), tl.arange(0, tile_rows)
    if counts is None or members is None:
        matrix, rows = tl.full((), 0, tl.int32), tile * tile_rows + lanes
        is_row = rows < row_count
    else:
        each = tl.arange(0, matrices_side)
        tile_counts = tl.cdiv(tl.load(counts + each, mask=each < matrices, other=0), tile_rows)
        is_before = tl.cumsum(tile_counts) <= tile
        matrix = tl.sum(is_before.to(tl.int32))
        if matrix >= matrices:
            return
        places = (tile - tl.sum(tl.where(is_before, tile_counts, 0))) * tile_rows + lanes
        is_row = places < tl.load(counts + matrix)
        rows = tl.load(members + matrix * room + places, mask=is_row, other=0)
    rows = rows.to(tl.int64)[:, None]
    outputs = tl.program_id(1) * tile_outputs + tl.arange(0, tile_outputs)

    # A single row is summed across its columns only at the end.
    sums = tl.zeros(
        (tile_outputs, run) if tile_rows == 1 else (tile_rows, tile_outputs), tl.float32
    )
    # The launch's own `num_stages` applies only to loops that have a dot in them.
    for at in tl.range(0, depth, run, num_stages=stages):
        columns = at + tl.arange(0, run)[None, :]
        inside = is_row[:, None] & (columns < depth)
        x = tl.load(activations + rows // shared_by * depth + columns, mask=inside, other=0)
        values = _weights(
            weights,
            scaling,
            run_groups,
            matrix,
            outputs,
            at,
            output_count,
            depth,
            group_count,
            bits,
            run,
        )
        if tile_rows == 1:
            sums += x.to(tl.float32) * values.to(tl.float32)
        else:
            sums = tl.dot(x, tl.trans(values.to(x.dtype)), sums, input_precision="ieee")
    product = tl.sum(sums, axis=1)[None, :] if tile_rows == 1 else sums
    is_output = (outputs < output_count)[None, :]
    if bias is not None:
        product += tl.load(bias + outputs[None, :], mask=is_output, other=0).to(tl.float32)
    tl.store(
        out + rows * output_count + outputs[None, :], product, mask=is_row[:, None] & is_output
    )


@triton.jit(do_not_specialize=["first", "stop"])
def expand(
    weights: tl.tensor,
    scaling: tl.tensor,
    run_groups: tl.tensor,
    out: tl.tensor,
    first: tl.tensor,
    stop: tl.tensor,
    output_count: tl.tensor,
    depth: tl.tensor,
    group_count: tl.tensor,
    bits: tl.constexpr,
    run: tl.constexpr,
    tile_outputs: tl.constexpr,
) -> None:
    """Write out the weights of the first matrix's outputs from `first` to `stop`."""
    at, lines = tl.program_id(0) * run, tl.program_id(1) * tile_outputs + tl.arange(0, tile_outputs)
    matrix, outputs = tl.full((), 0, tl.int32), first + lines
    values = _weights(
        weights,
        scaling,
        run_groups,
        matrix,
        outputs,
        at,
        output_count,
        depth,
        group_count,
        bits,
        run,
    )
    places = lines[:, None] * depth + at + tl.arange(0, run)[None, :]
    tl.store(out + places, values, mask=(outputs < stop)[:, None])


@triton.jit
def reorder(
    activations: tl.tensor,
    orders: tl.tensor,
    row_matrices: tl.tensor | None,
    out: tl.tensor,
    width: tl.tensor,
    depth: tl.tensor,
    shared_by: tl.constexpr,
    piece: tl.constexpr,
) -> None:
    """Put a row's columns in the order of its matrix's runs, with zeros for their padding."""
    row = tl.program_id(0).to(tl.int64)
    places = tl.program_id(1) * piece + tl.arange(0, piece)
    if row_matrices is not None:
        orders += tl.load(row_matrices + row) * depth
    columns = tl.load(orders + places, mask=places < depth, other=-1)
    values = tl.load(activations + row // shared_by * width + columns, mask=columns >= 0, other=0)
    tl.store(out + row * depth + places, values, mask=places < depth)
