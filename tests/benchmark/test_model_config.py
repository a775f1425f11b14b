import json
import sys

import pytest

from te_runtime.benchmark.model_config import read_model
from tests.benchmark.support import quick_sweep

DENSE = {
    **{"hidden_size": 4096, "intermediate_size": 14336, "hidden_act": "silu"},
    **{"num_attention_heads": 32, "num_key_value_heads": 8, "vocab_size": 128257},
}
EXPERTS = DENSE | {"num_local_experts": 8, "num_experts_per_tok": 2}


@pytest.fixture(autouse=True)
def _without_transformers(monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)


@pytest.fixture
def layers(tmp_path):
    def layers(config, ranks=1):
        (tmp_path / "config.json").write_text(json.dumps(config))
        found = read_model(tmp_path, [100], ranks)
        return {it.name: (it.m, it.n, it.k, *filter(None, [it.groups])) for it in found}

    return layers


@pytest.mark.parametrize("config", [DENSE, {"hidden_size": 7, "text_config": DENSE}])
def test_a_gated_model_with_shared_heads(layers, config):
    assert layers(config, 2) == {
        "qkv": (100, 3072, 4096),
        "attention_out": (100, 4096, 2048),
        "mlp_gate_up": (100, 14336, 4096),
        "mlp_down": (100, 4096, 7168),
        "lm_head": (100, 64129, 4096),
    }


def test_key_value_heads_are_replicated_when_ranks_outnumber_them(layers):
    assert layers(DENSE | {"head_dim": 64}, 16)["qkv"] == (100, (2 + 2) * 64, 4096)


def test_which_mlps_have_a_gate(layers):
    old = layers({"model_type": "gpt2", "n_embd": 768, "n_head": 12, "n_inner": None})
    assert (old["qkv"], old["mlp_up"]) == ((100, 2304, 768), (100, 3072, 768))
    assert "mlp_up" in layers(DENSE | {"hidden_act": "gelu_pytorch_tanh"})
    assert "mlp_gate_up" in layers(
        DENSE | {"hidden_act": "gelu", "model_type": "gemma2", "head_dim": 256}
    )


def test_experts_replace_the_mlp(layers):
    found = layers(EXPERTS, 2)
    assert found["router"] == (100, 8, 4096)
    assert found["experts_gate_up"] == (200, 14336, 4096, 8)
    assert found["experts_down"] == (200, 4096, 7168, 8)
    assert not {"mlp_down", "shared_down"} & found.keys()


def test_latent_attention_with_shared_experts_and_dense_layers(layers):
    more = {"moe_intermediate_size": 512, "n_shared_experts": 2, "first_k_dense_replace": 1}
    latent = {"q_lora_rank": 1536, "kv_lora_rank": 512, "v_head_dim": 128}
    found = layers(EXPERTS | more | latent | {"qk_nope_head_dim": 128, "qk_rope_head_dim": 64}, 2)
    assert (found["q_up"], found["kv_up"]) == ((100, 16 * 192, 1536), (100, 16 * 256, 512))
    assert found["kv_down"] == (100, 576, 4096)
    assert [found[f"{it}_down"][2] for it in ("mlp", "experts", "shared")] == [7168, 256, 512]


@pytest.mark.parametrize(
    ("config", "ranks", "message"),
    [
        (DENSE, 3, "does not divide the 32 attention heads"),
        (DENSE | {"hidden_size": "4096"}, 1, "hidden_size is '4096'"),
        ({"hidden_size": 8}, 1, "num_attention_heads is missing"),
        (DENSE | {"num_experts": 4}, 1, "num_experts_per_tok is missing"),
        ([], 1, "no JSON object"),
    ],
)
def test_bad_configs(layers, config, ranks, message):
    with pytest.raises(ValueError, match=rf"config\.json.*{message}"):
        layers(config, ranks)


def test_a_model_is_swept_forward(layers, tmp_path):
    layers(EXPERTS | {"hidden_size": 64, "intermediate_size": 32, "vocab_size": 50})
    rows = quick_sweep(model=tmp_path / "config.json", tokens=[8, 16], tensor_parallel=2).rows
    assert [it.layout or it.layer_pass for it in rows] == (
        ["TN"] * 3 + ["forward"] * 2 + ["TN"]
    ) * 2
    assert all(it.correct for it in rows)
    with pytest.raises(FileNotFoundError, match="local"):
        quick_sweep(model="some-org/some-model", tokens=8)


def test_architectures_with_conventions_of_their_own(layers):
    with pytest.raises(ValueError, match="head_dim is missing"):
        layers({"text_config": DENSE | {"model_type": "gemma3_text"}})
    assert layers(DENSE | {"model_type": "qwen"})["mlp_down"] == (100, 4096, 7168)
    assert layers(DENSE | {"mlp_hidden_act": "relu2"})["mlp_up"] == (100, 14336, 4096)
    mixed = layers(EXPERTS | {"moe_num_shared_experts": 2, "moe_layer_start_index": 1})
    assert (mixed["shared_down"][2], mixed["mlp_down"][2]) == (2 * 14336, 14336)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "jamba"}, "model_type is 'jamba'"),
        ({"model_type": "llama", "text_config": {"model_type": "new"}}, "model_type is 'new'"),
        ({"layer_types": ["full_attention", "conv"]}, "layer_types has 'conv'"),
        ({"mamba_d_state": 256}, "mamba_d_state has 256"),
        ({"zero_expert_num": 4}, "zero_expert_num has 4"),
        ({"model_type": "opt", "word_embed_proj_dim": 512}, "word_embed_proj_dim has 512"),
        ({"model_type": "qwen3"}, "head_dim is missing"),
        ({"model_type": "mistral", "num_key_value_heads": None}, "num_key_value_heads is missing"),
        ({"model_type": "mixtral"}, "num_local_experts is missing"),
    ],
)
def test_a_model_whose_products_are_not_known(layers, changes, message):
    with pytest.raises(ValueError, match=message):
        layers(DENSE | changes)


def test_options_that_add_no_products(layers):
    same = {
        "layer_types": ["sliding_attention"],
        "word_embed_proj_dim": 4096,
        "conv_kernel_size": 0,
    }
    assert layers(DENSE | same | {"model_type": "llama"}) == layers(DENSE)


def test_a_family_decides_the_gate_whatever_the_activation(layers):
    assert "mlp_gate_up" in layers(DENSE | {"model_type": "bitnet", "hidden_act": "relu2"})
    assert "mlp_up" in layers(DENSE | {"model_type": "gpt_neox"})


def test_rows_that_an_option_adds_or_changes(layers):
    crossed = layers(DENSE | {"model_type": "t5", "is_encoder_decoder": True}, 2)
    assert (crossed["cross_q"], crossed["cross_kv"]) == ((100, 2048, 4096), (100, 1024, 4096))
    assert "mlp_down" in layers(EXPERTS | {"mlp_layer_types": ["dense", "sparse"]})
    assert layers(DENSE | {"model_type": "falcon"})["qkv"][1] == (32 + 2) * 128
    for off in ({"multi_query_attention": False}, {"model_type": "falcon", "multi_query": False}):
        assert layers(DENSE | off)["qkv"][1] == 3 * 4096


LLAMA = DENSE | {"model_type": "llama"}
DEEPSEEK = EXPERTS | {"model_type": "deepseek_v3", "moe_intermediate_size": 512}
DEEPSEEK |= {"kv_lora_rank": 512, "q_lora_rank": None, "v_head_dim": 128, "qk_nope_head_dim": 128}
DEEPSEEK |= {"qk_rope_head_dim": 64, "n_shared_experts": 1, "first_k_dense_replace": 3}
QWEN = EXPERTS | {"model_type": "qwen2_moe", "moe_intermediate_size": 512}
QWEN |= {"shared_expert_intermediate_size": 1024}


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"model_type": "mystery_vl", "text_config": LLAMA}, "model_type is 'mystery_vl'"),
        ({"architectures": ["MysteryModel"], "text_config": LLAMA}, "architectures is"),
        (DENSE | {"architectures": ["MysteryForCausalLM"]}, "architectures is.*Mystery"),
        (DENSE | {"architectures": ["Qwen3ForCausalLM"]}, "head_dim is missing, and qwen3"),
        ({"model_type": "gemma3", "text_config": DENSE}, "head_dim is missing, and gemma3_text"),
        (DEEPSEEK | {"kv_lora_rank": None}, "kv_lora_rank is missing"),
    ],
)
def test_every_name_of_the_architecture_counts(layers, config, message):
    with pytest.raises(ValueError, match=message):
        layers(config)


@pytest.mark.parametrize(
    "config",
    [
        {"model_type": "llava", "text_config": LLAMA, "vision_config": {"hidden_size": 8}},
        {"model_type": "mistral3", "text_config": DENSE},
        DENSE | {"architectures": ["LlamaForCausalLM"]},
        LLAMA | {"architectures": ["RenamedForCausalLM"]},
    ],
)
def test_known_wrappers_and_class_names(layers, config):
    assert layers(config) == layers(DENSE)


@pytest.mark.parametrize(
    ("config", "key"),
    [
        *((DEEPSEEK, key) for key in ("kv_lora_rank", "q_lora_rank", "moe_intermediate_size")),
        *((DEEPSEEK, key) for key in ("n_shared_experts", "first_k_dense_replace")),
        *((QWEN, key) for key in ("moe_intermediate_size", "shared_expert_intermediate_size")),
    ],
)
def test_a_size_whose_default_is_in_the_models_code_must_be_stated(layers, config, key):
    assert layers(config)["experts_down"] == (200, 4096, 512, 8)
    with pytest.raises(ValueError, match=f"{key} is missing"):
        layers({name: value for name, value in config.items() if name != key})


def counts(tmp_path, config, expert_ranks=1):
    (tmp_path / "config.json").write_text(json.dumps(config))
    return {it.name: it for it in read_model(tmp_path, [100], 1, expert_ranks)}


@pytest.mark.parametrize(
    ("changes", "dense", "sparse"),
    [
        ({"first_k_dense_replace": 3}, 3, 9),
        ({"decoder_sparse_step": 2, "mlp_only_layers": [1]}, 7, 5),
        ({"mlp_layer_types": ["dense"] * 2 + ["sparse"] * 10}, 2, 10),
    ],
)
def test_how_many_layers_have_each_product(tmp_path, changes, dense, sparse):
    rows = counts(tmp_path, EXPERTS | changes | {"num_hidden_layers": 12})
    names = "qkv", "mlp_down", "router", "experts_down", "lm_head"
    assert [rows[name].count for name in names] == [12, dense, sparse, sparse, 1]


def test_without_a_depth_no_count_is_made_up(tmp_path):
    assert {it.count for it in counts(tmp_path, EXPERTS).values()} == {None}


def test_expert_parallelism(tmp_path):
    down = counts(tmp_path, EXPERTS, 4)["experts_down"]
    assert (down.m, down.n, down.k, down.groups) == (200, 4096, 14336, 2)
    with pytest.raises(ValueError, match="expert-parallel size of 3 does not divide the 8 experts"):
        counts(tmp_path, EXPERTS, 3)
    with pytest.raises(ValueError, match="has no experts"):
        counts(tmp_path, DENSE, 2)


def test_without_the_extra_an_unknown_model_names_it(layers):
    with pytest.raises(ValueError, match=r"'dbrx'.*transformers extra"):
        layers({"model_type": "dbrx"})
