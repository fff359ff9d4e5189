"""How time and memory grow when the work is ten times its usual size. Linear growth is 10.

usage: PYTHONPATH=build/python:tools/bench python tools/bench/sweep/growth.py [PATTERN]

Memory is the most that the machine's use rose by, so run it on an idle one.
"""

import contextlib
import multiprocessing
import os
import tempfile
import time
from pathlib import Path

import harness
import numpy as np
import shmbuf.multiprocessing

import shmbuf

context = multiprocessing.get_context("fork")
ROUNDS = 3


@contextlib.contextmanager
def pool_tasks(scale):
    with shmbuf.multiprocessing.Pool(2) as pool:
        yield lambda: [r.get() for r in [pool.apply_async(abs, (i,)) for i in range(1000 * scale)]]


@contextlib.contextmanager
def executor_tasks(scale):
    arrays = [np.full(1000, i) for i in range(1000 * scale)]
    with shmbuf.multiprocessing.ProcessPoolExecutor(2) as executor:
        yield lambda: list(executor.map(len, arrays))


@contextlib.contextmanager
def pool_argument(scale):
    array = np.ones(scale * 64 << 20, "uint8")
    with shmbuf.multiprocessing.Pool(2) as pool:
        yield lambda: pool.apply(np.max, (array,))


@contextlib.contextmanager
def two_ranks(make, call):
    name = f"growth-{os.getpid()}"

    def follow():
        data = make()
        with shmbuf.Group(name, 1, 2, timeout=60) as group:
            for _ in range(ROUNDS):
                call(group, data)

    other = context.Process(target=follow)
    other.start()
    data = make()
    with shmbuf.Group(name, 0, 2, timeout=60) as group:
        yield lambda: call(group, data)
    other.join()


def group_list(scale):
    return two_ranks(
        lambda: [np.ones(5000, "float32") for _ in range(500 * scale)], shmbuf.Group.all_reduce
    )


def all_to_all(scale):
    return two_ranks(
        lambda: np.ones((2, scale << 23), "float32"), lambda group, both: group.all_to_all(*both)
    )


@contextlib.contextmanager
def shards(scale):
    model = {f"w{i}": np.ones(1 << 15, "float32") for i in range(200 * scale)}

    def save_convert_load():
        with tempfile.TemporaryDirectory() as folder:
            shmbuf.save(f"{folder}/a/", model, shard_size=20 << 17)
            shmbuf.convert(f"{folder}/a", f"{folder}/b/", dtype="bfloat16")
            shmbuf.load(f"{folder}/b")

    yield save_convert_load


@contextlib.contextmanager
def int4(scale):
    array = np.random.default_rng(0).standard_normal(scale << 24, "float32")
    yield lambda: shmbuf.decode(shmbuf.encode(array, "int4"), out=array)


def memory_in_use():
    fields = dict(line.split()[:2] for line in Path("/proc/meminfo").read_text().splitlines())
    return (int(fields["AnonPages:"]) + int(fields["Shmem:"])) / 1024


def measure(work, scale):
    """The least time, and the MiB that the work took beyond its inputs."""
    results, theirs = context.Pipe()

    def run():
        with work(scale) as call:
            theirs.send(memory_in_use())
            times = []
            for _ in range(ROUNDS):
                start = time.perf_counter()
                call()
                times.append(time.perf_counter() - start)
            theirs.send(min(times))

    child = context.Process(target=run)
    child.start()
    theirs.close()
    before = most = results.recv()
    while not results.poll(0.005):
        most = max(most, memory_in_use())
    seconds = results.recv()
    child.join()
    return seconds, most - before


if __name__ == "__main__":
    for work in [pool_tasks, executor_tasks, pool_argument, group_list, all_to_all, shards, int4]:
        if harness.wanted(case := f"growth/{work.__name__}"):
            (seconds, memory), (more_seconds, more_memory) = measure(work, 1), measure(work, 10)
            harness.report(f"{case}/time", more_seconds, "ten runs of the usual size", 10 * seconds)
            harness.report_amount(f"{case}/memory", "MiB", more_memory, "the usual size", memory)
