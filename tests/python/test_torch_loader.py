"""shmbuf.torch.DataLoader yields what PyTorch's yields."""

import collections
import os
import time
import warnings

import pytest

torch = pytest.importorskip("torch")

from shmbuf.torch import DataLoader  # noqa: E402
from torch.utils import data  # noqa: E402
from torch_helpers import (  # noqa: E402
    LARGE,
    Marked,
    Pair,
    Record,
    Samples,
    Stream,
    assert_same,
    check_numbered,
    in_child,
    lies_in,
    numbered,
    odd_tensors,
    random_sample,
)
from waiting import wait_until  # noqa: E402

import shmbuf  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def epochs(kind, dataset, count=2, **options):
    torch.manual_seed(7)
    loader = kind(dataset, **{"num_workers": 2, "batch_size": 4} | options)
    return [list(loader) for _ in range(count)], torch.rand(1)


def compare(dataset, count=2, **options):
    ours = epochs(DataLoader, dataset, count, **options)
    assert ours[0][0]
    assert_same(ours, epochs(data.DataLoader, dataset, count, **options))
    return ours[0][0]


def ragged(samples):
    values = [torch.arange(3 * sample[1]) for sample in samples]
    return Record(f"batch of {len(samples)}", values), collections.OrderedDict(rest=samples)


def sliced(samples):
    images, labels = data.default_collate(samples)
    return (
        images,
        images[1:],
        images.permute(0, 2, 3, 1),
        images[:, :, ::2],
        images[0, 0, 0],
        labels,
    )


def seed_by_worker(worker):
    torch.manual_seed(100 + worker)


@pytest.mark.parametrize(
    "options",
    [
        {"shuffle": True},
        {"shuffle": True, "persistent_workers": True, "drop_last": True},
        {"shuffle": True, "num_workers": 0},
        {"batch_size": None},
        {"sampler": data.WeightedRandomSampler(range(1, 15), 9), "prefetch_factor": 1},
        {"batch_size": 1, "batch_sampler": [[3, 1], [0], [5, 6, 7]]},
        {"batch_size": 1, "batch_sampler": torch.arange(14).split(5)},
        {"worker_init_fn": seed_by_worker, "num_workers": 3},
    ],
    ids=lambda options: "-".join(options),
)
def test_map_datasets_give_the_same_batches(options):
    compare(Samples(14, random_sample), **options)


@pytest.mark.parametrize(
    "options",
    [{}, {"persistent_workers": True, "drop_last": True}, {"batch_size": None}, {"num_workers": 0}],
    ids=lambda options: "-".join(options),
)
def test_iterable_datasets_give_the_same_batches(options):
    compare(Stream(), **options)


@pytest.mark.parametrize("method", ["spawn", "forkserver"])
def test_other_start_methods_give_the_same_batches(method):
    options = {"num_workers": 1, "shuffle": True, "persistent_workers": True}
    dataset = Samples(14, random_sample)
    ours = epochs(DataLoader, dataset, multiprocessing_context=method, **options)
    assert_same(ours, epochs(data.DataLoader, dataset, **options))


@pytest.mark.parametrize("collate", [ragged, sliced, list])
def test_custom_collate_functions_give_the_same_batches(collate):
    compare(Samples(10, numbered), 1, collate_fn=collate)


@pytest.mark.parametrize(
    "make",
    [
        lambda i: torch.randn(64, 64, 3).permute(2, 0, 1),
        lambda i: torch.randn(LARGE).as_subclass(Marked),
        lambda i: torch.randn(LARGE).numpy(),
        lambda i: torch.ones(LARGE, dtype=torch.float16 if i % 2 else torch.float32),
        lambda i: torch.randn(3).to(torch.float8_e4m3fnuz),
        lambda i: torch.empty(0, 3),
        lambda i: (
            torch.randn(LARGE, dtype=torch.complex64).conj().imag if i % 2 else torch.ones(LARGE)
        ),
        lambda i: torch.randn(2**20 + 3)[3:] if i % 3 else torch.randn(2**21)[::2],
    ],
    ids=["strided", "subclass", "array", "mixed", "fnuz", "empty", "negated", "streamed"],
)
def test_default_collate_stacks_every_kind_of_sample_as_pytorch_does(make):
    compare(Samples(6, make), 1, num_workers=1)


def test_a_batch_may_hold_any_kind_of_tensor():
    tensors = odd_tensors()
    (batch,) = DataLoader([0], num_workers=1, collate_fn=lambda _: tensors)
    assert_same(batch, tensors)
    assert batch["channels last"].is_contiguous(memory_format=torch.channels_last)


@pytest.mark.parametrize("collate", [None, lambda samples: data.default_collate(samples)])
def test_workers_collate_straight_into_the_pool(collate):
    def observe(samples):
        batch = (collate or data.default_collate)(samples)
        return batch, lies_in(batch[0], "shmbuf-segment"), shmbuf.copy_counters().host_to_host

    batches = list(DataLoader(Samples(16, numbered), 4, num_workers=1, collate_fn=observe))
    assert all(stacked_in_pool for _, stacked_in_pool, _ in batches)
    assert all(lies_in(batch[0], "shmbuf-segment") for batch, _, _ in batches)
    assert batches[-1][2] - batches[0][2] < batches[0][0][0].nbytes


def test_a_collate_functions_own_stack_goes_straight_into_the_pool():
    def observe(samples):
        images = torch.stack([image for image, _ in samples])
        return images, lies_in(images, "shmbuf-segment")

    batches = list(DataLoader(Samples(12, numbered), 4, num_workers=1, collate_fn=observe))
    assert [in_pool for _, in_pool in batches] == [False, True, True]
    assert torch.cat([images for images, _ in batches])[:, 0, 0, 0].tolist() == [*range(12)]


class Watching(torch.Tensor):
    @classmethod
    def __torch_function__(cls, function, types, arguments=(), options=None):
        return function is torch.stack


def test_every_form_of_stack_in_a_collate_function_gives_what_pytorch_gives():
    def collate(samples):
        images = [image for image, _ in samples]
        with pytest.raises(RuntimeError, match="equal size"):
            torch.stack([*images, images[0][1:]])
        stacks = [
            torch.stack(tuple(images), dim=0),
            torch.stack(images, 1),
            torch.stack(tensors=images),
            torch.stack(images, out=torch.empty(0)),
            torch.stack([*images, images[0].double()]),
            torch.stack([image.permute(2, 0, 1) for image in images]),
            torch.stack([*images, images[0].clone().requires_grad_()]).detach(),
            torch.stack([image.to_sparse() for image in images]).to_dense(),
        ]
        watched = torch.stack([*images, images[0].as_subclass(Watching)])
        return stacks, [stack.stride() for stack in stacks], watched

    compare(Samples(8, numbered), 1, num_workers=1, collate_fn=collate)


class AddingOne(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, function, types, arguments=(), options=None):
        result = function(*arguments, **options or {})
        return result + 1 if function.__name__ == "stack" else result


@pytest.mark.parametrize("stack", [lambda images: torch.stack(images), data.default_collate])
def test_a_function_mode_and_forward_differentiation_see_a_workers_stack(stack):
    forward = torch.autograd.forward_ad

    def collate(samples):
        images = [image.float() for image, _ in samples]
        with AddingOne():
            raised = stack(images)
        if stack is data.default_collate:
            return raised  # in a worker it uses out=, which has no forward derivative
        with forward.dual_level():
            dual = stack([forward.make_dual(image, image + 1) for image in images])
            return raised, forward.unpack_dual(dual).tangent

    compare(Samples(12, numbered), 4, num_workers=1, collate_fn=collate)


def test_a_compiled_collate_function_may_stack():
    def doubled(images):
        return torch.stack(images) * 2

    collate = torch.compile(doubled, backend="eager", fullgraph=True)
    compare(Samples(12, lambda index: numbered(index)[0]), 4, num_workers=1, collate_fn=collate)


@pytest.mark.parametrize("strategy", ["file_descriptor", "file_system"])
def test_a_large_tensor_in_pytorchs_shared_memory_is_not_copied(strategy):
    def run():
        torch.multiprocessing.set_sharing_strategy(strategy)
        rows = torch.arange(6.0)[:, None].repeat(1, 2**16).share_memory_()
        loader = DataLoader(Samples(6, lambda i: (rows[i], rows[i, :4])), None, num_workers=2)
        for number, (large, small) in enumerate(loader):
            assert_same([large, small], [rows[number], rows[number, :4]])
            large[-1] = small[0] = -1
        assert rows[:, [0, -1]].tolist() == [[number, -1] for number in range(6)]

    in_child(run)


def test_a_tensor_in_a_shared_mapping_of_a_file_arrives(tmp_path):
    mapped = torch.from_file(str(tmp_path / "file"), shared=True, size=2**17).fill_(3)
    assert_same(list(DataLoader([mapped], None, num_workers=1)), [mapped])


def test_the_trainers_default_collate_is_left_alone():
    list(DataLoader(Samples(4, numbered), 4, num_workers=1))
    assert not lies_in(data.default_collate([numbered(0)] * 4)[0], "shmbuf-segment")


def test_batches_may_come_out_of_order():
    loader = DataLoader(Samples(40, numbered), 2, num_workers=2, in_order=False)
    assert sorted(label for batch in loader for label in check_numbered(batch)) == [*range(40)]


def test_a_workers_exception_is_raised_in_its_turn_and_the_epoch_goes_on():
    def make(index):
        if index == 2:
            raise KeyError("sample two")
        return index

    for options in ({}, {"device": "cpu"}):
        batches = iter(DataLoader(Samples(4, make), num_workers=2, **options))
        assert [next(batches).item(), next(batches).item()] == [0, 1]
        with pytest.raises(KeyError, match="sample two"):
            next(batches)
        assert [batch.item() for batch in batches] == [3]


def test_samples_of_unequal_size_give_pytorchs_error():
    loader = DataLoader(Samples(2, lambda i: torch.zeros(20000 + i)), 2, num_workers=1)
    with pytest.raises(RuntimeError, match="equal size"):
        list(loader)


def test_a_batch_that_cannot_be_pickled_is_an_error():
    loader = DataLoader([0], num_workers=1, collate_fn=lambda _: (each for each in ()))
    with pytest.raises(TypeError, match="cannot pickle 'generator'"):
        list(loader)


def test_a_timeout_is_an_error(tmp_path):
    def wait_for_file(index):
        while not (tmp_path / "go").exists():
            time.sleep(0.01)
        return index

    batches = iter(DataLoader(Samples(1, wait_for_file), num_workers=1, timeout=0.3))
    with pytest.raises(RuntimeError, match=r"timed out after 0\.3 seconds"):
        next(batches)
    (tmp_path / "go").touch()


def test_a_profiler_sees_each_fetch():
    with torch.autograd.profiler.profile() as profile:
        list(DataLoader(range(3), num_workers=1))
    assert sum("enumerate(DataLoader)" in event.name for event in profile.function_events) == 4


def test_a_stream_that_is_longer_than_it_says_is_warned_of():
    class Short(Stream):
        def __len__(self):
            return 2

    loader = DataLoader(Short(), num_workers=1)
    assert len(loader) == 2
    with pytest.warns(UserWarning, match="was reported to be 2"):
        list(loader)


def test_a_subclass_may_have_a_device_of_its_own():
    class Own(DataLoader):
        def __init__(self):
            self.device = "meta"
            super().__init__(range(2), num_workers=1)

    loader = Own()
    assert ([batch.item() for batch in loader], loader.device) == ([0, 1], "meta")


def test_a_subclass_may_forward_attributes_and_have_a_finalizer():
    finalized = []

    class Own(DataLoader):
        def __getattr__(self, name):
            return getattr(self.dataset, name)

        def __del__(self):
            finalized.append(True)

    loader = Own(range(2), num_workers=1)
    assert ([batch.item() for batch in loader], finalized) == ([0, 1], [])


def test_device_serves_types_that_move_in_place_or_have_their_own_constructor():
    class InPlace:
        def to(self, device):
            self.device = device

    class Named(list):
        def __init__(self, name, values):
            super().__init__(values)
            self.name = name

    def collate(_):
        return InPlace(), Named("n", [torch.ones(2)])

    ((in_place, named),) = DataLoader([0], collate_fn=collate, device="meta")
    assert (in_place.device.type, named.name, named[0].is_meta) == ("meta", "n", True)


def test_device_does_not_run_the_sampler_ahead_of_the_trainers_random_draws():
    class Drawing:
        def __iter__(self):
            return (torch.randint(1000, ()).item() for _ in range(12))

    def train(kind, **options):
        torch.manual_seed(5)
        loader = kind(range(1000), sampler=Drawing(), num_workers=1, **options)
        return [(batch.item(), torch.rand(()).item()) for batch in loader]

    assert train(DataLoader, device="cpu") == train(data.DataLoader)


moves = []


class Counted:
    def __init__(self, indices):
        self.index = indices[0]

    def to(self, _):
        moves.append(self.index)
        return 1 / (self.index - 2)


def test_device_moves_the_next_batch_early_and_raises_in_its_turn():
    batches = iter(DataLoader(range(4), num_workers=1, collate_fn=Counted, device="cpu"))
    wait_until(lambda: batches._batches._data_queue.peek(1))
    assert (next(batches), moves) == (-0.5, [0, 1])
    assert (next(batches), moves.count(1)) == (-1, 1)
    with pytest.raises(ZeroDivisionError):
        next(batches)
    assert list(batches) == [1]


def test_workers_persist():
    loader = DataLoader(
        Samples(4, lambda _: os.getpid()), 2, num_workers=2, persistent_workers=True
    )
    assert_same(list(loader), list(loader))


@pytest.mark.parametrize("workers", [0, 1])
def test_device_moves_every_tensor_and_keeps_the_structure(workers):
    def collate(_):
        packed = torch.nn.utils.rnn.pack_sequence([torch.ones(2)])
        return {"a": Pair(torch.ones(2), "text"), "b": Record("r", [torch.ones(3)]), "c": packed}

    loader = DataLoader(range(3), num_workers=workers, collate_fn=collate, device="meta")
    batches = list(loader)
    assert len(batches) == len(iter(loader)) == 3
    for batch in batches:
        assert_same(batch["a"], Pair(torch.ones(2, device="meta"), "text"))
        assert_same(batch["b"], Record("r", [torch.ones(3, device="meta")]))
        assert batch["c"].data.is_meta
        assert batch["c"].batch_sizes.is_cpu


@pytest.mark.skipif(torch.cuda.is_available(), reason="PyTorch has a GPU")
def test_without_a_gpu_pinning_warns_as_pytorch_does_and_a_cuda_device_is_refused():
    warned = []
    for kind in (DataLoader, data.DataLoader):  # PyTorch 2.6 does not warn
        with warnings.catch_warnings(record=True, action="always") as caught:
            list(kind([0], num_workers=1, pin_memory=True))
        warned.append(any("pin_memory" in str(each.message) for each in caught))
    assert warned[0] == warned[1]
    compare(Samples(4, numbered), 1, pin_memory=True)
    with pytest.raises(ValueError, match="finds no GPU"):
        DataLoader([0], device="cuda")
