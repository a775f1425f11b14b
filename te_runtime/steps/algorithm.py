"""One way to run a plan's main step, with its settings as users read them."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeAlias

from te_bindings.cublaslt_shapes import CLUSTERS, STAGES, TILES
from te_runtime.core.frozen import FrozenDict

Extents: TypeAlias = tuple[int | str, ...]
# The settings that cuBLASLt numbers: each one's key in a config, and its values' names.
ENUMS = {
    "tile": ("TILE_ID", TILES),
    "stages": ("STAGES_ID", STAGES),
    "cluster": ("CLUSTER_SHAPE_ID", CLUSTERS),
}


def extents_of(name: str) -> Extents:
    """(64, "auto") of "64xAUTO"."""
    return tuple(int(part) if part.isdecimal() else part for part in name.lower().split("x"))


@dataclass(frozen=True)
class Algorithm:
    """One way to run a plan's main step.

    `config` holds what tells it from the others: for cuBLASLt, the CUBLASLT_ALGO_CONFIG values.
    It is read-only, and a plan refuses an algorithm whose `config` is not that of its name.
    """

    name: str
    config: Mapping[str, int] = field(default_factory=dict, compare=False)
    workspace_bytes: int = field(default=0, compare=False)
    handle: Any = field(default=None, compare=False, repr=False)
    # What `replace` asks. A plan gives it to the algorithms that it hands out.
    editor: Callable[["Algorithm", dict[str, Any]], "Algorithm"] | None = field(
        default=None, compare=False, repr=False
    )

    def __post_init__(self) -> None:
        object.__setattr__(self, "config", FrozenDict(self.config))

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"editor": None}  # it holds the GPU

    @property
    def tile(self) -> Extents | None:
        """A block's part of the result. In cuBLASLt's, the first extent runs along N."""
        in_name = re.search(r"\d+x\d+", self.name)
        return extents_of(in_name[0]) if in_name else self._named("tile")

    @property
    def stages(self) -> Extents | None:
        """cuBLASLt's elements of K in a stage, and its number of stages or "auto"."""
        return self._named("stages")

    @property
    def split_k(self) -> int:
        """How many parts K is split into."""
        return self.config.get("SPLITK_NUM") or 1

    @property
    def cluster(self) -> Extents | None:
        """A cluster's blocks along three axes. None leaves it to cuBLASLt."""
        blocks = self.config.get("cluster")
        return (blocks, 1, 1) if blocks else self._named("cluster")

    def _named(self, setting: str) -> Extents | None:
        key, names = ENUMS[setting]
        name = names.get(self.config.get(key, 0))
        return extents_of(name) if name else None

    def replace(self, **changes: Any) -> "Algorithm":
        """This algorithm with other settings, to pass as `algorithm=` to a plan like its own.

        cuBLASLt checks it for the plan's problem. One that must not run raises ValueError with the
        reason.

        Args:
            **changes: `tile`, such as (128, 256); `stages`, a count, "auto" or a pair such as
                (64, 4); `split_k`; `cluster`, such as (2, 1); or any key of `config`.
        """
        if self.editor is None:
            raise ValueError(
                f"{self.name!r} is a copy that no plan can check; pin it with algorithm=, and "
                "change that plan's algorithm"
            )
        return self.editor(self, changes)
