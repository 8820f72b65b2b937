"""Collectives through shared memory. They release the GIL, so threads can stand in for ranks."""

import os
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import reduce

import pytest
import torch
import torch.distributed as dist

from plimsoll_proto.errors import SecondaryError
from plimsoll_shard.distributed.group import Group
from tests.support.local_shard import shard_config

# Around the size of a slot, which is 32,768 floats.
LENGTHS = [0, 1, 960, 32_767, 32_768, 32_769, 100_001]


@pytest.fixture
def join(tiny_model):
    with open(os.memfd_create("test"), "rb") as memory:  # noqa: PTH123

        def join(rank, size, **options):
            options = {
                "shared_memory": memory.fileno(),
                "rank": rank,
                "shard_count": size,
            } | options
            group = Group(torch.device("cpu"))
            group.join(replace(shard_config(tiny_model), **options))
            return group

        yield join


def values(rank, length):
    """Their magnitudes differ by rank, so the order of a sum changes its rounding."""
    generator = torch.Generator().manual_seed(1000 * length + rank)
    return torch.randn(length, generator=generator) * 10**rank


@pytest.mark.parametrize("size", [2, 3, 5])
def test_every_rank_gets_the_same_bits(join, size):
    def run(rank):
        group = join(rank, size, collective_timeout=60)
        for length in LENGTHS:
            all_values = [values(each, length) for each in range(size)]
            if length % size == rank:
                time.sleep(0.005)  # so that the others go to sleep
            group.all_reduce(total := values(rank, length))
            assert torch.equal(total, reduce(torch.add, all_values))
            group.all_reduce(total := values(rank, length).bfloat16())
            assert torch.equal(total, sum(v.bfloat16().float() for v in all_values).bfloat16())
            group.broadcast(first := values(rank, length))
            assert torch.equal(first, all_values[0])
            parts = [torch.empty(length) for _ in range(size) if rank == 0]
            group.gather(values(rank, length), parts)
            assert all(map(torch.equal, parts, all_values))
        for step in range(500):
            gathered = group.all_gather_int(2**40 * step + rank)
            assert gathered == [2**40 * step + each for each in range(size)]

    with ThreadPoolExecutor(size) as ranks:
        list(ranks.map(run, range(size)))


def test_a_rank_that_never_arrives_causes_a_timeout(join):
    with pytest.raises(SecondaryError, match="did not come to a collective in time"):
        join(0, 2, collective_timeout=0.1).all_gather_int(1)


def test_nccl_running_out_is_a_lack_of_memory(join):
    def all_reduce(_):
        raise dist.DistBackendError("ncclUnhandledCudaError\nCuda failure 2 'out of memory'")

    group = join(0, 2)
    group._transport.all_reduce = all_reduce
    with pytest.raises(MemoryError):
        group.all_gather_int(1)
