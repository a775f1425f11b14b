"""Flax NNX layers that train in FP8, and the conversion of a model to them."""

from te_runtime.jax.nnx.convert import convert
from te_runtime.jax.nnx.experts import Experts
from te_runtime.jax.nnx.freeze import freeze
from te_runtime.jax.nnx.layers import LayerNormLinear, LayerNormMLP, Linear
from te_runtime.jax.nnx.moe import MoE, SelectionBias
from te_runtime.jax.nnx.prequantized import prequantize
from te_runtime.jax.nnx.state import DIFFERENTIABLE, Frozen, QuantizerState

__all__ = [
    "DIFFERENTIABLE",
    "Experts",
    "Frozen",
    "LayerNormLinear",
    "LayerNormMLP",
    "Linear",
    "MoE",
    "QuantizerState",
    "SelectionBias",
    "convert",
    "freeze",
    "prequantize",
]
