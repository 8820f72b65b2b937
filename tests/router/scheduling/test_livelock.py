"""Priorities, promotions and callers' turns never preempt each other in a cycle.

A cycle needs a pool with room for about one sequence, and prefills that outlast the waits after
which a sequence may preempt another. Each prefill is then lost before it samples.
"""

import random

import pytest

from plimsoll_proto.cache_groups import pages_for_sequence
from plimsoll_router.engine.scheduling import admission, batch
from tests.support.capacities import full, pool_of, state, window
from tests.support.stepper import Stepper, prompt

BLOCK, CONTEXT = 16, 64
GROUPS = [full()], [full()], [full(), window(12)], [full(), state()], [state()]


@pytest.mark.parametrize("steps", [300, 600, 900])
def test_two_callers_with_long_prompts_of_two_priorities(steps):
    server = Stepper(pool_tokens=4096, step_tokens=2, batch_size=1, caches_prefixes=False)
    for caller in "ab":
        server.add(prompt(2 * steps, 4), caller=caller)
    for caller in "abab":
        server.add(prompt(2 * steps, 4), caller=caller, priority=-1)
    assert server.finish() < 3 * 6 * steps


def serve(pick, is_endless):
    """The first requests finish, even if others go on arriving."""
    batch_size, groups = pick.choice([1, 2, 2, 3]), pick.choice(GROUPS)
    step_tokens, callers = pick.randint(batch_size, 6), "abcd"[: pick.randint(2, 4)]
    least = pages_for_sequence(groups, BLOCK, CONTEXT, step_tokens)
    server = Stepper(
        capacity=pool_of(pick.randint(least, 3 * least // 2), CONTEXT, groups, BLOCK),
        step_tokens=step_tokens,
        batch_size=batch_size,
        caches_prefixes=pick.random() < 0.3,
    )

    def unfinished():
        return len(server.results.sequences) - len(server.finished)

    def add():
        count = pick.choice([1, 1, 2, 3])
        prompts = [prompt(pick.randint(20, 50), pick.randint(1, 14)) for _ in range(count)]
        server.add(*prompts, caller=pick.choice(callers), priority=pick.randint(-2, 1))

    for _ in range(pick.randint(3, 9)):
        add()
        for _ in range(pick.choice([0, 0, 2, 9])):
            server.step(unfinished() > 0)
    first = server.results.sequences[:]
    while any(each.finish is None for each in first):
        assert server.steps < 20_000, "it never ends"
        if is_endless and unfinished() < len(first) + 4:
            add()
        server.step()


@pytest.mark.parametrize("is_endless", [False, True])
@pytest.mark.parametrize(
    "seeds",
    [range(100), pytest.param(range(100, 2000), marks=pytest.mark.soak)],
    ids=["few", "many"],
)
def test_random_callers_and_priorities(monkeypatch, seeds, is_endless):
    monkeypatch.setattr(admission, "PATIENCE_STEPS", 3)
    monkeypatch.setattr(batch, "AGING_STEPS", 5)
    for seed in seeds:
        try:
            serve(random.Random(seed), is_endless)
        except AssertionError as error:
            error.add_note(f"The seed is {seed}.")
            raise
