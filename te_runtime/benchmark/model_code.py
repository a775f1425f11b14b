"""The products of any model that transformers has, from a forward pass on the meta device."""

import inspect
import json
import os
import re
import tempfile
import warnings
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from fnmatch import fnmatchcase
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import torch
import transformers
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.weak import WeakIdKeyDictionary

from te_runtime.benchmark.layer import Layer, share
from te_runtime.benchmark.model_families import NeedsCodeError
from te_runtime.benchmark.recording.pytorch import Dispatched, operands_of
from te_runtime.benchmark.row import reason
from te_runtime.core.layout import ceil_div

_TOKENS = 7  # a prime, so that rows which do not grow with the tokens show
_HEADS = ("CAUSAL_LM", "IMAGE_TEXT_TO_TEXT", "SEQ_TO_SEQ_CAUSAL_LM", "MASKED_LM")
_INDEXING = (torch.ops.aten.index, torch.ops.aten.index_put, torch.ops.aten.index_put_)
_NOT_READ = ("auto_map", "quantization_config", "attn_implementation", "experts_implementation")


def layers_of(settings: dict[str, Any], ranks: int) -> list[Layer]:
    """The products with a weight, by module. Raises NeedsCodeError if the code does not tell."""
    kind = settings["model_type"]
    if not isinstance(kind, str) or kind not in transformers.CONFIG_MAPPING:
        version = transformers.__version__
        raise NeedsCodeError(f"transformers {version} has no code for {kind!r:.60}")
    try:
        with _quiet_and_local():
            model = _built(settings)
            layers = _Weights(model).layers()
    except NeedsCodeError:
        raise
    except Exception as error:  # any model's code may raise anything
        raise NeedsCodeError(f"{kind!r} does not run without data ({reason(error)})") from None
    return layers if ranks == 1 else list(_sharded(model, layers, ranks))


@contextmanager
def _quiet_and_local() -> Iterator[None]:
    """Some models would fetch kernels from the hub, and say that they are slow without."""
    verbosity = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()
    try:
        with (
            mock.patch.dict(os.environ, USE_HUB_KERNELS="NO"),
            mock.patch("huggingface_hub.constants.HF_HUB_OFFLINE", True),
            warnings.catch_warnings(),
        ):
            warnings.simplefilter("ignore")
            yield
    finally:
        transformers.logging.set_verbosity(verbosity)


def _built(settings: dict[str, Any]) -> Any:
    kept = {key: value for key, value in settings.items() if key.lstrip("_") not in _NOT_READ}
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(kept))
        local = {"trust_remote_code": False, "local_files_only": True}
        config = transformers.AutoConfig.from_pretrained(folder, **local)
    mappings = [getattr(transformers, f"MODEL_FOR_{head}_MAPPING") for head in _HEADS]
    if config.is_encoder_decoder:
        mappings = [*mappings[2:], mappings[1]]  # its causal model is the decoder alone
    elif type(text := config.get_text_config()) in mappings[0]:
        config = text  # a multimodal model's other towers are left out
    offered = [it[type(config)] for it in mappings if type(config) in it]
    if not offered:
        raise NeedsCodeError(f"{config.model_type!r} is no language model")
    named = [it for it in offered if it.__name__ in (settings.get("architectures") or ())]
    eager = {"attn_implementation": "eager", "experts_implementation": "eager"}
    with torch.device("meta"):
        model = (named or offered)[0]._from_config(config, **eager)
    return model.to("meta").eval()  # torch.FloatTensor ignores the default device


class _Weights(Dispatched):
    """Finds the products of an activation with a parameter, or with a view or cast of one."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self._model, self._found = model, Counter[Layer]()
        self._fixed = WeakIdKeyDictionary(dict.fromkeys(model.parameters()))
        self._inside: list[tuple[str, int | None, int]] = []  # a name, experts, and top_k
        for name, module in model.named_modules():
            kind = re.sub(r"(?<=\.)\d+(?=\.|$)", "*", name)
            module.register_forward_pre_hook(partial(self._enter, kind), with_kwargs=True)
            module.register_forward_hook(self._leave)

    def layers(self) -> list[Layer]:
        ids = torch.zeros(1, _TOKENS, dtype=torch.long)
        decoder = {"decoder_input_ids": ids} if self._model.config.is_encoder_decoder else {}
        with torch.no_grad(), self:
            self._model(input_ids=ids, **decoder)
        return [layer._replace(count=number) for layer, number in self._found.items()]

    def _enter(self, name: str, module: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """Experts run as if every token chose only the first, which needs no data."""
        outer = self._inside[-1] if self._inside else ("", None, 1)
        chooses = hasattr(module, "num_experts") and len(args) + len(kwargs) == 3
        given = inspect.signature(module.forward).bind(*args, **kwargs).args if chooses else ()
        if outer[1] or len(given) != 3 or getattr(given[1], "dtype", None) is not torch.long:
            self._inside.append(outer if outer[1] else (name, None, 1))
            return None
        x, experts, weights = given
        tokens, top_k = experts.flatten(0, -2).shape
        self._inside.append((name, module.num_experts, top_k))
        return (x, torch.zeros(tokens, 1, dtype=torch.long), weights), {}

    def _leave(self, *_: Any) -> None:
        self._inside.pop()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        """The tokens are real, so that code may branch on them, until they meet a weight."""
        meets = any(x.is_meta for x in tree_leaves(args) if torch.is_tensor(x))
        if meets and func.overloadpacket not in _INDEXING:
            args = tree_map_only(torch.Tensor, lambda x: x if x.is_meta else x.to("meta"), args)
        return super().__torch_dispatch__(func, types, args, kwargs)

    def ran(self, name: str, args: Any, kwargs: dict[str, Any], result: Any) -> None:
        tensors = [x for x in tree_leaves(args) if isinstance(x, torch.Tensor)]
        picks = name == "index" and not any(x.is_meta for x in tensors[1:])  # one expert's weights
        if tensors and all(x in self._fixed for x in tensors[: 1 if picks else None]):
            self._fixed.update((x, None) for x in tree_leaves(result) if torch.is_tensor(x))
        elif (pair := operands_of(name, args)) and any(x in self._fixed for x in pair):
            x, weight = pair if pair[1] in self._fixed else (pair[1].mT, pair[0].mT)
            self._add(x, weight)

    def _add(self, x: Any, weight: Any) -> None:
        name, experts, top_k = self._inside[-1]
        (k, n), rows, batch = weight.shape[-2:], x.shape[-2], len(x) if x.ndim == 3 else 1
        if batch > 1 and weight.stride(0) == 0:  # one matrix for all
            rows, batch = rows * batch, 1
        if rows % _TOKENS:
            raise NeedsCodeError(f"the rows of its {name} are no multiple of the tokens")
        if experts and batch > 1:
            raise NeedsCodeError(f"its {name} has batches within each expert")
        per_token = rows // _TOKENS * top_k
        self._found[Layer(name, n, k, experts, per_token, batch=batch if batch > 1 else None)] += 1


def _sharded(model: Any, layers: list[Layer], ranks: int) -> Iterator[Layer]:
    """By the model's own tensor-parallel plan. Each rank has a slice of every expert."""
    plan, config = model.tp_plan or {}, model.config.get_text_config()
    styles = [next((s for p, s in plan.items() if fnmatchcase(it.name, p)), "") for it in layers]
    if not any("rowwise" in style for style in styles):
        raise NeedsCodeError(f"{model.config.model_type!r} has no tensor-parallel plan")
    for key in ("num_attention_heads", "num_key_value_heads"):
        heads = getattr(config, key, None)
        share(heads if isinstance(heads, int) else 0, ranks, f"{key}, which is {heads}")
    for layer, style in zip(layers, styles, strict=True):
        if layer.experts:
            style = _expert_style(layer, [it for it in layers if it.name == layer.name])
        if layer.name.endswith("lm_head"):
            yield layer._replace(n=ceil_div(layer.n, ranks))
        elif "colwise" in style:
            yield layer._replace(n=share(layer.n, ranks, f"the {layer.n} columns of {layer.name}"))
        elif "rowwise" in style:
            yield layer._replace(k=share(layer.k, ranks, f"the {layer.k} inputs of {layer.name}"))
        else:
            yield layer


def _expert_style(layer: Layer, siblings: list[Layer]) -> str:
    """`siblings` are its module's products, as they ran. The last leads back to the features."""
    if len(siblings) == 1:
        raise NeedsCodeError(f"the products of its {layer.name} are too alike to shard")
    return "rowwise" if layer == siblings[-1] or layer.k != siblings[0].k else "colwise"
