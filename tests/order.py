"""An order of tests in which no worker is left with slow ones at the end."""

# Those that start processes, compile much or time something; the slowest first.
SLOW = (
    *("jax/test_expert_parallel", "jax/test_collective", "jax/test_two_processes", "test_docs"),
    *("benchmark/test_peers", "xla/test_processes", "collective/", "jax/", "test_loading"),
    *("stress/", "cli/", "ops/grouped/test_fp8.py::test_every_variant", "plans/", "xla/"),
)


def _rank(item):
    path = item.nodeid.removeprefix("tests/")
    return next((rank for rank, it in enumerate(SLOW) if path.startswith(it)), len(SLOW))


def slow_first(items, workers):
    """With `--dist worksteal`, each worker gets one stretch of the list, and others steal from its
    end. So slow tests are dealt to the starts. The rest stay together, as they share kernels."""
    slow = sorted((item for item in items if _rank(item) < len(SLOW)), key=_rank)
    quick = [item for item in items if _rank(item) == len(SLOW)]
    ordered = []
    for worker in range(workers):
        dealt = slow[worker::workers]
        room = max((len(items) - len(ordered)) // (workers - worker) - len(dealt), 0)
        ordered += dealt + quick[:room]
        quick = quick[room:]
    return ordered + quick
