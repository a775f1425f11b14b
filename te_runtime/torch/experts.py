"""`moe` as an experts backend of transformers."""

import copy
from typing import Any

import torch

from te_runtime.api.quantizer import QuantizerSet
from te_runtime.core.errors import UnsupportedError
from te_runtime.torch.constants import text_for
from te_runtime.torch.functional import expression_text, moe
from te_runtime.torch.state import QuantizerState
from te_runtime.torch.translation import in_numpy

NAME = "te_runtime"


def register_experts_backend() -> str:
    """Make `moe` known to transformers, and return its name for `experts_implementation=`.

    Experts that choose it that way are not quantized. `convert` chooses it with a recipe.
    """
    from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS

    ALL_EXPERTS_FUNCTIONS.register(NAME, _forward)
    return NAME


class _ExpertsState(QuantizerState):
    def __setstate__(self, state: dict[str, Any]) -> None:
        """A process that unpickles the model must know the backend that its config names."""
        register_experts_backend()
        super().__setstate__(state)


def is_experts(module: torch.nn.Module) -> bool:
    """Whether transformers' `use_experts_implementation` has prepared it."""
    return all(hasattr(module, it) for it in ("_apply_gate", "is_transposed", "has_gate", "config"))


def refusal(module: torch.nn.Module) -> str:
    try:
        _activation(module)
    except UnsupportedError as error:
        return str(error)
    return ""


def convert(module: torch.nn.Module, quantizer_set: QuantizerSet | None) -> None:
    module.config = copy.copy(module.config)  # which all layers share, converted or not
    module.config._experts_implementation_internal = register_experts_backend()
    module._te_runtime_activation = _activation(module)  # so that layers share a compiled graph
    groups, device = len(module.down_proj), module.down_proj.device
    module.quantizers_1 = _ExpertsState(quantizer_set, n_groups=groups, device=device)
    module.quantizers_2 = _ExpertsState(quantizer_set, n_groups=groups, device=device)


def _first_name(module: torch.nn.Module) -> str:
    return "gate_up_proj" if module.has_gate else "up_proj"


@text_for
def _activation(module: torch.nn.Module) -> str:
    """The module's own code says what it is, whatever the model."""
    if getattr(module, "has_post_expert_norm", False):
        raise UnsupportedError("these experts normalize each result, which te_runtime's cannot")
    columns = getattr(module, _first_name(module)).shape[2 if module.is_transposed else 1]
    function = module._apply_gate if module.has_gate else module.act_fn
    try:
        text: str = expression_text(in_numpy(function, columns), columns)
    except (RuntimeError, TypeError, ValueError) as error:
        raise UnsupportedError(f"the experts' activation cannot be fused: {error}") from error
    return text


def _forward(
    module: torch.nn.Module,
    hidden_states: torch.Tensor,
    top_k_index: torch.Tensor,
    top_k_weights: torch.Tensor,
) -> torch.Tensor:
    names = _first_name(module), "down_proj"
    y = moe(
        hidden_states,
        top_k_index,
        top_k_weights,
        getattr(module, names[0]),
        getattr(module, names[1]),
        *[getattr(module, f"{name}_bias") for name in names if module.has_bias],
        activation=getattr(module, "_te_runtime_activation", None) or _activation(module),
        transpose_kernels=not module.is_transposed,
        quantizer_sets=[getattr(module, f"quantizers_{number}", None) for number in (1, 2)],
    )
    return y.to(hidden_states.dtype)
