"""The causal convolution. A program takes some channels of one tile of a span.

A part of the state is [input][channel], the oldest input first.
"""

from typing import TYPE_CHECKING

import torch
import triton
import triton.language as tl
from torch import Tensor

from plimsoll_shard.kernels.batch import Batch, PagedCache
from plimsoll_shard.kernels.convolution import CausalConvolution
from plimsoll_shard.kernels.cuda.elementwise import strided
from plimsoll_shard.kernels.cuda.paging import TABLE_ARGUMENTS, locate_part, paged
from plimsoll_shard.kernels.cuda.span_tiles import TILE_FIELDS, is_decode
from plimsoll_shard.kernels.operation import NoKernelError
from plimsoll_shard.spec.cache import CONVOLUTION_CHANNELS, HEAD_ALIGNMENT
from plimsoll_shard.spec.layers.recurrent import CHUNK_TOKENS

if TYPE_CHECKING:
    from plimsoll_shard.kernels.cuda.kernels import CudaKernels

_PART_CHANNELS, _ALIGNMENT = tl.constexpr(CONVOLUTION_CHANNELS), tl.constexpr(HEAD_ALIGNMENT)
_PREFILL_CHANNELS = 64


class CudaCausalConvolution(CausalConvolution):
    is_capturable = True

    def __init__(
        self, kernels: "CudaKernels", weight: Tensor, bias: Tensor | None, has_silu: bool
    ) -> None:
        if len(weight) - 1 > CHUNK_TOKENS:
            raise NoKernelError  # a span's second tile would read the state too
        super().__init__(kernels, weight, bias, has_silu)
        self._tiles = kernels.state_tiles()

    def __call__(self, x: Tensor, batch: Batch, cache: PagedCache, out: Tensor) -> None:
        tiles, (taps, width) = self._tiles, self._weight.shape
        tile_channels = CONVOLUTION_CHANNELS if is_decode(batch) else _PREFILL_CHANNELS
        _convolve[tiles.count(batch), triton.cdiv(width, tile_channels)](
            tiles.table,
            *strided(x),
            self._weight,
            self._bias,
            *paged(cache, torch.float32),
            *strided(out),
            self._has_silu,
            taps - 1,
            triton.next_power_of_2(taps - 1),
            width,
            tiles.tokens(batch),
            tile_channels,
        )


@triton.jit
def _load_inputs(
    x: tl.tensor,
    x_stride: tl.tensor,
    state_end: tl.tensor,
    state_stride: tl.tensor,
    has_state: tl.tensor,
    tokens: tl.tensor,
    is_wanted: tl.tensor,
) -> tl.tensor:
    """`tokens` count from the span's first. Those before it are in the state."""
    new = tl.load(x + tokens.to(tl.int64) * x_stride, is_wanted & (tokens >= 0), 0)
    old = tl.load(state_end + tokens * state_stride, is_wanted & (tokens < 0) & has_state, 0)
    return new.to(tl.float32) + old


@triton.jit(do_not_specialize=TABLE_ARGUMENTS)
def _convolve(
    tiles: tl.tensor,
    x: tl.tensor,
    x_stride: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor | None,
    pool: tl.tensor,
    page_stride: tl.tensor,
    tables: tl.tensor,
    table_stride: tl.tensor,
    slot_stride: tl.tensor,
    places: tl.tensor,
    out: tl.tensor,
    out_stride: tl.tensor,
    has_silu: tl.constexpr,
    kept: tl.constexpr,
    padded_kept: tl.constexpr,
    width: tl.constexpr,
    tile_tokens: tl.constexpr,
    tile_channels: tl.constexpr,
) -> None:
    tile = tiles + TILE_FIELDS * tl.program_id(0)
    count = tl.load(tile + 3)
    if count <= 0:
        return
    first_row, skipped = tl.load(tile + 1).to(tl.int64), tl.load(tile + 4)
    part = tl.program_id(1) * tile_channels // _PART_CHANNELS
    channels = tl.program_id(1) * tile_channels + tl.arange(0, tile_channels)[None, :]
    table, state = locate_part(pool, tables, table_stride, slot_stride, places, tl.load(tile), part)
    part_width = tl.minimum(width - part * _PART_CHANNELS, _PART_CHANNELS)
    stride = (part_width + _ALIGNMENT - 1) // _ALIGNMENT * _ALIGNMENT
    state += channels - part * _PART_CHANNELS
    old_end = state + tl.load(table).to(tl.int64) * page_stride + kept * stride
    x += (first_row - skipped) * x_stride + channels
    has_state, is_channel = tl.load(tile + 2) > skipped, channels < width

    tokens = tl.arange(0, tile_tokens)[:, None]
    inside, total = (
        (tokens < count) & is_channel,
        tl.zeros((tile_tokens, tile_channels), tl.float32),
    )
    for tap in tl.static_range(kept + 1):
        seen = skipped + tokens + (tap - kept)
        inputs = _load_inputs(x, x_stride, old_end, stride, has_state, seen, inside)
        total += inputs * tl.load(weight + tap * width + channels, is_channel, 0)
    if bias is not None:
        total += tl.load(bias + channels, is_channel, 0)
    if has_silu:
        total *= tl.sigmoid(total)
    tl.store(out + (first_row + tokens) * out_stride + channels, total, mask=inside)

    # Only a span's first tile reads the state, so that tile is the one that may overwrite it.
    if skipped == 0:
        rows = tl.arange(0, padded_kept)[:, None]
        is_kept, last = (rows < kept) & is_channel, tl.load(tile + 5) - kept + rows
        new_state = _load_inputs(x, x_stride, old_end, stride, has_state, last, is_kept)
        tl.debug_barrier()  # the other threads have read the old state
        state += tl.load(table + 1).to(tl.int64) * page_stride
        tl.store(state + rows * stride, new_state, mask=is_kept)
