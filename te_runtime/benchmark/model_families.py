"""The architectures whose products follow from their config.json, by its model_type."""

import re
from collections.abc import Mapping
from typing import Any, NamedTuple


class Family(NamedTuple):
    gated: bool | None  # whether its MLPs have a gate; None if the config tells
    # The sizes that it must state, because its code has a default of its own for them.
    kv_heads: bool = False
    head_size: bool = False
    experts: bool = False


_MEMBERS = {
    Family(gated=None): "mt5 t5 umt5",
    Family(gated=False): """apertus apertus1p5_text arcee bert bert-generation big_bird biogpt bloom
        camembert codegen data2vec-text deberta deberta-v2 electra ernie esm falcon git gpt-sw3 gpt2
        gpt_bigcode gpt_neox gptj ibert jais2 layoutlm megatron-bert mpnet mra nanochat nemotron opt
        persimmon phi roberta roberta-prelayernorm roformer tapas vit xlm-roberta xlm-roberta-xl
        yoso""",
    Family(gated=False, kv_heads=True): "starcoder2",
    Family(gated=True): """baichuan chatglm cohere cohere2 diffllama esmc eurobert exaone granite
        hunyuan_v1_dense hyperclovax internlm internlm2 llama minicpm minicpm3 modernbert
        modernbert-decoder nomic_bert olmo olmo2 olmo3 phi3 qwen ultrabert yi youtu""",
    Family(gated=True, kv_heads=True): """bitnet emu3_text_model exaone4 glm4v_text granite_swa
        ministral mistral mllama_text_model phi4_multimodal qwen2 qwen2_5_vl qwen2_5_vl_text
        qwen2_vl qwen2_vl_text smollm3 stablelm""",
    Family(gated=True, kv_heads=True, head_size=True): """cwm ernie4_5 gemma gemma2 gemma3_text
        glm glm4 helium internlm3 iquestcoder ministral3 qwen3 qwen3_vl_text seed_oss vaultgemma""",
    Family(gated=True, experts=True): """aria_text axk1 deepseek deepseek_v2 deepseek_v3 flex_olmo
        glm4_moe_lite granitemoe granitemoe_swa granitemoeshared kimi_k2 olmoe sarvam_mla""",
    Family(gated=True, head_size=True, experts=True): "cohere2_moe",
    Family(gated=True, kv_heads=True, experts=True): """dots1 ernie4_5_moe exaone_moe glm4_moe
        glm4v_moe_text mixtral phimoe qwen2_moe qwen3_moe qwen3_vl_moe_text""",
    Family(gated=True, kv_heads=True, head_size=True, experts=True): """flint gpt_oss hy_v3
        kolibri1 llama4_text mellum minimax_m2 param2moe sarvam_moe solar_open""",
}
FAMILIES = {kind: family for family, kinds in _MEMBERS.items() for kind in kinds.split()}
FAMILIES[""] = Family(gated=None)

_WRAPPED = {  # the multimodal models that hold each language model, unless their config names one
    "llama": """idefics3 internvl_chat janus llava llava_next llava_next_video smolvlm video_llava
        vipllava voxtral""",
    "qwen2": "got_ocr2 internvl llava_onevision ovis2 qwen2_audio",
    "mistral": "idefics2 mistral3",
    "cohere2": "aya_vision cohere2_vision",
    "deepseek_v2": "deepseek_vl_v2",
    "deepseek_v3": "kimi_k25 kimi_vl",
    "gemma": "paligemma",
}
_WRAPPERS = {outer: inner for inner, kinds in _WRAPPED.items() for outer in kinds.split()}
_WRAPPERS |= {it.partition("_text")[0]: it for it in FAMILIES if "_text" in it}

_V3 = "deepseek_v3 glm4_moe_lite kimi_k2"
_ALSO_STATED = {  # more keys that a family's code has a default for
    "kv_lora_rank": f"{_V3} axk1 deepseek_v2 minicpm3 sarvam_mla youtu",
    "q_lora_rank": f"{_V3} deepseek_v2 minicpm3",
    "moe_intermediate_size": f"""{_V3} axk1 deepseek deepseek_v2 dots1 ernie4_5_moe exaone_moe
        glm4_moe glm4v_moe_text qwen2_moe qwen3_moe qwen3_vl_moe_text""",
    "n_shared_experts": f"{_V3} deepseek_v2 glm4_moe glm4v_moe_text",
    "first_k_dense_replace": "deepseek_v3 glm4_moe glm4v_moe_text kimi_k2",
    "shared_expert_intermediate_size": "qwen2_moe",
}
_NEVER_NULL = ("kv_lora_rank", "moe_intermediate_size")

_ATTENTION = ("attention", "full_attention", "sliding_attention", "chunked_attention")
_OTHER_LAYERS = re.compile(r"mamba|ssm_|linear_|conv_|index_|zero_expert|expert_ffn_")
_EMBEDDING = ("word_embed_proj_dim", "embedding_size")


class NeedsCodeError(ValueError):
    """The products do not follow from the config alone."""


def kind_of(config: Mapping[str, Any]) -> str:
    """The language model's type, from model_type or else architectures; "" without either."""
    known = [*FAMILIES, *_WRAPPERS]
    key = "model_type" if config.get("model_type") else "architectures"
    kind = given = config.get(key) or ""
    if given and key == "architectures":  # class names, such as ["Qwen2MoeForCausalLM"]
        stem = re.sub(r"\W|(For[A-Z]|LMHead|Model).*", "", str(given)).lower()
        kind = next((it for it in known if it and re.sub("[-_]", "", it) == stem), None)
    if kind not in known:
        raise NeedsCodeError(f"{key} is {given!r:.60}, whose products are not known")
    return _WRAPPERS.get(kind, kind)


def unstated(config: Mapping[str, Any], kind: str) -> list[str]:
    keys = [key for key, kinds in _ALSO_STATED.items() if kind in kinds.split()]
    return [key for key in keys if not (config.get(key) if key in _NEVER_NULL else key in config)]


def require_usual_layers(config: Mapping[str, Any], hidden: int) -> None:
    """Refuse the options that give a model products beside attention, MLPs and experts."""
    unusual = [(key, it) for key, it in config.items() if it and _OTHER_LAYERS.match(key)]
    unusual += [(key, config[key]) for key in _EMBEDDING if config.get(key) not in (None, hidden)]
    unusual += [
        ("layer_types", it) for it in config.get("layer_types") or () if it not in _ATTENTION
    ]
    if unusual:
        key, value = unusual[0]
        raise NeedsCodeError(f"{key} has {value!r:.60}, which adds unknown products")
