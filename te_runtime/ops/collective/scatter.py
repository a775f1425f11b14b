"""The steps of a product followed by a reduce-scatter.

Each rank's product is a partial sum of the result. Bias and the rest of the epilogue belong to
the whole sum, so the owner of each shard applies them last.
"""

import math
from dataclasses import replace
from typing import TYPE_CHECKING

from te_runtime.core.dtypes import DType
from te_runtime.ops.collective.base import by_rank, copy, entry, resized
from te_runtime.ops.collective.partials import SumPartials
from te_runtime.ops.collective.products import Products
from te_runtime.ops.collective.schedule import Streams, cuts
from te_runtime.ops.gemm.epilogue import Epilogue
from te_runtime.ops.gemm.separate import add_separate_epilogue
from te_runtime.steps.communication import Exchange, ReduceScatter, Transfer
from te_runtime.steps.program import Builder
from te_runtime.steps.step import View

if TYPE_CHECKING:
    from te_runtime.ops.collective.op import GemmReduceScatter


class ScatterPlanner:
    def __init__(self, op: "GemmReduceScatter", builder: Builder, attempt: int) -> None:
        self.op, self.builder, self.group = op, builder, op.group(op.spare_sms)
        views = builder.views
        self.shape, self.column_axes = op.accumulator(views)  # of this rank's share of the sum
        self.epilogue = op.epilogue.arguments(views, self.shape, 0, self.column_axes)
        self.out, self.dtype = views["out"], op.epilogue.wide_dtype
        self.granularity = op.granularity(views["lhs"])
        self.rows = {name: by_rank(views.pop(name), op.axis, op.size) for name in op.row_names}
        common = {n: view for n, view in views.items() if n.startswith(("lhs", "rhs", "alpha"))}
        bare = replace(op.local, epilogue=Epilogue(alpha=op.epilogue.alpha, out_dtype=self.dtype))
        self.products = Products(bare, builder, attempt, common)
        self.implementation = op.implementation if op.size > 1 else "serial"
        self.streams = Streams(builder, self.implementation != "serial")

    def plan(self) -> None:
        if not all(self.shape):  # only reductions have anything to write
            add_separate_epilogue(self.builder, self.epilogue)
            return
        if self.implementation == "ring":
            self._ring()
        else:
            self._pipeline(1 if self.implementation == "serial" else self.op.chunks or 1)

    def _ring(self) -> None:
        """Each partial goes straight to its owner during the next product; this rank's is last."""
        rank, size, shape = self.group.rank, self.group.size, self.shape
        leaving = self.builder.scratch("leaving", (size - 1, *shape), self.dtype)
        partials = self.builder.scratch("partials", (size, *shape), self.dtype)
        for turn in range(1, size):
            send = Transfer(entry(leaving, turn - 1), (rank + turn) % size)
            receive = Transfer(entry(partials, turn), (rank - turn) % size)
            self._multiply(send.peer, send.view, self.group.sms if turn > 1 else 0)
            exchange = Exchange(self.group, (send,), (receive,))
            arrival = self.streams.start([exchange], after_compute=True)
        self._multiply(rank, entry(partials, 0), self.group.sms)
        self.streams.wait(arrival)
        self._sum(partials, spare=leaving)

    def _multiply(self, owner: int, target: View, spare_sms: int) -> None:
        rows = {name: entry(stack, owner) for name, stack in self.rows.items()}
        self.products.add(rows | {"out": target}, spare_sms)

    def _pipeline(self, chunks: int) -> None:
        """A piece of every rank's shard is reduced while the next piece is multiplied."""
        axis, terms = self.op.axis, self.epilogue.views.keys() & {"bias", "c"}
        plain = self.epilogue.is_linear and not terms and self.out.dtype is self.dtype
        sums = self.out if plain else self.builder.scratch("sums", self.shape, self.dtype)
        pieces = []
        for start, stop in cuts(self.shape[axis], chunks, self.granularity):
            target = sums.slice(axis, start, stop)
            landing = target if target.is_row_major else self._like(target)
            transfer = ReduceScatter(self.group, self._multiply_piece(start, stop), landing)
            arrival = self.streams.start([transfer], after_compute=True)
            pieces.append((landing, target))
        self.streams.wait(arrival)
        for landing, target in pieces:
            copy(self.builder, landing, target, "NCCL takes contiguous memory")
        if not plain:
            add_separate_epilogue(self.builder, self.epilogue, sums)

    def _like(self, view: View) -> View:
        return self.builder.scratch("piece", view.shape, view.dtype)

    def _multiply_piece(self, start: int, stop: int) -> View:
        axis = self.op.axis
        shape = self.op.size, *resized(self.shape, axis, stop - start)
        partials = self.builder.scratch("partials", shape, self.dtype)
        rows = {
            name: stack.slice(axis + 1, start // per, stop // per)
            for name, stack in self.rows.items()
            for per in [self.granularity if name == "lhs_scale" else 1]
        }
        if stop - start == self.shape[axis] and math.prod(self.shape[:axis]) > 1:
            self.products.add_each(rows | {"out": partials})  # one product would copy all of lhs
        else:
            self.products.add_merged(rows | {"out": partials}, 0, self.group.sms if start else 0)
        return partials

    def _sum(self, partials: View, spare: View) -> None:
        """`spare` is scratch that is no longer in use."""
        builder, views, free = self.builder, self.epilogue.views, len(self.shape) - self.column_axes
        shape = 1, math.prod(self.shape[:free]), math.prod(self.shape[free:])
        partials = partials.reshaped((self.op.size, *shape[1:]))
        if self.epilogue.is_linear and "c" not in views and not self.out.dtype.is_fp8:
            bias = builder.regrouped(views["bias"], shape[2:]) if "bias" in views else None
            builder.add(SumPartials(partials, builder.regrouped_result(self.out, shape), bias))
            return
        sums = View.whole(spare.buffer, View.of(shape, DType.F32))
        if sums.nbytes > spare.nbytes:
            sums = builder.scratch("sums", shape, DType.F32)
        builder.add(SumPartials(partials, sums))
        add_separate_epilogue(builder, self.epilogue, sums.reshaped(self.shape))
