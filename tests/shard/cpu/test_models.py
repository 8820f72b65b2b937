"""Whole models on the tuned operations, alone and mixed with torch code."""

from dataclasses import replace

import pytest
import torch

from plimsoll_proto import shard_pb2 as pb
from plimsoll_shard.distributed.group import Group
from plimsoll_shard.inputs import pack_inputs, unpack_inputs
from plimsoll_shard.kernels.batch import Batch
from plimsoll_shard.kernels.cpu import _kernels
from plimsoll_shard.kernels.cpu.tuned import CpuKernels
from plimsoll_shard.kernels.operation import Kernels
from plimsoll_shard.memory.pool import Pool
from plimsoll_shard.models.loading import load_model
from plimsoll_shard.models.reading import read_spec
from plimsoll_shard.spec.layers.attention import Attention
from plimsoll_shard.spec.layers.mlp import Mlp
from plimsoll_shard.spec.model import ModelOptions
from plimsoll_shard.spec.partition import Rank
from plimsoll_shard.spec.workspace import ElementBytes
from tests.support.checkpoints import VOCAB_SIZE, save_tiny
from tests.support.families import DISTINCT
from tests.support.operands import CPU
from tests.support.oracle import Oracle, random_prompt
from tests.support.quantized import save_quantized
from tests.support.ranks import change_layers, check_logprobs
from tests.support.replay_layers import ReplayedAttention, TripledMlp

BEST = _kernels.instruction_sets()[0]
# Between them, they use the common operations, and all the torch code around the kernels.
FAMILIES = {
    "gemma3_text": {
        "hidden_size": 63,
        "head_dim": 24,
        "layer_types": ["sliding_attention", "full_attention"],
        "sliding_window": 20,
        "final_logit_softcapping": 2.0,
    },
    "qwen3_moe": {"head_dim": 24},
}
PROMPTS = [random_prompt(length, VOCAB_SIZE) for length in (50, 13)]
# How many tokens of each prompt a step takes.
WHOLE, CHUNKED = [(50, 13)], [(1, 0), (30, 5), (0, 1), (1, 1), (18, 6)]


@pytest.fixture(scope="module", params=FAMILIES)
def folder(request, tmp_path_factory):
    return save_tiny(tmp_path_factory.mktemp("model"), request.param, **FAMILIES[request.param])


@torch.inference_mode()
def logits_in_steps(folder, kernels, steps):
    spec = read_spec(folder)
    model = load_model(folder, spec, kernels, Group(CPU))
    (layout,) = spec.page_layouts(1, str(kernels.dtype).removeprefix("torch."))
    pages = layout.table_bytes(2, 64) // 4
    pool = Pool(layout, torch.full([pages * layout.page_bytes], 255, dtype=torch.uint8), 2, 64)
    pool.entries.copy_(torch.arange(pages))
    for cache, layer in zip(pool.caches, layout.layers, strict=True):
        if layout.groups[layer.group].kind == pb.CACHE_KIND_STATE:  # updated in place
            cache.tables[:, :, 1] = cache.tables[:, :, 0]
    logits = [[] for _ in PROMPTS]
    for lengths in steps:
        spans = [(slot, len(logits[slot]), n) for slot, n in enumerate(lengths) if n]
        token_ids = [t for slot, start, n in spans for t in PROMPTS[slot][start : start + n]]
        packed = torch.from_numpy(pack_inputs([x for span in spans for x in span], token_ids))
        batch = Batch(len(token_ids), *unpack_inputs(packed, len(spans)), pool.caches)
        out = torch.empty(batch.rows, VOCAB_SIZE)
        model.logits(model(batch).clone(), out)
        for slot, row in zip(batch.slots.tolist(), out, strict=True):
            logits[slot].append(row)
    return torch.stack([row for rows in logits for row in rows])


def test_logits_depend_on_neither_the_batch_nor_the_chunking(folder, kernels):
    whole = logits_in_steps(folder, kernels, WHOLE)
    assert torch.equal(logits_in_steps(folder, kernels, CHUNKED), whole)
    assert not kernels.untuned


@pytest.mark.parametrize("name", DISTINCT)
def test_every_family_runs_on_tuned_kernels_alone_and_ignores_the_chunking(family, name):
    kernels, (folder, _) = CpuKernels(torch.bfloat16, BEST, 64), family(name)
    whole = logits_in_steps(folder, kernels, WHOLE)
    assert torch.equal(logits_in_steps(folder, kernels, CHUNKED), whole)
    assert not kernels.untuned


def test_any_tuned_operation_works_next_to_any_definition(folder):
    definitions = Kernels(torch.float32, CPU, 64)
    expected, table = logits_in_steps(folder, definitions, WHOLE), CpuKernels.tuned
    for one in (each for each in table if each.name in definitions.untuned):
        for chosen in {one}, table.keys() - {one}:
            kernels = CpuKernels(torch.float32, BEST, 64)
            kernels.tuned = {definition: table[definition] for definition in chosen}
            actual = logits_in_steps(folder, kernels, CHUNKED)
            torch.testing.assert_close(actual, expected, atol=2e-4, rtol=0)


@pytest.mark.parametrize("shards", [1, 2])
def test_torch_code_in_a_layer_runs_while_the_other_layers_are_replayed(tiny_model, shards):
    spec = read_spec(tiny_model)
    for old, new in (Mlp, TripledMlp), (Attention, ReplayedAttention):
        spec = replace(spec, **change_layers(spec, old, lambda x, new=new: new(**vars(x))))
    oracle = Oracle(tiny_model)
    for layer in oracle.model.model.layers:
        layer.mlp.down_proj.weight.data *= 3
    check_logprobs(tiny_model, oracle, shards=shards, changes={"layers": spec.layers})


@pytest.mark.parametrize(
    ("family", "inner", "reorders"),
    [
        ("llama", 1024, False),
        ("llama", 1024, True),
        ("llama", 128, True),
        ("mixtral", 512, False),
        ("mixtral", 512, True),
    ],
)
def test_the_specs_declare_the_scratch_memory_that_is_reserved(tmp_path, family, inner, reorders):
    shape = {"hidden_size": 256, "num_attention_heads": 4, "num_key_value_heads": 2}
    folder = save_tiny(tmp_path / "a", family, intermediate_size=inner, **shape)
    if reorders:
        folder = save_quantized(folder, tmp_path / "b", reorders=True)
    spec, kernels = read_spec(folder), CpuKernels(torch.float32, BEST, 2048)
    load_model(folder, spec, kernels, Group(CPU))
    sizes = ElementBytes(4, 4, 4, quantization=spec.quantization)
    declared = max(layer.scratch_bytes(Rank(), 2048, sizes) for layer in spec.all_layers())
    assert declared == pytest.approx(len(kernels.scratch), rel=0.01)


@pytest.mark.skipif(BEST == "portable", reason="it does not round activations")
@pytest.mark.parametrize(("family", "inner"), [("llama", 2048), ("mixtral", 1024)])
def test_the_specs_declare_the_scratch_memory_for_rounded_activations(tmp_path, family, inner):
    shape = {"hidden_size": 256, "num_attention_heads": 4, "num_key_value_heads": 2}
    folder = save_tiny(tmp_path, family, intermediate_size=inner, **shape)
    spec = read_spec(folder, ModelOptions(quantize="int4"))
    kernels = CpuKernels(torch.float16, BEST, 2048)
    load_model(folder, spec, kernels, Group(CPU))
    sizes = ElementBytes(2, 4, 4, quantization=spec.quantization)
    declared = max(layer.scratch_bytes(Rank(), 2048, sizes) for layer in spec.all_layers())
    assert declared == pytest.approx(len(kernels.scratch), rel=0.03)
