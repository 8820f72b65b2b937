"""`/v1/completions`."""

from collections.abc import Callable, Iterable, Iterator
from itertools import chain
from typing import Annotated, Any

from pydantic import PlainValidator

from plimsoll_proto import shard_pb2 as pb
from plimsoll_router.api.body import parse_as, refuse_unbuilt
from plimsoll_router.api.exchange import Endpoint
from plimsoll_router.api.lazy_json import LazyText
from plimsoll_router.api.openai import common
from plimsoll_router.api.openai.common import FINISH_REASONS, OpenAiReply, SamplingBody
from plimsoll_router.events import Event, Reader
from plimsoll_router.model import Model
from plimsoll_router.scheduling.sequence import Sequence


def _as_prompts(value: Any) -> list[str | list[int]]:
    def is_prompt(item: Any) -> bool:
        return isinstance(item, str) or (isinstance(item, list) and set(map(type, item)) <= {int})

    if is_prompt(value):
        return [value]
    if isinstance(value, list) and all(map(is_prompt, value)):
        return value
    raise ValueError("must be a string, a list of token ids, or a list of either")


_PromptShapes = str | list[str] | list[int] | list[list[int]]


class CompletionBody(SamplingBody):
    prompt: Annotated[
        list[str | list[int]], PlainValidator(_as_prompts, json_schema_input_type=_PromptShapes)
    ]
    max_tokens: int = 16
    echo: bool = False
    logprobs: int | None = None
    add_special_tokens: bool = True
    suffix: str | None = None


class CompletionReply(OpenAiReply):
    id_prefix = "cmpl"
    whole_kind = chunk_kind = "text_completion"

    def __init__(self, model: Model, data: dict[str, Any]) -> None:
        body = parse_as(CompletionBody, data)
        refuse_unbuilt(body, "suffix")
        self._echoes, self._has_logprobs = body.echo, body.logprobs is not None
        request = body.to_request(
            model,
            prompts=body.prompt,
            add_special_tokens=body.add_special_tokens,
            max_new_tokens=body.max_tokens,
            logprobs=pb.LOGPROBS_RAW if self._has_logprobs else pb.LOGPROBS_NONE,
            top_tokens=body.logprobs or 0,
            scores_prompt=body.echo and self._has_logprobs,
            echoes=body.echo,
            constraint=body.constraint(),
        )
        super().__init__(model, body, request)
        self._offsets: dict[int, int] = {}  # how much of each choice has been streamed

    def whole(self, sequences: list[Sequence]) -> Any:
        return self.wrap(map(self._whole_choice, sequences), sequences)

    def plain_choice(self, index: Any, text: Any) -> dict[str, Any]:
        return _choice(index, text, None, None)

    def chunks(self, reader: Reader) -> Iterator[Any]:
        sequence, transcript = reader.sequence, self.transcript
        if self._echoes and sequence.index not in self._offsets:
            text = LazyText(transcript.prompt_text(sequence))
            start = self._first_offset(sequence)
            logprobs = self._logprobs(lambda: transcript.prompt_tokens(sequence), start)
            yield self.chunk(_choice(sequence.index, text, logprobs, None), reader)
            self._offsets[sequence.index] = sum(map(len, transcript.prompt_text(sequence)))
        for event in reader.read():
            offset, listed = self._offsets.get(sequence.index, 0), None
            self._offsets[sequence.index] = offset + len(event.text)
            if self._has_logprobs:
                columns = self._logprobs(([] if event.token is None else [event]).copy, offset)
                listed = {name: list(column) for name, column in (columns or {}).items()}
            finish_reason = FINISH_REASONS.get(event.finish)
            yield self.chunk(_choice(sequence.index, event.text, listed, finish_reason), reader)

    def _whole_choice(self, sequence: Sequence) -> dict[str, Any]:
        transcript = self.transcript

        def events() -> Iterator[Event]:
            prompt = transcript.prompt_tokens(sequence) if self._echoes else ()
            return chain(prompt, transcript.tokens(sequence))

        echo = transcript.prompt_text(sequence) if self._echoes else ()
        text = LazyText(echo, transcript.text(sequence))
        logprobs = self._logprobs(events, self._first_offset(sequence))
        return _choice(sequence.index, text, logprobs, FINISH_REASONS[sequence.finish])

    def _first_offset(self, sequence: Sequence) -> int:
        """A prompt's tokens end where its text does, but may begin with a BOS or be truncated."""
        if not self.request.work.scores_prompt:
            return 0
        in_tokens = sum(len(event.text) for event in self.transcript.prompt_tokens(sequence))
        return sum(map(len, self.transcript.prompt_text(sequence))) - in_tokens

    def _logprobs(
        self, events: Callable[[], Iterable[Event]], start: int
    ) -> dict[str, Iterator[Any]] | None:
        """Each column reads the events afresh, so that they are never all in memory."""
        if not self._has_logprobs:
            return None

        def offsets(offset: int = start) -> Iterator[int]:
            for event in events():
                yield max(0, offset)
                offset += len(event.text)

        return {
            "tokens": (
                self.token_name(event.token) for event in events() if event.token is not None
            ),
            "token_logprobs": (event.score and event.score.logprob for event in events()),
            "top_logprobs": map(self._top_logprobs, events()),
            "text_offset": offsets(),
        }

    def _top_logprobs(self, event: Event) -> dict[str, float] | None:
        if event.token is None or event.score is None:
            return None
        top: dict[str, float] = {}
        for token, logprob in [*event.score.top, (event.token, event.score.logprob)]:
            # Parts of characters all read the same. The likeliest keeps the name.
            top.setdefault(self.token_name(token), logprob)
        return top


def _choice(index: int, text: Any, logprobs: Any, finish: str | None) -> dict[str, Any]:
    return {"index": index, "text": text, "logprobs": logprobs, "finish_reason": finish}


_FIELD_NAMES = common.FIELD_NAMES | {"prompts": "prompt", "top_tokens": "logprobs"}
COMPLETIONS = Endpoint(common.DIALECT, _FIELD_NAMES, CompletionReply)
