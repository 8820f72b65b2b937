"""Turns a tile of packed weights into floats, in the registers that the tensor cores read.

Weights are [matrix][n][k]. Each `run` of columns lies in one quantization group. Scales and zero
points are [matrix][group][n], and row scales [matrix][n].

An H100 reads 4-bit weights so quickly that there is time for only a few instructions each. So, as
in Marlin (Frantar et al., 2024), they are stored in the order in which a thread needs them, and one
mask turns two at once into 16-bit floats. Every 32 columns make four int32 words, one for each of
four threads, which take `adjacent` columns in turn. A word has its even columns in its low 16 bits.

Triton keeps all this in registers only if nothing but loads and constants goes into a weight.
"""

import triton
import triton.language as tl

from plimsoll_shard.kernels.cuda.float8 import E4M3_FACTOR, decode_e4m3

NIBBLE_BLOCK = 32
_NIBBLE_BLOCK = tl.constexpr(NIBBLE_BLOCK)
# Multiplying by this repeats 16 bits in both halves of a word.
_TWICE = tl.constexpr(0x10001)


@triton.jit
def decode_scales(bits: tl.tensor, scale_type: tl.constexpr) -> tl.tensor:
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
def _times(values: tl.tensor, exponent: tl.constexpr) -> tl.tensor:
    return values * tl.full((), 2.0**exponent, values.dtype)


@triton.jit
def _decode_bytes(codes: tl.tensor, half: tl.constexpr) -> tl.tensor:
    return _times(codes.to(tl.uint16).to(half, bitcast=True), half.exponent_bias)


@triton.jit
def _nibble_pairs(
    words: tl.tensor, j: tl.constexpr, is_integer: tl.constexpr, half: tl.constexpr
) -> tl.tensor:
    """Nibble `j` of both halves of each word, as floats of type `half`."""
    if is_integer:
        bits = words >> j // 2 * 8 & (15 << j % 2 * 4) * _TWICE
    else:  # an e2m1 goes into the lowest bits of the exponent and the highest of the mantissa
        mantissa: tl.constexpr = half.fp_mantissa_width
        top = words << 12 - 4 * j
        bits = top & 0x8000 * _TWICE | top >> 13 - mantissa & (7 << mantissa - 1) * _TWICE
    exponent: tl.constexpr = half.exponent_bias - (j % 2 * 4 if is_integer else 1)
    pairs = tl.join(bits.to(tl.uint16), (bits >> 16).to(tl.uint16))
    return _times(pairs.to(half, bitcast=True), exponent)


@triton.jit
def _unpack_nibbles(
    words: tl.tensor, is_integer: tl.constexpr, half: tl.constexpr, adjacent: tl.constexpr
) -> tl.tensor:
    """The joins and the permutation move no data, since each thread already has its columns."""
    rows: tl.constexpr = words.shape[0]
    blocks: tl.constexpr = words.shape[1] // 4
    words = words.to(tl.uint32, bitcast=True).reshape(rows, blocks, 4)
    even = tl.join(
        _nibble_pairs(words, 0, is_integer, half), _nibble_pairs(words, 2, is_integer, half)
    )
    odd = tl.join(
        _nibble_pairs(words, 1, is_integer, half), _nibble_pairs(words, 3, is_integer, half)
    )
    if adjacent == 2:
        values = tl.join(even, odd).permute(0, 1, 4, 5, 2, 3)
    elif adjacent == 4:
        values = tl.join(even, odd).permute(0, 1, 4, 2, 5, 3)
    else:
        values = tl.join(even, odd).permute(0, 1, 2, 4, 5, 3)
    return values.reshape(rows, blocks * _NIBBLE_BLOCK)


@triton.jit
def _for_each_column(by_run: tl.tensor, columns: tl.constexpr) -> tl.tensor:
    rows: tl.constexpr = by_run.shape[0]
    runs: tl.constexpr = by_run.shape[1]
    if runs > 1:
        by_run = by_run[:, :, None].broadcast_to(rows, runs, columns // runs).reshape(rows, columns)
    return by_run


@triton.jit
def load_weights(
    weights: tl.tensor,
    scales: tl.tensor | None,
    zero_points: tl.tensor | None,
    run_groups: tl.tensor | None,
    group_count: tl.tensor,
    bits: tl.constexpr,
    is_integer: tl.constexpr,
    scale_type: tl.constexpr,
    run: tl.constexpr,
    adjacent: tl.constexpr,
    has_fp8: tl.constexpr,
    matrix: tl.tensor,
    outputs: tl.tensor,
    first_column: tl.tensor,
    n: tl.tensor,
    k: tl.tensor,
    tile_k: tl.constexpr,
    dtype: tl.constexpr,
) -> tl.tensor:
    """One tile of a matrix, without its row scales. Past the last column it is finite."""
    is_output, rows = (outputs < n)[:, None], (matrix.to(tl.int64) * n + outputs)[:, None]
    if bits == 4:
        words = first_column // tile_k * (tile_k // 8) + tl.arange(0, tile_k // 8)[None, :]
        # Counting in blocks lets the compiler see that the words are aligned.
        width = k // _NIBBLE_BLOCK * (_NIBBLE_BLOCK // 8)
        codes = tl.load(weights + rows * width + words, is_output & (words < width), 0)
    else:
        columns = first_column + tl.arange(0, tile_k)[None, :]
        codes = tl.load(weights + rows * k + columns, is_output & (columns < k), 0)
    if bits is None:
        values = codes
    else:
        # Triton prefetches narrow scales only if a tile has several, so each block reads its own.
        step: tl.constexpr = min(run, _NIBBLE_BLOCK if bits == 4 else tile_k)
        runs = (first_column // step + tl.arange(0, tile_k // step)[None, :]) // (run // step)
        is_run = runs < k // run
        if run_groups is not None:
            runs = tl.load(run_groups + matrix * (k // run) + runs, is_run, 0)
        places = (matrix.to(tl.int64) * group_count + runs) * n + outputs[:, None]
        is_group = is_output & is_run

        half: tl.constexpr = tl.bfloat16 if dtype == tl.bfloat16 else tl.float16
        if bits == 4:
            values = _unpack_nibbles(codes, is_integer, half, adjacent)
        elif is_integer:
            values = _decode_bytes(codes, half)
        elif has_fp8:
            values = codes.to(tl.float8e4nv, bitcast=True).to(tl.float16)
        else:
            values = decode_e4m3(codes) * E4M3_FACTOR
        # The bits of an integer below 256 are a float: that many times the least subnormal one.
        # Multiplied by the largest power of two, it is the integer in these units.
        unit: tl.constexpr = 2.0 ** (1 - half.fp_mantissa_width) if is_integer else 1.0
        if zero_points is not None:
            points = _decode_bytes(tl.load(zero_points + places, is_group, 0), half)
            # As a subtraction, LLVM would swap the halves of each pair and swap them back.
            values += _for_each_column(points * -1, tile_k)
        elif is_integer:
            values -= 2 ** (bits - 1) * unit

        if scales is None:
            values *= 1 / unit
        else:
            factors = decode_scales(tl.load(scales + places, is_group, 0), scale_type) * (1 / unit)
            # Other scales may be too small for float16.
            is_narrow: tl.constexpr = values.dtype == dtype and (
                dtype == tl.bfloat16 or scale_type == "float16" or scale_type == "float8_e4m3fn"
            )
            wide: tl.constexpr = dtype if is_narrow else tl.float32
            values = values.to(wide) * _for_each_column(factors.to(wide), tile_k)
    return values.to(dtype)


@triton.jit(do_not_specialize=["first", "stop"])
def dequantize(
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
    outputs, columns = first + rows, first_column + tl.arange(0, tile_k)[None, :]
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
        tl.full((), 0, tl.int32),
        outputs,
        first_column,
        n,
        k,
        tile_k,
        out.dtype.element_ty,
    )
    if row_scales is not None:
        values = values.to(tl.float32) * tl.load(row_scales + outputs, outputs < n, 0)[:, None]
    tl.store(out + rows[:, None] * k + columns, values, (outputs < stop)[:, None] & (columns < k))
