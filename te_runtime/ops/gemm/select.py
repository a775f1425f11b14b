"""The one place that chooses a backend, and falls back to dequantizing or a separate epilogue."""

from dataclasses import replace
from typing import Protocol

from te_runtime.core.arch import Arch
from te_runtime.core.dtypes import DType, common_dtype
from te_runtime.core.errors import UnsupportedError
from te_runtime.core.storage import PLAIN
from te_runtime.ops.gemm import cublaslt, hopper, portable, separate
from te_runtime.ops.gemm.hopper import weight_only
from te_runtime.ops.gemm.hopper.kernel import HopperProduct
from te_runtime.ops.gemm.problem import OrderedOperand, Problem
from te_runtime.ops.quantize.kernels import MapTiles
from te_runtime.ops.quantize.operand import Operand
from te_runtime.steps.program import Builder, Program
from te_runtime.steps.step import View


class Backend(Protocol):
    def refusal(self, problem: Problem, arch: Arch) -> str | None:
        """Why it cannot multiply these operands."""

    def epilogue_refusal(self, problem: Problem, arch: Arch) -> str | None:
        """Why it cannot fuse this epilogue. It always takes alpha alone, into float32."""

    def plan(self, builder: Builder, problem: Problem) -> None: ...


# In the order in which a grouped product tries them. A dense one starts from cuBLASLt.
BACKENDS: dict[str, Backend] = {"hopper": hopper, "cublaslt": cublaslt, "portable": portable}


def plan_product(builder: Builder, problem: Problem) -> None:
    if not _is_zero(problem):
        problem = _with_weights_placed(builder, problem)
        problem = _with_rows_copied(builder, _with_operands_accepted(builder, problem))
        problem = _with_rows_gathered(builder, problem)
    _plan(builder, problem)


def hides_epilogue(program: Program) -> bool:
    """Whether the product's kernel runs all of it while its other warpgroup multiplies.

    One that promotes cannot, and a pass over a 16-bit result then costs less than its epilogue.
    """
    step = program.main_step
    is_followed = any(isinstance(it, separate.SeparateEpilogue | MapTiles) for it in program.steps)
    return isinstance(step, HopperProduct) and not (is_followed or step.promotes)


def _is_zero(problem: Problem) -> bool:
    return not all(problem.shape) or problem.epilogue.numbers["alpha"] == 0


def _refusals(problem: Problem, arch: Arch) -> dict[str, str | None]:
    """Of the candidates, in order."""
    names = [problem.backend] if problem.backend else BACKENDS if problem.ragged else ["cublaslt"]
    return {name: BACKENDS[name].refusal(problem, arch) for name in names}


def _with_weights_placed(builder: Builder, problem: Problem) -> Problem:
    """The Hopper kernel decodes narrow weights, unless there are rows enough to pay for a copy."""
    if problem.backend or not weight_only.applies(problem):
        return problem
    if reason := hopper.refusal(problem, builder.arch):
        if not problem.ragged:
            builder.note(f"hopper declines: {reason}")
        return problem
    if problem.batch_invariant or weight_only.is_faster(problem):
        return replace(problem, backend="hopper")
    builder.note("with so many rows, the weights are dequantized first")
    rhs = problem.rhs.widened(builder, problem.lhs.dtype, exactly=not problem.ragged)
    return replace(problem, rhs=rhs)


def _with_operands_accepted(builder: Builder, problem: Problem) -> Problem:
    """Widen operands that no candidate multiplies. Dequantizing them may round."""
    reasons, dtypes = _refusals(problem, builder.arch), [x.dtype for x in problem.operands]
    wide = common_dtype(dtypes, DType.BF16)
    if not all(reasons.values()) or dtypes == [wide, wide]:
        return problem
    name, reason = next(iter(reasons.items()))
    exactly = name == "cublaslt" and not problem.ragged  # which applies scales with alpha
    scaled = (x.storage.has_blocks or (x.operand.scales and not exactly) for x in problem.operands)
    if wide is DType.F16 and any(scaled):
        wide = DType.F32  # scaled values may lie outside f16's range
        if problem.backend == "hopper":
            return problem  # it has no float32 product, so its first refusal stands
    dequantized = not exactly and any(dtype.size == 1 for dtype in dtypes)
    remedy = f"the operands are {'dequantized' if dequantized else 'widened'}, and "
    remedy += f"the product runs in {wide}"
    if problem.ragged and problem.backend in ("cublaslt", "portable"):
        builder.note(f"{name} declines: {reason}, so {remedy}")
    else:
        builder.fall_back(str(reason) if exactly else f"{name} declines: {reason}", remedy)
    lhs, rhs = (x.widened(builder, wide, exactly=exactly) for x in problem.operands)
    return replace(problem, lhs=lhs, rhs=rhs)


def _with_rows_copied(builder: Builder, problem: Problem) -> Problem:
    """Ragged columns start at any element of a [K, N] rhs. The fast kernels need it [N, K]."""
    view, is_transposed = problem.lhs.view, problem.ragged and problem.ragged.transposed
    if not is_transposed or view.has_dense_rows or view.dtype.size != 2:
        return problem
    copy = builder.stage(view, view.shape, "each group must start on a row of its own")
    return replace(problem, lhs=OrderedOperand(Operand(PLAIN, copy), (0, 1), 0, 1))


def _with_rows_gathered(builder: Builder, problem: Problem) -> Problem:
    """Only the Hopper kernel reads rows through an index."""
    for name, operand in zip(("lhs", "rhs"), problem.operands, strict=True):
        if operand.row_index:
            is_hopper = _choose(problem, builder.arch) == "hopper"
            in_kernel = is_hopper and hopper.gathers(problem, operand)
            gathered = operand.gathered(builder, in_kernel=in_kernel, for_hopper=is_hopper)
            problem = replace(problem, **{name: gathered})  # type: ignore[arg-type]
    return problem


def _is_better_fused(problem: Problem, arch: Arch) -> bool:
    """For a dense product. Batch invariance forbids a choice that depends on M."""
    if problem.backend or problem.ragged or problem.batch_invariant:
        return False
    declined = hopper.refusal(problem, arch) or hopper.epilogue_refusal(problem, arch)
    needs_two = cublaslt.epilogue_refusal(problem, arch)
    return bool(needs_two and not declined and hopper.is_faster(problem, arch))


def _choose(problem: Problem, arch: Arch) -> str:
    if _is_better_fused(problem, arch):
        return "hopper"
    reasons = _refusals(problem, arch)
    name = next((name for name, reason in reasons.items() if not reason), None)
    if name is None:
        name, reason = next(iter(reasons.items()))
        raise UnsupportedError(f"implementation={name!r} declines: {reason}")
    return name


def _announce(builder: Builder, problem: Problem, name: str) -> None:
    reasons = _refusals(problem, builder.arch)
    declined = [f"{other} declines: {why}" for other, why in reasons.items() if why]
    if name == "portable" and not problem.backend:
        builder.fall_back("; ".join(declined), "the slower portable kernel runs")
    elif name != "hopper":
        for text in declined:
            builder.note(text)
    if problem.ragged or name != "cublaslt":
        builder.note(f"implementation: {name}")


def _plan(builder: Builder, problem: Problem) -> None:
    epilogue, name = problem.epilogue, None if _is_zero(problem) else _choose(problem, builder.arch)
    if name and not (reason := BACKENDS[name].epilogue_refusal(problem, builder.arch)):
        _announce(builder, problem, name)
        BACKENDS[name].plan(builder, problem)
        return
    if name:
        builder.note(f"separate epilogue: {reason}")
    if epilogue.quantize:
        values = epilogue.scratch(builder, "values", epilogue.function.results[0].pairing)
        _plan(builder, replace(problem, epilogue=epilogue.unquantized(values)))
        builder.copy_back()
        epilogue.quantize.plan(epilogue.quantize_part(builder, values), 0)
        return
    parts = _bare_product(builder, problem, name) if name else []
    has_rows = epilogue.ragged and all(epilogue.shape[1:])
    table = problem.add_table(builder, separate.tile_rows(len(parts))) if has_rows else None
    separate.add_separate_epilogue(builder, epilogue, *parts, table=table)


def _bare_product(builder: Builder, problem: Problem, name: str) -> list[View]:
    """The sum over each part of K."""
    epilogue, decodes = problem.epilogue, weight_only.applies(problem)
    splits = weight_only.tiles(problem, builder.arch).splits if decodes else 1
    stack = epilogue.scratch(builder, "product", epilogue.function.pairing("acc"), splits)
    parts = [stack.slice(0, i, i + 1).reshaped(stack.shape[1:]) for i in range(splits)]
    _announce(builder, problem, name)
    partials = stack if splits > 1 else None
    BACKENDS[name].plan(
        builder, replace(problem, epilogue=epilogue.bare(parts[0]), partials=partials)
    )
    builder.copy_back()
    return parts
