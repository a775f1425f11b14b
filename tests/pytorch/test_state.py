"""Delayed state: once for each backward pass, and never on recomputation."""

import copy
from functools import partial

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import te_runtime.torch as tert
from tests.pytorch.support import assert_same, compiled, create, error, mlp, normal, with_gradients

reentrant = partial(checkpoint, use_reentrant=True)
WAYS = {
    "eager": lambda model: model,
    "checkpoint": lambda model: partial(checkpoint, model, use_reentrant=False),
    "reentrant": lambda model: partial(reentrant, model),
    "compiled": compiled,
    "compiled checkpoint": lambda m: compiled(lambda x: checkpoint(m, x, use_reentrant=False)),
}
NESTED = {
    "reentrant twice": lambda model: partial(reentrant, partial(reentrant, model)),
    "reentrant around compiled": lambda model: partial(reentrant, compiled(model)),
}


def delayed_layer(device="cpu", **options):
    quantizers = create("delayed", amax_history_len=4, **options)
    return tert.Linear(16, 16, False, device, quantizer_set=quantizers)


def full(value, device="cpu"):
    return torch.full((4, 16), float(value), device=device, requires_grad=True)


@pytest.mark.parametrize("way", WAYS | NESTED)
def test_a_backward_pass_enters_the_largest_amax_of_a_layers_uses(device, way):
    layer = delayed_layer(device)
    function, state = (WAYS | NESTED)[way](layer), layer.quantizers
    loss = sum(function(full(value, device)).sum() for value in (1, 100, torch.inf, 3))
    assert not state.x_amax_history.any()
    loss.backward()
    assert (state.x_amax_history.tolist(), state.x_scale.item()) == (
        [0, 0, 0, 100],
        pytest.approx(4.48),
    )
    (5 * function(full(2, device))).sum().backward()
    assert state.x_amax_history.tolist() == [0, 0, 100, 2]
    assert state.dgrad_amax_history.tolist() == [0, 0, 1, 5]
    assert state.kernel_amax_history.tolist() == [0, 0, *[layer.weight.abs().max().item()] * 2]


@pytest.mark.parametrize("recipe", ["delayed", "current", "nvfp4"])
@pytest.mark.parametrize("way", [way for way in WAYS if way != "eager"])
@pytest.mark.slow
def test_training_has_the_same_bits_every_way(device, way, recipe):
    model = mlp(device)
    tert.convert(model, create(recipe))
    twin, results = copy.deepcopy(model), []
    for each, function in ((model, model), (twin, WAYS[way](twin))):
        torch.manual_seed(1)
        for step in range(1, 3):
            each.zero_grad()
            function(function(normal(32, 32, device=device, scale=step))).square().sum().backward()
        results.append([*(it.grad for it in each.parameters()), *each.buffers()])
    if "compiled" in way and recipe == "nvfp4":  # a graph draws its seeds in another order
        assert max(map(error, *(it[:3] for it in results))) < 0.6
    else:
        assert_same(*results)


@pytest.mark.parametrize("way", ["eager", "compiled"])
def test_backward_passes_may_follow_several_forward_passes(device, way):
    layer = delayed_layer(device)
    function = WAYS[way](layer)
    for y in [function(full(value, device)) for value in (7, 2)]:
        torch.autograd.grad(y.sum(), layer.weight)
    assert layer.quantizers.x_amax_history.tolist() == [0, 0, 7, 2]


def test_a_retained_graph_enters_each_pass_once(device):
    layer = delayed_layer(device)
    y = reentrant(layer, full(1, device))
    for gradient in (7, 2):
        y.backward(torch.full_like(y, gradient), retain_graph=True)
    assert layer.quantizers.dgrad_amax_history.tolist() == [0, 0, 7, 2]


def test_a_compiled_step_may_call_backward(device):
    layer = delayed_layer(device)
    step = torch.compile(lambda x: layer(x).sum().backward(), backend="aot_eager")
    for value in (7, 2):
        step(full(value, device))
    assert layer.quantizers.x_amax_history.tolist() == [0, 0, 7, 2]


def test_state_on_another_device_is_an_error():
    layer = delayed_layer("meta")
    layer.load_state_dict(delayed_layer().state_dict(), assign=True)
    with pytest.raises(ValueError, match="delayed state is on meta"):
        layer(full(1))


def test_inference_and_a_failed_backward_pass_leave_no_trace():
    layer, x = delayed_layer(), full(100)
    with torch.no_grad():
        layer(x)
    with torch.inference_mode():
        layer(x)
    x.register_hook(lambda _: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        layer(x).sum().backward()
    layer(full(2)).sum().backward()
    assert layer.quantizers.x_amax_history.tolist() == [0, 0, 0, 2]


def test_a_cold_or_stale_state_costs_no_accuracy(device):
    layer = delayed_layer(device)
    for scale in (1e-6, 1e4, 1e-3):
        x = normal(32, 16, device=device, dtype=torch.float32, scale=scale)
        assert error(with_gradients(layer, x)[0], x @ layer.weight.T) < 0.08


@pytest.mark.parametrize("way", ["eager", "compiled"])
def test_a_given_scale_is_obeyed_until_the_first_update(device, way):
    layer = delayed_layer(device, scale=1.0)
    function, x = WAYS[way](layer), full(1e-6, device)
    first = function(x)
    first.sum().backward()
    assert not first.any()
    assert error(function(full(1e3, device)), 1e9 * x @ layer.weight.T) < 0.08


def test_the_state_is_in_no_checkpoint_and_keeps_its_dtype():
    layer = delayed_layer()
    layer(full(3)).sum().backward()
    before = [it.clone() for it in layer.buffers()]
    assert list(layer.state_dict()) == ["weight"]
    assert len(before) == 6
    assert_same(list(layer.bfloat16().buffers()), before)


def test_a_layer_built_on_the_meta_device_starts_afresh(device):
    layer = delayed_layer("meta")
    assert layer(full(1, "meta")).shape == (4, 16)
    assert_same(
        list(layer.to_empty(device=device).buffers()), list(delayed_layer(device).buffers())
    )


@pytest.mark.gpu
def test_a_cuda_graph_of_the_step_advances_the_state():
    layer, x, stream = delayed_layer("cuda"), full(1, "cuda"), torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        torch.autograd.grad(layer(x).sum(), layer.weight)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=stream):
        (gradient,) = torch.autograd.grad(layer(x).sum(), layer.weight)
    for value in (2, 3):
        x.detach().fill_(value)
        graph.replay()
    assert layer.quantizers.x_amax_history.tolist() == [0, 1, 2, 3]
    assert error(gradient, torch.full_like(gradient, 12)) < 0.08
