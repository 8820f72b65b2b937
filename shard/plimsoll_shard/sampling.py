"""From logits to tokens and their logprobs, a row at a time, in buffers of a fixed size."""

import math
from collections.abc import Callable, Iterator

import numpy as np
import torch
from torch import Tensor

from plimsoll_proto import shard_pb2 as pb
from plimsoll_shard.config import LOGIT_ROWS
from plimsoll_shard.ops.backend import Backend, Knobs

# Extreme options are kept within what float32 can add, divide and exponentiate.
_HUGE = 1e30
_GREEDY = Knobs()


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
    return min(max(value, 1 / _HUGE), _HUGE)


class Options:
    """One sequence's sampling options, in the form that each step needs them."""

    def __init__(self, start: pb.SlotStart, device: torch.device) -> None:
        # Nothing here refers to the message, which would keep its whole plan alive.
        options = start.sampling
        self.logprobs, self.top_tokens = options.logprobs, options.top_tokens
        self._seed, self._prompt_length = start.seed, start.prompt_length
        has_repetition = options.HasField("repetition_penalty")
        self._repetition = _bounded(options.repetition_penalty) if has_repetition else 1.0
        self._share = options.share_penalty
        self._frequency, self._presence = options.frequency_penalty, options.presence_penalty
        self._min_tokens = options.min_tokens
        self._end_boost, self._end_boost_start = options.end_boost, options.end_boost_start
        self.is_masked = options.is_masked
        self._end_tokens = self._bias = None
        if options.end_tokens:
            self._end_tokens = torch.tensor(options.end_tokens[:], device=device)
        if options.biases:
            ids, amounts = options.biased_tokens[:], options.biases[:]
            self._bias = torch.tensor(ids, device=device), torch.tensor(amounts, device=device)
        self._knobs = _GREEDY
        if options.temperature > 0:
            self._knobs = Knobs(
                temperature=_bounded(options.temperature),
                top_k=options.top_k,
                top_p=options.top_p if options.HasField("top_p") else 1,
                typical_p=options.typical_p if options.HasField("typical_p") else 1,
                min_p=options.min_p,
            )
        self.has_penalty = bool(
            self._repetition != 1 or self._share or self._frequency or self._presence
        )
        self.adjusts = self.has_penalty or self._bias is not None or self._end_tokens is not None

    def knobs(self, length: int) -> Knobs:
        if self._knobs is _GREEDY:
            return _GREEDY
        return self._knobs._replace(uniform=uniform(self._seed, length - self._prompt_length))

    def penalise(self, logits: Tensor, past: Tensor) -> None:
        if self._repetition != 1:
            seen = logits[past]
            scaled = torch.where(seen > 0, seen / self._repetition, seen * self._repetition)
            logits[past] = scaled.clamp_(-_HUGE, _HUGE)
        if self._share:
            logits.index_add_(0, past, logits.new_full(past.shape, -self._share / len(past)))
        output = past[self._prompt_length :]
        if self._frequency:
            logits.index_add_(0, output, logits.new_full(output.shape, -self._frequency))
        if self._presence:
            logits[output] -= self._presence

    def bias(self, logits: Tensor, length: int) -> None:
        if self._bias is not None:
            logits.index_add_(0, *self._bias)
        if self._end_tokens is None:
            return
        produced = length - self._prompt_length
        if produced < self._min_tokens:
            logits[self._end_tokens] = -math.inf
        elif self._end_boost > 1 and produced > self._end_boost_start:
            exponent = (produced - self._end_boost_start) * math.log(self._end_boost)
            ends = logits[self._end_tokens]
            boost = ends.abs() * math.expm1(min(exponent, math.log(_HUGE)))
            logits[self._end_tokens] = (ends + boost).clamp_(max=_HUGE)


class Sampler:
    def __init__(self, backend: Backend, vocab_size: int) -> None:
        self._backend = backend
        self._raw = torch.zeros(LOGIT_ROWS, vocab_size, device=backend.device)
        self._logprobs = torch.zeros(vocab_size, device=backend.device)
        self._banned = torch.zeros(vocab_size, dtype=torch.bool, device=backend.device)

    def sample(
        self,
        logits: Tensor,
        rows: list[tuple[Options, int]],
        read_past: Callable[[int], Tensor],
        masks: Iterator[bytes],
        out: Tensor,
        scores: pb.Scores,
    ) -> None:
        """Choose a token for each row, given by its options and its sequence's length so far."""
        for index, (options, length) in enumerate(rows):
            if options.logprobs == pb.LOGPROBS_RAW:
                self._raw[index] = logits[index]
            if options.has_penalty:
                options.penalise(logits[index], read_past(index))
            if options.adjusts:
                options.bias(logits[index], length)
            if options.is_masked and (mask := next(masks)):
                self._apply_mask(logits[index], mask)
        self._backend.sample(logits, [options.knobs(length) for options, length in rows], out)
        for index, (options, _) in enumerate(rows):
            if options.logprobs != pb.LOGPROBS_NONE:
                source = self._raw if options.logprobs == pb.LOGPROBS_RAW else logits
                self.score(source[index], int(out[index]), options.top_tokens, scores)

    def _apply_mask(self, logits: Tensor, mask: bytes) -> None:
        bits = np.unpackbits(~np.frombuffer(mask, np.uint8), count=len(logits), bitorder="little")
        logits.masked_fill_(self._banned.copy_(torch.from_numpy(bits)), -math.inf)

    def score(self, logits: Tensor, token: int, top_tokens: int, scores: pb.Scores) -> None:
        logprobs = torch.log_softmax(logits, dim=0, out=self._logprobs)
        logprob = logprobs[token]
        scores.logprobs.append(float(logprob))
        scores.ranks.append(1 + int((logprobs > logprob).count_nonzero()))
        if top_tokens:
            top = logprobs.topk(top_tokens)
            scores.top_ids.extend(top.indices.tolist())
            scores.top_logprobs.extend(top.values.tolist())
