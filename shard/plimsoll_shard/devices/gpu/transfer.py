"""Copies between pinned host memory and a GPU, none of which makes the host wait."""

from collections.abc import Sequence
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor

from plimsoll_shard.devices.transfer import Wait


class GpuTransfer:
    """Everything is queued on the stream that runs the kernels, which keeps it in order.

    A second stream would gain little for swaps: the step that follows reads the pages that come in,
    and may overwrite those that go out. torch keeps pinned buffers for reuse, and hands none out
    again before its copy is over.
    """

    def __init__(self, stream: torch.cuda.Stream) -> None:
        """`stream` is the current one."""
        self._stream, self._device = stream, torch.device(stream.device)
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

    def swap_out(self, pool: Tensor, swap: Tensor, pages: Sequence[tuple[int, int]]) -> None:
        for page, host_page in pages:
            swap[host_page].copy_(pool[page], non_blocking=True)

    def swap_in(self, pool: Tensor, swap: Tensor, pages: Sequence[tuple[int, int]]) -> None:
        for page, host_page in pages:
            pool[page].copy_(swap[host_page], non_blocking=True)
