"""What the launcher tells a shard. Importing this does not load torch."""

from dataclasses import dataclass
from pathlib import Path

from plimsoll_proto.host import MemoryLimit
from plimsoll_shard.models.architecture import Architecture

BLOCK_TOKENS = 32
# Logits are computed for this many rows at a time, however many a step needs.
LOGIT_ROWS = 64
DTYPE_BYTES = {"bfloat16": 2, "float16": 2, "float32": 4}


@dataclass(frozen=True)
class Demand:
    """The limits that memory has to be found for."""

    step_tokens: int
    batch_size: int
    # The context to offer if it fits, and the least that is worth starting with.
    longest_context: int
    shortest_context: int
    max_pool_tokens: int | None = None
    swap_bytes: int = 0
    # The most drafted tokens that one span carries.
    draft_tokens: int = 0


@dataclass(frozen=True)
class GpuConfig:
    index: int  # among those that are visible on this machine
    # The decode batches to capture as graphs. None is the usual ones.
    graph_sizes: tuple[int, ...] | None = None
    memory_limit: int | None = None
    # The share of the card's memory that may be in use; the rest is left free.
    memory_fraction: float = 1


@dataclass(frozen=True)
class ShardConfig:
    rank: int
    shard_count: int
    socket: Path
    rendezvous: str  # a URL for torch.distributed
    folder: Path
    architecture: Architecture
    dtype: str
    kernels: str
    threads: int
    demand: Demand
    host_limit: MemoryLimit
    gpu: GpuConfig | None = None
    # The ranks on this machine, which share `host_limit`. None is all of them.
    neighbours: range | None = None
