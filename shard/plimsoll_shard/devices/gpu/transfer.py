"""Copies between pinned host memory and a GPU, none of which makes the host wait."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import cycle
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor

from plimsoll_shard.devices.transfer import Wait
from plimsoll_shard.memory.pool import Pool


class GpuTransfer:
    """torch keeps pinned buffers for reuse, and hands none out again before its copy is over."""

    def __init__(self, stream: torch.cuda.Stream, staging: Tensor) -> None:
        """A block is packed into a row of `staging`, and crosses from there on another stream."""
        self._stream, self._swap_stream = stream, torch.cuda.Stream(stream.device)
        self._device = staging.device
        self._staging = cycle([(row, torch.cuda.Event()) for row in staging])
        self._began = torch.cuda.Event(enable_timing=True)

    def upload(self, array: NDArray[Any]) -> Tensor:
        return torch.from_numpy(array).pin_memory().to(self._device, non_blocking=True)

    def download(self, tensor: Tensor) -> Tensor:
        pinned = torch.empty(tensor.shape, dtype=tensor.dtype, pin_memory=True)
        return pinned.copy_(tensor, non_blocking=True)

    def begin_step(self) -> None:
        self._began = torch.cuda.Event(enable_timing=True)
        self._began.record(self._stream)

    def end_step(self) -> Wait:
        began, ended = self._began, torch.cuda.Event(enable_timing=True, blocking=True)
        ended.record(self._stream)

        def wait() -> float:
            # A new thread starts out on GPU 0, and would make itself a context there.
            torch.cuda.set_device(self._stream.device)
            ended.synchronize()
            return float(began.elapsed_time(ended)) / 1000

        return wait

    def swap_out(self, pool: Pool, swap: Tensor, blocks: Sequence[tuple[int, int]]) -> None:
        for (block, host_block), (row, last_use) in zip(blocks, self._staging, strict=False):
            with _after(last_use, self._stream):
                pool.pack(block, row)
            with _after(last_use, self._swap_stream):
                swap[host_block].copy_(row, non_blocking=True)

    def swap_in(self, pool: Pool, swap: Tensor, blocks: Sequence[tuple[int, int]]) -> None:
        for (block, host_block), (row, last_use) in zip(blocks, self._staging, strict=False):
            with _after(last_use, self._swap_stream):
                row.copy_(swap[host_block], non_blocking=True)
            with _after(last_use, self._stream):
                pool.unpack(block, row)


@contextmanager
def _after(last_use: torch.cuda.Event, stream: torch.cuda.Stream) -> Iterator[None]:
    """Put the enclosed work on a stream, as the next use of something that two streams share."""
    last_use.wait(stream)
    with torch.cuda.stream(stream):
        yield
    last_use.record(stream)
