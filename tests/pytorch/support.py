"""Small models, and references in float64."""

import contextlib

import torch
from torch import nn

import te_runtime as ter
from te_runtime.plans.binding import observed

RECIPES = ["none", "current", "delayed", "rowwise", "block_1d", "block_2d", "mxfp8"]
RECIPES += ["nvfp4", "nvfp4_2d", "mxfp4"]
create = ter.QuantizerSet.create


def noise_of(recipe):
    """How far quantization may move a product or its gradients, as a share of their norm."""
    return 0.01 if recipe == "none" else 0.3 if "fp4" in recipe else 0.09


def normal(*shape, device="cpu", dtype=torch.bfloat16, scale=1.0):
    return (scale * torch.randn(shape)).to(device, dtype).requires_grad_()


def error(actual, expected):
    actual, expected = actual.detach().double(), expected.detach().double()
    assert actual.shape == expected.shape
    return float((actual - expected).norm() / expected.norm())


def with_gradients(function, *inputs):
    """The result, then each input's gradient for one fixed gradient of the result."""
    y = function(*inputs)
    dy = torch.randn(y.shape, generator=torch.Generator().manual_seed(1)).bfloat16()
    return y, *torch.autograd.grad(y, inputs, dy.to(y))


def errors(function, reference, *inputs):
    wide = [x.detach().double().requires_grad_() for x in inputs]
    pairs = zip(with_gradients(function, *inputs), with_gradients(reference, *wide), strict=True)
    return [error(*pair) for pair in pairs]


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def compiled(function, **options):
    return torch.compile(function, fullgraph=True, **{"backend": "aot_eager"} | options)


def dequantized(weight):
    return weight.dequantize().double()


def mixture(x, experts, weights, kernel_1, kernel_2, bias_1=0, bias_2=0, activation=None):
    """Every expert on every token. The kernels are [E, in, out]."""
    hidden = torch.einsum("th,ehi->tei", x, kernel_1) + bias_1
    gate, up = hidden.chunk(2, -1)
    hidden = activation(hidden) if activation else nn.functional.silu(gate) * up
    outputs = torch.einsum("tei,eih->teh", hidden, kernel_2) + bias_2
    chosen = experts[..., None] == torch.arange(len(kernel_1), device=x.device)
    return torch.einsum("tk,tke,teh->th", weights, chosen.to(x.dtype), outputs)


class Mlp(nn.Module):
    def __init__(self, features=32, hidden=64):
        super().__init__()
        self.gate, self.up = (nn.Linear(features, hidden, bias=False) for _ in range(2))
        self.down = nn.Linear(hidden, features)

    def forward(self, x):
        return self.down(nn.functional.silu(self.gate(x)) * self.up(x))


def mlp(device):
    return Mlp().to(device, torch.bfloat16)


@contextlib.contextmanager
def operations():
    """The kinds of those that run inside the block."""
    kinds = []
    with observed(lambda spec: kinds.append(spec.op.kind)):
        yield kinds
