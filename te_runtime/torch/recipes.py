"""A QuantizerSet as the text that an operator takes."""

import json
from collections.abc import Iterator, Mapping
from functools import lru_cache
from typing import Any

import numpy as np
import torch

from te_runtime.api.quantizer import Quantizer, QuantizerSet
from te_runtime.arrays.transfer import to_host
from te_runtime.core.aliases import Array
from te_runtime.core.dtypes import DType
from te_runtime.core.scaling import ScalingMode
from te_runtime.torch.constants import text_for

MEMBERS = ("x", "kernel", "dgrad")
SEEDS = 1 << 24
_SETTINGS = Quantizer._SETTINGS + Quantizer._GROUPWISE


def members_of(quantizers: QuantizerSet) -> Iterator[tuple[str, Quantizer]]:
    for name in MEMBERS:
        if (quantizer := getattr(quantizers, name)) is not None:
            yield name, quantizer


def _record(q: Quantizer) -> dict[str, Any]:
    state = {"scale": q.scale, "seed": q.seed}
    if q.amax_history is not None:
        updated = q._was_updated()
        state["amax_history"] = updated[:, None] if q.n_groups else updated
    return {
        "q_dtype": q._q_dtype.value,
        "mode": q.scaling_mode.value,
        "settings": [getattr(q, name) for name in _SETTINGS],
        "state": {name: to_host(x).tolist() for name, x in state.items() if x is not None},
    }


@text_for
def text_of(quantizers: QuantizerSet) -> str:
    members = {name: _record(q) for name, q in members_of(quantizers)}
    return json.dumps(members | {"fast_accum": quantizers.fast_accum})


class _InUse(Quantizer):
    """Its history has one entry, which says whether there has been an update."""

    def _was_updated(self) -> Array:
        return self.amax_history.reshape(-1)


def _member(record: dict[str, Any]) -> Quantizer:
    return _InUse._make(
        _q_dtype=DType(record["q_dtype"]),
        scaling_mode=ScalingMode(record["mode"]),
        **dict(zip(_SETTINGS, record["settings"], strict=True)),
        **dict.fromkeys(Quantizer._leaves)
        | {name: np.array(values, np.float32) for name, values in record["state"].items()},
    )


@lru_cache(maxsize=256)
def parsed(text: str) -> QuantizerSet:
    fields = json.loads(text)
    members = (_member(fields[name]) if name in fields else None for name in MEMBERS)
    return QuantizerSet(*members, fast_accum=fields["fast_accum"])


def drawn_seeds(text: str, x: torch.Tensor) -> dict[str, torch.Tensor]:
    """Stochastic rounding draws from PyTorch's generator, which activation checkpointing restores.
    It draws without gradients too, so that a recomputation leaves the generator alike."""
    if '"seed"' not in text:
        return {}
    return {"seeds": torch.randint(SEEDS, (len(MEMBERS),), device=x.device)}


def state_of(name: str, q: Quantizer, tensors: Mapping[str, torch.Tensor]) -> dict[str, Any]:
    """What takes the place of that member's own state: a layer's buffers, or a drawn seed."""
    if q.seed is not None:
        index = MEMBERS.index(name)
        return {"seed": ((tensors["seeds"][index : index + 1] + int(q.seed[0])) % SEEDS).float()}
    if f"{name}_scale" not in tensors:
        return {}
    state = {"scale": tensors[f"{name}_scale"]}
    if q.recast is None:
        history = tensors[f"{name}_amax_history"]
        state["amax_history"] = history.view(torch.int32).any(-1, keepdim=True).float()
    return state
