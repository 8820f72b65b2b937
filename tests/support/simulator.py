"""Runs the real scheduler against a fake shard, with every choice made from one seed."""

import random
from array import array
from collections import Counter, deque

from plimsoll_router.engine.scheduling.blocks import cache_root

from plimsoll_proto import shard_pb2 as pb
from plimsoll_router.engine.scheduling.scheduler import Scheduler
from plimsoll_router.engine.scheduling.sequence import Call, FinishReason, Grammar, Prompt, Work
from tests.support.simulated_shard import (
    END_TOKEN,
    REFRAIN,
    VOCABULARY,
    FakeShard,
    Truth,
    make_stop_check,
)

MAX_STEPS = 20_000


class Simulation:
    def __init__(self, seed):
        self.random = pick = random.Random(seed)
        # Drafts need few calls, room to spare and text that repeats, so some runs favour those.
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
        # A calm run has exact limits and well-behaved clients, so nothing may ever be parked.
        self.is_calm = pick.random() < 0.2
        if not self.is_calm and pick.random() < 0.6:
            self._mislead_admission()
        self.salts = pick.choice([[None], [None], ["a"], [None, "a", "b"]])
        self.stems = [self._tokens(pool_tokens) for _ in range(2)]
        self.calls, self.truths, self.in_flight = [], {}, deque()
        self.endings, self.cancelled, self.seen = Counter(), set(), Counter()

    def run(self):
        pick, scheduler = self.random, self.scheduler
        to_come, burstiness = pick.randint(1, 6 if self.favours_drafts else 20), pick.random()
        for _ in range(MAX_STEPS):
            live = [call for call in self.calls if call.unfinished]
            if not (to_come or live or self.in_flight):
                break
            if to_come and pick.random() < burstiness + 0.05:
                self.calls.append(scheduler.add(self._work()))
                to_come -= 1
            if live and not self.is_calm:
                self._misbehave(pick.choice(live))
            while pick.random() < 0.9 and self._plan():
                pass
            while self.in_flight and pick.random() < 0.6:  # else the reply is late
                self._complete()
        else:
            raise AssertionError("it never ends")
        self._check_outcome()
        return self.seen + Counter(vars(scheduler.totals))

    def _watch_the_cache(self):
        """A wrong block is a fault even if nobody comes to share it."""
        blocks, self.offers = self.scheduler.blocks, []
        publish, size = blocks.publish, blocks.block_tokens

        def note_offers(sequence):
            first = sequence.published
            publish(sequence)
            for index in range(first, sequence.published):
                hashes = self._truth(sequence).hashes[index * size : (index + 1) * size]
                self.offers.append((blocks._digest(sequence, index), hashes))

        blocks.publish = note_offers

    def _audit(self):
        try:
            self.scheduler.audit()
        except AssertionError as error:
            raise AssertionError("the block pool does not match the block tables") from error
        while self.offers:
            digest, hashes = self.offers.pop()
            block = self.scheduler.blocks.ledger.find(digest)
            assert block is None or self.shard.block(block) == hashes, "a cached block is wrong"

    def _mislead_admission(self):
        """Give it a past of very short replies, so that it admits too many and has to park."""
        work = Work([Prompt(array("i", [1]), 99)], end_tokens=frozenset([END_TOKEN]))
        sequence = Call(work, arrival=0).next_sequence()
        for _ in range(40):
            sequence.output = array("i", [1] * self.random.randint(1, 3))
            self.scheduler.admission.lengths.record(sequence)

    def _tokens(self, count):
        return [self.random.randrange(VOCABULARY) for _ in range(count)]

    def _work(self):
        pick, total, prompts = self.random, self.capacity.max_total_tokens, []
        for _ in range(pick.choice([1, 1, 1, 3])):
            length = pick.randint(1, max(1, (total - 1) // pick.choice([1, 2, 4])))
            shared = pick.choice(self.stems)[: pick.randint(0, length)]
            if self.favours_drafts and pick.random() < 0.8:
                shared = list(2 * REFRAIN)[: (length := pick.randint(12, 22))]
            tokens = array("i", shared + self._tokens(length - len(shared)))
            prompts.append(
                Prompt(tokens, pick.choice([total - length, pick.randint(0, total - length)]))
            )
        is_scored, may_stop = pick.random() < 0.3, not self.is_calm
        return Work(
            prompts=prompts,
            choices=pick.choice([1, 1, 1, 2]),
            sampling=pb.Sampling(
                logprobs=pb.LOGPROBS_RAW * is_scored, top_tokens=pick.randint(0, 2) * is_scored
            ),
            seed=pick.getrandbits(32),
            end_tokens=frozenset([END_TOKEN] if may_stop and pick.random() < 0.8 else []),
            make_stop_check=make_stop_check if may_stop and pick.random() < 0.5 else None,
            scores_prompt=is_scored and pick.random() < 0.6,
            grammar=Grammar(0, "", "", "") if pick.random() < 0.1 else None,
            cache_root=cache_root(pick.choice(self.salts)),
        )

    def _misbehave(self, call):
        chance = self.random.random()
        if call.is_paused and chance < 0.3:
            self.scheduler.resume(call)
        elif chance > 0.99:
            self._hang_up(call)
        elif chance > 0.94:
            self.seen["parked_by_stalls"] += sum(s.slot is not None for s in call.sequences)
            self.scheduler.pause(call)

    def _hang_up(self, call):
        self._note_endings(self.scheduler.end(call, FinishReason.CANCELLED))
        self.cancelled.add(call)
        self.seen["hang_ups"] += 1

    def _plan(self):
        scheduler, parked = self.scheduler, self.scheduler.totals.parked
        step = scheduler.plan()
        if step:
            self._send(step)
        if scheduler.totals.parked != parked:
            assert not any(each.drafts for each in scheduler.in_flight), "preempted for a draft"
        return step

    def _complete(self):
        if drafts := self.scheduler.in_flight[0].drafts:
            self._complete_drafts(drafts)
        else:
            self._note_endings(self.scheduler.complete(self.in_flight.popleft()))
        self._audit()

    def _complete_drafts(self, drafts):
        if not self.is_calm and self.random.random() < 0.03:
            self._hang_up(next(iter(drafts)).call)
        live = {s: len(s.output) for s in drafts if s.finish is None}
        self.seen["drafts_of_the_parked"] += sum(sequence.slot is None for sequence in live)
        self._note_endings(self.scheduler.complete(self.in_flight.popleft()))
        for sequence, before in live.items():
            news = sequence.output[before:]
            if sequence.finish is None:
                self.seen["drafts_rejected"] += len(news) <= len(drafts[sequence])
                needed = self.scheduler.blocks.needed_for(sequence.computed)
                assert len(sequence.blocks) == needed, "a rejected draft keeps its blocks"
            elif news == drafts[sequence][: len(news)]:
                self.seen[f"{sequence.finish.name.lower()}_inside_a_draft"] += 1

    def _send(self, step):
        plan, scheduler = step.plan, self.scheduler
        assert max(plan.drafts[:], default=0) <= self.draft_tokens
        if len(scheduler.in_flight) == 2:
            first = scheduler.in_flight[0]
            assert first.drafts.keys().isdisjoint(step.sampled)
            assert step.drafts.keys().isdisjoint(first.sampled)
        if len(step.drafts) > 1:
            self.seen["drafts_side_by_side"] += 1
        assert 0 < len(plan.token_ids) <= self.step_tokens
        for sequence in step.admitted:
            assert not sequence.call.is_paused
            assert all(sequence.seniority < other.seniority for other in scheduler.waiting)
        self.in_flight.append(self.shard.run(plan, list(map(self._truth, step.admitted))))
        assert len(self.in_flight) <= 2
        if swap_ins := len(plan.swap_in):
            self.seen["swap_ins"] += swap_ins
        self._audit()

    def _truth(self, sequence):
        if sequence not in self.truths:
            self.truths[sequence] = Truth(sequence.call.work, sequence.index)
        return self.truths[sequence]

    def _note_endings(self, sequences):
        for sequence in sequences:
            if sequence.finish is not None:
                self.endings[sequence] += 1

    def _check_outcome(self):
        scheduler = self.scheduler
        assert scheduler.plan() is None
        assert scheduler.blocks.ledger.held == scheduler.blocks.swapped == 0
        assert scheduler.queued == scheduler.parked == 0
        if self.is_calm:
            assert scheduler.totals.parked == scheduler.totals.recomputed_tokens == 0
        self.seen["parked_for_room"] = scheduler.totals.parked - self.seen["parked_by_stalls"]
        for call in self.calls:
            assert len(call.sequences) == call.work.sequence_count
            for sequence in call.sequences:
                assert self.endings[sequence] == 1
                self._check_sequence(sequence, self._truth(sequence))

    def _check_sequence(self, sequence, truth):
        self.seen["salted_cache_hits"] += bool(sequence.cached_tokens and truth.start)
        count, width = len(sequence.output), sequence.call.work.sampling.top_tokens
        assert list(sequence.output) == truth.output[:count]
        if sequence.scores is not None:
            assert list(sequence.scores.logprobs) == truth.logprobs[:count]
            tops = [value for value in truth.logprobs[:count] for _ in range(width)]
            assert list(sequence.scores.top_logprobs) == tops
        if sequence.finish is FinishReason.CANCELLED:
            assert sequence.call in self.cancelled
            return
        assert (sequence.finish, count) == (truth.finish, len(truth.output))
        if sequence.prompt_scores is not None:
            assert list(sequence.prompt_scores.logprobs) == truth.prompt_logprobs


def simulate(seeds):
    """Return counts of what happened, to show that the hard cases did."""
    seen = Counter()
    for seed in seeds:
        try:
            seen += Simulation(seed).run()
        except Exception as error:
            error.add_note(f"To replay: Simulation({seed}).run()")
            raise
    return seen
