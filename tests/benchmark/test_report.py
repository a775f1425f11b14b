import itertools
import json
from types import SimpleNamespace

import numpy as np
import pytest

import te_runtime as ter
from te_runtime.executors import timing


@pytest.fixture
def costing(monkeypatch):
    """Makes callables that advance a pretend clock, and logs the order in which they run."""
    clock = SimpleNamespace(now=0.0, log=[])
    monkeypatch.setattr(timing, "time", SimpleNamespace(perf_counter=lambda: clock.now))

    def make(name, seconds):
        def call():
            clock.now += seconds
            clock.log.append(name)

        return call

    return make, clock.log


def test_times_are_per_call_and_plain_data(costing):
    make, _ = costing
    report = ter.bench({"slow": make("a", 4e-3), "fast": make("b", 1e-3)}, flops=1e9)
    assert [t.seconds for t in report.timings] == pytest.approx([4e-3, 1e-3])
    assert report.noise == pytest.approx(0, abs=1e-9)
    assert json.loads(json.dumps(report.to_dict()))["timings"][1]["name"] == "fast"
    assert repr(report).splitlines()[3].split() == ["fast", "1,000.0", "0.0%", "4.000x", "1.0"]


def test_rounds_are_long_interleaved_and_shuffled(costing):
    make, log = costing
    ter.bench({name: make(name, 1e-3) for name in "abc"}, rounds=6)
    turns = [(name, len(list(calls))) for name, calls in itertools.groupby(log)][4:]
    assert min(count for _, count in turns) >= 30
    order = "".join(name for name, _ in turns if name != "a")
    assert "bb" in order or "cc" in order  # which a fixed order never gives


def test_a_slow_spell_does_not_change_the_ratios():
    """It starts in the middle of the third round, so the plain medians are 1 and 2.4."""
    pace = np.array([[1, 1, 1, 1.2, 1.2], [1, 1, 1.2, 1.2, 1.2], [1, 1, 1.2, 1.2, 1.2]])
    first, second, again = timing.steady_medians(pace * [[1], [2], [1]])
    assert (second / first, again / first) == pytest.approx((2, 1))


def test_names_stay_text(costing):
    make, _ = costing
    text = repr(ter.bench({"[bold]x[/bold] :smile: \x1b[2J": make("a", 1e-2)}))
    assert r"[bold]x[/bold] :smile: \x1b[2J" in text


@pytest.mark.parametrize(
    ("functions", "options", "message"),
    [
        ({}, {}, "non-empty"),
        ({"a": 1}, {}, "not callable"),
        ({"a": int}, {"rounds": 0}, "rounds=0"),
    ],
)
def test_bad_arguments(functions, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        ter.bench(functions, **options)
