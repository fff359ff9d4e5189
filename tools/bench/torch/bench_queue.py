"""shmbuf.torch.Queue beside torch.multiprocessing's: a tensor one way, and an answer back."""

import statistics
import time
from typing import Any

import harness
import shmbuf.torch
import torch
import torch.multiprocessing

SIZES = {"4KiB": 2**12, "64KiB": 2**16, "1MiB": 2**20, "16MiB": 2**24, "64MiB": 2**26}
ROUNDS = 5


def answer(requests: Any, replies: Any) -> None:
    while (tensor := requests.get()) is not None:
        last = tensor[-1].item()
        del tensor
        replies.put(last)


class Peer:
    def __init__(self, make_queue: Any) -> None:
        self.requests, self.replies = make_queue(), make_queue()
        self.process = torch.multiprocessing.get_context("fork").Process(
            target=answer, args=(self.requests, self.replies), daemon=True
        )
        self.process.start()

    def time_round_trip(self, size: int, shared: bool) -> float:
        """Unless `shared`, each tensor is new: PyTorch moves one to shared memory only once."""
        times, kept = [], torch.zeros(size // 4).share_memory_() if shared else None
        for number in range(max(3, min(100, 2**26 // size))):
            tensor = torch.full((size // 4,), 0.0) if kept is None else kept
            tensor[-1] = number
            start = time.perf_counter()
            self.requests.put(tensor)
            reply = self.replies.get()
            times.append(time.perf_counter() - start)
            assert reply == number
        return statistics.median(times)


def main() -> None:
    cases = {f"queue/{name}": (size, False) for name, size in SIZES.items()}
    cases |= {f"queue-shared/{name}": (SIZES[name], True) for name in ("4KiB", "64MiB")}
    torch.set_num_threads(1)
    peers = [Peer(shmbuf.torch.Queue), Peer(torch.multiprocessing.get_context("fork").Queue)]
    for case in filter(harness.wanted, cases):
        rounds = [[peer.time_round_trip(*cases[case]) for peer in peers] for _ in range(ROUNDS)]
        ours, theirs = map(statistics.median, zip(*rounds, strict=True))
        harness.report(case, ours, "torch.multiprocessing.Queue", theirs)
    for peer in peers:
        peer.requests.put(None)
        peer.process.join()


if __name__ == "__main__":
    main()
