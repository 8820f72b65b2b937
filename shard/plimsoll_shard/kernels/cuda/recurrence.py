"""The gated delta rule and the selective scan: token by token, or long spans chunk by chunk."""

import math
from typing import TYPE_CHECKING

import torch
from torch import Tensor
from triton import cdiv

from plimsoll_shard.kernels.batch import Batch, PagedCache
from plimsoll_shard.kernels.cuda import recurrence_kernels
from plimsoll_shard.kernels.cuda.elementwise import strided
from plimsoll_shard.kernels.cuda.paging import paged
from plimsoll_shard.kernels.cuda.scratch import Scratch
from plimsoll_shard.kernels.cuda.span_tiles import is_decode
from plimsoll_shard.kernels.cuda.tiles import pad_for_dot, state_tile
from plimsoll_shard.kernels.recurrence import GatedDeltaRule, Recurrence, SelectiveScan, StateHeads
from plimsoll_shard.spec.layers.recurrent import CHUNK_TOKENS

if TYPE_CHECKING:
    from plimsoll_shard.kernels.cuda.kernels import CudaKernels

# Shorter spans, such as a decode with a draft, would leave most of a chunk empty.
_MIN_CHUNKED_TOKENS = 8


class _CudaRecurrence(Recurrence):
    is_capturable = True

    def __init__(
        self,
        kernels: "CudaKernels",
        heads: StateHeads,
        decay_rates: Tensor,
        step_bias: Tensor,
        skip: Tensor | None = None,
        step_limits: tuple[float, float] = (0, math.inf),
    ) -> None:
        """It is the delta rule if it has no `skip`."""
        Recurrence.__init__(self, kernels, heads, decay_rates, step_bias)
        self._skip_weights = None if skip is None else skip.to(kernels.device).contiguous()
        self._limits = [min(float(each), torch.finfo(torch.float32).max) for each in step_limits]
        self._tiles, self._transforms = kernels.state_tiles(), None
        # Chunks take about twice the arithmetic, which pays only on tensor cores.
        self._uses_chunks = kernels.gpu.uses_tensor_cores(kernels.dtype)
        if self._uses_chunks and skip is None:
            elements = kernels.max_rows * heads.values * CHUNK_TOKENS
            self._transforms = Scratch(kernels.scratch).reserve(elements, torch.float32)

    def __call__(
        self, qkv: Tensor, gates: Tensor, batch: Batch, cache: PagedCache, out: Tensor
    ) -> None:
        heads, tile_count = self._heads, self._tiles.count(batch)
        inputs = self._tiles.table, *strided(qkv), *strided(gates)
        decay = self._decay_rates, self._step_bias, *self._limits
        sizes = heads.keys, heads.values, heads.key_size, pad_for_dot(heads.key_size)
        has_chunks = self._uses_chunks and not is_decode(batch)
        min_chunked = _MIN_CHUNKED_TOKENS if has_chunks else batch.rows + 1

        def scan(chunk: int, transforms: Tensor | None = None) -> None:
            tile = state_tile(heads, is_chunked=chunk > 1)
            recurrence_kernels.scan[tile_count, heads.values, cdiv(heads.value_size, tile.rows)](
                *inputs,
                *decay,
                self._skip_weights,
                transforms,
                *paged(cache, torch.float32),
                *strided(out),
                heads.first_part,
                *sizes,
                heads.value_size,
                tile.rows,
                chunk,
                min_chunked,
                num_warps=tile.warps,
                num_stages=tile.stages,
            )

        scan(1)
        if has_chunks and self._transforms:
            transforms = self._transforms.view(batch.rows, heads.values * CHUNK_TOKENS)
            recurrence_kernels.ut_transform[tile_count, heads.values](
                *inputs, *decay, transforms, *sizes, CHUNK_TOKENS, min_chunked
            )
            scan(CHUNK_TOKENS, transforms)
        elif has_chunks:
            scan(CHUNK_TOKENS)


class CudaGatedDeltaRule(_CudaRecurrence, GatedDeltaRule):
    pass


class CudaSelectiveScan(_CudaRecurrence, SelectiveScan):
    pass
