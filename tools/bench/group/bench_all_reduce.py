"""All-reduce of ordinary PyTorch tensors beside Gloo: two ranks, and eight on two cores."""

import os
import statistics
import tempfile
import time

import harness
import torch
import torch.distributed as dist

import shmbuf

SIZES = {"4KiB": 2**12, "48KiB": 48 * 2**10, "1MiB": 2**20, "6MiB": 6 * 2**20, "64MiB": 2**26}
ROUNDS = 7


def cases(size):
    named = {f"all_reduce/python/{size}_ranks/{name}": each for name, each in SIZES.items()}
    return {case: each for case, each in named.items() if harness.wanted(case)}


def time_each(group, reduce, tensor):
    repeats = max(1, min(40, 2**24 // group.size // tensor.nbytes))
    group.barrier()
    start = time.perf_counter()
    for _ in range(repeats):
        reduce(tensor)
    group.barrier()
    return (time.perf_counter() - start) / repeats


def run_rank(rank, size, folder):
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:2])
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=size)
    with shmbuf.Group(f"{folder}/group", rank, size, timeout=120) as group:
        for case, nbytes in cases(size).items():
            tensor = torch.ones(nbytes // 4)
            rounds = [
                [time_each(group, reduce, tensor) for reduce in (group.all_reduce, dist.all_reduce)]
                for _ in range(ROUNDS)
            ]
            ours, theirs = map(statistics.median, zip(*rounds, strict=True))
            if rank == 0:
                harness.report(case, ours, "Gloo", theirs)
    dist.destroy_process_group()


if __name__ == "__main__":
    for size in filter(cases, [2, 8]):
        with tempfile.TemporaryDirectory() as folder:
            torch.multiprocessing.start_processes(
                run_rank, (size, folder), size, start_method="fork"
            )
