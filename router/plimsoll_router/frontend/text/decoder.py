"""The incremental detokenizer. Joined, its pieces equal one decode of the whole sequence."""

from dataclasses import dataclass

from plimsoll_router.frontend.text.stops import REPLACEMENT, StopFinder
from plimsoll_router.frontend.text.tokenizer import Tokenizer

# Enough tokens to hold the start of any unfinished character.
_CONTEXT = 4
# Searching a run of byte tokens for a stop decodes all of it, so only short runs are searched.
_SHORT_RUN = 64


@dataclass(frozen=True)
class TextOptions:
    stop: tuple[str, ...] = ()
    include_stop: bool = False
    # Stop strings are not looked for in this many first tokens.
    min_tokens: int = 0
    skip_special_tokens: bool = True
    # Special tokens that are shown even so, such as the tags around a tool call.
    shown_tokens: frozenset[int] = frozenset()
    # Whether the text carries on from a prompt, and so keeps a leading space.
    is_continuation: bool = True


class _Decoder:
    """Decodes a short window of recent tokens, and returns the text that can no longer change."""

    __slots__ = ("_given", "_is_settled", "_tokenizer", "_window", "run")

    def __init__(self, tokenizer: Tokenizer, options: TextOptions) -> None:
        self.run = bytearray()  # of the byte tokens at the end
        self._tokenizer = tokenizer
        self._window: list[int] = []
        self._given = 0
        # With nothing held back, most tokens need no window: their text can be looked up.
        self._is_settled = False
        if options.is_continuation:
            self._settle()

    def push(self, token: int) -> str:
        tokenizer = self._tokenizer
        if token in tokenizer.byte_values:
            # One bad byte turns its whole run into replacement characters, so the run has to end.
            self.run.append(tokenizer.byte_values[token])
            if len(self.run) <= _SHORT_RUN:
                self._window.append(token)
            self._is_settled = False
            return ""
        if self._is_settled and REPLACEMENT not in (text := tokenizer.token_text(token)):
            return text
        if not tokenizer.knows(token):
            return ""
        long_run = self._end_long_run() if len(self.run) > _SHORT_RUN else ""
        self.run.clear()
        self._window.append(token)
        text = tokenizer.decode(self._window)
        unsettled = text.endswith(REPLACEMENT)
        settled = text[self._given : len(text) - unsettled]
        if text and not unsettled and tokenizer.is_context_free:
            self._settle()
        else:
            if len(self._window) > 2 * _CONTEXT:
                del self._window[:-_CONTEXT]
                text = tokenizer.decode(self._window)
            self._given, self._is_settled = len(text) - unsettled, False
        return long_run + settled

    def rest(self) -> str:
        """The text that is held back, decoded as if the sequence ended here. Ends a long run."""
        if len(self.run) > _SHORT_RUN:
            return self._end_long_run()
        return self._tokenizer.decode(self._window)[self._given :]

    def _settle(self) -> None:
        tokenizer = self._tokenizer
        self._window, self._given = list(tokenizer.anchor), tokenizer.anchor_length
        self._is_settled = tokenizer.is_context_free

    def _end_long_run(self) -> str:
        """The tokenizer takes 100 bytes for each token, so it sees only the first character."""
        try:
            text = self.run.decode()
            first, others = len(text[0].encode()), text[1:]
        except UnicodeDecodeError:
            first, others = 0, REPLACEMENT * len(self.run)
        self.run.clear()
        del self._window[first - _SHORT_RUN :]
        start = self.rest()
        self._settle()
        return start + others


class TextStream:
    """One sequence's text, cut at the first stop string to be completed."""

    __slots__ = ("_decoder", "_finder", "_options", "_skipped", "_tokenizer", "_tokens")

    def __init__(self, tokenizer: Tokenizer, options: TextOptions) -> None:
        self._tokenizer, self._options = tokenizer, options
        self._decoder = _Decoder(tokenizer, options)
        self._finder = StopFinder(options.stop, options.include_stop) if options.stop else None
        self._skipped = tokenizer.special_ids if options.skip_special_tokens else frozenset()
        self._tokens = 0

    @property
    def stop_found(self) -> str | None:
        return self._finder.found if self._finder else None

    def hides(self, token: int) -> bool:
        return token in self._skipped and token not in self._options.shown_tokens

    def push(self, token: int) -> str:
        """The text that this token makes final."""
        decoder, finder = self._decoder, self._finder
        is_hidden = token in self._skipped and self.hides(token)  # most tokens skip the call
        text = "" if is_hidden else decoder.push(token)
        if finder is None:
            return text
        self._tokens += 1
        pending = ""
        if is_hidden:
            # Older sentencepiece tokenizers decode a special token with a space before it.
            spelling = self._tokenizer.token_text(token).lstrip(" ")
            if len(decoder.run) <= _SHORT_RUN:
                pending = decoder.rest()
            elif any(spelling in stop for stop in self._options.stop):
                text = decoder.rest()  # a long run cannot be read without ending it
            else:
                return ""
            finder.add_hidden(spelling, len(text + pending))
        elif 0 < len(decoder.run) <= _SHORT_RUN:
            # A sentencepiece newline is a byte token, and should stop a sequence without delay.
            pending = decoder.rest()
        return finder.feed(text, pending, self._tokens > self._options.min_tokens)

    def hits_stop(self, token: int) -> bool:
        self.push(token)
        return self.stop_found is not None

    def finish(self) -> str:
        """The text that was being held back."""
        finder = self._finder
        if finder is None:
            return self._decoder.rest()
        if finder.found is not None:
            return ""
        may_stop = self._tokens > self._options.min_tokens
        return finder.feed(self._decoder.rest(), "", may_stop) + finder.held_back()


def continues_character(raw: bytes) -> bool:
    """Whether these bytes start in the middle of a UTF-8 character."""
    return b"\x80" <= raw < b"\xc0"
