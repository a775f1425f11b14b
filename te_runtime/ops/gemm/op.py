"""What dense and grouped products share: their options, checks and sharding labels."""

from abc import abstractmethod
from dataclasses import dataclass, replace
from typing import Any, Self

from te_runtime.core.layout import Layout
from te_runtime.core.limits import NO_LIMITS, Limits
from te_runtime.core.scaling import require_one_family
from te_runtime.core.storage import PLAIN, Labels, Storage
from te_runtime.ops.gemm.epilogue import Epilogue, Extents
from te_runtime.ops.gemm.problem import Problem
from te_runtime.ops.gemm.select import BACKENDS, plan_product
from te_runtime.ops.quantize.operand import check_operand
from te_runtime.plans.spec import Layouts, Op
from te_runtime.steps.program import Builder

OPERANDS = ("lhs", "rhs")


def both_quantized(arrays: Layouts) -> bool:
    """Beside a wide operand, a quantized one is dequantized, so its scales may lie in any way."""
    return all(arrays[name].dtype.size == 1 for name in OPERANDS)


@dataclass(frozen=True, kw_only=True)
class Product(Op, kind="product"):
    """The `epilogue` of lhs @ rhs. Each operand brings the arrays that `Operand` names."""

    storages: tuple[Storage, Storage] = (PLAIN, PLAIN)
    epilogue: Epilogue = Epilogue()  # noqa: RUF009 (it is a tuple)
    backend: str | None = None
    fast_accum: bool | None = None
    tf32: bool = True
    batch_invariant: bool = False
    limits: Limits = NO_LIMITS

    @abstractmethod
    def accumulator(self, arrays: Layouts) -> tuple[Extents, int]:
        """The bare product's shape, and how many of its axes are rhs's."""

    @abstractmethod
    def problem(self, builder: Builder, **options: Any) -> Problem: ...

    def stack(self, arrays: Layouts) -> Extents:
        """The number of groups, where they divide the result and it has no axis for them."""
        return ()

    def shapes(self, arrays: Layouts) -> list[Extents]:
        """Of the operands."""
        return [s.shape(arrays[n].shape) for n, s in zip(OPERANDS, self.storages, strict=True)]

    def check_operands(self, arrays: Layouts) -> list[int]:
        """Returns how many groups each was quantized in."""
        if self.backend not in (None, *BACKENDS):
            choices = ", ".join(BACKENDS)
            raise ValueError(f"implementation is {self.backend!r}; choose from {choices}")
        lhs, rhs = self.storages
        groups = [check_operand(arrays, "lhs", lhs), check_operand(arrays, "rhs", rhs)]
        if both_quantized(arrays):
            require_one_family(lhs.mode, rhs.mode)
        if lhs.hadamard != rhs.hadamard:
            raise ValueError(
                "only one operand has the Hadamard transform, which must cancel in the product; "
                "quantize both with the same use_rht, and contract their colwise copies"
            )
        return groups

    def resolve(self, arrays: Layouts) -> Self:
        epilogue = self.epilogue.resolve(arrays, *self.accumulator(arrays))
        return replace(self, epilogue=epilogue, fast_accum=bool(self.fast_accum))

    def results(self, arrays: Layouts) -> dict[str, Layout]:
        return self.epilogue.results(arrays, self.accumulator(arrays)[0], self.stack(arrays))

    def across_shards(self, name: str) -> str | None:
        reductions = {result.name: result.reduction for result in self.epilogue.function.results}
        return reductions.get(name) or super().across_shards(name)

    def plan(self, builder: Builder, attempt: int) -> None:
        problem = self.problem(
            builder,
            backend=self.backend,
            attempt=attempt,
            fast_accum=bool(self.fast_accum),
            tf32=self.tf32,
            batch_invariant=self.batch_invariant,
        )
        plan_product(builder, problem)

    def at_highest_precision(self) -> Self:
        return replace(self, tf32=False)

    def labels_from(
        self,
        arrays: Layouts,
        lhs: Labels,
        rhs: Labels,
        acc: Labels,
        bias: Labels,
        stack: Labels = (),
    ) -> dict[str, Labels]:
        """All labels, less those that would cut a block or that the epilogue needs whole."""
        quantize = self.epilogue.quantize
        if quantize and (quantize.recast or "scale" not in arrays or quantize.groups is not None):
            return {}  # the scales depend on more than one shard
        kept, labels = self.epilogue.labels(arrays, acc, stack)
        uncut = set(acc) - set(kept)
        for name, storage, own in zip(OPERANDS, self.storages, (lhs, rhs), strict=True):
            kept, of_operand = storage.operand_labels(name, arrays[name].shape, own)
            uncut |= set(own) - set(kept)
            labels |= of_operand
        if not self.epilogue.is_linear:  # the shards' results would not add up
            uncut |= set(lhs) & set(rhs) - set(acc)
        return {
            name: tuple(None if label in uncut else label for label in axes)
            for name, axes in (labels | {"bias": bias}).items()
        }
