"""On a CPU, warmup skips repeated layers and most of the context, and loses nothing by it."""

import ctypes
import os
import time
from collections import Counter, defaultdict

import pytest
import torch

from plimsoll_launcher.supervisor.processes import _DEFAULT_ENVIRONMENT
from plimsoll_proto import shard_pb2 as pb
from plimsoll_proto.sizes import MIB
from plimsoll_shard.devices.device import open_device
from plimsoll_shard.devices.memory import safety_margin
from plimsoll_shard.kernels import attention
from plimsoll_shard.kernels.cpu.replay import Replay
from plimsoll_shard.kernels.embedding import Embedding
from plimsoll_shard.layers.mlp import MlpLayer
from plimsoll_shard.memory.commit import commit
from plimsoll_shard.memory.worst_steps import FLAT_CONTEXT
from plimsoll_shard.models.decoder import Decoder
from plimsoll_shard.models.skipping import Block, ShortStep, SkippedTime
from plimsoll_shard.progress import progress
from plimsoll_shard.shard import Shard
from plimsoll_shard.spec.layers.attention import Attention
from plimsoll_shard.spec.layers.mlp import Mlp
from tests.support.checkpoints import save_tiny
from tests.support.families import DISTINCT, save_family
from tests.support.forking import FORKS
from tests.support.local_shard import LocalShard, shard_config
from tests.support.quantized import save_quantized
from tests.support.tensor_bytes import PeakTensorBytes

CONTEXT = 3 * FLAT_CONTEXT
LIMITS = {"context": CONTEXT, "max_pool_tokens": CONTEXT, "step_tokens": 8}
# A shortened chunk's row is not penalised over the whole context. The widest batch's is, but it
# holds the prompt logprobs of fewer rows meanwhile.
SCORES_BYTES = 64 * LIMITS["step_tokens"]
# Between them they have every kind of layer. The other families are in the soak tests.
COVERING = "gemma4, edge", "gemma4, experts", "qwen3_5", "nemotron3", "lfm2", "deepseek_v3"
# torch's temporaries fragment the heap a little further in later steps, even after a full warmup.
# That has to stay within what the verification run leaves free: half of the smallest margin.
MOST_GROWTH = {"auto": 2 * MIB, "reference": safety_margin(0) // 2}
_M_MMAP_THRESHOLD = -3


@pytest.fixture
def around_layers(monkeypatch):
    """Has `hook(spec, scope, batch, run)` called in place of each layer that runs in Python."""

    def install(hook, build=Decoder._layer):
        def layer(decoder, spec, scope):
            stage = build(decoder, spec, scope)
            return lambda batch: hook(spec, scope, batch, lambda: stage(batch))

        monkeypatch.setattr(Decoder, "_layer", layer)

    return install


def check_tensor_peaks(folder, around_layers, kernels):
    """Each kind of layer is compared by itself, since a tiny model's peak is all attention's."""
    memory, peaks = PeakTensorBytes(), defaultdict(int)

    def measure(spec, scope, batch, run):
        overall, before = memory.peak, memory.held
        memory.peak = before
        run()
        peaks[spec.for_probe()] = max(peaks[spec.for_probe()], memory.peak - before)
        memory.peak = max(overall, memory.peak)
        assert memory.held == before, "a layer keeps memory"

    around_layers(measure)
    shard, found = LocalShard(folder, kernels=kernels, **LIMITS), []
    for is_short in True, False:
        peaks.clear()
        memory.peak = memory.held
        with memory:
            results = shard.run_worst_steps(is_short)
        found.append({**peaks, "step": memory.peak + is_short * SCORES_BYTES})
        # NaN left by a skipped layer would end sampling early.
        scores = [x for result in results for x in (result.scores, *result.prompt_scores)]
        assert torch.tensor([x for each in scores for x in each.logprobs]).isfinite().all()
    short, full = found
    missed = {key: (short[key], peak) for key, peak in full.items() if short[key] < peak}
    assert not missed, f"the peaks differ: {list(missed.values())}"


@pytest.mark.parametrize("kernels", ["auto", "reference"])
@pytest.mark.parametrize(
    "name",
    [
        pytest.param(x, marks=[pytest.mark.soak] * (x not in COVERING))
        for x in ["llama3", *DISTINCT]
    ],
)
def test_short_steps_allocate_as_much_as_full_ones(tmp_path, around_layers, name, kernels):
    check_tensor_peaks(save_family(tmp_path, name), around_layers, kernels)


def test_the_fallback_too(tmp_path, around_layers):
    check_tensor_peaks(save_tiny(tmp_path, "olmo2"), around_layers, "reference")


def test_that_check_notices_attention_that_is_not_tiled(tiny_model, around_layers, monkeypatch):
    monkeypatch.setattr(attention, "_KEY_TILE", CONTEXT)
    with pytest.raises(AssertionError, match="the peaks differ"):
        check_tensor_peaks(tiny_model, around_layers, "reference")


def keep_inputs(layer, x, *others, call=MlpLayer.__call__):
    layer.kept = x.clone()
    call(layer, x, *others)


def test_that_check_notices_a_layer_that_keeps_memory(tiny_model, around_layers, monkeypatch):
    monkeypatch.setattr(MlpLayer, "__call__", keep_inputs)
    with pytest.raises(AssertionError, match="a layer keeps memory"):
        check_tensor_peaks(tiny_model, around_layers, "reference")


def _growth_after_warmup(folder, leaks, settings):
    # As the launcher starts a shard. It is too late for malloc to read its variable.
    os.environ.update(_DEFAULT_ENVIRONMENT)
    ctypes.CDLL(None).mallopt(_M_MMAP_THRESHOLD, int(os.environ["MALLOC_MMAP_THRESHOLD_"]))
    if leaks:
        MlpLayer.__call__ = keep_inputs
    shard = LocalShard(folder, **LIMITS | {"step_tokens": 256, "batch_size": 16} | settings)
    verified = shard.device.memory.peak()
    shard.run_worst_steps()
    return shard.device.memory.peak() - verified


def growth_after_warmup(folder, leaks=False, **settings):
    """By how much full steps raise the process's peak. This also sees what C++ allocates."""
    with FORKS.Pool(1) as pool:
        return pool.apply(_growth_after_warmup, [folder, leaks, settings])


@pytest.fixture(scope="module")
def deep_model(tmp_path_factory):
    shape = {"hidden_size": 512, "num_attention_heads": 1, "num_key_value_heads": 1, "head_dim": 16}
    return save_tiny(tmp_path_factory.mktemp("deep"), "llama", num_hidden_layers=16, **shape)


@pytest.mark.parametrize("kernels", ["auto", "reference"])
def test_full_steps_do_not_raise_the_peak_of_the_process(deep_model, kernels):
    assert growth_after_warmup(deep_model, kernels=kernels) < MOST_GROWTH[kernels]


def test_they_would_if_layers_kept_memory(deep_model):
    assert growth_after_warmup(deep_model, leaks=True) > 2 * MOST_GROWTH["auto"]


@pytest.mark.soak
@pytest.mark.parametrize("kernels", ["auto", "reference"])
@pytest.mark.parametrize("name", DISTINCT)
def test_nor_do_they_in_any_family(tmp_path, name, kernels):
    folder = save_family(tmp_path, name)
    assert growth_after_warmup(folder, kernels=kernels, dtype="bfloat16") < MOST_GROWTH[kernels]


def layers_in_large_steps(folder, around_layers):
    ran = defaultdict(set)

    def note(spec, scope, batch, run):
        if scope and len(batch.token_ids) == 48:
            ran[type(spec)].add(int(scope.split(".")[1]))
        run()

    around_layers(note)
    LocalShard(folder, kernels="reference")
    return ran


def test_layers_in_other_formats_are_not_skipped(tmp_path, around_layers):
    source = save_tiny(tmp_path / "source", "llama", num_hidden_layers=7, intermediate_size=96)
    dynamic = {
        r"-:.*\.2\.mlp\.down": {},
        r"+:.*\.3\.self_attn": {"bits": 8},
        r"+:.*\.4\.mlp": {"group_size": 8},
        r"+:.*\.[56]\.mlp": {"desc_act": True},
    }
    folder = save_quantized(source, tmp_path / "mixed", group_size=24, dynamic=dynamic)
    assert layers_in_large_steps(folder, around_layers) == {Attention: {0, 3}, Mlp: {0, 2, 4, 5}}


def test_a_layer_runs_even_if_the_one_whose_cache_it_reads_does_not(tmp_path, around_layers):
    folder = save_family(tmp_path, "gemma4, edge")
    ran = layers_in_large_steps(folder, around_layers)
    assert shard_config(folder).spec.layers[3][0].layer.cache_source == 1
    assert ran.pop(Attention) == {0, 2, 3, 4}
    assert sorted(map(sorted, ran.values())) == [[0], [0, 3]], (
        "per-layer inputs; MLPs of two widths"
    )


def test_a_block_runs_on_every_rank_if_it_is_new_on_any():
    kinds_by_rank = [0, 0, 1, 1, 0], [0, 1, 2, 2, 1]

    class Group:
        def __init__(self):
            self._replies = zip(*kinds_by_rank, strict=True)

        def all_gather_int(self, _):
            return next(self._replies)

    for kinds in kinds_by_rank:
        blocks = [Block([lambda ran, i=i: ran.append(i)], kind) for i, kind in enumerate(kinds)]
        ShortStep(blocks, None, Group(), SkippedTime()).run_blocks(ran := [])
        assert ran == [0, 1, 2]


def test_the_whole_model_is_recorded_and_replayed_before_the_peak_is_read(tiny_model, monkeypatch):
    config, calls, seen = shard_config(tiny_model), Counter(), []
    device = open_device(config)
    shard, peak = Shard(config, device), device.memory.peak

    def counted(replay, batch, call=Replay.__call__):
        calls["replayed" if replay._is_recorded(batch) else "recorded"] += 1
        call(replay, batch)

    monkeypatch.setattr(Replay, "__call__", counted)
    device.memory.peak = lambda: (seen.append(dict(calls)), peak())[1]
    shard.warm_up(pb.WarmupRequest())
    assert seen == [{"recorded": 1, "replayed": 1}, {"recorded": 2, "replayed": 2}]


def test_the_estimate_of_the_slowest_step_covers_a_full_one(deep_model, around_layers, monkeypatch):
    """The clock counts work: rows through each layer, keys read, and rows of logits."""
    work = Counter()

    def layer(spec, scope, batch, run):
        work["done"] += len(batch.positions) * 1000
        work["done"] += int(batch.positions.sum()) * isinstance(spec, Attention)
        run()

    def logits(head, x, out, call=Embedding.logits):
        work["done"] += len(x) * 50_000
        call(head, x, out)

    around_layers(layer)
    monkeypatch.setattr(Embedding, "logits", logits)
    monkeypatch.setattr(time, "perf_counter", lambda: work["done"])
    shard = LocalShard(deep_model, kernels="reference", **LIMITS | {"step_tokens": 256})
    in_warmup = work["done"]
    slowest = max(result.seconds for result in shard.run_worst_steps())
    assert slowest <= progress.slowest_step_seconds < 1.5 * slowest
    assert in_warmup < 1.1 * slowest, "all of warmup costs about as much as one full step"


@pytest.mark.parametrize("threads", [1, 3])
def test_memory_is_written_only_after_its_room_has_been_checked(threads):
    memory, checked = torch.ones(69 * MIB + 1, dtype=torch.uint8), []

    def require_free(size):
        assert memory[sum(checked) :].min() == 1
        checked.append(size)

    commit(memory, threads, require_free)
    assert (checked, memory.max()) == ([32 * MIB, 32 * MIB, 5 * MIB + 1], 0)
