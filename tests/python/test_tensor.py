"""Tensors and pools."""

import copy
import pickle
import random
import weakref

import numpy as np
import pytest

import shmbuf


def counting(*shape, dtype="int32"):
    array = np.arange(np.prod(shape, dtype=int)).astype(dtype).reshape(shape)
    return shmbuf.asarray(array).copy(), array


def test_a_new_tensor_describes_itself():
    tensor = shmbuf.zeros((2, 3), np.int16)
    assert (tensor.shape, tensor.strides, tensor.dtype) == ((2, 3), (3, 1), "int16")
    assert (tensor.ndim, tensor.size, tensor.itemsize, tensor.nbytes) == (2, 6, 2, 12)
    assert (tensor.device, tensor.codec, tensor.sent, len(tensor)) == ("cpu", "raw", None, 2)
    assert tensor.address % 256 == 0
    assert repr(tensor) == "<shmbuf.Tensor int16 (2, 3) on cpu: [[0, 0, 0], [0, 0, 0]]>"


@pytest.mark.parametrize(
    ("arguments", "error", "text"),
    [
        ({"shape": -1}, ValueError, "negative"),
        ({"shape": (1,) * 17}, ValueError, "limit"),
        ({"shape": (1 << 40, 1 << 40)}, ValueError, "too large"),
        ({"shape": 1 << 50}, MemoryError, "4 PiB"),
        ({"shape": 1.5}, TypeError, "integer"),
        ({"shape": 1, "dtype": "float31"}, ValueError, "float31"),
        ({"shape": 1, "device": "tpu"}, ValueError, "tpu"),
        ({"shape": 1, "node": "near"}, ValueError, "near"),
        ({"shape": 1, "pool": 3}, TypeError, "Pool"),
        ({"shape": 1, "colour": 3}, TypeError, "colour"),
    ],
)
def test_a_bad_argument_is_named(arguments, error, text):
    with pytest.raises(error, match=text):
        shmbuf.empty(**arguments)


def test_a_pool_keeps_to_its_budget_and_its_tensors_outlive_it():
    pool = shmbuf.Pool("test", budget=8 << 20)
    tensor = shmbuf.zeros(1 << 20, pool=pool)
    assert pool.stats().live == 4 << 20
    with pytest.raises(MemoryError, match="8 MiB"):
        shmbuf.empty(2 << 20, pool=pool)
    del pool
    tensor[-1] = 7
    assert tensor[-2:].tolist() == [0, 7]


def test_trimming_gives_idle_memory_back():
    pool = shmbuf.Pool()
    shmbuf.empty(1 << 20, pool=pool)
    assert pool.stats().idle >= 4 << 20
    pool.trim()
    assert pool.stats().size == 0


def random_index(generator):
    def bound():
        return generator.choice([None, generator.randint(-7, 7)])

    def part():
        step = generator.choice([None, 1, 2, -1, -3])
        return generator.choice(
            [generator.randint(-5, 5), slice(bound(), bound(), step), None, ...]
        )

    return tuple(part() for _ in range(generator.randint(0, 4)))


def test_indexing_and_assignment_agree_with_numpy():
    generator = random.Random(1)
    tensor, array = counting(4, 5, 3)
    for step in range(1000):
        index = random_index(generator)
        try:
            expected = array[index]
        except IndexError:
            with pytest.raises(IndexError):
                tensor[index]
            continue
        assert tensor[index].shape == expected.shape
        assert tensor[index].tolist() == expected.tolist()
        value = step if step % 2 else np.asarray(expected + 1.0)
        tensor[index] = array[index] = value
        assert np.array_equal(tensor, array)


def test_an_item_is_found_by_its_place_in_c_order():
    tensor, array = counting(2, 3, 4)
    places = range(-24, 24)
    assert [tensor.T[::-1].item(i) for i in places] == [array.T[::-1].item(i) for i in places]
    with pytest.raises(IndexError):
        tensor.item(24)


def test_assignment_reads_an_overlapping_source_first():
    tensor, array = counting(100_000)
    tensor[1:] = tensor[:-1]
    array[1:] = array[:-1]
    tensor[::-1] = tensor
    assert np.array_equal(tensor, array[::-1])


@pytest.mark.parametrize(
    ("dtype", "value"),
    [
        ("bool", True),
        ("int64", -(2**63)),
        ("uint64", 2**64 - 1),
        ("bfloat16", 1.5),
        ("float8_e5m2", -2.0),
        ("float64", 0.1),
        ("complex64", 1 - 2j),
        ("complex128", 0.1j),
    ],
)
def test_numbers_go_in_and_come_out_exactly(dtype, value):
    tensor = shmbuf.zeros(2, dtype)
    tensor[1] = value
    assert tensor.tolist() == [0, value]
    assert type(tensor[1].item()) is type(value)


def test_what_is_no_index_or_number_is_refused():
    tensor, _ = counting(3)
    for index in ([0, 1], True, 1.0, "x", tensor):
        with pytest.raises(TypeError):
            tensor[index]
    with pytest.raises(TypeError):
        tensor[0] = 1j
    with pytest.raises(TypeError):
        del tensor[0]
    with pytest.raises(ValueError, match="3 elements"):
        bool(tensor)
    assert [int(row) for row in tensor] == [0, 1, 2]


def test_views_share_memory_and_a_reshape_copies_only_if_it_must():
    tensor, array = counting(2, 3, 4)
    assert tensor.reshape(6, -1).address == tensor.address
    assert np.array_equal(tensor.transpose(1, -1, 0), array.transpose(1, 2, 0))
    assert np.array_equal(tensor.T.reshape((4, 6)), array.T.reshape(4, 6))
    assert np.array_equal(tensor.view("uint8"), array.view("uint8"))
    assert np.array_equal(tensor[:, 1].view("int64"), array[:, 1].view("int64"))
    for refused in (
        lambda: tensor.reshape(5),
        lambda: tensor.transpose(0, 0, 1),
        lambda: tensor.T.view("int8"),
        lambda: tensor[..., 1:3].view("int64"),
    ):
        with pytest.raises(ValueError):
            refused()


@pytest.mark.parametrize(
    "clone", [copy.copy, copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))]
)
def test_copies_and_pickles_hold_the_values(clone):
    tensor, array = counting(3, 4, dtype="float32")
    for original in (tensor, tensor.T, tensor[0, 0], tensor[:0], shmbuf.encode(array, "bf16")):
        made = clone(original)
        assert (made.shape, made.codec) == (original.shape, original.codec)
        assert made.tolist() == original.tolist()
        assert made.address != original.address


def test_the_module_needs_neither_numpy_nor_pytorch(run_python):
    run_python("""
        import array, sys
        sys.modules["numpy"] = sys.modules["torch"] = None
        import shmbuf

        x = array.array("f", [1, 2, 3])
        assert shmbuf.accumulate([x, shmbuf.encode(x, "bf16")]).tolist() == [2, 4, 6]
        assert not shmbuf.cuda.is_started()
    """)


def test_a_comparison_is_by_value_or_is_refused():
    tensor, array = counting(2, 3)
    assert tensor[1, 1] == 4 and tensor[1, 1] != 4.5 and 3 < tensor[1, 1] <= tensor[1, 2]
    assert 5 in tensor[1] and 0 not in tensor[1]
    assert (tensor == array).all()
    for other in (0, tensor.copy(), array.tolist()):
        with pytest.raises(ValueError, match="6 elements"):
            assert tensor == other
    assert tensor != "text" and tensor in [None, tensor]
    assert weakref.WeakKeyDictionary({tensor: 1})[tensor] == 1


def test_an_array_that_had_to_be_copied_cannot_be_written_in_vain():
    for array in (np.ones(3, ">f4"), np.ones(3, [("a", "f4"), ("b", "u1")])["a"]):
        tensor = shmbuf.asarray(array)
        assert tensor.tolist() == [1, 1, 1]
        with pytest.raises(ValueError, match="read-only"):
            tensor[0] = 2
