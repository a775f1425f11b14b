"""A Matmul step as cuBLASLt's objects, and the algorithms that the library offers for it."""

from collections.abc import Mapping
from enum import IntEnum
from typing import Any

from te_bindings import cublaslt as lt
from te_runtime.core.dtypes import DType
from te_runtime.core.errors import UnsupportedError
from te_runtime.executors.defects import SMALL_CLUSTERS, defect_of
from te_runtime.executors.device import Device
from te_runtime.steps.matmul import Matmul
from te_runtime.steps.step import Algorithm

_ENUMS: dict[str, type[IntEnum]] = {
    "POINTER_MODE": lt.PointerMode,
    "TRANSA": lt.Operation,
    "TRANSB": lt.Operation,
    "EPILOGUE": lt.Epilogue,
    "BIAS_DATA_TYPE": lt.DataType,
    "EPILOGUE_AUX_DATA_TYPE": lt.DataType,
    "A_SCALE_MODE": lt.MatrixScale,
    "B_SCALE_MODE": lt.MatrixScale,
    "BATCH_MODE": lt.BatchMode,
}
UNSPLIT = {"SPLITK_NUM": 1, "REDUCTION_SCHEME": int(lt.ReductionScheme.NONE)}
_PLACEHOLDER = 1 << 20  # the heuristic looks at a pointer's presence and alignment only
_FULL_WAVE = 0.9
_MOST_ALGORITHMS = 32
_INVARIANT_ROWS = 1024


class Descriptors:
    """The library's objects for one step. Runs write their pointers into `desc`."""

    def __init__(self, step: Matmul) -> None:
        self._step = step
        self.defect: str | None = None  # the last reason to turn an algorithm down as wrong
        descriptor: dict[str, Any] = step.descriptor | dict.fromkeys(step.pointers, _PLACEHOLDER)
        self.layouts = [_layout(descriptor.pop(name)) for name in "ABCD"]
        compute = lt.ComputeType[descriptor.pop("COMPUTE_TYPE")]
        scale = lt.DataType[descriptor.pop("SCALE_TYPE")]
        attributes = _attributes(lt.DescAttribute, descriptor)
        self.desc = lt.MatmulDesc(compute, scale, attributes=attributes)

    def algorithms(self, device: Device) -> tuple[Algorithm, ...]:
        """The heuristic's answers, best first, less those known to be wrong."""
        if self._step.batch_invariant:
            return self._invariant(device)
        # The other schemes keep split-K's partial sums in the output's type.
        schemes = lt.ReductionScheme["MASK" if self._step.d.dtype is DType.F32 else "COMPUTE_TYPE"]
        found = self._ask(device, schemes)
        if found and next(iter(found)).config["SPLITK_NUM"] <= 1:
            return tuple(found)
        # The heuristic underrates split-K's second pass. An unsplit algorithm that fills the GPU
        # in one wave has nothing to gain from splitting, so it goes first.
        unsplit = self._ask(device, lt.ReductionScheme.NONE)
        family = {algorithm.config["ID"] for algorithm in list(found)[:1]}  # others are far slower
        full = [a for a in unsplit if a.config["ID"] in family and _FULL_WAVE <= unsplit[a] <= 1]
        return tuple(dict.fromkeys([*full[:1], *(found or unsplit)]))

    def _invariant(self, device: Device) -> tuple[Algorithm, ...]:
        """The first unsplit choice for a fixed number of rows, whatever this step has."""
        typical = Descriptors(self._step.with_rows(_INVARIANT_ROWS))
        if (choice := typical._unsplit(device)) is None:
            self.defect = typical.defect
            return ()
        if found := self.checked(device, choice, choice.config):
            return (found[0],)
        raise UnsupportedError(
            f"batch_invariant=True needs {choice.name} at every M, and it cannot run {self._step}"
        )

    def _unsplit(self, device: Device) -> Algorithm | None:
        """For a long K the heuristic may offer only split algorithms, which also run whole."""
        if choice := next(iter(self._ask(device, lt.ReductionScheme.NONE)), None):
            return choice
        split = self._ask(device, lt.ReductionScheme.MASK)
        whole = (self.checked(device, a, {**a.config, **UNSPLIT}) for a in split)
        return next((found[0] for found in whole if found), None)

    def checked(
        self, device: Device, family: Algorithm, config: Mapping[str, int]
    ) -> tuple[Algorithm, float] | None:
        """`family` with other settings and its waves, if that runs and is not known to be wrong."""
        verdict = self.verdict(device, family, config)
        return None if isinstance(verdict, str) else verdict

    def verdict(
        self, device: Device, family: Algorithm, config: Mapping[str, int]
    ) -> tuple[Algorithm, float] | str:
        """What `checked` gives, or the reason in place of None."""
        in_float32 = (lt.ReductionScheme.NONE, lt.ReductionScheme.COMPUTE_TYPE)
        if config["REDUCTION_SCHEME"] not in in_float32 and self._step.d.dtype is not DType.F32:
            return "that reduction scheme would round the partial sums to the result's type"
        if config["SPLITK_NUM"] > (k := self._step.mnk[2]):
            return f"K is {k}, so some splits would be empty"
        if self.is_wrong(device, config):
            return str(self.defect)
        algo = lt.Algo.from_buffer_copy(family.handle)
        for name, value in config.items():
            if value != family.config[name] and not algo.set(lt.AlgoAttribute[name], value):
                return f"cuBLASLt refuses to set {name} to {value}"
        with device.current():
            result = lt.check_algorithm(device.cublaslt_handle, self.desc, self.layouts, algo)
        if result.state:
            return f"cublasLtMatmulAlgoCheck answers {lt.library.describe_status(result.state)}"
        if result.workspaceSize > (allowed := self._step.allowed_workspace(device.arch)):
            return (
                f"it needs {result.workspaceSize:,} bytes of workspace, and may use {allowed:,}; "
                "plan inside ter.options(workspace_bytes=...) to allow more"
            )
        return _algorithm(result), result.wavesCount

    def is_wrong(self, device: Device, config: Mapping[str, int]) -> bool:
        defect = defect_of(self._step, config, device.arch)
        self.defect = defect or self.defect
        return defect is not None

    def _ask(self, device: Device, reduction_schemes: int) -> dict[Algorithm, float]:
        """Algorithms, with how many times each fills the GPU."""
        values = {
            "MAX_WORKSPACE_BYTES": self._step.allowed_workspace(device.arch),
            "REDUCTION_SCHEME_MASK": reduction_schemes,
        }
        for name, matrix in self._step.matrices.items():
            values[f"MIN_ALIGNMENT_{name}_BYTES"] = matrix.row_alignment
        preference = lt.Preference(attributes=_attributes(lt.PreferenceAttribute, values))
        with device.current():
            results = lt.heuristic(
                device.cublaslt_handle, self.desc, self.layouts, preference, _MOST_ALGORITHMS
            )
        found = {_algorithm(result): result.wavesCount for result in results}
        if sound := {a: waves for a, waves in found.items() if not self.is_wrong(device, a.config)}:
            return sound
        changed = ((a, {**a.config, **change}) for a in found for change in _remedies(a))
        return dict(filter(None, (self.checked(device, *it) for it in changed)))


def _remedies(algorithm: Algorithm) -> list[Mapping[str, int]]:
    """A defect of large clusters or of some splits spares the same kernel with other settings."""
    clusters: list[Mapping[str, int]] = [{"CLUSTER_SHAPE_ID": shape} for shape in SMALL_CLUSTERS]
    fewer = [{"SPLITK_NUM": algorithm.split_k - 1}] * (algorithm.split_k > 2)
    return [*clusters, *fewer, *[UNSPLIT] * (algorithm.split_k > 1)]


def _attributes(table: type[lt.Attribute], values: dict[str, Any]) -> dict[lt.Attribute, int]:
    return {
        table[name]: _ENUMS[name][value] if name in _ENUMS else value
        for name, value in values.items()
    }


def _layout(values: dict[str, Any]) -> lt.MatrixLayout:
    rest = dict(values)
    arguments = lt.DataType[rest.pop("TYPE")], rest.pop("ROWS"), rest.pop("COLS"), rest.pop("LD")
    return lt.MatrixLayout(*arguments, attributes=_attributes(lt.LayoutAttribute, rest))


def _algorithm(result: lt.HeuristicResult) -> Algorithm:
    algo = lt.Algo.from_buffer_copy(result.algo)
    config = {attribute.name: algo.get(attribute) for attribute in lt.AlgoAttribute}
    return Algorithm(name_of(config), config, result.workspaceSize, algo)


def name_of(config: Mapping[str, int]) -> str:
    settings = (f"{key.lower()}={value}" for key, value in config.items() if value)
    return " ".join(["cuBLASLt", *settings])
