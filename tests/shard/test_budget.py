import pytest

from plimsoll_proto import shard_pb2 as pb
from plimsoll_proto.host import MemoryLimit
from plimsoll_proto.sizes import GIB, MIB
from plimsoll_shard.config import Demand
from plimsoll_shard.devices.device import open_device
from plimsoll_shard.memory.budget import Budget
from plimsoll_shard.shard import Shard
from tests.support.local_shard import shard_config


@pytest.mark.parametrize(("context", "pool"), [(1024, 2 * GIB), (131_072, 4 * GIB)])
def test_memory_that_is_merely_free_gives_2_gib_or_one_context(context, pool):
    budget = Budget(MemoryLimit(64 * GIB, "free memory", is_granted=False), {"weights": GIB}, MIB)
    assert budget.pool_blocks(Demand(512, 256, context, 256)) * MIB == pool


def test_the_pool_shrinks_if_another_program_takes_memory_during_the_start(tiny_model):
    config = shard_config(tiny_model, context=256)
    device = open_device(config)
    shard = Shard(config, device)
    device.memory.available = lambda: 300_000
    capacity = shard.warm_up(pb.WarmupRequest()).capacity
    assert 250_000 < capacity.pages * shard.runner.block_shape.bytes <= 300_000
