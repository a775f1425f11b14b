"""Models that the built-in reader does not know, read from transformers' code."""

import json

import pytest

from te_runtime.benchmark.model_config import read_model

pytestmark = pytest.mark.slow
SMALL = {"hidden_size": 64, "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 16}
SMALL |= {"intermediate_size": 96, "num_hidden_layers": 4, "vocab_size": 100, "pad_token_id": 0}
EXPERTS = {"num_experts": 8, "num_experts_per_tok": 3, "moe_intermediate_size": 24}
NEXT = SMALL | EXPERTS | {"model_type": "qwen3_next", "shared_expert_intermediate_size": 40}
NEXT |= {"linear_key_head_dim": 8, "linear_value_head_dim": 8}
NEXT |= {"linear_num_key_heads": 2, "linear_num_value_heads": 4}


@pytest.fixture
def rows(tmp_path):
    pytest.importorskip("transformers")

    def rows(config, *ranks):
        (tmp_path / "config.json").write_text(json.dumps(config))
        found = read_model(tmp_path, [10], *ranks or [1])
        return {(it.name.split(".")[-1], it.m, it.n, it.k, it.groups): it.count for it in found}

    return rows


def test_a_hybrid_model_with_experts(rows):
    found = rows(NEXT)
    assert found["in_proj_qkvz", 10, 2 * 16 + 2 * 32, 64, None] == 3
    assert found["q_proj", 10, 2 * 64, 64, None] == 1  # with its output gate
    assert found["gate", 10, 8, 64, None] == 4
    assert found["experts", 30, 48, 64, 8] == found["experts", 30, 64, 24, 8] == 4
    assert len(found) == 15  # and none of attention's own products


def test_its_shards(rows):
    found = rows(NEXT, 2, 4)
    assert {("experts", 30, 24, 64, 2), ("experts", 30, 64, 12, 2)} <= found.keys()
    assert {("k_proj", 10, 16, 64, None), ("o_proj", 10, 64, 32, None)} <= found.keys()
    assert {("gate", 10, 8, 64, None), ("lm_head", 10, 50, 64, None)} <= found.keys()
    with pytest.raises(ValueError, match="does not divide num_key_value_heads"):
        rows(NEXT, 4)


@pytest.mark.parametrize("width", [32, 64])
def test_square_experts_are_sharded_by_their_place(rows, width):
    found = rows(NEXT | {"moe_intermediate_size": width}, 2)
    assert [(n, k) for name, _, n, k, _ in found if name == "experts"] == [
        (width, 64),
        (64, width // 2),
    ]


def test_weights_that_the_code_makes_on_the_cpu(rows):
    config = {"model_type": "xlnet", "d_model": 32, "n_head": 2, "d_inner": 48, "n_layer": 3}
    assert rows(config)["rel_attn", 10, 32, 32, None] == 4 * 3


def test_a_decoder_does_not_stand_for_a_whole_speech_model(rows):
    with pytest.raises(ValueError, match="'whisper' is no language model"):
        rows({"model_type": "whisper"})


def test_an_option_that_adds_products(rows):
    config = SMALL | {"model_type": "opt", "ffn_dim": 96, "word_embed_proj_dim": 32}
    found = rows(config)
    assert found["project_in", 10, 64, 32, None] == found["lm_head", 10, 100, 32, None] == 1
    with pytest.raises(ValueError, match="'opt' has no tensor-parallel plan"):
        rows(config, 2)


def test_remote_code_is_never_run(rows, tmp_path):
    (tmp_path / "own.py").write_text("raise SystemExit")
    remote = {"auto_map": {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}}
    with pytest.raises(ValueError, match="has no code for 'own'"):
        rows(SMALL | remote | {"model_type": "own"})
    assert rows(NEXT | remote | {"attn_implementation": "some/kernel"}) == rows(NEXT)


def test_the_hub_is_out_of_reach_while_a_model_is_built(rows, monkeypatch):
    from huggingface_hub import is_offline_mode

    from te_runtime.benchmark import model_code

    before, during, build = is_offline_mode(), [], model_code._built
    monkeypatch.setattr(
        model_code, "_built", lambda it: during.append(is_offline_mode()) or build(it)
    )
    rows(NEXT)
    assert (during, is_offline_mode()) == ([True], before)


@pytest.mark.parametrize(
    "config",
    [
        SMALL | {"model_type": "llama"},
        SMALL | EXPERTS | {"model_type": "qwen3_moe", "decoder_sparse_step": 2},
        SMALL | {"model_type": "gpt_oss", "num_local_experts": 8, "num_experts_per_tok": 2},
        {"model_type": "t5", "d_model": 64, "num_heads": 4, "d_kv": 8, "d_ff": 96, "num_layers": 3}
        | {"num_decoder_layers": 2, "is_encoder_decoder": True, "vocab_size": 100},
    ],
    ids=lambda config: config["model_type"],
)
def test_the_built_in_reader_finds_as_much_work_as_the_code(rows, config):
    built_in = rows(config)
    from te_runtime.benchmark.model_code import layers_of

    assert any(name == "qkv" for name, *_ in built_in)
    work = sum(10 * it.rows_per_token * it.n * it.k * it.count for it in layers_of(config, 1))
    assert sum(m * n * k * count for (_, m, n, k, _), count in built_in.items()) == work
