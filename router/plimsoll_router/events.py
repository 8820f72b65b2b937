"""The one stream of events. It is read from a sequence's arrays, so it can be read many times.

A unary reply is the same events, joined.
"""

import codecs
from collections.abc import Iterator
from typing import NamedTuple

from plimsoll_router.request import AcceptedRequest
from plimsoll_router.scheduling.sequence import Finish, ScoreLog, Sequence
from plimsoll_router.text.decoder import TextOptions, TextStream
from plimsoll_router.text.tokenizer import Tokenizer

# JSON has no infinity. This is the figure that OpenAI's API gives for "impossible".
LOWEST_LOGPROB = -9999.0
_ECHO_PIECE_BYTES = 2048
_TEXTS_AT_ONCE = 16


class Score(NamedTuple):
    logprob: float
    rank: int
    top: list[tuple[int, float]]  # the likeliest tokens that were possible at all


class Event(NamedTuple):
    """One token and the text it adds. A sequence that ends without a token has one with None."""

    token: int | None
    text: str
    score: Score | None
    finish: Finish | None


class Reader:
    """A place in one sequence's events."""

    __slots__ = ("_is_done", "count", "sequence", "text")

    def __init__(self, sequence: Sequence, request: AcceptedRequest, tokenizer: Tokenizer) -> None:
        self.sequence = sequence
        self.count = 0  # tokens read
        self.text = TextStream(tokenizer, request.text)
        self._is_done = False

    def read_texts(self) -> list[str]:
        """Only the texts of the next few events, and never that of the last."""
        start, sequence = self.count, self.sequence
        stop = start + _TEXTS_AT_ONCE
        if sequence.finish is not None:
            stop = min(stop, len(sequence.output) - 1)
        tokens = sequence.output[start:stop]
        self.count += len(tokens)
        return self.text.push_all(tokens)

    @property
    def unread(self) -> int:
        return len(self.sequence.output) - self.count

    def read(self) -> Iterator[Event]:
        """The events that have not been read yet."""
        sequence, output = self.sequence, self.sequence.output
        while self.count < len(output):
            token, score = output[self.count], _score(sequence.scores, self.count)
            self.count += 1
            finish = sequence.finish if self.count == len(output) else None
            text = "" if finish is Finish.END_TOKEN else self.text.push(token)
            if finish is not None:
                self._is_done = True
                text += self.text.finish()
            yield Event(token, text, score, finish)
        if sequence.finish is not None and not self._is_done:
            self._is_done = True
            yield Event(None, self.text.finish(), None, sequence.finish)


class Transcript:
    """Ways to read a call's sequences from their start."""

    def __init__(self, request: AcceptedRequest, tokenizer: Tokenizer) -> None:
        self.request = request
        self.tokenizer = tokenizer

    def reader(self, sequence: Sequence) -> Reader:
        return Reader(sequence, self.request, self.tokenizer)

    def tokens(self, sequence: Sequence) -> Iterator[Event]:
        return (event for event in self.reader(sequence).read() if event.token is not None)

    def text(self, sequence: Sequence) -> Iterator[str]:
        return (event.text for event in self.reader(sequence).read())

    def prompt_tokens(self, sequence: Sequence) -> Iterator[Event]:
        """The first has no score: nothing predicted it."""
        options = TextOptions(skip_special_tokens=False, is_continuation=False)
        stream = TextStream(self.tokenizer, options)
        for index, token in enumerate(sequence.prompt):
            text = stream.push(token)
            if index == len(sequence.prompt) - 1:
                text += stream.finish()
            yield Event(token, text, _score(sequence.prompt_scores, index - 1), None)

    def prompt_text(self, sequence: Sequence) -> Iterator[str]:
        echo = self.request.echoes[sequence.index // self.request.work.choices]
        if echo is None:
            return (event.text for event in self.prompt_tokens(sequence))
        starts = range(0, len(echo), _ECHO_PIECE_BYTES)
        return codecs.iterdecode((echo[at : at + _ECHO_PIECE_BYTES] for at in starts), "utf-8")


def _score(log: ScoreLog | None, index: int) -> Score | None:
    if log is None or not 0 <= index < len(log.logprobs):
        return None
    width = len(log.top_ids) // len(log.logprobs)
    part = slice(index * width, (index + 1) * width)
    top = zip(log.top_ids[part], log.top_logprobs[part], strict=True)
    possible = [(token, logprob) for token, logprob in top if logprob > LOWEST_LOGPROB]
    return Score(max(LOWEST_LOGPROB, log.logprobs[index]), log.ranks[index], possible)
