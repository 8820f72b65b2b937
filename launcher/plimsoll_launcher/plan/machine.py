"""The machine that a plan is for: one that --memory-limit describes, or else this one."""

from dataclasses import dataclass

from plimsoll_launcher.cuda_driver import DriverError, Gpu, visible_gpus
from plimsoll_launcher.settings import Settings
from plimsoll_proto.errors import StartError
from plimsoll_proto.host import Host, MemoryLimit


@dataclass(frozen=True)
class Machine:
    on_gpu: bool
    shard_count: int
    limit: MemoryLimit
    # This machine's own, as far as the plan would use them.
    gpus: list[Gpu]


def choose_machine(settings: Settings) -> Machine:
    given = settings.memory_limit
    may_use_gpus = settings.device == "cuda" or (settings.device == "auto" and given is None)
    gpus, shard_count = _own_gpus() if may_use_gpus else [], settings.num_shard
    if "num_shard" not in settings.model_fields_set and settings.sharded is not False:
        on_each_node = max(1, len(gpus) if given is None else 0)
        shard_count = max(settings.num_nodes * on_each_node, 2 if settings.sharded else 1)
    if given is not None:
        limit = MemoryLimit(given, "--memory-limit")
    elif gpus:
        smallest = min(gpus[:shard_count], key=lambda gpu: gpu.memory)
        limit = MemoryLimit(smallest.memory, f"the {smallest.name}")
    elif settings.device == "cuda":
        raise StartError("Give each GPU's memory, as in --memory-limit 24GiB.")
    else:
        limit = Host().memory_limit(None, ours=0)
    on_gpu = settings.device == "cuda" or bool(gpus)
    if on_gpu and (share := settings.gpu_share) < 1:
        limit = MemoryLimit(int(limit.bytes * share), f"{share:.0%} of {limit.source}")
    return Machine(on_gpu, shard_count, limit, gpus[:shard_count])


def _own_gpus() -> list[Gpu]:
    try:
        return visible_gpus()
    except DriverError:
        return []
