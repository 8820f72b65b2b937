"""Sampling through the whole shard, against transformers' own logits processors."""

import math
from collections import Counter
from dataclasses import replace

import pytest
import torch
import transformers

from plimsoll_proto import shard_pb2 as pb
from plimsoll_router.messages import FinishReason
from plimsoll_shard.sampling.cost import costliest_parameters
from plimsoll_shard.sampling.parameters import uniform
from tests.support.checkpoints import VOCAB_SIZE
from tests.support.local_shard import LocalShard, request
from tests.support.oracle import TOLERANCE, random_prompt

PROMPT = random_prompt(40, 30)  # few distinct tokens, so that counts matter


@pytest.fixture(scope="module", params=["auto", "reference"])
def shard(request, tiny_model):
    return LocalShard(tiny_model, kernels=request.param, step_tokens=100)


def counts(ids):
    return torch.bincount(ids, minlength=VOCAB_SIZE)


def bias(ids, scores):
    return scores + 5 * (torch.arange(VOCAB_SIZE) == 7) - 9 * (torch.arange(VOCAB_SIZE) == 499)


def ban_at_first(ids, scores):
    is_early = ids.shape[1] < len(PROMPT) + 5
    return scores.masked_fill((torch.arange(VOCAB_SIZE) < 400) & is_early, -math.inf)


CASES = {
    "temperature": ({"temperature": 0.6}, transformers.TemperatureLogitsWarper(0.6)),
    "top_k": ({"top_k": 7}, transformers.TopKLogitsWarper(7)),
    "top_p": ({"top_p": 0.6}, transformers.TopPLogitsWarper(0.6)),
    "min_p": ({"min_p": 0.2}, transformers.MinPLogitsWarper(0.2)),
    "typical_p": ({"typical_p": 0.4}, transformers.TypicalLogitsWarper(0.4)),
    "share": ({"share_penalty": 2}, lambda ids, x: x - 2 * counts(ids[0]) / ids.shape[1]),
    "frequency": ({"frequency_penalty": -2}, lambda ids, x: x + 2 * counts(ids[0, 40:])),
    "presence": ({"presence_penalty": -2}, lambda ids, x: x + 2 * (counts(ids[0, 40:]) > 0)),
    "bias": ({"biased_tokens": [7, 499], "biases": [5, -9]}, bias),
    "allowed": (
        {"allowed_tokens": range(0, 400, 7)},
        transformers.SuppressTokensLogitsProcessor([n for n in range(500) if n % 7 or n >= 400]),
    ),
    "min_tokens": ({"min_tokens": 5, "end_tokens": range(400)}, ban_at_first),
    "repetition": ({"repetition_penalty": 1.7}, transformers.RepetitionPenaltyLogitsProcessor(1.7)),
}


@pytest.mark.parametrize("case", CASES)
def test_each_parameter_shapes_the_distribution_as_it_should(shard, tiny_oracle, case):
    parameters, process = CASES[case]
    parameters = {"temperature": 1, "logprobs": pb.LOGPROBS_PROCESSED, "top_tokens": 3} | parameters
    (sequence,) = shard.run([request(PROMPT, 30, **parameters)])
    tokens, scores = torch.tensor([PROMPT + list(sequence.output)]), sequence.logprobs
    with torch.inference_mode():
        logits = tiny_oracle.model(tokens).logits[0]
        logits[:, tiny_oracle.spare_rows] = -torch.inf
    for index, token in enumerate(sequence.output):
        length = len(PROMPT) + index
        row = process(tokens[:, :length], logits[None, length - 1].clone())[0].log_softmax(-1)
        assert scores.logprobs[index] == pytest.approx(float(row[token]), abs=TOLERANCE)
        assert scores.ranks[index] == 1 + (row > row[token]).sum()
        top = list(scores.top_logprobs[3 * index : 3 * index + 3])
        assert top == pytest.approx(row.topk(3).values.tolist(), abs=TOLERANCE)


def test_every_parameter_has_a_value_for_warmup():
    limits = pb.WarmupRequest(max_top_tokens=5, max_biased_tokens=5)
    given = {field.name for field, _ in costliest_parameters(limits, VOCAB_SIZE).ListFields()}
    assert given == {field.name for field in pb.Sampling.DESCRIPTOR.fields}


def test_raw_logprobs_ignore_the_parameters(shard, tiny_oracle):
    (sequence,) = shard.run([request(PROMPT, 9, temperature=0.5, top_k=3, repetition_penalty=2)])
    expected = tiny_oracle.logprobs_of(PROMPT + list(sequence.output))[-9:]
    assert list(sequence.logprobs.logprobs) == pytest.approx(expected, abs=TOLERANCE)


def test_only_a_prompts_first_choice_scores_it_and_the_others_reuse_its_blocks(shard):
    prompt = request(random_prompt(65, VOCAB_SIZE, seed=71), 1, n=3, prompt_logprobs=True)
    prompt = prompt._replace(params=replace(prompt.params, scores_prompt_once=True))
    seen = [(len(each.prompt_logprobs.ranks), each.cached_tokens) for each in shard.run([prompt])]
    assert seen == [(64, 0), (0, 64), (0, 64)]


def test_draws_follow_the_distribution(shard, tiny_oracle):
    draws = 2000
    sequences = shard.run([request(PROMPT[:3], 1, n=draws, temperature=1, top_k=6)])
    seen = Counter(sequence.output[0] for sequence in sequences)
    top = tiny_oracle.logprobs(PROMPT[:3])[-1].topk(6)
    expected = dict(
        zip(top.indices.tolist(), (draws * top.values.softmax(0)).tolist(), strict=True)
    )
    assert seen.keys() == expected.keys()
    chi_square = sum((seen[token] - count) ** 2 / count for token, count in expected.items())
    assert chi_square < 20.5  # one in a thousand, at five degrees of freedom


def test_neighbouring_seeds_and_positions_draw_unrelated_numbers():
    numbers = torch.tensor([[uniform(seed, index) for index in range(99)] for seed in range(99)])
    assert float(numbers.mean()) == pytest.approx(0.5, abs=0.01)
    for moved in numbers.roll(1, 0), numbers.roll(1, 1), numbers.roll((1, -1), (0, 1)):
        assert abs(torch.corrcoef(torch.stack((numbers.flatten(), moved.flatten())))[0, 1]) < 0.04


def test_any_mix_of_parameters_gives_each_sequence_what_it_gets_alone(shard):
    requests = [
        request(
            random_prompt(5 + index, VOCAB_SIZE), 6, seed=index, **{"temperature": index % 2} | mix
        )
        for index, mix in enumerate(7 * [parameters for parameters, _ in CASES.values()])
    ]
    alone = [shard.run([each])[0].output for each in requests]
    assert [sequence.output for sequence in shard.run(requests)] == alone


@pytest.mark.parametrize("name", ["temperature", "repetition_penalty", "top_p", "typical_p"])
@pytest.mark.parametrize("value", [5e-324, 1e-4, 1e300])
def test_extreme_parameters_still_give_tokens(shard, name, value):
    parameters = {"temperature": 1, name: min(value, 1) if name.endswith("_p") else value}
    (sequence,) = shard.run([request(PROMPT, 5, logprobs=pb.LOGPROBS_PROCESSED, **parameters)])
    assert sequence.finish is FinishReason.LENGTH
    assert all(map(math.isfinite, sequence.logprobs.logprobs))


def test_a_sequence_with_no_token_left_fails_alone(shard, tiny_oracle):
    impossible = request(PROMPT, 5, min_tokens=5, end_tokens=range(VOCAB_SIZE))
    failed, other = shard.run([impossible, request(PROMPT, 5)])
    assert failed.finish is FinishReason.ERROR
    tiny_oracle.check_greedy(PROMPT, other.output, other.logprobs.logprobs)
