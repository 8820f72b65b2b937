"""Drives the real scheduler one step at a time, with a model that always samples token 1."""

from array import array
from itertools import count

from plimsoll_proto import shard_pb2 as pb
from plimsoll_proto.cache_groups import pages_for_sequence
from plimsoll_router.engine.scheduling.scheduler import Scheduler
from plimsoll_router.messages import Prompt, SamplingParams
from tests.support.capacities import pool_of
from tests.support.step_outputs import Results

_UNIQUE = count(2)


def prompt(length, max_new_tokens, prefix=(), **params):
    """After its prefix, it has nothing in common with any other prompt. It has an end token."""
    tokens = array("i", prefix) + array("i", [next(_UNIQUE)]) * length
    return Prompt(tokens, max_new_tokens, SamplingParams(**{"end_tokens": frozenset([0])} | params))


class Stepper:
    def __init__(self, pool_tokens=2**17, step_tokens=512, batch_size=16, capacity=None, **options):
        capacity = capacity or pool_of(pool_tokens // 32, pool_tokens)
        self.pages = capacity.pages
        self.scheduler = Scheduler(capacity, step_tokens, batch_size, **options)
        self.results = Results(self.scheduler)
        self.steps = 0  # that have been completed
        self.finished = []  # in order

    @property
    def stats(self):
        return self.scheduler.stats()

    @property
    def cached_tokens(self):
        return sum(each.cached_tokens or 0 for each in self.results.sequences)

    def add(self, *prompts, **options):
        """Return the request's first sequence."""
        return self.results.add(list(prompts), **options)[0]

    def running(self, sequence):
        """How many sequences of this one's request are running."""
        return sum(each.request_id == sequence.request.id for each in self.scheduler.running)

    def step(self, count=1):
        """Afterwards two steps are in flight, as they are when a request reaches a busy server."""
        for _ in range(count):
            self._plan()
            step = self.scheduler.in_flight[0]
            tokens = [1] * (len(step.sampled) + sum(step.plan.drafts))
            output = self.results.complete(pb.StepResult(number=step.plan.number, token_ids=tokens))
            self.finished += [self.results.sequences[id_] for id_ in output.finished]
            self.steps += 1
            self._plan()

    def steps_until(self, condition, limit=20_000):
        first = self.steps
        while not condition():
            assert self.steps - first < limit, "it takes too many steps"
            self.step()
        return self.steps - first

    def steps_to_first_token(self, *prompts, **options):
        sequence = self.add(*prompts, **options)
        return self.steps_until(lambda: sequence.output)

    def finish(self):
        return self.steps_until(lambda: len(self.finished) == len(self.results.sequences))

    def _plan(self):
        while self.scheduler.plan():
            pass


def busy_server(groups):
    """Its pool has room for a few chats, and has no free pages, as after any time in service."""
    pages = 12 * pages_for_sequence(groups, 32, 2048, 512)
    server = Stepper(capacity=pool_of(pages, 4096, groups))
    for _ in range(pages):
        server.add(prompt(40, 1))
    server.finish()
    return server
