"""Whole models: checkpoints against torch.save, and publishing against torch.multiprocessing.

The model is a language model of 12 layers and 25M parameters, with its embedding tied.
"""

import os
import statistics
import tempfile
import time
from pathlib import Path

import harness
import numpy as np
import torch
import torch.multiprocessing

import shmbuf

READERS = 4
ROUNDS = 7


def make_model():
    layer = torch.nn.TransformerEncoderLayer(384, 6, 1536)
    model = torch.nn.ModuleDict(
        {
            "embedding": torch.nn.Embedding(10_000, 384),
            "layers": torch.nn.TransformerEncoder(layer, 12, enable_nested_tensor=False),
            "head": torch.nn.Linear(384, 10_000, bias=False),
        }
    )
    model.head.weight = model.embedding.weight
    return model


def report(case, against, rounds):
    """The first round warms up."""
    if harness.wanted(case):
        ours, theirs = map(statistics.median, zip(*rounds[1:], strict=True))
        harness.report(case, ours, against, theirs)


def read_states(name, queue, orders):
    """Get each state_dict as PyTorch tensors, and answer with its last weight."""
    with shmbuf.connect(name, timeout=60) as channel:
        while (ours := orders.recv()) is not None:
            state = channel.recv().torch() if ours else queue.get()
            orders.send(state["head.weight"][-1, -1].item())
            del state
            orders.send(None)


class Readers:
    def __init__(self):
        context = torch.multiprocessing.get_context("fork")
        name = f"bench-{os.getpid()}"
        self.queues = [context.Queue() for _ in range(READERS)]
        self.orders, self.processes = [], []
        for queue in self.queues:
            ours, theirs = context.Pipe()
            self.orders.append(ours)
            self.processes.append(
                context.Process(target=read_states, args=(name, queue, theirs), daemon=True)
            )
            self.processes[-1].start()
        self.channel = shmbuf.listen(name)
        self.channel.wait_peers(READERS, 60)

    def put(self, state):
        for queue in self.queues:
            queue.put(state)

    def time(self, ours, publish, expected):
        """From the call until every reader has the state_dict."""
        for order in self.orders:
            order.send(ours)
        start = time.perf_counter()
        publish()
        if any(order.recv() != expected for order in self.orders):
            raise AssertionError("a reader got other weights")
        seconds = time.perf_counter() - start
        for order in self.orders:
            order.recv()
        return seconds

    def compare(self, case, ours, theirs, expected):
        if harness.wanted(case):
            rounds = [
                (self.time(True, ours, expected), self.time(False, theirs, expected))
                for _ in range(ROUNDS)
            ]
            report(case, "torch.multiprocessing", rounds)

    def close(self):
        for order, process in zip(self.orders, self.processes, strict=True):
            order.send(None)
            process.join()
        self.channel.close()


def copies(state, copy):
    """A state_dict of `copy(tensor)`, with its ties."""
    made = {tensor.data_ptr(): tensor for tensor in state.values()}
    made = {address: copy(tensor) for address, tensor in made.items()}
    return {name: made[tensor.data_ptr()] for name, tensor in state.items()}


def into_shared_memory(tensor):
    """One copy, as PyTorch's own loader makes it; clone() and then put() would make two."""
    storage = tensor._typed_storage()._new_shared(tensor.numel())
    return tensor.new(storage).resize_(tensor.shape).copy_(tensor)


def bench_publishing():
    readers = Readers()
    state = make_model().state_dict()
    expected = state["head.weight"][-1, -1].item()
    readers.compare(
        "models/publish/snapshot",
        lambda: readers.channel.send(state),
        lambda: readers.put(copies(state, into_shared_memory)),
        expected,
    )
    ours = copies(state, lambda tensor: shmbuf.asarray(tensor).copy())
    theirs = copies(state, into_shared_memory)
    readers.compare(
        "models/publish/shared",
        lambda: readers.channel.send(ours, keep=True),
        lambda: readers.put(theirs),
        expected,
    )
    readers.close()


def bench_checkpoints():
    model = make_model()
    optimizer = torch.optim.AdamW(model.parameters())
    for parameter in model.parameters():
        parameter.grad = torch.randn_like(parameter)
    optimizer.step()
    optimizer.zero_grad()
    checkpoint = {"model": model.state_dict(), "optimizer": optimizer.state_dict(), "step": 1}
    with tempfile.TemporaryDirectory() as folder:
        ours, theirs = Path(folder, "checkpoint.shmbuf"), Path(folder, "checkpoint.pt")
        saves = (lambda: shmbuf.save(ours, checkpoint), lambda: torch.save(checkpoint, theirs))

        def time_save(path, save, replace):
            if not replace:
                path.unlink(missing_ok=True)
            start = time.perf_counter()
            save()
            return time.perf_counter() - start

        # shmbuf syncs a file that replaces another, so that a crash cannot lose both.
        for case, replace in ("save", False), ("replace", True):
            rounds = [
                (time_save(ours, saves[0], replace), time_save(theirs, saves[1], replace))
                for _ in range(ROUNDS)
            ]
            report(f"models/checkpoint/{case}", "torch.save", rounds)
        harness.compare(
            "models/checkpoint/load",
            lambda: shmbuf.load(ours).torch(),
            "torch.load",
            lambda: torch.load(theirs),
        )


def bench_growth():
    """The time for each leaf must not grow with their number."""
    name = f"bench-{os.getpid()}-leaves"
    with shmbuf.listen(name) as receiver, shmbuf.connect(name) as sender:

        def trip(tree):
            sender.send(tree)
            receiver.recv().numpy()

        few, many = (
            {"state": {i: {"step": i, "mean": np.ones(16)} for i in range(count)}}
            for count in (1000, 10_000)
        )
        harness.compare(
            "models/leaves/10000",
            lambda: trip(many),
            "ten trees of 1,000",
            lambda: [trip(few) for _ in range(10)],
        )


def main():
    # The readers are forked before PyTorch has started its threads.
    if harness.wanted("models/publish/snapshot") or harness.wanted("models/publish/shared"):
        bench_publishing()
    if any(harness.wanted(f"models/checkpoint/{case}") for case in ("save", "replace", "load")):
        bench_checkpoints()
    bench_growth()


if __name__ == "__main__":
    main()
