"""A random sample of casts, codecs and sums, beside the faster of NumPy and PyTorch.

SHMBUF_SWEEP_SEED draws another sample, and SHMBUF_SWEEP_CASES sets its size. With SHMBUF_ISA=avx2
the peers are held to AVX2 too.
"""

import functools
import os
import random

THREADS = os.environ.setdefault("SHMBUF_NUM_THREADS", "1")
os.environ["OPENBLAS_NUM_THREADS"] = os.environ["OMP_NUM_THREADS"] = THREADS
if os.environ.get("SHMBUF_ISA") == "avx2":
    os.environ["ATEN_CPU_CAPABILITY"] = "avx2"
    os.environ["NPY_DISABLE_CPU_FEATURES"] = "X86_V4 AVX512_ICL AVX512_SPR"

import harness  # noqa: E402
import numpy as np  # noqa: E402
import torch  # noqa: E402

import shmbuf  # noqa: E402

FLOATS = ["float32", "float64", "float16", "bfloat16"]
INTEGERS = ["uint8", "int8", "int16", "int32", "int64"]
ANY = [*FLOATS, *INTEGERS, "bool", "uint16", "uint32", "uint64", "float8_e4m3fn", "float8_e5m2"]

HALVES = {"fp16": torch.float16, "bf16": torch.bfloat16}
SCALED = {
    "int8": (torch.int8, 127),
    "int16": (torch.int16, 32767),
    "fp8e4m3": (torch.float8_e4m3fn, 448),
    "fp8e5m2": (torch.float8_e5m2, 57344),
}
BLOCK = 256

# Each gives a view of a fresh array that has the shape (n, c, w).
LAYOUTS = {
    "plain": lambda make, n, c, w: make(n, c, w),
    "channels-last": lambda make, n, c, w: make(n, w, c).permute(0, 2, 1),
    "transposed": lambda make, n, c, w: make(w, c, n).permute(2, 1, 0),
    "sliced": lambda make, n, c, w: make(n, c, w + 5)[..., :w],
    "every-other": lambda make, n, c, w: make(n, c, 2 * w)[..., ::2],
    "row": lambda make, n, c, w: make(1, 1, w).expand(n, c, w),
    "column": lambda make, n, c, w: make(n, c, 1).expand(n, c, w),
}
DENSE = ["plain", "channels-last", "transposed"]


def random_shape(rng):
    count = int(10 ** rng.uniform(2.5, 6.5))
    w = min(int(10 ** rng.uniform(0.7, 3.6)), count // 4)
    c = min(rng.choice([3, rng.randint(4, 100), rng.randint(100, 1000)]), count // w)
    return count // (c * w), c, w


def random_layout(rng):
    return rng.choices(list(LAYOUTS), [8, 2, 2, 1, 1, 1, 1])[0]


@functools.cache
def values(dtype):
    """Small enough that a sum of 12 fits in each dtype."""
    uniform = torch.rand(1 << 23, generator=torch.Generator().manual_seed(0))
    return uniform > 0.5 if dtype == "bool" else (uniform * 10).to(getattr(torch, dtype))


def operand(dtype, layout, shape, start=0):
    def make(n, c, w):
        return values(dtype)[start : start + n * c * w].view(n, c, w).clone()

    return LAYOUTS[layout](make, *shape)


def arrays_of(tensors):
    """As NumPy arrays, or None if it lacks a dtype."""
    try:
        return [x.numpy() for x in tensors]
    except TypeError:
        return None


def cast(rng, shape):
    source, target = rng.sample(ANY, 2) if rng.random() < 0.3 else rng.sample(ANY[:10], 2)
    layout, reused = random_layout(rng), rng.random() < 0.5
    yield f"{source}-{target}-{layout}-{'out' if reused else 'new'}"
    x = operand(source, layout, shape)
    out = operand(target, layout if layout in DENSE else "plain", shape)
    peers = {"PyTorch": (lambda: out.copy_(x)) if reused else (lambda: x.to(out.dtype))}
    a, b = arrays_of([x, out]) or (x, out)
    if a is not x:
        peers["NumPy"] = (
            (lambda: np.copyto(b, a, "unsafe")) if reused else (lambda: a.astype(b.dtype))
        )
    yield (lambda: shmbuf.decode(a, b)) if reused else (lambda: shmbuf.cast(a, target)), peers


def add_up(library, inputs, out, form):
    """What a user of NumPy or PyTorch writes."""
    if form == "add":
        for x in inputs:
            library.add(out, x, out=out)
        return
    total = library.add(inputs[0], inputs[1], out=None if form == "new" else out)
    for x in inputs[2:]:
        library.add(total, x, out=total)
    if form == "mean":
        total /= len(inputs)


def accumulate(rng, shape):
    dtype, layout = rng.choice([*FLOATS, *FLOATS, *INTEGERS, "bool"]), random_layout(rng)
    form = rng.choice(["new", "out", "add", "mean" if dtype in FLOATS else "out"])
    count = rng.choice([2, 2, 3, 4, 8, 12]) - (form == "add")
    yield f"{count}-{dtype}-{layout}-{form}"
    shared = layout if layout in DENSE else "plain"
    layouts = [shared] * (count - 1) + [layout] if layout in ("row", "column") else [layout] * count
    tensors = [operand(dtype, each, shape, 7 * i) for i, each in enumerate(layouts)]
    if form == "add" and dtype in INTEGERS:
        # Many calls add to one total, which must not overflow.
        tensors = [operand(dtype, each, shape) for each in layouts]
        for x in tensors:
            x.untyped_storage().fill_(0)
    tensors.append(operand(dtype, shared, shape))
    peers = {"PyTorch": functools.partial(add_up, torch, tensors[:-1], tensors[-1], form)}
    *inputs, out = arrays_of(tensors) or tensors
    if dtype != "bfloat16":
        peers["NumPy"] = functools.partial(add_up, np, inputs, out, form)
    out, op = None if form == "new" else out, "mean" if form == "mean" else "sum"
    yield (lambda: shmbuf.accumulate(inputs, out, op, add=form == "add")), peers


def torch_encode(x, spec):
    if spec in HALVES:
        # A payload is in C order.
        return x.to(HALVES[spec], memory_format=torch.contiguous_format), None
    dtype, top = SCALED[spec]
    blocks = x.reshape(-1)[: x.numel() // BLOCK * BLOCK].view(-1, BLOCK)
    scales = blocks.abs().amax(1, keepdim=True) / top
    return ((blocks / scales) if dtype.is_floating_point else (blocks / scales).round_()).to(
        dtype
    ), scales


def torch_decode(codes, scales, dtype):
    return codes.to(dtype) if scales is None else codes.to(dtype).mul_(scales)


def random_codec(rng):
    spec = rng.choice([*HALVES, *SCALED])
    return spec, rng.choice([name for name in FLOATS if getattr(torch, name) != HALVES.get(spec)])


def encode(rng, shape):
    (spec, dtype), layout = random_codec(rng), random_layout(rng)
    yield f"{spec}-{dtype}-{layout}"
    x = operand(dtype, layout, shape)
    yield (lambda: shmbuf.encode(x, spec)), {"PyTorch": lambda: torch_encode(x, spec)}


def decode(rng, shape):
    (spec, dtype), count = random_codec(rng), rng.choice([1, 1, 2, 5])
    yield f"{count}-{spec}-{dtype}"
    inputs = [operand(dtype, "plain", shape, 7 * i) for i in range(count)]
    payloads = [shmbuf.encode(x, spec) for x in inputs]
    first, *others = [(*torch_encode(x, spec), x.dtype) for x in inputs]

    def theirs():
        total = torch_decode(*first)
        for other in others:
            total += torch_decode(*other)

    ours = (lambda: shmbuf.accumulate(payloads)) if others else (lambda: shmbuf.decode(payloads[0]))
    yield ours, {"PyTorch": theirs}


def sweep(rng):
    """Each kind of case gives its name, and only then makes its tensors."""
    kind, shape = (
        rng.choices([cast, accumulate, encode, decode], [4, 4, 1, 1])[0],
        random_shape(rng),
    )
    steps = kind(rng, shape)
    case = f"sweep/codecs/{kind.__name__}-{next(steps)}-{'x'.join(map(str, shape))}"
    if not harness.wanted(case):
        return None
    return harness.compare_with_best(case, *next(steps))


if __name__ == "__main__":
    np.seterr(all="ignore")
    generator = random.Random(int(os.environ.get("SHMBUF_SWEEP_SEED", "0")))
    ratios = [sweep(generator) for _ in range(int(os.environ.get("SHMBUF_SWEEP_CASES", "300")))]
    harness.report_sweep("sweep/codecs", [ratio for ratio in ratios if ratio])
