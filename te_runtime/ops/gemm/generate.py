"""The C++ of a bound epilogue: a struct of the parts in include/gemm, and its value."""

from typing import NamedTuple

from te_runtime.core.expression import Load, Result
from te_runtime.core.functions import CODE_SIZES, REDUCTIONS
from te_runtime.ops.gemm.bound import BoundEpilogue
from te_runtime.ops.gemm.cast import FusedCast
from te_runtime.ops.groups.schedule import factor_argument
from te_runtime.steps.step import Argument, View, instantiate, matrix_argument

_PACK = 8
# Instructions for one element, beyond which unrolling would cost seconds of compiling.
_MOST_TO_UNROLL_ROWS = 120
_MOST_TO_UNROLL_PACKS = 500
_MOST_WORDS_AHEAD = 18  # more would not fit beside the Hopper kernel's accumulators

_STRUCT = """\
struct Generated {{
  static constexpr int kRowsInFlight = {rows_in_flight};
  static constexpr int kTransposedLanes = {transposed_lanes};
  static constexpr bool kHasSpareRows = {has_spare_rows}, kMayLoadAhead = {may_load_ahead};
  {members}

  struct Loaded {{
    {loaded}
  }};

  struct State {{
    {states}
  }};

  __device__ __forceinline__ State start(const Place& at) const {{
    return {{{starts}}};
  }}

  template <int kColumns>
  __device__ __forceinline__ void prefetch(const Place& at) const {{
    {prefetches}
  }}

  __device__ __forceinline__ Loaded load(const Place& at) const {{
    return {{{loads}}};
  }}

  template <class At>
  __device__ __forceinline__ void apply(const At& at, const Lanes& product,
                                        const Loaded& in, State& state) const {{
    Lanes {results};
#pragma unroll{pack_unrolling}
    for (int e = 0; e < kPack; ++e) {{
      {body}
    }}
    {puts}
  }}

  template <int kPacks>
  __device__ __forceinline__ void finish(const Place& at, i64 slot, State& state) const {{
    {finishes}
  }}
}};
"""


class Part(NamedTuple):
    """A member of the struct."""

    type: str
    value: Argument


def _is_interleaved(first: View, view: View, lane: int) -> bool:
    """Whether `view` is that lane of aligned pairs of packs, which start where `first` does."""
    size, strides = first.dtype.size, zip(first.shape[:2], first.strides, strict=False)
    starts = first.offset, *(s * size for n, s in strides if n > 1)
    aligned = all(start % 16 == 0 for start in starts) and first.alignment == 16
    follows = (view.buffer, view.offset) == (first.buffer, first.offset + lane * size)
    return aligned and follows and first.strides[2] == 2 and first.shape[2] % _PACK == 0


def _access(view: View) -> str:
    return f"Access::{'kPacked' if view.is_packed and view.shape[2] % _PACK == 0 else 'kAny'}"


def _input(load: Load, inputs: dict[Load, View | float]) -> Part:
    value, first = inputs[load], inputs.get(load._replace(lane=0))
    if load.name == "reads_c":
        return Part("ReadsC", factor_argument(value))
    if not isinstance(value, View):
        return Part("Number", (value,))
    access = "Access::kRepeated" if value.strides[2] == 0 else _access(value)
    if isinstance(first, View) and load.pairing and _is_interleaved(first, value, load.lane):
        value, access = first, f"Access::{('kEven', 'kOdd')[load.lane]}"
    return Part(instantiate("Input", value.dtype, access), matrix_argument(value))


def _reduction(result: Result, lane: int) -> str:
    reduction = REDUCTIONS[result.reduction].cuda
    if not result.reduces_rows:
        return instantiate("OverColumns", reduction)
    return instantiate("OverRows", reduction, lane, result.reduces_columns)


def _outputs(result: Result, views: tuple[View, ...], cast: FusedCast | None) -> list[Part]:
    first = views[0]
    if cast and result.name == "out":
        return [Part(*cast.cpp(views))]
    if result.reduction:
        return [Part(_reduction(result, i), matrix_argument(view)) for i, view in enumerate(views)]
    if len(views) == 2 and _is_interleaved(first, views[1], 1):
        return [Part(instantiate("InterleavedOutput", first.dtype), matrix_argument(first))]
    return [
        Part(instantiate("Output", view.dtype, _access(view), lane), matrix_argument(view))
        for lane, view in enumerate(views)
    ]


def generate(epilogue: BoundEpilogue) -> tuple[str, Argument]:
    """The text of `struct Generated`, and its value. Only its structure shows in the text."""
    values = dict(epilogue.inputs)
    names = {load: f"in{index}" for index, load in enumerate(values)}
    parts = {name: _input(load, values) for load, name in names.items()}

    def read(load: Load) -> str:
        if load in names:
            return f"in.{names[load]}.get(e)"
        return "at.spare" if load.name == "spare" else f"product[{int(load.lane)}][e]"

    body, results = epilogue.expression.cuda(read)
    outputs: dict[str, int] = {}  # with the number of each one's result
    for number, (result, views) in enumerate(zip(results, epilogue.outputs, strict=True)):
        body += [f"result{number}[{i}][e] = {value};" for i, value in enumerate(result.lanes)]
        for part in _outputs(result, views, epilogue.cast):
            parts[name := f"out{len(outputs)}"], outputs[name] = part, number
    puts = (
        f"{'if (!at.only_measures) ' * bool(n)}{o}.put(at, result{n}, state.{o});"
        for o, n in outputs.items()
    )
    matrices = (name for name, part in parts.items() if part.type.startswith("Input"))
    size = sum(CODE_SIZES.get(node[0], 1) for node in epilogue.expression.nodes)
    words = _words_of_a_row(epilogue)
    rows = 1 if size > _MOST_TO_UNROLL_ROWS else _rows_in_flight(words)
    running_sums = _PACK * sum(len(result.lanes) for result in results if result.reduces_rows)
    text = _STRUCT.format(
        rows_in_flight=rows,
        may_load_ahead=str(rows * words + running_sums <= _MOST_WORDS_AHEAD).lower(),
        has_spare_rows=str(any(x.name == "spare" for x in epilogue.expression.loads)).lower(),
        pack_unrolling=" 1" if size > _MOST_TO_UNROLL_PACKS else "",
        members="\n  ".join(f"{part.type} {name};" for name, part in parts.items()),
        loaded="\n    ".join(f"{parts[name].type}::Loaded {name};" for name in names.values()),
        prefetches="\n    ".join(f"{name}.prefetch<kColumns>(at);" for name in matrices),
        loads=", ".join(f"{name}.load(at)" for name in names.values()),
        results=", ".join(f"result{number}" for number in range(len(results))),
        body="\n      ".join(body),
        transposed_lanes=f"{parts['out0'].type}::kTransposedLanes" if epilogue.cast else 0,
        states="\n    ".join(f"{parts[name].type}::State {name};" for name in outputs),
        starts=", ".join(f"{name}.start(at)" for name in outputs),
        puts="\n    ".join(puts),
        finishes="\n    ".join(f"{o}.finish<kPacks>(at, slot, state.{o});" for o in outputs),
    )
    return text, tuple(part.value for part in parts.values())


def _words_of_a_row(epilogue: BoundEpilogue) -> int:
    """The registers that a thread's inputs take."""
    views = [value for _, value in epilogue.inputs if isinstance(value, View)]
    return sum(2 * view.dtype.size if view.strides[2] else 1 for view in views)


def _rows_in_flight(words: int) -> int:
    """How many rows a thread loads before it waits: as many as 32 registers hold, up to 4."""
    return 4 if 0 < words <= 8 else 2 if words <= 16 else 1
