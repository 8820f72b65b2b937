"""What the launcher tells a shard. Importing this does not load torch."""

from dataclasses import dataclass, field
from pathlib import Path

from plimsoll_proto.host import MemoryLimit
from plimsoll_shard.spec.model import ModelSpec


@dataclass(frozen=True)
class Demand:
    """The serving limits that warmup has to find memory for."""

    step_tokens: int
    batch_size: int
    # The context to offer if it fits, and the least that is worth starting with.
    longest_context: int
    shortest_context: int
    max_pool_tokens: int | None = None
    swap_bytes: int = 0
    # The most drafted tokens that one span carries.
    draft_tokens: int = 0
    # The most sequences that a draft model drafts for at once. 0 if there is no draft model.
    draft_slots: int = 0

    @property
    def slots(self) -> int:
        """One for each sequence of a batch, and a last one for the rows that pad a CUDA graph's."""
        return self.batch_size + 1


@dataclass(frozen=True)
class DraftConfig:
    """The draft model for speculative decoding. It runs whole on rank 0, in the model's dtype."""

    folder: Path
    spec: ModelSpec


@dataclass(frozen=True)
class GpuConfig:
    index: int  # among those that are visible on this machine
    # The decode batches to capture as graphs. None means the default sizes.
    graph_sizes: tuple[int, ...] | None = None
    memory_limit: int | None = None
    # The share of the card's memory that may be in use; the rest is left free.
    memory_fraction: float = 1


@dataclass(frozen=True)
class Remote:
    """For a shard on a worker node: it listens on TCP at this host, instead of on a Unix socket."""

    host: str
    token: str = field(repr=False)


@dataclass(frozen=True)
class ShardConfig:
    rank: int
    shard_count: int
    socket: Path
    rendezvous: str  # where torch.distributed meets: a file:// or tcp:// URL
    folder: Path
    spec: ModelSpec
    dtype: str
    kernels: str
    threads: int
    demand: Demand
    host_limit: MemoryLimit
    gpu: GpuConfig | None = None
    draft: DraftConfig | None = None  # only rank 0 has one
    # The ranks on this machine, which share `host_limit`. None is all of them.
    neighbours: range | None = None
    remote: Remote | None = None
    # Inherited file descriptors: rank 0's listener for a tcp:// rendezvous, and shared memory for
    # the collectives if all ranks run on this machine's CPUs.
    rendezvous_socket: int | None = None
    shared_memory: int | None = None
    # A last resort. The launcher's deadlines come sooner, and it can tell which rank is at fault.
    collective_timeout: float = 1800
