"""The simulator's shard, and what its model ought to give.

The model is a running hash. Where a real shard would store a token's key and value, this one
stores the hash of all tokens up to it, so a block with any other past in it cannot go unnoticed.
The hash starts from the request's cache salt, so neither can a block of another salt.
"""

from itertools import accumulate

from plimsoll_proto import NO_TOKEN
from plimsoll_proto import shard_pb2 as pb
from plimsoll_router.messages import FinishReason

VOCABULARY = 5
END_TOKEN, STOP_PAIR = 0, (1, 1)
# Memory that nobody wrote can be read and copied, as on a device. No context is as long as this
# value's count of tokens, so it equals no token's hash.
UNWRITTEN = 1023
# What some prompts and outputs mostly repeat, so that drafts come true, stops and all.
REFRAIN = 2, 3, 4, 2, 2, 1, 1, 3, 3, 2, 4, 4, 1, 2, END_TOKEN, 4


def triples(values):
    each = iter(values[:])  # a slice reads a protobuf field in one call
    return list(zip(each, each, each, strict=True))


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

    def __init__(self, sequence):
        prompt, limit, params = sequence.prompt
        seed = params.seed + sequence.choice
        self.is_masked = params.grammar is not None
        self.start = int.from_bytes(params.cache_root[:4]) << 10
        self.hashes = list(accumulate(prompt, extend_hash, initial=self.start))[1:]
        self._prompt, self.output, self.finish = prompt, [], None
        # It runs on past its end, as a step in flight may.
        for _ in range(limit or 1):
            token = next_token(self.hashes[-1], seed)
            if self.finish is None:
                self._take(token, params, limit)
            self.hashes.append(extend_hash(self.hashes[-1], max(token, 0)))

    @property
    def prompt_logprobs(self):
        return list(map(logprob, self.hashes, self._prompt[1:]))

    @property
    def logprobs(self):
        return list(map(logprob, self.hashes[len(self._prompt) - 1 :], self.output))

    def _take(self, token, params, limit):
        if token == NO_TOKEN:
            self.finish = FinishReason.ERROR
            return
        if limit:
            self.output.append(token)
        if limit and token in params.end_tokens:
            self.finish = FinishReason.END_TOKEN
        elif params.has_stop_strings and tuple(self.output[-2:]) == STOP_PAIR:
            self.finish = FinishReason.STOP_STRING
        elif len(self.output) == limit:
            self.finish = FinishReason.LENGTH


class FakeShard:
    """The pool is one flat list. A slot's block table gives each position's place in it."""

    def __init__(self, capacity, batch_size):
        self._size = capacity.block_tokens
        # The extra place at the end is where a position with no block goes.
        self._pool = [UNWRITTEN] * (capacity.pages * self._size + 1)
        self._swap = [[UNWRITTEN] * self._size for _ in range(capacity.swap_pages)]
        self._max_total_tokens = capacity.max_total_tokens
        self._slots = [None] * batch_size
        self._number = 0

    def run(self, plan, truths_of_starts):
        assert plan.number == self._number
        self._number += 1
        self._move_blocks(plan, truths_of_starts)
        spans = triples(plan.spans)
        rows = self._compute(plan.token_ids[:], spans)
        sampling_spans = plan.sampling_spans[:]
        drafts = dict(zip(sampling_spans, plan.drafts or [0] * len(sampling_spans), strict=True))
        pool = self._pool
        for index, (slot_id, start, length) in enumerate(spans):
            slot, known = self._slots[slot_id], start + length - drafts.get(index, 0)
            assert start < known
            context = [pool[place] for place in slot.places[:known]]
            assert context == slot.truth.hashes[:known], "a sequence attends to a wrong context"
        return self._result(plan, spans, rows, drafts)

    def block(self, block):
        return self._pool[block * self._size : (block + 1) * self._size]

    def _move_blocks(self, plan, truths_of_starts):
        size = self._size
        for copy in plan.swap_out[:]:
            self._swap[copy.host_block] = self.block(copy.device_block)
        for copy in plan.swap_in[:]:
            first = copy.device_block * size
            self._pool[first : first + size] = self._swap[copy.host_block]
        for start, truth in zip(plan.slot_starts[:], truths_of_starts, strict=True):
            self._slots[start.slot] = _Slot(start, truth, [-1] * (self._max_total_tokens + size))
        if plan.table_writes:
            writes = triples(plan.table_writes)
            assert len({write[:2] for write in writes}) == len(writes), "their order would matter"
            for slot, index, block in writes:
                places = range(block * size, (block + 1) * size)
                self._slots[slot].places[index * size : (index + 1) * size] = places

    def _compute(self, tokens, spans):
        """Write each token's hash to the pool, and return them all."""
        pool, rows, written = self._pool, [], []
        assert len({span[0] for span in spans}) == len(spans)
        for slot_id, start, length in spans:
            assert start + length <= self._max_total_tokens
            slot = self._slots[slot_id]
            past = pool[slot.places[start - 1]] if start else slot.truth.start
            places = slot.places[start : start + length]
            for place, token in zip(places, tokens[len(rows) : len(rows) + length], strict=True):
                if token == NO_TOKEN:
                    token = slot.last_token
                    assert token is not None, "a step needs a token that the shard does not have"
                pool[place] = past = extend_hash(past, token)
                rows.append(past)
            written += places
        assert len(rows) == len(tokens)
        assert pool[-1] == UNWRITTEN, "a token has no block"
        assert len(set(written)) == len(written), "two tokens of a step have the same place"
        return rows

    def _result(self, plan, spans, rows, drafts):
        result, tokens = pb.StepResult(number=plan.number), []
        for scoring in plan.prompt_scorings[:]:
            scores = result.prompt_scores.add()
            for past, token in zip(rows[scoring.first_row :], scoring.token_ids[:], strict=False):
                _add_score(scores, past, token, scoring.top_tokens)
        for index, drafted in drafts.items():
            slot_id, start, length = spans[index]
            slot = self._slots[slot_id]
            for place in slot.places[start + length - 1 - drafted : start + length]:
                token = next_token(self._pool[place], slot.seed)
                tokens.append(token)
                if slot.wants_logprobs:
                    _add_score(result.scores, self._pool[place], token, slot.top_tokens)
            # After a draft, only the router knows which of the sampled tokens is the last.
            slot.last_token = None if drafted else max(token, 0)
            assert not (drafted and slot.truth.is_masked)
        result.token_ids.extend(tokens)
        return result


class _Slot:
    def __init__(self, start, truth, places):
        self.seed, self.truth, self.places = start.seed, truth, places
        self.wants_logprobs, self.top_tokens = start.sampling.logprobs, start.sampling.top_tokens
        self.last_token = None


def _add_score(scores, past, token, top_tokens):
    value = logprob(past, token)
    scores.logprobs.append(value)
    scores.ranks.append(1)
    if top_tokens:
        scores.top_ids.extend(range(top_tokens))
        scores.top_logprobs.extend([value] * top_tokens)
