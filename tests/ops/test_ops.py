"""shmbuf.ops as its users meet it. The property checks are in ops_checks.py."""

import ast
import gc
import inspect
import itertools
import math
from pathlib import Path

import numpy as np
import ops_checks
import pytest
from ops_cases import INTEGERS, SEED, Cases

import shmbuf
from shmbuf import ops

HERE = Path(__file__).parent


@pytest.fixture
def rng():
    return np.random.default_rng(SEED)


@pytest.fixture(params=["portable", "avx2", "avx512"])
def isa(request):
    try:
        shmbuf.set_isa(request.param)
    except OSError as error:
        pytest.skip(error.strerror)
    yield request.param
    shmbuf.set_isa(None)


@pytest.fixture
def profiler():
    ops.reset_profile()
    ops.set_profiling(True)
    yield
    ops.set_profiling(False)


@pytest.mark.parametrize("check", ops_checks.CHECKS)
def test_agrees_with_numpy(check, isa):
    ops_checks.run(check, Cases(rounds=10, seed=[SEED, *isa.encode()]))


@pytest.mark.parametrize("check", ["binary", "selections", "float_totals", "distances", "softmax"])
def test_agrees_with_numpy_where_threads_share_the_work(check):
    ops_checks.run(check, Cases(rounds=4, largest=400_000))


def test_agrees_with_numpy_on_a_gpu(run_python, gpu_env):
    source = "import runpy; runpy.run_module('ops_checks', run_name='__main__')"
    run_python(f"import sys; sys.path.insert(0, {str(HERE)!r}); {source}", 6, env=gpu_env)


def test_dense_rows_of_floats_on_a_gpu(run_python, gpu_env):
    run_python(
        """
        import numpy as np, shmbuf
        from shmbuf import ops

        random = np.random.default_rng(1)
        for dtype, shape in ("float32", (3, 44_004)), ("float16", (5, 1028)), ("bfloat16", (9, 8)):
            x, y = random.integers(-9, 10, (2, *shape)).astype("float32")
            a, b = (shmbuf.asarray(each).astype(dtype).to("cuda:0") for each in (x, y))
            for got, want in [
                (ops.abs(a), abs(x)),
                (ops.subtract(3, a), 3 - x),
                (ops.subtract(a, b.astype("float32")), x - y),
                (ops.less(a, b), x < y),
                (ops.clip(a, b, 5), np.minimum(np.maximum(x, y), 5)),
                (ops.add(a[1], b[2], out=a.copy().reshape(-1, shape[0])[:, 0]), x[1] + y[2]),
                (ops.sum(a, out=np.empty(())), x.sum()),
                (ops.sum(a, 1, out=np.empty(shape[0])), x.sum(1)),
                (ops.argmax(a[:, 4:], 1), x[:, 4:].argmax(1)),
                (ops.argmin(a[:, 1:-3], 1), x[:, 1:-3].argmin(1)),
            ]:
                values = shmbuf.asarray(got).astype("float32").to("cpu").numpy()
                assert np.array_equal(values, want), dtype
        """,
        env=gpu_env,
    )


def test_rows_of_integers_on_a_gpu(run_python, gpu_env):
    run_python(
        """
        import numpy as np, shmbuf
        from shmbuf import ops

        random = np.random.default_rng(1)
        for dtype in "int8", "uint8", "int16", "uint16", "int32", "uint32", "int64", "uint64":
            limits = np.iinfo(dtype)
            x, y = random.integers(limits.min, limits.max, (2, 3, 1500), dtype, endpoint=True)
            a, b = (shmbuf.asarray(each).to("cuda:0") for each in (x, y))
            for got, want in [
                (ops.add(a, b), x + y),
                (ops.subtract(3, a), 3 - x),
                (ops.less(a, b), x < y),
                (ops.add(a, ops.less(a, b)), x + (x < y)),
                (ops.maximum(a, b[0]), np.maximum(x, y[0])),
                (ops.multiply(a[:, 1::2], b[:, :750]), x[:, 1::2] * y[:, :750]),
                (ops.add(a[1], b[2], out=a.copy().reshape(-1, 3)[:, 0]), x[1] + y[2]),
                (ops.divide(a, 4, out=np.empty(x.shape)), x / 4),
                (ops.sum(a), x.sum()),
                (ops.argmax(a, 1), x.argmax(1)),
                (ops.argmin(a[:, 1:-2], 1), x[:, 1:-2].argmin(1)),
            ]:
                assert np.array_equal(shmbuf.asarray(got).to("cpu").numpy(), want), dtype
        """,
        env=gpu_env,
    )


def test_operands_may_lie_on_any_device(run_python, gpu_env):
    run_python(
        """
        import numpy as np, shmbuf
        from shmbuf import ops

        x = np.arange(60_000, dtype=np.float32).reshape(300, 200) % 251
        first = shmbuf.asarray(x).to("cuda:0")
        last = shmbuf.asarray(x).to(shmbuf.cuda.device_count() - 1)
        ops.set_profiling(True)
        total = ops.add(x[0], last)
        assert total.device == last.device and (total.to("cpu").numpy() == x + x[0]).all()
        assert ops.profile()[0].causes == ("transfer",)
        assert ops.euclidean(first, last).item() == 0
        assert (ops.sum(first, 0, out=np.empty(200)) == x.sum(0)).all()
        assert ops.sum(first).item() == x.sum(dtype=np.float64)
        assert ops.argmax(first.T).item() == x.T.argmax()
        assert ops.max(shmbuf.encode(first, "bf16")).item() == 250
        assert ops.multiply(first.astype("bfloat16"), 2).to("cpu").tolist() == (2 * x).tolist()
        assert ops.max(first.astype("float8_e4m3fn")).item() == 256

        ops.register("doubled", lambda x, out: ops.add(x, x, out=out))
        batch = ops.Batch()
        twice = batch.append("doubled", first, out=first.copy())
        largest = batch.append(ops.max, twice[1], out=np.zeros(()))
        batch.run()
        assert largest == 500 == ops.max(ops.run("doubled", first)).item()
        """,
        env=gpu_env,
    )


def test_dtypes_promote_as_in_numpy():
    dtypes = ["bool", *INTEGERS, "float16", "float32", "float64"]
    for first, second in itertools.product(dtypes, [*dtypes, True, 1, 1.0]):
        x, y = np.ones(2, first), np.ones(2, second) if isinstance(second, str) else second
        for name in ["add", "multiply", "divide", "maximum", "power", "less"]:
            got, expected = ops.run(name, x, y).numpy(), getattr(np, name)(x, y)
            assert (got.dtype, got.tolist()) == (expected.dtype, expected.tolist()), (name, x, y)


def test_agrees_with_pytorch_where_numpy_has_nothing():
    torch = pytest.importorskip("torch")
    functional = torch.nn.functional
    x = torch.randn(2, 5, 12, 9, generator=torch.Generator().manual_seed(SEED))
    half, columns = x.bfloat16(), functional.unfold(x, (3, 2), 2, 1, 2)
    ours = ops.im2col(x, (3, 2), stride=2, padding=1, dilation=2)
    for got, expected in [
        (ops.add(half, half[0]), half + half[0]),
        (ops.add(half, x.half()), half + x.half()),
        (ops.multiply(half, x.int()), half * x.int()),
        (ops.sum(half, (0, 2)), half.sum((0, 2))),
        (ops.softmax(half, 1), half.softmax(1)),
        (ops.equal(half, half[0, 0, 0, 0].item() * 1.0001), half == half[0, 0, 0, 0]),
        (ops.sum(x.to(torch.float8_e5m2)), x.to(torch.float8_e5m2).float().sum()),
        (ops.max_pool2d(x, 3, 2, 1), functional.max_pool2d(x, 3, 2, 1)),
        (ops.avg_pool2d(x, 2), functional.avg_pool2d(x, 2)),
        (ops.lp_pool2d(x, 3), functional.lp_pool2d(x, 2, 3)),
        (ours.reshape(columns.shape), columns),
        (ops.col2im(ours, (12, 9), 2, 1, 2), functional.fold(columns, (12, 9), (3, 2), 2, 1, 2)),
        (ops.cosine_similarity(x, x * 0, 1), functional.cosine_similarity(x, x * 0)),
    ]:
        torch.testing.assert_close(torch.from_dlpack(got), expected)


def test_smooth_functions_are_accurate_over_all_floats(isa, rng):
    x = rng.integers(0, 2**32, 100_000, np.uint32).view(np.float32)
    x = np.concatenate([x, np.linspace(-105, 90, 100_000, dtype=np.float32)])
    for name in ["exp", "expm1", "log", "log1p", "sin", "cos", "tanh"]:
        with np.errstate(all="ignore"):
            exact = getattr(np, name)(x.astype(np.float64))
            got, rounded = ops.run(name, x).numpy(), exact.astype(np.float32)
            close = np.abs(got - exact) <= 4 * np.spacing(np.abs(rounded))
        assert (close | (got == rounded) | (np.isnan(got) & np.isnan(exact))).all(), name


def test_long_sums_are_as_accurate_as_numpys(rng):
    for make in [
        lambda n: np.full(n, rng.random(), np.float32),
        lambda n: rng.random(n, np.float32),
    ]:
        errors = []
        for x in map(make, 300 * rng.integers(100, 1000, 100)):
            exact = x.sum(dtype=np.float64)
            errors.append([ops.sum(x).item() / exact - 1, x.sum() / exact - 1])
        ours, numpys = np.linalg.norm(errors, axis=0)
        assert ours <= numpys
        for width in (3, 100):
            columns = x.reshape(-1, width)
            np.testing.assert_allclose(ops.sum(columns, 0), columns.sum(0, np.float64), rtol=4e-7)


def test_the_variance_survives_a_large_mean(rng):
    x = rng.standard_normal(10_000).astype(np.float32) + 10_000
    assert ops.var(x).item() == pytest.approx(x.var(dtype=np.float64), rel=1e-5)


def test_the_thread_count_changes_no_bit(rng):
    x, results = rng.standard_normal((3000, 301), np.float32), set()
    for threads in (1, 2, 5, None):
        shmbuf.set_num_threads(threads)
        parts = [
            ops.sum(x),
            ops.var(x, 0),
            ops.softmax(x, None),
            ops.sin(x.T),
            ops.dot(x[:99], x, all_pairs=True),
        ]
        results.add(b"".join(part.numpy().tobytes() for part in parts))
    assert len(results) == 1


@pytest.mark.parametrize("dtype", ["float32", "float64", "int32", "uint8"])
def test_long_and_alternating_rows_count_each_element_once(dtype, isa, rng):
    for length in [*range(32, 50), 4096, 8191, 8229, 32768, 40_001]:
        whole = rng.integers(1, 9, (2, 2 * length - 1)).astype(dtype)
        for x in (whole[:, :length], whole[:, ::2]):
            assert ops.sum(x, 1).tolist() == x.sum(1).tolist()
            assert ops.squared_norm(x, 1).tolist() == (x * x).sum(1).tolist()
            for place in rng.integers(0, length, 8):
                x[0, place] = 10
                assert ops.max(x, 1).tolist() == x.max(1).tolist()
                x[0, place] = 1


@pytest.mark.parametrize("name", ["add", "subtract", "multiply", "divide"])
@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_arithmetic_on_rows_of_halves_rounds_once(dtype, name, isa, rng):
    def floats(tensor):
        return np.from_dlpack(tensor.astype("float32"))

    values = rng.standard_normal((2, 3, 301), np.float32)
    values[0, 0, :3] = math.nan, math.inf, 65504
    x, y = (shmbuf.asarray(part).astype(dtype) for part in values)
    with np.errstate(all="ignore"):
        expected = floats(shmbuf.asarray(getattr(np, name)(floats(x), floats(y))).astype(dtype))
    run = getattr(ops, name)
    np.testing.assert_array_equal(floats(run(x[:, :200], y[:, :200])), expected[:, :200])
    np.testing.assert_array_equal(floats(run(x, y, out=x)), expected)


@pytest.mark.parametrize(
    "dtype", ["int8", "uint8", "int16", "int64", "float16", "float32", "float64"]
)
def test_thin_and_flat_arrays_reduce_along_either_axis(dtype, isa, rng):
    for rows, columns in [(9001, 5), (4100, 13), (700, 31), (3, 9000), (40, 77)]:
        wide = rng.integers(-2, 3, (rows, columns + 3)).astype(dtype)
        wide[:, 1] = 0
        for x in wide[:, :columns].copy(), wide[:, 3:], wide[:, :columns].T:
            for name, axis in itertools.product(
                ["sum", "min", "argmax", "any", "all", "count_nonzero"], [0, 1, None]
            ):
                exact = x.astype(float) if dtype.startswith("float") else x
                got = getattr(ops, name)(x, axis).numpy()
                assert (got == np.array(getattr(np, name)(exact, axis), got.dtype)).all(), (
                    name,
                    axis,
                )


def test_a_repeated_call_sees_what_has_changed(rng):
    def inputs():
        for dtype, rows in itertools.product(["float32", "float64"], [8, 4, 8]):
            x = rng.integers(1, 99, (rows, 8)).astype(dtype)
            yield from (x, x + 1, x.T, x, x[::-1], x[:, :4], x.ravel(), x)

    def check(name, x, *arguments, **options):
        got = np.from_dlpack(getattr(ops, name)(x, *arguments, **options))
        expected = getattr(np, name)(x, *arguments, **options)
        np.testing.assert_array_equal(got, expected, strict=True)

    for x in inputs():
        check("argmax", x, -1)
        check("multiply", x, 3)
    for x in inputs():
        for axis, keepdims in [(-1, False), (-1, True), (0, True), (None, True), ((), True)]:
            check("sum", x, axis, keepdims=keepdims)
        for number in (2, 2, 3, 0.5):
            check("subtract", x, number)
        check("subtract", x, 0.5, dtype="float64")
        check("less", x, 50)
        check("greater", x, 50)


def test_large_outputs_are_whole(rng):
    x = rng.random((2100, 2051), np.float32)
    assert np.array_equal(ops.add(x, x[0]), x + x[0])
    assert np.array_equal(ops.multiply(x, 2, out=np.empty(x.size + 1)[1:].reshape(x.shape)), 2 * x)


@pytest.mark.slow
def test_more_than_2_to_the_31_elements():
    x = np.ones(2**31 + 70, np.uint8)
    x[-3] = 9
    assert ops.argmax(x).item() == x.size - 3
    assert ops.sum(ops.add(x, 1, out=x)).item() == 2 * x.size + 8
    assert ops.max(x.reshape(2, -1), 1).tolist() == [2, 10]
    assert ops.sum(np.broadcast_to(np.float32(1), (2**16, 2**16))).item() == 2**32


def test_the_dtype_argument_casts_the_inputs_first():
    image = np.array([0, 51, 255], np.uint8)
    assert (
        ops.divide(image, 255, dtype="float32").numpy().tolist()
        == (image / np.float32(255)).tolist()
    )
    assert ops.add(image, image, dtype="int16").tolist() == [0, 102, 510]
    assert ops.add(image, image, out=np.empty(3)).tolist() == [0, 102, 254]
    assert ops.sum(image, dtype="uint8").item() == 50
    assert ops.max(np.array([127, 128]), dtype="int8").item() == 127


def test_integers_wrap_in_their_own_dtype_whatever_that_of_out(run_python, gpu_env):
    run_python(
        """
        import numpy as np, shmbuf

        for device in "cpu", "cuda:0":
            for dtype in "int8", "uint8", "int16", "uint16", "int32", "uint32":
                x = np.full(40, np.iinfo(dtype).max, dtype)
                out = shmbuf.zeros(40, "int64", device=device)
                shmbuf.ops.add(x, x, out=out)
                assert (out.to("cpu").numpy() == x + x).all(), (device, dtype)
        """,
        env=gpu_env,
    )


def test_numbers_past_the_dtype_compare_and_clip_exactly():
    image = np.array([0, 200], np.uint8)
    assert ops.less(image, 256).tolist() == ops.greater(image, -1).tolist() == [True, True]
    assert ops.clip(image, -5, 300).tolist() == [0, 200]
    assert ops.equal(np.array([2**64 - 1, 2**64 - 2], np.uint64), 2**64 - 1).tolist() == [
        True,
        False,
    ]
    largest = np.array([2**63 - 1])
    assert ops.less(largest, 2**63).item()
    assert not ops.equal(largest, 2**63).item()
    assert ops.count(np.array([0.9, 1.2, math.nan]), "==", 1, tolerance=0.15).item() == 1
    assert ops.count(np.array([0.9, 1.2, math.nan]), "!=", 1, tolerance=0.15).item() == 2


def test_integer_division_never_traps():
    x, y = np.array([-(2**63), 7, -7]), np.array([-1, 0, 2])
    assert ops.floor_divide(x, y).tolist() == [-(2**63), 0, -4]
    assert ops.remainder(x, y).tolist() == [0, 0, 1]
    assert ops.power(np.array([1, -1, 2]), np.array(-3)).tolist() == [1, -1, 0]


def test_empty_tensors_give_the_identity():
    nothing = np.empty((0, 2), np.float32)
    assert ops.any(nothing, 0).tolist() == [False, False]
    assert ops.all(nothing, 0).tolist() == [True, True]
    assert ops.max(nothing, 1).shape == (0,)


def test_a_new_result_keeps_the_order_of_its_input():
    x = np.ones((3, 4, 5), np.float32, order="F")
    assert ops.exp(x).numpy().flags.f_contiguous
    assert ops.add(np.ones(5), x).numpy().flags.f_contiguous
    assert ops.exp(np.broadcast_to(x[:1], x.shape)).is_contiguous


@pytest.mark.parametrize("spec", ["bf16", "int8", "threshold:1", "zstd"])
def test_encoded_operands_are_decoded(spec, rng):
    encoded = shmbuf.encode(rng.standard_normal((40, 30), np.float32), spec)
    plain = shmbuf.decode(encoded)
    assert np.array_equal(ops.add(encoded, encoded), ops.add(plain, plain))
    assert np.array_equal(ops.dot(encoded, plain[0], 1), ops.dot(plain, plain[0], 1))


X, BYTES, IMAGES = np.ones((2, 3), np.float32), np.ones(3, np.uint8), np.ones((1, 1, 4, 4))


@pytest.mark.parametrize(
    ("call", "error", "text"),
    [
        (lambda: ops.sum(X, 2), ValueError, "sum: axis 2 is out of range"),
        (lambda: ops.sum(X, (1, -1)), ValueError, "listed twice"),
        (lambda: ops.sum(X, 1.0), TypeError, "axis must be an integer"),
        (lambda: ops.sum(3), ValueError, "must be a tensor"),
        (lambda: ops.add(X, X.T), ValueError, r"\(2, 3\) and \(3, 2\) do not broadcast"),
        (lambda: ops.add(X, None), TypeError, "NoneType"),
        (lambda: ops.add(X, X, out=X.T), ValueError, "output's shape"),
        (lambda: ops.add(X[0], 1, out=BYTES), ValueError, "output is uint8"),
        (lambda: ops.add(X, 1, out=np.broadcast_to(X, X.shape)), ValueError, "read-only"),
        (
            lambda: ops.add(X, 1, out=np.lib.stride_tricks.as_strided(X, strides=(0, 4))),
            ValueError,
            "overlaps itself",
        ),
        (lambda: ops.add(X, 1, out=shmbuf.encode(X, "bf16")), ValueError, "encoded"),
        (lambda: ops.add(X, 1, dtype="int32"), ValueError, "cannot be computed on as int32"),
        (lambda: ops.add(BYTES, 256), OverflowError, "out of the range of uint8"),
        (lambda: ops.abs(X.astype(complex)), ValueError, "complex"),
        (lambda: ops.negative(X > 0), ValueError, "not defined for bool"),
        (lambda: ops.power(BYTES.astype(int), -1), ValueError, "negative power"),
        (lambda: ops.argmax(X[:0]), ValueError, "no element"),
        (lambda: ops.count(X, "=>"), ValueError, "condition"),
        (lambda: ops.count(X, "<", 1, tolerance=1), ValueError, "tolerance"),
        (lambda: ops.dot(X, X.T, all_pairs=True), ValueError, "differ along"),
        (lambda: ops.softmax(X), TypeError, "axis"),
        (lambda: ops.max_pool2d(X, 2), ValueError, "4 axes"),
        (lambda: ops.max_pool2d(IMAGES, 5), ValueError, "does not fit"),
        (lambda: ops.max_pool2d(IMAGES, 2, 0), ValueError, "stride"),
        (lambda: ops.im2col(IMAGES, 2, padding=2**30), ValueError, "too large"),
        (lambda: ops.col2im(ops.im2col(IMAGES, 2), 5), ValueError, "4 windows on its height"),
        (lambda: ops.run("summ", X), ValueError, "no operation called 'summ'"),
        (lambda: ops.register("sum", print), ValueError, "already"),
        (lambda: ops.COO(X, X, (2, 3)), ValueError, "int32 or int64"),
        (lambda: ops.COO(np.zeros((2, 1), int), X, (5, 4)), ValueError, "do not suit"),
    ],
)
def test_bad_calls_name_their_cause(call, error, text):
    with pytest.raises(error, match=text):
        call()


def test_a_batch_runs_on_what_its_tensors_hold_now():
    x, large, batch = np.zeros(4), np.zeros(100_000), ops.Batch()
    shifted = batch.append(ops.add, x, np.arange(4.0))
    total = batch.append("sum", shifted)
    assert batch.append(ops.add, large, total, out=large) is large
    with pytest.raises(ValueError, match="broadcast"):
        batch.append(ops.add, x, large)
    gc.collect()
    for fill in (1, 2):
        x[:] = fill
        batch.run()
    assert (len(batch), total.item(), large[-1]) == (3, 14, 24)


def test_a_batch_refuses_a_tensor_that_was_handed_over(name):
    batch = ops.Batch()
    result = batch.append(ops.exp, X)
    with shmbuf.listen(name), shmbuf.connect(name) as sender:
        sender.send(result)
        with pytest.raises(ValueError, match="handed over"):
            batch.run()


def test_registered_operations_run_alone_and_in_batches(name):
    kept = []

    def scaled(x, factor, out):
        kept.append(x)
        return ops.multiply(x, 1 / factor, out=out)

    ops.register(name, scaled)
    ops.register(name + "-same", lambda x, out: x)
    assert ops.run(name, np.full(2, 6.0), 2).tolist() == [3, 3]
    assert ops.run(name, shmbuf.encode(X, "bf16"), 4, out=np.empty((2, 3)))[0, 0] == 0.25
    assert not np.shares_memory(ops.run(name + "-same", X), X)
    gc.collect()
    assert kept[0].tolist() == [6, 6]
    with pytest.raises(ZeroDivisionError):
        ops.run(name, X, 0)

    batch = ops.Batch()
    total = batch.append(ops.sum, batch.append(name, X, 2, out=np.empty((2, 3))))
    with pytest.raises(ValueError, match="needs its output"):
        batch.append(name, X, 2)
    batch.run()
    assert total.item() == 3


def test_the_profiler_names_each_cause(profiler):
    x = np.ones((8, 8), np.float32)
    ops.exp(x)
    ops.exp(x)
    ops.abs(x[:, ::2])
    ops.add(x, x.T)
    ops.subtract(x, x[0])
    ops.max(x, 0)
    ops.sum(x.reshape(4, 4, 4), (0, 2))
    ops.norm(shmbuf.encode(x, "bf16"))
    ops.negative(x[1:], out=x[:-1])
    ops.set_profiling(False)
    ops.log(x[-1])
    assert {row.name: row.causes for row in ops.profile()} == {
        "exp": (),
        "abs": ("strided",),
        "add": ("mixed orders",),
        "subtract": (),
        "max": (),
        "sum": ("scattered",),
        "norm": ("decode",),
        "negative": ("overlap",),
    }
    assert [(row.calls, row.bytes) for row in ops.profile() if row.name == "exp"] == [(2, 1024)]
    ops.reset_profile()
    assert ops.profile() == []


def test_a_sparse_tensor_crosses_a_channel(name):
    coo = ops.COO(np.array([[1, 0], [0, 2], [1, 0]]), np.array([1, 2, 4], np.float32), (2, 3))
    with shmbuf.listen(name) as receiver, shmbuf.connect(name) as sender:
        sender.send(coo.tensors("gradient"), codec="bf16")
        received = ops.COO.from_tensors(receiver.recv(timeout=10, decode=False), "gradient")
    assert received.to_dense().tolist() == [[0, 0, 2], [5, 0, 0]]


def test_sparse_indices_of_any_width_sort(rng):
    shape = (3, 2**62, 2**40, 1, 2**63 - 1)
    indices = rng.integers(0, shape, (40, 5))[rng.integers(0, 40, (3000, 5)), np.arange(5)]
    order = np.lexsort(indices.T[::-1])
    coo = ops.COO(indices.copy(), np.arange(3000), shape)
    coo.sort()
    assert np.array_equal(coo.values, order)
    assert np.array_equal(coo.indices, indices[order])


@pytest.mark.parametrize("index", [-1, 3])
def test_a_sparse_index_out_of_bounds_changes_nothing(index):
    dense = np.zeros(3)
    with pytest.raises(IndexError, match=f"row 1 has the index {index}"):
        ops.COO(np.array([[0], [index]]), np.ones(2), (3,)).add_to(dense)
    assert not dense.any()


def test_the_stub_and_the_manual_have_every_function(root):
    tree = ast.parse((root / "python/shmbuf/_ops.pyi").read_text())
    declared = {node.name for node in tree.body if isinstance(node, ast.FunctionDef)}
    declared |= {node.target.id for node in tree.body if isinstance(node, ast.AnnAssign)}
    functions = {name for name, value in vars(ops).items() if inspect.isbuiltin(value)} - {
        "asarray"
    }
    assert {name for name in declared if name[0] != "_"} == {
        name for name in functions if name[0] != "_"
    }
    manual = (root / "docs/ops.md").read_text()
    assert [name for name in functions if name[0] != "_" and f"`{name}" not in manual] == []
