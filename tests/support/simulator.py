"""Runs the real scheduler against a fake shard, front end and grammar process.

Every choice is made from one seed.
"""

import operator
import random
import sys
from array import array
from collections import Counter, deque
from dataclasses import replace
from functools import partial
from unittest.mock import patch
from weakref import WeakSet

from plimsoll_proto import TABLE_WRITE_BYTES, cache_groups
from plimsoll_proto import shard_pb2 as pb
from plimsoll_proto.sizes import ceil_div
from plimsoll_router.engine.scheduling import admission, batch, encoder
from plimsoll_router.engine.scheduling import step as step_module
from plimsoll_router.engine.scheduling.scheduler import Scheduler
from plimsoll_router.engine.scheduling.speculation import ngrams
from plimsoll_router.engine.scheduling.speculation.ngrams import Drafter
from plimsoll_router.messages import FinishReason, Grammar, Prompt, SamplingParams
from tests.support.capacities import full, pool_of, state, window
from tests.support.simulated_draft_model import FakeDraftModel
from tests.support.simulated_images import FakeImages
from tests.support.simulated_shard import (
    ADAPTERS,
    CALLERS,
    END_TOKEN,
    PENALTIES,
    REFRAIN,
    VOCABULARY,
    FakeShard,
    Truth,
)
from tests.support.step_outputs import Results

GRAMMAR = Grammar(b"", "", "", "")
MAX_STEPS = 20_000
KINDS = {pb.CACHE_KIND_FULL: "full", pb.CACHE_KIND_WINDOW: "window", pb.CACHE_KIND_STATE: "state"}
# Each letter is a cache group: full, window or state.
MIXES = "f", "f", "f", "w", "w", "ww", "fw", "fw", "fww", "s", "fs", "fs", "ws", "fws"
# These runs are short and small, so waits have to run out sooner and plans have to be full sooner.
PATIENCE_STEPS, AGING_STEPS, MAX_TABLE_WRITES, MAX_HISTORY_TOKENS = 6, 8, 16, 8
PROTECTED_STEPS = 4


def random_groups(pick, context):
    def group(letter):
        pages = pick.choice([1, 1, 1, 2, 3])
        if letter == "w":
            return window(pick.randint(1, ceil_div(context, pick.choice([1, 3, 6]))), pages)
        return full(pages) if letter == "f" else state(pages)

    return [group(letter) for letter in pick.choice(MIXES)]


class Guesser:
    """Unlike the n-gram drafter it always has a draft, and many of its tokens are wrong."""

    def __init__(self, simulation):
        self._truths, self._random = simulation.truths, simulation.random

    def draft(self, sequence, longest):
        right = self._truths[sequence.id].tokens[sequence.confirmed :][:longest]
        is_wrong = (self._random.random() < 0.25 for _ in right)
        return array("i", map(operator.add, right, is_wrong))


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
        context = pick.randint(30, 42) if self.favours_drafts else pick.choice(contexts)
        self.step_tokens = pick.randint(1, 200 if self.favours_drafts else 24)
        groups = random_groups(pick, context)
        if self.favours_drafts and groups[-1].kind == pb.CACHE_KIND_STATE:
            # With a state, a draft stops at the end of a block.
            block_tokens = pick.choice([4, 8, 16])
            pool_tokens = ceil_div(pool_tokens, block_tokens) * block_tokens
        # Where the context is `pool_tokens`, this is the smallest pool that a shard may report.
        pages = cache_groups.pages_for_sequence(groups, block_tokens, pool_tokens, self.step_tokens)
        if groups[0].kind != pb.CACHE_KIND_FULL or groups[-1].kind == pb.CACHE_KIND_STATE:
            pages += pick.choice([0, pick.randint(1, 2 * pages)])
        swap_pages = pick.choice([0, 0, 1, pages // 2, 4 * pages])
        self.capacity = pool_of(pages, context, groups, block_tokens, swap_pages)
        self.kinds = {KINDS[each.kind] for each in groups}
        self.batch_size = pick.randint(1, min(8, self.step_tokens))
        caches_prefixes = pick.random() < 0.85
        self.draft_model = None
        if self.draft_tokens and seed % 3 == 0:
            self.draft_model = FakeDraftModel(random.Random(seed), context, self.step_tokens)
            self.capacity.draft_cache.CopyFrom(self.draft_model.cache)
        self.images = FakeImages(random.Random(seed), context) if seed % 7 < 2 else None
        if self.images:
            self.capacity.encoder.CopyFrom(self.images.limits)
        self.scheduler = Scheduler(
            self.capacity, self.step_tokens, self.batch_size, caches_prefixes, self.draft_tokens
        )
        self.shard = FakeShard(self.capacity, self.batch_size, self.draft_model, self.images)
        self.most_table_writes = cache_groups.most_table_writes(
            groups, block_tokens, context, self.step_tokens, self.batch_size
        )
        self._watch_the_cache()
        # In a calm run nothing ends early, and no client or grammar is slow.
        self.is_calm = pick.random() < 0.2
        self.salts = pick.choice([[b""], [b""], [b"a"], [b"", b"a", b"b"]])
        self.pick_caller = partial(random.Random(seed).choice, CALLERS[: 1 + seed % 5 // 2])
        self.pick_adapter = partial(random.Random(-seed).choice, ADAPTERS[: 1 if seed % 4 else 3])
        self.priorities = pick.choice([[0], [0], [0, 1], [-(2**63), -1, 0, 2**63 - 1]])
        self.grammar_share = pick.choice([0, 0.1, 0.1, 0.8])
        self.penalty_share = pick.choice([0, 0.3, 0.9])
        self.stems = [self._tokens(pool_tokens) for _ in range(2)]
        self.results, self.truths, self.in_flight = Results(self.scheduler), [], deque()
        self.live, self.paused, self.seen = [], set(), Counter()
        self.admitted = WeakSet()
        self.masked = {}  # by id: the scheduler's own sequences that have a grammar

    def run(self):
        is_guessing = self.random.random() < 0.5
        with patch.object(ngrams, "Drafter", partial(Guesser, self) if is_guessing else Drafter):
            return self._run()

    def _run(self):
        pick = self.random
        to_come, burstiness = pick.randint(1, 6 if self.favours_drafts else 13), pick.random()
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
        for part in filter(None, [self.draft_model, self.images]):
            self.seen += part.seen
        return self.seen + Counter(self.scheduler.stats()._asdict())

    def _watch_the_cache(self):
        """A wrong block is a fault even if nobody comes to share it."""
        cache, self.offers, last_named = self.scheduler.cache, [], []

        def note_keys(sequence, indexes, group, keys):
            for index, key in zip(indexes, keys(sequence, indexes), strict=True):
                last_named[:] = key, group, sequence.id, index
                yield key

        def note_offer(block, key, publish=cache.pool.publish):
            assert key == last_named[0]
            self.offers.append(tuple(last_named))
            return publish(block, key)

        cache.pool.publish = note_offer
        for manager in cache.managers:
            manager._keys = partial(note_keys, group=manager.group, keys=manager._keys)

    def _audit(self):
        scheduler = self.scheduler
        try:
            scheduler.audit()
        except AssertionError as error:
            raise AssertionError("the block pool does not match the block tables") from error
        while self.offers:
            self._check_cached(*self.offers.pop())
        stats = scheduler.stats()
        unfinished = sum(each.finish is None for each in self.live)
        assert stats.running + stats.queued + stats.preempted == unfinished
        for flow, count in Counter(each.flow for each in scheduler.running).items():
            assert flow.running == count

    def _check_cached(self, key, group, sequence_id, index):
        pool, size = self.scheduler.cache.pool, self.capacity.block_tokens
        hashes = self.truths[sequence_id].hashes[index * size : (index + 1) * size]
        is_state = group.kind == pb.CACHE_KIND_STATE
        for block in pool.find([key]):
            for page in pool.pages(block):
                _, values = self.shard.page(page)
                assert is_state or values == hashes, "a cached block is wrong"
                assert not is_state or values == size * hashes[-1:], "a snapshot is wrong"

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
            ends = tuple(pick.randint(0, length) for _ in range(pick.choice([0, 0, 1, 2])))
            own_params = params if pick.random() < 0.5 else self._params()
            tiles = self.images.tiles(length, self.scheduler.encoder.pixels) if self.images else ()
            prompts.append(Prompt(tokens, limit, own_params, ends, tiles))
        self.seen["mixed_params"] += any(each.params != prompts[0].params for each in prompts)
        sequences = self.results.add(prompts, pick.choice(self.priorities), self.pick_caller())
        self.truths += map(Truth, sequences)
        self.live += sequences

    def _params(self):
        pick = self.random
        is_scored, may_stop = pick.random() < 0.3, not self.is_calm
        penalties = [pick.choice(list(PENALTIES.items()))] * (pick.random() < self.penalty_share)
        params = SamplingParams(
            n=pick.choice([1, 1, 1, 2]),
            sampling=pb.Sampling(
                logprobs=pb.LOGPROBS_RAW * is_scored,
                top_tokens=pick.randint(0, 2) * is_scored,
                **dict(penalties),
            ),
            seed=pick.getrandbits(32),
            end_tokens=frozenset([END_TOKEN] if may_stop and pick.random() < 0.8 else []),
            has_stop_strings=may_stop and pick.random() < 0.5,
            prompt_logprobs=is_scored and pick.random() < 0.6,
            grammar=GRAMMAR if pick.random() < self.grammar_share else None,
            cache_salt=pick.choice(self.salts),
            adapter=self.pick_adapter(),
        )
        own = random.Random(params.seed)
        params.sampling.logprob_tokens.extend(own.sample(range(9), own.randint(0, 3) * is_scored))
        top_tokens, is_once = own.randint(0, 2), own.random() < 0.5
        return replace(params, prompt_top_tokens=top_tokens, scores_prompt_once=is_once)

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
                for kind in self.kinds:
                    self.seen[f"discarded_samples_with_{kind}"] += sequence.pending
                sequence.masks_ready = len(sequence.output) + (chance < 0.08)
                self.scheduler.discard_pending(sequence)
                assert sequence.slot is None
                assert sequence is not sequence.request.caller.promoted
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
                cause = "to_admit" if step and step.admitted else "for_pages"
                self.seen[f"preempted_{cause}"] += 1
                callers = {each.request.caller.name for each in step.admitted} if step else set()
                self.seen["preempted_by_another_caller"] += bool(
                    callers - {sequence.request.caller.name}
                )
                self.seen["preempted_while_stalled"] += sequence.is_waiting_for_mask
                if cause == "for_pages" and step:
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
                self.seen["drafts_with_windows"] += "window" in self.kinds
                if "state" in self.kinds:
                    outcome = "accepted" if len(added) > len(draft) else "rejected"
                    self.seen[f"drafts_{outcome}_with_a_state"] += 1
                    self.seen["drafts_with_window_and_state"] += "window" in self.kinds
                    self.seen["drafts_of_a_preempted_state"] += sequence.slot is None
                blocks = ceil_div(sequence.computed, self.capacity.block_tokens)
                for manager in self.scheduler.cache.managers:
                    if table := manager.tables.get(sequence):
                        end = table.first + len(table.blocks)
                        needed = 1 if manager.group.kind == pb.CACHE_KIND_STATE else blocks
                        assert end == needed, "a rejected draft keeps its blocks"
            elif added == draft[: len(added)]:
                self.seen[f"{sequence.finish.name.lower()}_inside_a_draft"] += 1
        if output.finished or step.drafts:  # any other result leaves the pool as it was
            self._audit()

    def _send(self, step):
        plan, scheduler = step.plan, self.scheduler
        assert max(plan.drafts[:], default=0) <= self.draft_tokens
        if len(scheduler.in_flight) == 2:
            first = scheduler.in_flight[0]
            assert first.drafts.keys().isdisjoint(step.sampled)
            assert step.drafts.keys().isdisjoint(first.sampled)
        self.seen["waits_for_the_encoder"] += bool(scheduler.encoder.refusals)
        self.seen["drafts_side_by_side"] += len(step.drafts) > 1
        self._count_lagging(step)
        assert 0 < len(plan.token_ids) <= self.step_tokens, "a step has too many tokens"
        assert step.masked == [each for each in step.sampled if each.params.grammar]
        for sequence in step.masked:
            assert sequence.produced <= sequence.masks_ready, "it samples without a mask"
        for sequence in step.admitted:
            assert sequence.request_id not in self.paused
            # With a state, it may wait a step for the snapshot that another sequence is taking.
            has_chunk = sequence.slot in plan.spans[::3]
            assert has_chunk or "state" in self.kinds, "it was admitted without pages for a chunk"
            assert sequence.ever_computed
            self.admitted.add(sequence)
            self.seen["promotions"] += sequence.priority != sequence.request.priority
            if sequence.params.grammar:
                self.masked[sequence.id] = sequence
        self.in_flight.append(self.shard.run(plan, [self.truths[s.id] for s in step.admitted]))
        assert len(self.in_flight) <= 2
        self._check_size(plan)
        self._check_windows()
        if step.admitted:
            self._count_reuse(step)
        self._audit()

    def _count_lagging(self, step):
        lengths = dict(zip(step.plan.spans[::3], step.plan.spans[2::3], strict=True))
        for sequence in self.scheduler.running:
            known = lengths.get(sequence.slot, 0) - len(step.drafts.get(sequence, ()))
            if known > 1 and not step.is_prefill:
                self.seen["recomputed_with_a_draft"] += sequence in step.drafts
                self.seen["recomputed_without_a_draft"] += sequence not in step.drafts

    def _check_size(self, plan):
        """Warmup measures a plan of these sizes."""
        writes = len(plan.table_writes) // TABLE_WRITE_BYTES
        context = self.capacity.max_total_tokens
        assert writes <= self.most_table_writes, "a plan has too many table writes"
        assert len(plan.swap_out) <= self.capacity.swap_pages
        assert len(plan.swap_in) <= min(writes, self.capacity.swap_pages)
        history = sum(len(start.token_history) // 4 for start in plan.slot_starts)
        assert history < MAX_HISTORY_TOKENS + context, "a plan has too much token history"
        self.seen["plans_full_of_history"] += history >= MAX_HISTORY_TOKENS
        self.seen["plans_full_of_table_writes"] += writes >= MAX_TABLE_WRITES

    def _check_windows(self):
        scheduler = self.scheduler
        for manager in scheduler.cache.managers:
            if tokens := manager.group.window:
                most = ceil_div(tokens, self.capacity.block_tokens) + 1
                for sequence, table in manager.tables.items():
                    is_drafting = any(sequence in step.drafts for step in scheduler.in_flight)
                    assert is_drafting or len(table.blocks) <= most, "a window keeps passed blocks"

    def _count_reuse(self, step):
        for copy in step.plan.swap_in:
            table, _ = self.shard.page(copy.device_page)
            if table is not None:
                self.seen[f"{KINDS[self.shard.groups_of_tables[table].kind]}_swap_ins"] += 1
        slots = step.plan.spans[::3]
        self.seen["waits_for_a_snapshot"] += any(each.slot not in slots for each in step.admitted)

    def _check_outcome(self):
        scheduler = self.scheduler
        assert scheduler.plan() is None
        stats = scheduler.stats()
        assert stats.used_pages == stats.swapped_pages == 0
        assert stats.running == stats.queued == stats.preempted == 0
        self.masked.clear()
        assert not self.admitted, "it keeps a sequence that has ended"
        assert not (scheduler.queue.callers)
        assert not (scheduler.batch.running_changes)
        for sequence, truth in zip(self.results.sequences, self.truths, strict=True):
            self._check_sequence(sequence, truth)

    def _check_sequence(self, sequence, truth):
        cached, groups = sequence.cached_tokens or 0, self.capacity.cache_groups
        self.seen["cached_tokens"] += cached
        self.seen["salted_cache_hits"] += bool(cached and sequence.prompt.params.cache_salt)
        self.seen["adapter_cache_hits"] += bool(cached and sequence.prompt.params.adapter)
        self.seen["hits_inside_a_tile"] += any(
            each.start < cached < each.stop for each in sequence.prompt.tiles
        )
        self.seen["hits_past_a_window"] += any(0 < each.window < cached for each in groups)
        self.seen["snapshot_hits"] += bool(cached and "state" in self.kinds)
        self.seen["hits_in_all_three_kinds"] += bool(cached and len(self.kinds) == 3)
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
            listed = params.sampling.logprob_tokens
            assert len(logprobs.listed) == count * len(listed)
            size = kept * len(listed)
            assert list(logprobs.listed[:size]) == truth.listed_logprobs(listed)[:size]
        if sequence.finish is FinishReason.CANCELLED:
            return
        assert kept == len(truth.output)
        assert truth.finish in (sequence.finish, FinishReason.STOP_STRING)
        assert 0 <= sequence.cached_tokens < len(sequence.prompt.tokens)
        is_left_to_first = params.scores_prompt_once and sequence.choice
        expected = truth.prompt_logprobs if params.prompt_logprobs and not is_left_to_first else []
        assert len(sequence.prompt_logprobs.top_ids) == len(expected) * params.prompt_top_tokens
        assert list(sequence.prompt_logprobs.logprobs) == expected


def simulate(seeds):
    """Return counts of what happened, to show that the hard cases did."""
    seen = Counter()
    with (
        patch.object(admission, "PATIENCE_STEPS", PATIENCE_STEPS),
        patch.object(batch, "AGING_STEPS", AGING_STEPS),
        patch.object(encoder, "PROTECTED_STEPS", PROTECTED_STEPS),
        patch.object(cache_groups, "MAX_TABLE_WRITES", MAX_TABLE_WRITES),
        patch.object(step_module, "MAX_TABLE_WRITES", MAX_TABLE_WRITES),
        patch.object(step_module, "MAX_HISTORY_TOKENS", MAX_HISTORY_TOKENS),
    ):
        for seed in seeds:
            try:
                seen += Simulation(seed).run()
            except Exception as error:
                error.add_note(f"To replay: simulate([{seed}])")
                raise
    return seen
