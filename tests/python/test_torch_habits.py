"""What people do with a loader, and what befalls its processes."""

import gc
import os
import resource
import signal
import sys

import pytest

torch = pytest.importorskip("torch")

from shmbuf.torch import DataLoader  # noqa: E402
from torch_helpers import (  # noqa: E402
    FORK,
    Samples,
    assert_same,
    check_numbered,
    in_child,
    lies_in,
    mappings,
    numbered,
    start,
)
from waiting import is_gone, wait_until  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

MIB = 2**20


def mapped_bytes():
    return sum(map(len, mappings("shmbuf-segment")))


def footprint():
    gc.collect()
    return len(os.listdir("/proc/self/fd")), mapped_bytes(), len(mappings("shmbuf-queue"))


def assert_no_growth(before):
    """The progress thread closes a fork's descriptor in its own time, an earlier test's too."""
    wait_until(lambda: all(now <= then for now, then in zip(footprint(), before, strict=True)))


def labels_of(batches):
    return [label for batch in batches for label in check_numbered(batch)]


@pytest.mark.parametrize("persistent", [False, True])
def test_kept_batches_keep_their_values(persistent):
    loader = DataLoader(Samples(200, numbered), 4, num_workers=2, persistent_workers=persistent)
    first, second = list(loader), list(loader)
    del loader
    assert labels_of(first) == labels_of(second) == [*range(200)]


@pytest.mark.parametrize(("budget", "batch_size"), [(4, 4), (2, 64)], ids=["in all", "at once"])
def test_a_list_of_batches_may_pass_the_budget(monkeypatch, budget, batch_size):
    monkeypatch.setenv("SHMBUF_BUDGET", f"{budget}M")
    before = footprint()[1]
    loader = DataLoader(Samples(512, numbered), batch_size, num_workers=2, persistent_workers=True)
    next(iter(loader))
    batches = list(loader)
    assert labels_of(batches) == [*range(512)]
    assert not lies_in(batches[-1][0], "shmbuf")
    assert mapped_bytes() - before <= (2 * budget + 2) * MIB


def test_the_pool_is_used_again_once_the_list_is_gone(monkeypatch):
    monkeypatch.setenv("SHMBUF_BUDGET", "4M")
    loader = DataLoader(Samples(256, numbered), 4, num_workers=1, persistent_workers=True)
    assert not lies_in(list(loader)[-1][0], "shmbuf")
    assert all(lies_in(images, "shmbuf-segment") for images, _ in loader)


@pytest.mark.parametrize(
    "count", [3000, pytest.param(100_000, marks=[pytest.mark.slow, pytest.mark.timeout(900)])]
)
def test_kept_labels_keep_no_batch_alive_with_few_descriptors(count):
    image = torch.zeros(9000)

    def train():
        limit = 64 + len(os.listdir("/proc/self/fd")) - 4  # on top of the test runner's
        resource.setrlimit(resource.RLIMIT_NOFILE, (limit, limit))
        before, labels = mapped_bytes(), []
        dataset = Samples(count, lambda index: (image, index))
        loader = DataLoader(dataset, num_workers=2, persistent_workers=True)
        labels.extend(label for _, label in loader)
        assert torch.equal(torch.cat(labels), torch.arange(count))
        assert mapped_bytes() - before <= 8 * MIB

    in_child(train)


def test_edits_in_place_reach_no_other_batch():
    source = torch.arange(20000.0)
    for options in ({"batch_size": 2}, {"batch_size": None}):
        previous = None
        for batch in DataLoader(Samples(12, lambda _: source), num_workers=2, **options):
            assert torch.equal(batch, source.expand_as(batch))
            assert previous is None or (previous == -1).all()
            previous = batch.fill_(-1)


def test_a_batch_that_the_worker_keeps_is_not_edited_by_later_ones():
    kept = []

    def collate(samples):
        if not kept:
            kept.append(torch.utils.data.default_collate(samples))
        return kept[0], torch.utils.data.default_collate(samples)

    for first, _ in DataLoader(Samples(40, numbered), 2, num_workers=1, collate_fn=collate):
        assert check_numbered(first) == [0, 1]


@pytest.mark.parametrize("persistent", [False, True])
def test_breaking_again_and_again_leaks_nothing(persistent):
    before = footprint()
    loader = DataLoader(Samples(400, numbered), 4, num_workers=2, persistent_workers=persistent)
    for _ in range(200 if persistent else 10):
        for number, batch in enumerate(loader):
            assert check_numbered(batch)[0] == 4 * number
            if number == 2:
                break
        assert mapped_bytes() - before[1] <= 16 * MIB
    del loader, batch
    assert_no_growth(before)


def test_a_batch_of_many_small_tensors():
    def collate(indices):
        return [torch.arange(index % 70) + index for index in indices]

    batches = list(DataLoader(range(3000), 1000, num_workers=2, collate_fn=collate))
    assert_same(batches, [collate(range(first, first + 1000)) for first in (0, 1000, 2000)])


def test_a_batch_of_very_many_large_tensors():
    def collate(indices):
        return [torch.utils.data.default_collate([torch.full((8200,), i * 1.0)]) for i in indices]

    (batch,) = DataLoader(range(1100), 1100, num_workers=1, collate_fn=collate)
    assert [part.unique().item() for part in batch] == [*range(1100)]


def test_a_deep_prefetch_does_not_block():
    loader = DataLoader(Samples(2500, numbered), num_workers=2, prefetch_factor=1000)
    assert labels_of(loader) == [*range(2500)]


def test_long_lists_of_indices_do_not_block():
    loader = DataLoader(range(5 * 65536), 65536, num_workers=2, collate_fn=torch.tensor)
    assert torch.equal(torch.cat(list(loader)), torch.arange(5 * 65536))


def test_a_batch_stays_right_in_a_forked_child():
    batches = iter(DataLoader(Samples(400, numbered), 4, num_workers=1))
    held, go = [next(batches)], FORK.Event()

    def check():
        go.wait()
        sys.exit(check_numbered(held[0]) != [0, 1, 2, 3])

    child = start(check)
    held.clear()
    assert labels_of(batches) == [*range(4, 400)]
    go.set()
    child.join()
    assert child.exitcode == 0


def test_a_forked_child_that_finalizes_the_iterator_leaves_the_workers_alone():
    held = [iter(DataLoader(Samples(80, numbered), 4, num_workers=2))]
    next(held[0])

    def finalize():
        sys.unraisablehook = lambda _: None  # PyTorch complains that the workers are not its own
        held.clear()

    in_child(finalize)
    assert labels_of(held[0]) == [*range(4, 80)]


@pytest.mark.parametrize(
    "end", [lambda: os.kill(os.getpid(), signal.SIGKILL), sys.exit], ids=["killed", "exits"]
)
def test_the_end_of_a_worker_is_an_error_that_names_it(end):
    pid = FORK.RawValue("i")

    def make(index):
        if index == 9:
            pid.value = os.getpid()
            end()
        return index

    def train():
        with pytest.raises(RuntimeError, match="DataLoader worker") as caught:
            list(DataLoader(Samples(100, make), num_workers=2))
        assert str(pid.value) in str(caught.value)

    in_child(train)


def test_a_killed_trainer_leaves_nothing():
    reader, writer = FORK.Pipe(duplex=False)
    files = set(os.listdir("/dev/shm"))

    def train():
        batches = iter(DataLoader(Samples(99, lambda _: os.getpid()), num_workers=2))
        writer.send([next(batches).item(), next(batches).item()])
        signal.pause()

    trainer = start(train)
    workers = reader.recv()
    ours = {name for name in set(os.listdir("/dev/shm")) - files if str(trainer.pid) in name}
    trainer.kill()
    wait_until(lambda: all(map(is_gone, workers)))
    trainer.join()
    assert len(set(workers)) == 2
    assert not ours


def test_ctrl_c_ends_a_wait_for_a_batch():
    go = FORK.Event()

    def make(index):
        os.kill(os.getppid(), signal.SIGINT)
        go.wait()
        return index

    def train():
        signal.signal(signal.SIGINT, signal.default_int_handler)
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
        batches = iter(DataLoader(Samples(1, make), num_workers=1))
        with pytest.raises(KeyboardInterrupt):
            signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGINT])
            next(batches)
        go.set()
        assert next(batches).item() == 0

    in_child(train)
