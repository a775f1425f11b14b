"""Where a layer keeps its delayed state, and how a backward pass advances it."""

import weakref
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, Self

import torch
from torch._library.effects import EffectType

from te_runtime.api.quantizer import QuantizerSet, require_set
from te_runtime.arrays.transfer import to_host
from te_runtime.core.aliases import Array
from te_runtime.core.dtypes import HostArray
from te_runtime.core.options import current_options
from te_runtime.torch import recipes
from te_runtime.torch.replay import replayed
from te_runtime.torch.tracing import LIBRARY

Tensors = Mapping[str, torch.Tensor]


class ExactBuffers(torch.nn.Module):
    """Its buffers follow the model to another device, but keep their dtypes."""

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Self:
        for name, buffer in self._buffers.items():
            device = fn(buffer.new_empty(0, dtype=torch.uint8)).device
            self._buffers[name] = self._moved(name, buffer, device)
        return self

    def _moved(self, name: str, buffer: torch.Tensor, device: torch.device) -> torch.Tensor:
        return torch.empty_like(buffer, device=device) if buffer.is_meta else buffer.to(device)


class QuantizerState(ExactBuffers):
    """A QuantizerSet whose delayed state advances at the end of each backward pass.

    Every function here takes one in place of a set. Give each layer its own. The state is in
    non-persistent buffers such as `x_scale` and `dgrad_amax_history`.

    Args:
        quantizer_set: the recipe, and the state to start from. None quantizes nothing.
        n_groups: for experts, how many there are. By default, the set's own.
        device: where the state is to be.
    """

    def __init__(
        self, quantizer_set: QuantizerSet | None, *, n_groups: int | None = None, device: Any = None
    ) -> None:
        super().__init__()
        quantizers, self._first = require_set(quantizer_set), dict[str, HostArray]()
        for name, q in recipes.members_of(quantizers):
            if q.scale is None:
                continue
            scale, history = to_host(q.scale), to_host(q.amax_history)
            if n_groups and q.n_groups is None:
                scale, history = scale.repeat(n_groups), history[None].repeat(n_groups, 0)
            q = q._replace(n_groups=q.n_groups or n_groups, scale=scale, amax_history=history)
            quantizers = quantizers._replace(**{name: q})
            self._first |= {f"{name}_scale": scale, f"{name}_amax_history": history}
        for name, values in self._first.items():
            self.register_buffer(name, torch.tensor(values, device=device), persistent=False)
        self.recipe, self._names = recipes.text_of(quantizers), tuple(self._first)

    def extra_repr(self) -> str:
        return repr(recipes.parsed(self.recipe))

    def tensors(self) -> dict[str, torch.Tensor]:
        """The buffers by name."""
        return {name: getattr(self, name) for name in self._names}

    def _moved(self, name: str, buffer: torch.Tensor, device: torch.device) -> torch.Tensor:
        """No checkpoint fills them after `to_empty`."""
        return (
            torch.tensor(self._first[name], device=device) if buffer.is_meta else buffer.to(device)
        )


class _Update:
    """What one backward pass has seen of a layer. That pass alone holds it."""

    def __init__(self, key: int, recipe: str, state: Tensors) -> None:
        self._key, self._recipe, self._state = key, recipe, state
        self._amaxes: dict[str, torch.Tensor] = {}

    def see(self, amaxes: Tensors) -> None:
        for name, amax in amaxes.items():
            if (earlier := self._amaxes.get(name)) is not None:
                amax = torch.maximum(earlier.nan_to_num(0, 0), amax.nan_to_num(0, 0))
            self._amaxes[name] = amax

    @torch.compiler.disable  # a compiled training step may call `backward`
    def __call__(self) -> None:
        del _updates[self._key]
        if (node := torch._C._current_autograd_node()) is not None:
            self._hand_over(node)
        else:
            self._advance()

    def _hand_over(self, node: torch.autograd.graph.Node) -> None:
        """To the pass whose node ran this one, as reentrant checkpointing does."""

        def after_node(*_: Any) -> None:
            hook.remove()
            update_of(self._recipe, self._state).see(self._amaxes)

        hook = node.register_hook(torch.compiler.disable(after_node))

    def _advance(self) -> None:
        if not self._amaxes:
            return
        tensors, key = list[torch.Tensor](), (self._recipe, *self._amaxes)
        for name, amax in self._amaxes.items():
            # Through `data`, since a compiled graph whose backward pass is yet to come has saved
            # them, and any scale serves it.
            scale, history = (self._state[f"{name}_{it}"].data for it in ("scale", "amax_history"))
            tensors += scale, history, amax.expand_as(scale)
        new = replayed(partial(_updated, self._recipe, key[1:]), key, current_options(), tensors)[0]
        torch._foreach_copy_(tensors[::3] + tensors[1::3], new)


def _updated(recipe: str, names: Sequence[str], arrays: list[Array]) -> tuple[list[Array], None]:
    """From each member's scale, history and amax to the new scales, then the new histories."""
    quantizers, new = recipes.parsed(recipe), []
    for index, name in enumerate(names):
        scale, history, amax = arrays[3 * index : 3 * index + 3]
        quantizer = getattr(quantizers, name)._replace(scale=scale, amax_history=history)
        new.append(quantizer.update(amax))
    return [q.scale for q in new] + [q.amax_history for q in new], None


_updates = weakref.WeakValueDictionary[int, _Update]()  # by the state's address


def update_of(recipe: str, state: Tensors) -> _Update:
    """Inside a backward pass. It runs when the outermost ends, so recomputations cast alike."""
    key = next(iter(state.values())).data_ptr()
    if (update := _updates.get(key)) is None:
        update = _updates[key] = _Update(key, recipe, state)
        torch.autograd.Variable._execution_engine.queue_callback(update)
    return update


def report(recipe: str, state: Tensors, amaxes: Tensors) -> None:
    """`update_of(...).see`, as an operator that a compiled backward pass keeps."""
    names = " ".join(state), " ".join(amaxes)
    torch.ops.te_runtime.report([*state.values()], [*amaxes.values()], *names, recipe)


def _report(state: list[Any], amaxes: list[Any], names: str, members: str, recipe: str) -> None:
    if torch._C._current_graph_task_id() == -1:
        raise RuntimeError("delayed state advances only inside a backward pass of autograd's")
    copies = map(torch.clone, amaxes)  # the graph may reuse their memory
    update = update_of(recipe, dict(zip(names.split(), state, strict=True)))
    update.see(dict(zip(members.split(), copies, strict=True)))


LIBRARY.define(
    "report(Tensor[] state, Tensor[] amaxes, str names, str members, str recipe) -> ()",
    tags=(torch.Tag.pt2_compliant_tag, torch.Tag.cudagraph_unsafe),
)
LIBRARY.impl("report", _report, "CompositeExplicitAutograd")
torch.library.register_fake("te_runtime::report", lambda *_: None, lib=LIBRARY)
LIBRARY._register_effectful_op("te_runtime::report", EffectType.ORDERED)
