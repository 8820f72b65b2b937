"""Tokenizes a rendered chat, so that only the template can write control tokens.

A control token in a client's text is tokenized as ordinary text. Nearly all prompts have none,
and get the ids of the checkpoint's tokenizer with no further work.
"""

import secrets
from bisect import bisect_right
from collections.abc import Collection, Sequence
from itertools import compress, count, islice, zip_longest

import tokenizers

from plimsoll_router.frontend.text.template import Rendered
from plimsoll_router.frontend.text.tokenizer import Tokenizer, TokenSpans

_PRIVATE_USE = range(0xF0000, 0xFFFFE)


class ChatTokenizer:
    def __init__(self, tokenizer: Tokenizer, control_tokens: Collection[str]) -> None:
        self._tokenizer = tokenizer
        own = tokenizer.pipeline
        added = own.get_added_tokens_decoder()
        controls = {id_: token for id_, token in added.items() if token.content in control_tokens}
        self._control_ids = frozenset(controls)
        # Counting control tokens reveals a client's only if each of the template's always matches.
        # A single-word or normalized token may not, depending on the text next to it.
        self._can_count = not any(
            token.single_word or (token.normalized and own.normalizer is not None)
            for token in controls.values()
        )

        # A second tokenizer knows the control tokens only by secret names, which are as long as
        # the real ones so that offsets hold. It shares the first one's vocabulary in memory.
        self._aliases = {token.content: _secret(len(token.content)) for token in controls.values()}
        renamed = {
            id_: tokenizers.AddedToken(
                self._aliases[token.content],
                lstrip=token.lstrip,
                rstrip=token.rstrip,
                normalized=False,
            )
            for id_, token in controls.items()
        }
        self._aliased = aliased = tokenizers.Tokenizer(own.model)
        for stage in "normalizer", "pre_tokenizer", "post_processor":
            setattr(aliased, stage, getattr(own, stage))
        aliased.add_tokens(list((added | renamed).values()))
        self._real_ids = {
            aliased.token_to_id(token.content): id_ for id_, token in (added | renamed).items()
        }

    def encode(self, chat: Rendered) -> list[int]:
        if not self._can_count:
            return self.spans(chat).ids.tolist()
        ids = self._tokenizer.encode(chat.text)
        if sum(map(self._control_ids.__contains__, ids)) == len(chat.starts):
            return ids
        return self._spans_by_aliases(chat).ids.tolist()

    def spans(self, chat: Rendered) -> TokenSpans:
        spans = self._tokenizer.spans(chat.text, add_special_tokens=False)
        if self._has_exactly_the_templates_tokens(chat, spans):
            return spans
        del spans
        return self._spans_by_aliases(chat)

    def tokens_before(self, chat: Rendered, ids: Sequence[int], offset: int) -> int:
        """About how many of the chat's `ids` come before a character.

        Only the text from the last control token to that character is tokenized again.
        """
        passed, tokens, start = bisect_right(chat.stops, offset), 0, 0
        if passed:
            controls = compress(count(1), map(self._control_ids.__contains__, ids))
            tokens, start = next(islice(controls, passed - 1, None), 0), chat.stops[passed - 1]
        return tokens + len(self.encode(chat.cut(start, offset)))

    def _spans_by_aliases(self, chat: Rendered) -> TokenSpans:
        def real_ids(token: int, start: int, stop: int) -> list[int]:
            if token in self._control_ids and token not in self._real_ids:
                return self._spell_out(token, chat.text[start:stop])
            return [self._real_ids.get(token, token)]

        return self._tokenizer.encode_in_pieces(self._aliased, self._with_aliases(chat), real_ids)

    def _has_exactly_the_templates_tokens(self, chat: Rendered, spans: TokenSpans) -> bool:
        """Offsets only need to overlap, since a token's may include the whitespace around it."""
        indexes = (index for index, token in enumerate(spans.ids) if token in self._control_ids)
        found = ((spans.starts[index], spans.stops[index]) for index in indexes)
        written = zip(chat.starts, chat.stops, strict=True)
        return all(
            ours and theirs and ours[0] < theirs[1] and theirs[0] < ours[1]
            for ours, theirs in zip_longest(found, written)
        )

    def _with_aliases(self, chat: Rendered) -> str:
        text, parts, at = chat.text, list[str](), 0
        for start, stop in zip(chat.starts, chat.stops, strict=True):
            parts += text[at:start], self._aliases[text[start:stop]]
            at = stop
        return "".join([*parts, text[at:]])

    def _spell_out(self, token: int, text: str) -> list[int]:
        """A vocabulary can hold a control token as an ordinary piece too, as Unigram's do."""
        own, piece = self._tokenizer.pipeline, self._tokenizer.piece(token)
        if piece not in (own.normalizer.normalize_str(text) if own.normalizer else text):
            return [token]  # it is <unk>, for text that the vocabulary lacks
        return [each.id for character in piece for each in own.model.tokenize(character)]


def _secret(length: int) -> str:
    return "".join(chr(secrets.choice(_PRIVATE_USE)) for _ in range(length))
