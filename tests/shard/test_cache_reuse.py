"""Models with more than one kind of cache, on cached, recomputed and swapped blocks."""

from dataclasses import replace
from functools import cache, partial

import pytest
import torch
from transformers import RepetitionPenaltyLogitsProcessor

from plimsoll_proto.sizes import MIB
from plimsoll_shard.models.reading import read_spec
from plimsoll_shard.spec.layers.attention import Attention
from tests.support.checkpoints import VOCAB_SIZE, save_tiny
from tests.support.families import HYBRIDS
from tests.support.local_shard import LocalShard, request
from tests.support.oracle import Oracle, random_prompt
from tests.support.ranks import change_layers, check_sequence, run_on_ranks, start_ranks

WINDOW = 40
MODELS = {
    "gemma3_text": {"num_hidden_layers": 3, "sliding_window_pattern": 3},
    "smollm3": {"no_rope_layer_interval": 2, "use_sliding_window": True},
}
# Its steps have 48 tokens, so this takes several, and it is several windows long.
PROMPT = random_prompt(200, VOCAB_SIZE)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    @cache
    def saved(name):
        folder = tmp_path_factory.mktemp(name)
        return save_tiny(folder, name, sliding_window=WINDOW, **MODELS[name]), Oracle(folder)

    return saved


def without_windows(folder):
    return change_layers(read_spec(folder), Attention, lambda layer: replace(layer, window=0))


def after_a_cached_prefix(folder, **settings):
    with start_ranks(folder, **settings) as ranks:
        (first,) = ranks.run([request(PROMPT, 30)])
        # The next turn of a chat, and a prompt that shares only the start.
        turn, branch = [*PROMPT, *first.output, 5, 6, 7], PROMPT[:130] + PROMPT[:50]
        later = ranks.run([request(PROMPT, 8), request(turn, 8), request(branch, 8)])
    assert [each.cached_tokens for each in (first, *later)] == [0, 192, 224, 128]
    return later


def after_preemption(folder, swap_bytes, **settings):
    # A pool is never smaller than one sequence of the longest context, here 512 tokens.
    with start_ranks(folder, max_pool_tokens=1, swap_bytes=swap_bytes, **settings) as ranks:
        (victim,) = ranks.add([request(PROMPT, 50)])
        ranks.run_until(lambda: len(victim.output) == 10)
        # This one goes first, and overwrites the whole pool.
        (urgent,) = ranks.run([request(random_prompt(505, VOCAB_SIZE), 7)], priority=-1)
        stats = ranks.scheduler.stats()
    assert stats.preemptions == 1
    assert (stats.swapped_out_pages > 0) == bool(swap_bytes)
    assert (stats.recomputed_tokens == 0) if swap_bytes else (stats.recomputed_tokens > len(PROMPT))
    return [victim, urgent]


SCENARIOS = {
    "cached prefix": after_a_cached_prefix,
    "recomputed": partial(after_preemption, swap_bytes=0),
    "swapped": partial(after_preemption, swap_bytes=16 * MIB),
}


@pytest.mark.parametrize("shards", [1, 2])
@pytest.mark.parametrize("scenario", SCENARIOS)
@pytest.mark.parametrize("name", MODELS)
def test_logprobs_past_the_window(saved, name, scenario, shards):
    folder, oracle = saved(name)
    for sequence in SCENARIOS[scenario](folder, shards=shards):
        check_sequence(sequence, oracle)


@pytest.mark.parametrize("scenario", SCENARIOS)
@pytest.mark.parametrize("name", MODELS)
def test_each_scenario_fails_without_the_window(saved, name, scenario):
    folder, oracle = saved(name)
    for sequence in SCENARIOS[scenario](folder, changes=without_windows(folder)):
        with pytest.raises(AssertionError, match="logprobs differ"):
            check_sequence(sequence, oracle)


def test_penalties_count_the_tokens_that_the_window_has_passed(saved):
    folder, oracle = saved("gemma3_text")
    with start_ranks(folder) as ranks:
        sequences = [ranks.run([request(PROMPT, 30, repetition_penalty=5)])[0] for _ in range(2)]
    assert [each.cached_tokens for each in sequences] == [0, 192]

    tokens, penalize = [*PROMPT, *sequences[0].output], RepetitionPenaltyLogitsProcessor(5.0)
    with torch.no_grad():
        logits = oracle.model(torch.tensor([tokens])).logits

    def greedy(history):
        return [
            int(penalize(torch.tensor([tokens[:end][-history:]]), logits[:, end - 1]).argmax())
            for end in range(len(PROMPT), len(tokens))
        ]

    assert list(sequences[0].output) == list(sequences[1].output) == greedy(len(tokens))
    assert greedy(WINDOW + 32) != greedy(len(tokens))


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("name", MODELS)
def test_results_on_one_shard_do_not_depend_on_the_batch(saved, name, dtype):
    folder, _ = saved(name)
    prompts = [random_prompt(length, VOCAB_SIZE) for length in (7, 200, 33, 90)]
    requests = [request(prompt, 20, prompt_logprobs=True) for prompt in prompts]
    with start_ranks(folder, dtype=dtype, step_tokens=256) as ranks:
        alone = [ranks.run([each])[0] for each in requests]
    together = run_on_ranks(folder, requests, dtype=dtype, step_tokens=37)
    for one, other in zip(alone, together, strict=True):
        assert one.output == other.output
        assert one.logprobs.logprobs == other.logprobs.logprobs
        assert one.prompt_logprobs.logprobs == other.prompt_logprobs.logprobs


def test_windows_let_the_same_pool_run_four_times_as_many_long_sequences(tmp_path):
    """Five layers with a window of 128 to one full layer, and sequences of 4,096 tokens."""
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 1}
    sizes |= {"num_key_value_heads": 1, "num_hidden_layers": 6, "max_position_embeddings": 4096}
    folder = save_tiny(tmp_path, "gemma3_text", sliding_window=128, **sizes)
    # Two sequences without windows: 6 layers, each with a key and a value of 16 floats a token.
    pool_bytes = 2 * 4096 * 6 * 2 * 16 * 4

    def running_at_once(changes):
        (layout,) = replace(read_spec(folder), **changes).page_layouts(1, "float32")
        pages = pool_bytes // layout.page_bytes
        settings = {"context": 4096, "step_tokens": 512, "max_pages": pages}
        with start_ranks(folder, changes=changes, **settings) as ranks:
            assert ranks.capacity.pages == pages
            prompts = [random_prompt(3840, VOCAB_SIZE, seed) for seed in range(12)]
            first, *_ = sequences = ranks.add([request(prompt, 256) for prompt in prompts])
            ranks.run_until(lambda: first.finish)
            assert ranks.scheduler.stats().preemptions == 0
        return sum(len(each.output) > 0 for each in sequences)

    full, windowed = running_at_once(without_windows(folder)), running_at_once({})
    print(f"{windowed} sequences with windows, {full} without")
    assert full == 2
    assert windowed >= 4 * full


@pytest.mark.parametrize("name", HYBRIDS)
def test_accepted_and_rejected_drafts_change_no_bit_of_a_hybrids_output(family, name):
    """With two tokens to choose from, the output repeats itself often and not always."""
    folder, _ = family(name)
    bias = {"biased_tokens": [5, 6], "biases": [100, 100], "temperature": 4}
    results = []
    for draft_tokens in 0, 4:
        shard = LocalShard(folder, draft_tokens=draft_tokens)
        (sequence,) = shard.run([request(random_prompt(40, VOCAB_SIZE), 200, **bias)])
        results.append((sequence.output, sequence.logprobs.logprobs))
    stats = shard.scheduler.stats()
    assert 0 < stats.accepted_tokens < stats.drafted_tokens
    assert results[0] == results[1]
