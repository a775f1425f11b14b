"""What is differentiable in PyTorch, and what `torch.compile` can trace."""

try:
    import torch as _torch  # noqa: F401
except ModuleNotFoundError as _error:
    if _error.name != "torch":
        raise
    raise ModuleNotFoundError(
        f"{__name__} needs PyTorch; install te-runtime's torch extra: "
        'pip install "te-runtime[torch]"',
        name="torch",
    ) from None

from te_runtime.torch.conversion import convert
from te_runtime.torch.experts import register_experts_backend
from te_runtime.torch.functional import grouped_linear, linear, moe, route
from te_runtime.torch.modules import Linear
from te_runtime.torch.state import QuantizerState

__all__ = [
    "Linear",
    "QuantizerState",
    "convert",
    "grouped_linear",
    "linear",
    "moe",
    "register_experts_backend",
    "route",
]
