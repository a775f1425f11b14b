"""How much of a GPU a product may take."""

from dataclasses import replace
from typing import NamedTuple

from te_runtime.core.arch import Arch
from te_runtime.core.encoding import spec_value


@spec_value
class Limits(NamedTuple):
    sm_count: int = 0  # 0 for all
    workspace_bytes: int | None = None  # None for what NVIDIA advises

    def narrowed(self, arch: Arch) -> Arch:
        """The device as a planner must see it, since tiles and scratch follow the SMs."""
        return replace(arch, sm_count=self.sm_count) if 0 < self.sm_count < arch.sm_count else arch


NO_LIMITS = Limits()
