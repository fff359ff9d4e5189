"""SharedList beside a list of pickles, and CachedDataset beside PyTorch's loader with no cache."""

import multiprocessing
import pickle
import random
import re
import statistics
import time
import warnings
from collections.abc import Iterator, Sequence
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import bench_loader
import harness
import numpy as np
import shmbuf.torch
import torch
from torch.utils import data

import shmbuf

MIB = 2**20
READS = 100
ROUNDS = 501
LATER_EPOCHS = 10  # they are short, and the workers' pools still grow in the first of them


def annotations(count: int) -> Iterator[dict[str, Any]]:
    for number in range(count):
        boxes = [{"bbox": [number + 0.5, 2.0, 3.0, box], "category": box} for box in range(4)]
        yield {"file": f"images/{number:012}.jpg", "id": number, "boxes": boxes}


def documents(count: int) -> Iterator[dict[str, Any]]:
    for number in range(count):
        yield {"id": number, "text": f"{number:10}" * 400}


def token_arrays(count: int) -> Iterator[dict[str, Any]]:
    for number in range(count):
        yield {"id": number, "tokens": np.full(512, number)}


def compare_reads(case: str, make: Any, count: int) -> None:
    """Reads at random, so that they miss the processor's caches."""
    if not harness.wanted(case):
        return
    shared = shmbuf.SharedList(make(count))
    pickles = [pickle.dumps(item, 5) for item in make(count)]
    loads, order, rounds = pickle.loads, random.Random(0), []
    for _ in shared:
        pass
    for _ in range(ROUNDS):
        indices = order.choices(range(count), k=READS)
        start = time.perf_counter()
        for index in indices:
            shared[index]
        middle = time.perf_counter()
        for index in indices:
            loads(pickles[index])
        rounds.append((middle - start, time.perf_counter() - middle))
    seconds, against = (statistics.median(times) / READS for times in zip(*rounds, strict=True))
    harness.report(case, seconds, "pickle.loads", against)
    harness.report_amount(case + "/extra", "us", max(seconds - against, 1e-8) * 1e6, "0.3 us", 0.3)


def private_bytes() -> int:
    """Pages that only this process has, and its page tables."""
    text = Path("/proc/self/smaps_rollup").read_text() + Path("/proc/self/status").read_text()
    return 1024 * sum(map(int, re.findall(r"(?:Private_Dirty|VmPTE):\s+(\d+)", text)))


def read_all(items: Sequence[Any], barrier: Any, results: Connection) -> None:
    """A shared page counts as private while only one process maps it, so they measure together."""
    before = private_bytes()
    for _ in items:
        pass
    barrier.wait()
    results.send(private_bytes() - before)
    barrier.wait()


def private_to_each(items: Sequence[Any], workers: int) -> float:
    context = multiprocessing.get_context("fork")
    barrier, (reader, writer) = context.Barrier(workers), context.Pipe(duplex=False)
    readers = [
        context.Process(target=read_all, args=(items, barrier, writer)) for _ in range(workers)
    ]
    for process in readers:
        process.start()
    most: int = max(reader.recv() for _ in readers)
    for process in readers:
        process.join()
    return most / MIB


def compare_memory(case: str) -> None:
    if harness.wanted(case):
        ours = private_to_each(shmbuf.SharedList(documents(250_000)), workers=8)
        harness.report_amount(case, "MiB", ours, "16 MiB", 16)


def compare_epochs(case: str) -> None:
    if not harness.wanted(case + "/first-epoch") and not harness.wanted(case + "/later-epochs"):
        return
    samples = bench_loader.jpegs(10 * 64)
    options: dict[str, Any] = {"batch_size": 64, "num_workers": 2, "persistent_workers": True}
    rounds = []
    for _ in range(bench_loader.ROUNDS):
        ours = shmbuf.torch.DataLoader(shmbuf.torch.CachedDataset(samples), shuffle=True, **options)
        theirs = data.DataLoader(samples, shuffle=True, **options)
        loaders = [theirs, theirs, ours] + [ours] * LATER_EPOCHS
        times = [bench_loader.time_epoch(loader, bench_loader.read) for loader in loaders]
        rounds.append([times[2], statistics.mean(times[3:]), times[0], times[1]])
    first, later, their_first, their_later = map(statistics.median, zip(*rounds, strict=True))
    harness.report(case + "/first-epoch", first, "PyTorch", their_first)
    harness.report(case + "/later-epochs", later, "PyTorch", their_later)


def main() -> None:
    warnings.simplefilter("ignore", UserWarning)  # about more workers than cores
    torch.set_num_threads(1)
    compare_reads("shared-list/read/annotations", annotations, 100_000)
    compare_reads("shared-list/read/documents", documents, 100_000)
    compare_reads("shared-list/read/arrays", token_arrays, 50_000)
    compare_memory("shared-list/private")
    compare_epochs("cached-dataset/jpeg")


if __name__ == "__main__":
    main()
