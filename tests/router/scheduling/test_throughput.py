"""Admission keeps a pool busy under a backlog, and recomputes little. Times are simulated."""

import pytest

from tests.support.backlogs import TRAFFIC, compare

QUICK = "cold start", "exact limits, small pool"


@pytest.mark.parametrize(
    ("name", "seeds"),
    [pytest.param(name, [0], id=name) for name in QUICK]
    + [
        pytest.param(name, range(1, 4), id=f"{name}, 3 seeds", marks=pytest.mark.soak)
        for name in TRAFFIC
    ],
)
def test_a_backlog_is_served_about_as_fast_as_by_the_better_simple_policy(name, seeds):
    ours, *baselines = compare(TRAFFIC[name], seeds)
    assert ours.tokens_a_second >= 0.95 * max(each.tokens_a_second for each in baselines)
    assert ours.recomputed_share < TRAFFIC[name].max_recomputed_share
    assert ours.use_while_waiting > 0.8
