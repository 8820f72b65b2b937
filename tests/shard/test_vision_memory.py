"""What images take: as the spec declares it, as warmup measures it, and under any traffic."""

import multiprocessing
import random
from array import array
from contextlib import nullcontext
from dataclasses import replace

import pytest
import torch

from plimsoll_launcher.supervisor.processes import _DEFAULT_ENVIRONMENT
from plimsoll_proto import shard_pb2 as pb
from plimsoll_proto.errors import StartError
from plimsoll_proto.host import MemoryLimit
from plimsoll_proto.sizes import MIB
from plimsoll_shard.devices.device import open_device
from plimsoll_shard.memory.estimate import estimate_cpu_shards
from plimsoll_shard.models.skipping import SkippedTime
from plimsoll_shard.progress import progress
from plimsoll_shard.shard import Shard
from plimsoll_shard.vision.tower import Tower
from tests.support.local_shard import LocalShard, shard_config
from tests.support.quantized import read_tensors
from tests.support.tensor_bytes import PeakTensorBytes
from tests.support.vision import save_vision_model

# The real towers' proportions, with tiles of 1,024 patches.
SHAPE = {"hidden_size": 64, "intermediate_size": 256}
MODELS = {
    "idefics3": {
        "tower": SHAPE | {"num_attention_heads": 2, "num_hidden_layers": 3, "image_size": 128},
        "processor": {"max_image_size": {"longest_edge": 128}},
    },
    "qwen3_vl": {"tower": SHAPE},
}


@pytest.fixture(scope="module", params=MODELS)
def shard(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("wide")
    return LocalShard(save_vision_model(folder, request.param, **MODELS[request.param]))


@torch.inference_mode()
def encode(runner, vision, *shapes):
    plan = pb.StepPlan()
    for height, width in shapes:
        pixels, rows = random.randbytes(height * width * vision.token_bytes), range(height * width)
        plan.tiles.add(
            height=height, width=width, pixels=pixels, cache_rows=array("i", rows).tobytes()
        )
    runner.encoder.prepare(plan)


def peak_of(work):
    with PeakTensorBytes() as tensors:
        work()
    return tensors.peak


def test_the_spec_declares_what_the_encoder_holds_and_needs(shard):
    vision, encoder = shard.config.spec.vision, shard.runner.encoder
    tensors = read_tensors(shard.config.folder).items()
    stored = sum(each.nbytes for name, each in tensors if name.startswith(vision.tensor_prefixes))
    assert stored == vision.weight_bytes("float32", on_gpu=False)
    assert encoder._cache.nbytes == vision.cache_bytes(encoder.limits, "float32")
    peak = peak_of(lambda: encode(shard.runner, vision, vision.largest_tile))
    assert peak == pytest.approx(vision.workspace_bytes("float32", on_gpu=False), rel=0.2)


def test_a_tower_of_one_layer_has_the_peak_of_the_whole_and_is_timed_as_the_whole(shard):
    vision, skipped, peaks = shard.config.spec.vision, SkippedTime(), []
    for skipping in shard.runner.encoder.skip_repeats(skipped), nullcontext():
        with skipping:
            peaks.append(peak_of(lambda: encode(shard.runner, vision, vision.largest_tile)))
    assert peaks[0] == peaks[1]
    assert skipped.seconds > 0


def test_warmup_encodes_the_whole_budget_in_the_largest_tiles(shard, monkeypatch):
    vision, limits, encoded = shard.config.spec.vision, shard.capacity.encoder, []

    def count(self, pixels, plain=Tower.__call__):
        encoded.append(pixels.numel() // vision.token_bytes)
        return plain(self, pixels)

    monkeypatch.setattr(Tower, "__call__", count)
    shard.run_worst_steps(is_short=True)
    assert max(encoded) == vision.tile_tokens <= limits.step_tokens <= sum(encoded)
    assert limits.cache_rows >= max(limits.step_tokens, vision.max_image_tokens)


def test_the_watchdog_sees_progress_after_each_tile(shard):
    vision, before = shard.config.spec.vision, progress.position
    encode(shard.runner, vision, *[vision.smallest_tile] * 3)
    assert progress.position == before + 3


def test_a_tile_that_meets_fragmented_memory_is_tried_again(shard, monkeypatch):
    vision, calls = shard.config.spec.vision, []

    def fail_once(self, pixels, plain=Tower.__call__):
        calls.append("tower")
        if "reclaim" not in calls:
            raise torch.OutOfMemoryError
        return plain(self, pixels)

    monkeypatch.setattr(Tower, "__call__", fail_once)
    monkeypatch.setattr(shard.runner.encoder, "_reclaim", lambda: calls.append("reclaim"))
    encode(shard.runner, vision, vision.smallest_tile)
    assert calls == ["tower", "reclaim", "tower"]


def test_a_start_that_lacks_memory_names_the_flags_for_images(shard):
    config = shard.config
    budget = estimate_cpu_shards(config.spec, "float32", 1, config.demand, MemoryLimit(MIB, "it"))
    assert {"vision", "encoder_cache"} <= budget.terms.keys()
    with pytest.raises(StartError, match=r"--language-model-only frees"):
        budget.require_shortest_context(pages=0)


def flood(config):
    """Warmup's terms and its peak, and then the peak of tiles of several hundred shapes."""
    device, vision = open_device(config), config.spec.vision
    shard = Shard(config, device)
    terms = {x.name: x.bytes for x in shard.warm_up(pb.WarmupRequest()).capacity.memory}
    measured, most = device.memory.peak(), vision.tile_tokens
    device.memory.reset_peak()
    shapes = [(height, width) for height in range(1, 21) for width in range(height, 26)]
    for shape in *shapes, (1, most), (most, 1), vision.largest_tile:
        encode(shard.runner, vision, shape)
    return terms, measured, device.memory.peak()


@pytest.mark.soak
def test_tiles_of_many_shapes_take_no_more_than_warmup_measured(tmp_path, monkeypatch):
    tower = {"hidden_size": 384, "intermediate_size": 1536, "num_heads": 6, "patch_size": 16}
    processor = {"patch_size": 16, "max_pixels": 2**24}
    config = shard_config(save_vision_model(tmp_path, "qwen3_vl", tower, processor))
    # The heap's layout is what is measured, so the process starts as a real shard does.
    for name, value in _DEFAULT_ENVIRONMENT.items():
        monkeypatch.setenv(name, value)
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        terms, measured, flooded = pool.apply(flood, [replace(config, threads=1)])
    print(f"{(flooded - measured) / MIB:.1f} MiB above warmup's peak")
    assert flooded < measured + 6 * MIB  # the least margin is 16
    planned = estimate_cpu_shards(config.spec, "float32", 1, config.demand, config.host_limit).terms
    for name in "vision", "scratch":
        assert terms[name] == pytest.approx(planned[name], rel=0.25)
