"""What a draft model's KV cache holds. It is outside the pool: a few slots of a fixed length.

The draft model never decides a token. So a sequence that is longer than a slot can be cut to its
first token and its most recent ones, and nothing here is swapped or shared.
"""

from dataclasses import dataclass, field

from plimsoll_proto import shard_pb2 as pb
from plimsoll_router.engine.scheduling.sequence import Sequence
from plimsoll_router.engine.scheduling.speculation.lengths import Acceptance


@dataclass(slots=True)
class DraftSlot:
    """A sequence's `drafter`. The slot is free again as soon as the sequence stops running."""

    index: int
    first: int = 0  # the position in the sequence that is position 0 in the slot
    computed: int = 0  # the position in the sequence up to which the slot is filled
    acceptance: Acceptance = field(default_factory=Acceptance)

    def compute(self, sequence: Sequence, count: int, spans: pb.DraftSpans) -> None:
        """Add the next `count` confirmed tokens that it lacks to a forward pass."""
        tokens = sequence.tokens(self.computed, self.computed + count)
        if self.computed == self.first:  # many models depend on the token that begins a text
            tokens[0] = sequence.prompt[0]
        spans.spans.extend((self.index, self.computed - self.first, count))
        spans.token_ids.extend(tokens)
        self.computed += count


class DraftCache:
    def __init__(self, shape: pb.DraftCache, running: list[Sequence]) -> None:
        self.slots, self.longest_draft = shape.slots, shape.context // 2
        self._context, self._can_rewind = shape.context, shape.can_rewind
        self._running = running

    def slot_of(self, sequence: Sequence, longest: int) -> DraftSlot:
        """The sequence's slot, with room for a draft of this length. It may have been emptied."""
        if not isinstance(slot := sequence.drafter, DraftSlot):
            slot = sequence.drafter = DraftSlot(self._free_slot())
        # An empty slot must have room for more, or it would soon be prefilled again.
        room = longest if slot.computed > slot.first else max(longest, self._context // 4)
        if min(sequence.confirmed + room, sequence.max_computed) - slot.first > self._context:
            slot.first = slot.computed = sequence.confirmed - self._context // 2
        return slot

    def keep_accepted(self, slot: DraftSlot, drafted: int, accepted: int) -> None:
        if self._can_rewind:  # the last drafted token was sampled, but not computed
            slot.computed += min(accepted, drafted - 1)

    def _free_slot(self) -> int:
        """There is one, since a batch that drafts has no more sequences than there are slots."""
        drafters = (each.drafter for each in self._running)
        taken = {each.index for each in drafters if isinstance(each, DraftSlot)}
        return min(set(range(self.slots)) - taken)
