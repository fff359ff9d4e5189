"""Arrays of any library, layout and dtype are taken, and what cannot be honoured is refused."""

import ctypes
import pickle
import threading
from types import SimpleNamespace

import ml_dtypes
import numpy as np
import pytest
import torch
import torch.distributed as dist

import shmbuf
from shmbuf import _interop, ops

VALUES = np.arange(1, 201, dtype="float32").reshape(10, 20)


class DLPackOnly:
    def __init__(self, array):
        self.array = array

    def __dlpack__(self, **options):
        return self.array.__dlpack__(**options)

    def __dlpack_device__(self):
        return self.array.__dlpack_device__()


def misaligned():
    return np.frombuffer(bytearray(801), "float32", offset=1).reshape(10, 20)


def field(dtype):
    return np.zeros((10, 20), [("pad", "u1"), ("x", dtype)])["x"]


def interface_only(array):
    return SimpleNamespace(__array_interface__=array.__array_interface__, array=array)


# A NumPy array of zeros, and the form in which shmbuf gets it.
LAYOUTS = {
    "misaligned numpy": (misaligned, np.asarray),
    "misaligned torch": (misaligned, torch.from_numpy),
    "misaligned dlpack": (misaligned, DLPackOnly),
    "misaligned buffer": (misaligned, memoryview),
    "misaligned interface": (misaligned, interface_only),
    "odd strides": (lambda: field("f4"), np.asarray),
    "odd strides in a buffer": (lambda: field("f4"), memoryview),
    "big-endian": (lambda: np.zeros((10, 20), ">f4"), np.asarray),
    "big-endian buffer": (lambda: np.zeros((20, 10), ">f4").T, memoryview),
    "big-endian, odd and reversed": (lambda: field(">f4")[::-1], interface_only),
}


def make(layout, values=0):
    allocate, wrap = LAYOUTS[layout]
    array = allocate()
    array[:] = values
    return array, wrap(array)


def assigned(value):
    tensor = shmbuf.zeros(VALUES.shape)
    tensor[:] = value
    return tensor


@pytest.mark.parametrize("layout", LAYOUTS)
def test_any_layout_is_read_by_every_call(layout, name, store, tmp_path):
    _, given = make(layout, VALUES)
    shmbuf.put("entry", given)
    shmbuf.save(tmp_path / "a.safetensors", given)
    with shmbuf.listen(name) as listener, shmbuf.connect(name) as sender:
        sender.send(given)
        received = listener.recv().tensor
    for result in (
        received,
        shmbuf.open("entry").tensor,
        shmbuf.load(tmp_path / "a.safetensors").tensor,
        shmbuf.asarray(given),
        shmbuf.encode(given, "lossless"),
        shmbuf.Encoder("bf16").encode(given),
        shmbuf.cast(given, "float64"),
        shmbuf.accumulate([given, given], op="mean"),
        ops.maximum(given, 0),
        assigned(given),
    ):
        assert result.tolist() == VALUES.tolist()
    assert shmbuf.asarray(given).item(21) == 22


WRITES = {
    "decode": lambda out: shmbuf.decode(shmbuf.encode(VALUES, "lossless"), out),
    "cast": lambda out: shmbuf.cast(VALUES.astype("int16"), "float32", out=out),
    "accumulate": lambda out: shmbuf.accumulate([VALUES, out], out),
    "write_back": lambda out: shmbuf.accumulate([VALUES.copy(), out], write_back=True),
    "residual": lambda out: shmbuf.encode(VALUES, "threshold:1000", residual=out),
    "ops": lambda out: ops.add(VALUES, out, out=out),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_writes_reach_an_output_of_any_layout(layout):
    for label, write in WRITES.items():
        array, given = make(layout)
        write(given)
        assert np.array_equal(array, VALUES), label


@pytest.mark.parametrize("layout", LAYOUTS)
def test_collectives_write_any_layout_in_place(layout, name):
    results = {}

    def run(rank):
        (sent, first), (summed, second) = make(layout, VALUES * (1 - rank)), make(layout, VALUES)
        with shmbuf.Group(name, rank, 2, timeout=60) as group:
            group.broadcast(first)
            group.all_reduce(second)
            results[rank] = sent, summed / 2, group.all_gather(first).numpy()[1 - rank]

    other = threading.Thread(target=run, args=(1,))
    other.start()
    run(0)
    other.join()
    assert all(np.array_equal(array, VALUES) for array in results[0] + results[1])


@pytest.mark.parametrize("layout", [layout for layout in LAYOUTS if "misaligned" in layout])
def test_misaligned_memory_is_shared(layout):
    array, given = make(layout)
    tensor = shmbuf.asarray(given)
    tensor.view("uint8").view("float32")[:] = 3
    assert tensor.address == array.ctypes.data and (array == 3).all()


@pytest.mark.parametrize("dtype", [">c8", ">i2", ">u8", ">g", ">G"])
def test_each_part_of_a_big_endian_number_is_swapped(dtype):
    array = (np.arange(6) * (1 + 2j if dtype[1] in "cG" else 1)).astype(dtype)
    assert np.array_equal(shmbuf.asarray(array).numpy(), array)


def test_a_batch_refuses_an_input_that_it_could_only_snapshot():
    with pytest.raises(ValueError, match="must share"):
        ops.Batch().append(ops.add, np.ones(4, ">f4"), 1)


def frozen(array):
    array.flags.writeable = False
    return array


class LegacyWithInterface(DLPackOnly):
    def __dlpack__(self, stream=None):
        return self.array.__dlpack__()

    @property
    def __array_interface__(self):
        return frozen(self.array.view()).__array_interface__


@pytest.mark.parametrize(
    "make_immutable",
    [
        frozen,
        lambda x: DLPackOnly(frozen(x)),
        lambda x: interface_only(frozen(x)),
        lambda x: memoryview(x).toreadonly(),
        lambda x: frozen(x.astype(">f4")),
        LegacyWithInterface,
    ],
)
def test_an_immutable_array_is_read_but_never_written(make_immutable, name):
    assert_never_written(make_immutable(np.zeros_like(VALUES)), name)


def assert_never_written(given, name):
    with shmbuf.Group(name, 0, 1) as group:
        for write in (*WRITES.values(), group.all_reduce):
            with pytest.raises(ValueError, match="read-only"):
                write(given)
    tensor = shmbuf.asarray(given)
    tensor.torch().fill_(1)
    assert tensor.readonly and not shmbuf.decode(given).numpy().any()


def test_a_bare_capsule_is_written_only_if_its_flags_allow_it():
    out = np.zeros_like(VALUES)
    shmbuf.decode(VALUES, out.__dlpack__(max_version=(1, 0)))
    assert np.array_equal(out, VALUES)
    with pytest.raises(ValueError, match="read-only"):
        shmbuf.decode(VALUES, out.__dlpack__())


def test_pytorchs_lazy_bits_are_found_without_a_call():
    """Otherwise every torch.Tensor takes the slow path."""
    assert _interop._locate_lazy_bits(torch)[2].bit_count() == 3


def fake():
    with torch._subclasses.FakeTensorMode():
        return torch.ones(4)


def freed():
    tensor = torch.ones(4)
    tensor.untyped_storage().resize_(0)
    return tensor


def async_collective():
    from torch.distributed._functional_collectives import AsyncCollectiveTensor

    return AsyncCollectiveTensor(torch.ones(4))


class WithNulls(DLPackOnly):
    null_count = 1


ONES = torch.ones(4)
NOT_THEIR_MEMORY = {
    "filled": lambda: np.ma.masked_equal([1.0, -9], -9),
    "mask": lambda: SimpleNamespace(__array_interface__={**VALUES.__array_interface__, "mask": 1}),
    "unit": lambda: VALUES.view(type("Quantity", (np.ndarray,), {"unit": "m"})),
    "nulls": lambda: WithNulls(VALUES),
    "datetime64": lambda: np.datetime64("2020-01-01"),
    "no dtype": lambda: np.ones(2, ">m8[s]"),
    "to_dense": ONES.to_sparse,
    "sparse_csr": torch.eye(2).to_sparse_csr,
    "dequantize": lambda: torch.quantize_per_tensor(ONES, 0.1, 0, torch.qint8),
    "nested": lambda: torch.nested.nested_tensor([ONES, ONES]),
    "unbind": lambda: torch.nested.nested_tensor([ONES, ONES], layout=torch.jagged),
    "meta": lambda: ONES.to("meta"),
    "FakeTensor": fake,
    "get_mask": lambda: torch.masked.masked_tensor(ONES, ONES > 0),
    "module once": torch.nn.UninitializedParameter,
    "freed": freed,
    "wait": async_collective,
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("hint", NOT_THEIR_MEMORY)
def test_an_array_that_is_more_or_less_than_its_memory_is_refused(hint):
    given = NOT_THEIR_MEMORY[hint]()
    for call in (shmbuf.asarray, shmbuf.decode, lambda out: shmbuf.decode(ONES, out)):
        with pytest.raises(TypeError, match=hint):
            call(given)


def test_a_dtensors_error_says_what_to_call(monkeypatch):
    from torch.distributed.tensor import Shard, distribute_tensor, init_device_mesh

    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        sharded = distribute_tensor(ONES, init_device_mesh("cpu", (1,)), [Shard(0)])
        for given in (sharded, torch.nn.Parameter(sharded)):
            with pytest.raises(TypeError, match=r"full_tensor.*to_local"):
                shmbuf.decode(given)
    finally:
        dist.destroy_process_group()


@pytest.mark.parametrize(
    "lazy",
    [
        torch.tensor([1 + 2j, 3j]).conj(),
        torch.tensor([1 + 2j, 3j]).conj().imag,
        torch._neg_view(ONES),
        torch._neg_view(torch.arange(3)),
        torch._efficientzerotensor(3),
    ],
)
def test_a_lazy_view_is_read_by_value_and_never_written(lazy):
    values = (lazy + torch.zeros(())).tolist()
    assert shmbuf.decode(lazy).tolist() == shmbuf.asarray(lazy).tolist() == values
    assert shmbuf.asarray(lazy).readonly
    with pytest.raises(ValueError, match="cannot be written"):
        shmbuf.decode(shmbuf.decode(lazy), lazy)


def test_a_write_to_a_lazy_clone_leaves_its_original_alone():
    original = torch.zeros(4)
    shmbuf.decode(ONES, torch._lazy_clone(original))
    assert not original.any()


def test_an_output_whose_elements_overlap_is_refused():
    for write in (WRITES["decode"], WRITES["accumulate"], WRITES["ops"]):
        with pytest.raises(ValueError):
            write(torch.zeros(20).expand(10, 20))


def batch_into(out):
    batch = ops.Batch()
    batch.append(ops.add, VALUES, 1, out=out)
    return batch.run


def view_of(out):
    view = shmbuf.asarray(out)[1:]
    return lambda: view.__setitem__(0, 5)


@pytest.mark.parametrize(
    "prepare",
    [
        *(lambda out, write=write: lambda: write(out) for write in WRITES.values()),
        batch_into,
        view_of,
    ],
)
def test_autograd_notices_a_write_to_a_tensor_that_it_saved(prepare):
    weight, saved = torch.ones(10, 20, requires_grad=True), torch.zeros(10, 20)
    write = prepare(saved)
    loss = (weight * saved).sum()
    shmbuf.decode(saved)
    loss.backward(retain_graph=True)
    write()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_parameters_and_inference_tensors_are_written():
    with torch.inference_mode():
        inference = torch.zeros(4)
    for out in (torch.nn.Parameter(torch.zeros(4)), inference):
        assert shmbuf.decode(ONES, out).tolist() == [1] * 4


def test_a_view_cannot_write_what_a_send_has_handed_over(name):
    with shmbuf.listen(name) as listener, shmbuf.connect(name) as sender:
        tensor = shmbuf.zeros(1 << 16)
        view = tensor[1:][:4]
        sender.send(tensor)
        with pytest.raises(ValueError, match="handed"):
            view[:] = 1
        view.torch().fill_(1)
        assert view.readonly and not view.numpy().flags.writeable
        assert not listener.recv().tensor.numpy().any()


BYTES = np.arange(192, dtype="uint8").reshape(2, 96) % 2
TORCH_DTYPES = sorted(
    {str(d)[6:] for d in vars(torch).values() if isinstance(d, torch.dtype) and str(d)[6] != "q"}
)
NUMPY_DTYPES = {
    **{name: kind for name, kind in vars(ml_dtypes).items() if kind in np.sctypeDict.values()},
    **{np.dtype(code).name: code for code in "?bhilBHILefdFD"},
    "longdouble": np.longdouble,
    "clongdouble": np.clongdouble,
}


def carried(given, name):
    """The array as a Tensor, by each way in."""
    with shmbuf.listen(name) as listener, shmbuf.connect(name) as sender:
        sender.send(given)
        received = listener.recv().tensor
    tensor = shmbuf.asarray(given)
    assert tensor.dtype in repr(tensor[0, :2]) and bytes(tensor) == BYTES.tobytes()
    again = tensor.view("uint8").view(given.dtype)
    return received, tensor, again, shmbuf.decode(given), pickle.loads(pickle.dumps(tensor.T)).T


@pytest.mark.filterwarnings("ignore:.*experimental")
@pytest.mark.parametrize("dtype", TORCH_DTYPES)
def test_every_dtype_of_pytorch_is_carried(dtype, name):
    given = torch.from_numpy(BYTES).view(getattr(torch, dtype))
    for tensor in carried(given, name):
        back = tensor.copy().torch()
        assert (tensor.dtype, back.dtype, back.shape) == (dtype, given.dtype, given.shape)
        assert np.array_equal(back.view(torch.uint8), BYTES)


@pytest.mark.parametrize("dtype", NUMPY_DTYPES)
def test_every_dtype_of_numpy_is_carried(dtype, name):
    given = BYTES.view(NUMPY_DTYPES[dtype])
    for tensor in carried(given, name):
        assert tensor.dtype == dtype
        for back in (tensor.numpy(), np.asarray(tensor), np.array(tensor)):
            assert (back.dtype, back.shape) == (given.dtype, given.shape)
            assert back.tobytes() == BYTES.tobytes() or "longdouble" in dtype
        assert bytes(tensor) == BYTES.tobytes()
        assert np.asarray(tensor).ctypes.data == tensor.address
    assert shmbuf.asarray(given[0, 0]).dtype == dtype


def test_jax_arrays_go_in_and_come_out_but_are_never_written(run_python, name):
    """In a process of its own, since JAX starts threads and other tests fork."""
    run_python(f"import test_inputs; test_inputs.check_jax({name!r})")


def check_jax(name):
    import jax.numpy as jnp

    zeros = jnp.zeros(VALUES.shape)
    assert_never_written(zeros, name)
    assert_never_written(DLPackOnly(zeros), name)
    with pytest.raises(ValueError, match="read-only"):
        shmbuf.decode(VALUES, zeros.__dlpack__())

    narrow = ["bfloat16", "float8_e4m3fnuz", "float4_e2m1fn", "int4", "uint2"]
    for dtype in ["bool", "int32", "float32", *narrow]:
        expected = np.array([[1, 0, 3], [2, 1, 1]]).astype(NUMPY_DTYPES[dtype])
        tensor = shmbuf.decode(jnp.asarray(expected))
        back = jnp.asarray(tensor)
        tensor.view("uint8")[:] = 0
        assert (tensor.dtype, back.dtype) == (dtype, expected.dtype)
        assert np.array_equal(back, expected), dtype


def test_a_dtype_that_a_library_lacks_names_the_way_to_its_bytes():
    for export, dtype, error in (
        (shmbuf.Tensor.torch, "float8_e3m4", TypeError),
        (shmbuf.Tensor.torch, "longdouble", TypeError),
        (np.asarray, "bits8", TypeError),
        (shmbuf.Tensor.tolist, "int4", TypeError),
        (shmbuf.Tensor.item, "complex32", TypeError),
        (lambda tensor: tensor.__setitem__(0, 1j), "complex32", TypeError),
        (memoryview, "bfloat16", BufferError),
        (torch.from_dlpack, "bits16", BufferError),
        (shmbuf.Tensor.__dlpack__, "int4", BufferError),
    ):
        with pytest.raises(error, match=r"view\('uint8'\)"):
            export(shmbuf.zeros(1, dtype))


class Relabelled(DLPackOnly):
    """Bytes, exported as `shape` elements of another DLPack type."""

    def __init__(self, data, shape, code, bits, lanes=1):
        super().__init__(np.frombuffer(bytearray(data), "uint8")[: shape[0]])
        self.type = bytes([code, bits, lanes, 0])

    def __dlpack__(self, **options):
        capsule = super().__dlpack__(**options)
        prototype = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
        managed = prototype(("PyCapsule_GetPointer", ctypes.pythonapi))(
            capsule, b"dltensor_versioned"
        )
        ctypes.memmove(managed + 52, self.type, 4)  # dl_tensor.dtype
        return capsule


def test_dlpacks_lanes_become_an_axis_and_packed_values_are_unpacked():
    assert shmbuf.asarray(Relabelled(range(6), [2], 1, 8, 3)).tolist() == [[0, 1, 2], [3, 4, 5]]
    sixes = sum(value << 6 * i for i, value in enumerate([1, 63, 32, 21])).to_bytes(4, "little")
    for given, dtype, expected in (
        (Relabelled(b"\x21\x0f\0", [3], 0, 4), "int4", [1, 2, 15]),
        (Relabelled(b"\x21\x43", [2], 1, 4, 2), "uint4", [[1, 2], [3, 4]]),
        (Relabelled(sixes, [4], 15, 6), "float6_e2m3fn", [1, 63, 32, 21]),
    ):
        tensor = shmbuf.asarray(given)
        assert (tensor.dtype, tensor.view("uint8").tolist()) == (dtype, expected)
        padded = shmbuf.asarray(DLPackOnly(tensor.copy()))
        assert (padded.dtype, padded.view("uint8").tolist()) == (dtype, expected)
        with pytest.raises(ValueError, match="packed"):
            shmbuf.decode(tensor, given)
