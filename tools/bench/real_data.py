"""Fetch GPT-2 into a folder, with its gradients on four short texts: the benchmarks' real input."""

import sys
from pathlib import Path

from safetensors.torch import save_file
from transformers import AutoModelForCausalLM, AutoTokenizer

MODEL = "openai-community/gpt2"
TEXTS = [
    "The ferry left the harbour an hour late, and by noon the fog had hidden both shores.",
    "To make the dough, rub cold butter into the flour until it looks like coarse sand.",
    "A process that maps a shared file sees each store as soon as the other core has made it.",
    "Prices rose for a third month in a row, although wages in most trades stayed flat.",
]


def main(folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    model = AutoModelForCausalLM.from_pretrained(MODEL).eval()
    for index, text in enumerate(TEXTS):
        tokens = tokenizer(text, return_tensors="pt").input_ids
        model.zero_grad()
        model(tokens, labels=tokens).loss.backward()
        gradients = {name: p.grad.contiguous() for name, p in model.named_parameters()}
        save_file(gradients, folder / f"g{index}.safetensors")
    weights = {name: p.detach().contiguous() for name, p in model.named_parameters()}
    save_file(weights, folder / "gpt2.safetensors")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
