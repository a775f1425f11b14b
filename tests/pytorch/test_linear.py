"""`linear` and `grouped_linear` under autograd."""

from functools import partial

import numpy as np
import pytest
import torch
from torch.nn import functional

import te_runtime as ter
import te_runtime.torch as tert
from tests.pytorch.support import (
    RECIPES,
    assert_same,
    create,
    dequantized,
    error,
    errors,
    mlp,
    noise_of,
    normal,
    operations,
    with_gradients,
)

NARROW = {
    "fp8": ter.Quantizer("e4m3", "block_2d"),
    "mxfp4": ter.Quantizer("e2m1", "mxfp4"),
    "nvfp4": ter.Quantizer("e2m1", "nvfp4"),
    "int4": ter.Quantizer("int4", "groupwise", group_size=32, zero_point=True),
}


@pytest.mark.parametrize("recipe", RECIPES)
def test_every_recipe(device, recipe):
    inputs = [normal(*shape, device=device) for shape in ((2, 32, 96), (64, 96), (64,))]
    found = errors(partial(tert.linear, quantizer_set=create(recipe)), functional.linear, *inputs)
    assert max(found) < noise_of(recipe)
    assert recipe == "none" or min(found[:3]) > 0.01


def test_each_product_is_that_of_its_quantized_operands(device):
    quantizers = create("current")
    x, w = (normal(*shape, device=device, dtype=torch.float32) for shape in ((37, 40), (24, 40)))
    dy = normal(37, 24, device=device, dtype=torch.float32).detach()
    y = tert.linear(x, w, quantizer_set=quantizers)
    y.backward(dy)
    pairs = (x, quantizers.x), (w, quantizers.kernel), (dy, quantizers.dgrad)
    x8, w8, dy8 = (dequantized(ter.quantize(it.detach(), q)) for it, q in pairs)
    assert max(error(y, x8 @ w8.T), error(x.grad, dy8 @ w8), error(w.grad, dy8.T @ x8)) < 3e-3


@pytest.mark.parametrize("shape", [(16,), (0, 16), (3, 1, 5, 16)])
def test_any_leading_axes_and_a_broadcast_gradient(device, shape):
    x, w = normal(*shape, device=device), normal(8, 16, device=device)
    y = tert.linear(x, w, quantizer_set=create("current"))
    y.relu_().sum().backward()
    assert (y.shape, x.grad.shape) == ((*shape[:-1], 8), shape)
    expected = (y > 0).double().reshape(-1, 8).T @ x.double().reshape(-1, 16)
    torch.testing.assert_close(w.grad.double(), expected, rtol=0.1, atol=0.3)


def test_float32_stays_out_of_tf32_as_in_pytorch(device):
    inputs = [normal(64, 256, device=device, dtype=torch.float32) for _ in range(2)]
    assert max(errors(tert.linear, functional.linear, *inputs)) < 1e-5


@pytest.mark.parametrize("recipe", ["none", "current"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_autocast_leaves_the_parameters_gradients_unrounded(device, recipe, dtype):
    shapes = (32, 48), (16, 48), (16,)
    inputs = [normal(*shape, device=device, dtype=torch.float32) for shape in shapes]
    layer = torch.autocast(device, dtype)(partial(tert.linear, quantizer_set=create(recipe)))
    y, dx, dw, db = with_gradients(layer, *inputs)
    assert [it.dtype for it in (y, dx, dw, db)] == [dtype, *[torch.float32] * 3]
    assert (dw != dw.to(dtype)).any()
    assert max(errors(layer, functional.linear, *inputs)) < noise_of(recipe)


@pytest.mark.parametrize("narrow", NARROW)
def test_a_narrow_frozen_weight(device, narrow):
    x, bias = normal(24, 128, device=device), normal(48, device=device)
    weight = ter.quantize(
        normal(48, 128, device=device).detach(), NARROW[narrow], usage="rhs_trans"
    )
    wide = dequantized(weight)
    functions = (lambda x, b: tert.linear(x, weight, b), lambda x, b: x @ wide.T + b)
    assert max(errors(*functions, x, bias)) < 0.01


@pytest.mark.parametrize("narrow", NARROW)
def test_a_frozen_layer_from_another_librarys_arrays(device, narrow):
    values = np.random.default_rng(0).standard_normal((48, 128))
    weight = ter.quantize(ter.asarray(values, "bf16", device), NARROW[narrow], usage="rhs_trans")
    wide = torch.from_numpy(ter.to_numpy(weight).astype(np.float64)).to(device)
    layer = tert.Linear(128, 48, bias=False).freeze(weight).to(device, torch.bfloat16)
    other = tert.Linear(128, 48, False, device, torch.bfloat16).freeze(NARROW[narrow])
    other.load_state_dict(layer.state_dict())
    assert list(layer.parameters()) == []
    assert sum(it.nbytes for it in layer.buffers()) < 0.55 * 2 * values.size
    for function in (layer, other, partial(tert.linear, weight=weight)):
        assert max(errors(function, lambda x: x @ wide.T, normal(8, 128, device=device))) < 0.01


@pytest.mark.parametrize("trained", ["x", "weight"])
def test_a_gradient_that_nothing_needs_is_not_computed(device, trained):
    inputs = {"x": normal(32, 16, device=device), "weight": normal(16, 16, device=device)}
    layer = partial(tert.linear, quantizer_set=create("current"))
    layer(**inputs).sum().backward()
    alone = {name: it.detach().requires_grad_(name == trained) for name, it in inputs.items()}
    with operations() as kinds:
        layer(**alone).sum().backward()
    assert kinds.count("gemm") == 2
    assert_same(alone[trained].grad, inputs[trained].grad)


def test_a_frozen_layer_refuses_a_checkpoint_in_another_format():
    saved, layer = (
        tert.Linear(16, 16).freeze(ter.Quantizer(it, "current")) for it in ("e4m3", "e5m2")
    )
    with pytest.raises(RuntimeError, match="float8_e4m3fn, but the layer was frozen with"):
        layer.load_state_dict(saved.state_dict())


def test_gate_and_up_share_one_cast_of_their_input(device):
    model, x = mlp(device), normal(16, 32, device=device)
    tert.convert(model, create("current"))
    for _ in range(2):
        with operations() as kinds:
            model(x)
        assert kinds.count("quantize") == 5


def two_layers(device):
    return [tert.Linear(16, 16, False, device, quantizer_set=create("current")) for _ in "ab"]


def test_a_changed_input_is_cast_again(device):
    first, second = two_layers(device)
    x = normal(8, 16, device=device).clone()
    expected = second(2 * x)
    first(x)
    assert_same(second(x.mul_(2)), expected)
    x.data.mul_(2)  # which no version shows, as between two steps
    assert_same(second(x), 2 * expected)


def test_an_input_that_a_fused_optimizer_updates_is_cast_again(device):
    first, second = two_layers(device)
    x = normal(8, 16, device=device, dtype=torch.float32)
    first(x).sum().backward()
    torch.optim.Adam([x], lr=1.0, fused=True).step()
    assert error(second(x), x @ second.weight.T) < 0.08


def test_a_batch_that_numpy_refills_is_cast_again():
    first, second = two_layers("cpu")
    batch = np.ones((8, 16), np.float32)
    x = torch.from_numpy(batch)
    first(x)
    batch *= 3
    assert error(second(x), x @ second.weight.T) < 0.08


def test_only_the_narrow_copies_are_saved():
    x, w, saved = normal(64, 32), normal(48, 32), []
    with torch.autograd.graph.saved_tensors_hooks(lambda it: saved.append(it) or it, lambda it: it):
        tert.linear(x, w, quantizer_set=create("current"))
    assert sum(it.nbytes for it in saved) == x.numel() + w.numel() + 2 * 4


def test_a_weight_that_changes_before_the_backward_pass_is_an_error():
    x, w = normal(4, 8), normal(8, 8)
    y = tert.linear(x, w)
    w.detach().add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


def test_stochastic_rounding_follows_pytorchs_generator(device):
    x, w = normal(32, 32, device=device), normal(32, 32, device=device)

    def gradient():
        return with_gradients(partial(tert.linear, quantizer_set=create("nvfp4")), x, w)[1]

    torch.manual_seed(3)
    first, second = gradient(), gradient()
    torch.manual_seed(3)
    assert_same(gradient(), first)
    assert not torch.equal(first, second)


def grouped_reference(sizes, x, w, bias):
    *groups, spare = x.split([*sizes, len(x) - sum(sizes)])
    results = map(functional.linear, groups, w, bias)
    return torch.cat([*results, x.new_zeros(len(spare), w.shape[1])])


@pytest.mark.parametrize("recipe", RECIPES)
def test_grouped_in_every_recipe(device, recipe):
    sizes = [37, 0, 20]
    x, w, bias = (normal(*shape, device=device) for shape in ((64, 96), (3, 32, 96), (3, 32)))
    x.data[57:] = torch.nan
    quantizers, on_device = create(recipe, n_groups=3), torch.tensor(sizes, device=device)

    def layer(x, w, bias):
        return tert.grouped_linear(x, w, on_device, bias, quantizer_set=quantizers)

    assert max(errors(layer, partial(grouped_reference, sizes), x, w, bias)) < noise_of(recipe)


@pytest.mark.parametrize("as_tensor", [False, True])
def test_grouped_with_an_offset_and_sizes_in_a_list(device, as_tensor):
    x, w = normal(24, 16, device=device), normal(2, 8, 16, device=device)
    offset = torch.tensor([1]) if as_tensor else 1

    def reference(x, w):
        return torch.cat([x.new_zeros(5, 8), x[5:12] @ w[0].T, x[12:] @ w[1].T])

    layer = partial(tert.grouped_linear, group_sizes=[5, 7, 12], group_offset=offset)
    assert max(errors(layer, reference, x, w)) < 0.01


def test_grouped_with_a_narrow_frozen_weight(device):
    x, bias = normal(24, 64, device=device), normal(2, 32, device=device)
    quantizer = ter.Quantizer("e2m1", "mxfp4", n_groups=2)
    weight = ter.quantize(normal(2, 32, 64, device=device).detach(), quantizer, usage="rhs_trans")
    found = errors(
        lambda x, bias: tert.grouped_linear(x, weight, [9, 15], bias),
        lambda x, bias: grouped_reference([9, 15], x, dequantized(weight), bias),
        x,
        bias,
    )
    assert max(found) < 0.01


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x, w: tert.linear(x, w.T), r"\(4, 8\) and the weight \(8, 6\)"),
        (lambda x, w: tert.linear(x, w, x[0]), r"bias has shape \(8,\); it must have \(6,\)"),
        (lambda x, w: tert.linear(x.double(), w), "x's dtype is float64"),
        (lambda x, w: tert.linear(x[0, 0], w), "x has no axes"),
        (lambda x, w: tert.linear(np.ones((4, 8)), w), "x is a ndarray"),
        (lambda x, w: tert.linear(x, np.ones((6, 8))), "the weight is a ndarray"),
        (lambda x, w: tert.linear(x, w, quantizer_set="current"), "QuantizerSet.create"),
        (lambda x, w: tert.linear(x, w.detach().to(torch.int8)), "ter.ScaledTensor"),
        (lambda x, w: tert.grouped_linear(x, w, [4]), r"\[G, out, in\]"),
        (lambda x, w: tert.grouped_linear(x, w[None], [5]), "may not exceed the 4"),
        (lambda x, w: tert.grouped_linear(x, w[None], [2.0]), "vector of integers"),
        (
            lambda x, w: tert.Linear(8, 6).freeze(ter.quantize(x.data, NARROW["fp8"])),
            "this layer's",
        ),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call(normal(4, 8), normal(6, 8))


def test_a_second_derivative_is_an_error():
    x = normal(4, 8)
    with pytest.raises(NotImplementedError, match="no second derivatives"):
        torch.autograd.grad(tert.linear(x, normal(8, 8)).sum(), x, create_graph=True)
