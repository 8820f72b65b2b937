"""One step: the plan that the shards get, and who is waiting for its result."""

from __future__ import annotations

from array import array
from typing import Any

from plimsoll_proto import NO_TOKEN
from plimsoll_proto import shard_pb2 as pb
from plimsoll_router.engine.scheduling.sequence import Sequence


class Step:
    def __init__(self, number: int) -> None:
        self.plan = pb.StepPlan(number=number)
        self.is_prefill = False
        self.admitted: list[Sequence] = []
        self.sampled: list[Sequence] = []
        self.masked: list[Sequence] = []
        self.scored: list[Sequence] = []
        self.drafts: dict[Sequence, array[int]] = {}
        # Gathered in lists, which are much quicker to append to than a message's fields.
        self.token_ids: list[int] = []
        self._spans: list[Any] = []
        self._sampling_spans: list[int] = []

    def start_slot(self, sequence: Sequence) -> None:
        self.admitted.append(sequence)
        self.plan.slot_starts.add(
            slot=sequence.slot,
            prompt_length=len(sequence.prompt),
            seed=sequence.seed,
            sampling=sequence.call.work.sampling,
        )

    def compute(self, sequence: Sequence, length: int) -> None:
        """Add a sequence's next confirmed tokens to the plan, and count them as computed."""
        start, stop = sequence.computed, sequence.computed + length
        self._score_prompt(sequence, stop)
        self.token_ids += sequence.tokens(start, stop)
        self.is_prefill |= length > 1 or start < len(sequence.prompt)
        if stop == sequence.confirmed:
            self._sampling_spans.append(len(self._spans) // 3)
            self.sampled.append(sequence)
            sequence.pending += 1
        self._spans += sequence.slot, start, length
        sequence.computed = stop

    def decode(self, sequences: list[Sequence]) -> None:
        """Likewise for the token of each that a step in flight will leave on the shard."""
        spans, first = self._spans, len(self._spans) // 3
        self._sampling_spans += range(first, first + len(sequences))
        self.token_ids += [NO_TOKEN] * len(sequences)
        self.sampled += sequences
        for sequence in sequences:
            spans += sequence.slot, sequence.computed, 1
            sequence.computed = sequence.most_computed = sequence.computed + 1
            sequence.pending += 1

    def add_draft(self, draft: array[int]) -> None:
        """To the last span, which samples."""
        self.drafts[self.sampled[-1]] = draft
        self.token_ids += draft
        self._spans[-1] += len(draft)

    def seal(self) -> None:
        self.masked = [sequence for sequence in self.sampled if sequence.is_masked]
        self.plan.spans.extend(self._spans)
        self.plan.token_ids.extend(self.token_ids)
        self.plan.sampling_spans.extend(self._sampling_spans)
        if self.drafts:
            self.plan.drafts.extend(len(self.drafts.get(each, ())) for each in self.sampled)

    def log_scores(self, result: pb.StepResult) -> None:
        """Give the sequences the scores of their prompts, and of the tokens that they kept."""
        for sequence, scores in zip(self.scored, result.prompt_scores, strict=True):
            assert sequence.prompt_scores is not None
            rows, tops = range(len(scores.logprobs)), range(len(scores.top_ids))
            sequence.prompt_scores.extend(scores, rows, tops)
        row = top = 0
        for sequence in self.sampled if result.scores.logprobs else ():
            if (log := sequence.scores) is not None:
                kept = len(sequence.output) - len(log.logprobs)
                width = sequence.call.work.sampling.top_tokens
                log.extend(result.scores, range(row, row + kept), range(top, top + kept * width))
                sampled = 1 + len(self.drafts.get(sequence, ()))
                row, top = row + sampled, top + sampled * width

    def _score_prompt(self, sequence: Sequence, stop: int) -> None:
        stop = min(stop, len(sequence.prompt) - 1)
        if sequence.prompt_scores is not None and sequence.scored < stop:
            self.plan.prompt_scorings.add(
                first_row=len(self.token_ids) + sequence.scored - sequence.computed,
                token_ids=sequence.prompt[sequence.scored + 1 : stop + 1],
                top_tokens=sequence.call.work.sampling.top_tokens,
            )
            self.scored.append(sequence)
            sequence.scored = stop
