"""`/generate`, `/generate_stream` and `/`."""

from collections.abc import Iterator, Mapping
from statistics import fmean
from typing import Any

from plimsoll_router import errors
from plimsoll_router.engine.scheduling.sequence import FinishReason, Sequence
from plimsoll_router.frontend.api.body import parse_as
from plimsoll_router.frontend.api.client import Client
from plimsoll_router.frontend.api.exchange import Dialect, Endpoint
from plimsoll_router.frontend.api.lazy_json import LazyText
from plimsoll_router.frontend.api.reply import Reply
from plimsoll_router.frontend.api.tgi.schema import FIELD_NAMES, GenerateBody
from plimsoll_router.frontend.api.tgi.token_texts import TokenTexts
from plimsoll_router.frontend.requests.events import Event, Reader
from plimsoll_router.frontend.requests.generation import Generation
from plimsoll_router.frontend.requests.model import Model

_STATUSES = {
    errors.MalformedBodyError: 400,
    errors.BodyTooLargeError: 413,
    errors.EncodedBodyError: 415,
    errors.InvalidRequestError: 422,
    errors.OverloadedError: 429,
    errors.UnavailableError: 503,
    errors.RequestError: 424,
}
_FINISH_REASONS: dict[FinishReason | None, str] = {
    FinishReason.LENGTH: "length",
    FinishReason.END_TOKEN: "eos_token",
    FinishReason.STOP_STRING: "stop_sequence",
}


def describe_error(error: errors.RequestError, names: Mapping[str, str]) -> tuple[int, Any]:
    status = next(status for kind, status in _STATUSES.items() if isinstance(error, kind))
    prefix = "Input validation error: " if error.kind == "validation" else ""
    return status, {"error": prefix + error.message(names), "error_type": error.kind}


DIALECT = Dialect(describe_error)


class GenerateReply(Reply):
    def __init__(
        self, model: Model, body: GenerateBody, is_streamed: bool, echoes_by_default: bool = False
    ) -> None:
        given = body.parameters
        self._echoes = (
            echoes_by_default if given.return_full_text is None else given.return_full_text
        )
        self._has_details = given.details or given.decoder_input_details
        super().__init__(model, body.to_request(is_streamed, self._echoes), is_streamed)
        self._streamed_texts = TokenTexts(model.tokenizer)  # a stream has one sequence

    def headers(self, generation: Generation, client: Client) -> dict[str, str]:
        headers: dict[str, object] = {
            "x-compute-type": client.service.config.compute_type,
            "x-compute-characters": self.request.characters,
        }
        if not self.is_streamed:
            record = client.record
            submitted_at, started, last = record.submitted_at, record.started, record.last
            assert submitted_at and started and last  # noqa: PT018
            total, inference = last.at - record.received_at, last.at - started.at
            tokens = len(_best_first(generation.call.sequences)[0].output)
            headers |= {
                "x-compute-time": total,
                "x-total-time": int(1000 * total),
                "x-validation-time": int(1000 * (submitted_at - record.received_at)),
                "x-queue-time": int(1000 * (started.at - submitted_at)),
                "x-inference-time": int(1000 * inference),
                "x-time-per-token": int(1000 * inference / tokens),
                "x-prompt-tokens": self.request.prompt_tokens,
                "x-generated-tokens": tokens,
            }
        return {name: str(value) for name, value in headers.items()}

    def whole(self, sequences: list[Sequence]) -> Any:
        best, *others = _best_first(sequences)
        reply: dict[str, Any] = {"generated_text": self._text(best)}
        if self._has_details:
            reply["details"] = self._details(best)
            if others:
                reply["details"]["best_of_sequences"] = (
                    {"generated_text": self._text(other), **self._details(other)}
                    for other in others
                )
        return reply

    def prediction(self, sequences: list[Sequence]) -> LazyText:
        return self._text(_best_first(sequences)[0])

    def chunks(self, reader: Reader) -> Iterator[Any]:
        sequence = reader.sequence
        for event in reader.read():
            if event.token is None:
                return  # it failed, and an error event follows
            token = self._token(event, self._streamed_texts)
            chunk: dict[str, Any] = {"index": reader.count, "token": token}
            if self.request.work.sampling.top_tokens:
                chunk["top_tokens"] = self._top_tokens(event)
            chunk |= {"generated_text": None, "details": None}
            if event.finish in _FINISH_REASONS:
                chunk["generated_text"] = self._text(sequence)
                if self._has_details:
                    length = {"input_length": len(sequence.prompt)}
                    chunk["details"] = self._summary(sequence) | length
            yield chunk

    def _text(self, sequence: Sequence) -> LazyText:
        echo = self.transcript.prompt_text(sequence) if self._echoes else ()
        return LazyText(echo, self.transcript.text(sequence))

    def _summary(self, sequence: Sequence) -> dict[str, Any]:
        # TGI looks at the length first, even if the last token also stops it.
        is_full = len(sequence.output) == sequence.max_new_tokens
        return {
            "finish_reason": _FINISH_REASONS[FinishReason.LENGTH if is_full else sequence.finish],
            "generated_tokens": len(sequence.output),
            "seed": sequence.seed if self.request.work.sampling.temperature else None,
        }

    def _details(self, sequence: Sequence) -> dict[str, Any]:
        transcript, work = self.transcript, self.request.work
        details = self._summary(sequence)
        prompt_texts, texts = TokenTexts(self.model.tokenizer), TokenTexts(self.model.tokenizer)
        details["prefill"] = (
            {
                "id": event.token,
                "text": prompt_texts.text(event),
                "logprob": event.score and event.score.logprob,
            }
            for event in (transcript.prompt_tokens(sequence) if work.scores_prompt else ())
        )
        details["tokens"] = (self._token(event, texts) for event in transcript.tokens(sequence))
        if work.sampling.top_tokens:
            details["top_tokens"] = map(self._top_tokens, transcript.tokens(sequence))
        return details

    def _token(self, event: Event, texts: TokenTexts) -> dict[str, Any]:
        assert event.token is not None
        assert event.score is not None
        return self._describe(event.token, event.score.logprob, texts.text(event))

    def _top_tokens(self, event: Event) -> list[dict[str, Any]]:
        assert event.score is not None
        text = self.model.tokenizer.token_text
        return [self._describe(token, logprob, text(token)) for token, logprob in event.score.top]

    def _describe(self, token: int, logprob: float, text: str) -> dict[str, Any]:
        is_special = token in self.model.tokenizer.special_ids
        return {"id": token, "text": text, "logprob": logprob, "special": is_special}


def _best_first(sequences: list[Sequence]) -> list[Sequence]:
    return sorted(sequences, key=lambda s: -fmean(s.scores.logprobs) if s.scores else 0)


class _RootReply(GenerateReply):
    """At `/`, the text repeats its prompt by default, and a unary reply is a list of one."""

    def __init__(self, model: Model, data: dict[str, Any]) -> None:
        body = parse_as(GenerateBody, data)
        super().__init__(model, body, body.stream, echoes_by_default=True)

    def whole(self, sequences: list[Sequence]) -> Any:
        return [super().whole(sequences)]


def _endpoint(is_streamed: bool) -> Endpoint:
    def translate(model: Model, data: dict[str, Any]) -> Reply:
        return GenerateReply(model, parse_as(GenerateBody, data), is_streamed)

    return Endpoint(DIALECT, FIELD_NAMES, translate)


GENERATE = _endpoint(is_streamed=False)
GENERATE_STREAM = _endpoint(is_streamed=True)
ROOT = Endpoint(DIALECT, FIELD_NAMES, _RootReply)
