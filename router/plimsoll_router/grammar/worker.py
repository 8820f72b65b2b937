"""The process that runs llguidance.

A grammar is a program written by a client. Nothing can interrupt it or cap its memory inside the
router, so it runs here, under a limit that the kernel enforces, where it can be killed.
"""

import resource
import time
from collections import OrderedDict
from multiprocessing.connection import Connection

from llguidance import LLMatcher, LLParserLimits, LLTokenizer, regex_to_lark
from llguidance.gbnf_to_lark import gbnf_to_lark

from plimsoll_proto.control import run_child
from plimsoll_proto.host import trim_heap
from plimsoll_proto.process_memory import Growth, limit_growth
from plimsoll_router.grammar.messages import (
    COMPLETE,
    INCOMPLETE,
    Answer,
    Question,
    Refusal,
    WorkerConfig,
)

_MAX_MATCHERS = 4096
# Each message wakes the router, which costs more than a mask. Slow answers are not held back.
_ANSWERS_AT_ONCE = 32
_HOLD_SECONDS = 0.02
_LIMITS = LLParserLimits(verbose_errors=False)


class Matchers:
    def __init__(self, config: WorkerConfig) -> None:
        self._tokenizer = LLTokenizer(
            config.tokenizer_file.read_text(), config.vocab_size, config.end_tokens
        )
        self._mask_bytes = (config.vocab_size + 7) // 8
        # With how many tokens each has consumed, least recently used first. A grammar's own entry
        # has None for a sequence, and is what its sequences' matchers are copied from.
        self._matchers: OrderedDict[tuple[int, object], tuple[LLMatcher, int]] = OrderedDict()

    def answer(self, question: Question) -> Answer:
        key, original = (question.grammar_id, question.sequence), (question.grammar_id, None)
        if question.grammar is not None and original not in self._matchers:
            try:
                grammar = _as_lark(*question.grammar)
            except Exception as error:  # its GBNF reader raises whatever it runs into
                return Refusal(str(error))
            compiled = LLMatcher(self._tokenizer, grammar, log_level=0, limits=_LIMITS)
            self._matchers[original] = compiled, 0
        if question.ending is not None and original in self._matchers:
            # The sequence's own matcher has gone past the stop string, so this one starts over.
            matcher = self._matchers[original][0].deep_copy()
            ending = self._tokenizer.greedy_tokenize(question.ending)
            matcher.consume_tokens([*question.tokens, *ending])
            return COMPLETE if not matcher.is_error() and matcher.is_accepting() else INCOMPLETE
        if key not in self._matchers:
            if original not in self._matchers:
                return None
            self._matchers[key] = self._matchers[original][0].deep_copy(), 0

        matcher, consumed = self._matchers.pop(key)
        matcher.consume_tokens(question.tokens[consumed:].tolist())
        mask = matcher.compute_bitmask()[: self._mask_bytes]
        if matcher.is_error():
            return Refusal(matcher.get_error())
        self._matchers[key] = matcher, len(question.tokens)
        if len(self._matchers) > _MAX_MATCHERS:
            self._matchers.popitem(last=False)
        return mask

    def forget_half(self) -> bool:
        count = (len(self._matchers) + 1) // 2
        for _ in range(count):
            self._matchers.popitem(last=False)
        return count > 0


def _as_lark(syntax: str, source: str) -> str:
    if syntax == "regex":
        # Nobody who writes \d means the digits of all scripts.
        source = f"start: /{regex_to_lark(source, 'd')}/"
    elif syntax == "gbnf":
        source = gbnf_to_lark(source)
    # Forcing tokenizes the only text that can follow, and may find a special token in it.
    return source + '\n%llguidance {"no_forcing": true}'


def work(config: WorkerConfig, router: Connection) -> None:
    matchers = Matchers(config)
    trim_heap()
    growth = Growth()
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    limit_growth(config.memory)
    router.send(None)

    while True:
        questions, answers, sent_at = router.recv(), [], time.monotonic()
        for question in questions:
            answers.append(matchers.answer(question))
            is_due = len(answers) == _ANSWERS_AT_ONCE or time.monotonic() > sent_at + _HOLD_SECONDS
            if is_due or question is questions[-1]:
                router.send(answers)
                answers, sent_at = [], time.monotonic()
            # Half of the memory is kept free, so that a grammar that runs out has itself to blame.
            if question.grammar or len(question.tokens) % 16 == 0:
                while growth.bytes() > config.memory // 2 and matchers.forget_half():
                    trim_heap()


if __name__ == "__main__":
    run_child(work)
