"""Files that NumPy, safetensors and PyTorch really wrote, and ours as they read them."""

import json
import pickle
import struct

import numpy as np
import pytest
import torch
from safetensors import deserialize, safe_open
from safetensors.torch import load_file, save_file

import shmbuf

NUMPY_CODES = ["b1", "i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8", "f2", "f4", "f8", "c8", "c16"]
NUMPY_CODES += ["f16", "c32"]
SAFETENSORS_DTYPES = [
    "bool",
    "int8",
    "int16",
    "int32",
    "int64",
    "uint8",
    "uint16",
    "uint32",
    "uint64",
    "float16",
    "bfloat16",
    "float32",
    "float64",
    "float8_e4m3fn",
    "float8_e5m2",
    "float8_e8m0fnu",
    "float8_e4m3fnuz",
    "float8_e5m2fnuz",
    "float4_e2m1fn_x2",
    "complex64",
]
SHAPES = [(), (0,), (3, 0, 2), (7,), (1, 5), (3, 4, 5)]


def random_array(code, shape):
    dtype = np.dtype(code)
    count = int(np.prod(shape, dtype=np.int64))
    limit = 2 if dtype.kind == "b" else 256
    noise = np.random.default_rng(count).integers(limit, size=count * dtype.itemsize, dtype="u1")
    return noise.view(dtype).reshape(shape)


def assert_same_array(got, want):
    native = want if want.dtype.isnative else want.byteswap().view(want.dtype.newbyteorder())
    assert (got.dtype, got.shape) == (native.dtype, native.shape)
    assert got.tobytes() == native.tobytes()


def only_array(path, **options):
    (tensor,) = shmbuf.load(path, **options).values()
    return tensor.numpy()


def bytes_of(tensor):
    return tensor.contiguous().reshape(-1).view(torch.uint8).numpy().tobytes()


def assert_same_tensors(got, want):
    assert sorted(got) == sorted(want)
    for name, tensor in want.items():
        mine = got[name].torch() if isinstance(got[name], shmbuf.Tensor) else got[name]
        assert (mine.dtype, mine.shape) == (tensor.dtype, tensor.shape)
        assert bytes_of(mine) == bytes_of(tensor)


@pytest.fixture
def every_dtype():
    """Odd sizes, which leave the wider ones unaligned when they are written in this order."""
    tensors = {"": torch.tensor(2.5), 'пусто/"\\\n\U0001f600': torch.empty(2, 0)}
    for name in SAFETENSORS_DTYPES:
        dtype = getattr(torch, name)
        noise = random_array("b1" if name == "bool" else "u1", (3, 5 * dtype.itemsize))
        tensors[name] = torch.from_numpy(noise).view(dtype)
    return tensors


@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("byte_order", "<>")
@pytest.mark.parametrize("version", [1, 2, 3])
def test_every_npy_that_numpy_writes_loads(tmp_path, version, byte_order, order):
    for code in NUMPY_CODES:
        for index, shape in enumerate(SHAPES):
            want = np.asarray(random_array(byte_order + code, shape), order=order)
            path = tmp_path / f"{code}-{index}.NPY"
            with path.open("wb") as file:
                np.lib.format.write_array(file, want, version=(version, 0))
            assert_same_array(only_array(path, mmap=index % 2 == 0), want)


def write_npy(path, header, size=96):
    text = header.encode()
    path.write_bytes(b"\x93NUMPY\1\0" + struct.pack("<H", len(text)) + text + bytes(range(size)))
    return path


def test_every_numeric_descr_is_read_as_numpy_reads_it(tmp_path):
    letters = "?" + np.typecodes["AllInteger"] + np.typecodes["AllFloat"]
    descrs = [order + code for order in ["", *"<>=|"] for code in [*letters, *NUMPY_CODES]]
    own = {name: kind for name, kind in np.sctypeDict.items() if kind.__module__ == "numpy"}
    descrs += [name for name, kind in own.items() if np.dtype(kind).kind in "biufc"]
    descrs += ["f04", "f 4", "()f4", "1f4", ">1f4", "(1,)>f4", (">i2", ()), ("<f8", (1,))]
    for index, descr in enumerate(descrs):
        header = repr({"descr": descr, "fortran_order": False, "shape": (3,)})
        path = write_npy(tmp_path / f"{index}.npy", header)
        assert_same_array(only_array(path), np.load(path))


@pytest.mark.filterwarnings("ignore:Reading `.npy`")
@pytest.mark.parametrize(
    "header",
    [
        "{u'descr': u'<i2', u'fortran_order': False, u'shape': (2L, 3L), }",
        '{"shape":(2,3),"fortran_order":True,"descr":">i2"}',
        "\t{ 'descr' : '''<i2''', # why\r\n 'shape' : ( +2 ,\n 0x3 , ) , 'fortran_order':False}",
        "{'descr': '<' 'i2', 'shape': (9,), 'fortran_order': True, 'shape': ()}\n",
        "{'descr': ('<i2'), 'shape': (0, 4), 'fortran_order': True}",
    ],
)
def test_headers_of_other_writers_and_trailing_data_are_read(tmp_path, header):
    path = write_npy(tmp_path / "a.npy", header)
    assert_same_array(only_array(path), np.load(path))
    shmbuf.convert(path, tmp_path / "b.npy")
    assert_same_array(np.load(tmp_path / "b.npy"), np.load(path))


def test_numpy_reads_every_npy_that_is_saved(tmp_path):
    for code in NUMPY_CODES:
        for index, shape in enumerate(SHAPES):
            want, path = random_array(code, shape).T, tmp_path / f"{code}-{index}.npy"
            shmbuf.save(path, {"x": want})
            assert_same_array(np.load(path), want)


def test_a_large_fortran_big_endian_npy_converts(tmp_path):
    want = np.asfortranarray(random_array(">f4", (1100, 1000)))
    np.save(tmp_path / "in.npy", want)
    shmbuf.convert(tmp_path / "in.npy", tmp_path / "packed.shmbuf", "lossless")
    shmbuf.convert(tmp_path / "packed.shmbuf", tmp_path / "out.npy")
    assert_same_array(np.load(tmp_path / "out.npy", mmap_mode="r"), want)


def test_numpy_may_save_over_a_loaded_file(tmp_path):
    want = random_array("i4", (100_000,))
    np.save(tmp_path / "x.npy", want)
    got = only_array(tmp_path / "x.npy")
    np.save(tmp_path / "x.npy", np.zeros(1))
    assert_same_array(got, want)


@pytest.mark.parametrize("mmap", [False, True])
def test_safetensors_of_every_dtype_load_with_their_metadata(tmp_path, every_dtype, mmap):
    metadata = {"format": "pt", "заметка": 'a "quoted"\nline'}
    save_file(every_dtype, tmp_path / "w.SafeTensors", metadata)
    loaded = shmbuf.load(tmp_path / "w.SafeTensors", mmap=mmap)
    assert_same_tensors(loaded, every_dtype)
    assert json.loads(bytes(loaded.meta)) == metadata


def test_safetensors_reads_what_is_saved(tmp_path, every_dtype):
    every_dtype["strided"] = torch.arange(12.0).reshape(3, 4).T
    shmbuf.save(tmp_path / "w.safetensors", every_dtype)
    assert_same_tensors(load_file(tmp_path / "w.safetensors"), every_dtype)
    assert_same_tensors(shmbuf.load(tmp_path / "w.safetensors", mmap=True), every_dtype)


@pytest.mark.parametrize("codec", ["raw", "lossless", "zstd", "gzip"])
def test_a_checkpoint_comes_back_through_a_frame(tmp_path, every_dtype, codec):
    save_file(every_dtype, tmp_path / "in.safetensors", {"format": "pt"})
    shmbuf.convert(tmp_path / "in.safetensors", tmp_path / "w.shmbuf", codec)
    shmbuf.convert(tmp_path / "w.shmbuf", tmp_path / "out.safetensors")
    assert_same_tensors(load_file(tmp_path / "out.safetensors"), every_dtype)
    with safe_open(tmp_path / "out.safetensors", "pt") as file:
        assert file.metadata() == {"format": "pt"}


def write_safetensors(path, header, data=b""):
    path.write_bytes(struct.pack("<Q", len(header)) + header + data)
    return path


@pytest.mark.parametrize(
    ("stored", "shape", "dtype", "loaded_shape"),
    [
        ("F4", [3, 4], "float4_e2m1fn_x2", (3, 2)),
        ("F4", [2, (1 << 20) + 1], "float4_e2m1fn", (2, (1 << 20) + 1)),
        ("F6_E2M3", [4, 3], "float6_e2m3fn", (4, 3)),
        ("F6_E3M2", [(1 << 20) + 4], "float6_e3m2fn", ((1 << 20) + 4,)),
        ("F6_E3M2", [0, 3], "float6_e3m2fn", (0, 3)),
    ],
)
def test_packed_floats_keep_their_bytes_and_shapes(tmp_path, stored, shape, dtype, loaded_shape):
    data = random_array("u1", (int(np.prod(shape)) * int(stored[1]) // 8,)).tobytes()
    header = {"x": {"dtype": stored, "shape": shape, "data_offsets": [0, len(data)]}}
    source = write_safetensors(tmp_path / "in.safetensors", json.dumps(header).encode(), data)
    assert shmbuf.describe(source).tensors["x"][:2] == (dtype, loaded_shape)
    shmbuf.convert(source, tmp_path / "x.shmbuf", "lossless")
    shmbuf.convert(tmp_path / "x.shmbuf", tmp_path / "0.safetensors")
    shmbuf.save(tmp_path / "1.safetensors", shmbuf.load(source))
    shmbuf.save(tmp_path / "2.safetensors", shmbuf.load(source, mmap=True))
    for copy in tmp_path.glob("?.safetensors"):
        assert deserialize(copy.read_bytes()) == deserialize(source.read_bytes())


def test_a_cast_leaves_opaque_tensors_as_they_are(tmp_path, every_dtype):
    names = ["float8_e8m0fnu", "float4_e2m1fn_x2", "complex64", "uint8"]
    kept = {name: every_dtype[name] for name in names}
    source, target = tmp_path / "in.safetensors", tmp_path / "out.safetensors"
    save_file({**kept, "w": torch.ones(2)}, source)
    want = {**kept, "w": torch.ones(2, dtype=torch.bfloat16)}
    assert_same_tensors(shmbuf.load(source, dtype="bfloat16"), want)
    shmbuf.convert(source, target, dtype="bfloat16")
    assert_same_tensors(load_file(target), want)
    with pytest.raises(ValueError, match="cannot be cast"):
        shmbuf.load(source, dtype="int8")


WITH_SPARE_MEMORY = """
import resource, sys, shmbuf
def spare(size):
    with open("/proc/self/statm") as file:
        used = int(file.read().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (used + size, resource.RLIM_INFINITY))
"""


def test_memory_stays_within_a_small_multiple_of_a_header(tmp_path, run_python):
    nested = b"[" + b"{}," * 3_000_000 + b"{}]"
    refused = write_safetensors(tmp_path / "refused", b'{"a":%s}' % nested)
    read = write_safetensors(tmp_path / "read", b'{"__metadata__":{"a":%s}}' % nested)
    run_python(
        WITH_SPARE_MEMORY
        + f"""
meta = b"{{" + b'"a":"",' * 1_000_000 + b'"a":""}}'
spare(1 << 20)
try:
    sys.exit(shmbuf.describe({str(read)!r}))
except MemoryError:
    pass
spare(50 << 20)
try:
    sys.exit(shmbuf.describe({str(refused)!r}))
except shmbuf.FormatError:
    pass
assert len(shmbuf.describe({str(read)!r}).meta) > {len(nested)}
shmbuf.save({str(tmp_path / "saved.safetensors")!r}, {{}}, meta=meta)
assert shmbuf.describe({str(tmp_path / "saved.safetensors")!r}).meta == meta
"""
    )


STATE = {"w": torch.ones(3)}
LOOKALIKES = {
    "PyTorch checkpoint": lambda file: torch.save(STATE, file),
    "old PyTorch": lambda file: torch.save(STATE, file, _use_new_zipfile_serialization=False),
    "Python pickle": lambda file: pickle.dump({"w": [1.0] * 9}, file),
    r"NumPy \.npz": lambda file: np.savez(file, w=np.ones(3)),
    r"\.npz archive": lambda file: np.savez_compressed(file, w=np.ones(3)),
    "pickle of Python objects": lambda file: np.save(file, np.array([{}, None])),
    "named fields": lambda file: np.save(file, np.zeros(2, [("a", "f4")])),
    "'<U4' is strings": lambda file: np.save(file, np.array(["text"])),
    "S4' is strings": lambda file: np.save(file, np.array([b"text"])),
    "dates or durations": lambda file: np.save(file, np.zeros(2, "datetime64[D]")),
}


@pytest.mark.parametrize("words", LOOKALIKES)
def test_a_file_of_another_kind_is_named(tmp_path, words):
    with (tmp_path / "model.bin").open("wb") as file:
        LOOKALIKES[words](file)
    with pytest.raises(ValueError, match=f"model.bin: .*{words}"):
        shmbuf.load(tmp_path / "model.bin")
