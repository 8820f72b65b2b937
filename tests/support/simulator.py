"""Runs the real scheduler against a fake shard, front end and grammar process.

Every choice is made from one seed.
"""

import random
import sys
from array import array
from collections import Counter, deque
from unittest.mock import patch
from weakref import WeakSet

from plimsoll_proto import shard_pb2 as pb
from plimsoll_router.engine.scheduling import admission, batch
from plimsoll_router.engine.scheduling.scheduler import Scheduler
from plimsoll_router.messages import FinishReason, Grammar, Prompt, SamplingParams
from tests.support.simulated_shard import (
    END_TOKEN,
    REFRAIN,
    VOCABULARY,
    FakeShard,
    Truth,
)
from tests.support.step_outputs import Results

GRAMMAR = Grammar(b"", "", "", "")
MAX_STEPS = 20_000


class Simulation:
    def __init__(self, seed):
        self.random = pick = random.Random(seed)
        # Drafts need few requests, room to spare and text that repeats, so some runs favour those.
        self.favours_drafts = pick.random() < 0.3
        self.draft_tokens = pick.choice([1, 3, 9] if self.favours_drafts else [0, 0, 4])
        block_tokens, blocks = pick.choice([1, 2, 4, 8]), pick.randint(2, 14)
        if self.favours_drafts:
            blocks = pick.randint(50, 160) // block_tokens
        pool_tokens = blocks * block_tokens
        contexts = [pool_tokens, pick.randint(2, pool_tokens)]
        self.capacity = pb.Capacity(
            block_tokens=block_tokens,
            blocks=blocks,
            swap_blocks=pick.choice([0, 0, 1, blocks // 2, 4 * blocks]),
            max_total_tokens=pick.randint(30, 42) if self.favours_drafts else pick.choice(contexts),
        )
        self.step_tokens = pick.randint(1, 200 if self.favours_drafts else 24)
        self.batch_size = pick.randint(1, min(8, self.step_tokens))
        caches_prefixes = pick.random() < 0.85
        self.scheduler = Scheduler(
            self.capacity, self.step_tokens, self.batch_size, caches_prefixes, self.draft_tokens
        )
        self.shard = FakeShard(self.capacity, self.batch_size)
        self._watch_the_cache()
        # In a calm run nothing ends early, and no client or grammar is slow.
        self.is_calm = pick.random() < 0.2
        self.salts = pick.choice([[b""], [b""], [b"a"], [b"", b"a", b"b"]])
        self.priorities = pick.choice([[0], [0], [0, 1], [-(2**63), -1, 0, 2**63 - 1]])
        self.grammar_share = pick.choice([0, 0.1, 0.1, 0.8])
        self.stems = [self._tokens(pool_tokens) for _ in range(2)]
        self.results, self.truths, self.in_flight = Results(self.scheduler), [], deque()
        self.live, self.paused, self.seen = [], set(), Counter()
        self.admitted = WeakSet()
        self.masked = {}  # by id: the scheduler's own sequences that have a grammar

    def run(self):
        pick = self.random
        to_come, burstiness = pick.randint(1, 6 if self.favours_drafts else 20), pick.random()
        for _ in range(MAX_STEPS):
            self.live = [each for each in self.live if each.finish is None]
            if not (to_come or self.live or self.in_flight):
                break
            if to_come and pick.random() < burstiness + 0.05:
                self._add_request()
                to_come -= 1
            if self.live and not self.is_calm:
                self._misbehave(pick.choice(self.live).request)
                self._find_stop_strings()
            self._compute_masks()
            while pick.random() < 0.9 and self._plan():
                pass
            while self.in_flight and pick.random() < 0.6:  # else the result is late
                self._complete()
        else:
            raise AssertionError("it never ends")
        self._check_outcome()
        return self.seen + Counter(self.scheduler.stats()._asdict())

    def _watch_the_cache(self):
        """A wrong block is a fault even if nobody comes to share it."""
        cache, self.offers = self.scheduler.cache, []
        publish, size = cache.publish, cache.block_tokens

        def note_offers(sequence):
            first = sequence.published
            publish(sequence)
            for index in range(first, sequence.published):
                hashes = self.truths[sequence.id].hashes[index * size : (index + 1) * size]
                self.offers.append((cache._digest(sequence, index), hashes))

        cache.publish = note_offers

    def _audit(self):
        scheduler = self.scheduler
        try:
            scheduler.audit()
        except AssertionError as error:
            raise AssertionError("the block pool does not match the block tables") from error
        while self.offers:
            digest, hashes = self.offers.pop()
            block = scheduler.cache.pool.find(digest)
            assert block is None or self.shard.block(block) == hashes, "a cached block is wrong"
        stats = scheduler.stats()
        unfinished = sum(each.finish is None for each in self.live)
        assert stats.running + stats.queued + stats.preempted == unfinished

    def _tokens(self, count):
        return [self.random.randrange(VOCABULARY) for _ in range(count)]

    def _add_request(self):
        pick, total, prompts = self.random, self.capacity.max_total_tokens, []
        params = self._params()
        for _ in range(pick.choice([1, 1, 1, 3])):
            length = pick.randint(1, max(1, (total - 1) // pick.choice([1, 2, 4])))
            shared = pick.choice(self.stems)[: pick.randint(0, length)]
            if self.favours_drafts and pick.random() < 0.8:
                shared = list(2 * REFRAIN)[: (length := pick.randint(12, 22))]
            tokens = array("i", shared + self._tokens(length - len(shared)))
            limit = pick.choice([total - length, pick.randint(0, total - length)])
            prompts.append(Prompt(tokens, limit, params if pick.random() < 0.5 else self._params()))
        self.seen["mixed_params"] += any(each.params != prompts[0].params for each in prompts)
        sequences = self.results.add(prompts, pick.choice(self.priorities))
        self.truths += map(Truth, sequences)
        self.live += sequences

    def _params(self):
        pick = self.random
        is_scored, may_stop = pick.random() < 0.3, not self.is_calm
        return SamplingParams(
            n=pick.choice([1, 1, 1, 2]),
            sampling=pb.Sampling(
                logprobs=pb.LOGPROBS_RAW * is_scored, top_tokens=pick.randint(0, 2) * is_scored
            ),
            seed=pick.getrandbits(32),
            end_tokens=frozenset([END_TOKEN] if may_stop and pick.random() < 0.8 else []),
            has_stop_strings=may_stop and pick.random() < 0.5,
            prompt_logprobs=is_scored and pick.random() < 0.6,
            grammar=GRAMMAR if pick.random() < self.grammar_share else None,
            cache_root=pick.choice(self.salts),
        )

    def _misbehave(self, request):
        chance = self.random.random()
        if request.id in self.paused and chance < 0.3:
            self.scheduler.resume(request.id)
            self.paused.remove(request.id)
        elif chance > 0.99:
            self._abort(request)
        elif chance > 0.94:
            running = len(self.scheduler.running)
            self.scheduler.pause(request.id)
            self.paused.add(request.id)
            self.seen["preempted_by_pauses"] += running - len(self.scheduler.running)
            assert all(each.request_id != request.id for each in self.scheduler.running)

    def _abort(self, request):
        self.scheduler.abort(request.id)
        for sequence in self.results.sequences[request.id : request.id + request.sequence_count]:
            sequence.finish = sequence.finish or FinishReason.CANCELLED
        self.seen["aborts"] += 1

    def _find_stop_strings(self):
        """As the front end does: some time after the tokens, and maybe after the sequence ended."""
        for sequence in self.live:
            truth = self.truths[sequence.id]
            has_stop = truth.finish is FinishReason.STOP_STRING
            if (
                has_stop
                and len(sequence.output) >= len(truth.output)
                and self.random.random() < 0.5
            ):
                self.scheduler.stop(sequence.request.id, sequence.id)
                self.seen["stops"] += sequence.finish is None
                sequence.finish = sequence.finish or FinishReason.STOP_STRING

    def _compute_masks(self):
        """As the grammar process does: a sequence's masks are sometimes quick, sometimes slow."""
        for id_, sequence in list(self.masked.items()):
            chance = self.random.random()
            if sequence.finish is not None:
                del self.masked[id_]
            elif self.is_calm or chance < 0.05:
                sequence.masks_ready = sys.maxsize
            elif chance < 0.12:
                # A mask that was promised is late, so the steps in flight sample without it.
                self.seen["discarded_samples"] += sequence.pending
                sequence.masks_ready = len(sequence.output) + (chance < 0.08)
                self.scheduler.discard_pending(sequence)
                assert sequence.slot is None
            elif chance < 0.2 and not sequence.pending:
                sequence.masks_ready = len(sequence.output)
            elif chance < 0.6:
                self.seen["masks_for_the_preempted"] += (
                    sequence.is_waiting_for_mask and sequence.slot is None
                )
                sequence.masks_ready = max(sequence.masks_ready, len(sequence.output) + 1)

    def _plan(self):
        scheduler = self.scheduler
        before = scheduler.running[:]
        step = scheduler.plan()
        if step:
            self._send(step)
        for sequence in before:
            if sequence.slot is None:
                cause = "to_admit" if step and step.admitted else "for_blocks"
                self.seen[f"preempted_{cause}"] += 1
                self.seen["preempted_while_stalled"] += sequence.is_waiting_for_mask
                if cause == "for_blocks" and step:
                    assert not step.drafts, "preempted for a draft"
        return step

    def _complete(self):
        step = self.scheduler.in_flight[0]
        if step.drafts and not self.is_calm and self.random.random() < 0.03:
            self._abort(self.results.sequences[next(iter(step.drafts)).id].request)
        drafting = {each: len(each.output) for each in step.drafts if each.finish is None}
        output = self.results.complete(self.in_flight.popleft())
        assert not {each.id for each in step.discarded} & {*output.sequence_ids, *output.finished}
        for sequence, before in drafting.items():
            added, draft = sequence.output[before:], step.drafts[sequence]
            if sequence.finish is None:
                self.seen["drafts_rejected"] += len(added) <= len(draft)
                self.seen["drafts_of_the_preempted"] += sequence.slot is None
                needed = self.scheduler.cache.needed_for(sequence.computed)
                assert len(sequence.blocks) == needed, "a rejected draft keeps its blocks"
            elif added == draft[: len(added)]:
                self.seen[f"{sequence.finish.name.lower()}_inside_a_draft"] += 1
        self._audit()

    def _send(self, step):
        plan, scheduler = step.plan, self.scheduler
        assert max(plan.drafts[:], default=0) <= self.draft_tokens
        if len(scheduler.in_flight) == 2:
            first = scheduler.in_flight[0]
            assert first.drafts.keys().isdisjoint(step.sampled)
            assert step.drafts.keys().isdisjoint(first.sampled)
        self.seen["drafts_side_by_side"] += len(step.drafts) > 1
        assert 0 < len(plan.token_ids) <= self.step_tokens
        assert step.masked == [each for each in step.sampled if each.params.grammar]
        for sequence in step.masked:
            assert sequence.produced <= sequence.masks_ready, "it samples without a mask"
        for sequence in step.admitted:
            assert sequence.request_id not in self.paused
            self.admitted.add(sequence)
            self.seen["promotions"] += sequence.priority != sequence.request.priority
            if sequence.params.grammar:
                self.masked[sequence.id] = sequence
        self.in_flight.append(self.shard.run(plan, [self.truths[s.id] for s in step.admitted]))
        assert len(self.in_flight) <= 2
        self.seen["swap_ins"] += len(plan.swap_in)
        self._audit()

    def _check_outcome(self):
        scheduler = self.scheduler
        assert scheduler.plan() is None
        stats = scheduler.stats()
        assert stats.used_blocks == stats.swapped_blocks == 0
        assert stats.running == stats.queued == stats.preempted == 0
        self.masked.clear()
        assert not self.admitted, "it keeps a sequence that has ended"
        for sequence, truth in zip(self.results.sequences, self.truths, strict=True):
            self._check_sequence(sequence, truth)

    def _check_sequence(self, sequence, truth):
        self.seen["salted_cache_hits"] += bool(sequence.cached_tokens and truth.start)
        params, count = sequence.prompt.params, len(sequence.output)
        # The front end drops the tokens that follow a stop string.
        kept = min(count, len(truth.output)) if truth.finish is FinishReason.STOP_STRING else count
        assert list(sequence.output[:kept]) == truth.output[:kept]
        logprobs, width = sequence.logprobs, params.sampling.top_tokens
        assert len(logprobs.logprobs) == (count if params.sampling.logprobs else 0)
        if params.sampling.logprobs:
            assert list(logprobs.logprobs[:kept]) == truth.logprobs[:kept]
            tops = [value for value in truth.logprobs[:kept] for _ in range(width)]
            assert list(logprobs.top_logprobs[: kept * width]) == tops
        if sequence.finish is FinishReason.CANCELLED:
            return
        assert kept == len(truth.output)
        assert truth.finish in (sequence.finish, FinishReason.STOP_STRING)
        assert 0 <= sequence.cached_tokens < len(sequence.prompt.tokens)
        expected = truth.prompt_logprobs if params.prompt_logprobs else []
        assert list(sequence.prompt_logprobs.logprobs) == expected


def simulate(seeds):
    """Return counts of what happened, to show that the hard cases did."""
    seen = Counter()
    # These runs are short, so waits have to run out sooner.
    with patch.object(admission, "PATIENCE_STEPS", 6), patch.object(batch, "AGING_STEPS", 8):
        for seed in seeds:
            try:
                seen += Simulation(seed).run()
            except Exception as error:
                error.add_note(f"To replay: simulate([{seed}])")
                raise
    return seen
