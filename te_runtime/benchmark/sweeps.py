"""`sweep`: checking and timing every combination of some shapes and options."""

import os
import sys
import tempfile
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeAlias

from te_runtime.api import dispatch
from te_runtime.api.distributed.communicator import Communicator
from te_runtime.benchmark import profile, suite
from te_runtime.benchmark.calls import Calls
from te_runtime.benchmark.collective import DEFAULT_RANKS, Collective, size_of
from te_runtime.benchmark.environment import describe_run
from te_runtime.benchmark.files import PathLike
from te_runtime.benchmark.grid import Case, Grid, several
from te_runtime.benchmark.results import IMAGES, Sweep, beside_earlier, destination
from te_runtime.benchmark.roofline import Roofline
from te_runtime.benchmark.row import PEERS, Row, reason
from te_runtime.benchmark.sources import workloads
from te_runtime.benchmark.suite import Method
from te_runtime.benchmark.table import printable
from te_runtime.benchmark.workload import count, duration, one_of
from te_runtime.core.aliases import DTypeLike
from te_runtime.executors.device import Device
from te_runtime.executors.timing import LEAST_ROUNDS, ROUND_SECONDS

MOST_ROUNDS = 100
MOST_RANKS = 64  # to start on one machine
_LONGEST_ROUND = 60  # seconds
Names: TypeAlias = str | Iterable[str] | None
Counts: TypeAlias = int | Iterable[int] | None


def sweep(
    shapes: Any = None,
    *,
    model: PathLike | None = None,
    tokens: Counts = None,
    tensor_parallel: int = 1,
    expert_parallel: int = 1,
    dtypes: DTypeLike = None,
    rhs_dtypes: DTypeLike = None,
    grad_dtypes: DTypeLike = None,
    out_dtypes: DTypeLike = None,
    layouts: Names = None,
    scalings: Any = None,
    epilogues: Names = None,
    algorithms: int | str | Iterable[int | str] | None = None,
    batches: Counts = None,
    groups: Counts = None,
    top_k: Counts = None,
    passes: Names = None,
    collectives: Names = None,
    ranks: int | Communicator | None = None,
    implementations: Names = None,
    peers: Names = tuple(PEERS),
    savings: bool | None = None,
    rounds: int | None = None,
    round_seconds: float = ROUND_SECONDS,
    save: PathLike | Iterable[PathLike] | None = None,
    progress: bool = True,
) -> Sweep:
    """Check and time every combination, on the default device. Each axis is one value or several.

    A row that fails says why, and the sweep goes on. Ctrl-C saves and returns what was measured.

    Args:
        shapes: (M, N, K), a list of those, a dict of them by name, what `record` gives, or the
            path of a CSV or a log.
        model: in place of shapes, the path of a Hugging Face config.json.
        tokens, tensor_parallel: the model's batch, and how many ranks share its weights.
        expert_parallel: how many ranks share its experts, each with `tokens` of its own.
        dtypes: of both operands. By default bf16, or the type that each scaling mode takes.
        rhs_dtypes: of the weights, if it differs. They may be "int4" or "int8".
        grad_dtypes: of the result's gradient, in dgrad and wgrad.
        out_dtypes: of the result.
        layouts: "NN", "TN" (the default), "NT" or "TT", for dense products.
        scalings: scaling modes, for FP8 and FP4.
        epilogues: such as "none", "bias_gelu", "swiglu_aux", "dswiglu" or "add".
        algorithms: "default", indices into a plan's algorithms, or "all".
        batches: batch counts of dense products.
        groups: makes the products grouped: M rows over weights of [groups, K, N].
        top_k: with groups, times the whole layer: M tokens, K features, N hidden features.
        passes: "forward", "dgrad" or "wgrad" of a layer with these sizes. By default the first,
            and all for grouped products that are not a model's.
        collectives: "all-gather" or "reduce-scatter"; the sizes are the whole product's.
        ranks: how many to start for those, 2 by default; or a Communicator, on each of its ranks.
        implementations: of grouped or collective products.
        peers: those of "xla" and "torch" to time beside each row.
        savings: also time each product's other algorithms, and FP8. By default for a recording.
        rounds: how often each row is timed. By default 7, and on a GPU more until it is precise.
        round_seconds: the least length of a timing.
        save: paths ending in .json, .csv, .png or .svg. They are checked before measuring.
        progress: show a bar, and each failure, on stderr.
    """
    tokens = None if tokens is None else several(tokens, lambda it: count(it, "tokens"))
    listed = workloads(shapes, model, tokens, tensor_parallel, expert_parallel, passes)
    if model is not None and any(it is not None for it in (groups, collectives, top_k)):
        raise ValueError(
            "a model gives one rank's own products; leave out groups and collectives, and top_k"
        )
    cases = Grid(
        dtypes=dtypes,
        rhs_dtypes=rhs_dtypes,
        grad_dtypes=grad_dtypes,
        out_dtypes=out_dtypes,
        batches=batches,
        top_k=top_k,
        layouts=layouts,
        scalings=scalings,
        epilogues=epilogues,
        algorithms=algorithms,
        groups=groups,
        passes=passes,
        collectives=collectives,
        implementations=implementations,
    ).cases(listed)
    communicates = any(isinstance(case.problem, Collective) for case in cases)
    members = _members(ranks, communicates)
    speaks = not isinstance(members, Communicator) or members.rank == 0
    saves = isinstance(shapes, Calls) if savings is None else savings
    method = replace(_method(peers, rounds, round_seconds), savings=bool(saves))
    paths = several([save] if isinstance(save, os.PathLike) else save, destination)
    run = describe_run(method.target, communicates)
    rows, interrupted = _measure(cases, method, members, visible=progress and speaks)
    if len(tokens or ()) <= 1 and profile.is_one_program(cases):
        rows = profile.with_shares(rows)
    run = replace(
        run,
        peak_tflops=method.roofline.peak_tflops,
        copy_bytes_per_second=method.roofline.copy_bytes_per_second,
        interrupted=interrupted,
    )
    results = Sweep(run, tuple(rows))
    if rows and speaks:
        whole = not interrupted and any(row.seconds for row in rows)
        _save(results, paths if whole else tuple(map(beside_earlier, paths)))
    return results


def _members(ranks: int | Communicator | None, communicates: bool) -> int | Communicator:
    if ranks is None:
        return DEFAULT_RANKS
    if not communicates:
        raise ValueError("ranks needs collectives")
    return ranks if isinstance(ranks, Communicator) else count(ranks, "ranks", MOST_RANKS)


def _method(peers: Names, rounds: int | None, round_seconds: float) -> Method:
    names = several(peers, lambda it: one_of(it, tuple(PEERS), "one of peers"))
    rounds = None if rounds is None else count(rounds, "rounds", MOST_ROUNDS)
    seconds = duration(round_seconds, "round_seconds", _LONGEST_ROUND)
    target = dispatch.default_target()
    if rounds is None and not isinstance(target, Device):
        rounds = LEAST_ROUNDS
    return Method(target, Roofline(target, rounds, seconds), names, rounds, round_seconds=seconds)


def _measure(
    cases: list[Case], method: Method, ranks: int | Communicator, *, visible: bool
) -> tuple[list[Row], bool]:
    """The rows, and whether Ctrl-C cut them short."""
    rows: list[Row] = []
    try:
        with _progress_bar(len(cases), visible) as show:
            for done, case in enumerate(cases):
                show(done, suite.blank_row(case.name, case.problem, ranks=size_of(ranks)).label)
                first = len(rows)
                if isinstance(case.problem, Collective):
                    rows += suite.measure_collective(case, method, ranks)
                else:
                    rows += (profile.measure if method.savings else suite.measure)(case, method)
                rows[first:] = [replace(row, count=case.count) for row in rows[first:]]
                for row in rows[first:]:
                    _log(f"failed: {row.label}: {row.failure}", visible and bool(row.failure))
    except KeyboardInterrupt:
        return rows, True
    return rows, False


def _log(text: str, visible: bool) -> None:
    if visible and sys.stderr:
        with suppress(OSError):  # a closed pipe must not end the sweep
            print(printable(text), file=sys.stderr, flush=True)


@contextmanager
def _progress_bar(total: int, visible: bool) -> Iterator[Callable[[int, str], None]]:
    """Yields `show(done, label)`, which redraws a bar in a terminal or notebook, and else logs."""
    from rich.console import Console
    from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn

    is_notebook = "ipykernel" in sys.modules  # rich's own display there would need ipywidgets
    console = Console(file=sys.stderr, force_jupyter=False, force_terminal=is_notebook or None)
    if not (visible and sys.stderr and console.is_interactive):
        yield lambda done, label: _log(f"[{done + 1}/{total}] {label}", visible)
        return
    columns = BarColumn(20), MofNCompleteColumn(), TextColumn("{task.description}", markup=False)
    with Progress(  # a refreshing thread would disturb the timings
        *columns, console=console, auto_refresh=False, transient=True, redirect_stdout=False
    ) as bar:
        task = bar.add_task("", total=total)
        yield lambda done, it: bar.update(task, completed=done, description=it, refresh=True)


def _save(results: Sweep, paths: tuple[Path, ...]) -> None:
    """Data before plots. A failure only warns, because raising it would lose the rows."""
    failures = []
    for path in sorted(paths, key=lambda path: path.suffix.lower() in IMAGES):
        try:
            results.save(path)
        except (Exception, KeyboardInterrupt) as error:
            failures.append(f"{path} was not written ({reason(error)})")
    if failures:
        warnings.warn(f"{'; '.join(failures)}. {_rescue(results)}", SaveWarning, stacklevel=3)


def _rescue(results: Sweep) -> str:
    try:
        path = Path(tempfile.mkdtemp(prefix="te-runtime-"), "sweep.json")
        results.save(path)
    except OSError as error:
        return f"Nor could a temporary file be ({reason(error)})"
    return f"The rows are in {path}"


class SaveWarning(UserWarning):
    """A sweep was measured, but could not be written where it was asked to be."""
