"""`delta` beside XOR with zstd 1, on a step of fine-tuning GPT-2 in bfloat16."""

import os

import numpy as np
import torch
import zstandard
from harness import medians, real_data, report, report_amount, skip, wanted
from safetensors.torch import load_file

import shmbuf

PEER = "XOR with zstd-1"


def load(name):
    """Copies, since the file's own pages would be copied at the first write to each."""
    return {key: tensor.clone() for key, tensor in load_file(real_data(name)).items()}


def words(tensor):
    return tensor.view(torch.int16).numpy().reshape(-1)


def xor_encode(new, old):
    compressor = zstandard.ZstdCompressor(level=1)
    return {name: compressor.compress(words(new[name]) ^ words(old[name])) for name in new}


def xor_apply(frames, held):
    decompressor = zstandard.ZstdDecompressor()
    for name, frame in frames.items():
        target = words(held[name])
        target ^= np.frombuffer(decompressor.decompress(frame), np.int16)


def compare(case, new, old, threads):
    shmbuf.set_num_threads(threads)
    held = {name: tensor.clone() for name, tensor in old.items()}
    forward, back = shmbuf.encode(new, "delta", base=old), shmbuf.encode(old, "delta", base=new)
    frames = xor_encode(new, old)

    def there_and_back():
        shmbuf.decode(forward, base=held, out=held)
        shmbuf.decode(back, base=held, out=held)

    def xor_twice():
        xor_apply(frames, held)
        xor_apply(frames, held)

    ours, theirs = medians(
        lambda: shmbuf.encode(new, "delta", base=old), lambda: xor_encode(new, old)
    )
    report(f"{case}/encode", ours, PEER, theirs)
    ours, theirs = medians(there_and_back, xor_twice)
    report(f"{case}/apply", ours / 2, PEER, theirs / 2)
    shmbuf.decode(forward, base=held, out=held)
    assert all(np.array_equal(words(held[name]), words(new[name])) for name in new)
    if threads == 1:
        whole = sum(tensor.nbytes for tensor in new.values())
        size = sum(delta.nbytes for delta in forward.values())
        peer_size = sum(map(len, frames.values()))
        report_amount(f"{case}/size", "of the size", size / whole, PEER, peer_size / whole)


def main():
    torch.set_num_threads(1)
    for threads in sorted({1, len(os.sched_getaffinity(0))}):
        case, path = f"delta/gpt2-step/{threads}t", real_data("step_after.safetensors")
        if not wanted(case):
            continue
        if path.exists():
            compare(case, load(path.name), load("step_before.safetensors"), threads)
        else:
            skip(case, f"{path} is absent")


if __name__ == "__main__":
    main()
