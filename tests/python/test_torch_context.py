"""The three ways in: loader_context(), shmbuf.torch.DataLoader and install()."""

import copy
import multiprocessing
import pickle
from concurrent.futures import ThreadPoolExecutor

import pytest

torch = pytest.importorskip("torch")

import shmbuf.torch  # noqa: E402
from shmbuf.torch import install, loader_context, uninstall  # noqa: E402
from torch.utils.data import DataLoader  # noqa: E402
from torch_helpers import (  # noqa: E402
    WAYS,
    Samples,
    assert_same,
    check_numbered,
    is_lent,
    loader_class,
    numbered,
    random_sample,
)

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def uses_shmbuf(loader):
    (verdict,) = {is_lent(images) for images, _ in loader}
    return verdict


def rebuilt(loader, kind=DataLoader, **changes):
    """As training libraries do it."""
    names = ("batch_size", "num_workers", "multiprocessing_context")
    return kind(loader.dataset, **{name: getattr(loader, name) for name in names} | changes)


@pytest.mark.parametrize("way", WAYS)
def test_each_way_gives_pytorchs_batches_through_shmbuf(way):
    def epochs(kind):
        torch.manual_seed(7)
        loader = kind(Samples(10, random_sample), 4, shuffle=True, num_workers=2)
        return [*loader, *loader]

    with loader_class(way) as kind:
        ours = epochs(kind)
    assert all(is_lent(batch["image"]) for batch in ours)
    assert_same(ours, epochs(DataLoader))


def test_one_context_serves_many_iterators_at_once_from_any_thread():
    context = loader_context()
    loaders = [
        DataLoader(Samples(length, numbered), 2, num_workers=2, multiprocessing_context=context)
        for length in (8, 12)
    ]
    iterators = [iter(loader) for loader in loaders * 2]
    with ThreadPoolExecutor(4) as threads:
        epochs = list(threads.map(list, iterators))
    for batches, length in zip(epochs, (8, 12, 8, 12), strict=True):
        assert [label for batch in batches for label in check_numbered(batch)] == [*range(length)]
        assert all(is_lent(images) for images, _ in batches)


def test_a_context_survives_a_worker_that_could_not_start():
    options = {"num_workers": 1, "multiprocessing_context": loader_context("spawn")}
    with pytest.raises((AttributeError, pickle.PicklingError), match="local object"):
        iter(DataLoader(Samples(2, lambda index: index), **options))
    assert uses_shmbuf(DataLoader(Samples(2, numbered), **options))


def test_the_start_method_is_kept_and_a_wrong_one_is_refused():
    spawn = multiprocessing.get_context("spawn")
    assert loader_context().get_start_method() == multiprocessing.get_start_method()
    for given in ("spawn", spawn, loader_context("spawn")):
        assert loader_context(given).get_start_method() == "spawn"
        for way in ("subclass", "install"):
            with loader_class(way) as kind:
                loader = kind([0], num_workers=1, multiprocessing_context=given)
                assert loader.multiprocessing_context.get_start_method() == "spawn"
    with pytest.raises(ValueError, match="teleport"):
        loader_context("teleport")
    with pytest.raises(TypeError, match="not 4"):
        loader_context(4)


def test_for_other_callers_it_is_an_ordinary_context():
    context = loader_context("fork")
    items, event, total = context.Queue(), context.Event(), context.Value("i", 2)

    def child(amount):
        items.put(total.value + amount)
        event.set()

    process = context.Process(target=child, kwargs={"amount": 3}, daemon=True)
    process.start()
    assert (items.get(), event.wait()) == (5, True)
    process.join()
    with context.Pool(1) as pool:
        assert pool.map(abs, [-1]) == [1]


def test_a_loader_that_is_copied_or_rebuilt_from_ours_keeps_the_speed():
    ours = shmbuf.torch.DataLoader(Samples(4, numbered), 2, num_workers=1)
    again = rebuilt(ours)
    assert all(map(uses_shmbuf, (again, copy.deepcopy(again), pickle.loads(pickle.dumps(again)))))
    assert len(list(rebuilt(ours, type(ours), num_workers=0))) == 2


def test_install_reaches_subclasses_and_older_loaders_and_uninstall_undoes_it():
    class Own(DataLoader):
        pass

    dataset = Samples(4, numbered)
    older, before = Own(dataset, 2, num_workers=1), dict(vars(DataLoader))
    ours = shmbuf.torch.DataLoader(dataset, 2, num_workers=1)
    assert not uses_shmbuf(older)
    with loader_class("install"):
        install()
        newer, from_ours, alone = rebuilt(older), rebuilt(ours), rebuilt(older, num_workers=0)
        assert all(map(uses_shmbuf, (older, newer)))
        assert alone.multiprocessing_context is None
        assert not uses_shmbuf(alone)
        running = iter(newer)
    uninstall()
    assert dict(vars(DataLoader)) == before
    assert [*map(uses_shmbuf, (older, newer, running, from_ours))] == [False, False, True, True]


def test_workers_may_be_added_to_a_loader_later():
    loader = shmbuf.torch.DataLoader(Samples(4, numbered), 2)
    loader.num_workers, loader.prefetch_factor = 1, 2
    assert uses_shmbuf(loader)


# Each child of this process imports shmbuf.torch from a PyTorch that lacks one name.
WITHOUT_PRIVATE_NAMES = """
    import sys
    import pytest, torch
    from torch.utils.data import DataLoader, _utils
    from torch_helpers import Marked, Samples, check_numbered, in_child, is_lent, numbered

    def load(**options):
        import shmbuf.torch
        (batch,) = shmbuf.torch.DataLoader(Samples(2, numbered), 2, num_workers=1, **options)
        assert check_numbered(batch) == [0, 1] and is_lent(batch[0])

    def importing_changes_nothing():
        before = dict(vars(DataLoader))
        load()
        assert dict(vars(DataLoader)) == before
        assert "shmbuf.torch._ddp" not in sys.modules

    def ddp():
        del torch._C._distributed_c10d.GradBucket
        load()
        with pytest.raises(ImportError, match="hook for DDP.*GradBucket"):
            from shmbuf.torch import ddp_hook

    def collating():
        del _utils.collate.collate_tensor_fn
        with pytest.warns(RuntimeWarning, match="cannot collate.*collate_tensor_fn"):
            load()

    def pinning():
        del _utils.pin_memory.pin_memory
        # Only shmbuf sees a GPU, as PyTorch's thread would need a real one.
        torch.cuda.is_available = lambda: "shmbuf" in sys._getframe(1).f_globals["__name__"]
        with pytest.warns(RuntimeWarning, match="cannot pin.*pin_memory"):
            load(pin_memory=True)

    def attributes():
        del torch._utils._get_obj_state
        load()
        import shmbuf.torch
        items = shmbuf.torch.Queue()
        items.put(torch.ones(2, requires_grad=True))
        assert items.get().requires_grad
        with pytest.raises(RuntimeError, match="cannot send.*_get_obj_state"):
            items.put(torch.ones(2).as_subclass(Marked))

    for case in (importing_changes_nothing, ddp, collating, pinning, attributes):
        in_child(case)
"""


def test_a_private_name_that_has_moved_disables_only_its_feature(run_python):
    run_python(WITHOUT_PRIVATE_NAMES)
