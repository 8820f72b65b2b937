"""The one stream of events. It is read from a sequence's arrays, so it can be read many times.

A unary response is the same events, joined.
"""

import codecs
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from plimsoll_router.frontend.requests.outputs import SequenceOutput
from plimsoll_router.frontend.requests.request import AcceptedRequest, Echo
from plimsoll_router.frontend.text.decoder import TextOptions, TextStream
from plimsoll_router.frontend.text.offsets import DecodedOffsets
from plimsoll_router.messages import FinishReason, Logprobs

# JSON has no infinity. This is the figure that OpenAI's API gives for "impossible".
LOWEST_LOGPROB = -9999.0
_ECHO_PIECE_BYTES = 2048
_TEXTS_AT_ONCE = 16
_AS_PROMPT = TextOptions(skip_special_tokens=False, is_continuation=False)


class Score(NamedTuple):
    logprob: float
    rank: int
    top: list[tuple[int, float]]  # the likeliest tokens that were possible at all
    listed: Sequence[float]  # see `listed_logprobs`


class Event(NamedTuple):
    """One token and the text it adds. A sequence that ends without a token has one with None."""

    token: int | None
    text: str
    score: Score | None
    finish: FinishReason | None


class EventReader:
    """A position in one sequence's events."""

    __slots__ = ("_is_done", "_shows_end_token", "count", "sequence", "text")

    def __init__(self, sequence: SequenceOutput) -> None:
        request = sequence.request
        self.sequence = sequence
        self.count = 0  # tokens read
        self.text = TextStream(request.tokenizer, request.text)
        self._is_done = False
        self._shows_end_token = request.text.include_stop

    def read_texts(self) -> list[str]:
        """Only the texts of the next few events, and never that of the sequence's last."""
        sequence, start = self.sequence, self.count
        stop = min(start + _TEXTS_AT_ONCE, len(sequence.output) - (sequence.finish is not None))
        self.count = max(start, stop)
        return list(map(self.text.push, sequence.output[start : self.count]))

    def read(self) -> Iterator[Event]:
        """The events that have not been read yet. The last waits until its reason is known."""
        sequence, output = self.sequence, self.sequence.output
        while self.count < len(output):
            finish = sequence.finish if self.count + 1 == len(output) else None
            if finish is not None and sequence.is_incomplete is None:
                return
            token, score = output[self.count], _score(sequence.logprobs, self.count)
            self.count += 1
            is_dropped = finish is FinishReason.END_TOKEN and not self._shows_end_token
            text = "" if is_dropped else self.text.push(token)
            if finish is not None:
                self._is_done = True
                text += self.text.finish()
            yield Event(token, text, score, finish)
        if sequence.finish is not None and not self._is_done:
            self._is_done = True
            yield Event(None, self.text.finish(), None, sequence.finish)


def output_tokens(sequence: SequenceOutput) -> Iterator[Event]:
    return (event for event in EventReader(sequence).read() if event.token is not None)


def output_text(sequence: SequenceOutput) -> Iterator[str]:
    return (event.text for event in EventReader(sequence).read())


def prompt_tokens(sequence: SequenceOutput) -> Iterator[Event]:
    """The prompt's tokens. The first has no logprob, since nothing predicted it."""
    stream = TextStream(sequence.request.tokenizer, _AS_PROMPT)
    for index, token in enumerate(sequence.prompt):
        text = stream.push(token)
        if index == len(sequence.prompt) - 1:
            text += stream.finish()
        yield Event(token, text, _score(sequence.prompt_logprobs, index - 1), None)


def prompt_scores(sequence: SequenceOutput) -> Iterator[tuple[int, Score | None]]:
    """The prompt's token ids with their scores, without decoding them."""
    scores = (_score(sequence.prompt_logprobs, at - 1) for at in range(len(sequence.prompt)))
    return zip(sequence.prompt, scores, strict=True)


def listed_logprobs(
    request: AcceptedRequest, token: int, score: Score
) -> Iterator[tuple[int, float]]:
    """An output token and then the other `logprob_token_ids`, each with its logprob."""
    yield token, score.logprob
    for other, logprob in zip(request.params.sampling.logprob_tokens, score.listed, strict=True):
        if other != token:
            yield other, max(LOWEST_LOGPROB, logprob)


def prompt_text(sequence: SequenceOutput) -> Iterator[str]:
    echo = echo_of(sequence)
    if echo is None:
        return (event.text for event in prompt_tokens(sequence))
    starts = range(0, len(echo.text), _ECHO_PIECE_BYTES)
    return codecs.iterdecode((echo.text[at : at + _ECHO_PIECE_BYTES] for at in starts), "utf-8")


def prompt_text_lengths(request: AcceptedRequest) -> Iterator[int]:
    """The characters in each prompt's `prompt_text`. This decodes the prompts, so it is slow."""
    for prompt, echo in zip(request.prompts, request.echoes, strict=True):
        if echo is None:
            stream = TextStream(request.tokenizer, _AS_PROMPT)
            yield sum(len(stream.push(token)) for token in prompt.tokens) + len(stream.finish())
        else:
            yield len(echo.text.decode())


def prompt_offsets(sequence: SequenceOutput) -> Iterator[int]:
    """Where each of the prompt's tokens starts in `prompt_text`."""
    echo = echo_of(sequence)
    if echo is None:
        return map(DecodedOffsets(sequence.request.tokenizer, _AS_PROMPT).push, sequence.prompt)
    return iter(echo.offsets)


def echo_of(sequence: SequenceOutput) -> Echo | None:
    return sequence.request.echoes[sequence.index // sequence.request.params.n]


def _score(log: Logprobs | None, index: int) -> Score | None:
    if log is None or not 0 <= index < len(log.logprobs):
        return None
    width = len(log.top_ids) // len(log.logprobs)
    part = slice(index * width, (index + 1) * width)
    top = zip(log.top_ids[part], log.top_logprobs[part], strict=True)
    possible = [(token, logprob) for token, logprob in top if logprob > LOWEST_LOGPROB]
    count = len(log.listed) // len(log.logprobs)
    listed = log.listed[index * count : (index + 1) * count]
    return Score(max(LOWEST_LOGPROB, log.logprobs[index]), log.ranks[index], possible, listed)
