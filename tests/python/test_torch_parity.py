"""The loader and the queue deliver what PyTorch's deliver. SHMBUF_TEST_SEED changes the cases."""

import math
import os
import random

import numpy as np
import pytest

torch = pytest.importorskip("torch")

from shmbuf.torch import DataLoader, Queue  # noqa: E402
from torch.utils import data  # noqa: E402
from torch_helpers import FORK, Marked, Samples, assert_same, lies_in  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::DeprecationWarning")

SEED = os.environ.get("SHMBUF_TEST_SEED", "1")
COUNTS = [250, pytest.param(5000, marks=[pytest.mark.slow, pytest.mark.timeout(900)])]

# Sizes in bytes at which NumPy's unpickling, collation, inlining, the GIL and copying change.
THRESHOLDS = [1000, 2**12, 2**15, 2**15, 2**15, 2**16]
RARE_THRESHOLD = 2**21

ALL_DTYPES = sorted({v for v in vars(torch).values() if isinstance(v, torch.dtype)}, key=str)
DTYPES = [dtype for dtype in ALL_DTYPES if not str(dtype).startswith("torch.q")]
USUAL_DTYPES = [torch.float32, torch.complex64, torch.int64, torch.uint8, torch.bfloat16]
ARRAY_DTYPES = [
    *("?", "u1", "i2", "i8", "f2", "f4", "f8", "g", "c8", "c16", "G", ">f4", ">i8", ">c8"),
    *("M8[ns]", "m8[s]", "S3", "U2", ">U2", "V5", "u1,f8", ">i2,<f4"),
    np.dtype([("a", "u1"), ("b", "f4", (2,))], align=True),
    np.dtype("f4", metadata={"unit": "m"}),
]
try:
    import ml_dtypes

    ARRAY_DTYPES += [ml_dtypes.bfloat16, ml_dtypes.float8_e8m0fnu, ml_dtypes.int4]
except ImportError:
    pass


class Tagged(np.ndarray):
    pass


def random_shape(rng, item_size):
    """With a number of bytes at, or just either side of, a threshold; or tiny."""
    if rng.random() < 0.2:
        return [rng.choice([0, 1, 2, 3]) for _ in range(rng.randrange(5))]
    size = RARE_THRESHOLD if rng.random() < 0.02 else rng.choice(THRESHOLDS)
    shape = [rng.choice([1, 2, 4]) for _ in range(rng.randrange(4))]
    shape.append(max(size // item_size // math.prod(shape) + rng.choice([-1, 0, 1]), 1))
    return rng.sample(shape, len(shape))


def random_view(rng, item_size, make, permute, steps):
    """`make(shape)` is contiguous. The view has its axes in any order, and maybe gaps."""
    shape = random_shape(rng, item_size)
    gaps = rng.random() < 0.4
    stepped = rng.sample(range(4), 2)
    chosen = [rng.choice(steps) if gaps and axis in stepped else 1 for axis in range(len(shape))]
    margins = [rng.choice([0, 0, 1]) if gaps else 0 for _ in shape]
    axes = list(zip(shape, chosen, margins, strict=True))
    whole = make([size * abs(step) + margin for size, step, margin in axes])
    view = whole[(*(slice(None, None, step) for step in chosen), ...)]
    view = view[(*(slice(size) for size in shape), ...)]
    order = [*range(len(shape))]
    return permute(view, rng.choice([order, order[::-1], rng.sample(order, len(order))]))


def random_array(rng):
    dtype = np.dtype(rng.choice(ARRAY_DTYPES))

    def make(shape):
        offset = rng.choice([0, 0, 1])
        content = rng.randbytes(offset + math.prod(shape) * dtype.itemsize)
        content = bytes(byte & 1 for byte in content) if dtype == np.dtype(bool) else content
        memory = rng.choice([bytes, bytearray])(content)
        return np.ndarray(shape, dtype, memory, offset)

    array = random_view(rng, dtype.itemsize, make, np.transpose, [1, 1, 2, -1, 5])
    kind = rng.randrange(12)
    if kind == 0:
        return np.broadcast_to(array, (2, *array.shape))
    if kind == 1 and dtype.kind in "fi":
        return np.ma.masked_array(array, np.resize([True, False, False], array.shape))
    if kind == 2 and dtype.kind == "i":
        return array.astype(object)
    return array.view(Tagged) if kind == 3 else array


def random_tensor(rng):
    dtype = rng.choice(rng.choice([DTYPES, USUAL_DTYPES]))

    def make(shape):
        content = rng.randbytes(16 + math.prod(shape) * dtype.itemsize)
        memory = torch.frombuffer(bytearray(content), dtype=torch.uint8, offset=rng.choice([0, 1]))
        storage = (memory & 1 if dtype == torch.bool else memory).untyped_storage()
        return torch.empty(0, dtype=dtype).set_(storage, 0, shape)

    tensor = random_view(rng, dtype.itemsize, make, torch.permute, [1, 1, 2, 5])
    kind = rng.randrange(14)
    needs_grad = dtype in (torch.float32, torch.complex64) and rng.random() < 0.5
    if kind == 0:
        return tensor.expand(3, *tensor.shape)
    if kind == 1:
        return torch.nn.Parameter(tensor, needs_grad)
    if kind == 2:
        return tensor.detach().requires_grad_(needs_grad)
    if kind == 3 and tensor.numel() > 3:
        return tensor.unfold(0, tensor.shape[0] // 2 + 1, tensor.shape[0] // 4 + 1)
    if kind in (4, 5) and dtype in USUAL_DTYPES:
        lazy = rng.choice([tensor.conj(), tensor.conj().imag]) if dtype.is_complex else tensor
        return lazy.as_subclass(Marked)
    return tensor


def random_case(number):
    rng = random.Random(f"{SEED} {number}")
    return rng.choice([random_array, random_tensor])(rng)


def bits_of(tensor):
    """Any dtype's, without PyTorch's kernels, which many dtypes lack."""
    size = tensor.element_size()
    memory = torch.empty(0, dtype=torch.uint8).set_(tensor.untyped_storage()).numpy()
    if not tensor.numel():
        return b""
    strides = [stride * size for stride in tensor.stride()]
    offset = tensor.storage_offset() * size
    return np.ndarray(tensor.shape, f"V{size}", memory, offset, strides).tobytes()


def axis_order(tensor):
    axes = [axis for axis in range(tensor.ndim) if tensor.shape[axis] > 1]
    return sorted(axes, key=tensor.stride), [tensor.stride(axis) == 0 for axis in axes]


def observe(value):
    """All that a receiver could branch on, but the width of the gaps between elements."""
    if isinstance(value, np.ndarray):
        flags = value.flags
        plain = np.asarray(value)
        fields = [plain[name] for name in plain.dtype.names or ()] or [plain]
        content = plain.flat if plain.dtype == object else map(np.ndarray.tobytes, fields)
        return {
            "type": (type(value), value.dtype, value.dtype.str, value.dtype.metadata),
            "layout": (value.shape, value.strides),
            "flags": (flags.writeable, flags.aligned, flags.c_contiguous, flags.f_contiguous),
            "values": hash(tuple(content)),
            "mask": hash(np.ma.getmask(value).tobytes()),
        }
    formats = [torch.contiguous_format, torch.channels_last, torch.channels_last_3d]
    return {
        "type": (type(value), value.dtype, value.device),
        "layout": (value.shape, axis_order(value)),
        "contiguous": [value.is_contiguous(memory_format=each) for each in formats],
        "flags": (value.requires_grad, value.is_leaf, value.is_conj(), value.is_neg()),
        "aligned": value.data_ptr() % value.element_size() == 0 or not value.numel(),
        "values": hash(bits_of(value)),
    }


def keep(sample):
    return sample


def assert_same_deliveries(ours, theirs):
    for number, (got, want) in enumerate(zip(ours, theirs, strict=True)):
        assert observe(got) == observe(want), f"case {number} of seed {SEED}"


@pytest.mark.parametrize("count", COUNTS)
def test_a_loader_delivers_arrays_and_tensors_as_pytorchs_does(count):
    options = {"batch_size": None, "collate_fn": keep, "num_workers": 1, "timeout": 60}
    dataset = Samples(count, random_case)
    assert_same_deliveries(DataLoader(dataset, **options), data.DataLoader(dataset, **options))


@pytest.mark.parametrize("count", COUNTS)
def test_a_queue_delivers_arrays_and_tensors_as_pytorchs_does(count):
    def through(items):
        for number in range(count, 2 * count):
            items.put(random_case(number))
            yield items.get(timeout=60)
        items.close()

    assert_same_deliveries(through(Queue()), through(FORK.Queue()))


@pytest.mark.parametrize("count", COUNTS)
def test_default_collate_stacks_or_refuses_as_pytorchs_does(count):
    def outcomes(kind):
        dataset = Samples(2 * count, lambda index: random_case(-(index // 2)))
        batches = iter(kind(dataset, batch_size=2, num_workers=1, timeout=60))
        for _ in range(count):
            try:
                yield observe(next(batches))
            except (TypeError, ValueError, RuntimeError):
                yield None

    pairs = list(zip(outcomes(DataLoader), outcomes(data.DataLoader), strict=True))
    for number, (got, want) in enumerate(pairs):
        assert want is None or got == want, f"case {number} of seed {SEED}"
    assert sum(want is not None for _, want in pairs) > count // 3


def by_queue(value):
    items = Queue()
    items.put(value)
    return items.get()


def by_loader(value):
    (batch,) = DataLoader([0], num_workers=1, collate_fn=lambda _: value)
    return batch


both_ways = pytest.mark.parametrize("deliver", [by_queue, by_loader])


@both_ways
def test_every_dtype_arrives_bit_for_bit(deliver):
    memory = torch.randint(2, (2**16,), dtype=torch.uint8)
    sent = [memory[:size].clone().view(dtype) for dtype in DTYPES for size in (32, 2**16)]
    assert [*map(observe, deliver(sent))] == [*map(observe, sent)]


@both_ways
@pytest.mark.parametrize("length", [6, 2**16])
def test_what_pytorch_would_spoil_keeps_its_values(deliver, length):
    values = torch.randn(length, 2, dtype=torch.complex64).T
    real, scales, zeros = values.real.contiguous(), torch.tensor([0.1, 0.2]), torch.tensor([0, 1])
    sent = [
        values.conj(),
        values.conj().imag,
        torch.quantize_per_tensor(real, 0.1, 3, torch.qint8),
        torch.quantize_per_channel(real, scales, zeros, 0, torch.quint8),
        real.to_sparse().requires_grad_(),
    ]
    got = deliver(sent)
    assert_same(got, sent)
    assert [(t.is_conj(), t.is_neg(), t.stride()) for t in got[:2]] == [
        (False, False, t.stride()) for t in sent[:2]
    ]


@both_ways
@pytest.mark.parametrize("length", [64, 2**16])
def test_views_that_overlap_share_their_memory(deliver, length):
    def views():
        row = torch.arange(length, dtype=torch.int32)
        tied = torch.nn.Parameter(row.view(torch.float32))
        return row.view(torch.uint8)[1:], row[1:], row[2:-1], row.view(-1, 8).T, row[5], tied

    got, want = deliver(views()), views()
    assert_same(got, want)
    for each in got, want:
        each[2].add_(1)
    assert_same(got, want)


def test_an_array_shares_no_memory_with_the_batch_that_it_views():
    def collate(samples):
        batch = data.default_collate(samples)
        return batch, batch.numpy()

    ((tensor, array),) = DataLoader([torch.ones(2**14)] * 2, 2, num_workers=1, collate_fn=collate)
    array += 1
    assert tensor.unique().tolist() == [1]
    assert lies_in(torch.from_numpy(array), "shmbuf-segment")


def test_columns_of_a_large_matrix_cost_about_their_own_size(monkeypatch):
    monkeypatch.setenv("SHMBUF_BUDGET", "1M")
    matrix = torch.arange(2.0**21).view(2**13, -1)
    columns = [matrix[:, 0], matrix[:, 1:4].T]
    assert [*map(observe, by_queue(columns))] == [*map(observe, columns)]


def test_a_sparse_tensor_is_not_kept_alive():
    items = Queue()
    items.put(torch.ones(2**14).to_sparse())
    address = items.get().values().data_ptr()
    items.put(torch.ones(2**14).to_sparse())
    assert items.get().values().data_ptr() == address
