"""Threaded calls where the cores are busy: between PyTorch's calls, and in many processes."""

import multiprocessing
import statistics
import time

import harness
import numpy as np

import shmbuf

SENDERS = 16


def send_arrays(name, threads, start):
    shmbuf.set_num_threads(threads)
    array = np.ones(1 << 20, "float32")
    with shmbuf.connect(name) as channel:
        channel.send(array, codec="bf16")
        start.wait()
        for _ in range(60):
            channel.send(array, codec="bf16")


def time_senders(threads):
    start = multiprocessing.Barrier(SENDERS + 1)
    with shmbuf.listen(f"contention-{time.monotonic_ns()}", peers=SENDERS) as channel:
        for _ in range(SENDERS):
            multiprocessing.Process(target=send_arrays, args=(channel.name, threads, start)).start()
        start.wait()
        begin = time.perf_counter()
        for _ in range(61 * SENDERS):
            channel.recv(decode=False)
        return time.perf_counter() - begin


def many_senders():
    if harness.wanted(case := "contention/16-senders"):
        runs = [(time_senders(0), time_senders(1)) for _ in range(5)]
        ours, single = map(statistics.median, zip(*runs, strict=True))
        harness.report(case, ours, "one thread each", single)


def between_pytorchs(count):
    import torch

    if not harness.wanted(case := f"contention/between-pytorchs/{count}"):
        return
    x, y = torch.rand(count), torch.empty(count)
    out = torch.empty(count, dtype=torch.bfloat16)

    def median(run):
        times = []
        for _ in range(20 + 20_000_000 // count):
            torch.mul(x, 2, out=y)
            start = time.perf_counter()
            run()
            times.append(time.perf_counter() - start)
        return statistics.median(times)

    ours = median(lambda: shmbuf.cast(y, "bfloat16", out=out))
    harness.report(case, ours, "PyTorch", median(lambda: out.copy_(y)))


if __name__ == "__main__":
    many_senders()
    for size in (300_000, 2_000_000, 16_000_000):
        between_pytorchs(size)
