"""The scheduler's units of work: a call, and one sequence for each of its prompts and choices."""

from __future__ import annotations

from array import array
from collections.abc import Callable
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import NamedTuple

from plimsoll_proto import shard_pb2 as pb

# Told each token of one sequence in turn; true once its text holds a stop string.
StopCheck = Callable[[int], bool]


class FinishReason(Enum):
    LENGTH = auto()
    END_TOKEN = auto()
    STOP_STRING = auto()
    TIME_LIMIT = auto()
    CANCELLED = auto()
    ERROR = auto()


class Prompt(NamedTuple):
    tokens: array[int]
    max_new_tokens: int


class Grammar(NamedTuple):
    id: int
    field: str
    syntax: str
    source: str


class KeptOutput(NamedTuple):
    """What the client gets of an output that a stop ended: whole tokens, then part of the next."""

    tokens: array[int]
    text: str


@dataclass(frozen=True)
class Work:
    """What a call asks for, fully checked: nothing in it can trouble a shard."""

    prompts: list[Prompt]
    choices: int = 1
    sampling: pb.Sampling = field(default_factory=pb.Sampling)
    seed: int = 0
    end_tokens: frozenset[int] = frozenset()
    make_stop_check: Callable[[], StopCheck] | None = None
    scores_prompt: bool = False
    grammar: Grammar | None = None
    # Set if the reply has to say whether a stop came before the grammar was complete.
    kept_output: Callable[[Sequence], KeptOutput | None] | None = None
    # The start of every prefix cache key. Only requests with the same one share blocks.
    cache_root: bytes = b""

    @property
    def sequence_count(self) -> int:
        return len(self.prompts) * self.choices


class ScoreLog:
    """Logprobs in flat arrays, whose size is known before a call is admitted."""

    __slots__ = ("logprobs", "ranks", "top_ids", "top_logprobs")

    def __init__(self) -> None:
        self.logprobs, self.ranks = array("f"), array("i")
        self.top_ids, self.top_logprobs = array("i"), array("f")

    def extend(self, scores: pb.Scores, rows: range, tops: range) -> None:
        self.logprobs.extend(scores.logprobs[rows.start : rows.stop])
        self.ranks.extend(scores.ranks[rows.start : rows.stop])
        if tops:
            self.top_ids.extend(scores.top_ids[tops.start : tops.stop])
            self.top_logprobs.extend(scores.top_logprobs[tops.start : tops.stop])


class Sequence:
    """Progress is two counts, tokens known and tokens computed.

    Steps in flight count as done, but their drafts do not: those count once they are accepted.
    """

    def __init__(self, call: Call, index: int) -> None:
        work = call.work
        # Every step reads these of every sequence, and the way to them would miss the cache.
        self.end_tokens, self.is_masked = work.end_tokens, work.grammar is not None
        self.call, self.index = call, index
        self.seniority = call.arrival, index
        self.prompt, self.max_new_tokens = work.prompts[index // work.choices]
        # One that only scores its prompt still ends on a sampled token, which is dropped.
        self.samples_allowed = self.max_new_tokens or 1
        # The last token is sampled but never computed.
        self.most_tokens = len(self.prompt) + self.samples_allowed - 1
        self.seed = (work.seed + index % work.choices) % 2**64
        self.stop_check = work.make_stop_check() if work.make_stop_check else None

        self.output = array("i")
        self.scores = ScoreLog() if work.sampling.logprobs else None
        self.prompt_scores = ScoreLog() if work.scores_prompt else None
        self.cached_tokens = 0
        self.finish: FinishReason | None = None
        # Whether a stop left its grammar incomplete. None until that has been checked.
        self.is_incomplete: bool | None = None if work.kept_output else False

        self.computed = 0
        self.most_computed = 0
        self.pending = 0  # tokens sampled by steps in flight
        self.scored = 0  # positions whose prediction of the next prompt token has been asked for
        self.slot: int | None = None
        self.blocks: list[int] = []
        self.digests = bytearray()
        self.has_own_copy = False
        self.published = 0  # leading blocks that have been offered to the prefix cache
        self.host_blocks: list[int] = []
        self.swapped_tokens = 0

    @property
    def confirmed(self) -> int:
        return len(self.prompt) + len(self.output)

    @property
    def produced(self) -> int:
        return len(self.output) + self.pending

    @property
    def gap(self) -> int:
        """How many tokens have to be computed before the next one can be sampled."""
        produced = self.produced
        if produced >= self.samples_allowed:
            return 0
        return len(self.prompt) + produced - self.computed

    @property
    def reusable(self) -> int:
        """How many leading tokens need no logits, and so may come from the cache."""
        is_scoring = self.prompt_scores is not None and self.scored < len(self.prompt) - 1
        return self.scored if is_scoring else self.confirmed - 1

    def tokens(self, start: int, stop: int) -> array[int]:
        split = len(self.prompt)
        if start >= split:
            return self.output[start - split : stop - split]
        return self.prompt[start:stop] + self.output[: max(0, stop - split)]


class Call:
    """Its sequences are made one by one, as each reaches the head of the queue."""

    def __init__(self, work: Work, arrival: int) -> None:
        self.work, self.arrival = work, arrival
        self.sequences: list[Sequence] = []
        self.unfinished = work.sequence_count
        self.is_paused = False

    def next_sequence(self) -> Sequence | None:
        if len(self.sequences) == self.work.sequence_count:
            return None
        self.sequences.append(Sequence(self, len(self.sequences)))
        return self.sequences[-1]
