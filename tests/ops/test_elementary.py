"""exp, log, division and their kin, whose vector forms differ between tiers and hosts."""

import numpy as np
import pytest

import shmbuf
from shmbuf import ops

FUNCTIONS = ["exp", "expm1", "log", "log1p", "sin", "cos", "tanh"]


@pytest.fixture(params=["avx512", "avx2", "portable"], autouse=True)
def isa(request):
    try:
        shmbuf.set_isa(request.param)
    except OSError as error:
        pytest.skip(error.strerror)
    yield
    shmbuf.set_isa(None)


@pytest.fixture(params=[np.float32, np.float64])
def edges(request):
    """Values at the ends of the range, and on both sides of where exp() overflows."""
    info = np.finfo(request.param)
    highest = np.log(info.max)
    sizes = [0, info.smallest_subnormal, info.tiny, info.eps, 0.5, 1, 2, 3, 1e6, info.max / 3]
    sizes += [info.max, np.inf, np.nan, highest * (1 - 2 * info.eps), highest * (1 + 2 * info.eps)]
    return np.array([*sizes, *np.negative(sizes)], request.param)


def check(name, *inputs):
    with np.errstate(all="ignore"):
        exact = getattr(np, name)(*(x.astype(np.longdouble) for x in inputs))
        got, rounded = ops.run(name, *inputs).numpy(), exact.astype(inputs[0].dtype)
        close = np.abs(got - exact) <= 4 * np.spacing(np.abs(rounded))
    right = close & np.isfinite(got) | (got == rounded) | (np.isnan(got) & np.isnan(exact))
    assert right.all(), (name, [x[~right] for x in inputs], got[~right])


def test_the_ends_of_the_range_are_right(edges):
    for name in FUNCTIONS:
        check(name, edges)
    check("power", *(x.ravel() for x in np.meshgrid(edges, edges)))


def test_float64_is_within_4_units_in_the_last_place():
    rng = np.random.default_rng(0)
    x = np.concatenate(
        [rng.integers(0, 2**64, 5000, np.uint64).view(float), rng.normal(0, 9, 5000)]
    )
    for name in FUNCTIONS:
        check(name, x)


def test_float32_powers_are_within_4_units_in_the_last_place():
    rng = np.random.default_rng(0)
    x = np.concatenate(
        [rng.integers(0, 2**32, 20000, np.uint32).view("f4"), rng.random(20000, "f4") * 2]
    )
    with np.errstate(all="ignore"):
        y = (rng.uniform(-160, 140, len(x)) / np.log2(np.abs(x))).astype("f4")
    check("log", x)
    check("power", x, y)
    x[np.isnan(x)] = np.nan  # a signalling one to the power of 0 is NaN
    check("power", x, rng.integers(-4, 5, len(x)).astype("f4"))


def test_float64_exp_is_right_down_to_the_subnormals():
    check("exp", np.linspace(-750, 712, 30001))


def operands_of_any_size(dtype, count):
    """Strips of small values, which the vector loops take, and of large and special ones."""
    rng = np.random.default_rng(0)
    bits = 8 * np.dtype(dtype).itemsize
    raw = rng.integers(0, 256, (2, count, bits // 8), np.uint8).view(dtype)[..., 0]
    if np.issubdtype(dtype, np.integer):
        shifts = rng.integers(0, bits, (2, count // 64)).repeat(64, 1).astype(dtype)
        x, y = raw >> shifts
        x[:4], y[:4] = np.iinfo(dtype).min, np.array([0, -1, 1, 2]).astype(dtype)
        return np.concatenate([x, x * y, x * y - 1]), np.tile(y, 3)
    y = rng.normal(0, 3, count).astype(dtype)
    multiples = y * np.round(2.0 ** rng.uniform(0, bits - 7, count // 64)).repeat(64).astype(dtype)
    near = [np.nextafter(multiples, dtype(end)) for end in (np.inf, -np.inf)]
    return np.concatenate([raw[0], multiples, -multiples, *near]), np.concatenate(
        [raw[1], *[y] * 4]
    )


@pytest.mark.parametrize("name", ["fmod", "remainder", "floor_divide"])
def test_divisions_are_exact(name):
    integers = [np.int8, np.uint8, np.int16, np.uint16, np.int32, np.uint32, np.int64, np.uint64]
    for dtype in [*integers, np.float32, np.float64]:
        x, y = operands_of_any_size(dtype, 1 << 14)
        for divisor in y, y[100].item(), 7:
            with np.errstate(all="ignore"):
                got, expected = ops.run(name, x, divisor).numpy(), getattr(np, name)(x, divisor)
                # Past these, NumPy's quotient of floats is itself off by one.
                sure = np.abs(expected) < {np.float32: 2**22, np.float64: 2**51}.get(dtype, np.inf)
            sure |= name != "floor_divide" or dtype in integers
            np.testing.assert_array_equal(got[sure], expected[sure], strict=True)
            assert not (np.signbit(got) != np.signbit(expected))[expected == 0].any()


def test_powers_of_integers_wrap_around():
    for dtype in np.int8, np.uint8, np.int16, np.int32, np.int64, np.uint64:
        x, y = operands_of_any_size(dtype, 1 << 10)
        y = np.maximum(y, 0)
        np.testing.assert_array_equal(ops.power(x, y).numpy(), x**y)
