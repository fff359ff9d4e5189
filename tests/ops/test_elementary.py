"""exp, log and their kin, whose vector forms come from libraries that differ between hosts."""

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
