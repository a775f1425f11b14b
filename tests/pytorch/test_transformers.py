"""Models of transformers: the experts backend, and the example."""

import copy
import re

import pytest
import torch

import te_runtime.torch as tert
from tests.fresh_process import run_python
from tests.pytorch.support import assert_same, compiled, create, error, operations

pytestmark = pytest.mark.slow
SIZES = {"vocab_size": 64, "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2}
SIZES |= {"num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 16}
SIZES |= {"num_experts_per_tok": 2, "initializer_range": 0.2}
MODELS = {
    "mixtral": {"num_local_experts": 4},
    "qwen3_moe": {"num_experts": 4, "moe_intermediate_size": 16, "hidden_act": "gelu"},
    "gpt_oss": {"num_local_experts": 4, "swiglu_limit": 1.0},
}


@pytest.fixture
def transformers():
    return pytest.importorskip("transformers", minversion="5")


def built(transformers, kind, device="cpu", **options):
    config = transformers.AutoConfig.for_model(kind, **SIZES | MODELS[kind] | options)
    model = transformers.AutoModelForCausalLM.from_config(config, experts_implementation="eager")
    for name, parameter in model.named_parameters():
        if name.endswith("bias"):
            parameter.data.normal_(std=0.3)
    return model.to(device)


def step(model, device="cpu"):
    tokens = torch.arange(48, device=device).reshape(2, 24)
    output = model(input_ids=tokens, labels=tokens, use_cache=False)
    output.loss.backward()
    return output.logits, torch.cat([it.grad.flatten() for it in model.parameters()])


def only_experts(name, module):
    return name.endswith("experts")


@pytest.mark.parametrize("kind", MODELS)
def test_the_backend_matches_the_models_own_experts(transformers, device, kind):
    model = built(transformers, kind, device)
    ours = copy.deepcopy(model)
    ours.set_experts_implementation(tert.register_experts_backend())
    with operations() as kinds:
        found = step(ours, device)
    assert kinds.count("grouped_gemm") == 12
    assert max(map(error, found, step(model, device))) < 1e-4


def test_convert_gives_the_chosen_experts_a_recipe(transformers, device):
    model, name = built(transformers, "mixtral", device), "model.layers.1.mlp.experts"
    ours = copy.deepcopy(model)
    assert tert.convert(ours, create("delayed"), filter=lambda it, _: it == name) == [name]
    assert list(ours.state_dict()) == list(model.state_dict())
    with operations() as kinds:
        found = step(ours, device)
    assert kinds.count("grouped_gemm") == 6
    assert all(1e-3 < it < 0.12 for it in map(error, found, step(model, device)))
    assert ours.get_submodule(name).quantizers_2.kernel_amax_history.count_nonzero() == 4


@pytest.mark.parametrize("converted", [False, True])
def test_a_whole_model_is_one_graph(transformers, converted):
    model = built(transformers, "mixtral", num_hidden_layers=1)
    if converted:
        tert.convert(model, create("delayed"))
    else:
        model.set_experts_implementation(tert.register_experts_backend())
    twin = copy.deepcopy(model)
    assert max(map(error, step(compiled(model)), step(twin))) < 1e-4


def test_gradient_checkpointing_and_generation(transformers):
    model = built(transformers, "mixtral")
    tert.convert(model, create("delayed"))
    twin = copy.deepcopy(model)
    twin.gradient_checkpointing_enable()
    assert_same([*step(twin), *twin.buffers()], [*step(model), *model.buffers()])
    with operations() as kinds:
        model.generate(torch.tensor([[3, 4, 5]]), min_new_tokens=2, max_new_tokens=2)
    assert kinds.count("grouped_gemm") == 8


def test_another_process_runs_a_pickled_model(transformers, tmp_path):
    model, tokens = built(transformers, "mixtral"), torch.arange(8)[None]
    tert.convert(model, create("current"))
    torch.save((model, tokens, model(tokens).logits), tmp_path / "model")
    code = """
        import sys, torch
        model, tokens, logits = torch.load(sys.argv[1], weights_only=False)
        torch.testing.assert_close(model(tokens).logits, logits)
    """
    run_python(code, tmp_path / "model")


def test_experts_with_an_unknown_activation_are_left_and_reported(transformers):
    model = built(transformers, "mixtral", hidden_act="mish")
    with pytest.warns(UserWarning, match="mlp.experts: .*calls mish"):
        assert not any(name.endswith("experts") for name in tert.convert(model, create("current")))
    assert step(model)[1].isfinite().all()


def test_gpt2s_own_linear_layers_are_reported(transformers):
    config = transformers.GPT2Config(n_layer=1, n_embd=16, n_head=2)
    with pytest.warns(UserWarning, match=r"4 layer.*\n.*c_attn: .*Conv1D"):
        assert tert.convert(transformers.GPT2LMHeadModel(config), create("current")) == ["lm_head"]


def test_the_example_learns_as_bf16_does(transformers, tmp_path, capsys):
    import finetune_torch
    from tokenizers import Tokenizer, models, pre_tokenizers

    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({it: index for index, it in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel()
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(tmp_path)
    config = transformers.LlamaConfig(**SIZES | {"vocab_size": 256, "initializer_range": 0.02})
    transformers.LlamaForCausalLM(config).save_pretrained(tmp_path)

    finetune_torch.main([str(tmp_path), "--steps", "8", "--learning-rate", "1e-2"])
    printed = re.search(r"before +(\S+) +(\S+).*\nafter +(\S+) +(\S+)", capsys.readouterr().out)
    before, _, bf16, fp8 = map(float, printed.groups())
    assert fp8 < 0.8 * before
    assert 0 < abs(fp8 / bf16 - 1) < 0.01
