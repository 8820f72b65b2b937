"""A request, and one sequence for each of its prompts and choices."""

from __future__ import annotations

import sys
from array import array

from plimsoll_router.messages import AddRequest, FinishReason, Prompt


class Sequence:
    """Progress is two counts, tokens known and tokens computed.

    Steps in flight count as done, but their drafts do not: those count once they are accepted.
    """

    def __init__(self, request: Request, id_: int, prompt: Prompt, choice: int) -> None:
        self.request, self.request_id, self.id = request, request.id, id_
        self.seniority = request.arrival, id_
        self.prompt, self.max_new_tokens, self.params = prompt
        # Copied because every step reads them, and following pointers misses the CPU's cache.
        self.end_tokens, self.is_masked = self.params.end_tokens, self.params.grammar is not None
        # A sequence that only scores its prompt still samples one token, which is dropped.
        self.max_samples = self.max_new_tokens or 1
        # The last token is sampled but never computed.
        self.max_computed = len(self.prompt) + self.max_samples - 1
        self.seed = (self.params.seed + choice) % 2**64
        self.masks_ready = 1 if self.is_masked else sys.maxsize

        self.output = array("i")
        self.cached_tokens = 0
        self.finish: FinishReason | None = None

        self.computed = 0
        self.ever_computed = 0  # the highest that `computed` has been
        self.pending = 0  # tokens sampled by steps in flight
        self.scored = 0  # prompt positions whose logprobs have been asked for
        self.slot: int | None = None
        self.blocks: list[int] = []
        self.digests = bytearray()
        self.has_own_copy = False
        self.published = 0  # leading blocks that have been offered to the prefix cache
        self.host_blocks: list[int] = []
        self.swapped_tokens = 0

    @property
    def masks_ready(self) -> int:
        """It samples output position k only if k < masks_ready. Otherwise it sits out steps."""
        return self._masks_ready

    @masks_ready.setter
    def masks_ready(self, count: int) -> None:
        self._masks_ready = count
        # Both limits in one number, so that a decode step checks them with one comparison.
        self.compute_limit = len(self.prompt) + min(count, self.max_samples) - 1

    @property
    def is_waiting_for_mask(self) -> bool:
        return self._masks_ready <= self.produced < self.max_samples

    @property
    def confirmed(self) -> int:
        return len(self.prompt) + len(self.output)

    @property
    def produced(self) -> int:
        return len(self.output) + self.pending

    @property
    def gap(self) -> int:
        """How many tokens to compute before the next sample. 0 if it may not sample."""
        known = len(self.prompt) + len(self.output) + self.pending
        return known - self.computed if known <= self.compute_limit else 0

    @property
    def reusable(self) -> int:
        """How many leading tokens need no logits, and so may come from the cache."""
        is_scoring = self.params.prompt_logprobs and self.scored < len(self.prompt) - 1
        return self.scored if is_scoring else self.confirmed - 1

    def tokens(self, start: int, stop: int) -> array[int]:
        split = len(self.prompt)
        if start >= split:
            return self.output[start - split : stop - split]
        return self.prompt[start:stop] + self.output[: max(0, stop - split)]


class Request:
    """Its sequences are created one at a time, so a request of thousands is cheap to queue."""

    def __init__(self, message: AddRequest, arrival: int) -> None:
        self.id, self.priority, self.arrival = message.id, message.priority, arrival
        self.sequences: dict[int, Sequence] = {}  # those that are created and have not ended
        self.uncreated = message.sequence_count
        self.is_paused = False
        self._choices = enumerate(
            ((prompt, choice) for prompt in message.prompts for choice in range(prompt.params.n)),
            start=message.id,
        )
        self.newest: Sequence | None = None

    def create_sequence(self) -> Sequence | None:
        if not self.uncreated:
            return None
        self.uncreated -= 1
        id_, (prompt, choice) = next(self._choices)
        self.newest = self.sequences[id_] = Sequence(self, id_, prompt, choice)
        return self.newest
