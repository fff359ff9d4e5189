"""A random sample of operations, dtypes, layouts and sizes, beside the faster of NumPy and PyTorch.

SHMBUF_SWEEP_SEED draws another sample, and SHMBUF_SWEEP_CASES sets its size.
"""

import functools
import os
import random

THREADS = os.environ.setdefault("SHMBUF_NUM_THREADS", "1")
os.environ["OPENBLAS_NUM_THREADS"] = os.environ["OMP_NUM_THREADS"] = THREADS

import harness  # noqa: E402
import numpy as np  # noqa: E402
import torch  # noqa: E402

from shmbuf import ops  # noqa: E402

FLOATS = ["float32", "float64", "float16", "bfloat16"]
INTEGERS = ["uint8", "int8", "int16", "int32", "int64"]
NUMBERS = FLOATS + INTEGERS
ANY = [*NUMBERS, "bool"]

# Each gives a view of a fresh array that has the shape (rows, columns).
LAYOUTS = {
    "plain": lambda make, rows, columns: make(rows, columns),
    "transposed": lambda make, rows, columns: make(columns, rows).T,
    "sliced": lambda make, rows, columns: make(rows, columns + 5)[:, :columns],
    "every-other": lambda make, rows, columns: make(rows, 2 * columns)[:, ::2],
}

# The name in each library, the dtypes, and what follows the first operand.
SECOND = ["tensor", "number", "row", "column"]
AXES = ["all", "axis0", "axis1"]
OPERATIONS = [
    *[(name, name, name, NUMBERS, SECOND) for name in ["add", "multiply", "fmod", "remainder"]],
    ("floor_divide", "floor_divide", "floor_divide", NUMBERS, SECOND),
    ("divide", "divide", "divide", FLOATS, SECOND),
    ("power", "power", "pow", NUMBERS, SECOND),
    ("maximum", "maximum", "maximum", NUMBERS, ["tensor", "row", "column"]),
    ("greater", "greater", "greater", NUMBERS, SECOND),
    ("logical_and", "logical_and", "logical_and", ["bool"], ["tensor", "row", "column"]),
    *[(name, name, name, NUMBERS, [""]) for name in ["abs", "square", "sign"]],
    *[
        (name, name, name, FLOATS, [""])
        for name in ["sqrt", "exp", "log", "tanh", "floor", "isnan"]
    ],
    ("relu", None, "relu", NUMBERS, [""]),
    ("sigmoid", None, "sigmoid", FLOATS, [""]),
    *[(name, name, name, ANY, AXES) for name in ["sum", "any", "all", "count_nonzero"]],
    ("max", "max", "amax", NUMBERS, AXES),
    ("argmax", "argmax", "argmax", NUMBERS, AXES),
    *[(name, name, name, FLOATS, AXES) for name in ["mean", "var"]],
    *[(name, None, name, FLOATS, AXES[1:]) for name in ["softmax", "log_softmax", "logsumexp"]],
]


def random_shape(rng):
    count = int(10 ** rng.uniform(2.5, 6.3))
    short = rng.choice([rng.randint(2, 12), rng.randint(13, 100), int(count**0.5)])
    long = max(count // short, 2)
    return (long, short) if rng.random() < 0.7 else (short, long)


@functools.cache
def values(dtype):
    uniform = torch.rand(1 << 23, generator=torch.Generator().manual_seed(0))
    if dtype == "bool":
        return uniform > 0.5
    return (uniform + 0.25 if dtype in FLOATS else uniform * 99 + 1).to(getattr(torch, dtype))


def operands(name, dtype, layout, form, shape):
    def make(rows, columns, start=0):
        return values(dtype)[start : start + rows * columns].view(rows, columns).clone()

    x = LAYOUTS[layout](make, *shape)
    if form in AXES:
        return [x] if form == "all" else [x, int(form[-1])]
    if not form:
        return [x]
    if form == "number":
        return [x, 1.7 if dtype in FLOATS else 7]
    other = functools.partial(make, start=11)
    y = {
        "tensor": lambda: LAYOUTS[layout](other, *shape),
        "row": lambda: other(1, shape[1]),
        "column": lambda: other(shape[0], 1),
    }[form]()
    if name == "power" and dtype in INTEGERS:
        y %= 5
    return [x, y]


def sweep(rng):
    name, in_numpy, in_torch, dtypes, forms = rng.choice(OPERATIONS)
    dtype, form, shape = rng.choice(dtypes), rng.choice(forms), random_shape(rng)
    layout = rng.choices(list(LAYOUTS), [3, 1, 1, 1])[0]
    case = f"sweep/ops/{name}-{form}-{dtype}-{layout}-{shape[0]}x{shape[1]}".replace("--", "-")
    if not harness.wanted(case):
        return None
    tensors = arrays = operands(name, dtype, layout, form, shape)
    peers = {"PyTorch": functools.partial(getattr(torch, in_torch), *tensors)}
    if dtype != "bfloat16":
        arrays = [x.numpy() if isinstance(x, torch.Tensor) else x for x in tensors]
        if in_numpy:
            peers["NumPy"] = functools.partial(getattr(np, in_numpy), *arrays)
    ours = functools.partial(getattr(ops, name), *arrays)
    return harness.compare_with_best(case, ours, peers)


if __name__ == "__main__":
    np.seterr(all="ignore")
    generator = random.Random(int(os.environ.get("SHMBUF_SWEEP_SEED", "0")))
    ratios = [sweep(generator) for _ in range(int(os.environ.get("SHMBUF_SWEEP_CASES", "600")))]
    harness.report_sweep("sweep/ops", [ratio for ratio in ratios if ratio])
