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
    ter.bench({name: make(name, 1e-3) for name in "abc"}, rounds=12)
    turns = [(name, len(list(calls))) for name, calls in itertools.groupby(log)][4:]
    assert min(count for _, count in turns) >= 30
    order = "".join(name for name, _ in turns if name != "a")
    assert "bb" in order or "cc" in order  # which a fixed order never gives


def test_noisy_callables_get_more_rounds_unless_their_number_is_given(costing):
    make, _ = costing
    rng = np.random.default_rng(0)
    steady, noisy = {"a": make("a", 0.04)}, {"a": lambda: make("a", rng.uniform(0.04, 0.05))()}
    assert len(ter.bench(steady)["a"].samples) == 7
    assert len(ter.bench(noisy)["a"].samples) == 42
    assert len(ter.bench(steady | {"b": noisy["a"]})["a"].samples) == 42
    assert len(ter.bench(noisy, rounds=9)["a"].samples) == 9


def test_extra_rounds_end_before_the_time_does(costing):
    make, _ = costing
    rng = np.random.default_rng(0)
    timer = timing.timer(lambda: make("a", rng.uniform(0.09, 0.1))(), lambda _: None)
    assert len(timing.time_interleaved([timer, timer], 2, 42, seconds=1.01)) == 5
    assert len(timing.time_interleaved([timer, timer], 2, 42, seconds=-1)) == 2
    assert len(timing.time_interleaved([timer, timer], 2, 42, agreed=lambda _: False)) == 2


def test_a_few_rounds_that_agree_are_not_trusted():
    assert len(timing.time_interleaved([lambda: 1.0], 4, 21)) == 7


def test_names_stay_text(costing):
    make, _ = costing
    text = repr(ter.bench({"[bold]x[/bold] :smile: \x1b[2J": make("a", 1e-2)}))
    assert r"[bold]x[/bold] :smile: \x1b[2J" in text


@pytest.mark.parametrize(
    ("functions", "options", "message"),
    [
        ({}, {}, "non-empty"),
        ({"a": 1}, {}, "not callable"),
        ({"a": int}, {"rounds": 0}, "rounds is 0"),
        ({"a": int}, {"rounds": 1001}, "from 1 to 1,000"),
        ({"a": int}, {"rounds": True}, "must be an integer"),
        ({"a": int}, {"round_seconds": None}, "round_seconds is None"),
    ],
)
def test_bad_arguments(functions, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        ter.bench(functions, **options)
