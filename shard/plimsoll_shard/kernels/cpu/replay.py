"""Replays a forward pass from C++, as a CUDA graph does on a GPU.

Python takes longer to call a small model's kernels than they take to run. So the first step is
recorded, and in later steps C++ repeats each run of stages that made only kernel calls. Every other
stage, such as one with a torch definition or an all-reduce, runs in Python between those segments.
"""

import weakref
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

from torch import Tensor
from torch.overrides import TorchFunctionMode

from plimsoll_shard.kernels.batch import Batch, PagedCache
from plimsoll_shard.kernels.cpu._kernels import Program
from plimsoll_shard.kernels.cpu.arguments import BatchField, paged_cache, rows
from plimsoll_shard.kernels.cpu.runtime import Runtime
from plimsoll_shard.kernels.operation import Stage


class Replay:
    def __init__(self, runtime: Runtime, buffers: Collection[int], stages: Sequence[Stage]) -> None:
        """`buffers` has the addresses of the tensors that have a row for each token."""
        self._runtime, self._buffers, self._stages = runtime, buffers, stages
        self._program = Program()
        # In order: ranges of the program's calls, and the stages that run in Python.
        self._segments: list[range | Stage] = []
        # The recorded calls hold addresses in these. Warmup tries several pools, and must be able
        # to free each, so the references are weak.
        self._recorded_for: list[weakref.ref[Tensor]] = []
        self._caches_id = 0

    def __call__(self, batch: Batch) -> None:
        if not self._is_recorded(batch):
            self._record(batch)
            return
        spans = batch.spans
        addresses = batch.token_ids.data_ptr(), batch.positions.data_ptr()
        step = batch.rows, spans.data_ptr(), spans.shape[0], *addresses
        for segment in self._segments:
            if isinstance(segment, range):
                self._program.replay(segment.start, segment.stop, *step)
            else:
                segment(batch)

    def _memory(self, batch: Batch) -> list[Tensor]:
        return [self._runtime.scratch, *(batch.caches[0] if batch.caches else ())]

    def _is_recorded(self, batch: Batch) -> bool:
        # A new list of caches can get the id of one that was freed, so its tensors must match too.
        recorded = [id(reference()) for reference in self._recorded_for]
        return id(batch.caches) == self._caches_id and recorded == [*map(id, self._memory(batch))]

    def _record(self, batch: Batch) -> None:
        """Run the step in Python, and note what each stage does."""
        program, segments = Program(), list[range | Stage]()
        batch = _WatchedBatch(*batch)
        self._runtime.record_into(program)
        try:
            for stage in self._stages:
                first, watch = len(program), _StageWatch(batch, self._buffers)
                with watch:
                    stage(batch)
                if not watch.can_replay or len(program) == first:
                    segments.append(stage)
                elif segments and isinstance(last := segments[-1], range):
                    segments[-1] = range(last.start, len(program))
                else:
                    segments.append(range(first, len(program)))
        finally:
            self._runtime.record_into(None)
        self._program, self._segments = program, segments
        self._recorded_for = list(map(weakref.ref, self._memory(batch)))
        self._caches_id = id(batch.caches)


class _WatchedBatch(Batch):
    """A stage that reads the number of rows may act on it, so that counts as using a tensor."""

    @property
    def rows(self) -> int:
        return len(self.token_ids)


class _StageWatch(TorchFunctionMode):
    """Sees every use of a tensor, so that no work of a replayed stage can be left out.

    A stage can be replayed only if all that it does with tensors is to pass them to kernels, and
    each of them will be found again in the next step.
    """

    def __init__(self, batch: Batch, buffers: Collection[int]) -> None:
        self._batch, self._buffers = batch, buffers
        self.can_replay = True

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Any,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        if func is rows:
            self.can_replay &= self._is_found_again(*args)
        elif func is paged_cache:
            self.can_replay &= self._is_in_pool(*args)
        else:
            self.can_replay = False
        return func(*args, **kwargs or {})

    def _is_found_again(self, tensor: Tensor, batch_field: BatchField | None) -> bool:
        if batch_field is not None:
            return tensor is getattr(self._batch, batch_field)
        # It may be some of a buffer's columns.
        is_in_buffer = tensor.untyped_storage().data_ptr() in self._buffers
        is_from_first_row = tensor.storage_offset() < tensor.stride(0)
        return is_in_buffer and is_from_first_row and len(tensor) == self._batch.rows

    def _is_in_pool(self, cache: PagedCache) -> bool:
        return any(cache is each for each in self._batch.caches)
