"""cuBLASLt's algorithms beyond the heuristic's answers: which exist, and which lie near another."""

import math
from collections.abc import Iterator, Mapping

from te_bindings import cublaslt as lt
from te_runtime.executors.device import Device
from te_runtime.executors.matmul import UNSPLIT, Descriptors, name_of
from te_runtime.steps.step import Algorithm

_CLUSTERS = [shape.value for shape in lt.ClusterShape]
_SPLITS = (2, 3, 4, 6, 8, 16)
_NEAREST_TILES = 24
_MOST_CUSTOM_OPTIONS = 8


def config_of(name: str) -> dict[str, int] | None:
    """The reverse of an algorithm's name, or None if this is no such name."""
    library, *settings = name.split(" ")
    config = dict.fromkeys(lt.AlgoAttribute.__members__, 0)
    for setting in settings:
        key, _, value = setting.upper().partition("=")
        if key not in config or not value.removeprefix("-").isdecimal() or len(value) > 9:
            return None
        config[key] = int(value)
    return config if library == "cuBLASLt" else None


class AlgorithmSpace:
    """The configurations of the kernel families that the heuristic `offered` for one step.

    Only the heuristic is told of the arrays' alignment, so no other family is known to be safe.
    """

    def __init__(
        self, objects: Descriptors, device: Device, offered: tuple[Algorithm, ...]
    ) -> None:
        self._objects, self._device = objects, device
        self._families = {algorithm.config["ID"]: algorithm for algorithm in reversed(offered)}
        self._checked: dict[tuple[int, ...], tuple[Algorithm, float] | str] = {}

    def named(self, name: str, *, pinned: bool = False) -> Algorithm | None:
        """None if it must not run. If the user has `pinned` it, the reason is an error."""
        if not (config := config_of(name)):
            return None
        if pinned and self._objects.is_wrong(self._device, config):
            raise ValueError(f"algorithm is {name!r}, but {self._objects.defect}, or pin another")
        found = self.verdict(config)
        if pinned and isinstance(found, str):
            raise ValueError(f"algorithm is {name!r}, which is not among this plan's: {found}")
        return found if isinstance(found, Algorithm) and found.name == name else None

    def verdict(self, config: Mapping[str, int]) -> Algorithm | str:
        """The algorithm with exactly this config, or why it must not run."""
        if isinstance(found := self._verdict(config), str):
            return found
        if found[0].name != name_of(config):
            return f"cuBLASLt would run {found[0].name!r} in its place"
        return found[0]

    def neighbours(self, algorithm: Algorithm) -> Iterator[Algorithm]:
        """Those that differ in one choice."""
        config, algo = algorithm.config, algorithm.handle
        last_option = max(algo.choices(lt.AlgoCapability.CUSTOM_OPTION_MAX), default=0)
        options = range(min(last_option + 1, _MOST_CUSTOM_OPTIONS))
        in_float32 = lt.ReductionScheme.COMPUTE_TYPE
        changes: list[dict[str, int]] = [
            *({"CLUSTER_SHAPE_ID": shape} for shape in _CLUSTERS),
            *({"CTA_SWIZZLING": swizzle} for swizzle in (0, 1)),
            *({"CUSTOM_OPTION": option} for option in options),
            *({"STAGES_ID": stages} for stages in algo.choices(lt.AlgoCapability.STAGES_IDS)),
            UNSPLIT,
            *({"SPLITK_NUM": count, "REDUCTION_SCHEME": in_float32} for count in _SPLITS),
        ]
        for change in changes:
            if found := self._check({**config, **change}):
                yield found[0]
        yield from self._other_tiles(algorithm)

    def _other_tiles(self, algorithm: Algorithm) -> list[Algorithm]:
        """Of the hundreds that exist, those of a similar area that fill their last wave best."""
        own = self._check(algorithm.config)
        waves = {}
        for tile in algorithm.handle.choices(lt.AlgoCapability.TILE_IDS):
            # A tile is compiled for only some cluster shapes.
            shapes = (algorithm.config["CLUSTER_SHAPE_ID"], *_CLUSTERS[:3])
            configs = ({**algorithm.config, "TILE_ID": tile, "CLUSTER_SHAPE_ID": s} for s in shapes)
            if found := next(filter(None, map(self._check, configs)), None):
                waves[found[0]] = found[1]

        def distance(other: Algorithm) -> float:
            if not (own and own[1] > 0 and waves[other] > 0):
                return 0.0
            idle = 1 - waves[other] / math.ceil(waves[other])
            return abs(math.log(waves[other] / own[1])) + idle

        return sorted(waves, key=distance)[:_NEAREST_TILES]

    def _check(self, config: Mapping[str, int]) -> tuple[Algorithm, float] | None:
        return None if isinstance(found := self._verdict(config), str) else found

    def _verdict(self, config: Mapping[str, int]) -> tuple[Algorithm, float] | str:
        if (family := self._families.get(config["ID"])) is None:
            return f"the heuristic offers only ID {sorted(self._families)} for these arrays"
        key = tuple(config[attribute.name] for attribute in lt.AlgoAttribute)
        if key not in self._checked:
            self._checked[key] = self._objects.verdict(self._device, family, config)
        return self._checked[key]
