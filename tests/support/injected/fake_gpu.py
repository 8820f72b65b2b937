"""A device with memory of its own, and costs that no allocator shows. The kernels are the CPU's.

FAKE_GPU holds JSON with the fields of `Behaviour`.
"""

import json
import os
import weakref
from dataclasses import dataclass

MIB = 2**20
NAME = "Imaginary T4"


@dataclass
class Behaviour:
    capacity: int = 64 * MIB
    graphs: int = 0
    collectives: int = 0
    # Costs that appear only once the real pool is in place, and on rank 0 alone.
    late_graphs: int = 0
    late_collectives: int = 0
    # Memory that a first run takes and gives back.
    compiler: int = 0
    missing_kernel: bool = False
    broken_graphs: bool = False


def patch_shard():
    import torch

    from plimsoll_proto.host import MemoryLimit
    from plimsoll_shard import runner
    from plimsoll_shard.devices import cpu, device
    from plimsoll_shard.devices.capture import GraphShape
    from plimsoll_shard.distributed.group import Group
    from plimsoll_shard.kernels.attention import PagedAttention

    behaviour = Behaviour(**json.loads(os.environ["FAKE_GPU"]))

    class Memory:
        is_host = False
        limit = MemoryLimit(behaviour.capacity, NAME)

        def __init__(self):
            self.held, self.highest = {}, 0

        def hold(self, what, size):
            if self.used() - self.held.get(what, 0) + size > behaviour.capacity:
                raise torch.OutOfMemoryError(f"no room for {what}")
            self.held[what] = size
            self.highest = max(self.highest, self.used())

        def used(self):
            return sum(self.held.values())

        def peak(self):
            return self.highest

        def reset_peak(self):
            self.highest = self.used()

        def available(self):
            return behaviour.capacity - self.used()

        headroom = available

    memory = Memory()

    class FakeGpu(cpu.CpuDevice):
        def __init__(self, config):
            super().__init__(config)
            self.name, self.memory = NAME, memory
            self.pools = -1 if config.draft else 0  # a draft model's cache is allocated first
            self.rank, self.graph_shapes = config.rank, [GraphShape(n, n) for n in (1, 4, 16)]
            opened.append(self)

        @property
        def has_late_costs(self):
            return self.pools > 1 and self.rank == 0

        def create_kernels(self):
            kernels = super().create_kernels()
            if behaviour.missing_kernel:
                kernels.tuned = {**kernels.tuned, PagedAttention: NoKernelImage}
            return kernels

        def allocate(self, size):
            self.pools += 1
            memory.hold(f"pool {self.pools}", size)
            pages = bytearray(size)
            tensor = torch.frombuffer(pages, dtype=torch.uint8)
            weakref.finalize(tensor.untyped_storage(), memory.held.pop, f"pool {self.pools}")
            return tensor

        def allocate_swap(self, size):
            return super().allocate(size)

        def start_graphs(self, is_permanent=False):
            if behaviour.broken_graphs:
                raise RuntimeError("stream capture was invalidated") from KeyError("cublas handle")
            memory.hold("graphs", behaviour.graphs + behaviour.late_graphs * self.has_late_costs)
            return super().start_graphs()

        def reclaim(self):
            memory.hold("graphs", 0)

    class NoKernelImage(PagedAttention):
        def __call__(self, *_):
            raise RuntimeError("no kernel image is available for execution on the device")

    def costly_all_reduce(group, tensor, plain_all_reduce=Group.all_reduce):
        late = behaviour.late_collectives * opened[0].has_late_costs
        if tensor.is_floating_point() and group.size > 1:
            memory.hold("collectives", behaviour.collectives + late)
        plain_all_reduce(group, tensor)

    def compiling_run(self, *arguments, plain_run=runner.Runner.start):
        memory.hold("compiler", behaviour.compiler)
        behaviour.compiler = 0
        memory.hold("compiler", 0)
        return plain_run(self, *arguments)

    def use_pool(self, *arguments, plain_use_pool=runner.Runner.use_pool, **keywords):
        """torch allocates these two itself, so they do not pass through `allocate`."""
        plain_use_pool(self, *arguments, **keywords)
        memory.hold("tables", self.pool.entries.nbytes + self._sampler.history.tokens.nbytes)

    opened = []
    device.open_device, Group.all_reduce = FakeGpu, costly_all_reduce
    runner.Runner.start, runner.Runner.use_pool = compiling_run, use_pool
