"""The penalties see all of a sequence's own tokens and no others, wherever its cache has been."""

from functools import cache

import pytest
import torch

from plimsoll_proto import shard_pb2 as pb
from plimsoll_proto.sizes import MIB
from tests.support.checkpoints import VOCAB_SIZE
from tests.support.local_shard import LocalShard, request
from tests.support.oracle import TOLERANCE, Oracle, random_prompt

oracle_of = cache(Oracle)


def run_and_check(shard, prompts, count, share=30, frequency=0.5):
    """These two penalties depend on how often each token has been seen, so any wrong one shows."""
    sampling = {"share_penalty": share, "frequency_penalty": frequency}
    sampling["logprobs"] = pb.LOGPROBS_PROCESSED
    # It is never sampled. But the scheduler admits more sequences if they might end early.
    sampling["stop_at"] = [VOCAB_SIZE - 1]
    sequences = shard.run([request(prompt, count, **sampling) for prompt in prompts])
    oracle = oracle_of(shard.config.folder)
    for prompt, sequence in zip(prompts, sequences, strict=True):
        tokens = [*prompt, *sequence.output]
        seen = torch.nn.functional.one_hot(torch.tensor(tokens), VOCAB_SIZE).cumsum(0)
        seen = seen[len(prompt) - 1 : -1]
        logits = oracle.logprobs(tokens)[len(prompt) - 1 : -1].clone()
        logits -= share * seen / seen.sum(1, keepdim=True) + frequency * (seen - seen[0])
        logits[:, oracle.spare_rows] = -torch.inf
        expected = logits.log_softmax(1)[range(count), list(sequence.output)].tolist()
        assert list(sequence.logprobs.logprobs) == pytest.approx(expected, abs=TOLERANCE)
    return sequences


def test_after_a_cached_prefix_in_a_slot_that_another_sequence_had(tiny_model):
    shard, prompt = LocalShard(tiny_model, batch_size=1), random_prompt(100, VOCAB_SIZE)
    shard.run([request(prompt, 1), request(random_prompt(200, VOCAB_SIZE), 1)])
    (sequence,) = run_and_check(shard, [prompt], 10)
    assert sequence.cached_tokens == 96


@pytest.mark.parametrize("swap_bytes", [0, 4 * MIB])
def test_after_preemption(tiny_model, swap_bytes):
    shard = LocalShard(tiny_model, context=128, max_pool_tokens=192, swap_bytes=swap_bytes)
    run_and_check(shard, [random_prompt(30, VOCAB_SIZE, seed) for seed in range(4)], 90)
    stats = shard.scheduler.stats()
    assert stats.preemptions
    assert bool(stats.swapped_out_pages) == bool(swap_bytes)


def test_past_a_window_whose_blocks_have_gone_to_others(windowed_model):
    shard = LocalShard(windowed_model, context=320, max_pool_tokens=320)
    run_and_check(shard, [random_prompt(250, VOCAB_SIZE, seed) for seed in range(2)], 40)


def test_with_drafts_that_are_accepted_and_rejected(tiny_model):
    shard = LocalShard(tiny_model, draft_tokens=3)
    # A negative penalty keeps the output to the prompt's three tokens, so passages recur.
    run_and_check(shard, [random_prompt(200, 6)], 60, share=-60, frequency=0.1)
    stats = shard.scheduler.stats()
    assert 0 < stats.accepted_tokens < stats.drafted_tokens
