"""The interface between the scheduler and a source of drafts."""

from abc import ABC, abstractmethod
from array import array

from plimsoll_proto import shard_pb2 as pb
from plimsoll_router.engine.scheduling.sequence import Sequence
from plimsoll_router.engine.scheduling.step import Step

# A sequence with an empty draft skips the step, to draft in a later one. A sequence that is not
# listed decodes as usual.
Drafts = dict[Sequence, "array[int]"]


class Proposer(ABC):
    """What it knows of a sequence is in `sequence.drafter`, which is cleared on preemption."""

    @abstractmethod
    def allowance(self, batch_size: int) -> int:
        """The longest draft that each sequence of such a batch may have. 0 if none may draft."""

    @abstractmethod
    def propose(self, limits: dict[Sequence, int], in_flight: Step | None) -> Drafts:
        """`limits` has every sequence that could decode now, with its longest draft, or 0.

        A draft continues from the last sampled token, so a sequence with a pending token can have
        none yet. Nor can any while `in_flight` has drafts.
        """

    def on_result(self, step: Step, result: pb.StepResult, seconds: float) -> None:  # noqa: B027
        """Called for every step, before its tokens are accepted."""

    def on_verified(self, sequence: Sequence, drafted: int, accepted: int) -> None:  # noqa: B027
        """Called for each sequence that had a draft, and is still running."""
