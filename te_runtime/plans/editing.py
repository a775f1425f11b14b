"""`Algorithm.replace`: from a user's settings to an algorithm that a plan can run."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

from te_bindings import cublaslt as lt
from te_runtime.core.errors import UnsupportedError
from te_runtime.core.integers import integer_in
from te_runtime.executors.algorithm_space import AlgorithmSpace
from te_runtime.executors.cuda import CudaExecutable
from te_runtime.executors.matmul import UNSPLIT
from te_runtime.plans.prepare import Executable
from te_runtime.steps.algorithm import ENUMS, Algorithm, Extents, extents_of

_SETTINGS = ("tile", "stages", "split_k", "cluster")
_EXAMPLES = {"tile": "(128, 256)", "stages": '4, "auto" or (64, 4)', "cluster": "(2, 1)"}
_MOST_LISTED = 12


def editable(algorithm: Algorithm, executable: Executable) -> Algorithm:
    return replace(algorithm, editor=partial(_changed, executable))


def _changed(executable: Executable, algorithm: Algorithm, changes: dict[str, Any]) -> Algorithm:
    if not algorithm.config:
        raise UnsupportedError(
            f"{algorithm.name!r} has no settings to change; cuBLASLt's algorithms need a GPU"
        )
    known = dict.fromkeys([*_SETTINGS, *algorithm.config])
    if unknown := [name for name in changes if name not in known]:
        raise TypeError(f"{unknown[0]} is no setting; this algorithm has {', '.join(known)}")
    wanted = {name: _read(name, value, algorithm) for name, value in changes.items()}
    if algorithm.handle is None:
        return editable(_variant(algorithm, wanted, executable.algorithms), executable)
    if not (isinstance(executable, CudaExecutable) and executable.space):
        raise ValueError("batch_invariant=True fixes the algorithm; plan without it to change one")
    return editable(_in_library(algorithm, wanted, executable.space), executable)


def _read(name: str, value: Any, algorithm: Algorithm) -> int | Extents:
    """A setting in the form that `Algorithm` shows."""
    if name not in ENUMS:
        return integer_in(value, name, least=int(name == "split_k"), most=0xFFFF)
    extents = extents_of("x".join(map(str, value if isinstance(value, tuple | list) else [value])))
    if name == "stages" and len(extents) == 1:
        return (*(algorithm.stages or ())[:1], *extents)
    if name == "cluster":
        extents += (1,) * (3 - len(extents))
    if len(extents) != (3 if name == "cluster" else 2):
        raise ValueError(f"{name} is {value!r}; pass one like {_EXAMPLES[name]}")
    return extents


def _variant(
    algorithm: Algorithm, wanted: Mapping[str, Any], offered: tuple[Algorithm, ...]
) -> Algorithm:
    """Our kernels come in a few variants. Of those with the settings, the most like `algorithm`."""
    variants = [it for it in offered if it.handle is None]
    found = [
        it
        for it in variants
        if all((getattr(it, n) if n in _SETTINGS else it.config[n]) == x for n, x in wanted.items())
    ]
    if not found:
        raise ValueError(
            f"this plan's kernel has no variant with {_shown(wanted)}; it has "
            + "; ".join(it.name for it in variants)
        )
    return min(found, key=lambda it: len(it.config.items() - algorithm.config.items()))


def _in_library(
    algorithm: Algorithm, wanted: Mapping[str, Any], space: AlgorithmSpace
) -> Algorithm:
    config = dict(algorithm.config)
    for name, value in wanted.items():
        config |= _attributes(name, value)
    config |= {name: value for name, value in wanted.items() if name in config}
    verdict = space.verdict(config)
    if isinstance(verdict, Algorithm):
        return verdict
    hints = (_alternatives(name, config, space) for name in ENUMS if wanted.keys() & ENUMS)
    message = f"{algorithm.name!r} cannot run with {_shown(wanted)}: {verdict}"
    raise ValueError(". ".join(filter(None, [message, *hints])))


def _attributes(name: str, value: Any) -> Mapping[str, int]:
    if name == "split_k":
        split = {"SPLITK_NUM": value, "REDUCTION_SCHEME": lt.ReductionScheme.COMPUTE_TYPE.value}
        return split if value > 1 else UNSPLIT
    if name not in ENUMS:
        return {}
    key, names = ENUMS[name]
    for number, text in names.items():
        if extents_of(text) == value:
            return {key: number}
    raise ValueError(f"cuBLASLt has no {_shown({name: value})}; pass one like {_EXAMPLES[name]}")


def _alternatives(name: str, config: Mapping[str, int], space: AlgorithmSpace) -> str:
    """The values of one setting with which the refused config would run."""
    key, names = ENUMS[name]
    runs = [n for n in names if isinstance(space.verdict({**config, key: n}), Algorithm)]
    listed = ", ".join(names[n] for n in runs[:_MOST_LISTED])
    more = f" and {len(runs) - _MOST_LISTED} more" * (len(runs) > _MOST_LISTED)
    return f"It would run with {name} {listed}{more}" if runs else ""


def _shown(settings: Mapping[str, Any]) -> str:
    return ", ".join(f"{name}={value}" for name, value in settings.items())
