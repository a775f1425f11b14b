"""Quantizers as Flax state: their own arrays for each layer, and plain arrays in checkpoints."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import serialization

from te_runtime.api.quantizer import Quantizer, QuantizerSet
from te_runtime.core.aliases import Array, PyTree
from te_runtime.xla.sharding import folded


def own_copy(quantizer_set: QuantizerSet | None, draw_key: Callable[[], Array]) -> PyTree:
    """Layers may be built from one set, and a step that donates its state needs each array once.

    A variable must hold the set whole. Were it rebuilt from bare arrays inside the differentiated
    function, JAX would sum the amaxes of a layer's uses, where it should take their maximum.
    Stochastic rounding gets a seed of its own, from a key and the set's.
    """
    copy = jax.tree.map(jnp.array, quantizer_set)
    for index, name in enumerate(copy._leaves):
        if (q := getattr(copy, name)) and q.seed is not None:
            bits = jax.random.bits(jax.random.fold_in(draw_key(), index), (), jnp.uint32)
            copy = copy._replace(**{name: q._replace(seed=folded(q.seed, bits))})
    return copy


def _state_options(quantizer: Quantizer | None) -> dict[str, object]:
    """The options that shape a quantizer's state, or that `update_quantizers` reads beside it."""
    if quantizer is None or quantizer.amax_history is None:
        return {"stochastic_rounding": bool(quantizer and quantizer.seed is not None)}
    names = "scaling_mode", "q_dtype", "margin", "amax_compute_algo", "power_of_two", "n_groups"
    options = {name: getattr(quantizer, name) for name in names}
    return options | {"amax_history_len": quantizer.amax_history.shape[-1]}


def with_state(recipe: QuantizerSet, stored: QuantizerSet, path: str) -> QuantizerSet:
    """A module's recipe, with the arrays of the set that its variables hold."""
    members = {}
    for name in _present(recipe):
        own, found = getattr(recipe, name), getattr(stored, name)
        wanted, options = _state_options(own), _state_options(found)
        if differing := [f"{k}={v}" for k, v in wanted.items() if options.get(k) != v]:
            raise ValueError(
                f"the variables at {path} hold another recipe's state: the module's {name} "
                f"quantizer has {', '.join(differing)}, and the stored {found} does not; take the "
                '"quantizers" collection from this module\'s init'
            )
        members[name] = own._replace(**_present(found))
    return recipe._replace(**members)


def _present(node: Quantizer | QuantizerSet) -> dict[str, Any]:
    return {name: vars(node)[name] for name in node._leaves if jax.tree.leaves(vars(node)[name])}


def _to_state(node: Quantizer | QuantizerSet) -> dict[str, Any]:
    return {name: serialization.to_state_dict(part) for name, part in _present(node).items()}


def _from_state(node: Quantizer | QuantizerSet, state: dict[str, Array]) -> Any:
    parts = _present(node)
    if set(state) != set(parts):
        raise ValueError(
            f"the checkpoint holds {sorted(state)} at {serialization.current_path()}, but {node} "
            f"needs {sorted(parts)}; build the model with the scaling mode that it was saved with"
        )
    if "amax_history" in state:
        saved, own = (it["amax_history"].shape[-1] for it in (state, parts))
        if saved != own:
            raise ValueError(
                f"the checkpoint has amax_history_len={saved} at {serialization.current_path()}, "
                f"but the model has {own}; build the model with the recipe that it was saved with"
            )
    return node._replace(
        **{key: serialization.from_state_dict(x, state[key], key) for key, x in parts.items()}
    )


for _class in (Quantizer, QuantizerSet):
    serialization.register_serialization_state(_class, _to_state, _from_state, override=True)
