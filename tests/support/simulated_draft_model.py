"""The simulator's draft model. It keeps the tokens that a real one would have in its cache.

No output depends on a draft model, so only these checks can see that it was given a wrong context.
"""

from collections import Counter

from plimsoll_proto import shard_pb2 as pb


class FakeDraftModel:
    def __init__(self, pick, context, step_tokens):
        self.cache = pb.DraftCache(
            slots=pick.choice([1, 2, 8, 8]),
            context=pick.choice([context, pick.randint(1, context)]),
            can_rewind=pick.random() < 0.6,
        )
        self.seen = Counter()
        self._random, self._step_tokens = pick, step_tokens
        self._slots = [[] for _ in range(self.cache.slots)]
        self._error_rate = pick.choice([0.1, 0.25, 0.25, 0.9])
        self._seconds_a_token = pick.choice([0, 0.001, 0.01, 0.2])

    def run(self, plan, truths_by_slot):
        """Replace the plan's placeholders. Return the fields that it adds to the step's result."""
        self._compute(plan.draft_prefills)
        slots, drafted = self._compute(plan.draft_starts), []
        counts = dict(zip(plan.sampling_spans, plan.drafts, strict=False))
        assert len(slots) == sum(map(bool, counts.values()))
        for span in filter(counts.get, counts):
            target_slot, start, length = plan.spans[3 * span : 3 * span + 3]
            end, count = sum(plan.spans[2::3][: span + 1]), counts[span]
            tokens = truths_by_slot[target_slot].tokens
            draft = self._generate(slots.pop(0), tokens, start + length - count, count)
            plan.token_ids[end - count : end] = draft
            drafted += draft
        self.seen["model_drafts_beside_decodes"] += bool(drafted and not all(plan.drafts))
        self.seen["draft_prefills_alone"] += plan.HasField("draft_prefills") and not drafted
        prefill = self._seconds_a_token * len(plan.draft_prefills.token_ids)
        step = self._random.uniform(1, 1.5) + self._seconds_a_token * len(plan.token_ids)
        return pb.StepResult(
            drafted_tokens=drafted, seconds=step + prefill, draft_prefill_seconds=prefill
        )

    def _compute(self, spans):
        tokens, slots = spans.token_ids[:], spans.spans[0::3]
        assert len(tokens) == sum(spans.spans[2::3]) <= self._step_tokens
        assert len(set(slots)) == len(slots), "two sequences have the same draft slot"
        for slot, start, length in zip(slots, spans.spans[1::3], spans.spans[2::3], strict=True):
            held = self._slots[slot]
            goes_on = start <= len(held) if self.cache.can_rewind else start in (0, len(held))
            assert goes_on, "the draft model has a wrong context"
            assert length > 0
            held[start:], tokens = tokens[:length], tokens[length:]
            assert len(held) <= self.cache.context, "a draft slot overflows"
        return slots

    def _generate(self, slot, tokens, known, count):
        held = self._slots[slot]
        expected = [tokens[0], *tokens[known - len(held) + 1 : known]]
        assert held == expected, "the draft model has a wrong context"
        assert len(held) + count - 1 <= self.cache.context, "a draft slot overflows"
        self.seen["model_drafts_from_recent_tokens"] += len(held) < known
        self.seen[f"model_drafts_with{'out' * self.cache.can_rewind}_a_draft_state"] += 1
        draft = [t + (self._random.random() < self._error_rate) for t in tokens[known:][:count]]
        if self.cache.can_rewind:
            held += draft[:-1]
        return draft
