"""The ranks of one model, and the collectives among them."""

import logging
from collections.abc import Callable
from typing import ParamSpec, Protocol, TypeVar

import torch
from torch import Tensor

from plimsoll_proto.errors import EchoError
from plimsoll_shard.config import ShardConfig
from plimsoll_shard.distributed.process_group import Distributed
from plimsoll_shard.progress import progress
from plimsoll_shard.shortage import shortage_as_memory_error

log = logging.getLogger(__name__)

P = ParamSpec("P")
T = TypeVar("T")


class Transport(Protocol):
    """Tensors are contiguous."""

    def sum(self, tensor: Tensor) -> None: ...

    def broadcast(self, tensor: Tensor) -> None: ...

    def gather(self, part: Tensor, parts: list[Tensor]) -> None: ...


class Group:
    """Alone until it joins, and then every method but `join` must be called by all ranks."""

    def __init__(self, device: torch.device) -> None:
        self.rank, self.size = 0, 1
        self._device = device
        self._transport: Transport | None = None

    def join(self, config: ShardConfig) -> None:
        self.rank, self.size = config.rank, config.shard_count
        if self.size > 1:
            self._transport = _together(_connect, config, self._device)

    def sum(self, tensor: Tensor) -> None:
        if self._transport:
            _together(self._transport.sum, tensor)

    def broadcast(self, tensor: Tensor) -> None:
        """From rank 0."""
        if self._transport:
            _together(self._transport.broadcast, tensor)

    def gather(self, part: Tensor, parts: list[Tensor]) -> None:
        """To rank 0. The others pass an empty list."""
        if self._transport:
            _together(self._transport.gather, part, parts)

    def exchange(self, value: int) -> list[int]:
        """Every rank's value, on every rank."""
        values = torch.zeros(self.size, dtype=torch.int64, device=self._device)
        values[self.rank] = value
        self.sum(values)
        return values.tolist()

    def exercise(self) -> None:
        """Run each collective, so that whatever it allocates on first use has been allocated."""
        tensor = torch.zeros(1024, device=self._device)
        self.sum(tensor)
        self.broadcast(tensor)
        self.gather(tensor, [tensor.clone() for _ in range(self.size) if self.rank == 0])


def _connect(config: ShardConfig, device: torch.device) -> Transport:
    if config.shared_memory is not None:
        try:
            from plimsoll_shard.distributed.shared_memory import SharedMemory
        except ImportError as error:
            log.warning(f"The compiled collectives do not load ({error}): expect a slow server.")
        else:
            size, seconds = config.shard_count, config.collective_timeout
            return SharedMemory(config.shared_memory, config.rank, size, seconds)
    return Distributed(config, device)


def _together(collective: Callable[P, T], *arguments: P.args, **keywords: P.kwargs) -> T:
    progress.position += 1
    try:
        with shortage_as_memory_error():
            return collective(*arguments, **keywords)
    except RuntimeError as error:
        raise EchoError(f"A collective failed: {' '.join(str(error).split())}") from error
