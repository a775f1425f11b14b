"""What a peer is given, and what it gives back."""

from dataclasses import dataclass
from typing import NamedTuple

from te_runtime.api.convert import to_numpy
from te_runtime.api.scaled_tensor import ScaledTensor
from te_runtime.benchmark.graphs import Timed
from te_runtime.benchmark.mixture import Mixture
from te_runtime.benchmark.problems import Dense, Problem
from te_runtime.core.aliases import Array
from te_runtime.core.dtypes import WIDE, HostArray
from te_runtime.core.errors import UnsupportedError
from te_runtime.executors.device import Device


@dataclass(frozen=True)
class Task:
    """A problem with the very data that te_runtime multiplies."""

    problem: Problem
    inputs: list[HostArray]
    values: list[HostArray]  # the inputs as they are after any quantization
    sets: list[list[Array]]  # te_runtime's arguments, in as many copies as the calls rotate among
    device: Device | None

    @property
    def is_fp8(self) -> bool:
        """Whether the peer multiplies FP8."""
        return self.problem.math_dtype.is_fp8 and not isinstance(self.problem, Mixture)

    def require_comparable(self) -> None:
        if isinstance(self.problem, Dense) and any(self.problem.strides):
            raise UnsupportedError("it is compared on packed arrays only")

    def arrays(self) -> dict[str, HostArray]:
        """lhs and rhs, and those of lhs_scale, rhs_scale, sizes, bias, c and aux that it has.

        Narrow weights come dequantized, and so do those of a layer, which has its own names.
        """
        problem = self.problem
        if isinstance(problem, Mixture):
            wide = [x.astype(problem.out_dtype.numpy) for x in self.values[:3]]
            names = "x", "kernel_1", "kernel_2", "experts", "weights"
            return dict(zip(names, wide + self.values[3:], strict=True))
        terms = problem.terms.arrays
        named = ["lhs", "rhs", "sizes"][: len(self.inputs) - len(terms)] + terms
        arrays = dict(zip(named, self.inputs, strict=True))
        for name, operand, values in zip(named[:2], self.sets[0], self.values, strict=False):
            if problem.math_dtype in WIDE:
                arrays[name] = values.astype(problem.math_dtype.numpy, copy=False)
            elif isinstance(operand, ScaledTensor):
                arrays[name] = to_numpy(operand.data)
                arrays[f"{name}_scale"] = to_numpy(operand.scale_inv)
        return arrays


class Entry(NamedTuple):
    """A peer, ready to time."""

    timed: Timed
    host_seconds: float = 0.0  # what one call of it costs the host, if that can hide the device
    sizes: HostArray | None = None  # of the groups, if it had to round them
