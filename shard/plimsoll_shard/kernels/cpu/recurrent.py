"""The operations that keep a state. csrc/convolution.h and recurrence.h give its layout."""

import math
from dataclasses import astuple

from torch import Tensor

from plimsoll_shard.kernels.batch import Batch, PagedCache
from plimsoll_shard.kernels.convolution import CausalConvolution
from plimsoll_shard.kernels.cpu import _kernels
from plimsoll_shard.kernels.cpu.arguments import address, as_floats, paged_cache, rows
from plimsoll_shard.kernels.cpu.runtime import Runtime
from plimsoll_shard.kernels.operation import NoKernelError
from plimsoll_shard.kernels.recurrence import GatedDeltaRule, SelectiveScan, StateHeads

# The kernels list each span's first row.
_SCRATCH_PER_SPAN = 4


class CpuCausalConvolution(CausalConvolution):
    is_capturable = True

    def __init__(
        self, kernels: Runtime, weight: Tensor, bias: Tensor | None, has_silu: bool
    ) -> None:
        if len(weight) > _kernels.MAX_TAPS:
            raise NoKernelError
        super().__init__(kernels, weight, bias, has_silu)
        self._library, addresses = kernels.library, map(address, (self._weight, self._bias))
        self._settings = _kernels.Convolution(*addresses, *weight.shape, has_silu)
        kernels.reserve_scratch(_SCRATCH_PER_SPAN * kernels.max_rows)

    def __call__(self, x: Tensor, batch: Batch, cache: PagedCache, out: Tensor) -> None:
        spans = rows(batch.spans, "spans")
        self._library.convolution(self._settings, paged_cache(cache), spans, rows(x), rows(out))


class _RecurrenceKernel:
    def __init__(
        self,
        kernels: Runtime,
        heads: StateHeads,
        decay_rates: Tensor,
        step_bias: Tensor,
        skip: Tensor | None = None,
        step_limits: tuple[float, float] = (0, math.inf),
    ) -> None:
        self._library = kernels.library
        self._vectors = [x if x is None else as_floats(x) for x in (decay_rates, step_bias, skip)]
        addresses = map(address, self._vectors)
        self._settings = _kernels.StateHeads(*astuple(heads), *addresses, *step_limits)
        kernels.reserve_scratch(_SCRATCH_PER_SPAN * kernels.max_rows)

    def __call__(
        self, qkv: Tensor, gates: Tensor, batch: Batch, cache: PagedCache, out: Tensor
    ) -> None:
        tensors = rows(batch.spans, "spans"), rows(qkv), rows(gates), rows(out)
        self._library.recurrence(self._settings, paged_cache(cache), *tensors)


class CpuGatedDeltaRule(_RecurrenceKernel, GatedDeltaRule):
    is_capturable = True


class CpuSelectiveScan(_RecurrenceKernel, SelectiveScan):
    is_capturable = True
