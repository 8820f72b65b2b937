"""The encoder's part of warmup's dummy batches."""

from array import array
from itertools import cycle

from plimsoll_proto import shard_pb2 as pb
from plimsoll_proto.sizes import ceil_div
from plimsoll_shard.config import ShardConfig


def add_encoder_work(plan: pb.StepPlan, config: ShardConfig) -> None:
    """Add as many of the largest tiles as the encoder budget has room for, or a little more.

    Every rank gets one, and every row of the plan becomes an image token.
    """
    vision = config.spec.vision
    assert vision
    limits = vision.limits(config.demand.step_tokens, config.shard_count, config.gpu is not None)
    (height, width), tokens = vision.largest_tile, vision.tile_tokens
    pixels = bytes(range(256)) * (tokens * vision.token_bytes // 256 + 1)
    tile = pb.Tile(height=height, width=width, pixels=pixels[: tokens * vision.token_bytes])
    tile.cache_rows = array("i", range(tokens)).tobytes()
    plan.tiles.extend([tile] * max(config.shard_count, ceil_div(limits.step_tokens, tokens)))
    add_image_rows(plan, config)
    for start, position in zip(plan.slot_starts, plan.spans[1::3], strict=True):
        start.tiles = array("i", (position, height, width)).tobytes()


def add_image_rows(plan: pb.StepPlan, config: ShardConfig) -> None:
    """Have every row of the plan read the encoder cache."""
    assert config.spec.vision
    pairs = zip(range(len(plan.token_ids)), cycle(range(config.spec.vision.tile_tokens)))
    plan.image_rows = array("i", (number for pair in pairs for number in pair)).tobytes()
