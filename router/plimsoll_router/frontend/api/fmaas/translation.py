"""Between fmaas messages, and GenerationRequest and its events."""

import secrets
from collections.abc import Iterator

from plimsoll_proto import generation_pb2 as fmaas
from plimsoll_proto import shard_pb2 as pb
from plimsoll_router.config import GrpcConfig
from plimsoll_router.engine.scheduling.sequence import FinishReason, Sequence
from plimsoll_router.errors import InvalidRequestError
from plimsoll_router.frontend.requests import constraint
from plimsoll_router.frontend.requests.constraint import Constraint
from plimsoll_router.frontend.requests.events import Event, Reader, Transcript
from plimsoll_router.frontend.requests.model import Model
from plimsoll_router.frontend.requests.request import GenerationRequest
from plimsoll_router.frontend.text.token_names import name_by_id

FIELD_NAMES = {
    "prompts": "text",
    "truncate": "truncate_input_tokens",
    "stop": "stop_sequences",
    "top_tokens": "top_n_tokens",
    "end_boost": "length_penalty.decay_factor",
}
# A message is built whole, so the tokens that one can list have a limit.
MAX_DETAILED_TOKENS = 2**18

_STOP_REASONS = {
    None: fmaas.NOT_FINISHED,
    FinishReason.LENGTH: fmaas.MAX_TOKENS,
    FinishReason.END_TOKEN: fmaas.EOS_TOKEN,
    FinishReason.STOP_STRING: fmaas.STOP_SEQUENCE,
    FinishReason.TIME_LIMIT: fmaas.TIME_LIMIT,
    FinishReason.CANCELLED: fmaas.CANCELLED,
    FinishReason.ERROR: fmaas.ERROR,
}

Generate = fmaas.BatchedGenerationRequest | fmaas.SingleGenerationRequest


class Translation:
    """Keeps nothing of the message, which would keep all of it."""

    def __init__(self, model: Model, config: GrpcConfig, message: Generate) -> None:
        _check_envelope(model, message)
        is_batch = isinstance(message, fmaas.BatchedGenerationRequest)
        inputs = message.requests if is_batch else [message.request]  # type: ignore[union-attr]
        parameters, stopping = message.params, message.params.stopping
        if stopping.max_new_tokens > config.max_new_tokens:
            problem = f"must be at most {config.max_new_tokens}. Given: {stopping.max_new_tokens}"
            raise InvalidRequestError("max_new_tokens", problem)
        self.time_limit = stopping.time_limit_millis / 1000
        self._max_new_tokens = stopping.max_new_tokens or config.max_new_tokens
        wanted = parameters.response
        self._echoes, self._top_tokens = wanted.input_text, wanted.top_n_tokens
        self._lists_output, self._lists_input = wanted.generated_tokens, wanted.input_tokens
        self._has_logprobs, self._has_ranks = wanted.token_logprobs, wanted.token_ranks
        self._tokenizer, self._longest_input = model.tokenizer, model.limits.max_input_tokens
        self.request = None
        if inputs:
            texts = [each.text for each in inputs]
            self.request = model.validator.accept(self._to_request(texts, parameters, config))
            self.transcript = Transcript(self.request, model.tokenizer)
            self._check_size()

    def serialised(self, sequence: Sequence) -> bytes:
        """A batch of one. Batches laid end to end are one batch, with their responses joined."""
        response, reader = self.opening(sequence), self.transcript.reader(sequence)
        texts = [response.text]
        for event in reader.read():
            self._add(response, reader, event)
            texts.append(event.text)
        response.text = "".join(texts)
        return fmaas.BatchedGenerationResponse(responses=[response]).SerializeToString()

    def opening(self, sequence: Sequence) -> fmaas.GenerationResponse:
        response = fmaas.GenerationResponse(input_token_count=len(sequence.prompt))
        if sequence.call.work.sampling.temperature:
            response.seed = sequence.seed
        if self._echoes:
            response.text = "".join(self.transcript.prompt_text(sequence))
        for event in self.transcript.prompt_tokens(sequence) if self._lists_input else ():
            self._describe(response.input_tokens.add(), event)
        return response

    def deltas(self, reader: Reader) -> Iterator[fmaas.GenerationResponse]:
        for event in reader.read():
            response = fmaas.GenerationResponse(text=event.text)
            self._add(response, reader, event)
            yield response

    def _add(self, response: fmaas.GenerationResponse, reader: Reader, event: Event) -> None:
        response.generated_token_count = reader.count
        response.stop_reason = _STOP_REASONS[event.finish]
        if event.finish is FinishReason.LENGTH and reader.count < self._max_new_tokens:
            response.stop_reason = fmaas.TOKEN_LIMIT
        elif event.finish is FinishReason.STOP_STRING and reader.count == self._max_new_tokens:
            response.stop_reason = fmaas.MAX_TOKENS  # TGIS looks at that first
        elif event.finish is FinishReason.STOP_STRING:
            response.stop_sequence = reader.text.stop_found or ""
        elif event.finish is FinishReason.END_TOKEN:
            response.stop_sequence = self._tokenizer.piece(reader.sequence.output[-1])
        if self._lists_output and event.token is not None:
            self._describe(response.tokens.add(), event)

    def _describe(self, info: fmaas.TokenInfo, event: Event) -> None:
        assert event.token is not None
        info.text = self._name(event.token)
        if event.score is not None:
            info.logprob = event.score.logprob if self._has_logprobs else 0
            info.rank = event.score.rank if self._has_ranks else 0
            for token, logprob in event.score.top:
                info.top_tokens.add(text=self._name(token), logprob=logprob)

    def _name(self, token: int) -> str:
        """The model's spare rows are not in the vocabulary, and would all have an empty name."""
        return self._tokenizer.piece(token) or name_by_id(token)

    def _check_size(self) -> None:
        assert self.request is not None
        for tokens, max_new_tokens in self.request.work.prompts:
            listed = self._lists_input * len(tokens) + self._lists_output * max_new_tokens
            if listed * (1 + self._top_tokens) > MAX_DETAILED_TOKENS:
                problem = f"asks for more than {MAX_DETAILED_TOKENS} tokens and alternatives"
                raise InvalidRequestError("response", problem)

    def _to_request(
        self, texts: list[str], parameters: fmaas.Parameters, config: GrpcConfig
    ) -> GenerationRequest:
        if parameters.method not in fmaas.DecodingMethod.values():
            raise InvalidRequestError("method", "must be GREEDY or SAMPLE")
        stopping, decoding = parameters.stopping, parameters.decoding
        is_scored = self._has_logprobs or self._has_ranks or self._top_tokens > 0
        if is_scored and not (self._lists_output or self._lists_input):
            problem = (
                "has logprobs, ranks or top_n_tokens, which need generated_tokens or input_tokens"
            )
            raise InvalidRequestError("response", problem)
        sampling = parameters.sampling
        if parameters.method == fmaas.GREEDY:
            sampling = fmaas.SamplingParameters(temperature=0)
        has_boost = decoding.HasField("length_penalty")
        has_choice = stopping.HasField("include_stop_sequence")
        return GenerationRequest(
            prompts=texts,
            truncate=min(parameters.truncate_input_tokens, self._longest_input) or None,
            max_new_tokens=self._max_new_tokens,
            clamps_to_context=True,
            min_new_tokens=stopping.min_new_tokens,
            temperature=sampling.temperature if sampling.HasField("temperature") else 1,
            top_k=sampling.top_k or None,
            top_p=sampling.top_p or None,
            typical_p=sampling.typical_p or None,
            # Some clients keep the seed that they are told in a double.
            seed=sampling.seed if sampling.HasField("seed") else secrets.randbits(32),
            repetition_penalty=decoding.repetition_penalty or None,
            end_boost=decoding.length_penalty.decay_factor if has_boost else None,
            end_boost_start=decoding.length_penalty.start_index,
            constraint=_constraint(decoding),
            stop=stopping.stop_sequences[:],
            include_stop=stopping.include_stop_sequence
            if has_choice
            else config.includes_stop_sequences,
            logprobs=pb.LOGPROBS_RAW if is_scored and self._lists_output else pb.LOGPROBS_NONE,
            top_tokens=self._top_tokens,
            scores_prompt=is_scored and self._lists_input,
            echoes=self._echoes,
        )


def _constraint(decoding: fmaas.DecodingParameters) -> Constraint | None:
    match decoding.WhichOneof("guided"):
        case "format" if decoding.format == decoding.JSON:
            return constraint.any_object("format")
        case "format" if decoding.format != decoding.TEXT:
            raise InvalidRequestError("format", "must be TEXT or JSON")
        case "json_schema":
            return constraint.from_schema("json_schema", decoding.json_schema)
        case "regex":
            return constraint.from_regex("regex", decoding.regex)
        case "choice":
            if len(decoding.choice.choices) < 2:
                raise InvalidRequestError("choice", "needs at least two choices")
            return constraint.from_choices("choice", decoding.choice.choices[:])
        case "grammar":
            return constraint.from_grammar("grammar", decoding.grammar)
    return None


def tokenize(model: Model, message: fmaas.BatchedTokenizeRequest) -> bytes:
    _check_envelope(model, message)
    reply, listed = fmaas.BatchedTokenizeResponse(), 0
    for request in message.requests:
        spans = model.tokenizer.spans(request.text, add_special_tokens=True)
        kept = model.prompts.kept(spans.ids, message.truncate_input_tokens or len(spans.ids))
        response = reply.responses.add(token_count=len(kept))
        listed += len(kept) * (message.return_tokens or message.return_offsets)
        if listed > MAX_DETAILED_TOKENS:
            problem = (
                f"have more than {MAX_DETAILED_TOKENS} tokens, which is the most that are listed"
            )
            raise InvalidRequestError("requests", problem)
        for index in kept if message.return_tokens else ():
            response.tokens.append(model.tokenizer.piece(spans.ids[index]))
        for index in kept if message.return_offsets else ():
            if spans.stops[index]:  # a token that the tokenizer added has no place in the text
                response.offsets.add(start=spans.starts[index], end=spans.stops[index])
    return reply.SerializeToString()


def _check_envelope(model: Model, message: Generate | fmaas.BatchedTokenizeRequest) -> None:
    for name in "prefix_id", "adapter_id":
        if getattr(message, name):
            raise InvalidRequestError(name, "is not supported")
    limit = model.limits.caps.max_client_batch_size
    if (count := len(getattr(message, "requests", ()))) > limit:
        raise InvalidRequestError("requests", f"takes at most {limit} entries. Given: {count}")
