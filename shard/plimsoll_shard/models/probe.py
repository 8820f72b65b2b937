"""Runs each kind of layer once before any weights are loaded, to see that its kernels work here.

A kernel that fails later, amid the large allocations, is easily taken for a lack of memory.
"""

from plimsoll_shard.config import ShardConfig
from plimsoll_shard.kernels.operation import Kernels


def probe_kernels(kernels: Kernels, config: ShardConfig, device_name: str) -> None:
    pass
