import argparse
import importlib
import os
import sys
import tempfile

SECTIONS = {
    "dense": ("dense", "suite"),
    "gelu": ("dense", "gelu"),
    "swiglu": ("epilogues", "swiglu"),
    "residual": ("epilogues", "residual"),
    "quantize": ("dense", "quantize"),
    "kernels": ("kernels", "bandwidth"),
    "mlp": ("layers", "mlp"),
    "torch-mlp": ("torch_layers", "swiglu"),
    "layers": ("layers", "dense"),
    "convert-flax": ("flax_models", "converted"),
    "host": ("overhead", "host"),
    "chain": ("overhead", "chain"),
    "grouped": ("grouped", "suite"),
    "grouped-jax": ("layers", "ragged_dot"),
    "grouped-fp8": ("grouped", "fp8"),
    "experts": ("layers", "experts"),
    "moe-forward": ("moe", "forward"),
    "moe-step": ("moe", "step"),
    "moe-few": ("moe", "few_tokens"),
    "moe-mxfp4": ("moe", "mxfp4"),
    "weights": ("weights", "few_rows"),
    "weights-rows": ("weights", "any_rows"),
    "weights-memory": ("weights", "memory"),
    "collective": ("collective", "suite"),
}


def main() -> None:
    parser = argparse.ArgumentParser(prog="scripts/compare", description="Needs PyTorch and a GPU.")
    parser.add_argument("sections", nargs="*", help=f"any of {', '.join(SECTIONS)}; all by default")
    sections = parser.parse_args().sections or list(SECTIONS)
    if unknown := set(sections) - set(SECTIONS):
        parser.error(f"unknown sections: {', '.join(sorted(unknown))}")
    try:
        import torch
    except ImportError:
        sys.exit("scripts/compare needs PyTorch; install it first")
    if not torch.cuda.is_available():
        sys.exit("scripts/compare needs a GPU, and PyTorch sees none")
    from te_bindings import cublaslt

    print(
        torch.cuda.get_device_name(), "PyTorch", torch.__version__, "cuBLASLt", cublaslt.version()
    )
    with tempfile.TemporaryDirectory() as cache:  # so that "untuned" and "first call" are true
        os.environ["TE_RUNTIME_CACHE"] = cache
        for name in sections:
            module, function = SECTIONS[name]
            print(f"\n== {name}")
            getattr(importlib.import_module(f"peers.{module}"), function)()
            torch.cuda.empty_cache()


main()
