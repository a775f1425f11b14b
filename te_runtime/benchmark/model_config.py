"""The products of a transformer's forward pass on one rank, from its Hugging Face config.json."""

import importlib.util
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from te_runtime.benchmark.files import INPUT_BYTES, parse_json, read_text
from te_runtime.benchmark.layer import Layer, share
from te_runtime.benchmark.model_families import (
    FAMILIES,
    NeedsCodeError,
    kind_of,
    require_usual_layers,
    unstated,
)
from te_runtime.benchmark.workload import MOST_GROUPS, Workload, count
from te_runtime.core.layout import ceil_div

_HIDDEN = ("hidden_size", "n_embd", "d_model")
_HEADS = ("num_attention_heads", "n_head", "n_heads", "num_heads")
_KV_HEADS = ("num_key_value_heads", "num_kv_heads", "n_head_kv", "multi_query_group_num")
_HEAD_SIZE = ("head_dim", "kv_channels", "d_kv")
_WIDTH = ("intermediate_size", "ffn_hidden_size", "ffn_dim", "n_inner", "d_ff")
_EXPERTS = ("num_local_experts", "n_routed_experts", "num_experts", "moe_num_experts")
_SHARED = ("n_shared_experts", "num_shared_experts", "moe_num_shared_experts")
_TOP_K = ("num_experts_per_tok", "experts_per_token", "moe_topk", "moe_k", "top_k_experts")
_ACTIVATION = ("mlp_hidden_act", "hidden_act", "hidden_activation", "activation_function")
_DEPTH = ("num_hidden_layers", "n_layer", "n_layers", "num_layers")
_FIRST_SPARSE = ("first_k_dense_replace", "moe_layer_start_index")
_SPARSE_STEP = ("decoder_sparse_step", "interleave_moe_layer_step", "moe_layer_interval")
_MOST_LAYERS = 10_000
_NESTED = ("text_config", "llm_config", "language_config")
_FOURFOLD = ("gpt2", "gptj", "gpt_bigcode", "bloom", "falcon")  # whose MLP is 4x by default
_MULTI_QUERY = ("falcon", "gpt_bigcode")  # by default
_CROSS_ATTENTION = ("is_encoder_decoder", "add_cross_attention", "cross_attention_layers")


def read_model(path: Path, tokens: list[int], ranks: int, expert_ranks: int = 1) -> list[Workload]:
    """`path` is the file, or the folder that holds it."""
    path = path / "config.json" if path.is_dir() else path
    if not path.exists():
        raise FileNotFoundError(f"{path} does not exist; a model is a local config.json")
    config = parse_json(read_text(path, INPUT_BYTES), path)
    if not isinstance(config, dict):
        raise ValueError(f"{path} holds no JSON object, so it is not a model's config")
    try:
        layers = _layers(config, ranks)
        if expert_ranks > 1 and not any(layer.experts for layer in layers):
            raise ValueError("the model has no experts, so it takes no expert-parallel size")
        return [layer.workload(rows, expert_ranks) for rows in tokens for layer in layers]
    except (TypeError, ValueError) as error:
        raise ValueError(f"{path}: {error}") from None


def _layers(config: dict[str, Any], ranks: int) -> list[Layer]:
    """From the config where its family is known, and otherwise from the model's own code."""
    inside = (config[key] for key in _NESTED if isinstance(config.get(key), dict))
    nested: dict[str, Any] = next(inside, {})
    try:
        outer, inner = kind_of(config), kind_of(nested)
        return list(_Model(config | nested, inner or outer, ranks).layers())
    except NeedsCodeError as error:
        why = str(error)
    if not (kind := config.get("model_type")):
        raise ValueError(f"{why}; complete the config, or give the shapes in a CSV")
    if not all(map(importlib.util.find_spec, ("torch", "transformers"))):
        raise ValueError(
            f"{why}. To read {kind!r:.60} from its own code, install te_runtime with its "
            "transformers extra; or give the shapes in a CSV"
        )
    from te_runtime.benchmark.model_code import layers_of

    try:
        return layers_of(config, ranks)
    except NeedsCodeError as error:
        raise ValueError(f"{why}, and {error}; give the shapes in a CSV") from None


class _Model:
    """Sharded as Megatron does: projections into a block by columns, and out of it by rows."""

    def __init__(self, config: dict[str, Any], kind: str, ranks: int) -> None:
        self._config, self._kind, self._ranks = config, kind, ranks
        self._family = family = FAMILIES[kind]
        self._hidden = self._required(*_HIDDEN)
        require_usual_layers(config, self._hidden)
        needed = [_HEAD_SIZE] * family.head_size + [_KV_HEADS] * family.kv_heads
        needed += [_EXPERTS] * family.experts
        missing = [keys[0] for keys in needed if all(config.get(key) is None for key in keys)]
        if missing := missing + unstated(config, kind):
            raise NeedsCodeError(f"{missing[0]} is missing, and {kind} does not derive it")

    def _optional(self, *keys: str) -> int:
        """The first of them that is set, or 0."""
        return next((count(self._config[key], key) for key in keys if self._config.get(key)), 0)

    def _required(self, *keys: str) -> int:
        if value := self._optional(*keys):
            return value
        raise NeedsCodeError(f"{keys[0]} is missing or 0")

    def _share(self, total: int, what: str) -> int:
        return share(total, self._ranks, what)

    def layers(self) -> Iterator[Layer]:
        heads = self._required(*_HEADS)
        own = self._share(heads, f"the {heads} attention heads")
        latent, experts = self._optional("kv_lora_rank"), self._optional(*_EXPERTS)
        depth, crossed = self._depths()
        sparse = self._sparse_layers(depth or _MOST_LAYERS) if experts > 1 else 0

        def times(number: int, layers: Iterable[Layer]) -> Iterator[Layer]:
            """Without a depth, the counts are unknown."""
            return (it._replace(count=number if depth else None) for it in layers if number)

        blocks = depth or _MOST_LAYERS
        for it in self._latent_attention(own, latent) if latent else self._attention(heads, own):
            crosses = crossed * (it.name == "attention_out" or it.name.startswith("cross"))
            selves = blocks - crossed * bool(self._config.get("cross_attention_layers"))
            yield from times(selves * (not it.name.startswith("cross")) + crosses, [it])
        if sparse < blocks:
            width = self._optional("intermediate_size_mlp") or self._width
            yield from times(blocks - sparse, self._mlp("mlp", width))
        if sparse:
            experts = count(experts, "the number of experts", MOST_GROUPS)
            yield from times(sparse, self._experts(experts))
        if vocabulary := self._optional("vocab_size", "padded_vocab_size"):
            yield from times(1, [Layer("lm_head", ceil_div(vocabulary, self._ranks), self._hidden)])

    def _depths(self) -> tuple[int, int]:
        """How many blocks there are, or 0 if the config does not say; and how many cross-attend."""
        depth = self._optional(*_DEPTH) or len(self._config.get("mlp_layer_types") or ())
        depth = depth and count(depth, "the number of layers", _MOST_LAYERS)
        if self._config.get("is_encoder_decoder"):
            decoder = self._optional("num_decoder_layers") or depth
            return depth and depth + decoder, decoder or 1
        listed = len(self._config.get("cross_attention_layers") or ())
        return depth, listed or (depth or 1) * bool(self._config.get("add_cross_attention"))

    def _sparse_layers(self, depth: int) -> int:
        """How many blocks have experts in place of the MLP."""
        if kinds := self._config.get("mlp_layer_types"):
            return sum(kind != "dense" for kind in kinds)
        if (listed := self._config.get("moe_layers")) is not None:
            return len(listed)
        last = self._config.get("moe_layer_end_index", -1)
        step = self._optional(*_SPARSE_STEP, "expert_layer_period") or 1
        blocks = range(
            self._optional(*_FIRST_SPARSE), depth if last == -1 else min(last + 1, depth)
        )
        dense = self._config.get("mlp_only_layers") or ()
        return sum((index + 1) % step == 0 and index not in dense for index in blocks)

    def _attention(self, heads: int, own: int) -> Iterator[Layer]:
        size = self._optional(*_HEAD_SIZE)
        if not size and self._hidden % heads:
            raise ValueError(f"{heads} heads do not divide a width of {self._hidden}; add head_dim")
        size = size or self._hidden // heads
        shared = self._key_value_heads(heads)
        replicated = self._ranks % shared == 0  # each rank then holds one
        own_shared = 1 if replicated else self._share(shared, f"the {shared} key-value heads")
        yield Layer("qkv", (own + 2 * own_shared) * size, self._hidden)
        yield Layer("attention_out", self._hidden, own * size)
        if any(map(self._config.get, _CROSS_ATTENTION)):
            yield Layer("cross_q", own * size, self._hidden)
            yield Layer("cross_kv", 2 * own_shared * size, self._hidden)

    def _key_value_heads(self, heads: int) -> int:
        single = self._config.get("multi_query", self._kind in _MULTI_QUERY)
        decides = single or self._kind in _MULTI_QUERY
        if decides and not self._config.get("new_decoder_architecture"):
            return 1 if single else heads
        if self._config.get("multi_query_attention") is False:
            return heads
        return self._optional(*_KV_HEADS) or heads

    def _latent_attention(self, own: int, latent: int) -> Iterator[Layer]:
        plain, rotary, value = map(
            self._required, ("qk_nope_head_dim", "qk_rope_head_dim", "v_head_dim")
        )
        if rank := self._optional("q_lora_rank"):
            yield Layer("q_down", rank, self._hidden)
        yield Layer("q_up" if rank else "q", own * (plain + rotary), rank or self._hidden)
        yield Layer("kv_down", latent + rotary, self._hidden)
        yield Layer("kv_up", own * (plain + value), latent)
        yield Layer("attention_out", self._hidden, own * value)

    @property
    def _width(self) -> int:
        if self._kind in _FOURFOLD:
            return self._optional(*_WIDTH) or 4 * self._hidden
        return self._required(*_WIDTH) // (2 if self._kind == "qwen" else 1)  # it counts the gate

    @property
    def _is_gated(self) -> bool:
        """Where the family does not say, SiLU comes with a gate, and else RMSNorm does."""
        if self._family.gated is not None:
            return self._family.gated
        if self._config.get("is_gated_act"):
            return True
        keys = (*_ACTIVATION, "feed_forward_proj")
        names = [str(self._config[key]).lower() for key in keys if self._config.get(key)]
        if not names:
            return "rms_norm_eps" in self._config
        return any(word in names[0] for word in ("silu", "swish", "glu", "gated"))

    def _mlp(
        self, name: str, width: int, experts: int | None = None, top_k: int = 1
    ) -> Iterator[Layer]:
        own = self._share(width, f"the {name} width of {width}")
        up, matrices = ("gate_up", 2) if self._is_gated else ("up", 1)
        yield Layer(f"{name}_{up}", matrices * own, self._hidden, experts, top_k)
        yield Layer(f"{name}_down", self._hidden, own, experts, top_k)

    def _experts(self, experts: int) -> Iterator[Layer]:
        width = self._optional("moe_intermediate_size") or self._width
        top_k = count(self._required(*_TOP_K), _TOP_K[0], experts)
        yield Layer("router", experts, self._hidden)
        yield from self._mlp("experts", width, experts, top_k)
        copies = self._optional(*_SHARED) or self._kind.startswith("llama4")
        shared = self._optional("shared_expert_intermediate_size", "shared_intermediate_size")
        if shared or copies:
            yield from self._mlp("shared", shared or copies * width)
