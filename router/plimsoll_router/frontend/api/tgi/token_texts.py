"""The `text` of each token in TGI's responses: the characters that this token completes."""

import codecs

from plimsoll_router.frontend.requests.events import Event
from plimsoll_router.frontend.text.tokenizer import Tokenizer


class TokenTexts:
    """Reads one sequence's events in order.

    An event has the text of a run of byte-fallback tokens only once the run has ended. TGI gives
    each character with its last byte, and a special token has only its own spelling.
    """

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._run = codecs.getincrementaldecoder("utf-8")("replace")
        self._given_early = 0

    def text(self, event: Event) -> str:
        assert event.token is not None
        text, byte = event.text[self._given_early :], self._tokenizer.byte_values.get(event.token)
        if event.text:
            self._run.reset()
            self._given_early = 0
        elif byte is not None:
            text = self._run.decode(bytes([byte]))
            self._given_early += len(text)
        is_special = event.token in self._tokenizer.special_ids
        return self._tokenizer.token_text(event.token) if is_special else text
