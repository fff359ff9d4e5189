"""Datasets and checks for the tests of shmbuf.torch. Spawned workers import this."""

import collections
import contextlib
import dataclasses
import functools
import multiprocessing
import random
import traceback
from pathlib import Path

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset, IterableDataset, get_worker_info

torch.set_num_threads(1)  # OpenMP's threads do not survive a fork, and crawl on a busy machine

FORK = multiprocessing.get_context("fork")
LARGE = (3, 64, 64)  # one float32 sample of this shape is too large to be copied out on receipt
WAYS = ["context", "subclass", "install"]

Pair = collections.namedtuple("Pair", "left right")


@dataclasses.dataclass
class Record:
    name: str
    values: list


class Marked(torch.Tensor):
    pass


class Samples(Dataset):
    def __init__(self, length, make):
        self.length, self.make = length, make

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        return self.make(index)


class Stream(IterableDataset):
    """Each worker has a different number of samples."""

    def __iter__(self):
        worker = get_worker_info()
        return (random_sample(i) for i in range(5 + 7 * (worker.id if worker else 0)))


def numbered(index):
    return torch.full(LARGE, float(index)), index


def random_sample(index):
    return {
        "image": torch.randn(LARGE),
        "array": np.random.rand(5) if get_worker_info() else np.ones(5),
        "pair": Pair(random.random() if get_worker_info() else 0.5, f"name {index}"),
        "nested": [index, (torch.rand(2).bfloat16(), torch.tensor(index % 2 == 0))],
    }


def check_numbered(batch):
    images, labels = batch
    assert torch.equal(images, labels.float().view(-1, 1, 1, 1).expand(-1, *LARGE))
    return labels.tolist()


def raw_bytes(tensor):
    tensor = tensor.as_subclass(torch.Tensor).detach().resolve_conj().resolve_neg()
    return tensor.clone(memory_format=torch.contiguous_format).flatten().view(torch.uint8)


def assert_same(got, want):
    assert type(got) is type(want)
    if isinstance(want, torch.Tensor):
        assert (got.dtype, got.layout, got.device) == (want.dtype, want.layout, want.device)
        assert got.requires_grad == want.requires_grad
        if want.is_nested:
            assert_same(got.unbind(), want.unbind())
        elif want.is_quantized:
            assert_same(got.dequantize(), want.dequantize())
        elif want.layout != torch.strided:
            assert_same(got.to_dense(), want.to_dense())
        else:
            assert got.shape == want.shape
            assert want.is_meta or torch.equal(raw_bytes(got), raw_bytes(want))
    elif isinstance(want, np.ndarray):
        assert got.dtype == want.dtype
        assert np.array_equal(got, want)
    elif isinstance(want, dict):
        assert_same(list(got.items()), list(want.items()))
    elif isinstance(want, list | tuple):
        for got_item, want_item in zip(got, want, strict=True):
            assert_same(got_item, want_item)
    elif dataclasses.is_dataclass(want):
        assert_same(vars(got), vars(want))
    else:
        assert got == want


def mappings(name, pid="self"):
    """The address ranges of a process's mappings that have `name` in their path."""
    lines = [line for line in Path(f"/proc/{pid}/maps").read_text().splitlines() if name in line]
    return [range(*(int(end, 16) for end in line.split()[0].split("-"))) for line in lines]


def lies_in(tensor, name):
    return any(tensor.data_ptr() in addresses for addresses in mappings(name))


def is_lent(tensor):
    """Whether it came through shmbuf, and without a copy."""
    return lies_in(tensor, "shmbuf-segment")


@contextlib.contextmanager
def loader_class(way, stock=DataLoader):
    """What to call in place of `stock`, to use shmbuf in one of the WAYS."""
    import shmbuf.torch

    if way == "context":
        yield functools.partial(stock, multiprocessing_context=shmbuf.torch.loader_context())
    elif way == "subclass":
        yield shmbuf.torch.DataLoader
    else:
        shmbuf.torch.install()
        try:
            yield stock
        finally:
            shmbuf.torch.uninstall()


def start(function, *arguments, context=FORK):
    process = context.Process(target=function, args=arguments)
    process.start()
    return process


def join(*processes):
    for process in processes:
        process.join()
        assert process.exitcode == 0


def in_child(function):
    """Run `function` in a forked child, which need not import PyTorch again."""
    reader, writer = FORK.Pipe(duplex=False)

    def run():
        try:
            function()
            writer.send(None)
        except BaseException:
            writer.send(traceback.format_exc())

    join(start(run))
    failure = reader.recv()
    assert failure is None, failure


def _with_attribute():
    tensor = torch.arange(4).as_subclass(Marked)
    tensor.note = {"scale": torch.tensor(2.0)}
    return tensor


def odd_tensors():
    """Every kind of tensor that needs its own care, small and large."""
    big = torch.arange(4 * 3 * 64 * 64, dtype=torch.float32).view(4, 3, 64, 64)
    complex_values = torch.randn(5, dtype=torch.complex128)
    return {
        "scalar": torch.tensor(3.5),
        "empty": [torch.empty(0), torch.empty(3, 0, 2), big[:0]],
        "channels last": big.contiguous(memory_format=torch.channels_last),
        "transposed": [big.transpose(1, 3), big[0, 0, :3, :5].T],
        "gaps": [big[:, :, ::2], big[0, 0, ::9, 1::7]],
        "expanded": [big[0].expand(5, -1, -1, -1), torch.ones(1).expand(10**5)],
        "conjugate": [complex_values, complex_values.conj(), complex_values.conj().imag],
        "narrow floats": [big.to(torch.float8_e4m3fn), big[0, 0].to(torch.float8_e5m2fnuz)],
        "unsigned": torch.arange(5).to(torch.uint16),
        "leaf": big.clone().requires_grad_(),
        "parameter": [torch.nn.Parameter(big), torch.nn.Parameter(torch.ones(2), False)],
        "subclass": [big[1].as_subclass(Marked), _with_attribute()],
        "sparse": [torch.eye(4).to_sparse(), torch.eye(4).to_sparse_csr()],
        "nested": torch.nested.nested_tensor([torch.ones(2), torch.zeros(3)]),
        "high rank": torch.arange(4.0).view(2, *[1] * 17, 2),
        "meta": torch.empty(3, device="meta"),
        "arrays": [big.numpy(), np.asfortranarray(big.numpy()), big.numpy()[::2], np.arange(3)],
        "bytes": bytes(range(256)) * 1000,
    }
