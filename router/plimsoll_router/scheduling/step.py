"""One step: the plan that the shards get, and who is waiting for its result."""

from plimsoll_proto import NO_TOKEN
from plimsoll_proto import shard_pb2 as pb
from plimsoll_router.scheduling.sequence import Sequence


class Step:
    def __init__(self, number: int) -> None:
        self.plan = pb.StepPlan(number=number)
        self.is_prefill = False
        self.admitted: list[Sequence] = []
        self.sampled: list[Sequence] = []
        self.masked: list[Sequence] = []
        self.scored: list[Sequence] = []
        # Gathered in lists, which are much quicker to append to than a message's fields.
        self.token_ids: list[int] = []
        self._spans: list[int] = []
        self._sampling_spans: list[int] = []

    def start_slot(self, sequence: Sequence) -> None:
        self.admitted.append(sequence)
        self.plan.slot_starts.add(
            slot=sequence.slot,
            prompt_length=len(sequence.prompt),
            seed=sequence.seed,
            sampling=sequence.call.work.sampling,
        )

    def compute(self, sequence: Sequence, length: int, samples: bool) -> None:
        """Add a sequence's next tokens to the plan, and count them as computed."""
        assert sequence.slot is not None
        start, stop = sequence.computed, sequence.computed + length
        if sequence.pending:
            self.token_ids.append(NO_TOKEN)
        else:
            self._score_prompt(sequence, stop)
            self.token_ids += sequence.tokens(start, stop)
            self.is_prefill |= length > 1 or start < len(sequence.prompt)
        if samples:
            self._sampling_spans.append(len(self._spans) // 3)
            self.sampled.append(sequence)
            if sequence.call.work.grammar is not None:
                self.masked.append(sequence)
            sequence.pending += 1
        self._spans += sequence.slot, start, length
        sequence.computed = stop

    def seal(self) -> None:
        self.plan.spans.extend(self._spans)
        self.plan.token_ids.extend(self.token_ids)
        self.plan.sampling_spans.extend(self._sampling_spans)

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
