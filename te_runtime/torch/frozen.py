"""A ScaledTensor as an operator takes it, and as a module holds it."""

import ast
import operator
from collections.abc import Mapping
from functools import lru_cache
from typing import Any

import torch

from te_runtime.api.quantizer import QuantizerSet
from te_runtime.api.scaled_tensor import Copy, ScaledTensor
from te_runtime.core.aliases import Array
from te_runtime.core.dtypes import DType
from te_runtime.core.scaling import ScalingMode, require_one_family
from te_runtime.core.storage import Storage
from te_runtime.torch.state import ExactBuffers
from te_runtime.torch.tensors import as_tensor

_SIDES = ("rowwise", "colwise")


def taken_apart(weight: ScaledTensor) -> tuple[str, dict[str, torch.Tensor]]:
    """What is static of it, and its arrays. torch.compile traces this."""
    tensors = {} if weight.amax is None else {"amax": as_tensor(weight.amax)}
    text = f"'{weight.scaling_mode.value}', '{weight._dq_dtype.value}', {weight._quantized_here}"
    stored = (weight._rowwise, weight._row_storage), (weight._colwise, weight._column_storage)
    for side, (copy, storage) in zip(_SIDES, stored, strict=True):
        text += ", ("
        if copy is not None and storage is not None:
            for value in storage:
                text += f"{operator.index(value) if type(value) is int else value!r}, "
            for name, array in zip(Copy._fields, copy, strict=True):
                if array is not None:
                    tensors[f"{side}_{name}"] = as_tensor(array)
        text += ")"
    return text, tensors


_parsed = lru_cache(maxsize=256)(ast.literal_eval)


def put_together(text: str, arrays: Mapping[str, Array]) -> ScaledTensor:
    mode, dq_dtype, quantized_here, *storages = _parsed(text)
    copies = {
        side: (Copy(*(arrays.get(f"{side}_{name}") for name in Copy._fields)), Storage(*storage))
        for side, storage in zip(_SIDES, storages, strict=True)
        if storage
    }
    weight = ScaledTensor._of(copies, arrays.get("amax"), ScalingMode(mode), DType(dq_dtype))
    return weight._replace(_quantized_here=quantized_here)


class Frozen(ExactBuffers):
    """A weight that is a ScaledTensor. Its arrays are buffers, so checkpoints hold them."""

    def __init__(self, weight: ScaledTensor, device: Any = None) -> None:
        super().__init__()
        self.shape = torch.Size(weight.shape)
        self.form, tensors = taken_apart(weight)
        self._names = tuple(tensors)
        for name, tensor in tensors.items():
            self.register_buffer(name, tensor.to(device))

    def extra_repr(self) -> str:
        return repr(put_together(self.form, self.tensors()))

    def tensors(self) -> dict[str, torch.Tensor]:
        return {name: getattr(self, name) for name in self._names}

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *arguments: Any) -> None:
        """PyTorch would cast another format's codes and scales to this one's dtypes."""
        errors = [
            f"{prefix}{name} has dtype {found.dtype}, but the layer was frozen with {own.dtype}; "
            "freeze it in the checkpoint's format"
            for name, own in self.tensors().items()
            if (found := state_dict.get(prefix + name, own)).dtype != own.dtype
        ]
        if errors:
            arguments[-1].extend(errors)
        else:
            super()._load_from_state_dict(state_dict, prefix, *arguments)

    def misfit(self, quantizers: QuantizerSet) -> str:
        """Why an input that this set quantizes cannot be multiplied by it, if so."""
        mode = put_together(self.form, self.tensors()).scaling_mode.value
        try:
            if quantizers.x:
                require_one_family(quantizers.x.scaling_mode.value, mode)
        except ValueError:
            return f"its frozen {mode} weight does not go with the recipe's {quantizers.x}"
        return ""

    @property
    def device(self) -> torch.device:
        return getattr(self, self._names[0]).device
