"""The fine-tuning example, on a tiny Llama that transformers makes and checks."""

import importlib
import sys

import numpy as np
import pytest

for module in ("flax", "optax"):
    pytest.importorskip(module)

WORDS = [f"w{index}" for index in range(32)]


@pytest.fixture
def llama(tmp_path):
    """The model, which is saved in tmp_path with a tokenizer and a text."""
    torch, transformers, tokenizers = map(
        pytest.importorskip, ("torch", "transformers", "tokenizers")
    )
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "vocab_size": 32}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2, "rope_theta": 100.0}
    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        **sizes, **heads, tie_word_embeddings=True, initializer_range=0.2
    )
    model = transformers.LlamaForCausalLM(config)
    model.save_pretrained(tmp_path)
    vocabulary = {word: index for index, word in enumerate(WORDS)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "w0"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    (tmp_path / "text").write_text(" ".join(WORDS * 20))
    return model


@pytest.mark.slow
def test_the_flax_model_is_the_checkpoints(llama, tmp_path):
    tokens = np.random.default_rng(0).integers(0, 32, (2, 12))
    ours = np.asarray(importlib.import_module("finetune_flax").load(tmp_path)(tokens), np.float32)
    theirs = llama(sys.modules["torch"].tensor(tokens)).logits.detach().numpy()
    assert np.linalg.norm(ours - theirs) < 0.04 * np.linalg.norm(theirs)


@pytest.mark.slow
def test_it_learns_alike_in_bf16_and_fp8(llama, tmp_path, monkeypatch, capsys):
    options = ["--steps", "6", "--batch", "4", "--context", "16", "--learning-rate", "2e-3"]
    paths = [str(tmp_path), "--text", str(tmp_path / "text")]
    monkeypatch.setattr(sys, "argv", ["finetune_flax.py", *paths, *options, "--mode", "delayed"])
    importlib.import_module("finetune_flax").main()
    converted, _, before, *steps, after = capsys.readouterr().out.splitlines()
    assert converted == "Converted 14 layers." and len(steps) == 6
    start, (bf16, fp8) = float(before.split()[-3]), map(float, after.split()[-3:-1])
    assert bf16 < 0.9 * start and 0 < abs(fp8 / bf16 - 1) < 0.03
