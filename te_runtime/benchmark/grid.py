"""From a sweep's shapes and axes to the cases that it measures."""

import itertools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple, TypeVar

from te_runtime.benchmark.collective import KINDS, Collective
from te_runtime.benchmark.epilogues import EPILOGUES, Terms, epilogue_of
from te_runtime.benchmark.mixture import Mixture
from te_runtime.benchmark.problems import LAYOUTS, PASSES, Dense, Grouped, Problem
from te_runtime.benchmark.workload import (
    MOST_GROUPS,
    MOST_ROWS,
    RHS_DTYPES,
    Workload,
    count,
    dtype_of,
    one_of,
)
from te_runtime.core.dtypes import FLOATS, WIDE, DType, common_dtype
from te_runtime.core.integers import is_integer
from te_runtime.core.scaling import ScalingMode
from te_runtime.ops.collective.tunings import IMPLEMENTATIONS as SCHEDULES
from te_runtime.ops.gemm.select import BACKENDS

T = TypeVar("T")
_ALL_ALGORITHMS = 8  # what "all" counts as towards the limit
_MOST_CANDIDATES = 64  # indices; they are all captured and timed together


@dataclass(frozen=True)
class Case:
    """Rows that share their operands, and are timed against each other."""

    name: str
    problem: Problem | Collective
    implementations: tuple[str | None, ...] = (None,)
    algorithms: tuple[int | str, ...] = ("default",)
    source: int = 0  # its workload's place in the list
    count: int | None = None

    @property
    def most_rows(self) -> int:
        each = sum(_ALL_ALGORITHMS if it == "all" else 1 for it in self.algorithms)
        return len(self.implementations) * each + 2 * isinstance(self.problem, Collective)

    def variants(self) -> list[Problem]:
        """The dense problem, or the grouped one for each implementation."""
        if isinstance(self.problem, Grouped):
            return [replace(self.problem, implementation=name) for name in self.implementations]
        assert isinstance(self.problem, Problem)
        return [self.problem]


def several(value: Any, read: Callable[[Any], T]) -> tuple[T, ...]:
    """None, one value or many, each read once."""
    if value is None:
        return ()
    values = value if isinstance(value, Iterable) and not isinstance(value, str) else [value]
    return tuple(dict.fromkeys(map(read, bounded(values))))


def bounded(values: Iterable[T]) -> list[T]:
    taken = list(itertools.islice(values, MOST_ROWS + 1))
    if len(taken) > MOST_ROWS:
        raise _too_large()
    return taken


def _too_large() -> ValueError:
    return ValueError(f"the sweep has more rows than the limit of {MOST_ROWS:,}; split it")


def _algorithm(value: Any) -> int | str:
    if isinstance(value, str) and value in ("default", "all"):
        return value
    if is_integer(value) and int(value) >= 0:
        return int(value)
    raise ValueError(f"algorithms holds {value!r}; each is an index, 'default' or 'all'")


class _Format(NamedTuple):
    lhs: DType
    rhs: DType
    scaling: ScalingMode

    @property
    def widens(self) -> bool:
        return (self.lhs in WIDE) != (self.rhs in WIDE)

    @property
    def is_valid(self) -> bool:
        narrow = {self.lhs, self.rhs}.difference(WIDE)
        fits = narrow <= set(self.scaling.recipe.q_dtypes)
        return fits and bool(narrow or self.scaling is ScalingMode.NONE)


def _default_scaling(lhs: DType, rhs: DType, plain: ScalingMode) -> ScalingMode:
    """`plain` is that of two FP8 operands."""
    if rhs not in FLOATS or lhs not in FLOATS:
        return ScalingMode.NVFP4 if DType.E2M1 in (lhs, rhs) else ScalingMode.GROUPWISE
    return (ScalingMode.NONE, ScalingMode.ROWWISE, plain)[lhs.is_fp8 + rhs.is_fp8]


def _own(value: T | None, axis: Iterable[T], *default: T) -> list[T]:
    """A shape's own value holds."""
    return [value] if value else [*axis] or [*default]


class Grid:
    """The axes of a sweep. An axis leaves alone the problems that it does not apply to."""

    def __init__(self, **axes: Any) -> None:
        def read(axis: str, function: Callable[..., T], **options: Any) -> tuple[T, ...]:
            return several(axes.get(axis), partial(function, argument=f"one of {axis}", **options))

        self.dtypes, self.grad_dtypes = read("dtypes", dtype_of), read("grad_dtypes", dtype_of)
        self.rhs_dtypes = read("rhs_dtypes", dtype_of, among=RHS_DTYPES)
        self.out_dtypes = read("out_dtypes", dtype_of, among=FLOATS)
        self.scalings = several(axes.get("scalings"), ScalingMode)
        self.algorithms = several(axes.get("algorithms"), _algorithm)
        self.groups = several(axes.get("groups"), lambda it: count(it, "groups", MOST_GROUPS))
        self.batches, self.top_k = read("batches", count), read("top_k", count)
        self.layouts = read("layouts", one_of, choices=LAYOUTS)
        self.epilogues = read("epilogues", epilogue_of)
        self.passes = read("passes", one_of, choices=PASSES)
        self.collectives = read("collectives", one_of, choices=KINDS)
        self.implementations = read("implementations", one_of, choices=[*BACKENDS, *SCHEDULES])
        if len(self.algorithms) > _MOST_CANDIDATES:
            raise ValueError(f"algorithms has more entries than the limit of {_MOST_CANDIDATES}")
        self._used: set[tuple[str, Any]] = set()  # the dtypes that some problem has, by axis

    def cases(self, listed: Iterable[Workload]) -> list[Case]:
        cases, rows = [], 0
        for source, it in enumerate(listed):
            own: dict[Case, None] = {}
            for case in self._cases_of(it):
                rows += case.most_rows * (case not in own)
                own[case] = None
                if rows > MOST_ROWS:
                    raise _too_large()
            cases += [replace(case, source=source, count=it.count) for case in own]
        self._require_all_used(cases)
        return cases

    def _cases_of(self, it: Workload) -> Iterator[Case]:
        is_dense = it.layout or (it.batch or 1) > 1 or any(it.strides)
        if it.groups or (self.groups and not is_dense):
            is_layer = it.top_k or (self.top_k and not it.layer_pass)
            return self._mixture(it) if is_layer else self._grouped(it)
        return self._collective(it) if self.collectives else self._dense(it)

    def _pairs(self, it: Workload) -> list[tuple[DType, DType]]:
        """The operands' dtypes. Without any, each scaling mode implies its own."""
        lhs, rhs = _own(it.dtype, self.dtypes), _own(it.rhs_dtype, self.rhs_dtypes)
        if rhs:
            return [*itertools.product(lhs or [DType.BF16], rhs)]
        implied = [mode.recipe.q_dtypes[0] for mode in _own(it.scaling, self.scalings)]
        if it.scaling is ScalingMode.NONE:
            implied = []
        both = lhs or [dtype for dtype in implied if dtype is not DType.I4]
        pairs = [(dtype, dtype) for dtype in both]
        if DType.I4 in implied:  # which only weights can have
            pairs += [(dtype, DType.I4) for dtype in lhs or [DType.BF16] if dtype in WIDE]
        return pairs or [(DType.BF16, DType.BF16)]

    def _formats(self, it: Workload, plain: ScalingMode) -> list[_Format]:
        """Each pair of dtypes with the scaling modes that take it."""
        formats = []
        for pair in (pairs := self._pairs(it)):
            given = [_Format(*pair, mode) for mode in _own(it.scaling, self.scalings)]
            default = [] if it.scaling else [_Format(*pair, _default_scaling(*pair, plain))]
            formats += [f for f in given if f.is_valid] or [f for f in default if f.is_valid]
        if not formats:
            scales = f" with {it.scaling.value} scaling" if it.scaling else ""
            what = "no product multiplies {} by {}".format(*pairs[0]) + scales
            raise ValueError(f"{it.m} x {it.n} x {it.k}: {what}")
        return formats

    def _fields(
        self, it: Workload, form: _Format, layer_pass: str = "", layout: str = ""
    ) -> Iterator[dict[str, Any]]:
        """A problem's types. `form` has the forward pass's, unless the shape has its own pass."""
        derived = layer_pass in PASSES[1:] and not it.layer_pass
        suited = [dy for dy in self.grad_dtypes if form._replace(lhs=dy).is_valid]
        suited = [dy for dy in suited if derived and not form._replace(lhs=dy).widens]
        for dy in suited or [form.lhs]:
            x, w, grad = ("dtype", form.lhs), ("rhs_dtype", form.rhs), ("grad_dtype", dy)
            wgrad = (grad, x) if layout == "TN" else (x, grad)
            roles = (x, w) if not derived else (grad, w) if layer_pass == "dgrad" else wgrad
            self._used.update(roles, [x] * (derived and not suited))
            (_, lhs), (_, rhs) = roles
            usual = common_dtype((lhs, rhs), DType.BF16)
            for out in _own(it.out_dtype, self.out_dtypes, usual):
                self._used.add(("out_dtype", out))
                yield {
                    "dtype": lhs,
                    "rhs_dtype": None if rhs is lhs else rhs,
                    "result_dtype": None if out is usual else out,
                    "scaling": form.scaling,
                    "fast_accum": bool(it.fast_accum),
                    "tf32": it.tf32,
                }

    def _epilogues(self, it: Workload, layer_pass: str) -> list[str]:
        names = _own(it.epilogue, self.epilogues)
        if layer_pass and not (it.epilogue and it.layer_pass):
            names = [name for name in names if EPILOGUES[name].suits(layer_pass)]
        return names or ["none"]

    def _dense(self, it: Workload) -> Iterator[Case]:
        layouts, batches = _own(it.layout, self.layouts, "TN"), _own(it.batch, self.batches, 1)
        axes = self._formats(it, ScalingMode.NONE), layouts, batches
        for form, layout, batch in itertools.product(*axes):
            trains = layout[1] == "N" and not (form.widens or any(it.strides))
            if it.layer_pass in PASSES[1:] and not trains:
                why = "needs the forward layout TN or NN, no narrow weights and no strides"
                raise ValueError(f"{it.m} x {it.n} x {it.k}: a dense {it.layer_pass} {why}")
            for layer_pass in _own(it.layer_pass, self.passes if trains else (), ""):
                own: dict[str, Any] = {"layout": layout, "layer_pass": layer_pass}
                types = self._fields(it, form, layer_pass, layout)
                own |= {"batch": batch, "strides": it.strides}
                for fields, epilogue in itertools.product(types, self._epilogues(it, layer_pass)):
                    problem = Dense(it.m, it.n, it.k, **fields, **own, epilogue=epilogue)
                    yield Case(it.name, problem, algorithms=self.algorithms or ("default",))

    def _grouped(self, it: Workload) -> Iterator[Case]:
        axes = _own(it.groups, self.groups), self._formats(it, ScalingMode.CURRENT)
        for number, form in itertools.product(*axes):
            passes = PASSES[:1] if form.widens else self.passes or PASSES
            for layer_pass in _own(it.layer_pass, passes):
                named = [name for name in self.implementations if name in BACKENDS]
                names: list[str | None] = [*named] or [None]
                asked = self.passes or it.layer_pass
                if layer_pass == "wgrad" and not asked and "cublaslt" in names:
                    names.remove("cublaslt")  # which always declines it
                own: dict[str, Any] = {"groups": number, "layer_pass": layer_pass}
                own["layout"] = "TN" if it.layout == "TN" else ""
                types = self._fields(it, form, layer_pass) if names else ()
                for fields, epilogue in itertools.product(types, self._epilogues(it, layer_pass)):
                    problem = Grouped(it.m, it.n, it.k, **fields, **own, epilogue=epilogue)
                    yield Case(it.name, problem, tuple(names), self.algorithms or ("default",))

    def _mixture(self, it: Workload) -> Iterator[Case]:
        names = _own(it.epilogue, self.epilogues)
        names = [name for name in names if _is_activation(name) and EPILOGUES[name].activation]
        names = [name for name in names if not EPILOGUES[name].bias]
        if it.epilogue and not names:
            raise ValueError(f"a layer's epilogue is its activation, but a shape has {it.epilogue}")
        sizes = itertools.product(_own(it.groups, self.groups), _own(it.top_k, self.top_k))
        axes = sizes, self._formats(it, ScalingMode.CURRENT), names or ["swiglu"]
        for (groups, top_k), (lhs, rhs, mode), activation in itertools.product(*axes):
            self._used.update([("dtype", lhs), ("rhs_dtype", rhs)])
            own: dict[str, Any] = {"rhs_dtype": None if rhs is lhs else rhs, "scaling": mode}
            own |= {"epilogue": activation, "fast_accum": bool(it.fast_accum), "tf32": it.tf32}
            yield Case(it.name, Mixture(it.m, it.n, it.k, lhs, groups, top_k, **own))

    def _collective(self, it: Workload) -> Iterator[Case]:
        if it.layout not in (None, "TN"):
            raise ValueError(f"a collective product's layout is TN, but a shape has {it.layout}")
        named = [name for name in self.implementations if name in SCHEDULES]
        names = tuple(dict.fromkeys(["serial", *(named or ("ring", "pipeline"))]))
        epilogues = [name for name in _own(it.epilogue, self.epilogues) if _is_activation(name)]
        axes = self.collectives, self._formats(it, ScalingMode.NONE), epilogues or ["none"]
        for kind, (lhs, rhs, mode), epilogue in itertools.product(*axes):
            problem = Collective(kind, it.m, it.n, it.k, lhs, scaling=mode, epilogue=epilogue)
            plain = it.out_dtype in (None, problem.local(1).out_dtype) and rhs is lhs
            plain = plain and it.epilogue in (None, epilogue) and (it.batch or 1) == 1
            if not plain or any(it.strides) or it.layer_pass in PASSES[1:]:
                why = "takes one dtype, a bias and an activation; no batch, strides or pass"
                raise ValueError(f"{it.m} x {it.n} x {it.k}: a collective product {why}")
            self._used.add(("dtype", lhs))
            yield Case(it.name, problem, names)

    def _require_all_used(self, cases: list[Case]) -> None:
        """A value that changes no row is a mistake."""
        used = self._used | {("algorithm", it) for case in cases for it in case.algorithms}
        used |= {("implementation", it) for case in cases for it in case.implementations}
        used |= {field for case in cases for field in vars(case.problem).items()}
        own = "a shape's own holds"
        axes: tuple[tuple[str, tuple[Any, ...], str], ...] = (
            ("dtype", self.dtypes, "a shape's own dtype holds"),
            ("rhs_dtype", self.rhs_dtypes, f"it is the weights' dtype, and {own}"),
            ("grad_dtype", self.grad_dtypes, "it is for dgrad and wgrad, as narrow as dtype"),
            ("out_dtype", self.out_dtypes, f"it is for dense and grouped products, and {own}"),
            ("scaling", self.scalings, "FP4 modes need e2m1, groupwise integers, the others FP8"),
            ("layout", self.layouts, "it is for dense shapes without their own"),
            ("epilogue", self.epilogues, "gradients suit dgrad, and other activations forward"),
            ("groups", self.groups, "a shape's own groups or layout holds"),
            ("batch", self.batches, "it is for dense shapes without their own"),
            ("top_k", self.top_k, "it needs groups, and shapes without a pass"),
            ("layer_pass", self.passes, "it is for grouped products, and dense ones in TN or NN"),
            ("kind", self.collectives, "it is for dense products"),
            ("algorithm", self.algorithms, "it is for dense and grouped products"),
            ("implementation", self.implementations, "see groups and collectives"),
        )
        for field, given, rule in axes:
            for value in given:
                if (field, value) not in used:
                    axis = {"layer_pass": "pass", "kind": "collective"}.get(field, field)
                    shown = getattr(value, "value", value)
                    raise ValueError(f"{axis} {shown} applies to no product of this sweep: {rule}")


def _is_activation(epilogue: str) -> bool:
    """Whether it has at most a bias and a forward activation."""
    terms = EPILOGUES[epilogue]
    return terms == Terms(terms.bias, activation=terms.activation) and not terms.is_gradient
