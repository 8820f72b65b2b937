"""How a kernel finds one part of a layer's cache in the pool."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from plimsoll_shard.kernels.batch import PagedCache
from plimsoll_shard.spec.cache import PART_ALIGNMENT

_PART_ALIGNMENT = tl.constexpr(PART_ALIGNMENT)
# These change with the longest context, which warmup may lower after the kernels have compiled.
TABLE_ARGUMENTS = ["tables", "table_stride", "slot_stride"]


def paged(cache: PagedCache, dtype: torch.dtype) -> tuple[Tensor | int, ...]:
    """The kernels' arguments from `pool` to `places`. The page stride is in elements."""
    pool = cache.pool.view(dtype)
    return pool, pool.stride(0), cache.tables, *cache.tables.stride()[:2], cache.places


@triton.jit
def locate_part(
    pool: tl.tensor,
    tables: tl.tensor,
    table_stride: tl.tensor,
    slot_stride: tl.tensor,
    places: tl.tensor,
    slot: tl.tensor,
    part: tl.tensor,
) -> tuple[tl.tensor, tl.tensor]:
    """The slot's block table for this part, and the part's address in the pool's first page."""
    table = tl.load(places + 2 * part).to(tl.int64)
    item_bytes: tl.constexpr = pool.dtype.element_ty.primitive_bitwidth // 8
    offset = tl.load(places + 2 * part + 1) // item_bytes
    # Without the hint, the part would be loaded one element at a time.
    offset = tl.multiple_of(offset, _PART_ALIGNMENT // item_bytes)
    return tables + table * table_stride + slot.to(tl.int64) * slot_stride, pool + offset
