"""What is differentiable in JAX. `ter.gemm` and the other plain functions take JAX arrays too.

Importing this also registers the custom call and the pytrees, which is all that a process needs
to run an exported program.
"""

from importlib import import_module
from types import ModuleType

try:
    import jax  # noqa: F401
except ModuleNotFoundError as error:
    if error.name != "jax":
        raise
    raise ModuleNotFoundError(
        'te_runtime.jax needs JAX; install the jax extra, as in pip install "te-runtime[jax]"',
        name="jax",
    ) from None

from te_runtime.jax import checkpoint_policies, export
from te_runtime.jax.bootstrap import collective_gemm_bootstrap
from te_runtime.jax.collective import CollectiveOp, CollectiveOpSet
from te_runtime.jax.dot_general import dot_general
from te_runtime.jax.einsum import einsum
from te_runtime.jax.fused import layernorm_dense, layernorm_mlp
from te_runtime.jax.grouped import grouped_dense, ragged_dot
from te_runtime.jax.moe import moe
from te_runtime.jax.norm import layernorm
from te_runtime.jax.prequantized import prequantize, wide_arrays
from te_runtime.jax.products import dense
from te_runtime.jax.rewrite import quantized
from te_runtime.jax.route import load_balancing_loss, route
from te_runtime.jax.state import update_quantizers
from te_runtime.jax.transfers import recv, send, sendrecv
from te_runtime.jax.tuning import autotune
from te_runtime.layers.prequantized import Prequantized

__all__ = [
    "CollectiveOp",
    "CollectiveOpSet",
    "Prequantized",
    "autotune",
    "checkpoint_policies",
    "collective_gemm_bootstrap",
    "dense",
    "dot_general",
    "einsum",
    "grouped_dense",
    "layernorm",
    "layernorm_dense",
    "layernorm_mlp",
    "load_balancing_loss",
    "moe",
    "prequantize",
    "quantized",
    "ragged_dot",
    "recv",
    "route",
    "send",
    "sendrecv",
    "update_quantizers",
    "wide_arrays",
]

export.register_pytrees()


def __getattr__(name: str) -> ModuleType:
    """`nnx` and `linen` import Flax, so they load on first use."""
    if name not in ("nnx", "linen"):
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    try:
        return import_module(f"{__name__}.{name}")
    except ModuleNotFoundError as error:
        if error.name == "flax":
            error.add_note(f"{__name__}.{name} needs Flax; install te-runtime's flax extra")
        raise
