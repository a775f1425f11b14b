"""A call that repeats an earlier one's operations does what a first call would."""

import copy
import gc
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from functools import partial

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import CheckpointError, checkpoint

import te_runtime as ter
import te_runtime.torch as tert
from te_runtime.api import dispatch
from te_runtime.plans.binding import observed
from te_runtime.plans.prepare import forget_choices
from te_runtime.torch import replay
from te_runtime.torch.rules import LinearRule
from tests.pytorch.support import RECIPES, assert_same, create, mlp, normal, with_gradients
from tests.pytorch.test_compile import built, each_layer, seeded


class Watching(TorchDispatchMode):
    """Under any mode, each operation is a call of `te_runtime::run`, as in a compiled graph."""

    def __torch_dispatch__(self, function, types, arguments=(), keywords=None):
        return function(*arguments, **keywords or {})


@pytest.fixture(params=["eager", "operators"])
def _each_way(request):
    if request.param == "eager":
        yield
    else:
        with Watching():
            yield


def plain(x):
    return x


def by_columns(x):
    return x.T.contiguous().T if x.ndim == 2 else x


def misaligned(x):
    return torch.cat([x.new_zeros(1), x.flatten()])[1:].view(x.shape)


def step(device, *, recipe="current", trained="xwb", cast=None, options=(), saved=plain, **changes):
    """The specs that run, and the results."""
    torch.manual_seed(1)
    shapes = {"x": (32, 32), "w": (32, 32), "b": (32,), "dy": (changes.get("rows", 32), 32)}
    made = {name: normal(*shape, device=device).detach() for name, shape in shapes.items()}
    made["x"] = made["x"][: changes.get("rows")]
    made = {n: changes.get(n, plain)(x).requires_grad_(n in trained) for n, x in made.items()}
    specs = []
    with (
        observed(specs.append),
        ter.options(**dict(options)),
        torch.autocast(device, cast, enabled=cast is not None),
        torch.autograd.graph.saved_tensors_hooks(plain, saved),
    ):
        y = tert.linear(made["x"], made["w"], made["b"], quantizer_set=create(recipe))
        if trained:
            y.backward(made["dy"].to(y.dtype))
    return specs, [y, *(x.grad for x in made.values())]


CHANGES = {
    "rows": {"rows": 16},
    "dtype": {"w": torch.Tensor.float},
    "autocast": {"cast": torch.float16},
    "recipe": {"recipe": "rowwise"},
    "limits": {"options": {"sm_count": 7}},
    "invariance": {"options": {"batch_invariant": True}},
    **{f"only {it or 'inference'}": {"trained": it} for it in ("", "xw", "xb", "wb")},
    **{
        f"{name} {change.__name__}": {name: change}
        for name in ("x", "w", "dy", "saved")
        for change in (by_columns, misaligned)
    },
}


@pytest.mark.usefixtures("_each_way")
@pytest.mark.parametrize("change", CHANGES)
def test_another_kind_of_call_is_planned_anew(device, change):
    forget_choices()
    expected_specs, expected = step(device, **CHANGES[change])
    forget_choices()
    assert step(device)[0] != expected_specs
    for _ in range(2):
        specs, results = step(device, **CHANGES[change])
        assert specs == expected_specs
        assert_same(results, expected)


@pytest.mark.usefixtures("_each_way")
def test_another_arch_is_planned_anew():
    step("cpu", recipe="mxfp8", options={"strict": True, "arch": "sm_100"})
    with pytest.raises(ter.UnsupportedError, match="strict"):
        step("cpu", recipe="mxfp8", options={"strict": True})


@pytest.mark.usefixtures("_each_way")
def test_operations_are_prepared_again_only_when_tunings_change(device, monkeypatch):
    prepared, prepare = [], dispatch.prepare
    specs = step(device)[0]
    monkeypatch.setattr(dispatch, "prepare", lambda *it: prepared.append(it[0]) or prepare(*it))
    step(device)
    assert prepared == []
    forget_choices()
    step(device)
    assert set(prepared) == set(specs)


@pytest.mark.parametrize("recipe", RECIPES)
def test_a_second_step_runs_no_rule(device, recipe, monkeypatch):
    step(device, recipe=recipe)
    monkeypatch.delattr(LinearRule, "forward")
    monkeypatch.delattr(LinearRule, "backward")
    step(device, recipe=recipe)


@each_layer
@pytest.mark.parametrize("recipe", ["none", "current", "delayed", "block_2d", "nvfp4"])
def test_a_replay_uses_its_own_values(device, build, recipe):
    layer, inputs = built(build, recipe, device)
    forget_choices()
    expected = seeded(layer, *inputs)
    forget_choices()
    with_gradients(layer, *(normal(*x.shape, device=device) for x in inputs))
    assert_same(seeded(layer, *inputs), expected)


@pytest.mark.parametrize("options", [{}, {"recast": False}, {"scale": 3.0}])
def test_a_replay_uses_its_own_delayed_state(device, options):
    model, x = mlp(device), normal(16, 32, device=device)
    tert.convert(model, create("delayed", **options))
    twin = copy.deepcopy(model)
    for layer in twin.children():
        layer.register_forward_pre_hook(lambda *_: forget_choices())
        layer.register_full_backward_pre_hook(lambda *_: forget_choices())
    for factor in (1, 5, 0.1):
        found = [with_gradients(it, factor * x) for it in (model, twin)]
        assert_same([*found[0], *model.buffers()], [*found[1], *twin.buffers()])


def test_one_tensor_in_two_roles_is_not_remembered_as_one(device):
    x, w = normal(16, 16, device=device), normal(16, 16, device=device)
    expected = with_gradients(tert.linear, x, w)
    forget_choices()
    with_gradients(lambda x: tert.linear(x, x), x)
    assert_same(with_gradients(tert.linear, x, w), expected)


def test_an_input_whose_data_becomes_a_view_is_cast_again():
    layer, x = partial(tert.linear, quantizer_set=create("current")), normal(16, 16)
    first, second = normal(16, 16), normal(16, 16)
    x.data[8:] *= 1000
    expected = layer(x[:8], second)
    layer(x, first)
    x.data = x.data[:8]
    assert_same(layer(x, second), expected)


def test_a_tensor_without_memory_is_refused_after_one_like_it():
    x, w = normal(16, 16), normal(16, 16)
    tert.linear(x, w)
    w.untyped_storage().resize_(0)
    with pytest.raises(ValueError, match="has no memory"):
        tert.linear(x, w)


def test_a_call_on_a_refused_tensor_is_not_remembered():
    def widened(arrays):
        return [arrays[0].to(torch.float64)], arrays[0].shape

    for size in (2, 3):  # which a sparse tensor's signature does not show
        script = replay.replayed(widened, widened, (), [torch.ones(size).to_sparse()])[1]
        assert script.description == (size,)


def test_a_replay_frees_what_no_later_step_reads():
    seen = []

    def chain(arrays):
        (x,), add = arrays, arrays[0].script.add
        (y,) = add(lambda it: seen.append(weakref.ref(it)) or [it + 1], x + 1)
        return add(lambda it: [it + (seen[-1]() is None)], y), None

    replay.replayed(chain, chain, (), [torch.zeros(1)])
    assert replay.replayed(chain, chain, (), [torch.zeros(1)])[0][0] == 3


@pytest.mark.parametrize("recipe", ["current", "delayed", "nvfp4"])
def test_a_script_keeps_no_tensor_of_its_first_call(recipe):
    def tensors():
        gc.collect()
        return sum(issubclass(type(it), torch.Tensor) for it in gc.get_objects())

    def train(rows):
        model = mlp("cpu")
        tert.convert(model, create(recipe))
        model(normal(rows, 32)).sum().backward()

    train(16)
    forget_choices()
    before = tensors()
    train(32)
    assert tensors() <= before


def test_threads_share_scripts():
    layer, w = partial(tert.linear, quantizer_set=create("current")), normal(16, 32)
    inputs = [normal(16, 32) for _ in range(16)]
    expected = [with_gradients(layer, x, w) for x in inputs]
    forget_choices()
    with ThreadPoolExecutor(4) as pool:
        assert_same([*pool.map(lambda x: with_gradients(layer, x, w), inputs)], expected)


@pytest.mark.parametrize("dtype", [torch.int16, torch.int64])
def test_group_sizes_on_the_host_are_checked_in_every_call(dtype):
    layer = partial(tert.grouped_linear, normal(8, 16), normal(2, 8, 16))
    layer(torch.tensor([3, 5], dtype=dtype))
    with pytest.raises(ValueError, match="may not exceed the 8"):
        layer(torch.tensor([4, 5], dtype=dtype))
    with Watching():
        layer(torch.tensor([3, 5], dtype=dtype))
        with pytest.raises(ValueError, match="may not exceed the 8"):
            layer(torch.tensor([4, 5], dtype=dtype))


def test_a_graph_of_real_tensors_holds_neither_sizes_nor_offset():
    x, w = normal(8, 16).detach(), normal(2, 8, 16).detach()

    def layer(sizes, offset):
        return tert.grouped_linear(x, w, sizes, group_offset=offset)

    graph = make_fx(layer)(torch.tensor([3, 2, 1]), torch.tensor(0))
    others = torch.tensor([1, 4, 2]), torch.tensor(1)
    assert_same(graph(*others), layer(*others))


@each_layer
@pytest.mark.parametrize("recipe", ["current", "delayed", "nvfp4"])
@pytest.mark.parametrize("watched", ["forward", "backward"])
def test_a_mode_may_watch_one_pass_of_a_checkpoint(device, build, recipe, watched):
    layer, inputs = built(build, recipe, device)
    torch.manual_seed(2)
    expected = torch.autograd.grad(layer(*inputs).sum(), inputs)
    torch.manual_seed(2)
    with Watching() if watched == "forward" else nullcontext():
        loss = checkpoint(layer, *inputs, use_reentrant=False).sum()
    with Watching() if watched == "backward" else nullcontext():
        assert_same(torch.autograd.grad(loss, inputs), expected)


@pytest.mark.parametrize("archs", [("sm_100", None), (None, "sm_100"), ("sm_100", "sm_120")])
def test_a_recomputation_for_another_arch_is_refused(archs):
    """Blackwell saves the rowwise copies, and a square one has the shape of its transpose."""
    layer = partial(tert.linear, quantizer_set=create("current"))
    inputs = normal(32, 32), normal(32, 32)

    def gradients(function, forward, backward):
        with ter.options(arch=forward):
            loss = function(*inputs).square().sum()
        with ter.options(arch=backward):
            return torch.autograd.grad(loss, inputs)

    again = partial(checkpoint, layer, use_reentrant=False)
    assert_same(gradients(again, archs[0], archs[0]), gradients(layer, *archs))
    with pytest.raises(CheckpointError):
        gradients(again, *archs)
