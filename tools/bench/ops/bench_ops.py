"""shmbuf.ops beside the faster of NumPy and PyTorch. All get SHMBUF_NUM_THREADS threads, or one."""

import functools
import os
import statistics
import time

THREADS = os.environ.setdefault("SHMBUF_NUM_THREADS", "1")
os.environ["OPENBLAS_NUM_THREADS"] = os.environ["OMP_NUM_THREADS"] = THREADS

import harness  # noqa: E402
import numpy as np  # noqa: E402
import torch  # noqa: E402
from torch.nn import functional  # noqa: E402

from shmbuf import ops  # noqa: E402

np.seterr(over="ignore")  # of large sums in float16
rng = np.random.default_rng(0)
ratios = []


def times_of(*runs):
    """Each library's workers spin after a call, on the cores that the next one needs."""
    if THREADS == "1":
        return harness.medians(*runs, budget=0.08)
    times = []
    for run in runs:
        time.sleep(0.05)
        times += harness.medians(run, budget=0.02)
    return times


def compare(case, arrays, ours, numpy=None, pytorch=None):
    if not harness.wanted("ops/" + case):
        return
    arrays = arrays()
    tensors = [torch.from_numpy(array) for array in arrays]
    peers = {"NumPy": (numpy, arrays), "PyTorch": (pytorch, tensors)}
    runs = {name: functools.partial(run, *inputs) for name, (run, inputs) in peers.items() if run}
    seconds, *others = times_of(functools.partial(ours, *arrays), *runs.values())
    best, peer = min(zip(others, runs, strict=True))
    harness.report("ops/" + case, seconds, peer, best)
    ratios.append(best / seconds)


@functools.lru_cache(maxsize=4)
def uniform(shape, dtype="float32", _which=0):
    values = rng.random(shape, np.float32) + 0.25
    return (values if dtype.startswith("float") else values * 100).astype(dtype, copy=False)


def two(shape, dtype="float32"):
    return uniform(shape, dtype), uniform(shape, dtype, 1)


def numpy_softmax(x, axis):
    terms = np.exp(x - x.max(axis, keepdims=True))
    return terms / terms.sum(axis, keepdims=True)


UNARY = {
    "scale": (lambda x: ops.multiply(x, 0.5), lambda x: x * 0.5, lambda x: x * 0.5),
    "greater": (lambda x: ops.greater(x, 0.5), lambda x: x > 0.5, lambda x: x > 0.5),
    "clip": (lambda x: ops.clip(x, 0.3, 1), lambda x: x.clip(0.3, 1), lambda x: x.clip(0.3, 1)),
    "power": (lambda x: ops.power(x, 1.7), lambda x: x**1.7, lambda x: x**1.7),
    "relu": (ops.relu, lambda x: np.maximum(x, 0), torch.relu),
    "sigmoid": (ops.sigmoid, None, torch.sigmoid),
    **{
        name: (getattr(ops, name), getattr(np, name), getattr(torch, name))
        for name in ["sqrt", "exp", "log", "sin", "tanh", "nan_to_num"]
    },
    "sum": (ops.sum, np.ndarray.sum, torch.sum),
    "max": (ops.max, np.ndarray.max, torch.amax),
    "argmax": (ops.argmax, np.ndarray.argmax, torch.argmax),
    "norm": (ops.norm, np.linalg.norm, torch.linalg.vector_norm),
    "count": (
        lambda x: ops.count(x, ">", 1),
        lambda x: np.count_nonzero(x > 1),
        lambda x: (x > 1).sum(),
    ),
}
BINARY = {
    "add": (ops.add, np.add, torch.add),
    "axpy": (
        lambda x, y: ops.axpy(0.5, x, y),
        lambda x, y: 0.5 * x + y,
        lambda x, y: y.add(x, alpha=0.5),
    ),
    "dot": (ops.dot, np.vdot, lambda x, y: torch.dot(x.reshape(-1), y.reshape(-1))),
}


def along(axis):
    def bound(function):
        return lambda x: function(x, axis)

    table = {
        "sum": (ops.sum, np.ndarray.sum, torch.sum),
        "max": (ops.max, np.ndarray.max, torch.amax),
        "argmax": (ops.argmax, np.ndarray.argmax, torch.argmax),
        "var": (ops.var, np.ndarray.var, torch.var),
        "softmax": (ops.softmax, numpy_softmax, torch.softmax),
    }
    return {name: [bound(function) for function in functions] for name, functions in table.items()}


def by_size(size, shape):
    wide = (shape[0], 2 * shape[1])
    for name, functions in UNARY.items():
        compare(f"{size}/{name}", lambda: [uniform(shape)], *functions)
    for name, functions in BINARY.items():
        compare(f"{size}/{name}", lambda: two(shape), *functions)
    for axis in (0, 1):
        for name, functions in along(axis).items():
            compare(f"{size}/{name}-axis{axis}", lambda: [uniform(shape)], *functions)
    compare(
        f"{size}/log_softmax",
        lambda: [uniform(shape)],
        lambda x: ops.log_softmax(x, 1),
        None,
        lambda x: x.log_softmax(1),
    )
    compare(
        f"{size}/logsumexp",
        lambda: [uniform(shape)],
        lambda x: ops.logsumexp(x, 1),
        None,
        lambda x: x.logsumexp(1),
    )
    compare(
        f"{size}/cosine",
        lambda: two(shape),
        lambda x, y: ops.cosine_similarity(x, y, 1),
        None,
        functional.cosine_similarity,
    )
    compare(f"{size}/add-row", lambda: [uniform(shape), uniform(shape)[0]], *BINARY["add"])
    compare(
        f"{size}/add-column", lambda: [uniform(shape), uniform(shape)[:, :1].copy()], *BINARY["add"]
    )
    compare(
        f"{size}/add-transposed", lambda: [uniform(shape), uniform(shape[::-1]).T], *BINARY["add"]
    )
    compare(
        f"{size}/add-out",
        lambda: [*two(shape), np.empty(shape, np.float32)],
        lambda x, y, z: ops.add(x, y, out=z),
        lambda x, y, z: np.add(x, y, out=z),
        lambda x, y, z: torch.add(x, y, out=z),
    )
    for name in ("scale", "exp", "sum"):
        compare(f"{size}/{name}-strided", lambda: [uniform(wide)[:, ::2]], *UNARY[name])
        compare(f"{size}/{name}-sliced", lambda: [uniform(wide)[:, : shape[1]]], *UNARY[name])
    for dtype in ("float64", "float16", "int32", "uint8"):
        compare(f"{size}/add-{dtype}", lambda dtype=dtype: two(shape, dtype), *BINARY["add"])
        for name in ("sum", "max", "exp")[: 3 if dtype == "float64" else 2]:
            compare(
                f"{size}/{name}-{dtype}", lambda dtype=dtype: [uniform(shape, dtype)], *UNARY[name]
            )


def odd_shapes():
    for shape in [(100_000, 3), (30_000, 10), (5_000, 100), (3, 100_000)]:
        for axis in (0, 1):
            for name, functions in along(axis).items():
                compare(
                    f"{shape[0]}x{shape[1]}/{name}-axis{axis}",
                    lambda shape=shape: [uniform(shape)],
                    *functions,
                )
        compare(
            f"{shape[0]}x{shape[1]}/add-row",
            lambda shape=shape: [uniform(shape), uniform(shape)[0]],
            *BINARY["add"],
        )


def windows():
    def images():
        return [uniform((8, 64, 56, 56))]

    def pixels():
        return [uniform((8, 56, 56, 64)).transpose(0, 3, 1, 2)]

    for layout, arrays in [("nchw", images), ("nhwc", pixels)]:
        for name in ("max_pool2d", "avg_pool2d"):
            for window in [(2, 2, 0), (3, 2, 1), (3, 1, 1)]:
                ours, theirs = (
                    lambda x, m=module, n=name, w=window: getattr(m, n)(x, *w)
                    for module in (ops, functional)
                )
                compare(
                    f"windows/{name}-{layout}-k{window[0]}s{window[1]}", arrays, ours, None, theirs
                )
    compare(
        "windows/im2col",
        images,
        lambda x: ops.im2col(x, 3, padding=1),
        None,
        lambda x: functional.unfold(x, 3, padding=1),
    )
    compare(
        "windows/col2im",
        lambda: [uniform((8, 64, 3, 3, 56, 56))],
        lambda x: ops.col2im(x, 56, padding=1),
        None,
        lambda x: functional.fold(x.view(8, 576, -1), 56, 3, padding=1),
    )


def pairs():
    for rows, length in [(64, 64), (500, 256)]:
        for name, numpy, pytorch in [
            ("dot", lambda x, y: x @ y.T, lambda x, y: x @ y.T),
            ("euclidean", None, torch.cdist),
            ("manhattan", None, lambda x, y: torch.cdist(x, y, 1)),
        ]:
            ours = functools.partial(getattr(ops, name), all_pairs=True)
            compare(
                f"pairs/{name}-{rows}x{length}",
                lambda shape=(rows, length): two(shape),
                ours,
                numpy,
                pytorch,
            )
    compare(
        "pairs/dot-against-one",
        lambda: [uniform((4000, 256)), uniform((256,))],
        lambda x, y: ops.dot(x, y, 1),
        np.matmul,
        torch.mv,
    )


def batches():
    for length in (16, 100):
        rows = list(zip(*(rng.random((512, length), np.float32) for _ in range(3)), strict=True))

        def add_loop(rows=rows):
            for x, y, z in rows:
                np.add(x, y, z)

        def axpy_loop(rows=rows):
            for x, y, z in rows:
                np.add(0.5 * x, y, z)

        def dot_loop(rows=rows):
            for x, y, z in rows:
                z[0] = x.dot(y)

        add, axpy, dot = ops.Batch(), ops.Batch(), ops.Batch()
        for x, y, z in rows:
            add.append(ops.add, x, y, out=z)
            axpy.append(ops.axpy, 0.5, x, y, out=z)
            dot.append(ops.dot, x, y, out=z[0, ...])
        for name, batch, loop in [
            ("add", add, add_loop),
            ("axpy", axpy, axpy_loop),
            ("dot", dot, dot_loop),
        ]:
            harness.compare(f"ops/batch/512-{name}-{length}", batch.run, "a NumPy loop", loop)


def sparse():
    for count, shape in [(1000, (100, 100)), (1_000_000, (1000, 1000, 100))]:
        if not harness.wanted(f"ops/coo/sort-{count}"):
            continue
        indices = rng.integers(0, shape, (count, len(shape)))
        keys, values = indices.T[::-1].copy(), uniform((count,))
        harness.compare(
            f"ops/coo/sort-{count}",
            lambda i=indices, v=values, s=shape: ops.COO(i.copy(), v.copy(), s).sort(),
            "numpy.lexsort",
            lambda keys=keys: np.lexsort(keys),
        )
    for name, row in [("values", ()), ("rows", (64,))]:
        compare(
            f"coo/add-{name}",
            lambda row=row: [
                np.zeros((50_000, *row), np.float32),
                rng.integers(0, 50_000, 100_000),
                uniform((100_000, *row)),
            ],
            lambda dense, index, values: ops.COO(index[:, None], values, dense.shape).add_to(dense),
            None if row else np.add.at,
            lambda dense, index, values: dense.index_add_(0, index, values),
        )


if __name__ == "__main__":
    by_size("small", (10, 100))
    by_size("medium", (300, 500))
    by_size("large", (3000, 3000))
    odd_shapes()
    windows()
    pairs()
    batches()
    sparse()
    for name, summary in [("geometric-mean", statistics.geometric_mean), ("worst", min)]:
        if ratios:
            harness.report_amount(
                f"ops/{name}", "times as fast", summary(ratios), "the faster peer", 1
            )
