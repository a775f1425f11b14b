"""Our pytrees as arguments and results of a serialized `jax.export` program."""

import json
from functools import partial
from typing import Any

import jax

from te_runtime.api.quantizer import Quantizer, QuantizerSet
from te_runtime.api.scaled_tensor import Copy, ScaledTensor
from te_runtime.core.encoding import decode, encode
from te_runtime.core.errors import UnsupportedError
from te_runtime.core.pytrees import Pytree
from te_runtime.core.scaling import ScalingMode
from te_runtime.layers.prequantized import Prequantized

FORMAT_VERSION = 1


def _serialize(cls: type[Pytree], statics: tuple[Any, ...]) -> bytes:
    plain = (x.value if isinstance(x, ScalingMode) else encode(x) for x in statics)
    fields = dict(zip(cls._statics, plain, strict=True))
    return json.dumps({"format": FORMAT_VERSION, **fields}).encode()


def _deserialize(cls: type[Pytree], data: bytes) -> tuple[Any, ...]:
    record = json.loads(data)
    if record["format"] != FORMAT_VERSION:
        raise UnsupportedError(
            f"this program's {cls.__name__} was exported by a newer te_runtime; upgrade it"
        )
    return tuple(
        ScalingMode(record[name]) if name == "scaling_mode" else decode(record[name], name)
        for name in cls._statics
    )


def register_pytrees() -> None:
    """Stored programs hold these classes' names, and the names of their static attributes."""
    jax.export.register_namedtuple_serialization(Copy, serialized_name="te_runtime.Copy")
    for cls in (Quantizer, QuantizerSet, ScaledTensor, Prequantized):
        jax.export.register_pytree_node_serialization(
            cls,
            serialized_name=f"te_runtime.{cls.__name__}",
            serialize_auxdata=partial(_serialize, cls),
            deserialize_auxdata=partial(_deserialize, cls),
        )
