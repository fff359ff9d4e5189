"""Make the benchmarks' real input: GPT-2, its gradients, a step of fine-tuning, and tokens."""

import sys
from pathlib import Path
from pydoc_data.topics import topics

import torch
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM, AutoTokenizer

MODEL = "openai-community/gpt2"
TEXTS = [
    "The ferry left the harbour an hour late, and by noon the fog had hidden both shores.",
    "To make the dough, rub cold butter into the flour until it looks like coarse sand.",
    "A process that maps a shared file sees each store as soon as the other core has made it.",
    "Prices rose for a third month in a row, although wages in most trades stayed flat.",
]
LEARNING_RATE = 5e-6


def save_step(folder: Path, model, tokenizer) -> None:
    """AdamW on float32 weights, a step for each text; the bfloat16 weights around the last."""
    optimizer = torch.optim.AdamW(model.parameters(), lr=LEARNING_RATE, fused=True)
    for text, name in zip(TEXTS, [None, None, "before", "after"], strict=True):
        tokens = tokenizer(text, return_tensors="pt").input_ids
        model.zero_grad()
        model(tokens, labels=tokens).loss.backward()
        optimizer.step()
        if name:
            weights = {key: p.detach().bfloat16() for key, p in model.named_parameters()}
            save_file(weights, folder / f"step_{name}.safetensors")


def save_tokens(folder: Path, tokenizer) -> None:
    """The paragraphs of Python's reference manual, end to end, and the length of each."""
    paragraphs = [part for topic in topics.values() for part in topic.split("\n\n") if part]
    rows = tokenizer(paragraphs, truncation=True).input_ids
    tokens = torch.tensor([token for row in rows for token in row])
    lengths = torch.tensor([len(row) for row in rows])
    save_file({"tokens": tokens, "lengths": lengths}, folder / "tokens.safetensors")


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
    save_tokens(folder, tokenizer)
    save_step(folder, model, tokenizer)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
