"""What a stop left of a constrained output, in the form in which a grammar can check it."""

from array import array
from dataclasses import dataclass
from typing import NamedTuple

from plimsoll_router.frontend.text.decoder import TextOptions, TextStream, continues_character
from plimsoll_router.frontend.text.tokenizer import Tokenizer
from plimsoll_router.messages import FinishReason


class KeptOutput(NamedTuple):
    """What the client gets of an output that a stop ended: whole tokens, then part of the next."""

    tokens: "array[int]"
    text: str


@dataclass(frozen=True)
class OutputCutter:
    tokenizer: Tokenizer
    options: TextOptions
    # The model's special end tokens. A mask allows them only once the output is complete.
    closing_tokens: frozenset[int]

    def kept(self, tokens: "array[int]", finish: FinishReason) -> KeptOutput | None:
        """None if the way that the sequence ended leaves nothing to check."""
        if finish is FinishReason.END_TOKEN:
            # A stop string in a long run of byte tokens is found only when the run ends.
            ends_run = len(tokens) > 1 and tokens[-2] in self.tokenizer.byte_values
            is_closed = tokens[-1] in self.closing_tokens
            if is_closed and not ends_run:
                return None
            tokens = tokens if self.options.include_stop and not is_closed else tokens[:-1]
        elif finish is not FinishReason.STOP_STRING:
            return None
        stream = TextStream(self.tokenizer, self.options)
        size = sum(len(stream.push(token).encode()) for token in tokens)
        return self._cut(tokens, size + len(stream.finish().encode()), stream)

    def _cut(self, tokens: "array[int]", size: int, stream: TextStream) -> KeptOutput:
        """The whole tokens in the first `size` bytes of the text, and the text after them."""
        removed = "" if self.options.include_stop else stream.stop_found or ""
        count, rest = 0, b""
        for index, token in enumerate(tokens):
            raw = self.tokenizer.token_bytes(token)
            if not continues_character(raw):
                count, rest = index, b""
            if stream.hides(token):
                if size == 0 and removed.startswith(raw.decode()):
                    break
                continue
            rest += raw[:size]
            size -= len(raw)
            if size < 0:
                break
        else:
            count, rest = len(tokens), b""
        return KeptOutput(tokens[:count], rest.decode(errors="replace"))
