"""The operators under opcheck, torch.compile and torch.export."""

import copy
from functools import partial

import numpy as np
import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.overrides import TorchFunctionMode
from torch.utils import checkpoint
from torch.utils._python_dispatch import TorchDispatchMode

import te_runtime as ter
import te_runtime.torch as tert
from tests.pytorch.support import (
    RECIPES,
    assert_same,
    compiled,
    create,
    error,
    mlp,
    normal,
    operations,
    with_gradients,
)


def dense(quantizers, device):
    shapes = (2, 24, 64), (32, 64), (32,)
    return partial(tert.linear, quantizer_set=quantizers()), shapes


def grouped(quantizers, device):
    sizes, quantizer_set = torch.tensor([9, 0, 30], device=device), quantizers(n_groups=3)

    def layer(x, w, bias):
        return tert.grouped_linear(x, w, sizes, bias, quantizer_set=quantizer_set)

    return layer, ((40, 64), (3, 32, 64), (3, 32))


def routed(quantizers, device):
    # A graph may draw two seeds in another order.
    sets = [quantizers(n_groups=4), quantizers(n_groups=4, stochastic_rounding=False)]

    def layer(x, *kernels):
        return tert.moe(x, *tert.route(x[..., :4], 2), *kernels, quantizer_sets=sets)

    return layer, ((2, 10, 32), (4, 32, 64), (4, 32, 32), (4, 64), (4, 32))


each_layer = pytest.mark.parametrize("build", [dense, grouped, routed])


def built(build, recipe, device):
    layer, shapes = build(partial(create, recipe), device)
    return layer, [normal(*shape, device=device) for shape in shapes]


def seeded(layer, *inputs):
    torch.manual_seed(2)
    return with_gradients(layer, *inputs)


@each_layer
@pytest.mark.parametrize(
    "recipe",
    [it if it in RECIPES[:3] else pytest.param(it, marks=pytest.mark.slow) for it in RECIPES],
)
def test_one_graph_gives_the_eager_bits(device, build, recipe):
    layer, inputs = built(build, recipe, device)
    function = compiled(layer)
    assert_same(seeded(function, *inputs), seeded(layer, *inputs))
    with torch.inference_mode():
        assert_same(function(*inputs), layer(*inputs))


@each_layer
@pytest.mark.parametrize("recipe", ["none", "current", "block_2d"])
@pytest.mark.slow
def test_one_graph_serves_any_number_of_tokens(build, recipe):
    layer, (x, *parameters) = built(build, recipe, "cpu")
    counter = CompileCounterWithBackend("aot_eager")
    function = compiled(layer, backend=counter)
    for tokens in (143, 150, 300):
        x = normal(*x.shape[:-2], tokens, x.shape[-1])
        torch._dynamo.mark_dynamic(x, x.ndim - 2)
        assert_same(seeded(function, x, *parameters), seeded(layer, x, *parameters))
    assert counter.frame_count == 1


class Calls(TorchFunctionMode):
    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_function__(self, function, types, arguments=(), keywords=None):
        if getattr(function, "namespace", None) == "te_runtime":
            self.seen.append((function, arguments))
        return function(*arguments, **keywords or {})


def assert_operators_pass_opcheck(function, *inputs):
    with Calls() as calls:
        function(*inputs)
    assert calls.seen
    for operator, arguments in calls.seen:
        leaves = torch.utils._pytree.tree_map_only(
            torch.Tensor, lambda it: it.detach().requires_grad_(it.requires_grad), arguments
        )
        torch.library.opcheck(operator, leaves)


@each_layer
@pytest.mark.parametrize("recipe", ["none", "current", "delayed", "mxfp8", "nvfp4"])
@pytest.mark.slow
def test_opcheck(device, build, recipe):
    layer, inputs = built(build, recipe, device)
    assert_operators_pass_opcheck(layer, *inputs)


@pytest.mark.slow
def test_the_traced_operations_pass_opcheck(device):
    seen = []

    class Runs(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, arguments=(), keywords=None):
            if function is torch.ops.te_runtime.run.default:
                seen.append(arguments)
            return function(*arguments, **keywords or {})

    layer, inputs = built(dense, "current", device)
    with Runs():
        with_gradients(layer, *inputs)
    assert len(seen) == 6
    for arguments in seen:
        torch.library.opcheck(torch.ops.te_runtime.run.default, arguments)


@pytest.mark.slow
def test_a_model_whose_every_size_is_dynamic():
    model = mlp("cpu")
    tert.convert(model, create("delayed"))
    function = compiled(copy.deepcopy(model), dynamic=True)
    for x in (normal(2, 5, 32), normal(3, 9, 32)):
        assert_same(with_gradients(function, x), with_gradients(model, x))


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["block_2d", "mxfp4", "groupwise"])
def test_narrow_weights(device, mode):
    layer, x = tert.Linear(128, 32, True, device, torch.bfloat16), normal(8, 128, device=device)
    weight = ter.quantize(layer.weight.detach(), create(mode).kernel, usage="rhs_trans")
    expected = with_gradients(layer.freeze(create(mode).kernel), x)
    assert_same(with_gradients(compiled(layer), x), expected)
    assert_same(with_gradients(compiled(lambda x: tert.linear(x, weight, layer.bias)), x), expected)
    assert_operators_pass_opcheck(layer, x)


@pytest.mark.slow
def test_another_recipe_compiles_again():
    x, w = normal(16, 32), normal(16, 32)
    function = compiled(tert.linear)
    sets = [create("current", margin=margin) for margin in (0, 12, 14)] + [create("rowwise"), None]
    for quantizers in sets:
        expected = tert.linear(x, w, quantizer_set=quantizers)
        assert_same(function(x, w, quantizer_set=quantizers), expected)


def test_two_recipes_in_one_graph():
    first, second = create("current", margin=14), create("rowwise")

    def layers(x, w):
        return tert.linear(tert.linear(x, w, quantizer_set=first), w, quantizer_set=second)

    inputs = normal(16, 32), normal(32, 32)
    assert_same(*(with_gradients(it, *inputs) for it in (compiled(layers), layers)))


@pytest.mark.slow
def test_another_narrow_weight_compiles_again():
    x, w, function = normal(16, 128), normal(16, 128).detach(), compiled(tert.linear)
    for size in (32, 64, 128):
        weight = ter.quantize(w, ter.Quantizer("int4", "groupwise", group_size=size))
        assert_same(function(x, weight), tert.linear(x, weight))


def test_other_options_compile_again():
    x, w = normal(16, 32), normal(16, 32)
    function = compiled(partial(tert.linear, quantizer_set=create("mxfp8")))
    function(x, w)
    with ter.options(strict=True), pytest.raises(ter.UnsupportedError, match="strict"):
        function(x, w)
    with ter.options(strict=True, arch="sm_100"):
        y = function(x, w)
    y.sum().backward()


@pytest.mark.slow
def test_a_function_as_activation():
    x, first, second = normal(8, 16), normal(2, 16, 8), normal(2, 8, 16)

    def clipped(limit):
        return lambda h: np.clip(h, -limit, limit)

    def layer(activation, x):
        return tert.moe(x, *tert.route(x[:, :2], 1), first, second, activation=activation)

    function = compiled(layer)
    for each in (clipped(1), clipped(2), *(lambda h, k=k: k * np.tanh(h) for k in (1, 2))):
        assert_same(*(with_gradients(partial(it, each), x) for it in (function, layer)))


def test_gate_and_up_share_one_cast_of_their_input():
    model, x = mlp("cpu"), normal(16, 32)
    tert.convert(model, create("current"))
    with operations() as kinds:
        compiled(model)(x).sum().backward()
    assert (kinds.count("quantize"), kinds.count("gemm")) == (5 + 3, 9)


def test_an_infinity_spoils_only_its_own_row(device):
    layer, (x, w, _) = built(dense, "current", device)
    x.data[0, 0, 0] = torch.inf
    y = compiled(layer)(x, w).flatten(0, 1)
    assert not y[0].isfinite().any()
    assert_same(y[1:], layer(x, w).flatten(0, 1)[1:])


@pytest.mark.parametrize("recipe", ["current", "delayed"])
@pytest.mark.slow
def test_inductor_with_autocast(device, recipe):
    model, x = mlp(device).float(), normal(64, 32, device=device, dtype=torch.float32)
    tert.convert(model, create(recipe, amax_history_len=4))
    twin = copy.deepcopy(model)
    for each in (model, compiled(twin, backend="inductor")):
        for _ in range(2):
            with torch.autocast(device, torch.bfloat16):
                y = each(x)
            y.square().sum().backward()
    assert (
        max(
            error(a.grad, b.grad)
            for a, b in zip(twin.parameters(), model.parameters(), strict=True)
        )
        < 0.1
    )
    torch.testing.assert_close(list(twin.buffers()), list(model.buffers()), rtol=0.15, atol=0)


def test_export():
    model, x = mlp("cpu"), normal(16, 32)
    tert.convert(model, create("current"))
    program = torch.export.export(model, (x,))
    assert_same(program.module()(x), model(x))
    assert_same(program.run_decompositions().module()(x), model(x))


def test_selective_checkpointing_can_keep_the_products():
    model, x = mlp("cpu"), normal(16, 32)
    tert.convert(model, create("delayed"))
    expected = with_gradients(copy.deepcopy(model), x)
    kept = partial(
        checkpoint.create_selective_checkpoint_contexts, [torch.ops.te_runtime.run.default]
    )
    function = partial(checkpoint.checkpoint, model, use_reentrant=False, context_fn=kept)
    with operations() as kinds:
        assert_same(with_gradients(function, x), expected)
    assert (kinds.count("gemm"), kinds.count("update_scale")) == (9, 9)
