"""Opening a stored entry, and loading and saving files, beside safetensors and NumPy."""

import os
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import torch
from harness import compare, wanted
from safetensors import numpy as safetensors_numpy
from safetensors import safe_open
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


def save_new(save, path):
    path.unlink(missing_ok=True)
    save(path)


def save_and_sync(tensors, path):
    save_file(tensors, path)
    with path.open("rb") as file:
        os.fsync(file.fileno())


def file_cases(folder, name, tensors, extension):
    ours, theirs = folder / f"ours.{extension}", folder / "theirs.safetensors"
    save_file(tensors, theirs)
    shmbuf.save(ours, tensors)
    compare(
        f"file/save/{extension}/{name}",
        lambda: save_new(lambda path: shmbuf.save(path, tensors), ours),
        "safetensors",
        lambda: save_new(lambda path: save_file(tensors, path), theirs),
    )
    compare(
        f"file/replace/{extension}/{name}",
        lambda: shmbuf.save(ours, tensors),
        "safetensors and fsync",
        lambda: save_and_sync(tensors, theirs),
    )
    compare(
        f"file/load/{extension}/{name}",
        lambda: shmbuf.load(ours),
        "safetensors.numpy",
        lambda: safetensors_numpy.load_file(theirs),
    )
    compare(
        f"file/map-and-read/{extension}/{name}",
        lambda: read_every_page(shmbuf.load(ours, mmap=True)),
        "safetensors.torch",
        lambda: read_every_page(load_file(theirs)),
    )


def npy_case(folder, name, size):
    path = folder / f"{name}.npy"
    np.save(path, np.ones(size, np.uint8))
    compare(f"file/load/npy/{name}", lambda: shmbuf.load(path), "numpy.load", lambda: np.load(path))


def read_one(path, name):
    with safe_open(path, "np") as file:
        return file.get_tensor(name)


def one_tensor_cases(folder, name, count, size):
    cases = {e: f"file/load-one/{e}/{name}" for e in ["safetensors", "shmbuf"]}
    if not any(map(wanted, cases.values())):
        return
    tensors = {f"layers.{i}.weight": torch.randn(size // 4) for i in range(count)}
    one, theirs = f"layers.{count // 2}.weight", folder / "one.safetensors"
    save_file(tensors, theirs)
    shmbuf.save(folder / "one.shmbuf", tensors)
    for extension, case in cases.items():
        compare(
            case,
            partial(shmbuf.load, folder / f"one.{extension}", names=[one]),
            "safe_open",
            lambda: read_one(theirs, one),
        )


def reordered_npy_cases(folder, name, make):
    cases = [f"file/{verb}/npy/{name}" for verb in ["load", "save"]]
    if not any(map(wanted, cases)):
        return
    array, path = make(np.ones((4000, 4000), np.float32)), folder / "reordered.npy"
    np.save(path, array)
    compare(cases[0], lambda: shmbuf.load(path), "numpy.load", lambda: np.load(path))
    compare(
        cases[1],
        lambda: save_new(lambda path: shmbuf.save(path, array), path),
        "numpy.save",
        lambda: save_new(lambda path: np.save(path, array), path),
    )


def main():
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
        store_cases(Path(folder))
    with tempfile.TemporaryDirectory() as folder:
        models = {
            "128MiB": weights(128 * MIB),
            "2000-small": {f"w{i}": torch.randn(256) for i in range(2000)},
        }
        for name, tensors in models.items():
            for extension in ["safetensors", "shmbuf"]:
                file_cases(Path(folder), name, tensors, extension)
        npy_case(Path(folder), "4KiB", PAGE)
        npy_case(Path(folder), "128MiB", 128 * MIB)
        reordered_npy_cases(Path(folder), "fortran", np.asfortranarray)
        reordered_npy_cases(Path(folder), "big-endian", lambda array: array.astype(">f4"))
        one_tensor_cases(Path(folder), "of-256MiB", 64, 4 * MIB)
        one_tensor_cases(Path(folder), "of-3000", 3000, 16 << 10)


if __name__ == "__main__":
    main()
