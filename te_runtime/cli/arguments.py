"""The command line's grammar, and the problems that it describes."""

import argparse
import contextlib
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from te_runtime import __version__
from te_runtime.benchmark.calls import Calls
from te_runtime.benchmark.collective import KINDS
from te_runtime.benchmark.epilogues import GRAMMAR, epilogue_of
from te_runtime.benchmark.grid import Case, Grid
from te_runtime.benchmark.problems import LAYOUTS, PASSES
from te_runtime.benchmark.row import PEERS
from te_runtime.benchmark.sources import workloads
from te_runtime.benchmark.sweeps import MOST_ROUNDS
from te_runtime.benchmark.workload import DTYPES, RHS_DTYPES, Workload
from te_runtime.core.arch import ARCH_NAMES
from te_runtime.core.dtypes import FLOATS
from te_runtime.core.scaling import ScalingMode
from te_runtime.ops.collective.tunings import IMPLEMENTATIONS as SCHEDULES
from te_runtime.ops.gemm.select import BACKENDS

_LAYOUT_HELP = (
    "as cuBLAS names it. TN is [M,K] x [N,K]; NN is [M,K] x [K,N]; "
    "NT is [K,M] x [K,N]; TT is [K,M] x [N,K]"
)
_AXES = ("dtype", "layout", "scaling", "epilogue", "collective", "implementation")
_TYPES = ("rhs_dtype", "grad_dtype", "out_dtype")


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) == 0:
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive integer")
    return int(text)


def _seconds(text: str) -> float:
    with contextlib.suppress(ValueError):
        if 0 < float(text) < math.inf:
            return float(text)
    raise argparse.ArgumentTypeError(f"{text!r} is not a positive number of seconds")


def _algorithm(text: str) -> int | str:
    if not (text.isdecimal() or text in ("default", "all")):
        raise argparse.ArgumentTypeError(f"{text!r} is not an index, 'default' or 'all'")
    return int(text) if text.isdecimal() else text


def _epilogue(text: str) -> str:
    try:
        return epilogue_of(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def _add_problem_options(parser: argparse.ArgumentParser, *, several: bool) -> None:
    """With `several`, an option may be repeated, and each value adds rows."""

    def axis(flag: str, choices: Sequence[str] | None, text: str, **options: Any) -> None:
        action = "append" if several else "store"
        parser.add_argument(flag, choices=choices, action=action, help=text, **options)

    axis("--dtype", [str(dtype) for dtype in DTYPES], "of both operands", type=str.lower)
    weights = [*map(str, RHS_DTYPES), "int8"]
    axis("--rhs-dtype", weights, "of the weights, if it differs", type=str.lower)
    axis("--grad-dtype", [*map(str, DTYPES)], "of the result's gradient", type=str.lower)
    axis("--out-dtype", [*map(str, FLOATS)], "of the result", type=str.lower)
    axis("--scaling", [it.value for it in ScalingMode], "of narrow operands", type=str.lower)
    axis("--layout", LAYOUTS, _LAYOUT_HELP, type=str.upper)
    axis("--epilogue", None, f"what follows the product: {GRAMMAR}", type=_epilogue)
    axis("--batch", None, "the batch count of a dense product", type=_positive)
    parser.add_argument("--arch", choices=ARCH_NAMES, help="plan for this GPU, on the CPU")
    axis("--groups", None, "a grouped product: M rows over weights of [GROUPS,K,N]", type=_positive)
    axis("--pass", PASSES, "of a layer with these sizes", dest="layer_pass")
    axis("--collective", KINDS, "a product whose N, or for a reduce-scatter K, the ranks share")
    parser.add_argument(
        "--ranks", type=_positive, help="to start for --collective: 2, unless a launcher has"
    )
    axis("--implementation", [*BACKENDS, *SCHEDULES], "of a grouped or collective product")


def _add_source_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    logs = "a cuBLASLt log, or the output of TunableOp, the CUTLASS profiler or DeepBench"
    add("--shapes", metavar="FILE", help=f"a CSV with columns m, n and k; {logs}")
    add("--skip-unsupported", action="store_true", help="a log's products that cannot be run")
    add("--model", metavar="CONFIG", help="a Hugging Face config.json, or its folder")
    add("--tokens", type=_positive, action="append", help="in a batch of --model")
    add("--tensor-parallel", "--tp", type=_positive, metavar="P", help="ranks that share --model")
    add("--expert-parallel", "--ep", type=_positive, metavar="P", help="ranks that share experts")


def _add_sweep_options(bench: argparse.ArgumentParser) -> None:
    add = bench.add_argument
    add("--top-k", type=_positive, action="append", help="with --groups, the whole MoE layer")
    add("--savings", action="store_true", help="also time what tuning or FP8 would save")
    add("--algorithm", type=_algorithm, action="append", help="an index, default or all")
    add("--peer", choices=[*PEERS, "none"], action="append", help="to time too; by default both")


def _add_tuning_options(tune: argparse.ArgumentParser) -> None:
    add = tune.add_argument
    add("--budget", type=_seconds, help="seconds for each product, to search beyond the heuristic")
    add("--import", dest="source", type=Path, metavar="FILE", help="first add these tunings")
    add("--export", type=Path, metavar="FILE", help="last add all stored tunings to this file")


def _add_saved_commands(commands: Any) -> None:
    show = commands.add_parser("show", help="print, convert or plot a saved sweep")
    show.add_argument("file", help="a sweep's .json or .csv")
    for command in (commands.choices["bench"], show):
        text = "write the rows to a .json or .csv, or plot them to a .png or .svg"
        command.add_argument("--save", "--plot", metavar="FILE", action="append", help=text)
    compare = commands.add_parser("compare", help="compare two saved sweeps against their noise")
    for name in ("before", "after"):
        compare.add_argument(name, help="a sweep's .json or .csv")


def parse(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="te-runtime", description="Inspect and time GEMMs.")
    parser.add_argument("--version", action="version", version=f"%(prog)s {__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("info", help="the GPU, the libraries, and what they support")
    shapes = commands.add_parser("shapes", help="list the products of a file or a model")
    shapes.add_argument("--save", metavar="FILE", help="write them to a .csv")
    shapes.set_defaults(sizes=[], groups=None, collective=None, layer_pass=None)
    explain = commands.add_parser("explain", help="the steps that a product would run")
    explain.add_argument("sizes", nargs="*", type=_positive, metavar="M N K")
    _add_problem_options(explain, several=False)
    bench = commands.add_parser("bench", help="check and time products")
    tune = commands.add_parser("tune", help="time a product's algorithms, and store the fastest")
    for command in (bench, tune):
        command.add_argument("sizes", nargs="*", type=_positive, metavar="M N K")
        _add_problem_options(command, several=True)
        command.add_argument(
            "--rounds", type=_positive, help="timings of each row; 7 or more by default"
        )
    for command in (shapes, explain, bench, tune):
        _add_source_options(command)
    _add_sweep_options(bench)
    _add_tuning_options(tune)
    _add_saved_commands(commands)
    for command in commands.choices.values():
        command.add_argument("--json", action="store_true", help="print JSON instead of text")

    arguments = parser.parse_args(argv)
    command = commands.choices[arguments.command]
    if command in (bench, tune) and len(arguments.sizes) % 3:
        command.error(f"give M, N and K for each product; got {len(arguments.sizes)} sizes")
    if command is explain and len(arguments.sizes) != (0 if has_file(arguments) else 3):
        command.error("give one of M, N and K, --shapes and --model")
    if command is shapes and not has_file(arguments):
        command.error("give --shapes or --model")
    if command is tune and not (has_products(arguments) or arguments.source or arguments.export):
        command.error("give M, N and K, --shapes or --model; or --import or --export")
    if command is tune and arguments.budget and arguments.collective:
        command.error("--budget searches one product's algorithms, so it takes no --collective")
    if command is tune and arguments.rounds and not arguments.collective:
        command.error("--rounds needs --collective; --budget sets how long other tuning takes")
    if command in (bench, tune) and (arguments.rounds or 0) > MOST_ROUNDS:
        command.error(f"--rounds is {arguments.rounds}; it must be from 1 to {MOST_ROUNDS}")
    if command in (shapes, explain, bench, tune) and (complaint := _source_clash(arguments)):
        command.error(complaint)
    if command in (explain, bench, tune) and (complaint := _clash(arguments)):
        command.error(complaint)
    return arguments


def _source_clash(given: argparse.Namespace) -> str | None:
    if bool(given.sizes) + (given.shapes is not None) + (given.model is not None) > 1:
        return "give only one of sizes, --shapes and --model"
    if given.skip_unsupported and given.shapes is None:
        return "--skip-unsupported needs --shapes"
    if given.model is None:
        unused = given.tokens or given.tensor_parallel or given.expert_parallel
        return "--tokens, --tensor-parallel and --expert-parallel need --model" if unused else None
    if given.groups or given.collective:
        return "--model gives one rank's own products, so it takes no --groups or --collective"
    return None if given.tokens else "--model needs --tokens"


def has_file(given: argparse.Namespace) -> bool:
    """Whether the shapes come from a file, where some may be dense and some grouped."""
    return given.shapes is not None or given.model is not None


def has_products(given: argparse.Namespace) -> bool:
    return bool(given.sizes) or has_file(given)


def _clash(given: argparse.Namespace) -> str | None:
    """Why the options describe no problem."""
    named = given.implementation or []
    names = {named} if isinstance(named, str) else set(named)
    timed = given.command != "explain"
    if given.arch and (given.command == "tune" or (given.collective and timed)):
        return "--arch plans for a GPU that is not here, which this command cannot time"
    if given.collective:
        if given.groups or given.layout or given.layer_pass or not names <= set(SCHEDULES):
            return f"--collective takes --implementation of {SCHEDULES}, and no layout or groups"
        return None
    if given.ranks or names & set(SCHEDULES):
        return f"--ranks and --implementation of {SCHEDULES} need --collective"
    if given.groups and given.layout:
        return "--layout is for dense products; with --groups, use --pass"
    if not (given.groups or has_file(given)) and (names or getattr(given, "top_k", None)):
        return "--implementation and --top-k need --groups"
    return None


def sizes(given: argparse.Namespace) -> list[list[int]]:
    return [given.sizes[start : start + 3] for start in range(0, len(given.sizes), 3)]


def source(given: argparse.Namespace) -> dict[str, Any]:
    """The arguments of `ter.sweep` that give the shapes."""
    if given.model is not None:
        ranks = {name: getattr(given, name) or 1 for name in ("tensor_parallel", "expert_parallel")}
        return {"shapes": None, "model": given.model, "tokens": given.tokens, **ranks}
    if given.shapes is not None:
        return {"shapes": Calls.load(given.shapes, skip_unsupported=given.skip_unsupported)}
    return {"shapes": sizes(given)}


def axes(given: argparse.Namespace) -> dict[str, Any]:
    """The options as `ter.sweep`'s arguments. Dense sizes from flags default to every layout."""
    values = {f"{option}s": getattr(given, option) for option in (*_AXES, *_TYPES)}
    values |= {"groups": given.groups, "passes": given.layer_pass, "batches": given.batch}
    is_plain = not (given.groups or given.collective or given.layer_pass or given.rhs_dtype)
    if given.command == "explain":
        values["passes"] = given.layer_pass or ("forward" if given.groups else None)
    elif is_plain and not has_file(given):
        values["layouts"] = given.layout or LAYOUTS
    return values


def listed(given: argparse.Namespace) -> list[Workload]:
    return workloads(**source(given), passes=given.layer_pass)


def cases(given: argparse.Namespace) -> list[Case]:
    return Grid(**axes(given)).cases(listed(given))
