"""One sequence's sampling parameters, in the form that each step needs them."""

import math
from typing import NamedTuple

import numpy as np

from plimsoll_proto import shard_pb2 as pb
from plimsoll_shard.kernels.sampling import SamplingParameters

# Extreme values are kept within what float32 can add, divide and exponentiate.
HUGE = 1e30
_GREEDY = SamplingParameters()


def uniform(seed: int, index: int) -> float:
    """The number in [0, 1) that picks a sequence's `index`-th token: SplitMix64, at that count.

    It depends on nothing else, so a seeded request draws the same alone, in a batch or resumed.
    """
    return (_mix(_mix(seed) + (index + 1) * 0x9E3779B97F4A7C15) >> 40) / 2**24


def _mix(value: int) -> int:
    value %= 2**64
    value = (value ^ value >> 30) * 0xBF58476D1CE4E5B9 % 2**64
    value = (value ^ value >> 27) * 0x94D049BB133111EB % 2**64
    return value ^ value >> 31


def _bounded(value: float) -> float:
    return min(max(value, 1 / HUGE), HUGE)


class Penalties(NamedTuple):
    repetition: float = 1
    share: float = 0
    frequency: float = 0
    presence: float = 0


class SequenceParams:
    def __init__(self, start: pb.SlotStart) -> None:
        # Nothing here refers to the message, which would keep its whole plan alive.
        sampling = start.sampling
        self.slot, self.prompt_length, self._seed = start.slot, start.prompt_length, start.seed
        self.logprobs, self.top_tokens = sampling.logprobs, sampling.top_tokens
        self.is_masked = sampling.is_masked
        self.penalties = Penalties(
            _bounded(sampling.repetition_penalty) if sampling.HasField("repetition_penalty") else 1,
            sampling.share_penalty,
            sampling.frequency_penalty,
            sampling.presence_penalty,
        )
        self.has_penalty = self.penalties != Penalties()
        self.biased_tokens = np.array(sampling.biased_tokens[:], dtype=np.int32)
        self.biases = np.array(sampling.biases[:], dtype=np.float32)
        self.end_tokens = np.array(sampling.end_tokens[:], dtype=np.int32)
        self.allowed_tokens = np.array(sampling.allowed_tokens[:], dtype=np.int32)
        self.logprob_tokens = np.array(sampling.logprob_tokens[:], dtype=np.int32)
        self.has_processors = bool(
            self.has_penalty or sampling.biases or sampling.end_tokens or sampling.allowed_tokens
        )
        self._min_tokens = sampling.min_tokens
        self._end_boost, self._end_boost_start = sampling.end_boost, sampling.end_boost_start
        self._kernel_row = _GREEDY
        if sampling.temperature > 0:
            self._kernel_row = SamplingParameters(
                temperature=_bounded(sampling.temperature),
                top_k=sampling.top_k,
                top_p=sampling.top_p if sampling.HasField("top_p") else 1,
                typical_p=sampling.typical_p if sampling.HasField("typical_p") else 1,
                min_p=sampling.min_p,
            )

    def kernel_row(self, length: int) -> SamplingParameters:
        """What the sampling kernel is told, for the token that follows `length` tokens."""
        if self._kernel_row is _GREEDY:
            return _GREEDY
        return self._kernel_row._replace(uniform=uniform(self._seed, length - self.prompt_length))

    def end_growth(self, length: int) -> float:
        """By what share of its size each end token's logit grows. Below 0, they are banned."""
        produced = length - self.prompt_length
        if produced < self._min_tokens:
            return -1
        if self._end_boost <= 1 or produced <= self._end_boost_start:
            return 0
        exponent = (produced - self._end_boost_start) * math.log(self._end_boost)
        return math.expm1(min(exponent, math.log(HUGE)))


class Row(NamedTuple):
    """A row of logits: whose it is, and how many tokens come before the one that it predicts."""

    params: SequenceParams
    length: int
