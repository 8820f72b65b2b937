"""The ranks of one model, and the collectives among them."""

from datetime import timedelta

import torch
import torch.distributed as dist
from torch import Tensor

from plimsoll_shard.config import ShardConfig

# Long enough for one rank to finish loading well after another.
_TIMEOUT = timedelta(minutes=30)


class Group:
    """Alone until it joins, and then every method but `join` must be called by all ranks."""

    def __init__(self, device: torch.device) -> None:
        self.rank, self.size = 0, 1
        self._device = device

    def join(self, config: ShardConfig) -> None:
        self.rank, self.size = config.rank, config.shard_count
        if self.size > 1:
            dist.init_process_group(
                "nccl" if self._device.type == "cuda" else "gloo",
                init_method=config.rendezvous,
                rank=self.rank,
                world_size=self.size,
                timeout=_TIMEOUT,
            )

    def sum(self, tensor: Tensor) -> None:
        if self.size > 1:
            dist.all_reduce(tensor)

    def broadcast(self, tensor: Tensor) -> None:
        """From rank 0."""
        if self.size > 1:
            dist.broadcast(tensor, src=0)

    def gather(self, part: Tensor, parts: list[Tensor]) -> None:
        """To rank 0. The others pass an empty list."""
        if self.size > 1:
            dist.gather(part, parts or None, dst=0)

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
