"""Top-k routing and its gradient, with the steps of route.cu."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np

from te_runtime.core.arch import Arch
from te_runtime.core.dtypes import WIDE, DType, HostArray
from te_runtime.core.encoding import spec_value
from te_runtime.core.layout import Layout, ceil_div
from te_runtime.core.storage import Labels
from te_runtime.plans.spec import Batching, Layouts, Op, axis_labels, require_dtype, require_shape
from te_runtime.steps.program import Builder
from te_runtime.steps.step import Argument, Kernel, Launch, Memory, View, instantiate

MOST_EXPERTS = 4096  # a warp holds a token's logits in registers


@spec_value
@dataclass(frozen=True)
class Weighting:
    """From the chosen logits to their weights."""

    sigmoid: bool = False  # or softmax
    normalize: bool = True
    scale: float = 1.0

    def __str__(self) -> str:
        return "normalized " * self.normalize + ("sigmoid" if self.sigmoid else "softmax")

    def scores(self, logits: HostArray, normalize: bool = False) -> HostArray:
        """Along the last axis. They are taken relative to the highest, which cannot underflow."""
        has_divisor = normalize or not self.sigmoid
        exponents = np.minimum(logits, 0) if self.sigmoid else logits
        scores: HostArray = np.exp(exponents - (exponents.max(-1)[:, None] if has_divisor else 0))
        if self.sigmoid:
            scores /= 1 + np.exp(-abs(logits))
        return scores / scores.sum(-1)[:, None] if has_divisor else scores

    def unscaled(self, logits: HostArray, experts: HostArray) -> HostArray:
        if self.normalize:
            return self.scores(np.take_along_axis(logits, experts, -1), normalize=True)
        return np.take_along_axis(self.scores(logits), experts, -1)


@dataclass(frozen=True)
class Route(Op, kind="route"):
    """logits and perhaps selection_bias -> "experts" and "weights"."""

    top_k: int
    weighting: Weighting = Weighting()
    groups: int = 1
    top_groups: int = 1

    def resolve(self, arrays: Layouts) -> Self:
        count = _expert_count(arrays)
        require_dtype(arrays, "selection_bias", WIDE)
        require_shape(arrays, "selection_bias", (count,), "one value for each expert")
        if self.top_k > count:
            raise ValueError(f"top_k is {self.top_k}, but logits has only {count} experts")
        size, rest = count // self.groups, count % self.groups  # it may be symbolic
        if rest:
            raise ValueError(f"groups is {self.groups}, which does not divide the {count} experts")
        if size < 2 and self.top_groups < self.groups:
            raise ValueError(
                f"groups is {self.groups}, which leaves one expert in each; a group is ranked by "
                "its two best, so pass fewer groups or none"
            )
        if self.top_k > self.top_groups * size:
            raise ValueError(
                f"top_k is {self.top_k}, but top_groups={self.top_groups} keeps only "
                f"{self.top_groups * size} of the {count} experts"
            )
        return self

    def results(self, arrays: Layouts) -> dict[str, Layout]:
        shape = (*arrays["logits"].shape[:-1], self.top_k)
        return {"experts": Layout.of(shape, DType.I32), "weights": Layout.of(shape, DType.F32)}

    def labels(self, arrays: Layouts) -> dict[str, Labels]:
        return dict.fromkeys(("logits", "experts", "weights"), _token_labels(arrays))

    def with_batch_axis(self, arrays: Layouts, mapped: set[str]) -> Batching | None:
        return None if "selection_bias" in mapped else Batching(self, {"logits": 0}, 0)

    def plan(self, builder: Builder, attempt: int) -> None:
        if not builder["logits"].size:
            return
        logits, experts, weights = (_rows(builder, n) for n in ("logits", "experts", "weights"))
        bias = builder.get("selection_bias")
        bias = bias and builder.contiguous(bias)
        groups = (self.groups, self.top_groups) if self.top_groups < self.groups else (1, 1)
        builder.add(ChooseExperts(self.weighting, logits, experts, weights, bias, *groups))


@dataclass(frozen=True)
class RouteGradient(Op, kind="route_gradient"):
    """logits, the experts that `Route` chose, and the weights' grad -> "dlogits"."""

    weighting: Weighting = Weighting()

    def resolve(self, arrays: Layouts) -> Self:
        _expert_count(arrays)
        require_dtype(arrays, "experts", (DType.I32,))
        require_dtype(arrays, "grad", (DType.F32,))
        shape = arrays["logits"].shape[:-1] + arrays["experts"].shape[-1:]
        for name in ("experts", "grad"):
            require_shape(arrays, name, shape, "top_k values for each token")
        return self

    def results(self, arrays: Layouts) -> dict[str, Layout]:
        return {"dlogits": Layout.of(arrays["logits"].shape, arrays["logits"].dtype)}

    def labels(self, arrays: Layouts) -> dict[str, Labels]:
        return dict.fromkeys((*arrays, "dlogits"), _token_labels(arrays))

    def with_batch_axis(self, arrays: Layouts, mapped: set[str]) -> Batching:
        return Batching(self, dict.fromkeys(arrays, 0), 0)

    def plan(self, builder: Builder, attempt: int) -> None:
        if not builder["logits"].size:
            return
        logits, dlogits = _rows(builder, "logits"), _rows(builder, "dlogits")
        experts, grad = (builder.contiguous(_rows(builder, n)) for n in ("experts", "grad"))
        builder.add(LogitGradients(self.weighting, logits, experts, grad, dlogits))


def _expert_count(arrays: Layouts) -> int:
    require_dtype(arrays, "logits", WIDE)
    shape = arrays["logits"].shape
    if not shape or not 0 < shape[-1] <= MOST_EXPERTS:
        raise ValueError(
            f"logits has shape {shape}; its last axis must hold 1 to {MOST_EXPERTS} experts"
        )
    return shape[-1]


def _token_labels(arrays: Layouts) -> Labels:
    return (*axis_labels("t", arrays["logits"].ndim - 1), None)


def _rows(builder: Builder, name: str) -> View:
    """An array as a matrix with a dense row for each token."""
    view = builder[name]
    matrix = builder.regrouped(view, (math.prod(view.shape[:-1]), view.shape[-1]))
    return matrix if matrix.has_dense_rows else builder.contiguous(matrix)


def _best(values: HostArray, count: int) -> HostArray:
    """Where each row's highest values are. NaN comes first, and of equal values the earlier."""
    return np.lexsort((-values, ~np.isnan(values)))[:, :count]


@dataclass(frozen=True)
class _TokenKernel(Kernel):
    """A warp for each token. All matrices but `logits` are row-major."""

    weighting: Weighting
    logits: View
    experts: View

    def _launch(
        self, arch: Arch, name: str, more: tuple[DType | int | str, ...], *arguments: Argument
    ) -> Launch:
        (tokens, count), rule = self.logits.shape, self.weighting
        warps = 4 if count <= 1024 else 1  # each may need 10 bytes of shared memory for an expert
        parameters = self.logits.dtype, count, self.experts.shape[1], rule.sigmoid, rule.normalize
        return Launch(
            Path(__file__).with_suffix(".cu"),
            instantiate(name, warps, *parameters, *more),
            blocks=ceil_div(tokens, warps),
            threads=32 * warps,
            arguments=(self.logits, self.logits.strides[0], tokens, float(rule.scale), *arguments),
            pdl=True,
        )


@dataclass(frozen=True)
class ChooseExperts(_TokenKernel):
    written = ("experts", "weights")

    weights: View
    bias: View | None
    groups: int
    top_groups: int

    def __str__(self) -> str:
        within = f" in {self.top_groups} of {self.groups} groups" * (self.groups > 1)
        return f"route {self.logits}{within} by {self.weighting} -> {self.experts}, {self.weights}"

    def interpret(self, memory: Memory) -> None:
        logits = memory.load(self.logits)
        scores = self.weighting.scores(logits) + (memory.load(self.bias) if self.bias else 0)
        order = _best(scores if self.bias else logits, logits.shape[1])
        if self.groups > 1:
            by_group = scores.reshape(len(logits), self.groups, -1)
            kept = np.zeros(by_group.shape[:2], bool)
            merits = np.sort(by_group)[..., -2:].sum(-1)
            np.put_along_axis(kept, _best(merits, self.top_groups), True, -1)
            is_kept = np.take_along_axis(kept, order // by_group.shape[2], -1)
            order = order[is_kept].reshape(len(logits), -1)
        memory[self.experts][...] = experts = order[:, : self.experts.shape[1]]
        memory.store(self.weights, self.weighting.unscaled(logits, experts) * self.weighting.scale)

    def launch(self, arch: Arch) -> Launch:
        more = self.bias.dtype if self.bias else "void", self.groups, self.top_groups
        return self._launch(arch, "choose_experts", more, self.bias, self.experts, self.weights)


@dataclass(frozen=True)
class LogitGradients(_TokenKernel):
    grad: View
    target: View

    def __str__(self) -> str:
        return f"gradient of routing {self.logits} by {self.weighting} -> {self.target}"

    def interpret(self, memory: Memory) -> None:
        rule, logits, grad = self.weighting, memory.load(self.logits), memory.load(self.grad)
        experts = memory[self.experts]
        weights, result = rule.unscaled(logits, experts), np.zeros_like(logits)
        mean = (weights * grad).sum(-1)[:, None] if rule.normalize or not rule.sigmoid else 0
        if rule.sigmoid:
            weights *= rule.scores(-np.take_along_axis(logits, experts, -1))
        elif not rule.normalize:
            result = -mean * rule.scores(logits)
        np.put_along_axis(result, experts, weights * (grad - mean), -1)
        memory.store(self.target, result * rule.scale)

    def launch(self, arch: Arch) -> Launch:
        return self._launch(arch, "route_gradient", (), self.experts, self.grad, self.target)
