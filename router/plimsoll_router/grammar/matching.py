"""All use of llguidance.

A copy of a matcher shares the original's lexer, which grows as it is used. An error in that lexer
is permanent, so after any error the grammar has to be compiled again.
"""

import re
from collections.abc import Iterator, Sequence

from llguidance import LLMatcher, LLParserLimits, LLTokenizer, regex_to_lark
from llguidance.gbnf_to_lark import gbnf_to_lark

from plimsoll_router.grammar.messages import Failure

_LIMITS = LLParserLimits(verbose_errors=False)
_TOKENS_PER_SLICE = 16
_QUOTATION = re.compile(r"\s*\d*\s*\|")


class Vocabulary:
    def __init__(self, tokenizer_json: str, size: int, end_tokens: list[int]) -> None:
        self._tokenizer = LLTokenizer(tokenizer_json, size, end_tokens)
        self._mask_bytes = (size + 7) // 8

    def compile(self, syntax: str, source: str) -> LLMatcher | Failure:
        """Some faults in a grammar show only in its first mask."""
        try:
            if syntax == "regex":
                # Nobody who writes \d means the digits of all scripts.
                source = f"start: /{regex_to_lark(source, 'd')}/"
            elif syntax == "gbnf":
                source = gbnf_to_lark(source)
        except MemoryError:
            raise
        except Exception as error:  # the GBNF reader has no error type of its own
            return _failure(str(error))
        # Forcing tokenizes the only text that can follow, and may find a special token in it.
        source += '\n%llguidance {"no_forcing": true}'
        return LLMatcher(self._tokenizer, source, log_level=0, limits=_LIMITS)

    def mask(self, matcher: LLMatcher) -> bytes | Failure:
        mask = matcher.compute_bitmask()
        return _failure(matcher.get_error()) if matcher.is_error() else mask[: self._mask_bytes]

    def is_complete(self, matcher: LLMatcher, ending: str) -> bool:
        """Whether what it has consumed, followed by this text, is a complete match."""
        matcher.consume_tokens(self._tokenizer.greedy_tokenize(ending))
        return not matcher.is_error() and matcher.is_accepting()


def consume(matcher: LLMatcher, tokens: Sequence[int]) -> Iterator[None]:
    """Yields between slices, so that a long output does not hold up other matchers."""
    for start in range(0, len(tokens), _TOKENS_PER_SLICE):
        if start:
            # Only a mask renews the lexer's allowance of work, which a long output would use up.
            matcher.compute_bitmask()
            yield
        matcher.consume_tokens(list(tokens[start : start + _TOKENS_PER_SLICE]))


def _failure(error: str) -> Failure:
    """Without the lines that quote the grammar, which the client may not have written as such."""
    lines = [line for line in error.splitlines() if not _QUOTATION.match(line)]
    return Failure(" ".join(" ".join(lines).split())[:500])
