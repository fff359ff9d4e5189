"""Several producers feed one consumer, which averages their gradients on a GPU.

Half of the producers have no GPU: they send bf16 from host memory, which the consumer's kernel
reads where it lies. The others send GPU memory, by reference.
"""

import multiprocessing
import os

import numpy as np

import shmbuf

PRODUCERS, STEPS, COUNT = 4, 8, 20_000


def gradient(producer, step):
    return (producer + step + np.arange(COUNT) % 100).astype("float32")


def produce(name, producer):
    with shmbuf.connect(name, timeout=60) as channel:
        for step in range(STEPS):
            if producer % 2:
                tensor = shmbuf.empty(COUNT, "float32", device="cuda:0")
                tensor[:] = gradient(producer, step)  # or write to torch.from_dlpack(tensor)
                channel.send({"gradient": tensor})
            else:
                channel.send({"gradient": gradient(producer, step)}, codec="bf16")


def main():
    name = f"feed-gpu-{os.getpid()}"
    spawn = multiprocessing.get_context("spawn")
    for producer in range(PRODUCERS):
        spawn.Process(target=produce, args=(name, producer), daemon=True).start()

    total = shmbuf.zeros(COUNT, "float32", device="cuda:0")
    with shmbuf.listen(name, peers=PRODUCERS) as channel:
        for _ in range(PRODUCERS * STEPS):
            # The producer gets its memory back only when the kernel has run.
            with channel.recv(timeout=60, decode=False) as message:
                shmbuf.accumulate([message["gradient"]], out=total, add=True)
    mean = shmbuf.accumulate([total], op="mean", mean_of=PRODUCERS * STEPS)

    expected = (gradient(0, 0) + gradient(PRODUCERS - 1, STEPS - 1)) / 2
    assert np.array_equal(mean.to("cpu"), expected)
    print(f"averaged {PRODUCERS * STEPS} gradients from {PRODUCERS} producers on {mean.device}")


if __name__ == "__main__":
    main()
