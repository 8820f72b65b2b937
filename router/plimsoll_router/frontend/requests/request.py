"""The one request type that every API translates into, and what it becomes once accepted."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from plimsoll_proto import shard_pb2 as pb
from plimsoll_router.engine.scheduling.sequence import Work
from plimsoll_router.frontend.requests.constraint import Constraint
from plimsoll_router.frontend.text.conversation import Chat
from plimsoll_router.frontend.text.decoder import TextOptions

PromptSource = str | list[int] | Chat


@dataclass(frozen=True)
class GenerationRequest:
    """As the client asked: nothing has been checked but the types. None is off, or no limit."""

    prompts: Sequence[PromptSource]
    choices: int = 1
    add_special_tokens: bool = True
    truncate: int | None = None
    # Whether truncation keeps the start of a prompt, and not its end.
    keeps_start: bool = False
    cache_salt: str | None = None
    max_new_tokens: int | None = None
    # Whether a max_new_tokens that would pass the context is lowered, and not refused.
    clamps_to_context: bool = False
    min_new_tokens: int = 0

    temperature: float = 0  # greedy
    top_k: int | None = None
    top_p: float | None = None
    typical_p: float | None = None
    min_p: float = 0
    seed: int | None = None
    repetition_penalty: float | None = None
    share_penalty: float = 0
    frequency_penalty: float = 0
    presence_penalty: float = 0
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    end_boost: float | None = None
    end_boost_start: int = 0
    constraint: Constraint | None = None
    # Whether the reply says that a stop came before the constraint was met.
    reports_incomplete: bool = False

    stop: Sequence[str] = ()
    # Whether the stop string, or the end token unless it is hidden, stays in the text.
    include_stop: bool = False
    stop_token_ids: Sequence[int] = ()
    ignore_eos: bool = False
    skip_special_tokens: bool = True
    shown_tokens: frozenset[int] = frozenset()

    logprobs: pb.Logprobs.ValueType = pb.LOGPROBS_NONE
    top_tokens: int = 0
    scores_prompt: bool = False
    # Whether the reply repeats each prompt's text.
    echoes: bool = False
    # Whether the reply says where in its text each token starts.
    has_offsets: bool = False


class Echo(NamedTuple):
    """A prompt's text in UTF-8, and its tokens' offsets if the reply has offsets."""

    text: bytes
    offsets: Sequence[int]


@dataclass(frozen=True)
class AcceptedRequest:
    """Holds nothing of the body but what is counted in `bytes`."""

    work: Work
    text: TextOptions
    # None unless asked for, and for a prompt that came as token ids.
    echoes: list[Echo | None]
    characters: int
    # The most that the router will ever hold for it, the whole reply included.
    bytes: int

    @property
    def prompt_tokens(self) -> int:
        return sum(len(prompt.tokens) for prompt in self.work.prompts)
