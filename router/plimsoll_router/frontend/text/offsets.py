"""Where each token starts in a text, in characters. Parts of one character share its position."""

import codecs
from array import array
from collections.abc import Sequence
from dataclasses import replace

from plimsoll_router.frontend.text.decoder import TextOptions, TextStream
from plimsoll_router.frontend.text.stops import REPLACEMENT
from plimsoll_router.frontend.text.tokenizer import Tokenizer


class DecodedOffsets:
    """Positions in the text that the tokens decode to, whatever a stop string holds back."""

    __slots__ = ("_decoded", "_position", "_stream", "_tokenizer", "_utf8")

    def __init__(self, tokenizer: Tokenizer, options: TextOptions, start: int = 0) -> None:
        self._tokenizer = tokenizer
        self._stream = TextStream(tokenizer, replace(options, stop=()))
        self._decoded = start  # characters that the stream has given out
        # The stream holds bytes back until a whole token follows. Meanwhile, this counts them.
        self._utf8 = codecs.getincrementaldecoder("utf-8")("replace")
        self._position = start

    def push(self, token: int) -> int:
        self._decoded += len(self._stream.push(token))
        text, position = self._tokenizer.token_text(token), self._position
        if self._stream.hides(token) or not text:
            return position
        if REPLACEMENT not in text and token not in self._tokenizer.byte_values:
            self._utf8.reset()
            self._position = max(position, self._decoded)
            return max(position, self._decoded - len(text))
        raw = self._tokenizer.token_bytes(token)
        position += len(self._utf8.decode(raw[:1]))
        unfinished, _ = self._utf8.getstate()
        self._position = position + len(self._utf8.decode(raw[1:]))
        return position if unfinished else position - 1


def prompt_offsets(
    tokenizer: Tokenizer,
    text: str,
    tokens: Sequence[int],
    add_special_tokens: bool,
    keeps_start: bool,
) -> "array[int]":
    """Positions in the client's own text, of the tokens that truncation kept.

    Decoding the tokens would give wrong positions: a tokenizer adds tokens and normalizes text.
    """
    spans = tokenizer.spans(text, add_special_tokens)
    offsets, covered = array("i"), 0
    for start, stop in zip(spans.starts, spans.stops, strict=True):
        # Some tokenizers leave a word's leading space out of its span. An added BOS has no span.
        offsets.append(min(start, covered) if stop else covered)
        covered = max(covered, stop)
    # Truncation keeps some tokens from the start, such as a BOS, and the others from the end.
    count = min(len(tokens), len(spans.ids))
    if keeps_start:
        head = next((i for i in range(count) if tokens[i] != spans.ids[i]), count)
    else:
        head = count - next((i for i in range(count) if tokens[~i] != spans.ids[~i]), count)
    kept = offsets[:head] + offsets[len(offsets) - (count - head) :]
    return kept + array("i", [len(text)] * (len(tokens) - count))
