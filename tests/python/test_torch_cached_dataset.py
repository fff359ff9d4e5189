"""shmbuf.torch.CachedDataset, and tensors in a SharedList."""

import copy
import io
import multiprocessing
import os
import pickle
import resource
import signal
import threading
import warnings
import weakref

import numpy as np
import pytest

torch = pytest.importorskip("torch")

from shmbuf.torch import CachedDataset, DataLoader  # noqa: E402
from torch.utils import data  # noqa: E402
from torch_helpers import FORK, assert_same, join, odd_tensors, start  # noqa: E402

import shmbuf  # noqa: E402

LARGE = 1 << 16


class Counting(data.Dataset):
    """Counts its calls, in all processes."""

    classes = ("cat", "dog")

    def __init__(self, length=12, size=LARGE):
        self.length, self.size = length, size
        self.calls = torch.zeros(length, dtype=torch.int64).share_memory_()

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        self.calls[index] += 1
        return torch.full((self.size,), float(index)), index


class Batched(Counting):
    def __getitems__(self, indices):
        self.asked = indices
        return [self[index] for index in indices]


class Marked(torch.Tensor):
    pass


def add_one_in_place(sample):
    return sample[0].add_(1), sample[1]


def check_epoch(loader, added=0):
    seen = []
    for values, labels in loader:
        assert torch.equal(values, (labels + added).float()[:, None].expand_as(values))
        seen += labels.tolist()
    assert sorted(seen) == list(range(len(loader.dataset)))


@pytest.mark.parametrize(
    ("loader", "workers", "method"),
    [
        (data.DataLoader, 0, None),
        (data.DataLoader, 2, "fork"),
        (DataLoader, 2, "fork"),
        (DataLoader, 1, "spawn"),
    ],
)
def test_each_sample_is_made_once_for_all_workers_and_epochs(loader, workers, method):
    cached = CachedDataset(Counting(), transform=add_one_in_place)
    batches = loader(cached, 4, True, num_workers=workers, multiprocessing_context=method)
    for _ in range(1 if method == "spawn" else 3):
        check_epoch(batches, added=1)
    check_epoch(data.DataLoader(cached, 5), added=1)
    assert cached.calls.tolist() == [1] * 12
    assert cached.cached == 12


@pytest.mark.parametrize(("budget", "kept"), [(0, 0), (1 << 20, 3), (1e6, 3), (1 << 62, 12)])
def test_past_the_budget_it_calls_the_dataset(budget, kept):
    cached = CachedDataset(Counting(), budget)
    for _ in range(2):
        check_epoch(data.DataLoader(cached, 4))
    assert cached.calls.tolist() == [1] * kept + [2] * (12 - kept)
    assert cached.cached == kept
    assert cached.nbytes <= max(budget, 64)


@pytest.mark.parametrize("size", [4, LARGE])
def test_a_transform_alters_neither_the_cache_nor_the_dataset(size):
    sample = torch.zeros(size), np.zeros(size), [0]

    def spoil(parts):
        parts[0].add_(1)
        torch.from_numpy(parts[1]).add_(1)
        parts[2].append(1)
        return parts

    cached = CachedDataset([sample] * 2, transform=spoil)
    for index in (0, 1, 0, 1):
        assert_same(cached[index], (torch.ones(size), np.ones(size), [0, 1]))


def test_writing_to_a_first_read_changes_no_other_sample():
    cached = CachedDataset(torch.arange(8.0).unfold(0, 3, 1))
    cached[0].add_(100)
    assert [cached[index].tolist() for index in (0, 1)] == [[0, 1, 2], [1, 2, 3]]


def test_it_is_indexed_as_the_dataset_is():
    rows = torch.arange(20).view(10, 2)
    cached = CachedDataset(data.TensorDataset(rows))
    keys = [3, -1, 9, np.int64(4), torch.tensor(5), torch.tensor([5]), [1, 2], slice(2, 4)]
    for key in keys * 2:
        assert_same(cached[key], (rows[key],))
    assert cached.cached == 4
    assert len(cached) == len(list(cached)) == 10
    assert_same(data.Subset(cached, [7, 2]).__getitems__([1]), [(rows[2],)])
    for index in (10, -11):
        with pytest.raises(IndexError, match="out of bounds"):
            cached[index]
    keyed = CachedDataset({-1: "padding", 0: "first", 20: "far"})
    assert [keyed[key] for key in (-1, 0, 20)] == ["padding", "first", "far"]
    assert list(CachedDataset([])) == []
    assert list(CachedDataset([None])) * 2 == [None, None]


def test_other_attributes_are_the_datasets():
    dataset = Counting()
    cached = CachedDataset(dataset)
    assert (cached.classes, cached.dataset) == (("cat", "dog"), dataset)
    assert not hasattr(cached, "absent")
    with pytest.raises(AttributeError):
        cached.dataset = Counting()


def test_only_what_is_missing_is_asked_of_getitems():
    cached = CachedDataset(Batched(size=2), transform=add_one_in_place)
    cached[1]
    got = cached.__getitems__([0, 1, 11, 0])
    assert cached.dataset.asked == [0, 11, 0]
    assert [values[0].item() for values, _ in got] == [1, 2, 12, 1]

    class Doubled(CachedDataset):
        def __getitem__(self, index):
            return 2 * super().__getitem__(index)[1]

    assert Doubled(Batched()).__getitems__([1, 2]) == [2, 4]
    cached.dataset.__getitems__ = lambda indices: torch.zeros(len(indices))
    with pytest.raises(TypeError, match="a sample for each index"):
        cached.__getitems__([5])


def test_a_dataset_that_raises_is_asked_again():
    answers = {}

    class Flaky(Counting):
        def __getitem__(self, index):
            return answers[index]

    cached = CachedDataset(Flaky())
    with pytest.raises(KeyError):
        cached[0]
    answers[0] = threading.Lock()
    with pytest.raises(TypeError, match="pickle"):
        cached[0]
    answers[0] = "good"
    assert cached[0] == "good"
    answers.clear()
    assert cached[0] == "good"


def test_bad_arguments_are_named():
    class Stream(data.IterableDataset):
        def __len__(self):
            return 1

        def __iter__(self):
            yield 1

    for dataset in (Stream(), iter([1]), data.Dataset()):
        with pytest.raises(TypeError, match="must have a length and be indexed"):
            CachedDataset(dataset)
    with pytest.raises(ValueError, match="budget"):
        CachedDataset([1], budget=-1)
    with pytest.raises(TypeError, match="budget"):
        CachedDataset([1], budget=None)
    with pytest.raises(TypeError, match="transform"):
        CachedDataset([1], transform=3)


def test_ranks_share_a_name_and_a_length(name):
    dataset = Counting()
    ready, done = FORK.Event(), FORK.Event()

    def first_rank():
        cached = CachedDataset(dataset, name=name)
        check_epoch(data.DataLoader(cached, 4))
        ready.set()
        done.wait()

    rank = start(first_rank)
    ready.wait()
    cached = CachedDataset(dataset, name=name)
    done.set()
    join(rank)
    check_epoch(data.DataLoader(cached, 4))
    assert dataset.calls.tolist() == [1] * 12
    with pytest.raises(ValueError, match="length 12, and this one has length 13"):
        CachedDataset(Counting(13), name=name)
    with pytest.raises(ValueError, match="that of a cache"):
        shmbuf.SharedList([], name)


def test_workers_that_are_killed_leave_nothing_torn():
    cached = CachedDataset(Counting(120))

    def work():
        for index in range(len(cached)):
            cached[index]
        signal.pause()

    for round_ in range(1, 7):
        worker = start(work)
        while cached.cached < 10 * round_:
            os.sched_yield()
        worker.kill()
        worker.join()
    check_epoch(data.DataLoader(cached, 8))
    assert cached.cached >= 120 - 2 * 6  # a kill can also come between a store and its count


def test_a_shortage_of_memory_is_a_warning_and_the_dataset_goes_on():
    cached = CachedDataset(Counting())

    def read_with_little_memory():
        resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20, 1 << 20))
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            assert [label for _, label in cached] == list(range(12))
        assert ["cannot grow" in str(warning.message) for warning in caught] == [True]

    join(start(read_with_little_memory))
    assert cached.cached == 3


def test_a_deep_copy_or_a_plain_pickle_has_an_empty_cache_of_its_own():
    cached = CachedDataset([1, 2])
    assert list(cached) == [1, 2]
    for other in (copy.deepcopy(cached), pickle.loads(pickle.dumps(cached))):
        other.dataset[0] = 5
        assert list(other) == [5, 2]
    assert copy.copy(cached).cached == 2
    with multiprocessing.get_context("fork").Pool(1) as pool:
        assert pool.apply(getattr, (cached, "cached")) == 2


def test_pillow_images_are_cached_decoded():
    pillow = pytest.importorskip("PIL.Image")
    pixels = np.random.default_rng(0).integers(256, size=(30, 40, 3), dtype=np.uint8)
    files = []
    for kind, mode in (("JPEG", "RGB"), ("PNG", "RGBA"), ("PNG", "P"), ("BMP", "L")):
        files.append(io.BytesIO())
        pillow.fromarray(pixels).convert(mode).save(files[-1], kind)
    images = [pillow.open(file) for file in files]
    cached = CachedDataset(images, transform=lambda image: np.asarray(image.convert("RGB")))
    for _ in range(2):
        assert_same(list(cached), [np.asarray(image.convert("RGB")) for image in images])
    assert cached.cached == 4


@pytest.mark.filterwarnings("ignore")
def test_tensors_of_every_kind_come_back():
    tensors = odd_tensors()
    tensors["more sparse"] = [
        torch.eye(4).to_sparse_bsc(2),
        torch.eye(2).to_sparse().requires_grad_(),
    ]
    tensors["quantized"] = torch.quantize_per_tensor(torch.randn(9), 0.1, 0, torch.qint8)
    got = shmbuf.SharedList([tensors])[0]
    assert_same(got, tensors)
    assert_same(got["subclass"][1].note, {"scale": torch.tensor(2.0)})
    assert got["sparse"][0].is_coalesced()
    sparse = weakref.ref(got["sparse"][0])
    del got
    assert sparse() is None


def test_a_view_costs_only_its_own_bytes_and_keeps_its_order():
    whole = torch.randn(100, 3, 32, 32)
    views = [whole[5], whole[5].as_subclass(Marked), whole[:, 0, 0], whole[5].permute(1, 2, 0)]
    views += [torch.nn.Parameter(whole[5]), whole[0, 0, 0].expand(1000, 32)]
    shared = shmbuf.SharedList(views)
    assert_same(list(shared), views)
    assert shared.nbytes < 6 * whole[5].nbytes
    assert shared[3].stride() == views[3].stride()
