"""Many requests that arrive at once for a pool that is too small for them, in simulated time."""

import random
from array import array
from collections import deque
from collections.abc import Callable
from statistics import mean
from typing import NamedTuple

from plimsoll_proto import shard_pb2 as pb
from plimsoll_router.engine.scheduling.scheduler import Scheduler
from plimsoll_router.messages import AddRequest, Prompt, SamplingParams
from tests.support.baselines import AdmitWhatFits, FullReservation
from tests.support.capacities import pool_of

BLOCK_TOKENS, STEP_TOKENS, BATCH_SIZE = 32, 512, 256
SECONDS_A_STEP, SECONDS_A_TOKEN = 0.010, 0.00005
END_TOKEN = 0


class Traffic(NamedTuple):
    requests: int
    pool_tokens: int
    context: int
    # From a random generator and how far through the traffic it is: prompt and output lengths.
    lengths: Callable[[random.Random, float], tuple[float, float]]
    # Otherwise no request gives a token limit, so each may fill the context.
    has_exact_limits: bool = False

    @property
    def max_recomputed_share(self):
        return 0.02 if self.has_exact_limits else 0.05


def chat(pick, _):
    return min(1024, pick.lognormvariate(5.2, 0.8)), pick.lognormvariate(5.2, 0.9)


def heavy_tailed(pick, _):
    return 80 * pick.paretovariate(1.2), 50 * pick.paretovariate(1.2)


def reasoning(pick, _):
    return pick.lognormvariate(5.2, 0.8), pick.lognormvariate(7.3, 0.7)


def shifting(first, second):
    """Chats whose outputs are scaled by one factor, and from halfway by the other."""

    def lengths(pick, progress):
        prompt, output = chat(pick, progress)
        return prompt, output * (first if progress < 0.5 else second)

    return lengths


def short(pick, _):
    return pick.randint(1, 300), pick.randint(1, 40)


TRAFFIC = {
    "cold start": Traffic(150, 16_384, 4096, chat),
    "chats": Traffic(1000, 16_384, 4096, chat),
    "heavy tails": Traffic(1000, 16_384, 8192, heavy_tailed),
    "reasoning": Traffic(400, 65_536, 16_384, reasoning),
    "outputs triple": Traffic(800, 16_384, 4096, shifting(1, 3)),
    "outputs shrink": Traffic(800, 16_384, 4096, shifting(3, 0.3)),
    "exact limits": Traffic(1000, 16_384, 4096, chat, has_exact_limits=True),
    "exact limits, small pool": Traffic(500, 2048, 2048, short, has_exact_limits=True),
}


class Outcome(NamedTuple):
    tokens_a_second: float
    # Of the tokens in all prompts and outputs.
    recomputed_share: float
    # Over the steps that left requests waiting: the mean use of the pool, the slots or the step's
    # tokens, whichever was fullest.
    use_while_waiting: float


def serve(traffic, seed, policy=Scheduler):
    blocks = traffic.pool_tokens // BLOCK_TOKENS
    capacity = pool_of(blocks, traffic.context, block_tokens=BLOCK_TOKENS)
    scheduler = policy(capacity, STEP_TOKENS, BATCH_SIZE)
    pick, outputs, all_tokens = random.Random(seed), [], 0
    params = SamplingParams(end_tokens=frozenset([END_TOKEN]))
    for index in range(traffic.requests):
        prompt, output = traffic.lengths(pick, index / traffic.requests)
        prompt = max(1, min(round(prompt), traffic.context * 3 // 4))
        outputs.append(max(1, min(round(output), traffic.context - prompt)))
        limit = outputs[-1] if traffic.has_exact_limits else traffic.context - prompt
        scheduler.add(AddRequest(index, [Prompt(array("i", [index]) * prompt, limit, params)]))
        all_tokens += prompt + outputs[-1]

    seconds, generated, uses, results = 0.0, 0, [], deque()
    while True:
        while step := scheduler.plan():
            seconds += SECONDS_A_STEP + SECONDS_A_TOKEN * len(step.token_ids)
            tokens = [int(len(s.output) + s.pending < outputs[s.id]) for s in step.sampled]
            results.append(pb.StepResult(number=step.plan.number, token_ids=tokens))
            stats = scheduler.stats()
            if stats.queued or stats.preempted:
                shares = stats.used_pages / blocks, stats.running / BATCH_SIZE
                uses.append(max(*shares, len(step.token_ids) / STEP_TOKENS))
        if not results:
            break
        generated += len(scheduler.complete(results.popleft()).token_ids)
    assert generated == sum(outputs)
    recomputed = scheduler.stats().recomputed_tokens / all_tokens
    return Outcome(generated / seconds, recomputed, sum(uses) / len(uses))


def compare(traffic, seeds):
    """The mean outcomes of the scheduler, admit-what-fits and full reservation, in that order.

    One run's throughput depends by a few percent on when its last long output happens to start.
    """
    return [
        Outcome(*map(mean, zip(*(serve(traffic, seed, policy) for seed in seeds), strict=True)))
        for policy in (Scheduler, AdmitWhatFits, FullReservation)
    ]
