"""Fine-tune a language model of transformers in BF16 and in FP8, and print both losses.

One line makes the difference. The model comes by its name on the Hugging Face hub or from its
folder. It needs `pip install "te-runtime[torch]" transformers`.
"""

import argparse
from collections.abc import Sequence
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import te_runtime as ter
import te_runtime.torch as tert

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def loss_of(model: torch.nn.Module, tokens: torch.Tensor) -> torch.Tensor:
    with torch.autocast(DEVICE, torch.bfloat16):
        return model(input_ids=tokens, labels=tokens, use_cache=False).loss


def fine_tune(
    options: argparse.Namespace, recipe: str, training: torch.Tensor, held_out: torch.Tensor
) -> tuple[float, float]:
    """The held-out loss before and after."""
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32).to(DEVICE)
    if recipe != "bf16":
        quantizers = ter.QuantizerSet.create(recipe)
        tert.convert(model, quantizers, filter=lambda name, _: name != "lm_head")

    with torch.no_grad():
        before = loss_of(model, held_out).item()
    optimizer = torch.optim.AdamW(model.parameters(), options.learning_rate)
    model.train()
    for step in range(options.steps):
        rows = torch.arange(step * options.batch, (step + 1) * options.batch) % len(training)
        loss = loss_of(model, training[rows])
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        print(f"{recipe} step {step + 1}: loss {loss.item():.4f}", flush=True)
    with torch.no_grad():
        return before, loss_of(model.eval(), held_out).item()


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--recipe", default="current", choices=[it.value for it in ter.ScalingMode])
    parser.add_argument("--text", type=Path, default=Path(__file__).with_name("sample.txt"))
    parser.add_argument("--steps", type=int, default=6)
    parser.add_argument("--batch", type=int, default=2)
    parser.add_argument("--length", type=int, default=64, help="tokens in a sequence")
    # In a few much smaller steps, most weights would round back to the BF16 that they came as.
    parser.add_argument("--learning-rate", type=float, default=3e-4)
    options = parser.parse_args(arguments)

    tokenizer = AutoTokenizer.from_pretrained(options.model)
    tokens = torch.tensor(tokenizer(options.text.read_text(encoding="utf-8")).input_ids)
    if len(tokens) < 4 * options.length:
        parser.error(f"the text has {len(tokens)} tokens, and needs four times --length")
    rows = tokens.unfold(0, options.length, options.length).to(DEVICE)
    held = min(len(rows) // 4, 16)
    results = [
        fine_tune(options, it, rows[:-held], rows[-held:]) for it in ("bf16", options.recipe)
    ]

    print(f"\nheld-out loss {'bf16':>8} {options.recipe:>9}")
    for when, bf16, ours in zip(("before", "after"), *results, strict=True):
        print(f"{when:13} {bf16:8.4f} {ours:9.4f}  {ours / bf16 - 1:+.2%}")


if __name__ == "__main__":
    main()
