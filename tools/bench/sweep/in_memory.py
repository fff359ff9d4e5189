"""The sweep's cases for tensors, exact codecs and SharedList."""

import pickle
from multiprocessing import shared_memory

import blosc2
import numpy as np
import torch
import zstandard
from sample import DTYPES, Array, log_uniform

import shmbuf


def allocate(rng):
    """Memory that is never written costs the peers nothing, so each side fills its own."""
    array, call = Array(rng, layout="plain"), rng.choice(["zeros", "empty"])
    yield f"{call}-{array}"
    shape, dtype = array.shape, array.dtype
    ours, numpy, theirs = (getattr(library, call) for library in (shmbuf, np, torch))
    torch_dtype = getattr(torch, dtype)
    peers = {
        "NumPy": lambda: numpy(shape, dtype).fill(1),
        "PyTorch": lambda: theirs(shape, dtype=torch_dtype).numpy().fill(1),
    }
    yield (lambda: ours(shape, dtype).numpy().fill(1)), peers


def copy(rng):
    array, call = Array(rng), rng.choice(["copy", "astype", "assign"])
    target = rng.choice([dtype for dtype in DTYPES if dtype != array.dtype])
    yield f"{call}-{array}" + (f"-{target}" if call == "astype" else "")
    a = array.make()
    t, x, torch_dtype = shmbuf.asarray(a), torch.from_numpy(a), getattr(torch, target)
    if call == "copy":
        # As `Tensor.copy`, both give C order.
        order = torch.contiguous_format
        yield t.copy, {"NumPy": a.copy, "PyTorch": lambda: x.clone(memory_format=order)}
    elif call == "astype":
        peers = {"NumPy": lambda: a.astype(target), "PyTorch": lambda: x.to(torch_dtype)}
        yield (lambda: t.astype(target)), peers
    else:
        out = shmbuf.empty(a.shape, a.dtype)
        b, y = out.numpy(), out.torch()
        peers = {"NumPy": lambda: b.__setitem__(..., a), "PyTorch": lambda: y.copy_(x)}
        yield (lambda: out.__setitem__(..., a)), peers


def exchange(rng):
    """Each is beside the same step between NumPy and PyTorch."""
    array = Array(rng, log_uniform(rng, 200, 1e6))
    call = rng.choice(["asarray-numpy", "asarray-torch", "numpy", "torch"])
    yield f"{call}-{array}"
    a = array.make()
    t, x = shmbuf.asarray(a), torch.from_numpy(a)
    ours, theirs = {
        "asarray-numpy": (lambda: shmbuf.asarray(a), lambda: torch.from_numpy(a)),
        "asarray-torch": (lambda: shmbuf.asarray(x), lambda: x.numpy()),
        "numpy": (lambda: t.numpy(), lambda: x.numpy()),
        "torch": (lambda: t.torch(), lambda: torch.from_numpy(a)),
    }[call]
    yield ours, {"PyTorch": theirs}


def exact_codec(rng):
    array = Array(rng, log_uniform(rng, 2000, 6e6))
    spec, call = rng.choice(["lossless", "lossless", "delta"]), rng.choice(["encode", "decode"])
    changed = log_uniform(rng, 2, 1000)
    yield f"{spec}-{call}-{array}" + (f"-1-in-{changed}" if spec == "delta" else "")
    new, old = array.make(), None
    bits = f"u{new.itemsize}"
    if spec == "delta":
        old, some = array.make(), np.random.default_rng(0).integers(changed, size=new.shape) == 0
        new.view(bits)[some] ^= 1

    def plain():
        return np.ascontiguousarray(new if old is None else new.view(bits) ^ old.view(bits))

    def restore(raw):
        x = np.frombuffer(raw, bits).reshape(new.shape)
        return x if old is None else x ^ old.view(bits)

    settings = {"codec": blosc2.Codec.ZSTD, "clevel": 1, "typesize": new.itemsize, "nthreads": 1}
    compressor, decompressor = zstandard.ZstdCompressor(1), zstandard.ZstdDecompressor()
    encoders = {
        "zstd": lambda: compressor.compress(plain()),
        "Blosc2": lambda: blosc2.compress2(plain(), **settings),
    }
    if call == "encode":
        yield (lambda: shmbuf.encode(new, spec, base=old)), encoders
        return
    ours, by_zstd, by_blosc = shmbuf.encode(new, spec, base=old), *(f() for f in encoders.values())
    decoders = {
        "zstd": lambda: restore(decompressor.decompress(by_zstd)),
        "Blosc2": lambda: restore(blosc2.decompress2(by_blosc, nthreads=1)),
    }
    yield (lambda: shmbuf.decode(ours, base=old)), decoders


def shared_list(rng):
    """The peer is what datasets write for themselves: pickles end to end in shared memory."""
    size, call = rng.choice([0, log_uniform(rng, 100, 1e6)]), rng.choice(["build", "read", "read"])
    count = min(log_uniform(rng, 50, 5000), int(8e6 // (size + 1)))
    yield f"{call}-{count}x{size}B"
    records = [{"path": f"images/{i}.jpg", "label": i % 10} for i in range(count)]
    if size:
        records = [record | {"x": np.ones(size, "uint8")} for record in records]

    def build():
        pickles = [pickle.dumps(record, 5) for record in records]
        starts = np.cumsum([0, *map(len, pickles)])
        memory = shared_memory.SharedMemory(create=True, size=int(starts[-1]))
        memory.unlink()
        memory.buf[: starts[-1]] = b"".join(pickles)
        return memory, starts

    if call == "build":
        yield (lambda: shmbuf.SharedList(records)), {"packed pickles": build}
        return
    ours, (memory, starts) = shmbuf.SharedList(records), build()
    order = np.random.default_rng(0).integers(count, size=50).tolist()

    def read():
        return [pickle.loads(memory.buf[starts[i] : starts[i + 1]]) for i in order]

    yield (lambda: [ours[i] for i in order]), {"packed pickles": read}


KINDS = {allocate: 14, copy: 30, exchange: 8, exact_codec: 24, shared_list: 10}
