"""`convert` on plain PyTorch models."""

import copy
import pickle

import pytest
import torch
from torch import nn

import te_runtime as ter
import te_runtime.torch as tert
from tests.fresh_process import run_python
from tests.pytorch.support import assert_same, create, error, mlp, normal


def test_parameters_ties_hooks_and_checkpoints_stay(device):
    model = nn.Sequential(nn.Embedding(24, 32), nn.Linear(32, 32), nn.Linear(32, 24, bias=False))
    model[2].weight = model[0].weight
    before, parameters = copy.deepcopy(model.to(device)), list(model.parameters())
    seen, tokens = [], torch.arange(24, device=device)
    model[1].register_forward_hook(lambda *_: seen.append(1))

    assert tert.convert(model, create("delayed")) == ["1", "2"]
    assert list(map(id, model.parameters())) == list(map(id, parameters))
    assert list(model.state_dict()) == list(before.state_dict())
    model.load_state_dict(before.state_dict())
    for each in (model, before):
        each(tokens).square().sum().backward()
    assert seen == [1]
    assert 0.005 < error(model[0].weight.grad, before[0].weight.grad) < 0.1


def test_converting_again_changes_the_recipe_or_turns_it_off(device):
    layer, x = nn.Linear(32, 32, device=device), normal(8, 32, device=device, dtype=torch.float32)
    expected, found = layer(x), []
    for quantizers in (create("delayed"), create("mxfp4"), None):
        assert tert.convert(layer, quantizers) == [""]
        found.append(error(layer(x), expected))
    assert found[2] < 1e-5 < found[0] < 0.06 < found[1]
    assert list(layer.buffers()) == []
    with pytest.raises(AttributeError, match=r"tert\.convert"):
        layer.quantizer_set = create("current")


def test_the_filter_sees_names_and_layers():
    model = mlp("cpu")
    chosen = tert.convert(model, None, filter=lambda name, it: name != "up" and it.bias is None)
    assert chosen == ["gate"]
    assert [type(it) for it in model.children()] == [tert.Linear, nn.Linear, nn.Linear]


class Doubled(nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


def test_what_cannot_be_converted_is_left_and_reported():
    model = nn.ModuleDict(
        {
            "plain": nn.Linear(8, 8),
            "doubled": Doubled(8, 8),
            "normed": nn.utils.parametrizations.weight_norm(nn.Linear(8, 8)),
            "wide": nn.Linear(8, 8, dtype=torch.float64),
            "attention": nn.MultiheadAttention(8, 2),
        }
    )
    x = torch.randn(4, 8)
    expected = model.doubled(x), model.normed(x)
    reasons = "doubled: .*Doubled.*\n.*normed: .*\n.*wide: .*float64.*\n.*attention.out_proj: "
    with pytest.warns(UserWarning, match=reasons):
        assert tert.convert(model, create("current")) == ["plain"]
    assert_same((model.doubled(x), model.normed(x)), expected)


@pytest.mark.parametrize(
    ("model", "quantizers", "message"),
    [
        (nn.ReLU(), None, "no nn.Linear or experts to convert"),
        (Doubled(8, 8), None, "the model: it is a Doubled"),
        (nn.Linear(8, 8), "current", "QuantizerSet.create"),
        (nn.Linear(8, 8), create("delayed", n_groups=2), "has n_groups"),
        (torch.relu, None, "must be a torch.nn.Module"),
    ],
)
def test_refusals_change_nothing(model, quantizers, message):
    with pytest.raises((TypeError, ValueError), match=message):
        tert.convert(model, quantizers)
    assert not isinstance(model, tert.Linear)


def test_a_frozen_weight_never_meets_a_recipe_that_cannot_multiply_it():
    model, x, mxfp4 = mlp("cpu"), normal(8, 32), ter.Quantizer("e2m1", "mxfp4")
    tert.convert(model, None)
    model.gate.freeze(mxfp4)
    model.up.freeze(ter.Quantizer("e4m3", "rowwise"))
    expected = model(x)
    with pytest.warns(UserWarning, match="gate: its frozen mxfp4 weight"):
        assert tert.convert(model, create("current")) == ["up", "down"]
    with pytest.raises(ValueError, match=r"first call tert.convert\(layer, None\)"):
        model.down.freeze(mxfp4)
    assert 0 < error(model(x), expected) < 0.1


def test_a_converted_model_pickles_with_its_state():
    model, x = mlp("cpu"), normal(8, 32)
    tert.convert(model, create("delayed"))
    model(x).sum().backward()
    assert_same(pickle.loads(pickle.dumps(model))(x), model(x))


@pytest.mark.slow
def test_two_processes_under_distributed_data_parallel(tmp_path):
    run_python(
        """
        import sys
        import torch
        from tests.pytorch.ranks import train

        torch.multiprocessing.spawn(train, (sys.argv[1],), nprocs=2)
        """,
        tmp_path / "store",
        CUDA_VISIBLE_DEVICES="",
        GLOO_SOCKET_IFNAME="lo",
    )
