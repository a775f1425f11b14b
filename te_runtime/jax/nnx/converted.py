"""What Flax's own layers become when they are converted. They keep all their attributes."""

from functools import cache
from string import ascii_letters
from types import new_class
from typing import Any, ClassVar

import jax
from flax import nnx

from te_runtime.api.quantizer import QuantizerSet
from te_runtime.api.scaled_tensor import ScaledTensor
from te_runtime.core.aliases import Array
from te_runtime.jax.einsum import Equation, einsum
from te_runtime.jax.nnx import layers
from te_runtime.jax.nnx.layers import promoted
from te_runtime.jax.nnx.state import KernelAxes, Quantized, loaded
from te_runtime.jax.products import dense


class Converted(Quantized):
    original: ClassVar[type]  # the class that the layer had

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        """Its class is made on demand, so a pickle cannot name it."""
        return _blank, (self.original,), vars(self)

    def _options(self) -> dict[str, Any]:
        return {
            "quantizer_set": loaded(self.quantizers) or QuantizerSet(),
            "precision": self.precision,
            "preferred_element_type": self.preferred_element_type,
        }

    def _einsum(self, equation: Equation, x: Array, kernel: Any) -> Array:
        """A frozen kernel has its axes in the order in which `freeze` left them."""
        if not isinstance(kernel, ScaledTensor):
            return einsum(str(equation), x, kernel, **self._options())
        axes = self._kernel_axes()[""]
        labels = "".join(equation.kernel[axis] for axis in axes.order)
        return self._mapped(equation._replace(kernel=labels), len(axes.batch), x, kernel)

    def _mapped(self, equation: Equation, depth: int, x: Array, kernel: ScaledTensor) -> Array:
        if not depth:
            return einsum(str(equation), x, kernel, **self._options())
        label = equation.kernel[0]
        inner = Equation(*(labels.replace(label, "") for labels in equation))
        axes = (equation.x.index(label), 0), equation.out.index(label)
        return jax.vmap(lambda *pair: self._mapped(inner, depth - 1, *pair), *axes)(x, kernel)


class Linear(Converted, layers.Linear):
    sharding = ()


class LinearGeneral(Converted, nnx.LinearGeneral):
    def _kernel_axes(self) -> dict[str, KernelAxes]:
        batch, summed = len(self.batch_axis), len(self.in_features)
        axes = tuple(range(batch + summed + len(self.out_features)))
        return {"": KernelAxes(axes[batch:][:summed], axes[batch + summed :], axes[:batch])}

    def __call__(self, inputs: Array, out_sharding: Any = None) -> Array:
        x, kernel, bias = promoted(self, inputs)
        summed = sorted(axis + x.ndim * (axis < 0) for axis in self.axis)
        if self.batch_axis:
            y = self._batched(x, kernel, bias, summed)
        else:
            y = dense(x, kernel, bias, (summed, range(len(summed))), **self._options())
        return y if out_sharding is None else jax.sharding.reshard(y, out_sharding)

    def _batched(self, x: Array, kernel: Any, bias: Array, summed: list[int]) -> Array:
        labels, batch = ascii_letters[: x.ndim], len(self.batch_axis)
        features = ascii_letters[x.ndim :][: len(self.out_features)]
        inner = "".join(labels[axis] for axis in summed)
        kept = "".join(label for label in labels if label not in inner)
        equation = Equation(labels, labels[:batch] + inner + features, kept + features)
        y = self._einsum(equation, x, kernel)
        if bias is None:
            return y
        return y + jax.numpy.expand_dims(bias.astype(x.dtype), range(batch, len(kept)))


class Einsum(Converted, nnx.Einsum):
    def _kernel_axes(self) -> dict[str, KernelAxes]:
        """The input is taken to have as many axes under its ellipsis as the kernel has."""
        of_x, of_kernel = self.einsum_str.split("->")[0].replace("...", ".").split(",")
        shape = tuple(self.kernel_shape)
        ndim = len(of_x) + (len(shape) - len(of_kernel.replace(".", "")) - 1) * ("." in of_x)
        x, kernel, out = Equation.of(self.einsum_str, (1,) * ndim, shape)

        def axes(in_x: bool, in_out: bool) -> tuple[int, ...]:
            once = (label for label in kernel if kernel.count(label) == 1)
            return tuple(kernel.index(it) for it in once if (it in x, it in out) == (in_x, in_out))

        roles = axes(True, False), axes(False, True), axes(True, True)
        others = tuple(axis for axis in range(len(shape)) if not any(axis in it for it in roles))
        return {"": KernelAxes(*roles, reduced=others)}

    def __call__(
        self, inputs: Array, einsum_str: str | None = None, out_sharding: Any = None
    ) -> Array:
        x, kernel, bias = promoted(self, inputs)
        equation = Equation.of(einsum_str or self.einsum_str, x.shape, tuple(self.kernel_shape))
        y = self._einsum(equation, x, kernel)
        if out_sharding is not None:
            y = jax.sharding.reshard(y, out_sharding)
        if bias is None:
            return y
        sizes = dict(zip(equation.kernel, self.kernel_shape, strict=True))
        return y + bias.astype(x.dtype).reshape([sizes.get(label, 1) for label in equation.out])


KINDS = {nnx.Linear: Linear, nnx.LinearGeneral: LinearGeneral, nnx.Einsum: Einsum}


@cache
def converted_class(original: type) -> type:
    """A subclass keeps its own methods, and its `super().__call__` is the quantized one."""
    base = next(ours for theirs, ours in KINDS.items() if issubclass(original, theirs))
    bases = (base,) if original in KINDS else (original, base)
    attributes = {"original": original, "__module__": __name__}
    return new_class(original.__name__, bases, exec_body=lambda body: body.update(attributes))


def _blank(original: type) -> Any:
    return object.__new__(converted_class(original))
