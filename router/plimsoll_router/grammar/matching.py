"""All use of llguidance.

A copy of a matcher shares the original's lexer, which grows as it is used. An error in that lexer
is permanent, so after any error the grammar has to be compiled again.
"""

import json
import re
from collections.abc import Iterator, Sequence

from llguidance import LLMatcher, LLParserLimits, LLTokenizer, regex_to_lark
from llguidance.gbnf_to_lark import gbnf_to_lark

from plimsoll_router.grammar.messages import Failure
from plimsoll_router.messages import ANSWER_GRAMMAR, FALLBACK_PREFIX

_LIMITS = LLParserLimits(verbose_errors=False)
# A reply's grammar has an alternative for each tool, and for each of an object's properties.
_REPLY_LIMITS = LLParserLimits(
    verbose_errors=False, max_items_in_row=30_000, step_max_items=500_000
)
_TOKENS_PER_SLICE = 16
# Forcing tokenizes the only text that can follow, and may find a special token in it.
_OPTIONS = '\n%llguidance {"no_forcing": true}'
_FALLBACK = re.compile(f"\n{re.escape(FALLBACK_PREFIX)}.*")
_QUOTATION = re.compile(r"\s*\d*\s*\|")


class Vocabulary:
    def __init__(self, tokenizer_json: str, size: int, end_tokens: list[int]) -> None:
        self._tokenizer = LLTokenizer(tokenizer_json, size, end_tokens)
        self.end_tokens = frozenset(end_tokens)
        self._mask_bytes = (size + 7) // 8

    def compile(self, syntax: str, source: str, outer: str = "") -> LLMatcher | Failure:
        """`outer` is a reply's grammar around it. Some faults show only in the first mask."""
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
        matcher = self._matcher(source, _FALLBACK.sub("", outer))
        if matcher.is_error() and FALLBACK_PREFIX in outer:
            matcher = self._matcher(source, "\n".join(self._with_fallbacks(outer)))
        return matcher

    def _matcher(self, source: str, outer: str) -> LLMatcher:
        grammar = (outer or source) + _OPTIONS
        if outer and source:
            inner = {"name": ANSWER_GRAMMAR, "lark_grammar": source}
            grammar = json.dumps({"grammars": [{"lark_grammar": grammar}, inner]})
        return LLMatcher(
            self._tokenizer, grammar, log_level=0, limits=_REPLY_LIMITS if outer else _LIMITS
        )

    def _with_fallbacks(self, outer: str) -> list[str]:
        """A rule that has fallbacks refers to no other, so it can be tried alone."""
        lines: list[str] = []
        for line in outer.split("\n"):
            if not line.startswith(FALLBACK_PREFIX):
                lines.append(line)
                continue
            name = lines[-1].partition(":")[0]
            alone = f"start: {name}\n{lines[-1]}"
            if LLMatcher.validate_grammar_with_warnings(alone, self._tokenizer, limits=_LIMITS)[0]:
                lines[-1] = f"{name}: {line.removeprefix(FALLBACK_PREFIX)}"
        return lines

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
