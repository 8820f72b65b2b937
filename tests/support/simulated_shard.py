"""The simulator's shard, and what its model ought to give.

The model is a running hash. Where a real shard would store a token's key and value, this one
stores the hash of all tokens up to it, so a block with any other past in it cannot go unnoticed.
The hash starts from the request's cache salt, so neither can a block of another salt.
"""

from collections import deque
from itertools import accumulate

from plimsoll_proto import NO_TOKEN
from plimsoll_proto import shard_pb2 as pb
from plimsoll_router.scheduling.sequence import Finish

VOCABULARY = 5
END_TOKEN, STOP_PAIR = 0, (1, 1)
# What some prompts and replies mostly repeat, so that drafts come true, stops and all.
REFRAIN = 2, 3, 4, 2, 2, 1, 1, 3, 3, 2, 4, 4, 1, 2, END_TOKEN, 4


def triples(values):
    return list(zip(values[::3], values[1::3], values[2::3], strict=True))


def extend_hash(past, token):
    """Its lowest bits count the tokens."""
    return hash((past, token)) >> 10 << 10 | (past + 1) % 1024


def next_token(past, seed):
    """Half of all seeds sample, and the rest are greedy, so that outputs are shared too."""
    draw = hash((past, seed if seed % 2 else 0)) // 7
    if seed % 8 >= 3 and draw % 12:
        return REFRAIN[past % len(REFRAIN)]
    return NO_TOKEN if draw % 499 == 0 else draw % 23 and 1 + draw % (VOCABULARY - 1)


def logprob(past, token):
    return -float(hash((past, token)) % 1000)


class Truth:
    """What a sequence gives when it has a shard to itself."""

    def __init__(self, work, index):
        prompt, limit = work.prompts[index // work.choices]
        seed = work.seed + index % work.choices
        self.is_masked = work.grammar is not None
        self.start = int.from_bytes(work.cache_root[:4]) << 10
        self.hashes = list(accumulate(prompt, extend_hash, initial=self.start))[1:]
        self.prompt_logprobs = list(map(logprob, self.hashes, prompt[1:]))
        self.output, self.logprobs, self.finish = [], [], None
        # It runs on past its end, as a step in flight may.
        for _ in range(limit or 1):
            token = next_token(self.hashes[-1], seed)
            if self.finish is None:
                self._take(token, work, limit)
            self.hashes.append(extend_hash(self.hashes[-1], max(token, 0)))

    def _take(self, token, work, limit):
        if token == NO_TOKEN:
            self.finish = Finish.ERROR
            return
        if limit:
            self.output.append(token)
            self.logprobs.append(logprob(self.hashes[-1], token))
        if limit and token in work.end_tokens:
            self.finish = Finish.END_TOKEN
        elif work.make_stop_check and tuple(self.output[-2:]) == STOP_PAIR:
            self.finish = Finish.STOP_STRING
        elif len(self.output) == limit:
            self.finish = Finish.LENGTH


def make_stop_check():
    recent = deque(maxlen=2)
    return lambda token: recent.append(token) or tuple(recent) == STOP_PAIR


class FakeShard:
    def __init__(self, capacity, batch_size):
        self._size = capacity.block_tokens
        self._pool = [[None] * self._size for _ in range(capacity.blocks)]
        self._swap = [None] * capacity.swap_blocks
        self._tables = [{} for _ in range(batch_size)]
        self._starts, self._truths, self._last_tokens = {}, {}, {}
        self._number = 0

    def run(self, plan, truths_of_starts):
        assert plan.number == self._number
        self._number += 1
        for copy in plan.swap_out:
            self._swap[copy.host_block] = self._pool[copy.device_block].copy()
        for copy in plan.swap_in:
            self._pool[copy.device_block] = self._swap[copy.host_block].copy()
        for start, truth in zip(plan.slot_starts, truths_of_starts, strict=True):
            self._starts[start.slot], self._truths[start.slot] = start, truth
            self._tables[start.slot].clear()
            self._last_tokens.pop(start.slot, None)
        writes = triples(plan.table_writes)
        assert len({write[:2] for write in writes}) == len(writes), "their order would matter"
        for slot, index, block in writes:
            self._tables[slot][index] = block

        spans, tokens, rows, written = triples(plan.spans), iter(plan.token_ids), [], set()
        assert len({slot for slot, _, _ in spans}) == len(spans)
        for slot, start, length in spans:
            for position in range(start, start + length):
                token = next(tokens)
                token = self._last_tokens[slot] if token == NO_TOKEN else token
                block, offset = self._place(slot, position)
                assert (block, offset) not in written
                written.add((block, offset))
                past = self._read(slot, position - 1) if position else self._truths[slot].start
                rows.append(extend_hash(past, token))
                self._pool[block][offset] = rows[-1]
        assert next(tokens, None) is None
        counts = plan.drafts or [0] * len(plan.sampling_spans)
        drafts = dict(zip(plan.sampling_spans, counts, strict=True))
        for index, (slot, start, length) in enumerate(spans):
            known = start + length - drafts.get(index, 0)
            context = [self._read(slot, position) for position in range(known)]
            assert start < known
            assert context == self._truths[slot].hashes[:known]
        return self._result(plan, spans, rows, drafts)

    def _result(self, plan, spans, rows, drafts):
        result = pb.StepResult(number=plan.number)
        for scoring in plan.prompt_scorings:
            scores = result.prompt_scores.add()
            for past, token in zip(rows[scoring.first_row :], scoring.token_ids, strict=False):
                _add_score(scores, past, token, scoring.top_tokens)
        for index, drafted in drafts.items():
            slot, start, length = spans[index]
            for position in range(start + length - 1 - drafted, start + length):
                past, options = self._read(slot, position), self._starts[slot]
                token = next_token(past, options.seed)
                result.token_ids.append(token)
                self._last_tokens[slot] = max(token, 0)
                if options.sampling.logprobs:
                    _add_score(result.scores, past, token, options.sampling.top_tokens)
            if drafted:
                assert not self._truths[slot].is_masked
                del self._last_tokens[slot]
        return result

    def block(self, block):
        return self._pool[block]

    def _place(self, slot, position):
        return self._tables[slot][position // self._size], position % self._size

    def _read(self, slot, position):
        block, offset = self._place(slot, position)
        return self._pool[block][offset]


def _add_score(scores, past, token, top_tokens):
    scores.logprobs.append(logprob(past, token))
    scores.ranks.append(1)
    scores.top_ids.extend(range(top_tokens))
    scores.top_logprobs.extend([logprob(past, token)] * top_tokens)
