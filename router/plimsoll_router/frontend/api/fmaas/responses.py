"""From a sequence's events to serialized GenerationResponse messages.

Protobuf merges messages that are laid end to end. So a long one is built in small pieces, and is
never in memory as objects, which take several times the size of its bytes.
"""

from collections.abc import Iterator
from itertools import islice

from plimsoll_proto import generation_pb2 as fmaas
from plimsoll_proto.sizes import KIB
from plimsoll_router.frontend.requests import events
from plimsoll_router.frontend.requests.events import Event, EventReader
from plimsoll_router.frontend.requests.outputs import SequenceOutput
from plimsoll_router.frontend.requests.request import AcceptedRequest
from plimsoll_router.frontend.text.token_names import name_by_id
from plimsoll_router.frontend.text.tokenizer import Tokenizer
from plimsoll_router.messages import FinishReason

_STOP_REASONS = {
    None: fmaas.NOT_FINISHED,
    FinishReason.LENGTH: fmaas.MAX_TOKENS,
    FinishReason.END_TOKEN: fmaas.EOS_TOKEN,
    FinishReason.STOP_STRING: fmaas.STOP_SEQUENCE,
    FinishReason.TIME_LIMIT: fmaas.TIME_LIMIT,
    FinishReason.CANCELLED: fmaas.CANCELLED,
    FinishReason.ERROR: fmaas.ERROR,
}
_ENTRIES_PER_PIECE = 512
# Above the mean of common vocabularies. Their longest tokens have hundreds of bytes, and allowing
# for those would refuse most batches.
_TOKEN_TEXT_BYTES = 8
# The tags, lengths and logprob of one listed token, and the fields of a whole response.
_ENTRY_BYTES, _RESPONSE_BYTES = 9, 256
_ECHO_PIECE_BYTES = 64 * KIB


def batch_entry_header(length: int) -> bytes:
    """The prefix of one response in a batch."""
    return _field_header(fmaas.BatchedGenerationResponse.RESPONSES_FIELD_NUMBER, length)


def _field_header(number: int, length: int) -> bytes:
    """The tag of a string or a message, and its length as a varint."""
    header = [number << 3 | 2]
    while length >= 0x80:
        header.append(length & 0x7F | 0x80)
        length >>= 7
    return bytes([*header, length])


def _text(sequence: SequenceOutput, generated: bytes) -> Iterator[bytes]:
    """The field `text`: any echo of the prompt, which may be as large as a body, and the output."""
    echo = events.echo_of(sequence)
    prompt = echo.text if echo else b""
    if length := len(prompt) + len(generated):
        yield _field_header(fmaas.GenerationResponse.TEXT_FIELD_NUMBER, length)
        for start in range(0, len(prompt), _ECHO_PIECE_BYTES):
            yield prompt[start : start + _ECHO_PIECE_BYTES]
        yield generated


class Responses:
    def __init__(
        self, tokenizer: Tokenizer, wanted: fmaas.ResponseOptions, max_new_tokens: int
    ) -> None:
        self._tokenizer, self._max_new_tokens = tokenizer, max_new_tokens
        self._top_tokens = wanted.top_n_tokens
        self._lists_output, self._lists_input = wanted.generated_tokens, wanted.input_tokens
        self._has_logprobs, self._has_ranks = wanted.token_logprobs, wanted.token_ranks

    def expected_bytes(self, request: AcceptedRequest, is_streamed: bool) -> int:
        """The size of the largest message, if every sequence runs to its limit."""
        generated = 0 if is_streamed else sum(prompt.max_new_tokens for prompt in request.prompts)
        listed = self._lists_input * request.prompt_tokens + self._lists_output * generated
        echoed = sum(len(echo.text) for echo in request.echoes if echo)
        return (
            (len(request.prompts) + echoed // _ECHO_PIECE_BYTES) * _RESPONSE_BYTES
            + echoed
            + generated * _TOKEN_TEXT_BYTES
            + listed * (1 + self._top_tokens) * (_ENTRY_BYTES + _TOKEN_TEXT_BYTES)
        )

    def opening(self, sequence: SequenceOutput) -> Iterator[bytes]:
        """The pieces of a stream's first message."""
        yield from self._input_tokens(sequence)
        yield self._about_prompt(sequence).SerializeToString()
        yield from _text(sequence, b"")

    def deltas(self, reader: EventReader) -> Iterator[bytes]:
        """A stream's later messages."""
        for event in reader.read():
            response = fmaas.GenerationResponse(text=event.text)
            self._add(response, reader, event)
            yield response.SerializeToString()

    def whole(self, sequence: SequenceOutput) -> Iterator[bytes]:
        """The pieces of a unary response."""
        yield from self._input_tokens(sequence)
        reader, texts = EventReader(sequence), []
        response = fmaas.GenerationResponse()
        for count, event in enumerate(reader.read(), 1):
            self._add(response, reader, event)
            texts.append(event.text)
            if count % self._tokens_per_piece == 0:
                yield response.SerializeToString()
                response, texts = fmaas.GenerationResponse(), ["".join(texts)]
        response.MergeFrom(self._about_prompt(sequence))
        yield response.SerializeToString()
        yield from _text(sequence, "".join(texts).encode())

    @property
    def _tokens_per_piece(self) -> int:
        return max(1, _ENTRIES_PER_PIECE // (1 + self._top_tokens))

    def _about_prompt(self, sequence: SequenceOutput) -> fmaas.GenerationResponse:
        response = fmaas.GenerationResponse(input_token_count=len(sequence.prompt))
        if sequence.request.params.sampling.temperature:
            response.seed = sequence.seed
        return response

    def _input_tokens(self, sequence: SequenceOutput) -> Iterator[bytes]:
        unlisted = events.prompt_tokens(sequence)
        while self._lists_input and (some := list(islice(unlisted, self._tokens_per_piece))):
            response = fmaas.GenerationResponse()
            for event in some:
                self._describe(response.input_tokens.add(), event)
            yield response.SerializeToString()

    def _add(self, response: fmaas.GenerationResponse, reader: EventReader, event: Event) -> None:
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
