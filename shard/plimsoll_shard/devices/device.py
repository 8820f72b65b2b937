"""What the rest of a shard needs of its device, and the choice between a CPU and a GPU."""

from typing import Protocol

import torch
from torch import Tensor

from plimsoll_shard.config import ShardConfig
from plimsoll_shard.devices.capture import Capture, GraphShape
from plimsoll_shard.devices.cpu import CpuDevice
from plimsoll_shard.devices.memory import DeviceMemory
from plimsoll_shard.devices.transfer import Transfer
from plimsoll_shard.kernels.operation import Kernels


class Device(Protocol):
    name: str
    place: torch.device
    graph_shapes: list[GraphShape]  # the steps to capture, those that matter least at the end
    excluded_kernels: frozenset[str]  # for `Kernels.excluded`, once the probe has run

    @property
    def memory(self) -> DeviceMemory: ...

    def create_kernels(self) -> Kernels: ...

    def on_model_loaded(self, kernels: Kernels) -> None:
        """Adapt to the operations that the model has built."""

    def create_transfer(self) -> Transfer: ...

    def allocate(self, size: int) -> Tensor:
        """Bytes for the KV cache's pool."""

    def allocate_swap(self, size: int) -> Tensor: ...

    def start_graphs(self, is_permanent: bool = False) -> Capture:
        """For a set of graphs that never run at the same time, and so may share their memory.

        Unless it is permanent, a set is dropped whole and reclaimed before the next is started.
        """

    def reclaim(self) -> None:
        """Give back the memory of tensors and graphs that have been dropped."""


def open_device(config: ShardConfig) -> Device:
    if config.gpu is None:
        return CpuDevice(config)
    from plimsoll_shard.devices.gpu.device import GpuDevice

    return GpuDevice(config, config.gpu)
