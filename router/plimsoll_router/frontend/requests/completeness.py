"""What a stop left of a constrained output, in the form in which a grammar can check it."""

import asyncio
from array import array
from dataclasses import dataclass
from typing import NamedTuple

from plimsoll_router.frontend.text.decoder import TextOptions, TextStream, continues_character
from plimsoll_router.frontend.text.tokenizer import Tokenizer
from plimsoll_router.messages import FinishReason

# Many long outputs can stop in one step, so the event loop gets a turn after this many tokens.
_TOKENS_PER_TURN = 512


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

    def may_be_incomplete(self, tokens: "array[int]", finish: FinishReason | None) -> bool:
        """Whether a stop may have ended the sequence before its grammar was complete."""
        if finish is not FinishReason.END_TOKEN:
            return finish is FinishReason.STOP_STRING
        # A stop string in a long run of byte tokens is found only when the run ends.
        ends_run = len(tokens) > 1 and tokens[-2] in self.tokenizer.byte_values
        return ends_run or tokens[-1] not in self.closing_tokens

    async def kept(self, tokens: "array[int]", finish: FinishReason | None) -> KeptOutput:
        is_last_shown = self.options.include_stop and tokens[-1] not in self.closing_tokens
        if finish is FinishReason.END_TOKEN and not is_last_shown:
            tokens = tokens[:-1]
        stream, size = TextStream(self.tokenizer, self.options), 0
        for index, token in enumerate(tokens):
            if index % _TOKENS_PER_TURN == 0:
                await asyncio.sleep(0)
            size += len(stream.push(token).encode())
        return await self._cut(tokens, size + len(stream.finish().encode()), stream)

    async def _cut(self, tokens: "array[int]", size: int, stream: TextStream) -> KeptOutput:
        """The whole tokens in the first `size` bytes of the text, and the text after them."""
        removed = "" if self.options.include_stop else stream.stop_found or ""
        count, rest = 0, b""
        for index, token in enumerate(tokens):
            if index and index % _TOKENS_PER_TURN == 0:
                await asyncio.sleep(0)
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
