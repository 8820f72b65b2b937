"""Collectives through torch.distributed: NCCL on GPUs, and Gloo for CPUs on several machines."""

from datetime import timedelta
from urllib.parse import urlsplit

import torch
import torch.distributed as dist
from torch import Tensor

# These are documented, but torch does not mark them as exported.
from torch.distributed import FileStore, Store, TCPStore  # type: ignore[attr-defined]

from plimsoll_shard.config import ShardConfig


class TorchTransport:
    def __init__(self, config: ShardConfig, device: torch.device) -> None:
        timeout, is_gpu = timedelta(seconds=config.collective_timeout), device.type == "cuda"
        dist.init_process_group(
            "nccl" if is_gpu else "gloo",
            store=_open_store(config, timeout),
            rank=config.rank,
            world_size=config.shard_count,
            timeout=timeout,
            # This makes NCCL start now, while its memory is measured, and not on first use.
            device_id=torch.device("cuda", torch.cuda.current_device()) if is_gpu else None,
        )

    def all_reduce(self, tensor: Tensor) -> None:
        dist.all_reduce(tensor)

    def broadcast(self, tensor: Tensor) -> None:
        dist.broadcast(tensor, src=0)

    def gather(self, part: Tensor, parts: list[Tensor]) -> None:
        dist.gather(part, parts or None, dst=0)


def _open_store(config: ShardConfig, timeout: timedelta) -> Store:
    url = urlsplit(config.rendezvous)
    if url.scheme == "file":
        store = FileStore(config.rendezvous.removeprefix("file://"), config.shard_count)
        store.set_timeout(timeout)
        return store
    assert url.hostname is not None
    assert url.port is not None
    return TCPStore(
        url.hostname,
        url.port,
        config.shard_count,
        is_master=config.rank == 0,
        timeout=timeout,
        wait_for_workers=False,
        master_listen_fd=config.rendezvous_socket,
    )
