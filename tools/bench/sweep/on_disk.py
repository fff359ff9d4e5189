"""The sweep's cases for files, the store and the command. They run in an empty folder."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import safetensors.numpy
import torch
from sample import Tree

import shmbuf


def save_safetensors(tree, path):
    # It would write the memory of a strided array as if that were contiguous.
    safetensors.numpy.save_file({k: np.ascontiguousarray(x) for k, x in tree.items()}, path)


def load_safetensors(path, names):
    with safetensors.safe_open(path, "numpy") as file:
        return {name: file.get_tensor(name) for name in names or file.keys()}


def to_torch(tree):
    if isinstance(tree, dict):
        return {key: to_torch(value) for key, value in tree.items()}
    if isinstance(tree, list):
        return [to_torch(value) for value in tree]
    return torch.from_numpy(tree) if isinstance(tree, np.ndarray) else tree


def save_shards(tree, path, count):
    Path(path).mkdir(exist_ok=True)
    shard_of = {name: f"{i * count // len(tree)}.safetensors" for i, name in enumerate(tree)}
    for shard in set(shard_of.values()):
        save_safetensors({k: x for k, x in tree.items() if shard_of[k] == shard}, f"{path}/{shard}")
    Path(path, "index.json").write_text(json.dumps({"weight_map": shard_of}))


def load_shards(path, names):
    shard_of, wanted = json.loads(Path(path, "index.json").read_text())["weight_map"], {}
    for name in names or shard_of:
        wanted.setdefault(shard_of[name], []).append(name)
    return [load_safetensors(f"{path}/{shard}", some) for shard, some in wanted.items()]


def removing(path, write):
    """So that each call writes a new file."""
    return lambda: (write(), shutil.rmtree(path) if os.path.isdir(path) else os.remove(path))


def files(rng):
    form = rng.choice(["npy", "safetensors", "shmbuf", "nested", "shards"])
    call = rng.choices(["save", "replace", "load", "names"], [6, 1, 6, 4])[0]
    call = "load" if call == "names" and form in ("npy", "nested") else call
    count = {"npy": 1, "shards": rng.randint(8, 200)}.get(form)
    tree, shards = Tree(rng, form == "nested", count=count), rng.randint(2, 8)
    yield f"{call}-{form}-{tree}"
    data = tree.make()
    names = list(data)[::7] if call == "names" else None
    path, options = f"ours.{form.replace('nested', 'shmbuf')}", {}
    peers = {"safetensors": (lambda p: save_safetensors(data, p), load_safetensors)}
    if form == "npy":
        (data,) = data.values()
        peers = {"NumPy": (lambda p: np.save(p, data), lambda p, _: np.load(p))}
    elif form == "nested":
        tensors = to_torch(data)
        peers = {"PyTorch": (lambda p: torch.save(tensors, p), lambda p, _: torch.load(p))}
    elif form == "shards":
        path, options = "ours/", {"shard_size": tree.size // shards + 1}
        peers = {"safetensors": (lambda p: save_shards(data, p, shards), load_shards)}

    ((peer, (save, load)),) = peers.items()
    if call == "replace":
        # Ours is synced first, so that a power cut cannot take both the old file and the new.
        yield (lambda: shmbuf.save(path, data, **options)), {peer: lambda: save("peer.npy")}
        return
    if call == "save":
        ours = removing(path, lambda: shmbuf.save(path, data, **options))
        yield ours, {peer: removing("peer.npy", lambda: save("peer.npy"))}
        return
    shmbuf.save(path, data, **options)
    save("peer.npy")
    yield (lambda: shmbuf.load(path, names=names).numpy()), {peer: lambda: load("peer.npy", names)}


def store(rng):
    tree, call = Tree(rng), rng.choice(["put", "open"])
    yield f"{call}-{tree}"
    data, path = tree.make(), f"{os.environ['SHMBUF_DIR']}.safetensors"

    def read(arrays):
        return [x.reshape(-1)[:: 4096 // x.itemsize].any() for x in arrays.values()]

    shmbuf.put("entry", data)
    save_safetensors(data, path)
    ours, theirs = {
        "put": (lambda: shmbuf.put("entry", data), lambda: save_safetensors(data, path)),
        "open": (
            lambda: read(shmbuf.open("entry").numpy()),
            lambda: read(load_safetensors(path, None)),
        ),
    }[call]
    yield ours, {"safetensors in /dev/shm": theirs}


def shell(line):
    def run():
        os.mkdir("out")
        subprocess.run(["sh", "-ec", line], check=True, stdout=subprocess.DEVNULL)

    return removing("out", run)


def command(rng):
    source, shared = "in.safetensors", f"{os.environ['SHMBUF_DIR']}.safetensors"
    channel = f"sweep-{os.getpid()}"
    python = f'{sys.executable} -c \'import safetensors.numpy as s; t = s.load_file("{source}"); '
    cast = 's.save_file({k: x.astype("float32") for k, x in t.items()}, "out/x")\''
    convert = f"shmbuf convert {source}"
    lines = {
        "convert": (f"{convert} out/x.shmbuf", "cp", f"cp {source} out/x"),
        "cast": (f"{convert} out/x.safetensors --dtype float32", "Python", python + cast),
        "compress": (
            f"{convert} out/x.shmbuf --codec lossless",
            "gzip",
            f"gzip -1 <{source} >out/x",
        ),
        "send": (
            f"shmbuf send {channel} {source} & shmbuf recv {channel} -o out/x.safetensors; wait",
            "cat",
            f"cat {source} | cat >out/x",
        ),
        "put": (f"shmbuf put entry {source}", "cp", f"cp {source} {shared}"),
        "get": ("shmbuf get entry -o out/x.safetensors", "cp", f"cp {source} out/x"),
        "inspect": (f"shmbuf inspect {source}", "Python", python + "print(list(t))'"),
    }
    if shutil.which("zstd"):
        lines["compress"] = (lines["compress"][0], "zstd", f"zstd -1 <{source} >out/x")
    tree = Tree(rng, layout="plain")
    call = rng.choices(list(lines), [3, 1, 3, 3, 3, 3, 1])[0]
    yield f"{call}-{tree}"
    data, (ours, peer, theirs) = tree.make(), lines[call]
    shmbuf.save(source, data)
    shmbuf.put("entry", data)
    yield shell(ours), {peer: shell(theirs)}


KINDS = {files: 50, store: 12, command: 16}
