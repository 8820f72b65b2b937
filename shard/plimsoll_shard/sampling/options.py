"""One sequence's sampling options, in the form that each step needs them."""

import math
from typing import NamedTuple

import numpy as np

from plimsoll_proto import shard_pb2 as pb
from plimsoll_shard.kernels.sampling import SamplingParameters

# Extreme options are kept within what float32 can add, divide and exponentiate.
HUGE = 1e30
_GREEDY = SamplingParameters()


def uniform(seed: int, index: int) -> float:
    """The number in [0, 1) that picks a sequence's `index`-th token: SplitMix64, at that count.

    It depends on nothing else, so a seeded request draws the same alone, in company or resumed.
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


class Options:
    def __init__(self, start: pb.SlotStart) -> None:
        # Nothing here refers to the message, which would keep its whole plan alive.
        options = start.sampling
        self.slot, self.prompt_length, self._seed = start.slot, start.prompt_length, start.seed
        self.logprobs, self.top_tokens = options.logprobs, options.top_tokens
        self.is_masked = options.is_masked
        self.penalties = Penalties(
            _bounded(options.repetition_penalty) if options.HasField("repetition_penalty") else 1,
            options.share_penalty,
            options.frequency_penalty,
            options.presence_penalty,
        )
        self.has_penalty = self.penalties != Penalties()
        self.biased_tokens = np.array(options.biased_tokens[:], dtype=np.int32)
        self.biases = np.array(options.biases[:], dtype=np.float32)
        self.end_tokens = np.array(options.end_tokens[:], dtype=np.int32)
        self.adjusts = bool(self.has_penalty or options.biases or options.end_tokens)
        self._min_tokens = options.min_tokens
        self._end_boost, self._end_boost_start = options.end_boost, options.end_boost_start
        self._parameters = _GREEDY
        if options.temperature > 0:
            self._parameters = SamplingParameters(
                temperature=_bounded(options.temperature),
                top_k=options.top_k,
                top_p=options.top_p if options.HasField("top_p") else 1,
                typical_p=options.typical_p if options.HasField("typical_p") else 1,
                min_p=options.min_p,
            )

    def parameters(self, length: int) -> SamplingParameters:
        if self._parameters is _GREEDY:
            return _GREEDY
        return self._parameters._replace(uniform=uniform(self._seed, length - self.prompt_length))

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

    options: Options
    length: int
