"""`route` and `moe` under autograd."""

import numpy as np
import pytest
import torch

import te_runtime as ter
import te_runtime.torch as tert
from tests.pytorch.support import (
    RECIPES,
    assert_same,
    create,
    dequantized,
    errors,
    mixture,
    noise_of,
    normal,
)

TOKENS, FEATURES, HIDDEN, EXPERTS = 48, 64, 32, 4


def arguments(device, dtype=torch.bfloat16):
    """The ids, then what has a gradient."""
    shapes = (EXPERTS, FEATURES, 2 * HIDDEN), (EXPERTS, HIDDEN, FEATURES)
    shapes += (EXPERTS, 2 * HIDDEN), (EXPERTS, FEATURES)
    return (
        torch.randint(-1, EXPERTS, (TOKENS, 2)).to(device),
        normal(TOKENS, FEATURES, device=device, dtype=dtype),
        normal(TOKENS, 2, device=device, dtype=torch.float32),
        *(normal(*shape, device=device, dtype=dtype, scale=0.15) for shape in shapes),
    )


def both(ids, **options):
    return (lambda x, *rest: tert.moe(x, ids, *rest, **options)), (
        lambda x, *rest: mixture(x, ids, *rest)
    )


@pytest.mark.parametrize("score", ["softmax", "sigmoid"])
def test_route(device, score):
    logits, bias = (normal(*it, device=device, dtype=torch.float32) for it in ((3, 5, 8), (8,)))
    options = {"score": score, "selection_bias": bias, "scale": 2.5}

    def reference(logits):
        scores = logits.softmax(-1) if score == "softmax" else logits.sigmoid()
        ids = (scores + bias).topk(3).indices
        assert_same(tert.route(logits.float(), 3, **options)[0], ids.int())
        return 2.5 * scores.gather(-1, ids) / scores.gather(-1, ids).sum(-1, keepdim=True)

    assert max(errors(lambda x: tert.route(x, 3, **options)[1], reference, logits)) < 1e-5


@pytest.mark.parametrize("recipe", RECIPES)
def test_every_recipe(device, recipe):
    ids, *inputs = arguments(device)
    found = errors(*both(ids, quantizer_sets=[create(recipe, n_groups=EXPERTS)] * 2), *inputs)
    assert max(found) < 1.5 * noise_of(recipe)
    assert recipe == "none" or min(found[:5]) > 0.015


def test_autocast(device):
    ids, *inputs = arguments(device, torch.float32)
    layer, reference = both(ids)
    layer = torch.autocast(device, torch.bfloat16)(layer)
    assert layer(*inputs).dtype == torch.bfloat16
    assert max(errors(layer, reference, *inputs)) < 0.02


def test_a_function_as_activation_with_transposed_kernels_and_an_offset(device):
    ids, *inputs = arguments(device)

    def layer(x, weights, first, second, *biases):
        options = {"transpose_kernels": True, "group_offset": 3}
        options["activation"] = lambda h: np.tanh(h[..., 0::2]) * h[..., 1::2]
        return tert.moe(x, ids + 3, weights, first.mT, second.mT, *biases, **options)

    def reference(x, *rest):
        return mixture(x, ids, *rest, activation=lambda h: h[..., 0::2].tanh() * h[..., 1::2])

    assert max(errors(layer, reference, *inputs)) < 0.02


@pytest.mark.parametrize("narrow", [False, True])
def test_frozen_experts_pass_the_gradient_on(device, narrow):
    ids, x, weights, *parameters = arguments(device)
    parameters = [it.detach() for it in parameters]
    wide = [it.double() for it in parameters]
    if narrow:
        quantizer = ter.Quantizer("e2m1", "mxfp4", n_groups=EXPERTS)
        parameters[:2] = (ter.quantize(it, quantizer, usage="rhs") for it in parameters[:2])
        wide[:2] = map(dequantized, parameters[:2])
    found = errors(
        lambda x, weights: tert.moe(x, ids, weights, *parameters),
        lambda x, weights: mixture(x, ids, weights, *wide),
        x,
        weights,
    )
    assert max(found) < 0.02


def test_each_expert_has_its_own_delayed_state(device):
    ids, x, weights, first, second, *_ = arguments(device)
    states = [tert.QuantizerState(create("delayed"), n_groups=EXPERTS, device=device) for _ in "ab"]
    tert.moe(x, ids, weights, first, second, quantizer_sets=states).sum().backward()
    for state, kernel in zip(states, (first, second), strict=True):
        torch.testing.assert_close(state.kernel_scale, 448 / kernel.float().abs().amax((1, 2)))
    assert_same(states[0].x_amax_history[:, -1], x.detach().float().abs().max().expand(EXPERTS))
