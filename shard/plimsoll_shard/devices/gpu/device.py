"""Opening a GPU: checking what it can run, and giving it kernels, a pool and graphs."""

import gc

import torch
from torch import Tensor

from plimsoll_proto.errors import StartError
from plimsoll_shard.config import GpuConfig, ShardConfig
from plimsoll_shard.devices.capture import Capture, Replay, choose_shapes
from plimsoll_shard.devices.gpu.memory import GpuMemory, free_memory
from plimsoll_shard.devices.gpu.transfer import GpuTransfer
from plimsoll_shard.kernels.cpu.huge_pages import map_pages
from plimsoll_shard.kernels.operation import Kernels

_OLDEST_CAPABILITY = 7, 5
_BFLOAT16_CAPABILITY = 8, 0


class GpuDevice:
    def __init__(self, config: ShardConfig, gpu: GpuConfig) -> None:
        self._config = config
        self._properties = properties = torch.cuda.get_device_properties(gpu.index)
        self._capability = properties.major, properties.minor
        self.name = f"{properties.name} (compute capability {properties.major}.{properties.minor})"
        if config.dtype == "bfloat16" and self._capability < _BFLOAT16_CAPABILITY:
            raise StartError(f"{self.name} has no bfloat16. Use --dtype auto.")
        if config.kernels != "reference" and self._capability < _OLDEST_CAPABILITY:
            raise StartError(
                f"{self.name} is too old for the cuda back end, which needs 7.5. "
                "`--kernels reference` needs no custom kernels."
            )
        free_before_context = free_memory(str(properties.uuid))
        torch.cuda.set_device(gpu.index)
        # Graphs cannot be captured on the default stream. With one stream for both, cuBLAS also
        # keeps one workspace, and not a second for the graphs.
        self._stream = torch.cuda.Stream()
        torch.cuda.set_stream(self._stream)
        self.place = torch.device(self._stream.device)
        self.memory = GpuMemory(gpu, properties.name, free_before_context)
        demand = config.demand
        self.graph_shapes = choose_shapes(gpu.graph_sizes, demand.batch_size, demand.step_tokens)
        self.excluded_kernels = frozenset[str]()
        self._swap = torch.empty(0, dtype=torch.uint8)
        torch.set_num_threads(config.threads)

    def create_kernels(self) -> Kernels:
        config, properties = self._config, self._properties
        dtype: torch.dtype = getattr(torch, config.dtype)
        if config.kernels == "reference":
            return Kernels(dtype, self.place, config.demand.step_tokens)
        try:
            from plimsoll_shard.kernels.cuda.kernels import CudaKernels
            from plimsoll_shard.kernels.cuda.tiles import Gpu
        except ImportError as error:
            raise StartError(
                f"The cuda back end needs Triton 3.6 or later, which does not load: {error}."
            ) from None
        gpu = Gpu(
            self._capability,
            properties.multi_processor_count,
            properties.shared_memory_per_block_optin,  # type: ignore[attr-defined]
        )
        kernels = CudaKernels(dtype, self.place, config.demand.step_tokens, gpu)
        kernels.excluded = self.excluded_kernels
        return kernels

    def on_model_loaded(self, kernels: Kernels) -> None:
        """Untuned operations run on the GPU too, so they need nothing more."""

    def create_transfer(self) -> GpuTransfer:
        return GpuTransfer(self._stream)

    def allocate(self, size: int) -> Tensor:
        self.memory.cap_torch_allocator()
        return torch.empty(size, dtype=torch.uint8, device=self.place)

    def allocate_swap(self, size: int) -> Tensor:
        """Pinned once and kept. torch's own pinned allocator would round up to a power of two."""
        if size and not len(self._swap):
            pages = map_pages(size)
            try:
                torch.cuda.check_error(
                    torch.cuda.cudart().cudaHostRegister(pages.data_ptr(), size, 0)
                )
            except torch.cuda.CudaError as error:
                raise StartError(f"The --swap-space cannot be pinned: {error}. Lower it.") from None
            self._swap = pages
        return self._swap

    def start_graphs(self, is_permanent: bool = False) -> Capture:
        pool = torch.cuda.graph_pool_handle()
        # Destroying a graph makes torch free the cuBLAS workspace of the stream that captured it,
        # even if other graphs hold its address. So the graphs of one stream must go together.
        stream = torch.cuda.Stream() if is_permanent else self._stream

        def capture(step: Replay) -> Replay:
            graph = torch.cuda.CUDAGraph()
            # NCCL's watchdog thread goes on polling its events meanwhile.
            with torch.cuda.graph(graph, pool, stream, capture_error_mode="thread_local"):
                result = step()
            self.memory.cap_torch_allocator()

            def replay() -> Tensor:
                graph.replay()
                return result

            return replay

        return capture

    def reclaim(self) -> None:
        gc.collect()  # a traceback may hold a graph whose capture failed, and it has to go now too
        self.memory.reclaim()
