"""Admission keeps a small pool busy on a realistic workload. Times are simulated."""

import pytest

from tests.support.simulated_time import serve_backlog

SEEDS = [0, *(pytest.param(seed, marks=pytest.mark.soak) for seed in range(1, 5))]


@pytest.mark.parametrize("seed", SEEDS)
def test_loose_limits_cost_little_throughput_and_little_recomputing(seed):
    projected = serve_backlog(seed, has_exact_limits=False)
    reserved = serve_backlog(seed, has_exact_limits=False, reserves_in_full=True)
    assert projected.tokens_a_second >= 2.5 * reserved.tokens_a_second
    assert projected.recomputed_share <= 0.02


@pytest.mark.parametrize("seed", SEEDS)
def test_exact_limits_cost_no_recomputing(seed):
    projected = serve_backlog(seed, has_exact_limits=True)
    reserved = serve_backlog(seed, has_exact_limits=True, reserves_in_full=True)
    assert projected.recomputed_share == 0
    assert projected.tokens_a_second > 1.2 * reserved.tokens_a_second


@pytest.mark.parametrize("seed", SEEDS)
def test_replies_that_triple_in_length_midway_cause_no_thrashing(seed):
    assert serve_backlog(seed, has_exact_limits=False, later_growth=3).recomputed_share <= 0.02
