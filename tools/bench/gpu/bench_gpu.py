"""GPU tensors beside PyTorch: handing them to another process, and adding them up.

PyTorch cannot run on the simulated driver. There its side uses the host, everything is shrunk, and
the times mean nothing.
"""

import multiprocessing
import statistics
import time

import harness
import torch
import torch.multiprocessing

import shmbuf

KIB, MIB, GIB = 1 << 10, 1 << 20, 1 << 30
SIMULATED_SIZE = 64 * KIB
TIMEOUT = 60
ROUNDS = 7
INPUTS = 8
SMALL_RUN = 100


class Rig:
    def __init__(self):
        self.simulated = shmbuf.cuda.driver_info().simulated
        self.torch_device = "cpu" if self.simulated else "cuda:0"
        self.trips = 5 if self.simulated else 100

    def name(self, case):
        return f"{case} (simulated)" if self.simulated else case

    def size(self, size):
        return min(size, SIMULATED_SIZE) if self.simulated else size

    def random(self, size, dtype):
        """The same values for shmbuf and for PyTorch; on a GPU, the same memory."""
        values = torch.randn(self.size(size) // dtype.itemsize, device=self.torch_device).to(dtype)
        ours = shmbuf.asarray(values).to("cuda:0").copy()
        return ours, values if self.simulated else torch.from_dlpack(ours)

    def synchronize(self):
        shmbuf.cuda.synchronize("cuda:0")


class ChannelEnd:
    def __init__(self, rig, channel):
        self.rig, self.channel = rig, channel

    def send(self, size):
        tensor = shmbuf.empty(size, "uint8", device="cuda:0")
        self.channel.send({"x": tensor}, timeout=TIMEOUT)

    def receive(self):
        with self.channel.recv(TIMEOUT) as message:
            if not self.rig.simulated:
                torch.from_dlpack(message["x"])


class QueueEnd:
    def __init__(self, rig, outgoing, incoming):
        self.rig, self.outgoing, self.incoming = rig, outgoing, incoming

    def send(self, size):
        self.outgoing.put(torch.empty(size, dtype=torch.uint8, device=self.rig.torch_device))

    def receive(self):
        self.incoming.get(timeout=TIMEOUT)


def answer(name, queues, sizes):
    rig = Rig()
    with shmbuf.connect(name, timeout=TIMEOUT) as channel:
        ends = ChannelEnd(rig, channel), QueueEnd(rig, *queues)
        for size in sizes:
            for end in ends * ROUNDS:
                for _ in range(rig.trips):
                    end.receive()
                    end.send(size)
        # PyTorch's tensors die with their producer, so this one stays until they are taken.
        channel.recv(TIMEOUT)


def one_way(rig, end, size):
    start = time.perf_counter()
    for _ in range(rig.trips):
        end.send(size)
        end.receive()
    return (time.perf_counter() - start) / (2 * rig.trips)


def handoff(rig, cases):
    """From allocation in one process to a PyTorch tensor in the other, and its release."""
    context = torch.multiprocessing.get_context("spawn")
    queues = context.Queue(), context.Queue()
    name = f"bench-gpu-{multiprocessing.current_process().pid}"
    sizes = [rig.size(size) for size in cases.values()]
    other = context.Process(target=answer, args=(name, queues[::-1], sizes), daemon=True)
    other.start()
    with shmbuf.listen(name) as channel:
        ends = ChannelEnd(rig, channel), QueueEnd(rig, *queues)
        for case, size in zip(cases, sizes, strict=True):
            rounds = [[one_way(rig, end, size) for end in ends] for _ in range(ROUNDS)]
            ours, theirs = map(statistics.median, zip(*rounds, strict=True))
            harness.report(rig.name(case), ours, "torch.multiprocessing", theirs)
        channel.send(meta=b"done")
    other.join()


def accumulate(rig, case, size, dtype):
    inputs, torch_inputs = zip(*(rig.random(size, dtype) for _ in range(INPUTS)), strict=True)
    out, torch_out = rig.random(size, dtype)
    run = range(SMALL_RUN if size < MIB and not rig.simulated else 1)

    def ours():
        for _ in run:
            shmbuf.accumulate(inputs, out=out)
        rig.synchronize()

    def chain():
        for _ in run:
            torch.add(*torch_inputs[:2], out=torch_out)
            for term in torch_inputs[2:]:
                torch_out.add_(term)
        rig.synchronize()

    seconds, chain_seconds = harness.medians(ours, chain)
    harness.report(rig.name(case), seconds, "a chain of add_", chain_seconds)


HANDOFFS = {
    "gpu/python/handoff/4KiB": 4 * KIB,
    "gpu/python/handoff/16MiB": 16 * MIB,
    "gpu/python/handoff/1GiB": GIB,
}
SUMS = {
    "gpu/python/accumulate/8x256MiB/float32": (256 * MIB, torch.float32),
    "gpu/python/accumulate/8x256MiB/bfloat16": (256 * MIB, torch.bfloat16),
    "gpu/python/accumulate/8x4KiB/100-calls": (4 * KIB, torch.float32),
}


def shortage():
    try:
        rig = Rig()
    except OSError as error:
        return str(error)
    return None if rig.simulated or torch.cuda.is_available() else "this PyTorch sees no GPU"


def main():
    wanted = [case for case in HANDOFFS | SUMS if harness.wanted(case)]
    if wanted and (why := shortage()):
        for case in wanted:
            harness.skip(case, why)
        return
    if handoffs := {case: HANDOFFS[case] for case in wanted if case in HANDOFFS}:
        handoff(Rig(), handoffs)
    for case in wanted:
        if case in SUMS:
            accumulate(Rig(), case, *SUMS[case])


if __name__ == "__main__":
    main()
