"""A draft model on a real shard. Outputs cannot show its faults, so its drafts are checked too."""

import math
from dataclasses import replace

import pytest
import torch

from plimsoll_proto import shard_pb2 as pb
from plimsoll_router.engine.scheduling.speculation.draft_model import DraftModelProposer
from plimsoll_shard.config import DraftConfig
from plimsoll_shard.devices.capture import GraphShape
from plimsoll_shard.devices.cpu import CpuDevice
from plimsoll_shard.draft_model import DraftModel
from plimsoll_shard.memory import estimate
from plimsoll_shard.memory.worst_steps import WorstSteps
from plimsoll_shard.models.reading import read_spec
from plimsoll_shard.spec.model import ModelOptions
from tests.shard.test_estimate import MODELS, tensor_bytes
from tests.support.checkpoints import VOCAB_SIZE, edit_tensors, save_tiny, save_tiny_llama
from tests.support.families import HYBRIDS
from tests.support.injected.always_drafting import choose_longest
from tests.support.local_shard import LocalShard, request, shard_config
from tests.support.oracle import random_prompt
from tests.support.step_outputs import run_to_end

SAMPLINGS = (
    {},
    {"temperature": 0.8, "top_p": 0.9},
    {"temperature": 1, "repetition_penalty": 1.5, "frequency_penalty": -1, "top_tokens": 2},
)
# A random model has no opinion, so two of them agree only if they have few tokens to choose from.
FEW_TOKENS = {"biased_tokens": [300, 301], "biases": [30, 30]}


@pytest.fixture(autouse=True)
def always_drafting(monkeypatch):
    monkeypatch.setattr(DraftModelProposer, "_choose", choose_longest)


def staggered(**options):
    """Their drafts differ in length near their ends, and the last needs several prefills."""
    return [
        request(random_prompt(length, VOCAB_SIZE), 41 + index, seed=index, **sampling, **options)
        for index, (length, sampling) in enumerate(zip((1, 30, 110), SAMPLINGS, strict=True))
    ]


def check_changes_no_bit(target, draft, requests, **options):
    shard, alone = LocalShard(target, draft=draft, **options), LocalShard(target, **options)
    for ours, plain in zip(shard.run(requests), alone.run(requests), strict=True):
        assert ours.output == plain.output
        assert ours.logprobs.logprobs == plain.logprobs.logprobs
        assert ours.logprobs.top_ids == plain.logprobs.top_ids
        assert ours.logprobs.listed == plain.logprobs.listed
    stats = shard.scheduler.stats()
    assert stats.drafted_tokens > 60
    return stats


def test_a_draft_has_only_allowed_tokens(tiny_model):
    requests = staggered(allowed_tokens=[300, 301, 302], logprob_tokens=[7, 300])
    stats = check_changes_no_bit(tiny_model, tiny_model, requests)
    assert stats.accepted_tokens == stats.drafted_tokens


@pytest.mark.parametrize("name", ["mistral", "gemma3", "deepseek_v3", *HYBRIDS])
def test_a_model_that_drafts_for_itself_is_always_right(family, name):
    folder, _ = family(name)
    stats = check_changes_no_bit(folder, folder, staggered())
    assert stats.accepted_tokens == stats.drafted_tokens


@pytest.mark.parametrize("quantize", [None, "int8", "int4"])
def test_no_bit_changes_with_compressed_or_integer_weights(tiny_model, quantize):
    spec = read_spec(tiny_model, ModelOptions(quantize=quantize))
    stats = check_changes_no_bit(tiny_model, tiny_model, staggered(), dtype="bfloat16", spec=spec)
    assert stats.accepted_tokens > 0


def test_a_fallback_model_that_drafts_for_itself_is_always_right(tmp_path):
    shard = LocalShard(save_tiny(tmp_path, "gpt2"), draft=tmp_path)
    shard.run(staggered())
    stats = shard.scheduler.stats()
    assert stats.accepted_tokens == stats.drafted_tokens > 60


@pytest.mark.parametrize("has_graphs", [False, True])
@pytest.mark.parametrize(("target", "draft"), [("lfm2", "mistral"), ("qwen3", "qwen3_5_moe")])
def test_after_a_rejection_a_draft_is_still_what_its_model_would_say(
    family, monkeypatch, target, draft, has_graphs
):
    (target, _), (draft, _) = family(target), family(draft)
    alone, replays, drafts = LocalShard(draft), [], []
    if has_graphs:

        def open_with_graphs(device, config, plain=CpuDevice.__init__):
            plain(device, config)
            device.graph_shapes = [GraphShape(size, size) for size in (2, 4, 7)]

        def capture(step):
            return lambda: (replays.append(step), step())[1]

        monkeypatch.setattr(CpuDevice, "__init__", open_with_graphs)
        monkeypatch.setattr(CpuDevice, "start_graphs", lambda *_, **__: capture)
    shard = LocalShard(target, draft=draft)
    replays.clear()

    def run_plan(plan):
        for sequence, tokens in shard.scheduler.in_flight[-1].drafts.items():
            drafts.append((sequence.tokens(0, sequence.confirmed), tokens))
        return shard.runner.run(plan)

    prompts = [random_prompt(length, VOCAB_SIZE) for length in (1, 30, 70)]
    run_to_end(shard.scheduler, [request(each, 24, **FEW_TOKENS) for each in prompts], run_plan)
    expected = alone.run([request(known, len(tokens), **FEW_TOKENS) for known, tokens in drafts])
    assert [tokens for _, tokens in drafts] == [each.output for each in expected]
    stats = shard.scheduler.stats()
    assert 0 < stats.accepted_tokens < stats.drafted_tokens
    assert (len(replays) > len(drafts) / 2) == has_graphs


@pytest.mark.parametrize(
    "changes",
    [{"vocab_size": 400}, {"vocab_size": 640}, {"max_position_embeddings": 64}],
    ids=str,
)
def test_its_vocabulary_and_its_context_need_not_be_the_models(tiny_model, tmp_path, changes):
    draft = save_tiny_llama(tmp_path, num_hidden_layers=1, **changes)
    # The model has no token 600, which only the widest draft could sample.
    requests = [*staggered(**FEW_TOKENS), request([499, 498], 30, temperature=5)]
    stats = check_changes_no_bit(tiny_model, draft, requests)
    assert 0 < stats.accepted_tokens < stats.drafted_tokens


def test_a_draft_model_that_gives_nan_changes_nothing(tiny_model, tmp_path):
    edit_tensors(save_tiny_llama(tmp_path), {"model.norm.weight": torch.full((72,), math.nan)})
    assert check_changes_no_bit(tiny_model, tmp_path, staggered()).accepted_tokens < 3


@pytest.mark.parametrize("name", list(MODELS)[::3])
def test_the_estimate_is_what_it_holds(tiny_model, tmp_path, name):
    config = shard_config(tiny_model, step_tokens=2048, draft=MODELS[name](tmp_path))
    budget = estimate.estimate_cpu_shards(
        config.spec, config.dtype, 1, config.demand, config.host_limit, config.draft.spec
    )
    model = DraftModel(config.draft, CpuDevice(config), config)
    del model._model._kernels.packer  # it holds address space for more weights
    assert budget.terms["draft"] == pytest.approx(tensor_bytes(model), rel=0.02)


def test_warmup_gives_it_the_most_that_a_router_can_and_every_rank_the_same_step(tiny_model):
    config = shard_config(tiny_model, draft=tiny_model)
    short = DraftConfig(tiny_model, replace(read_spec(tiny_model), max_positions=64))

    def last_plan(draft):
        groups = config.spec.page_layouts(1, config.dtype)[0].groups
        own = replace(config, draft=draft)
        *_, (plan, _) = WorstSteps(own, pb.WarmupRequest(), groups, pages=4, context=512)
        return plan

    first, other = last_plan(short), last_plan(None)
    assert (first.spans, first.drafts) == (other.spans, other.drafts)
    assert other.HasField("draft_starts")
    assert first.drafts == [config.demand.draft_tokens] * config.demand.draft_slots
    assert first.draft_prefills.spans == [0, 64 - 48, 48]
    assert first.draft_starts.spans[-3:] == [3, 64 - 3 - 5, 5]
