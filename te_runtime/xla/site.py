"""A call site in an XLA program: its text, and the executables that serve it."""

import json
from collections.abc import Iterable
from dataclasses import dataclass, replace

import jax

from te_runtime.core.aliases import Array
from te_runtime.core.arch import DEFAULT_ARCH, Arch
from te_runtime.executors.device import Device
from te_runtime.ops.collective.base import Collective
from te_runtime.ops.gemm.op import Product
from te_runtime.plans.prepare import Executable, Pinned, Target, planned, prepare
from te_runtime.plans.spec import Spec
from te_runtime.steps.program import SCRATCH_ALIGNMENT
from te_runtime.xla import cpu, gpus

_PLANNED_RANKS = 8


def default_target(arch: str | None, arrays: Iterable[Array] = ()) -> Target:
    """What a program on these arrays or tracers will most likely run on."""
    if arch:
        return Arch.named(arch)
    return gpus.of_arrays(arrays)[0] if jax.default_backend() == "gpu" else DEFAULT_ARCH


@dataclass(frozen=True)
class Site:
    """Its text holds no pointer and no counter, so it means the same in another process."""

    spec: Spec
    arch: str | None
    algorithm: Pinned

    def __str__(self) -> str:
        return json.dumps({**self.spec.to_dict(), "arch": self.arch, "algorithm": self.algorithm})

    @staticmethod
    def parse(text: str) -> "Site":
        record = json.loads(text)
        return Site(Spec.from_dict(record), record["arch"], record["algorithm"])

    def executable(self, gpu: Device | None) -> Executable:
        if gpu is None:
            cpu.finish_at_exit()
            # The interpreter gives the same result for every algorithm, so none is pinned.
            return prepare(self.spec, Arch.named(self.arch) if self.arch else DEFAULT_ARCH)
        if self.arch not in (None, gpu.arch.name):
            raise ValueError(
                f"this program is for a {gpu.arch.name} GPU, but the plan is for {self.arch}; "
                "such a plan runs on the CPU, so put the arrays on jax.devices('cpu')[0]"
            )
        return prepare(self.spec, gpu, self.algorithm)

    def scratch_bytes(self, gpu: Device | None) -> int:
        """Enough for any algorithm, so that tuning does not change the compiled program."""
        program = self.executable(gpu).planned
        workspace = program.most_workspace_bytes if gpu else 0
        op, scratch = self.spec.op, program.most_scratch_bytes
        if isinstance(op, Collective) and op.rank is None:  # all ranks must compile one program
            # A product's ranks all do alike, and planning each would take quadratic time.
            ranks = range(min(op.size, _PLANNED_RANKS) if isinstance(op, Product) else op.size)
            specs = (Spec.of(replace(op, rank=rank), self.spec.inputs) for rank in ranks)
            scratch = max(planned(spec, program.arch).scratch_bytes for spec in specs)
        return scratch + workspace + SCRATCH_ALIGNMENT
