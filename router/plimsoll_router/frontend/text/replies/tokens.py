"""The tokens that a reply format uses, and the added tokens that are left for free text."""

from collections.abc import Collection
from itertools import groupby, product

from plimsoll_router.frontend.text.replies.options import ReplyOptions
from plimsoll_router.frontend.text.replies.patterns import PieceKind, spelling, split
from plimsoll_router.frontend.text.replies.syntax import Syntax
from plimsoll_router.frontend.text.tokenizer import Tokenizer
from plimsoll_router.reply_format import ReplyFormat


class ReplyTokens:
    def __init__(
        self, form: ReplyFormat, tokenizer: Tokenizer, end_tokens: Collection[int]
    ) -> None:
        special = {tokenizer.piece(token): token for token in tokenizer.special_ids}
        # A grammar takes other added tokens for the text that they spell.
        added = special | tokenizer.marks
        self.syntax = syntax = Syntax(form, added)
        in_text, in_calls = syntax.text_tokens, syntax.text_tokens | syntax.call_tokens
        self.ids = {token: added[token] for token in in_calls}

        def marks_but(used: Collection[str]) -> str:
            ids = (id_ for token, id_ in tokenizer.marks.items() if token not in used)
            return _in_lark(sorted(set(ids).difference(end_tokens)))

        self.marks_in_reasoning = marks_but(in_text)
        self.marks_in_strings = marks_but(syntax.call_tokens)
        of_reasoning = {piece.text for piece in split(form.reasoning or "", added)}
        of_content = {piece.text for each in form.content for piece in split(each, added)}
        self._marks_in_content = {
            (has_tools, is_tolerant): marks_but(
                of_content.union(
                    syntax.call_tokens if has_tools else (), () if is_tolerant else of_reasoning
                )
            )
            for has_tools, is_tolerant in product([False, True], repeat=2)
        }
        self._hidden = [tuple(sorted(special.keys() & each)) for each in (in_text, in_calls)]
        self._shown = [frozenset(map(special.__getitem__, each)) for each in self._hidden]

        self.reasoning_opening: tuple[int, ...] = ()
        self.reasoning_padding: tuple[int, ...] = ()
        self.reasoning_closing: tuple[int, ...] = ()
        if (reasoning := syntax.reasoning) and reasoning.end:
            self.reasoning_opening = tuple(tokenizer.encode(spelling(reasoning.opening)))
            self.reasoning_padding = _spell(tokenizer, reasoning.last_padding)
            is_token = reasoning.end.kind is PieceKind.TOKEN
            end = reasoning.end.text
            self.reasoning_closing = (added[end],) if is_token else _spell(tokenizer, end)

    def marks_in_content(self, reply: ReplyOptions) -> str:
        return self._marks_in_content[bool(reply.tools), reply.tolerates_reasoning_marks]

    def hidden_marks(self, has_tools: bool) -> tuple[str, ...]:
        """The format's special tokens. The parser has to see them, and the client must not."""
        return self._hidden[has_tools]

    def shown(self, has_tools: bool) -> frozenset[int]:
        return self._shown[has_tools]


def _spell(tokenizer: Tokenizer, text: str) -> tuple[int, ...]:
    """Without the space that some tokenizers put before a text."""
    tokens = tokenizer.encode(text)
    has_prefix = len(tokens) > 1 and tokenizer.token_text(tokens[0]) == " " and text[0] != " "
    return tuple(tokens[has_prefix:])


def _in_lark(ids: list[int]) -> str:
    runs = ([id_ for _, id_ in run] for _, run in groupby(enumerate(ids), lambda p: p[1] - p[0]))
    ranges = ",".join(f"{run[0]}-{run[-1]}" for run in runs)
    return f"<[{ranges}]>" if ranges else ""
