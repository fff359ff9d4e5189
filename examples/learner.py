"""A learner publishes weights from a GPU in `latest` mode.

Workers join at any time, get the newest weights at once, and send their results back on the same
channel. The model is a toy: a worker's result is the weights plus one.
"""

import contextlib
import multiprocessing
import os

import numpy as np

import shmbuf

WORKERS, STEPS_PER_WORKER, COUNT = 3, 4, 20_000


def work(name):
    ones = shmbuf.asarray(np.ones(COUNT, "float32")).to("cuda:0")
    # The learner may close while a result is on its way.
    with shmbuf.connect(name, timeout=60) as channel, contextlib.suppress(EOFError):
        for message in channel:
            channel.send({"weights": shmbuf.accumulate([message["weights"], ones])})


def main():
    name = f"learner-{os.getpid()}"
    spawn = multiprocessing.get_context("spawn")
    workers = []
    version = 0
    with shmbuf.listen(name, mode="latest") as channel:
        channel.send({"weights": shmbuf.zeros(COUNT, "float32", device="cuda:0")})
        for _ in range(WORKERS):
            workers.append(spawn.Process(target=work, args=(name,), daemon=True))
            workers[-1].start()
            print(f"worker {len(workers)} joins at version {version}")
            for _ in range(STEPS_PER_WORKER):
                results = [channel.recv(timeout=60)["weights"] for _ in workers]
                weights = shmbuf.accumulate(results, op="mean")
                version += 1
                assert (np.asarray(weights.to("cpu")) == version).all()
                channel.send({"weights": weights})
    for worker in workers:
        worker.join()
        assert worker.exitcode == 0
    print(f"published {version} versions")


if __name__ == "__main__":
    main()
