"""A GPU's memory as its driver reports it, so that the context, NCCL and graphs count."""

import math
import time

import pynvml
import torch

from plimsoll_proto.host import MemoryLimit
from plimsoll_shard.config import GpuConfig
from plimsoll_shard.devices.memory import safety_margin

_HEADROOM_SECONDS = 1


def free_memory(uuid: str) -> int | None:
    """Read without a CUDA context. A MIG slice and some sandboxes do not allow it."""
    try:
        pynvml.nvmlInit()
        try:
            handle = pynvml.nvmlDeviceGetHandleByUUID(f"GPU-{uuid}")
            return int(pynvml.nvmlDeviceGetMemoryInfo(handle).free)
        finally:
            pynvml.nvmlShutdown()
    except pynvml.NVMLError:
        return None


class GpuMemory:
    """The driver reports only the whole card, so our use is how far its free memory has fallen."""

    is_host = False

    def __init__(self, config: GpuConfig, name: str, free_before_context: int | None) -> None:
        self._index = config.index
        free, self._total = torch.cuda.mem_get_info(self._index)
        # Without NVML's earlier reading, all memory that is in use counts as our CUDA context.
        self._free_at_start = min(max(free_before_context or self._total, free), self._total)
        self._context = self._non_torch = self._free_at_start - free
        kept_free = int((1 - config.memory_fraction) * self._total)
        source = "--cuda-memory-fraction" if kept_free else f"GPU {config.index}, {name}"
        self.limit = MemoryLimit(max(0, self._free_at_start - kept_free), source)
        if config.memory_limit is not None and config.memory_limit < self.limit.bytes:
            self.limit = MemoryLimit(config.memory_limit, "--memory-limit")
        self._headroom, self._headroom_read_at = 0, -math.inf

    def used(self) -> int:
        torch.cuda.empty_cache()
        return torch.cuda.memory_reserved(self._index) + self._peak_non_torch()

    def peak(self) -> int:
        return torch.cuda.max_memory_reserved(self._index) + self._peak_non_torch()

    def reset_peak(self) -> None:
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats(self._index)

    def available(self) -> int:
        return torch.cuda.mem_get_info(self._index)[0]

    def headroom(self) -> int:
        if time.monotonic() > self._headroom_read_at + _HEADROOM_SECONDS:
            self._headroom = self.limit.bytes - (self._free_at_start - self.available())
            self._headroom_read_at = time.monotonic()
        return self._headroom

    def reclaim(self) -> None:
        torch.cuda.synchronize(self._index)
        torch.cuda.empty_cache()
        self._non_torch = self._context

    def cap_torch_allocator(self) -> None:
        """Make torch empty its cache before it takes memory that the driver may still need."""
        cap = self.limit.bytes - self._peak_non_torch() - safety_margin(self.limit.bytes) // 4
        torch.cuda.set_per_process_memory_fraction(max(0, cap) / self._total, self._index)

    def _peak_non_torch(self) -> int:
        """The CUDA context, NCCL and graphs. A fall is ignored: it may be another program's."""
        now = self._free_at_start - self.available() - torch.cuda.memory_reserved(self._index)
        self._non_torch = max(self._non_torch, now)
        return self._non_torch
