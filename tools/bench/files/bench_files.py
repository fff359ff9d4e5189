"""Opening a stored entry, and loading and saving files, beside the safetensors package."""

import os
import tempfile
from pathlib import Path

import torch
from harness import compare, wanted
from safetensors.torch import load_file, save_file

import shmbuf

MIB = 1 << 20
PAGE = 4096
TENSORS = 16


def weights(size):
    values = torch.randn(size // TENSORS // 4)
    return {f"w{index}": values.clone() for index in range(TENSORS)}


def read_every_page(tensors):
    for tensor in tensors.values():
        torch.from_dlpack(tensor)[:: PAGE // 4].sum()


def store_cases(folder):
    cases = ["store/open/1GiB", "store/open-and-read/1GiB", "store/put/1GiB"]
    if not any(map(wanted, cases)):
        return
    os.environ["SHMBUF_DIR"] = str(folder)
    model, path = weights(1024 * MIB), folder / "model.safetensors"
    shmbuf.put("small", weights(MIB))
    shmbuf.put("large", model)
    compare(cases[0], lambda: shmbuf.open("large"), "1 MiB", lambda: shmbuf.open("small"))
    save_file(model, path)
    compare(
        cases[1],
        lambda: read_every_page(shmbuf.open("large")),
        "safetensors, also in memory",
        lambda: read_every_page(load_file(path)),
    )
    compare(
        cases[2],
        lambda: shmbuf.put("large", model),
        "safetensors, also in memory",
        lambda: save_file(model, path),
    )


def file_cases(folder, name, tensors):
    path = folder / "theirs.safetensors"
    save_file(tensors, path)
    for extension in ["safetensors", "shmbuf"]:
        ours = folder / f"ours.{extension}"
        shmbuf.save(ours, tensors)
        compare(
            f"file/save/{extension}/{name}",
            lambda ours=ours: shmbuf.save(ours, tensors),
            "safetensors",
            lambda: save_file(tensors, path),
        )
        compare(
            f"file/load-and-read/{extension}/{name}",
            lambda ours=ours: read_every_page(shmbuf.load(ours)),
            "safetensors",
            lambda: read_every_page(load_file(path)),
        )


def main():
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
        store_cases(Path(folder))
    with tempfile.TemporaryDirectory() as folder:
        file_cases(Path(folder), "128MiB", weights(128 * MIB))
        file_cases(Path(folder), "2000-small", {f"w{i}": torch.randn(256) for i in range(2000)})


if __name__ == "__main__":
    main()
