"""How tensors reach the C++ kernels: as addresses, so that those do not link against torch.

A tuned operation touches the tensors of a call only through `rows` and `paged_cache`. Both take
part in `__torch_function__`, which is how `replay` tells them from any other use of a tensor.
"""

from typing import Literal

import torch
from torch import Tensor
from torch.overrides import handle_torch_function, has_torch_function

from plimsoll_shard.kernels.batch import PagedCache
from plimsoll_shard.kernels.cpu import _kernels

BatchField = Literal["spans", "token_ids", "positions"]


def rows(tensor: Tensor, batch_field: BatchField | None = None) -> _kernels.Rows:
    """With a `batch_field`, a replayed call takes this argument from there in each step's batch."""
    if has_torch_function((tensor,)):
        seen: _kernels.Rows = handle_torch_function(rows, (tensor,), tensor, batch_field)
        return seen
    shape, strides = tensor.shape, tensor.stride()
    width = shape[1] if len(shape) > 1 else 1
    has_gaps = not tensor.is_contiguous() if batch_field else width > 1 and strides[1] != 1
    if has_gaps or len(shape) > 2:
        raise ValueError(f"a kernel needs contiguous rows, not {shape} with strides {strides}")
    return _kernels.Rows(tensor.data_ptr(), shape[0], width, strides[0], tensor.itemsize)


def paged_cache(cache: PagedCache) -> _kernels.PagedCache:
    if has_torch_function(cache):
        seen: _kernels.PagedCache = handle_torch_function(paged_cache, cache, cache)
        return seen
    pool, tables, places = cache
    table_stride, slot_stride, _ = tables.stride()
    return _kernels.PagedCache(
        pool.data_ptr(),
        pool.stride(0),
        tables.data_ptr(),
        table_stride,
        slot_stride,
        places.data_ptr(),
    )


def address(tensor: Tensor | None) -> int:
    """Of a weight. Its operation must keep the tensor alive."""
    return 0 if tensor is None else tensor.data_ptr()


def dtype_name(dtype: torch.dtype) -> str:
    """The C++ enums use torch's names."""
    return str(dtype).removeprefix("torch.")


def as_floats(vector: Tensor) -> Tensor:
    return vector.to(torch.float32).contiguous()
