"""Seeded property checks of shmbuf.ops against NumPy in float64, for any device.

Each `check_*` takes a `Cases`. Run as a program, this makes them all on a GPU.
"""

import sys
import warnings

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from ops_cases import FLOATS, INTEGERS, Cases, cast, compare, float_of, host, wide

import shmbuf
from shmbuf import ops

# NumPy gives these exactly, and in the same dtype.
EXACT_UNARY = "negative abs sign square floor ceil trunc logical_not isnan isinf isfinite"
EXACT_BINARY = (
    "add subtract multiply divide floor_divide remainder fmod minimum maximum equal not_equal less "
    "less_equal greater greater_equal logical_and logical_or logical_xor"
)
SMOOTH = {
    **{
        f.__name__: f
        for f in (np.sqrt, np.exp, np.expm1, np.log, np.log1p, np.sin, np.cos, np.tanh)
    },
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "leaky_relu": lambda x: np.where(x > 0, x, x * 0.01),
}


def check_unary(cases):
    for name in [
        *EXACT_UNARY.split(),
        *SMOOTH,
        "nan_to_num",
        "round",
        "relu",
        "reciprocal",
    ] * cases.rounds:
        dtype = cases.pick(FLOATS * 3 + INTEGERS)
        x, given = cases.array(
            cases.shape(), dtype, None if dtype in FLOATS else name not in SMOOTH
        )
        if name in SMOOTH:
            expected = cast(SMOOTH[name](wide(x)), np.result_type(dtype, np.float16))
        elif name == "reciprocal":
            expected = cast(1 / wide(x), float_of(dtype))
        else:
            expected = np.maximum(x, 0) if name == "relu" else getattr(np, name)(x)
        cases.call(name, expected, given, scale=0)


def check_binary(cases):
    for name in EXACT_BINARY.split() * 2 * cases.rounds:
        shape, dtype = cases.shape(), cases.pick(FLOATS * 2 + INTEGERS)
        alike = dtype == "uint64" or cases.chance(0.6)
        other = dtype if alike else cases.pick([*FLOATS, *INTEGERS[:-1], "bool"])
        pairs = [cases.array(shape, dtype), cases.array(cases.narrowed(shape), other)]
        if cases.chance(0.25):
            pairs[1] = (cases.pick([0, 2, 7, 0.5, 2.25, True]),) * 2
        (x, given_x), (y, given_y) = pairs[:: cases.pick([1, -1])]
        cases.call(name, getattr(np, name)(x, y), given_x, given_y, scale=0)


def check_mixed_signs(cases):
    """No dtype holds both, and float64 would make neighbours past 2 ** 53 equal."""
    unsigned = np.array([0, 1, 2**53, 2**53 + 1, 2**63 - 2, 2**63 - 1, 2**63, 2**64 - 1], "uint64")
    wide = np.array([-(2**63), -1, 0, 2**53, 2**53 + 1, 2**63 - 1], "int64")
    for signed in wide[:, None], np.array([[-128], [-1], [1]], "int8"):
        for x, y in (unsigned, signed), (signed, unsigned):
            exact, placed = (x.astype(object), y.astype(object)), (cases.place(x), cases.place(y))
            for name in "equal", "not_equal", "less", "less_equal", "greater", "greater_equal":
                cases.call(name, getattr(np, name)(*exact), *placed)
            cases.call("hamming", np.not_equal(*exact).mean(1), *placed, axis=1)


def check_other_elementwise(cases):
    for _ in range(3 * cases.rounds):
        shape, dtype = cases.shape(), cases.pick(FLOATS * 2 + INTEGERS)
        (x, a), (y, b), (z, c) = (cases.array(cases.narrowed(shape), dtype) for _ in range(3))
        condition, d = cases.array(shape, cases.pick(["bool", "float64", "int32"]))
        cases.call("where", np.where(condition, x, y), d, a, b)
        cases.call("clip", np.minimum(np.maximum(x, y), z), a, b, c)
        cases.call("clip", np.minimum(x, 3), a, max=3)
        if dtype in INTEGERS:
            exponent = cases.pick([0, 1, 2, 5])
            cases.call("power", np.power(x, exponent), a, exponent)
            cases.call("axpy", np.add(np.multiply(x, y), z), a, b, c)
            continue
        exponent = cases.pick([0, 1, 2, 3, -1, 1.5])
        cases.call("power", cast(np.power(wide(x), exponent), dtype), a, exponent, scale=0)
        cases.call("power", cast(np.power(wide(x), wide(y)), dtype), a, b, scale=0)
        cases.call("axpy", cast(0.5 * wide(y) + z, dtype), 0.5, b, c)
        cases.call("nan_to_num", np.nan_to_num(x, nan=1, posinf=2, neginf=3), a, 1, 2, 3)
        if dtype != "float16":
            cases.call("isclose", np.isclose(x, y, 0.5, 0.25), a, b, rtol=0.5, atol=0.25)


def logsumexp(x, **along):
    shift = np.nan_to_num(
        np.max(x, along["axis"], keepdims=True, initial=-np.inf), posinf=0, neginf=0
    )
    result = np.log(np.sum(np.exp(x - shift), **along))
    return result + shift.reshape(result.shape)


def spanned(x, axis):
    return (
        tuple(range(x.ndim))
        if axis is None
        else tuple(sorted(int(a) % x.ndim for a in np.ravel(axis)))
    )


def flat_index(find, x, axis, keepdims):
    """NumPy's argmin or argmax, for several axes too."""
    axes = spanned(x, axis)
    others = [a for a in range(x.ndim) if a not in axes]
    rows = x.transpose([*others, *axes])
    found = find(rows.reshape(*rows.shape[: len(others)], -1), axis=-1)
    return np.expand_dims(found, axes) if keepdims else found


CONDITIONS = {
    "==": np.equal,
    "!=": np.not_equal,
    "<": np.less,
    "<=": np.less_equal,
    ">": np.greater,
    ">=": np.greater_equal,
    "abs<": lambda x, v: np.abs(wide(x)) < v,
    "abs<=": lambda x, v: np.abs(wide(x)) <= v,
    "abs>": lambda x, v: np.abs(wide(x)) > v,
    "abs>=": lambda x, v: np.abs(wide(x)) >= v,
    "nan": lambda x, _: np.isnan(x),
    "inf": lambda x, _: np.isinf(x),
    "finite": lambda x, _: np.isfinite(x),
}


def check_selections(cases):
    for _ in range(5 * cases.rounds):
        x, given = cases.array(
            cases.shape(empty=False), cases.pick([*FLOATS * 2, *INTEGERS, "bool"])
        )
        along = {"axis": cases.axes(x.ndim), "keepdims": cases.chance(0.3)}
        for name in ["min", "max", "any", "all"]:
            cases.call(name, getattr(np, name)(x, **along), given, **along)
        cases.call("count_nonzero", np.sum(x != 0, **along), given, **along)
        condition, value = cases.pick(list(CONDITIONS)), cases.pick([0, 1, 2.5, -300])
        expected = np.sum(CONDITIONS[condition](x, value), **along)
        cases.call("count", expected, given, condition, value, **along)
        magnitudes = np.abs(x.astype(np.int64) if x.dtype.kind == "i" else x)
        for name in ["argmin", "argmax"]:
            cases.call(name, flat_index(getattr(np, name), x, **along), given, **along)
            cases.call(
                "abs_" + name, flat_index(getattr(np, name), magnitudes, **along), given, **along
            )
        places = flat_index(np.argmax, x, along["axis"], True)
        axes = spanned(x, along["axis"])
        numbers = np.arange(x.size // places.size).reshape(
            [n if a in axes else 1 for a, n in enumerate(x.shape)]
        )
        cases.call("is_max", numbers == places, given, along["axis"])


def check_integer_totals(cases):
    for _ in range(3 * cases.rounds):
        x, given = cases.array(cases.shape(), cases.pick([*INTEGERS, "bool"]))
        along = {"axis": cases.axes(x.ndim), "keepdims": cases.chance(0.3)}
        total = np.sum(x, **along)
        widened = x.astype(total.dtype)
        cases.call("sum", total, given, **along)
        cases.call("prod", np.prod(x, **along), given, **along)
        cases.call("abs_sum", np.sum(np.abs(widened), **along), given, **along)
        cases.call("dot", np.sum(widened * widened, **along), given, given, **along)
        cases.call(
            "mean", np.mean(x, **along), given, **along, scale=np.abs(wide(x)).max(initial=0)
        )
        if x.size:
            cases.call("abs_max", np.max(np.abs(widened), **along), given, **along)


def check_float_totals(cases):
    for _ in range(4 * cases.rounds):
        dtype = cases.pick(FLOATS)
        x, given = cases.array(cases.shape(), dtype, cases.chance(0.15))
        along = {"axis": cases.axes(x.ndim), "keepdims": cases.chance(0.3)}
        x, size, ddof, p = wide(x), np.abs(wide(x)), cases.pick([0, 1]), cases.pick([1, 2, 3, 0.5])
        references = [
            ("sum", np.sum(x, **along), {"scale": np.nan_to_num(np.sum(size, **along), posinf=0)}),
            ("mean", np.mean(x, **along), {}),
            ("abs_sum", np.sum(size, **along), {}),
            ("abs_mean", np.mean(size, **along), {}),
            ("squared_norm", np.sum(x * x, **along), {}),
            ("norm", np.sum(size**p, **along) ** (1 / p), {"ord": p}),
            ("norm", np.max(size, initial=0, **along), {"ord": np.inf}),
            ("norm", np.sum(x != 0, **along), {"ord": 0}),
            ("var", np.var(x, ddof=ddof, **along), {"ddof": ddof}),
            ("std", np.std(x, ddof=ddof, **along), {"ddof": ddof}),
            ("logsumexp", logsumexp(x, **along), {}),
        ]
        if x.size:
            references += [
                ("abs_min", np.min(size, **along), {}),
                ("abs_max", np.max(size, **along), {}),
            ]
        for name, expected, options in references:
            cases.call(name, cast(expected, dtype), given, **along, **options)
        factors = cast(
            cases.rng.choice([1, -1, 2, 0.5], x.shape, p=[0.499, 0.499, 0.001, 0.001]), dtype
        )
        cases.call(
            "prod", cast(np.prod(wide(factors), **along), dtype), cases.place(factors), **along
        )


def distances(x, y, **along):
    x, y = np.broadcast_arrays(wide(x), wide(y))
    dot = np.sum(x * y, **along)
    norms = np.sqrt(np.sum(x * x, **along) * np.sum(y * y, **along))
    cosine = np.where(norms == 0, 0, dot / norms)
    low, high = np.sum(np.minimum(x, y), **along), np.sum(np.maximum(x, y), **along)
    return {
        "dot": dot,
        "cosine_similarity": cosine,
        "cosine_distance": 1 - cosine,
        "euclidean": np.sqrt(np.sum((x - y) ** 2, **along)),
        "manhattan": np.sum(np.abs(x - y), **along),
        "jaccard": np.where(high == 0, 0, 1 - low / high),
        "hamming": np.mean(x != y, **along),
    }


def check_distances(cases):
    def magnitudes(shape, dtype):
        values = np.asarray(np.abs(cases.values(shape, dtype, False)))
        return values, cases.place(values)

    for _ in range(3 * cases.rounds):
        shape, dtype = cases.shape(), cases.pick(FLOATS)
        (x, a), (y, b) = magnitudes(shape, dtype), magnitudes(cases.narrowed(shape), dtype)
        along = {"axis": cases.axes(x.ndim), "keepdims": cases.chance(0.3)}
        for name, expected in distances(x, y, **along).items():
            cases.call(name, cast(expected, dtype), a, b, **along)

        rows, columns = (cases.pick([1, 3, 7, 20, 45, 100]) for _ in range(2))
        length = min(cases.pick([1, 5, 40, 300, 700]), 8 * cases.largest // (rows * columns))
        (x, a), (y, b) = magnitudes((rows, length), dtype), magnitudes((columns, length), dtype)
        for name, expected in distances(x[:, None], y[None], axis=-1).items():
            cases.call(name, cast(expected, dtype), a, b, all_pairs=True)


def check_softmax(cases):
    for _ in range(4 * cases.rounds):
        dtype = cases.pick(FLOATS)
        x = cases.values(cases.shape(), dtype, False)
        x = np.where(cases.rng.random(x.shape) < 0.1, -np.inf, x + 50).astype(dtype)
        given, axis = cases.place(x), cases.pick([cases.axes(x.ndim), -1 if x.ndim else None])
        shifted = wide(x) - np.max(x, axis, keepdims=True, initial=-np.inf)
        logs = shifted - np.log(np.sum(np.exp(shifted), axis, keepdims=True))
        s = np.exp(logs)
        cases.call("softmax", cast(s, dtype), given, axis, scale=1e-4)
        cases.call("log_softmax", cast(logs, dtype), given, axis)
        cases.call("softmax_derivative", cast(s * (1 - s), dtype), given, axis)
        (g, gradient), s = cases.array(x.shape, dtype, False), cast(s, dtype)
        expected = s * (wide(g) - np.sum(wide(g) * s, axis, keepdims=True))
        cases.call("softmax_backward", cast(expected, dtype), gradient, cases.place(s), axis)


def reference_columns(images, fill, kernel, stride, padding, dilation):
    reach = (np.array(kernel) - 1) * dilation + 1
    if padding == "same":
        sizes = np.array(images.shape[2:])
        total = np.maximum((-(-sizes // stride) - 1) * stride + reach - sizes, 0)
        pads = list(zip(total // 2, total - total // 2, strict=True))
    else:
        pads = [(p, p) for p in padding]
    padded = np.pad(images, [(0, 0), (0, 0), *pads], constant_values=fill)
    windows = sliding_window_view(padded, tuple(reach), (2, 3))
    return windows[:, :, :: stride[0], :: stride[1], :: dilation[0], :: dilation[1]].transpose(
        0, 1, 4, 5, 2, 3
    )


def check_windows(cases):
    def pair(choices):
        return cases.pick(choices), cases.pick(choices)

    for _ in range(3 * cases.rounds):
        dtype, last = cases.pick([*FLOATS, "uint8", "int32"]), cases.chance(0.4)
        channels, width = cases.pick(
            [(1, 8), (3, 9), (34, 8), (2, 75)][: 4 if cases.device == "cpu" else 2]
        )
        shape, kernel = (
            (cases.pick([1, 2]), channels, cases.pick([7, 10]), width),
            pair([1, 2, 3, 4]),
        )
        window = pair([1, 2, 3]), cases.pick(["same", pair([0, 1, 2])]), pair([1, 2])

        def laid_out(images, last=last):
            return images.transpose(0, 2, 3, 1) if last else images

        def columns(images, fill, settings=(kernel, *window)):
            return reference_columns(images, fill, *settings)

        x = cases.values(shape, dtype, dtype in FLOATS and cases.chance(0.2))
        given, cells = cases.place(laid_out(x)), columns(wide(x), 0)
        cases.call("im2col", columns(x, 7), given, kernel, *window, fill=7, channels_last=last)
        lowest = -np.inf if dtype in FLOATS else np.iinfo(dtype).min
        inside = columns(np.ones(shape), 0).sum((2, 3))
        for name, expected, options in [
            ("max_pool2d", columns(x, lowest).max((2, 3)), {}),
            ("avg_pool2d", cells.mean((2, 3)), {}),
            ("avg_pool2d", cells.sum((2, 3)) / inside, {"count_include_pad": False}),
            ("lp_pool2d", np.sqrt((cells**2).sum((2, 3))), {}),
            ("lp_pool2d", np.cbrt((np.abs(cells) ** 3).sum((2, 3))), {"p": 3}),
        ]:
            expected = cast(laid_out(expected), dtype if name == "max_pool2d" else float_of(dtype))
            cases.call(name, expected, given, kernel, *window, channels_last=last, **options)

        places = columns(np.arange(x.size).reshape(shape), x.size)
        values, given = cases.array(places.shape, dtype, False)
        sums = np.bincount(places.ravel(), values.ravel(), x.size + 1)[:-1].reshape(shape)
        cases.call(
            "col2im",
            cast(laid_out(sums), dtype),
            given,
            shape[2:],
            *window,
            channels_last=last,
            scale=5,
        )


def check_overlaps(cases):
    for _ in range(2 * cases.rounds):
        side = cases.pick([3, 33, 50])
        x = cases.values((side, side), "float32", False)

        def fresh(x=x):
            return shmbuf.asarray(x).copy().to(cases.device)

        t = fresh()
        compare(host(ops.add(t, t.T, out=t)), x + x.T, 0, "transposed")
        t = fresh()
        compare(host(ops.subtract(t[:-1], t[0], out=t[1:])), x[:-1] - x[0], 0, "shifted")
        t = fresh()
        compare(host(ops.multiply(t, 3, out=t)), x * 3, 0, "in place")
        t = fresh()
        compare(host(ops.sum(t, 0, out=t[:, 0])), x.sum(0), side, "reduced")
        for axis in (0, 1):
            t = fresh()
            expected = np.exp(x) / np.exp(x).sum(axis, keepdims=True)
            compare(host(ops.softmax(t, axis, out=t)), expected, 0, "softmax")
        t = fresh()
        compare(host(ops.is_max(t, 1, out=t)), np.eye(side, dtype=x.dtype)[x.argmax(1)], 0, "max")


def check_sparse(cases):
    for _ in range(3 * cases.rounds):
        dtype, count = cases.pick([*FLOATS, "int32", "uint8"]), cases.pick([0, 1, 9, 400])
        leading = [cases.pick([1, 3, 20]) for _ in range(cases.pick([1, 2, 3]))]
        further = cases.pick([(), (), (3,), (2, 5)])
        indices = cases.rng.integers(0, leading, (count, len(leading))).astype(
            cases.pick(["int32", "int64"])
        )
        values, given = cases.array((count, *further), dtype, False)
        coo = ops.COO(cases.place(indices), given, (*leading, *further))

        expected, dense = cases.array(coo.shape, dtype, False)
        np.add.at(expected, tuple(indices.T), 2 * values)
        coo.add_to(dense, 2)
        assert np.array_equal(host(dense), expected)

        expected = np.zeros(coo.shape, dtype)
        np.add.at(expected, tuple(indices.T), values)
        assert np.array_equal(host(coo.to_dense()), expected)
        merged, unique = coo.coalesce(), np.unique(indices, axis=0)
        compare(host(merged.indices), unique, 0, "coalesced indices")
        assert np.array_equal(host(merged.values), expected[tuple(unique.T)])

        coo.sort()
        order = np.lexsort(indices.T[::-1])
        assert np.array_equal(host(coo.indices), indices[order])
        assert np.array_equal(host(coo.values), values[order])


def check_batches(cases):
    """A batch gives what its calls give one by one, also where they depend on each other."""
    choices = [
        ("add", 2, {}),
        ("tanh", 1, {}),
        ("softmax", 1, {"axis": 1}),
        ("var", 1, {"axis": 0, "keepdims": True}),
        ("cosine_distance", 2, {"axis": 1, "keepdims": True}),
        ("argmax", 1, {"axis": 1, "keepdims": True}),
    ]
    for _ in range(cases.rounds):
        shape = cases.pick([(1, 7), (5, 64), (40, 3)])
        starts = [cases.values(shape, cases.pick(["float32", "float64"]), False) for _ in range(12)]
        ours, theirs = (
            [shmbuf.asarray(x).copy().to(cases.device) for x in starts] for _ in range(2)
        )
        batch, calls = ops.Batch(), []
        for _ in range(20):
            name, count, options = cases.pick(choices)
            *sources, target = (int(i) for i in cases.rng.integers(len(starts), size=count + 1))
            part = [np.s_[:1], np.s_[:, :1]][options["axis"]] if "keepdims" in options else ...
            batch.append(name, *(ours[i] for i in sources), out=ours[target][part], **options)
            calls.append(
                (name, [theirs[i] for i in sources], options | {"out": theirs[target][part]})
            )
        for _ in range(2):
            batch.run()
            for name, inputs, options in calls:
                ops.run(name, *inputs, **options)
        for got, expected in zip(ours, theirs, strict=True):
            assert np.array_equal(host(got), host(expected), equal_nan=True)


CHECKS = {name[6:]: check for name, check in list(globals().items()) if name.startswith("check_")}


def run(name, cases):
    with np.errstate(all="ignore"), warnings.catch_warnings():
        warnings.simplefilter("ignore", RuntimeWarning)
        CHECKS[name](cases)


if __name__ == "__main__":
    for check in sys.argv[2:] or CHECKS:
        run(check, Cases("cuda:0", int(sys.argv[1]), largest=3000))
