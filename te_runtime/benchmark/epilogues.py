"""The epilogues that a sweep can name, such as "bias_gelu_aux", "add" or "dswiglu"."""

import itertools
from typing import Any, NamedTuple

from te_runtime.core.activations import ACTIVATIONS, GATED, is_gradient

_FORWARD = (*ACTIVATIONS, *GATED)
GRAMMAR = (
    f"none, or in this order any of bias, add, an activation ({', '.join(_FORWARD)}) and aux, "
    "joined by _; or an activation's gradient, such as dgelu"
)


class Terms(NamedTuple):
    """activation(product + c + bias)."""

    bias: bool = False
    add: bool = False  # c, with beta = 1
    activation: str | None = None
    aux: bool = False  # the pre-activation is a second result

    def __str__(self) -> str:
        words = "bias" * self.bias, "add" * self.add, self.activation, "aux" * self.aux
        return "_".join(filter(None, words)) or "none"

    @property
    def is_gradient(self) -> bool:
        return self.activation is not None and is_gradient(self.activation)

    @property
    def arrays(self) -> list[str]:
        """The product's arguments that it reads."""
        return ["bias"] * self.bias + ["c"] * self.add + ["aux"] * self.is_gradient

    def columns(self, n: int) -> int:
        """Of the result, for a product with `n`."""
        if self.activation in GATED:
            return n // 2
        return 2 * n if self.is_gradient and str(self.activation)[1:] in GATED else n

    def suits(self, layer_pass: str) -> bool:
        if layer_pass == "forward":
            return not self.is_gradient
        fused = self.activation is None or (layer_pass == "dgrad" and self.is_gradient)
        return fused and not self.bias


_TAILS = [(None, False), *itertools.product(_FORWARD, (False, True))]
_TAILS += [(f"d{name}", False) for name in _FORWARD]
_ALL = (Terms(b, a, *tail) for tail in _TAILS for a in (False, True) for b in (False, True))
EPILOGUES = {str(terms): terms for terms in _ALL}


def epilogue_of(value: Any, argument: str = "epilogue") -> str:
    if not (isinstance(value, str) and value.lower() in EPILOGUES):
        raise ValueError(f"{argument} is {value!r}; choose from {GRAMMAR}")
    return value.lower()
