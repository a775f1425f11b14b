"""Quick sweeps, and made-up results for the tests that measure nothing."""

import statistics

import te_runtime as ter
from te_runtime.benchmark.row import Row, Run, timed

QUICK = {"rounds": 2, "round_seconds": 1e-4, "progress": False, "peers": ()}


def quick_sweep(*shapes, device="cpu", **options):
    with ter.options(arch="sm_90" if device == "cpu" else None):
        return ter.sweep(*shapes, **QUICK | options)


def row(name="", samples=(1e-5, 1e-5), m=64, **facts):
    measured = timed(samples, 2.0 * m**3, statistics.median(samples))
    measured |= {"error": 1e-3, "correct": True, "noise": 0.0}
    return Row(name, "dense", m, m, m, "bf16", "none", "TN", **measured | facts)


def results(*rows, device="Card", **facts):
    facts = {"versions": {"cublaslt": "13.1.0"}, "peak_tflops": {"bf16": 700.5}} | facts
    return ter.Sweep(Run(device, "sm_90", "2026-01-01T00:00:00+00:00", **facts), rows)
