"""The order of rounds and their estimate, on a pretend card whose clock swings."""

import itertools
from collections import Counter
from functools import partial

import numpy as np
import pytest

from te_runtime.executors.rounds import Rounds

SECONDS = np.array([1.0, 2.0, 1.5, 1.0])


def timed(pace, count, seconds=SECONDS):
    """`pace` gets the candidates so far, and gives the last one's factor."""
    order = []

    def timer(index):
        order.append(index)
        return seconds[index] * pace(order)

    rounds = Rounds([partial(timer, index) for index in range(len(seconds))])
    for _ in range(count):
        rounds.add()
    return rounds, order


def worst_ratio_error(seconds):
    return np.ptp(np.log(seconds / SECONDS))


def test_each_candidate_follows_each_other_about_as_often():
    _, order = timed(lambda _: 1, 40)
    assert all(sorted(order[at : at + 4]) == [0, 1, 2, 3] for at in range(0, 160, 4))
    counts = [count for (a, b), count in Counter(itertools.pairwise(order)).items() if a != b]
    assert len(counts) == 12
    assert max(counts) - min(counts) <= 5  # plain shuffles leave twice that


@pytest.mark.parametrize("phase", range(6))
def test_a_swinging_clock_hardly_changes_the_ratios(phase):
    rounds, _ = timed(lambda order: 1 + 0.1 * np.sin(len(order) / 4 + phase), 14)
    assert worst_ratio_error(rounds.estimate().seconds) < 0.01


def test_a_frugal_candidate_is_not_charged_for_the_clock_that_it_leaves():
    rng = np.random.default_rng(0)

    def pace(order):
        return (1 - 0.1 * (order[-3:-1].count(1))) * rng.normal(1, 0.01)

    rounds, _ = timed(pace, 200)
    estimate, plain = rounds.estimate().seconds, np.exp(np.log(rounds.samples).mean(1))
    assert estimate[1] / estimate[0] <= 1.005 * plain[1] / plain[0]


def test_stalls_of_the_host_are_ignored():
    rounds, _ = timed(lambda order: 5 if len(order) in (3, 17) else 1, 7)
    assert rounds.estimate().seconds == pytest.approx(SECONDS)


@pytest.mark.parametrize("count", [3, 4])
def test_one_stall_in_a_few_rounds_is_ignored(count):
    rounds, _ = timed(lambda order: 5 if len(order) == 6 else 1, count)
    assert rounds.estimate().seconds == pytest.approx(SECONDS)


def test_the_error_is_that_of_the_estimates():
    rng = np.random.default_rng(0)
    estimates = [timed(lambda _: rng.normal(1, 0.03), 20)[0].estimate() for _ in range(30)]
    actual = np.std([np.log(it.seconds / SECONDS) for it in estimates])
    assert np.mean([it.error for it in estimates]) == pytest.approx(actual, rel=0.2)


def test_one_round_gives_its_timings_and_no_precision():
    seconds, error = timed(lambda _: 1, 1)[0].estimate()
    assert seconds == pytest.approx(SECONDS)
    assert error == np.inf
