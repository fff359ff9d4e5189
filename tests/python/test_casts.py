"""Every code of the 8- and 16-bit dtypes, cast to every real dtype, against PyTorch."""

import pytest

import shmbuf

torch = pytest.importorskip("torch")

NARROW_FLOATS = ["float8_e4m3fn", "float8_e5m2", "float16", "bfloat16"]
FLOATS = [*NARROW_FLOATS, "float32", "float64"]
INTEGERS = ["int8", "uint8", "int16", "uint16", "int32", "uint32", "int64", "uint64"]
BITS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


@pytest.fixture(params=["portable", "avx2", "avx512"], autouse=True)
def isa(request):
    try:
        shmbuf.set_isa(request.param)
    except OSError as error:
        pytest.skip(str(error))
    yield
    shmbuf.set_isa(None)


@pytest.fixture(scope="module", autouse=True)
def one_pytorch_thread():
    """Its threads spin, which on a busy machine makes these many small calls very slow."""
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(before)


def every_code(name):
    dtype = getattr(torch, name)
    if dtype == torch.bool:
        return torch.tensor([False, True])
    return torch.arange(1 << 8 * dtype.itemsize).to(BITS[dtype.itemsize]).view(dtype)


def cast(values, name):
    return shmbuf.cast(values, name, out=torch.empty(values.shape, dtype=getattr(torch, name)))


def check_float_cast(values, name):
    # Some releases of PyTorch overflow to NaN here, and others saturate.
    held = values.float().clamp(-448, 448) if name == "float8_e4m3fn" else values
    got, want = cast(values, name), held.to(getattr(torch, name))
    bits = BITS[want.itemsize]
    wrong = got.view(bits) != want.view(bits)
    for side in (got, want):
        assert side.view(bits)[wrong].view(side.dtype).double().isnan().all(), name


def check_integer_cast(values, name):
    """PyTorch truncates and wraps around, so it is given the nearest value in range."""
    dtype = getattr(torch, name)
    limits = torch.iinfo(dtype)
    whole = values.double().nan_to_num().round()
    too_large = whole >= float(limits.max)
    want = whole.clamp(min=float(limits.min)).masked_fill(too_large, 0).to(dtype)
    bits = BITS[dtype.itemsize]
    want = torch.where(too_large, limits.max if limits.min else -1, want.view(bits))
    assert torch.equal(cast(values, name).view(bits), want), name


@pytest.mark.parametrize("source", ["bool", *INTEGERS[:4], *NARROW_FLOATS])
def test_every_narrow_code_casts_as_in_pytorch(source):
    values = every_code(source)
    for name in FLOATS:
        check_float_cast(values, name)
    for name in INTEGERS:
        check_integer_cast(values, name)
    assert torch.equal(cast(values, "bool"), values.double() != 0)


@pytest.mark.parametrize("name", NARROW_FLOATS)
def test_float32_at_and_beside_every_tie_casts_as_in_pytorch(name):
    # Ties of all four formats have 12 low zero bits.
    ties = (torch.arange(1 << 20) << 12).to(torch.int32)
    for offset in (-1, 0, 1):
        check_float_cast((ties + offset).view(torch.float32), name)


@pytest.mark.slow
@pytest.mark.parametrize("name", NARROW_FLOATS)
def test_every_float32_casts_as_in_pytorch(name):
    low_bits = torch.arange(1 << 22, dtype=torch.int32)
    for high_bits in range(-(1 << 31), 1 << 31, 1 << 22):
        check_float_cast((low_bits + high_bits).view(torch.float32), name)
