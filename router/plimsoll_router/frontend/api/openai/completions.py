"""`/v1/completions`."""

from collections.abc import Callable, Iterable, Iterator
from itertools import chain
from typing import Annotated, Any

from pydantic import PlainValidator

from plimsoll_router.errors import InvalidRequestError
from plimsoll_router.frontend.api.body import parse_as
from plimsoll_router.frontend.api.endpoint import Endpoint
from plimsoll_router.frontend.api.lazy_json import LazyObject, LazyText
from plimsoll_router.frontend.api.openai import common, unsupported
from plimsoll_router.frontend.api.openai.common import ScoringBody
from plimsoll_router.frontend.api.openai.response import OpenAiResponse, finish_reason
from plimsoll_router.frontend.requests import events
from plimsoll_router.frontend.requests.events import Event, EventReader
from plimsoll_router.frontend.requests.model import Model
from plimsoll_router.frontend.requests.outputs import SequenceOutput
from plimsoll_router.frontend.text.offsets import DecodedOffsets


def _as_prompts(value: Any) -> list[str | list[int]]:
    def is_prompt(item: Any) -> bool:
        return isinstance(item, str) or (isinstance(item, list) and set(map(type, item)) <= {int})

    if is_prompt(value):
        return [value]
    if isinstance(value, list) and all(map(is_prompt, value)):
        return value
    raise ValueError("must be a string, a list of token ids, or a list of either")


_PromptShapes = str | list[str] | list[int] | list[list[int]]


class CompletionBody(ScoringBody):
    prompt: Annotated[
        list[str | list[int]], PlainValidator(_as_prompts, json_schema_input_type=_PromptShapes)
    ]
    """A string, a list of token ids, or a list of either. No chat template is applied."""
    max_tokens: int = 16
    """The most tokens to generate. -1 is the rest of the context. 0 is allowed with `echo`."""
    echo: bool = False
    """Repeat the prompt before the output, with its logprobs if `logprobs` is set."""
    logprobs: int | None = None
    """Report each token's logprob, with this many of the likeliest tokens, up to `max_top_n_tokens`
    in /info. They are the model's own, before penalties and filters."""
    add_special_tokens: bool = True
    """Add the tokenizer's special tokens, such as BOS, to a prompt that is a string."""


class CompletionResponse(OpenAiResponse):
    id_prefix = "cmpl"
    whole_kind = chunk_kind = "text_completion"

    def __init__(self, model: Model, data: dict[str, Any]) -> None:
        unsupported.refuse(data, unsupported.IN_COMPLETIONS)
        body = parse_as(CompletionBody, data)
        constraint = body.constraint()
        self._echoes, self._has_logprobs = body.echo, body.logprobs is not None
        self._top_tokens = body.logprobs or 0
        if body.logprob_token_ids and body.max_tokens == 0:
            problem = "applies to output tokens, so `max_tokens` cannot be 0"
            raise InvalidRequestError("logprob_token_ids", problem)
        request = body.to_request(
            model,
            prompts=body.prompt,
            add_special_tokens=body.add_special_tokens,
            max_new_tokens=body.max_tokens,
            echoes=body.echo,
            has_offsets=self._has_logprobs,
            constraint=constraint,
            reports_incomplete=constraint is not None,
            **body.scoring(self._has_logprobs, self._top_tokens, body.echo),
        )
        super().__init__(model, body, request)
        # Measured here, off the event loop.
        has_offsets = body.echo and self._has_logprobs
        self._echo_lengths = list(events.prompt_text_lengths(self.request)) if has_offsets else []
        # Has an entry for each choice whose stream has begun.
        self._offsets_by_choice: dict[int, DecodedOffsets | None] = {}

    def whole(self, sequences: list[SequenceOutput]) -> Any:
        firsts = (sequences[each.index - each.index % self.request.params.n] for each in sequences)
        return self.wrap(map(self._whole_choice, sequences, firsts), sequences)

    def text_choice(self, index: Any, text: Any) -> dict[str, Any]:
        return _choice(index, text, None, None)

    def chunks(self, reader: EventReader) -> Iterator[Any]:
        sequence = reader.sequence
        if sequence.index not in self._offsets_by_choice:
            offsets = self._offsets(sequence) if self._has_logprobs else None
            self._offsets_by_choice[sequence.index] = offsets
            if self._echoes:
                yield self.chunk(self._echo_choice(sequence), reader)
        for event in reader.read():
            choice = self._streamed_choice(sequence, event)
            if reader.count <= 1 and not self._echoes:
                choice |= self.prompt_token_ids(sequence)
            yield self.chunk(choice, reader)

    def _echo_choice(self, sequence: SequenceOutput) -> dict[str, Any]:
        logprobs = None
        if self._has_logprobs:
            offsets = events.prompt_offsets(sequence)
            logprobs = self._logprobs(lambda: events.prompt_tokens(sequence), offsets)
        choice = _choice(sequence.index, LazyText(events.prompt_text(sequence)), logprobs, None)
        return choice | self.prompt_token_ids(sequence) | self.token_ids([])

    def _streamed_choice(self, sequence: SequenceOutput, event: Event) -> dict[str, Any]:
        tokens, logprobs = [] if event.token is None else [event.token], None
        if offsets := self._offsets_by_choice[sequence.index]:
            listed = [event] if tokens else []
            columns = self._logprobs(lambda: listed, map(offsets.push, tokens))
            logprobs = {name: list(column) for name, column in columns.items()}
        reason = finish_reason(event.finish, sequence.is_incomplete)
        return _choice(sequence.index, event.text, logprobs, reason) | self.token_ids(tokens)

    def _whole_choice(self, sequence: SequenceOutput, first: SequenceOutput) -> dict[str, Any]:
        """`first` is the first choice of the same prompt, which has the prompt's logprobs."""

        def listed() -> Iterator[Event]:
            prompt = events.prompt_tokens(first) if self._echoes else ()
            return chain(prompt, events.output_tokens(sequence))

        echo = events.prompt_text(sequence) if self._echoes else ()
        text, logprobs = LazyText(echo, events.output_text(sequence)), None
        if self._has_logprobs:
            in_prompt = events.prompt_offsets(sequence) if self._echoes else ()
            in_output = map(self._offsets(sequence).push, sequence.output)
            logprobs = self._logprobs(listed, chain(in_prompt, in_output))
        reason = finish_reason(sequence.finish, sequence.is_incomplete)
        choice = _choice(sequence.index, text, logprobs, reason) | self.prompt_logprobs(first)
        return choice | self.prompt_token_ids(sequence) | self.token_ids(iter(sequence.output))

    def _offsets(self, sequence: SequenceOutput) -> DecodedOffsets:
        """For the output's tokens, which follow the echo."""
        start = self._echo_lengths[sequence.index // self.request.params.n] if self._echoes else 0
        return DecodedOffsets(self.model.tokenizer, self.request.text, start)

    def _logprobs(
        self, listed: Callable[[], Iterable[Event]], offsets: Iterator[int]
    ) -> dict[str, Iterator[Any]]:
        """Each column reads the events afresh, so that they are never all in memory."""
        return {
            "tokens": (
                self.token_name(event.token) for event in listed() if event.token is not None
            ),
            "token_logprobs": (event.score and event.score.logprob for event in listed()),
            "top_logprobs": map(self._top_logprobs, listed()),
            "text_offset": offsets,
        }

    def _top_logprobs(self, event: Event) -> dict[str, float] | LazyObject | None:
        if event.token is None or event.score is None:
            return None
        if event.score.listed:  # hundreds are too many to build at once
            listed = events.listed_logprobs(self.request, event.token, event.score)
            return LazyObject((self.token_name(token), logprob) for token, logprob in listed)
        # `prompt_logprobs` may have asked for more of a prompt's than `logprobs` did.
        top = [*event.score.top[: self._top_tokens], (event.token, event.score.logprob)]
        return {self.token_name(token): logprob for token, logprob in top}


def _choice(index: int, text: Any, logprobs: Any, finish: str | None) -> dict[str, Any]:
    return {"index": index, "text": text, "logprobs": logprobs, "finish_reason": finish}


_FIELD_NAMES = common.FIELD_NAMES | {"prompts": "prompt", "top_tokens": "logprobs"}
COMPLETIONS = Endpoint(common.DIALECT, _FIELD_NAMES, CompletionResponse)
