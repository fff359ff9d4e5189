"""DLPack and the buffer protocol, both ways."""

import array
import gc
import weakref

import numpy as np
import pytest
import torch

import shmbuf

NUMPY_DTYPES = [np.dtype(code).name for code in "?bhilBHILefdFD"]
DTYPES = [*NUMPY_DTYPES, "bfloat16", "float8_e4m3fn", "float8_e5m2"]


class Modern:
    """A library that is known by DLPack alone."""

    def __init__(self, array):
        self.array = array

    def __dlpack__(self, **options):
        return self.array.__dlpack__(**options)

    def __dlpack_device__(self):
        return self.array.__dlpack_device__()


class Legacy(Modern):
    def __dlpack__(self, stream=None):
        return self.array.__dlpack__()


@pytest.mark.parametrize("dtype", DTYPES)
def test_every_dtype_crosses_without_a_copy(dtype):
    original = torch.arange(6).reshape(2, 3).to(getattr(torch, dtype))
    tensor = shmbuf.asarray(original)
    assert (tensor.dtype, tensor.address) == (dtype, original.data_ptr())
    assert tensor.tolist() == original.tolist()
    in_dlpack = "float8" not in dtype or torch.__version__ >= "2.9"
    by_dlpack = map(torch.from_dlpack, (tensor, Legacy(tensor)) if in_dlpack else ())
    for back in (tensor.torch(), *by_dlpack):
        assert (back.dtype, back.data_ptr()) == (original.dtype, tensor.address)
    if dtype in NUMPY_DTYPES:
        again = shmbuf.asarray(memoryview(tensor))
        assert (again.dtype, again.shape, again.address) == (dtype, (2, 3), tensor.address)
        for back in (tensor.numpy(), np.asarray(tensor), np.from_dlpack(tensor)):
            assert (back.dtype, back.ctypes.data) == (dtype, tensor.address)


BASE = np.arange(24.0).reshape(4, 6)
AWKWARD = {
    "transposed": BASE.T,
    "reversed": BASE[::-1, ::-2],
    "repeated": np.broadcast_to(BASE[0], (3, 6)),
    "empty": BASE[:0],
    "rank 0": np.array(2.5),
    "scalar": np.float32(2.5),
    "big-endian": BASE.astype(">f4")[:, ::2],
    "unaligned": np.frombuffer(b"\0" + BASE.tobytes(), offset=1),
    "field": np.array([(1, 2.0), (3, 4.0)], "i1,f4")["f1"],
    "conjugate": torch.tensor([1 + 2j]).conj(),
    "negated": torch.tensor([1 + 2j, 3j]).conj().imag,
    "parameter": torch.nn.Parameter(torch.ones(3)),
    "array": array.array("h", [1, -2]),
}


@pytest.mark.parametrize("case", AWKWARD)
def test_any_layout_gives_the_right_values(case):
    given = AWKWARD[case]
    assert shmbuf.decode(given).tolist() == given.tolist()
    assert shmbuf.asarray(given).torch().tolist() == given.tolist()


@pytest.mark.parametrize("library", [Modern, Legacy])
def test_any_dlpack_producer_is_read_and_written(library):
    out = np.zeros((6, 4))
    shmbuf.decode(library(BASE.T), library(out))
    assert np.array_equal(out, BASE.T)


@pytest.mark.parametrize("given", [[1, 2], "text", 3, np.array(["a"]), np.array([None])])
def test_what_is_no_tensor_is_a_type_error(given):
    with pytest.raises(TypeError):
        shmbuf.asarray(given)


def test_an_export_keeps_its_memory_from_reuse():
    pool = shmbuf.Pool()
    for export in (
        torch.from_dlpack,
        np.from_dlpack,
        np.asarray,
        memoryview,
        shmbuf.Tensor.__dlpack__,
    ):
        held = export(shmbuf.zeros(1024, pool=pool))
        assert pool.stats().live == 4096
        del held
        assert pool.stats().live == 0


def test_a_tensor_keeps_the_array_that_it_shares_for_just_as_long():
    original = np.ones(4)
    alive = weakref.ref(original)
    exported = shmbuf.asarray(original).torch()
    del original
    assert alive() is not None
    del exported
    gc.collect()
    shmbuf.empty(1)
    assert alive() is None


def test_read_only_memory_is_never_written():
    data = bytes(8)
    tensor = shmbuf.asarray(data)
    assert tensor.readonly and not tensor.numpy().flags.writeable
    torch.from_dlpack(tensor).fill_(1)
    tensor.writable()[:] = 1
    with pytest.raises(ValueError, match="read-only"):
        tensor[0] = 1
    with pytest.raises(ValueError, match="read-only"):
        shmbuf.decode(np.ones(8, "uint8"), out=data)
    assert not any(data)


def test_an_encoded_tensor_is_not_mistaken_for_its_values():
    encoded = shmbuf.encode(BASE, "fp16")
    for export in (torch.from_dlpack, np.asarray, memoryview, shmbuf.Tensor.numpy):
        with pytest.raises(BufferError, match="decode"):
            export(encoded)


def test_without_ml_dtypes_numpy_never_takes_bfloat16_for_something_else(run_python):
    run_python("""
        import sys
        import numpy as np, pytest, shmbuf

        sys.modules["ml_dtypes"] = None
        for export in (shmbuf.Tensor.numpy, np.asarray):
            with pytest.raises(TypeError, match="install ml_dtypes"):
                export(shmbuf.zeros(2, "bfloat16"))
    """)


@pytest.mark.parametrize("dtype", [*NUMPY_DTYPES, "longdouble", "clongdouble"])
def test_numpy_gives_what_the_buffer_protocol_does(dtype):
    tensor = shmbuf.zeros((4, 6), dtype)
    for view in (tensor, tensor.T, tensor[::-1, ::2], tensor[:0], tensor[1, 2, ...]):
        ours, theirs = view.numpy(), np.asarray(memoryview(view))
        assert (ours.dtype, ours.shape, ours.flags) == (theirs.dtype, theirs.shape, theirs.flags)
        assert not ours.size or ours.__array_interface__ == theirs.__array_interface__


def test_a_read_only_numpy_export_cannot_be_made_writable():
    with pytest.raises(ValueError, match="WRITEABLE"):
        shmbuf.asarray(bytes(8)).numpy().flags.writeable = True


def test_asarray_keeps_the_memory_that_a_torch_tensor_is_pointed_away_from():
    source = torch.ones(1 << 20)
    tensor = shmbuf.asarray(source)
    source.data = torch.zeros(3)
    others = [torch.zeros(1 << 20) for _ in range(4)]
    assert tensor.numpy().all() and tensor.address not in [x.data_ptr() for x in others]


def test_torch_asarray_never_flattens():
    tensor = shmbuf.asarray(BASE)
    assert torch.asarray(tensor[0], dtype=torch.float64).tolist() == BASE[0].tolist()
    with pytest.raises(RuntimeError), pytest.warns(UserWarning, match=r"torch\(\) method"):
        torch.asarray(tensor)
    assert np.frombuffer(tensor).tolist() == BASE.ravel().tolist()
