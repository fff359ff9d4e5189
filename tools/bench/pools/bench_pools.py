"""shmbuf.multiprocessing and shmbuf.joblib beside the standard classes and loky.

Each side has two forked workers. A task returns its argument.
"""

import concurrent.futures
import contextlib
import functools
import importlib.util
import itertools
import multiprocessing
from collections.abc import Callable, Iterator
from typing import Any

import harness
import numpy as np
import shmbuf.multiprocessing

OURS, THEIRS = shmbuf.multiprocessing.get_context("fork"), multiprocessing.get_context("fork")
WORKERS = 2
MAPPED = 500


def echo(value: Any = None) -> Any:
    return value


def array(size: int) -> Any:
    return np.random.default_rng(0).random(size // 8)


def frame() -> Any:
    import pandas as pd

    return pd.DataFrame({f"c{i}": array(10**7) for i in range(10)})


def compare(
    case: str, against: str, ours: Callable[[], object], theirs: Callable[[], object]
) -> None:
    for run in (ours, ours, ours):  # until its memory is warm in both directions
        run()
    seconds, against_seconds = harness.medians(ours, theirs)
    harness.report(case, seconds, against, against_seconds)


def is_installed(case: str, module: str) -> bool:
    if not (found := importlib.util.find_spec(module)):
        harness.skip(case, f"{module} is not installed")
    return bool(found)


def submit(executor: Any, value: object) -> object:
    return executor.submit(echo, value).result()


def apply(pool: Any, value: object) -> object:
    return pool.apply(echo, (value,))


def map_each(pool: Any, values: object) -> object:
    return list(pool.map(echo, values, chunksize=1))


def compare_pools() -> None:
    """From small to large, as malloc starts to keep memory once it has seen a large message."""
    values: dict[str, Callable[[], object]] = {
        "empty": echo,
        "map": lambda: range(MAPPED),
        "16KiB": lambda: array(2**14),
        "1MiB": lambda: array(2**20),
        "64MiB": lambda: array(2**26),
        "frame": frame,
    }
    with (
        OURS.Pool(WORKERS) as our_pool,
        THEIRS.Pool(WORKERS) as their_pool,
        shmbuf.multiprocessing.ProcessPoolExecutor(WORKERS, OURS) as our_executor,
        concurrent.futures.ProcessPoolExecutor(WORKERS, THEIRS) as their_executor,
    ):
        kinds = [
            ("executor", "ProcessPoolExecutor", submit, (our_executor, their_executor)),
            ("pool", "Pool", apply, (our_pool, their_pool)),
        ]
        for (name, make), (kind, against, call, pools) in itertools.product(values.items(), kinds):
            case = f"pools/{kind}/{name}"
            if harness.wanted(case) and (name != "frame" or is_installed(case, "pandas")):
                run, value = map_each if name == "map" else call, make()
                compare(case, against, *(functools.partial(run, each, value) for each in pools))


def answer(receive: Callable[[], Any], send: Callable[[Any], None]) -> None:
    while (value := receive()) is not None:
        send(value)


@contextlib.contextmanager
def round_trip(receive: Any, send: Any, peer_ends: Any) -> Iterator[Callable[[Any], object]]:
    peer = THEIRS.Process(target=answer, args=peer_ends)
    peer.start()
    yield lambda value: (send(value), receive())
    send(None)
    peer.join()


def by_queues(make: Callable[[], Any]) -> Any:
    there, back = make(), make()
    return round_trip(back.get, there.put, (there.get, back.put))


def by_pipe() -> Any:
    near, far = OURS.Pipe()
    return round_trip(near.recv, near.send, (far.recv, far.send))


def compare_queues() -> None:
    values = {
        "int": 7,
        "dict": {"step": 7, "loss": 0.25, "name": "train", "sizes": [3, 224, 224]},
        "list": list(range(1000)),
        "100-tiny-arrays": [np.arange(4.0) + i for i in range(100)],
    }
    for kind, make in {"queue": lambda: by_queues(OURS.Queue), "pipe": by_pipe}.items():
        with make() as ours, by_queues(THEIRS.SimpleQueue) as theirs:
            for name, value in values.items():
                if harness.wanted(case := f"pools/{kind}/{name}"):
                    runs = (functools.partial(each, value) for each in (ours, theirs))
                    compare(case, "SimpleQueue", *runs)


def compare_joblib(case: str) -> None:
    """The task makes a new array, or loky could send back the name of the file it was given."""
    import joblib
    import shmbuf.joblib  # noqa: F401

    value = array(2**26)

    def run(backend: str) -> object:
        return joblib.Parallel(WORKERS, backend=backend)([joblib.delayed(np.negative)(value)])

    compare(case, "loky", lambda: run("shmbuf"), lambda: run("loky"))


def main() -> None:
    compare_queues()
    compare_pools()
    if harness.wanted(case := "pools/joblib/64MiB") and is_installed(case, "joblib"):
        compare_joblib(case)


if __name__ == "__main__":
    main()
