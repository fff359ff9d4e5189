"""Files that NumPy, safetensors and PyTorch really wrote, and ours as they read them."""

import json
import pickle

import numpy as np
import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

import shmbuf

NUMPY_CODES = ["b1", "i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8", "f2", "f4", "f8", "c8", "c16"]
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
    return np.from_dlpack(tensor)


def bytes_of(tensor):
    return tensor.contiguous().reshape(-1).view(torch.uint8).numpy().tobytes()


def assert_same_tensors(got, want):
    assert sorted(got) == sorted(want)
    for name, tensor in want.items():
        mine = torch.from_dlpack(got[name])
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


STATE = {"w": torch.ones(3)}
LOOKALIKES = {
    "PyTorch checkpoint": lambda file: torch.save(STATE, file),
    "old PyTorch": lambda file: torch.save(STATE, file, _use_new_zipfile_serialization=False),
    "Python pickle": lambda file: pickle.dump({"w": [1.0] * 9}, file),
    r"NumPy \.npz": lambda file: np.savez(file, w=np.ones(3)),
    r"\.npz archive": lambda file: np.savez_compressed(file, w=np.ones(3)),
    "pickle of Python objects": lambda file: np.save(file, np.array([{}, None])),
    "named fields": lambda file: np.save(file, np.zeros(2, [("a", "f4")])),
    "'<U4' is not supported": lambda file: np.save(file, np.array(["text"])),
}


@pytest.mark.parametrize("words", LOOKALIKES)
def test_a_file_of_another_kind_is_named(tmp_path, words):
    with (tmp_path / "model.bin").open("wb") as file:
        LOOKALIKES[words](file)
    with pytest.raises(ValueError, match=f"model.bin: .*{words}"):
        shmbuf.load(tmp_path / "model.bin")
