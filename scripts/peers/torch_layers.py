"""A converted PyTorch MLP beside compiled BF16 and torchao: the forward pass and all gradients."""

import copy
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import nn

import te_runtime as ter
import te_runtime.torch as tert
from peers.support import check, summary

SHAPES = ((8192, 4096, 14336), (16384, 2048, 5632))  # tokens, features, hidden features
BASELINE = "bf16, compiled"


class SwiGlu(nn.Module):
    def __init__(self, features: int, hidden: int, device: str) -> None:
        super().__init__()
        linear = partial(nn.Linear, bias=False, device=device, dtype=torch.bfloat16)
        self.gate, self.up = linear(features, hidden), linear(features, hidden)
        self.down = linear(hidden, features)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.down(nn.functional.silu(self.gate(x)) * self.up(x))


def _conversions() -> dict[str, Callable[[nn.Module], object]]:
    """torchao's default is current scaling too, with fast accumulation in the forward product."""
    current = partial(ter.QuantizerSet.create, "current")
    conversions = {
        "ours": partial(tert.convert, quantizer_set=current()),
        "ours, fast_accum": partial(tert.convert, quantizer_set=current(fast_accum=True)),
    }
    try:
        from torchao import __version__, float8
    except ImportError as error:
        print(f"torchao is left out: {error}")
        return conversions
    return conversions | {f"torchao {__version__}": float8.convert_to_float8_training}


def _step(model: nn.Module, x: torch.Tensor, dy: torch.Tensor) -> tuple[torch.Tensor, ...]:
    y = model(x)
    return y.detach(), *torch.autograd.grad(y, (x, *model.parameters()), dy)


def swiglu(shapes: Sequence[tuple[int, int, int]] = SHAPES, device: str = "cuda") -> None:
    conversions, ratios = _conversions(), defaultdict(list)
    compiled = partial(torch.compile, fullgraph=True, dynamic=False)
    for tokens, features, hidden in shapes:
        torch.compiler.reset()
        plain = SwiGlu(features, hidden, device)
        models = {BASELINE: compiled(plain)}
        for name, convert in conversions.items():
            convert(model := copy.deepcopy(plain))
            models |= {f"{name}, compiled": compiled(model), f"{name}, eager": model}
        x, dy = (torch.randn(tokens, features, device=device).bfloat16() for _ in range(2))
        steps = {name: partial(_step, it, x.requires_grad_(), dy) for name, it in models.items()}
        expected = steps[BASELINE]()
        for step in steps.values():
            for pair in zip(step(), expected, strict=True):
                check(*pair, 0.15)
        report = ter.bench(steps, rounds=9)
        print(f"{tokens} tokens, {features} -> {hidden}; noise {report.noise:.1%}")
        for timing in report.timings:
            ratios[timing.name].append(ratio := report.timings[0].seconds / timing.seconds)
            print(f"  {timing.name:28} {timing.seconds * 1e6:6.0f} us  {ratio:.3f}x")
    print(*(summary(name, it) for name, it in ratios.items() if name != BASELINE), sep="\n")
