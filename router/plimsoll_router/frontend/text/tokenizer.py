"""The model's tokenizer, run so that no text can make it take much time or memory."""

import json
import re
import threading
from array import array
from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext, suppress
from itertools import accumulate, chain
from pathlib import Path
from typing import Any, NamedTuple

import tokenizers

from plimsoll_router.frontend.text.cancellation import raise_if_cancelled
from plimsoll_router.frontend.text.stops import REPLACEMENT

# The tokenizer takes hundreds of bytes for each token, so long text is measured in pieces first.
_PIECE_CHARACTERS = 4096
# Cutting a text can add tokens at the cut. This is a generous bound on how many.
_TOKENS_PER_CUT = 16
# The tokenizer also takes 85 bytes for each character, so longer text is encoded in pieces.
_ONE_CALL_CHARACTERS = 2**17
# The memory plan has room for one such call at a time.
_LONG_CALL = threading.Lock()
_OVERLAP_CHARACTERS = 512
_MAX_SHIFT = _OVERLAP_CHARACTERS // 4
# The capacity of the library's word cache.
_CACHED_WORDS = 10_000
_WORD_START = re.compile(r"(?<=\S) ")
_BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")

# Byte-level vocabularies write printable bytes as themselves, and the rest as U+0100 onwards.
_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
BYTE_OF = {chr(byte): byte for byte in _PRINTABLE} | {
    chr(0x100 + i): byte for i, byte in enumerate(b for b in range(256) if b not in _PRINTABLE)
}

Translate = Callable[[int, int, int], list[int]]


class TokenSpans(NamedTuple):
    """Offsets are in characters."""

    ids: "array[int]"
    starts: "array[int]"
    stops: "array[int]"


class _Window(NamedTuple):
    """The tokens of a piece and the text around it."""

    ids: list[int]
    starts: list[int]
    stops: list[int]


class Tokenizer:
    def __init__(self, file: Path) -> None:
        self.pipeline = inner = tokenizers.Tokenizer.from_file(str(file))
        inner.no_truncation()
        inner.no_padding()
        self._this_thread = threading.local()
        added = inner.get_added_tokens_decoder()
        # Added tokens that are not special, and so appear in the output's text, such as <think>.
        self.marks = {
            token.content: id_
            for id_, token in added.items()
            if not token.special and token.content.startswith("<") and token.content.endswith(">")
        }
        self.special_ids = frozenset(id_ for id_, token in added.items() if token.special)
        steps = _decoder_steps(inner)
        has_bytes = any(step.get("type") == "ByteFallback" for step in steps)
        found = ((inner.token_to_id(f"<0x{byte:02X}>"), byte) for byte in range(256 * has_bytes))
        self.byte_values: dict[int, int] = {id_: byte for id_, byte in found if id_ is not None}
        # What the tokenizer puts around a text, such as BOS.
        self.leading_ids, self.trailing_ids = ids_around_text(inner)
        # Some decoders drop the space before the first word, so tokens are decoded after this one.
        self.anchor = self.encode("a")[-1:]
        self.anchor_length = len(self.decode(self.anchor))
        # Whether a token decodes to the same text whatever complete characters come before it.
        self.is_context_free = (
            all(map(_is_context_free, steps))
            and self.anchor_length > 0
            and self.anchor[0] not in self.byte_values
        )
        # By id, the texts of the tokens that are whole characters and not special. Else None.
        self.plain_texts = list(map(self._plain_text, range(inner.get_vocab_size())))
        # In bytes.
        self.longest_token = max(len((text or REPLACEMENT).encode()) for text in self.plain_texts)

    def encode(self, text: str) -> list[int]:
        """Without `leading_ids` and `trailing_ids`."""
        if len(text) > _ONE_CALL_CHARACTERS:
            return self.encode_in_pieces(self.pipeline, text).ids.tolist()
        with _LONG_CALL if len(text) > 2 * _PIECE_CHARACTERS else nullcontext():
            self._before_encoding()
            # Unlike the library's `encode`, this releases the GIL, and keeps no offsets.
            ids: list[int] = self.pipeline.encode_batch_fast([text], add_special_tokens=False)[
                0
            ].ids
        return ids

    def encode_in_pieces(
        self, pipeline: tokenizers.Tokenizer, text: str, translate: Translate | None = None
    ) -> TokenSpans:
        """Tokenizes text of any length in little memory. `pipeline` must share this one's model.

        Each piece is tokenized with the text around it, starting at a token boundary, and so gets
        the tokens that it has in the whole. `translate` replaces a token, given with its offsets.
        """
        spans = TokenSpans(array("i"), array("i"), array("i"))
        next_start = None  # of the token that follows those in `spans`, by the previous piece
        for start, stop in _pieces(text):
            before = max(0, start - _OVERLAP_CHARACTERS)
            if (boundary := bisect_left(spans.starts, before)) < len(spans.starts):
                before = spans.starts[boundary]
            window = self._encode_range(pipeline, text, before, stop + _OVERLAP_CHARACTERS)
            if spans.starts and next_start is not None and next_start not in window.starts:
                before += self._shift(pipeline, text, before, range(spans.starts[-1], next_start))
                window = self._encode_range(pipeline, text, before, stop + _OVERLAP_CHARACTERS)
            # Keep the tokens that start in this piece.
            first = bisect_left(window.starts, start)
            end = len(window.ids) if stop == len(text) else bisect_left(window.starts, stop)
            next_start = window.starts[end] if end < len(window.ids) else None
            ids, starts, stops = (column[first:end] for column in window)
            if translate is not None:
                replaced = list(map(translate, ids, starts, stops))
                ids = list(chain.from_iterable(replaced))
                starts = [at for at, each in zip(starts, replaced, strict=True) for _ in each]
                stops = [at for at, each in zip(stops, replaced, strict=True) for _ in each]
            spans.ids.fromlist(ids)
            spans.starts.fromlist(starts)
            spans.stops.fromlist(stops)
        return spans

    def is_surely_over(self, text: str, limit: int) -> bool:
        """Whether the text has over `limit` tokens. It stops tokenizing soon after the limit."""
        if len(text) <= _PIECE_CHARACTERS:
            return False
        counts = (self._count(text[start:stop]) for start, stop in _pieces(text))
        return any(at_least > limit for at_least in accumulate(counts))

    def window(self, text: str, count: int, at_start: bool) -> tuple[int, int]:
        """The range of the text that holds its last (or first) `count` tokens, and a few more."""
        pieces, at_least = list(_pieces(text)), 0
        for start, stop in pieces[:-1] if at_start else pieces[:0:-1]:
            at_least += self._count(text[start:stop])
            if at_least > count + _TOKENS_PER_CUT:
                return (0, stop) if at_start else (start, len(text))
        return 0, len(text)

    def spans(self, text: str, add_special_tokens: bool) -> TokenSpans:
        spans = self.encode_in_pieces(self.pipeline, text)
        return self.add_special_tokens(spans) if add_special_tokens else spans

    def add_special_tokens(self, spans: TokenSpans) -> TokenSpans:
        """In place. They have no place in the text, so their offsets are 0."""
        spans.ids[:0] = array("i", self.leading_ids)
        spans.ids.extend(self.trailing_ids)
        for offsets in spans.starts, spans.stops:
            offsets[:0] = array("i", [0] * len(self.leading_ids))
            offsets.extend([0] * len(self.trailing_ids))
        return spans

    def piece(self, token: int) -> str:
        """The token's string in the vocabulary."""
        return self.pipeline.id_to_token(token) or ""

    def decode(self, ids: Sequence[int]) -> str:
        text: str = self.pipeline.decode(ids, skip_special_tokens=False)
        return text

    def knows(self, token: int) -> bool:
        """A model's vocabulary may be padded beyond its tokenizer's."""
        return self.pipeline.id_to_token(token) is not None

    def token_text(self, token: int) -> str:
        text = self.plain_texts[token] if token < len(self.plain_texts) else None
        return self._decode_one(token) if text is None else text

    def token_bytes(self, token: int) -> bytes:
        """Exact even for a token that is only part of a character."""
        text = self.token_text(token)
        if "\ufffd" in text:
            piece = self.piece(token)
            if match := _BYTE_TOKEN.fullmatch(piece):
                return bytes.fromhex(match[1])
            if all(character in BYTE_OF for character in piece):
                return bytes(BYTE_OF[character] for character in piece)
        return text.encode()

    def _encode_range(
        self, pipeline: tokenizers.Tokenizer, text: str, start: int, stop: int
    ) -> _Window:
        self._before_encoding()
        (encoding,) = pipeline.encode_batch([text[start:stop]], add_special_tokens=False)
        offsets = encoding.offsets
        starts, stops = [start + at for at, _ in offsets], [start + at for _, at in offsets]
        return _Window(encoding.ids, starts, stops)

    def _shift(self, pipeline: tokenizers.Tokenizer, text: str, start: int, last: range) -> int:
        """How much later to start, so that the tokens go on where the `last` kept one ends.

        Many tokenizers put a space before their input. In a long run of one character that moves
        every token, and the two sides of a cut would then repeat or lose characters.
        """
        stop = last.stop + _OVERLAP_CHARACTERS
        for shift in range(1, min(len(last), _MAX_SHIFT)):
            if last.stop in self._encode_range(pipeline, text, start + shift, stop).starts:
                return shift
        return 0

    def _before_encoding(self) -> None:
        raise_if_cancelled()
        # Since version 0.23, BPE has one cache for each thread.
        if not hasattr(self._this_thread, "has_filled_cache"):
            self._this_thread.has_filled_cache = True
            _fill_word_cache(self.pipeline.model)

    def _decode_one(self, token: int) -> str:
        return self.decode([*self.anchor, token])[self.anchor_length :]

    def _plain_text(self, token: int) -> str | None:
        if token in self.special_ids or token in self.byte_values:
            return None
        text = self._decode_one(token)
        return None if "\ufffd" in text else text

    def _count(self, piece: str) -> int:
        return max(0, len(self.encode(piece)) - _TOKENS_PER_CUT)


def ids_around_text(pipeline: tokenizers.Tokenizer) -> tuple[list[int], list[int]]:
    """The special tokens that the tokenizer puts before any text, and after it."""
    encoding = pipeline.encode("a")
    own = [index for index, owner in enumerate(encoding.sequence_ids) if owner is not None]
    return (encoding.ids[: own[0]], encoding.ids[own[-1] + 1 :]) if own else (encoding.ids, [])


def _fill_word_cache(model: tokenizers.models.Model) -> None:
    """The library caches the first words that it sees, and never evicts one.

    Long words from clients would make that 70 MiB for each thread with BPE, and 120 MiB with
    Unigram. Short ones take 1 to 4 MiB. A loaded model has no public setting for the cache, and
    building a second model without one leaves more memory in use than this does.
    """
    with suppress(Exception):  # a vocabulary without digits and <unk> raises a plain Exception
        for number in range(_CACHED_WORDS):
            model.tokenize(f"{number}x")


def _decoder_steps(pipeline: tokenizers.Tokenizer) -> list[dict[str, Any]]:
    """As tokenizer.json describes them. An empty model saves serializing the vocabulary."""
    if pipeline.decoder is None:
        return [{}]
    holder = tokenizers.Tokenizer(tokenizers.models.BPE())
    holder.decoder = pipeline.decoder
    decoder = json.loads(holder.to_str())["decoder"]
    steps: list[dict[str, Any]] = decoder.get("decoders", [decoder])
    return steps


def _is_context_free(step: dict[str, Any]) -> bool:
    match step:
        case {"type": "ByteLevel" | "ByteFallback" | "Fuse" | "Metaspace"}:
            return True
        case {"type": "Replace", "pattern": {"String": text}}:
            return len(text) == 1
        case {"type": "Strip", "stop": 0}:
            return True
    return False


def _pieces(text: str) -> Iterator[tuple[int, int]]:
    """Cuts before a nearby word if there is one, as pre-tokenizers do."""
    start = 0
    for near in chain(range(_PIECE_CHARACTERS, len(text), _PIECE_CHARACTERS), [len(text)]):
        word = _WORD_START.search(text, near, near + _PIECE_CHARACTERS // 2)
        stop = word.start() if word else near
        yield start, stop
        start = stop
