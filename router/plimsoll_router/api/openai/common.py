"""What completions and chat share: sampling options, usage, errors and the envelope of a reply."""

import secrets
import time
from abc import abstractmethod
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import orjson
from pydantic import field_validator

from plimsoll_router import errors
from plimsoll_router.api.body import Body, Items, refuse_unbuilt
from plimsoll_router.api.client import as_events
from plimsoll_router.api.exchange import Dialect
from plimsoll_router.api.lazy_json import fill_in
from plimsoll_router.api.reply import Reply
from plimsoll_router.events import Reader
from plimsoll_router.grammar import constraint
from plimsoll_router.grammar.constraint import Constraint
from plimsoll_router.model import Model
from plimsoll_router.request import GenerationRequest
from plimsoll_router.scheduling.sequence import Finish, Sequence
from plimsoll_router.validation import MAX_LISTED_TOKENS

FIELD_NAMES = {
    "choices": "n",
    "max_new_tokens": "max_tokens",
    "min_new_tokens": "min_tokens",
    "truncate": "truncate_prompt_tokens",
}
FINISH_REASONS: dict[Finish | None, str] = {
    Finish.LENGTH: "length",
    Finish.END_TOKEN: "stop",
    Finish.STOP_STRING: "stop",
}
_ERRORS = {
    errors.BodyTooLargeError: (413, "invalid_request_error"),
    errors.InvalidRequestError: (400, "invalid_request_error"),
    errors.OverloadedError: (429, "rate_limit_error"),
    errors.NotReadyError: (503, "server_error"),
    errors.CallError: (424, "server_error"),
}


def describe_error(error: errors.CallError, names: Mapping[str, str]) -> tuple[int, Any]:
    status, kind = next(found for class_, found in _ERRORS.items() if isinstance(error, class_))
    field = error.field_name(names) if isinstance(error, errors.InvalidRequestError) else None
    fields = {"message": error.message(names), "type": kind, "param": field, "code": status}
    return status, {"error": fields}


DIALECT = Dialect(describe_error, end_of_stream=b"data: [DONE]\n\n")


_CONSTRAINTS: dict[str, Callable[[str, Any], Constraint]] = {
    "json": constraint.from_schema,
    "json_object": lambda field, _: constraint.any_object(field),
    "regex": constraint.from_regex,
    "choice": constraint.from_choices,
    "grammar": constraint.from_grammar,
}


def only_constraint(*candidates: Constraint | None) -> Constraint | None:
    first, second, *_ = [*filter(None, candidates), None, None]
    if first and second:
        raise errors.InvalidRequestError(first.field, f"cannot be combined with `{second.field}`")
    return first


class StreamOptions(Body):
    include_usage: bool = False
    continuous_usage_stats: bool = False


class SamplingBody(Body):
    model: str | None = None
    n: int = 1
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    min_tokens: int = 0
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    typical_p: float | None = None
    seed: int | None = None
    repetition_penalty: float | None = None
    frequency_penalty: float = 0
    presence_penalty: float = 0
    logit_bias: dict[int, float] = {}
    stop: Items[str] = []
    stop_token_ids: Items[int] = []
    include_stop_str_in_output: bool = False
    no_stop_trim: bool = False
    return_tokens_as_token_ids: bool = False
    ignore_eos: bool = False
    skip_special_tokens: bool = True
    truncate_prompt_tokens: int | None = None
    response_format: dict[str, Any] | None = None
    structured_outputs: dict[str, Any] = {}
    guided_json: dict[str, Any] | str | None = None
    guided_regex: str | None = None
    guided_choice: Items[str] | None = None
    guided_grammar: str | None = None
    use_beam_search: bool = False
    bad_words: Any = None
    allowed_token_ids: Any = None
    grammar: Any = None
    regex: Any = None
    ebnf: Any = None
    json_schema: Any = None
    adapter_id: Any = None
    lora_path: Any = None
    watermark: Any = None
    best_of: int | None = None
    prompt_logprobs: int | None = None

    @field_validator("stop", mode="before")
    @classmethod
    def _one_or_many(cls, value: Any) -> Any:
        return ([value] if value else []) if isinstance(value, str) else value

    @field_validator("logit_bias", mode="before")
    @classmethod
    def _bounded(cls, value: Any) -> Any:
        if isinstance(value, dict) and len(value) > MAX_LISTED_TOKENS:
            raise ValueError(f"takes at most {MAX_LISTED_TOKENS} entries. Given: {len(value)}")
        return {} if value == [] else value

    def constraint(self) -> Constraint | None:
        """From OpenAI's field, TGI's form of it, or vLLM's newer or older fields."""
        found = []
        if self.response_format is not None:
            found.append(constraint.from_typed_value("response_format", self.response_format))
        for kind, make in _CONSTRAINTS.items():
            # Not getattr, which pydantic makes slow for a kind that has no such field.
            if (value := vars(self).get(f"guided_{kind}")) is not None:
                found.append(make(f"guided_{kind}", value))
        for kind, value in self.structured_outputs.items():
            if value is not None and value is not False:
                field = f"structured_outputs.{kind[:64]}"
                if kind not in _CONSTRAINTS:
                    raise errors.InvalidRequestError(field, "is not supported")
                found.append(_CONSTRAINTS[kind](field, value))
        return only_constraint(*found)

    def to_request(self, model: Model, **specifics: Any) -> GenerationRequest:
        refuse_unbuilt(self, "use_beam_search", "bad_words", "allowed_token_ids", "watermark")
        refuse_unbuilt(self, "adapter_id", "lora_path")
        for name in "grammar", "regex", "ebnf", "json_schema":
            if getattr(self, name):
                raise errors.InvalidRequestError(name, "is not supported. Use `response_format`")
        if self.prompt_logprobs is not None:
            problem = "is not supported. Use completions, with `echo` and `logprobs`"
            raise errors.InvalidRequestError("prompt_logprobs", problem)
        if self.best_of not in (None, 1, self.n):
            raise errors.InvalidRequestError("best_of", "is supported only where it equals `n`")

        def setting(name: str, fallback: float | None = None) -> Any:
            given = getattr(self, name)
            return (
                model.config.text.sampling_defaults.get(name, fallback) if given is None else given
            )

        specifics.setdefault("skip_special_tokens", self.skip_special_tokens)
        top_k, truncate = setting("top_k"), self.truncate_prompt_tokens
        return GenerationRequest(
            choices=self.n,
            truncate=model.limits.max_input_tokens if truncate == -1 else truncate,
            min_new_tokens=self.min_tokens,
            temperature=setting("temperature", 1),
            top_k=None if top_k in (None, 0, -1) else int(top_k),
            top_p=setting("top_p"),
            typical_p=self.typical_p,
            min_p=setting("min_p", 0),
            seed=self.seed,
            repetition_penalty=setting("repetition_penalty"),
            frequency_penalty=self.frequency_penalty,
            presence_penalty=self.presence_penalty,
            logit_bias=self.logit_bias,
            stop=self.stop,
            include_stop=self.include_stop_str_in_output or self.no_stop_trim,
            stop_token_ids=self.stop_token_ids,
            ignore_eos=self.ignore_eos,
            **specifics,
        )


class OpenAiReply(Reply):
    id: str
    id_prefix: str
    whole_kind: str
    chunk_kind: str

    def __init__(self, model: Model, body: SamplingBody, request: GenerationRequest) -> None:
        super().__init__(model, request, body.stream)
        self._stream_options = body.stream_options
        self._names_by_id = body.return_tokens_as_token_ids
        self.id = f"{self.id_prefix}-{secrets.token_hex(16)}"
        self._envelope = {
            "id": self.id,
            "object": self.chunk_kind if body.stream else self.whole_kind,
            "created": int(time.time()),
            "model": model.config.name,
            "system_fingerprint": "plimsoll",
        }
        self._form: list[bytes] = []  # what comes before the index, after it, and after the text
        if body.stream and not (request.logprobs or body.stream_options.continuous_usage_stats):
            # JSON has no raw control characters, so these can only be the blanks.
            choice = self.plain_choice(orjson.Fragment(b"\1"), orjson.Fragment(b"\1"))
            if choice is not None:
                event = b"".join(as_events([{**self._envelope, "choices": [choice]}]))
                self._form = event.split(b"\1")

    @abstractmethod
    def plain_choice(self, index: Any, text: Any) -> dict[str, Any] | None:
        """For a token in the middle of a stream, if nothing about it varies but these two."""

    def events(self, reader: Reader) -> Iterator[bytes]:
        if self._form and reader.count:
            start, middle, after = self._form
            before = b"%b%d%b" % (start, reader.sequence.index, middle)
            while reader.unread and (texts := reader.read_texts()):
                yield fill_in(before, texts, after)
            if reader.sequence.finish is None:
                return
        yield from super().events(reader)

    def token_name(self, token: int) -> str:
        return f"token_id:{token}" if self._names_by_id else self.model.tokenizer.token_text(token)

    def wrap(self, choices: Iterator[Any], sequences: list[Sequence]) -> dict[str, Any]:
        return {**self._envelope, "choices": choices, "usage": self._total_usage(sequences)}

    def chunk(self, choice: dict[str, Any], reader: Reader) -> dict[str, Any]:
        chunk = {**self._envelope, "choices": [choice]}
        if self._stream_options.continuous_usage_stats:
            sequence = reader.sequence
            chunk["usage"] = _usage(len(sequence.prompt), sequence.cached_tokens, reader.count)
        return chunk

    def last_chunks(self, sequences: list[Sequence]) -> Iterator[Any]:
        if self._stream_options.include_usage:
            yield {**self._envelope, "choices": [], "usage": self._total_usage(sequences)}

    def _total_usage(self, sequences: list[Sequence]) -> dict[str, Any]:
        # A prompt counts once, however many choices it has.
        cached = sum(first.cached_tokens for first in sequences[:: self.request.work.choices])
        generated = sum(len(sequence.output) for sequence in sequences)
        return _usage(self.request.prompt_tokens, cached, generated)


def _usage(prompt: int, cached: int, generated: int) -> dict[str, Any]:
    return {
        "prompt_tokens": prompt,
        "completion_tokens": generated,
        "total_tokens": prompt + generated,
        "prompt_tokens_details": {"cached_tokens": cached},
    }
