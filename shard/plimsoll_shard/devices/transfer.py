"""Between the host and a device, without either waiting for the other."""

import time
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import torch
from numpy.typing import NDArray
from torch import Tensor

# Waits for a step to end, and gives the seconds that it took.
Wait = Callable[[], float]


class Transfer(Protocol):
    """Everything takes effect in the order of the calls, and of the kernels between them."""

    def upload(self, array: NDArray[Any]) -> Tensor:
        """The array must not be written to again."""

    def download(self, tensor: Tensor) -> Tensor:
        """A copy, which may be read once its step has been waited for."""

    def begin_step(self) -> None: ...

    def end_step(self) -> Wait: ...

    def swap_out(self, pool: Tensor, swap: Tensor, pages: Sequence[tuple[int, int]]) -> None:
        """Each pair is a page of the pool and a row of swap space."""

    def swap_in(self, pool: Tensor, swap: Tensor, pages: Sequence[tuple[int, int]]) -> None: ...


class HostTransfer:
    """For a device that is the host, and has done its work when a call returns."""

    def __init__(self) -> None:
        self._began = 0.0

    def upload(self, array: NDArray[Any]) -> Tensor:
        return torch.from_numpy(array)

    def download(self, tensor: Tensor) -> Tensor:
        return tensor.clone()

    def begin_step(self) -> None:
        self._began = time.perf_counter()

    def end_step(self) -> Wait:
        seconds = time.perf_counter() - self._began
        return lambda: seconds

    def swap_out(self, pool: Tensor, swap: Tensor, pages: Sequence[tuple[int, int]]) -> None:
        for page, host_page in pages:
            swap[host_page] = pool[page]

    def swap_in(self, pool: Tensor, swap: Tensor, pages: Sequence[tuple[int, int]]) -> None:
        for page, host_page in pages:
            pool[page] = swap[host_page]
