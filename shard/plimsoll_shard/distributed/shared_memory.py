"""Collectives for CPU shards on one machine. Through Gloo, one takes longer than a layer does."""

import torch
from torch import Tensor

from plimsoll_shard.distributed._exchange import Exchange


class SharedMemoryTransport:
    def __init__(self, file: int, rank: int, size: int, seconds: float) -> None:
        self._exchange = Exchange(file, rank, size, seconds)

    def all_reduce(self, tensor: Tensor) -> None:
        if tensor.dtype == torch.float32:
            self._exchange.sum_floats(_address(tensor), tensor.numel())
        elif tensor.dtype == torch.int64:
            self._exchange.sum_integers(_address(tensor), tensor.numel())
        else:
            wide = tensor.float() if tensor.is_floating_point() else tensor.long()
            self.all_reduce(wide)
            tensor.copy_(wide)

    def broadcast(self, tensor: Tensor) -> None:
        self._exchange.broadcast(_address(tensor), tensor.nbytes)

    def gather(self, part: Tensor, parts: list[Tensor]) -> None:
        assert all(each.nbytes == part.nbytes for each in parts)
        self._exchange.gather(_address(part), list(map(_address, parts)), part.nbytes)


def _address(tensor: Tensor) -> int:
    assert tensor.is_contiguous()
    return tensor.data_ptr()
