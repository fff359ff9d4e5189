"""Casts, scaled codecs and accumulate beside PyTorch, on real gradients, into reused outputs."""

import os

import harness
import torch
from safetensors import safe_open

import shmbuf

BLOCK = 256
SUMMED = 8
SIZES = {"64KiB": 1 << 14, "3MB": 3000 * BLOCK, "64MiB": 1 << 24}
CASTS = ["float16", "bfloat16", "float8_e4m3fn", "float8_e5m2"]
SCALED = {"fp8e4m3": (torch.float8_e4m3fn, 448), "int8": (torch.int8, 127)}


def gradients(count):
    parts = []
    with safe_open(harness.real_data("g0.safetensors"), "pt") as file:
        for name in filter(lambda name: ".h." in name, file.keys()):
            if sum(map(len, parts)) < count:
                parts.append(file.get_tensor(name).flatten())
    return torch.cat(parts)[:count].clone()


def time_cast(label, values, name):
    dtype = getattr(torch, name)
    narrow, wide = values.to(dtype), torch.empty_like(values)
    for case, source, out in [("to", values, narrow), ("from", narrow, wide)]:
        # Wrapped once, as the tensors of a message are.
        ours, our_out = shmbuf.asarray(source), shmbuf.asarray(out)
        harness.compare(
            f"torch/cast-{case}/{name}/{label}",
            lambda ours=ours, our_out=our_out: shmbuf.decode(ours, our_out),
            "PyTorch",
            lambda source=source, out=out: out.copy_(source),
        )


class TorchScaled:
    def __init__(self, values, spec):
        dtype, self.top = SCALED[spec]
        self.blocks = values.view(-1, BLOCK)
        self.codes = torch.empty_like(self.blocks, dtype=dtype)
        self.scratch = torch.empty_like(self.blocks)
        self.encode()

    def encode(self):
        peaks = torch.abs(self.blocks, out=self.scratch).amax(1, keepdim=True)
        self.scales = peaks.div_(self.top).clamp_(min=1e-38)
        torch.div(self.blocks, self.scales, out=self.scratch)
        self.codes.copy_(self.scratch if self.codes.is_floating_point() else self.scratch.round_())

    def decode(self):
        self.scratch.copy_(self.codes).mul_(self.scales)

    def add_to(self, total):
        total.view(-1, BLOCK).addcmul_(self.scratch.copy_(self.codes), self.scales)


def time_scaled(label, values, spec):
    theirs, ours = TorchScaled(values, spec), shmbuf.asarray(values)
    payload, out = shmbuf.encode(ours, spec), shmbuf.empty(values.shape, "float32")
    harness.compare(
        f"torch/encode/{spec}/{label}", lambda: shmbuf.encode(ours, spec), "PyTorch", theirs.encode
    )
    harness.compare(
        f"torch/decode/{spec}/{label}",
        lambda: shmbuf.decode(payload, out),
        "PyTorch",
        theirs.decode,
    )


def torch_adder(values, spec):
    """Gives a function that has PyTorch decode one input, and add it to a total."""
    if spec in SCALED:
        return TorchScaled(values, spec).add_to
    if spec in ("raw", "fp16", "bf16"):
        dtype = {"raw": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}[spec]
        plain, scratch = values.to(dtype, copy=True), torch.empty_like(values)
        return lambda total: total.add_(plain if spec == "raw" else scratch.copy_(plain))
    if spec.startswith("threshold"):
        words = torch.from_dlpack(shmbuf.nd4j_export(shmbuf.encode(values, spec)))
        step, entries = words[2].view(torch.float32).item(), words[4:]
        return lambda total: total.index_add_(0, entries.abs().sub_(1), entries.sign() * step)
    # It is spared unpacking a bitmap, and given a byte for each element.
    steps = torch.from_dlpack(shmbuf.decode(shmbuf.encode(values, spec))).clone()
    half_step = steps.abs().max().item() / 2
    codes, scratch = (steps / half_step).round().to(torch.int8), steps
    return lambda total: total.add_(scratch.copy_(codes), alpha=half_step)


def time_accumulate(label, values, codec):
    case = f"torch/accumulate-8/{codec}/{label}"
    if not harness.wanted(case):
        return
    rank = {"threshold": 0.99, "bitmap": 0.8}.get(codec)
    spec = f"{codec}:{values[::7].abs().quantile(rank).item()}" if rank else codec
    inputs = [values.roll(1001 * k) for k in range(SUMMED)]
    payloads = [shmbuf.encode(x, spec) for x in inputs]
    adders = [torch_adder(x, spec) for x in inputs]
    del inputs
    out, total = shmbuf.empty(values.shape, "float32"), torch.empty_like(values)

    def theirs():
        total.zero_()
        for add in adders:
            add(total)

    harness.compare(case, lambda: shmbuf.accumulate(payloads, out), "PyTorch", theirs)


def time_state_dict(label, width, layers, count):
    """Add `count` transformers to another. The embedding is tied, and PyTorch is given it once."""
    case = f"torch/accumulate-state-dict/{count}x{label}"
    if not harness.wanted(case):
        return

    def state_dict():
        shapes = {
            "attention": (3 * width, width),
            "up": (4 * width, width),
            "down": (width, 4 * width),
            "norm": (width,),
        }
        tensors = {"embedding": torch.full((8 * width, width), 0.5)}
        for layer in range(layers):
            for name, shape in shapes.items():
                tensors[f"{layer}.{name}.weight"] = torch.full(shape, 0.5)
                tensors[f"{layer}.{name}.bias"] = torch.full(shape[:1], 0.5)
        return {**tensors, "head": tensors["embedding"]}

    total, *steps = (state_dict() for _ in range(count + 1))

    def theirs():
        for step in steps:
            torch._foreach_add_([*total.values()][:-1], [*step.values()][:-1])

    harness.compare(case, lambda: shmbuf.accumulate(steps, total, add=True), "PyTorch", theirs)


def main():
    for count in (1, 4):
        time_state_dict("0.6MB", 32, 12, count)
        time_state_dict("150MB", 512, 12, count)
    if not harness.real_data("g0.safetensors").exists():
        harness.skip("torch/", "no real data; set SHMBUF_BENCH_DATA")
        return
    cpus = len(os.sched_getaffinity(0))
    for size, threads in [*((size, 1) for size in SIZES), ("64MiB", 0)]:
        label = f"{size}/{'1t' if threads else 'all'}"
        values = gradients(SIZES[size])
        torch.set_num_threads(threads or cpus)
        shmbuf.set_num_threads(threads or cpus)
        for name in CASTS:
            time_cast(label, values, name)
        for spec in SCALED:
            time_scaled(label, values, spec)
        for codec in ["raw", "fp16", "bf16", *SCALED, "threshold", "bitmap"]:
            time_accumulate(label, values, codec)


if __name__ == "__main__":
    main()
