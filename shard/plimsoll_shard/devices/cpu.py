"""The CPU as a shard's device: the host's memory, and the compiled kernels."""

import logging
import platform

import torch
from torch import Tensor

from plimsoll_proto.errors import StartError
from plimsoll_proto.host import Host, MemoryLimit, trim_heap
from plimsoll_proto.process_memory import PeakMeter, ProcessMemory, process_memory
from plimsoll_shard.config import ShardConfig
from plimsoll_shard.devices.capture import Capture, GraphShape
from plimsoll_shard.devices.memory import DeviceMemory
from plimsoll_shard.devices.transfer import HostTransfer, Transfer
from plimsoll_shard.kernels.cpu.huge_pages import map_pages
from plimsoll_shard.kernels.operation import Kernels
from plimsoll_shard.spec.fallback import FallbackSpec

log = logging.getLogger(__name__)


class HostMemory:
    is_host = True

    def __init__(self, limit: MemoryLimit, shard_count: int) -> None:
        self.limit = limit
        self._shard_count = shard_count
        self._peak_meter = PeakMeter()

    def used(self) -> int:
        trim_heap()
        return self._resident()

    def peak(self) -> int:
        return self._peak_meter.peak() - self._other_shards_part(process_memory())

    def reset_peak(self) -> None:
        self._peak_meter.start_run()

    def available(self) -> int:
        return Host().available_memory()

    def headroom(self) -> int:
        return self.limit.bytes - self._resident()

    def _resident(self) -> int:
        memory = process_memory()
        return memory.resident - self._other_shards_part(memory)

    def _other_shards_part(self, memory: ProcessMemory) -> int:
        # The shards map the same libraries. PSS would say so too, but it also drops whenever an
        # unrelated program happens to have them open.
        return memory.file_backed - memory.file_backed // self._shard_count


class CpuDevice:
    place = torch.device("cpu")
    excluded_kernels = frozenset[str]()  # the probe compares none of a CPU's

    def __init__(self, config: ShardConfig) -> None:
        self.name = f"this {platform.machine()} processor"
        neighbours = config.neighbours or range(config.shard_count)
        self.memory: DeviceMemory = HostMemory(config.host_limit, len(neighbours))
        self.graph_shapes: list[GraphShape] = []  # the CPU kernels replay a step by themselves
        self._config = config

    def create_kernels(self) -> Kernels:
        config = self._config
        dtype: torch.dtype = getattr(torch, config.dtype)
        if config.kernels != "reference":
            try:
                return self._tuned_kernels(dtype)
            except ImportError as error:
                if config.kernels != "auto":
                    raise StartError(f"The compiled kernels do not load: {error}") from None
                log.warning(f"The compiled kernels do not load ({error}): expect a slow server.")
        torch.set_num_threads(config.threads)
        return Kernels(dtype, self.place, config.demand.step_tokens)

    def on_model_loaded(self, kernels: Kernels) -> None:
        specs = self._config.spec, self._config.draft and self._config.draft.spec
        fallbacks = (each for each in specs if isinstance(each, FallbackSpec))
        if kernels.untuned or any(each.computes_in_torch for each in fallbacks):
            torch.set_num_threads(self._config.threads)

    def create_transfer(self) -> Transfer:
        return HostTransfer()

    def allocate(self, size: int) -> Tensor:
        return map_pages(size)

    allocate_swap = allocate

    def start_graphs(self, is_permanent: bool = False) -> Capture:
        return lambda step: step

    def reclaim(self) -> None:
        """Pages go back as soon as they are dropped."""

    def _tuned_kernels(self, dtype: torch.dtype) -> Kernels:
        from plimsoll_shard.kernels.cpu import _kernels
        from plimsoll_shard.kernels.cpu.tuned import CpuKernels

        config, supported = self._config, _kernels.instruction_sets()
        chosen = supported[0] if config.kernels == "auto" else config.kernels
        if chosen not in supported:
            raise StartError(
                f"--kernels is {chosen}, but {self.name} runs only {', '.join(supported)}."
            )
        # torch's own threads would spin on the cores that the kernels need, so only a model that
        # computes in torch gets them.
        torch.set_num_threads(1)
        _kernels.set_thread_count(config.threads)
        return CpuKernels(dtype, chosen, config.demand.step_tokens)
