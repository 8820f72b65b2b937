"""`/generate`, `/generate_stream` and `/`."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from statistics import fmean
from typing import Any

from plimsoll_router import errors
from plimsoll_router.frontend.api.body import parse_as
from plimsoll_router.frontend.api.endpoint import Dialect, Endpoint
from plimsoll_router.frontend.api.lazy_json import LazyText
from plimsoll_router.frontend.api.response import GeneratedResponse, RequestContext
from plimsoll_router.frontend.api.tgi.schema import FIELD_NAMES, GenerateBody
from plimsoll_router.frontend.api.tgi.token_texts import TokenTexts
from plimsoll_router.frontend.requests import events
from plimsoll_router.frontend.requests.events import Event, EventReader
from plimsoll_router.frontend.requests.model import Model
from plimsoll_router.frontend.requests.outputs import RequestOutput, SequenceOutput
from plimsoll_router.messages import FinishReason

_FINISH_REASONS: dict[FinishReason | None, str] = {
    FinishReason.LENGTH: "length",
    FinishReason.END_TOKEN: "eos_token",
    FinishReason.STOP_STRING: "stop_sequence",
}


def describe_error(error: errors.RequestError, names: Mapping[str, str]) -> tuple[int, Any]:
    is_invalid = isinstance(error, errors.InvalidRequestError)
    is_unprocessable = is_invalid and not isinstance(error, errors.MalformedBodyError)
    status = 422 if is_unprocessable and error.status == 400 else error.status
    if isinstance(error, errors.GenerationError):
        status = 424  # as in TGI, whatever the cause
    prefix = "Input validation error: " if is_invalid and error.kind == "validation" else ""
    return status, {"error": prefix + error.message(names), "error_type": error.kind}


DIALECT = Dialect(describe_error)


class GenerateResponse(GeneratedResponse):
    def __init__(
        self, model: Model, body: GenerateBody, is_streamed: bool, echoes_by_default: bool = False
    ) -> None:
        given = body.parameters
        self._echoes = (
            echoes_by_default if given.return_full_text is None else given.return_full_text
        )
        self._has_details = given.details or given.decoder_input_details
        request = body.to_request(is_streamed, self._echoes)
        request = replace(request, prompts=[model.prompts.from_markdown(body.inputs)])
        super().__init__(model, request, is_streamed)
        self._streamed_texts = TokenTexts(model.tokenizer)  # a stream has one sequence

    def headers(self, output: RequestOutput, context: RequestContext) -> dict[str, str]:
        headers: dict[str, object] = {
            "x-compute-type": context.service.config.compute_type,
            "x-compute-characters": self.request.characters,
        }
        if not self.is_streamed:
            record = context.record
            submitted_at, started, last = record.submitted_at, record.started, record.last
            assert submitted_at and started and last  # noqa: PT018
            total, inference = last.at - record.received_at, last.at - started.at
            tokens = len(_best_first(output.sequences)[0].output)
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

    def whole(self, sequences: list[SequenceOutput]) -> Any:
        best, *others = _best_first(sequences)
        response: dict[str, Any] = {"generated_text": self._text(best)}
        if self._has_details:
            response["details"] = self._details(best)
            if others:
                response["details"]["best_of_sequences"] = (
                    {"generated_text": self._text(other), **self._details(other)}
                    for other in others
                )
        return response

    def prediction(self, sequences: list[SequenceOutput]) -> LazyText:
        return self._text(_best_first(sequences)[0])

    def chunks(self, reader: EventReader) -> Iterator[Any]:
        sequence = reader.sequence
        for event in reader.read():
            if event.token is None:
                return  # it failed, and an error event follows
            token = self._token(event, self._streamed_texts)
            chunk: dict[str, Any] = {"index": reader.count, "token": token}
            if self.request.params.sampling.top_tokens:
                chunk["top_tokens"] = self._top_tokens(event)
            chunk |= {"generated_text": None, "details": None}
            if event.finish in _FINISH_REASONS:
                chunk["generated_text"] = self._text(sequence)
                if self._has_details:
                    length = {"input_length": len(sequence.prompt)}
                    chunk["details"] = self._summary(sequence) | length
            yield chunk

    def _text(self, sequence: SequenceOutput) -> LazyText:
        echo = events.prompt_text(sequence) if self._echoes else ()
        return LazyText(echo, events.output_text(sequence))

    def _summary(self, sequence: SequenceOutput) -> dict[str, Any]:
        # TGI looks at the length first, even if the last token also stops it.
        is_full = len(sequence.output) == sequence.max_new_tokens
        return {
            "finish_reason": _FINISH_REASONS[FinishReason.LENGTH if is_full else sequence.finish],
            "generated_tokens": len(sequence.output),
            "seed": sequence.seed if self.request.params.sampling.temperature else None,
        }

    def _details(self, sequence: SequenceOutput) -> dict[str, Any]:
        params = self.request.params
        details = self._summary(sequence)
        prompt_texts, texts = TokenTexts(self.model.tokenizer), TokenTexts(self.model.tokenizer)
        details["prefill"] = (
            {
                "id": event.token,
                "text": prompt_texts.text(event),
                "logprob": event.score and event.score.logprob,
            }
            for event in (events.prompt_tokens(sequence) if params.prompt_logprobs else ())
        )
        details["tokens"] = (self._token(event, texts) for event in events.output_tokens(sequence))
        if params.sampling.top_tokens:
            details["top_tokens"] = map(self._top_tokens, events.output_tokens(sequence))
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


def _best_first(sequences: list[SequenceOutput]) -> list[SequenceOutput]:
    def mean_logprob(sequence: SequenceOutput) -> float:
        # The step in which it reached a stop string may have given it more logprobs than tokens.
        return fmean(sequence.logprobs.logprobs[: len(sequence.output)]) if sequence.logprobs else 0

    return sorted(sequences, key=lambda sequence: -mean_logprob(sequence))


class _RootResponse(GenerateResponse):
    """At `/`, the text repeats its prompt by default, and a unary response is a list of one."""

    def __init__(self, model: Model, data: dict[str, Any]) -> None:
        body = parse_as(GenerateBody, data)
        super().__init__(model, body, body.stream, echoes_by_default=True)

    def whole(self, sequences: list[SequenceOutput]) -> Any:
        return [super().whole(sequences)]


def _endpoint(is_streamed: bool) -> Endpoint:
    def translate(model: Model, data: dict[str, Any]) -> GeneratedResponse:
        return GenerateResponse(model, parse_as(GenerateBody, data), is_streamed)

    return Endpoint(DIALECT, FIELD_NAMES, translate)


GENERATE = _endpoint(is_streamed=False)
GENERATE_STREAM = _endpoint(is_streamed=True)
ROOT = Endpoint(DIALECT, FIELD_NAMES, _RootResponse)
