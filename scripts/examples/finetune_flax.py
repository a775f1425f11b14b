"""Fine-tune a pretrained language model in BF16 and in FP8, and print both losses.

The model is a Llama-style one, by its name on the Hugging Face hub or its folder. It is written
with Flax's own layers, and one line, `terj.nnx.convert`, moves it to FP8. Both runs start from the
same weights and see the same batches. It needs `pip install optax tokenizers huggingface_hub`.
"""

import argparse
import json
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from huggingface_hub import snapshot_download
from tokenizers import Tokenizer

import te_runtime as ter
import te_runtime.jax as terj

BF16 = jnp.bfloat16


def linear(inputs: int, outputs: int, rngs: nnx.Rngs) -> nnx.Linear:
    return nnx.Linear(inputs, outputs, use_bias=False, dtype=BF16, rngs=rngs)


def norm(config: dict[str, Any], rngs: nnx.Rngs) -> nnx.RMSNorm:
    return nnx.RMSNorm(config["hidden_size"], epsilon=config["rms_norm_eps"], dtype=BF16, rngs=rngs)


class Attention(nnx.Module):
    def __init__(self, config: dict[str, Any], rngs: nnx.Rngs) -> None:
        width, heads = config["hidden_size"], config["num_attention_heads"]
        self.head_dim = config.get("head_dim") or width // heads
        self.theta = (config.get("rope_parameters") or config).get("rope_theta", 10000.0)
        shared = config.get("num_key_value_heads", heads) * self.head_dim
        self.q_proj = linear(width, heads * self.head_dim, rngs)
        self.k_proj, self.v_proj = linear(width, shared, rngs), linear(width, shared, rngs)
        self.o_proj = linear(heads * self.head_dim, width, rngs)

    def rotated(self, x: jax.Array) -> jax.Array:
        frequencies = self.theta ** (-np.arange(0, self.head_dim, 2) / self.head_dim)
        angles = np.arange(x.shape[1])[:, None, None] * frequencies
        cos, sin, (first, second) = np.cos(angles), np.sin(angles), jnp.split(x, 2, -1)
        halves = first * cos - second * sin, second * cos + first * sin
        return jnp.concatenate(halves, -1).astype(x.dtype)

    def __call__(self, x: jax.Array) -> jax.Array:
        layers = self.q_proj, self.k_proj, self.v_proj
        q, k, v = (layer(x).reshape(*x.shape[:2], -1, self.head_dim) for layer in layers)
        y = jax.nn.dot_product_attention(self.rotated(q), self.rotated(k), v, is_causal=True)
        return self.o_proj(y.reshape(*x.shape[:2], -1))


class MLP(nnx.Module):
    def __init__(self, config: dict[str, Any], rngs: nnx.Rngs) -> None:
        width, hidden = config["hidden_size"], config["intermediate_size"]
        self.gate_proj, self.up_proj = linear(width, hidden, rngs), linear(width, hidden, rngs)
        self.down_proj = linear(hidden, width, rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        return self.down_proj(jax.nn.silu(self.gate_proj(x)) * self.up_proj(x))


class Block(nnx.Module):
    def __init__(self, config: dict[str, Any], rngs: nnx.Rngs) -> None:
        self.input_layernorm, self.self_attn = norm(config, rngs), Attention(config, rngs)
        self.post_attention_layernorm, self.mlp = norm(config, rngs), MLP(config, rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        x += self.self_attn(self.input_layernorm(x))
        return x + self.mlp(self.post_attention_layernorm(x))


class Llama(nnx.Module):
    """Its attributes have the checkpoint's names. The head shares the embedding's weights."""

    def __init__(self, config: dict[str, Any], rngs: nnx.Rngs) -> None:
        sizes = config["vocab_size"], config["hidden_size"]
        self.embed_tokens, self.norm = nnx.Embed(*sizes, dtype=BF16, rngs=rngs), norm(config, rngs)
        self.layers = nnx.List(Block(config, rngs) for _ in range(config["num_hidden_layers"]))

    def __call__(self, tokens: jax.Array) -> jax.Array:
        x = self.embed_tokens(tokens)
        for layer in self.layers:
            x = layer(x)
        return self.embed_tokens.attend(self.norm(x))


def load(folder: Path) -> Llama:
    config = json.loads((folder / "config.json").read_text(encoding="utf-8"))
    rope = config.get("rope_parameters") or config.get("rope_scaling") or {}
    plain = rope.get("rope_type", rope.get("type", "default")) == "default"
    plain &= not (config.get("attention_bias") or config.get("mlp_bias"))
    plain &= config.get("hidden_act", "silu") == "silu"
    if not (plain and config["model_type"] == "llama" and config.get("tie_word_embeddings")):
        raise SystemExit(
            f"{folder} is not a Llama with tied embeddings, SiLU, no biases and unscaled positions"
        )
    model = nnx.eval_shape(lambda: Llama(config, nnx.Rngs(0)))
    tensors = ter.load_checkpoint(folder, device="cpu")
    for (*path, name), variable in nnx.to_flat_state(nnx.state(model)):
        weight = jnp.asarray(tensors[".".join(map(str, ("model", *path, "weight")))], jnp.float32)
        variable.set_value(weight.T if name == "kernel" else weight)
    return model


@nnx.jit
def loss_of(model: Llama, tokens: jax.Array) -> jax.Array:
    logits = model(tokens[:, :-1]).astype(jnp.float32)
    return optax.softmax_cross_entropy_with_integer_labels(logits, tokens[:, 1:]).mean()


@nnx.jit(donate_argnums=(0, 1))
def step(model: Llama, optimizer: nnx.Optimizer, tokens: jax.Array) -> jax.Array:
    by = nnx.DiffState(0, terj.nnx.DIFFERENTIABLE)
    loss, grads = nnx.value_and_grad(loss_of, argnums=by)(model, tokens)
    optimizer.update(model, grads)
    terj.update_quantizers(model, grads)  # only a recipe with state needs this and `by`
    return loss


def finetune(model: Llama, batches: np.ndarray, held_out: np.ndarray, rate: float) -> list[float]:
    """The held-out loss, each step's loss, and the held-out loss again."""
    optimizer = nnx.Optimizer(model, optax.adamw(rate), wrt=nnx.Param)
    losses = [loss_of(model, held_out), *(step(model, optimizer, batch) for batch in batches)]
    return [*map(float, losses), float(loss_of(model, held_out))]


def split(tokens: np.ndarray, options: argparse.Namespace) -> tuple[np.ndarray, np.ndarray]:
    """The training batches, which repeat no text, and every fourth window, which is held out."""
    size = options.context + 1
    if len(tokens) < (needed := 2 * options.batch * size):
        raise SystemExit(f"the text has {len(tokens)} tokens, and needs at least {needed}")
    windows = tokens[: len(tokens) // size * size].reshape(-1, size)
    training = np.random.default_rng(0).permutation(np.delete(windows, np.s_[::4], axis=0))
    steps = min(options.steps, len(training) // options.batch)
    return training[: steps * options.batch].reshape(steps, -1, size), windows[::4][:16]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--text", type=Path, default=Path(__file__).with_name("sample.txt"))
    parser.add_argument("--mode", default="current", choices=[it.value for it in ter.ScalingMode])
    parser.add_argument("--steps", type=int, default=20, help="at most; the text is read once")
    parser.add_argument("--batch", type=int, default=2)
    parser.add_argument("--context", type=int, default=64)
    parser.add_argument("--learning-rate", type=float, default=5e-5)
    options = parser.parse_args()
    folder = Path(options.model)
    if not folder.is_dir():
        folder = Path(snapshot_download(options.model, allow_patterns=["*.json", "*.safetensors"]))
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    data = split(np.array(tokenizer.encode(options.text.read_text(encoding="utf-8")).ids), options)

    bf16 = finetune(load(folder), *data, options.learning_rate)
    model = load(folder)
    paths = terj.nnx.convert(model, ter.QuantizerSet.create(options.mode))  # the one line
    print(f"Converted {len(paths)} layers.", flush=True)
    fp8 = finetune(model, *data, options.learning_rate)

    steps = (f"step {index + 1}" for index in range(len(data[0])))
    print(f"{'loss':16}{'bf16':>8}{options.mode:>10}")
    for row, a, b in zip(("held out, before", *steps, "held out, after"), bf16, fp8, strict=True):
        print(f"{row:16}{a:8.4f}{b:10.4f}{b / a - 1:+9.2%}")


if __name__ == "__main__":
    main()
