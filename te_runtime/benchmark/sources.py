"""A sweep's shapes, from wherever they are given."""

import os
from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

from te_runtime.benchmark.calls import Call, Calls
from te_runtime.benchmark.files import as_path
from te_runtime.benchmark.grid import bounded, several
from te_runtime.benchmark.model_config import read_model
from te_runtime.benchmark.workload import Workload, count, name_of


def workloads(
    shapes: Any,
    model: Any = None,
    tokens: Any = None,
    tensor_parallel: int = 1,
    expert_parallel: int = 1,
    passes: Any = None,
) -> list[Workload]:
    """Without `passes`, a model's experts run forward only."""
    if (shapes is None) == (model is None):
        raise ValueError("give either shapes or model")
    if model is None:
        if tokens is not None or tensor_parallel != 1 or expert_parallel != 1:
            raise ValueError("tokens, tensor_parallel and expert_parallel need model")
        if not (listed := _listed(shapes)):
            raise ValueError("shapes is empty; give at least one (M, N, K)")
        return listed
    if not (counts := several(tokens, partial(count, argument="tokens"))):
        raise ValueError("model needs tokens, the number of tokens in a batch")
    ranks = count(tensor_parallel, "tensor_parallel"), count(expert_parallel, "expert_parallel")
    listed = read_model(as_path(model, "model"), list(counts), *ranks)
    return [replace(it, layer_pass="forward") if it.groups and not passes else it for it in listed]


def _listed(shapes: Any) -> list[Workload]:
    if isinstance(shapes, str | os.PathLike):
        shapes = Calls.load(shapes)
    if isinstance(shapes, Calls):
        return shapes._workloads()
    if isinstance(shapes, Mapping):
        return [_workload(sizes, str(name)) for name, sizes in bounded(shapes.items())]
    given = bounded(shapes) if isinstance(shapes, Iterable) else [shapes]
    single = given and not any(isinstance(sizes, Iterable | Call) for sizes in given)
    return [_workload(sizes, "") for sizes in ([tuple(given)] if single else given)]


def _workload(sizes: Any, name: str) -> Workload:
    if isinstance(sizes, Call):
        return sizes._workload
    try:
        m, n, k = sizes
    except (TypeError, ValueError):
        raise ValueError(f"shapes holds {sizes!r:.60}; each shape is (M, N, K)") from None
    return Workload(count(m, "M"), count(n, "N"), count(k, "K"), name_of(name))
