"""`lossless` beside Blosc2 (zstd 1, shuffle) and ZipNN, on GPT-2's weights, gradients and input."""

import os

import blosc2
import numpy as np
import torch
from harness import medians, real_data, report, report_amount, skip, wanted
from safetensors.torch import load_file

import shmbuf

# ZipNN decorates its lossy helpers, which are not timed here, with what newer PyTorch has dropped.
torch.jit.script = lambda function: function
from zipnn import ZipNN  # noqa: E402

SIZES = {"64KiB": 64 << 10, "1MiB": 1 << 20, "64MiB": 64 << 20, "1GiB": 1 << 30}

# A name, the file, the dtype that the values are rounded to, the one they are kept in, and sizes.
INPUTS = [
    ("bf16", "gpt2", torch.bfloat16, torch.bfloat16, SIZES),
    ("bf16-gradients", "g0", torch.bfloat16, torch.bfloat16, ["1MiB", "64MiB"]),
    ("fp16", "gpt2", torch.float16, torch.float16, ["64MiB"]),
    ("fp32", "gpt2", torch.float32, torch.float32, ["64MiB"]),
    ("fp32-gradients", "g0", torch.float32, torch.float32, ["64MiB"]),
    ("fp32-from-bf16", "gpt2", torch.bfloat16, torch.float32, ["64MiB"]),
    ("fp32-from-fp16", "gpt2", torch.float16, torch.float32, ["64MiB"]),
]


def layer_values(path, rounded, dtype, size):
    """`size` bytes of the layers' matrices, repeated if there are too few."""
    count = size // dtype.itemsize
    matrices = [t for name, t in sorted(load_file(path).items()) if t.ndim == 2 and ".h." in name]
    values = torch.cat([matrix.flatten().to(rounded) for matrix in matrices])[:count].to(dtype)
    return values.repeat(-(-count // len(values)))[:count]


def bytes_of(values):
    return values.view(torch.uint8).numpy()


def with_shmbuf(values, threads):
    shmbuf.set_num_threads(threads)
    packed, out = shmbuf.encode(values, "lossless"), torch.empty_like(values)
    shmbuf.decode(packed, out=out)
    assert np.array_equal(bytes_of(out), bytes_of(values))
    return (
        packed.nbytes,
        lambda: shmbuf.encode(values, "lossless"),
        lambda: shmbuf.decode(packed, out=out),
    )


def with_blosc2(values, threads):
    raw = bytes_of(values)
    settings = {
        "codec": blosc2.Codec.ZSTD,
        "clevel": 1,
        "filters": [blosc2.Filter.SHUFFLE],
        "typesize": values.itemsize,
        "nthreads": threads,
    }
    packed, out = blosc2.compress2(raw, **settings), np.empty_like(raw)
    return (
        len(packed),
        lambda: blosc2.compress2(raw, **settings),
        lambda: blosc2.decompress2(packed, dst=out, nthreads=threads),
    )


def with_zipnn(values, threads):
    """ZipNN rearranges the bits of its input in place, so each run gets them back, untimed."""
    coder = ZipNN(bytearray_dtype=str(values.dtype).removeprefix("torch."), threads=threads)
    raw = bytes_of(values)
    scratch = raw.copy()
    packed = coder.compress(memoryview(scratch))

    def restore():
        np.copyto(scratch, raw)

    def encode():
        restore()
        coder.compress(memoryview(scratch))

    return len(packed), encode, lambda: coder.decompress(packed), restore


def compare(case, values, threads, peer, with_peer):
    size, encode, decode = with_shmbuf(values, threads)
    peer_size, peer_encode, peer_decode, *untimed = with_peer(values, threads)
    ours, theirs, *extra = medians(encode, peer_encode, *untimed)
    report(f"{case}/encode", ours, peer, theirs - sum(extra))
    ours, theirs = medians(decode, peer_decode)
    report(f"{case}/decode", ours, peer, theirs)
    if threads == 1:
        whole = values.nbytes
        report_amount(f"{case}/size", "of the size", size / whole, peer, peer_size / whole)


def repetitive_inputs(tokens, lengths):
    """What goes with a batch of 64 paragraphs, padded to 1,024 tokens, and a packed batch."""
    rows = torch.nn.utils.rnn.pad_sequence(tokens.split(lengths.tolist())[:64], True, -1)
    rows = torch.nn.functional.pad(rows, (0, 1024 - rows.shape[1]), value=-1)
    causal = torch.ones(1024, 1024, dtype=torch.bool).tril()
    generator = torch.Generator().manual_seed(0)
    return {
        "causal-bool": causal,
        "causal-fp32": torch.zeros(1024, 1024).masked_fill(~causal, -torch.inf),
        "padding-mask": (rows >= 0).long(),
        "position-ids": torch.arange(1024).repeat(64, 1),
        "packed-position-ids": torch.cat([torch.arange(n) for n in lengths.tolist()]),
        "tokens": tokens,
        "tokens-uint16": tokens.to(torch.uint16),
        "padded-tokens": rows.masked_fill(rows < 0, 50256),
        "zeros": torch.zeros(1 << 20),
        "sparse": torch.ones(1 << 20) * (torch.rand(1 << 20, generator=generator) < 0.001),
    }


def compare_repeats():
    path = real_data("tokens.safetensors")
    if not path.exists():
        skip("lossless/repeats", f"{path} is absent")
        return
    for name, values in repetitive_inputs(**load_file(path)).items():
        case = f"lossless/repeats/{name}/size"
        if wanted(case):
            size, peer_size = with_shmbuf(values, 1)[0], with_blosc2(values, 1)[0]
            report_amount(case, "bytes", size, "Blosc2", peer_size)


def main():
    torch.set_num_threads(1)
    compare_repeats()
    for name, file, rounded, dtype, sizes in INPUTS:
        path = real_data(f"{file}.safetensors")
        for size in sizes:
            for threads in sorted({1, len(os.sched_getaffinity(0))}):
                case = f"lossless/{name}/{size}/{threads}t"
                if not wanted(case):
                    continue
                if not path.exists():
                    skip(case, f"{path} is absent")
                    continue
                values = layer_values(path, rounded, dtype, SIZES[size])
                compare(case, values, threads, "Blosc2", with_blosc2)
                compare(case, values, threads, "ZipNN", with_zipnn)


if __name__ == "__main__":
    main()
