"""A DDP step of a 25M-parameter model on two "machines" of two ranks, over a 1 Gbit/s link."""

import itertools
import os
import statistics
import subprocess
import sys
import time
from pathlib import Path

import harness

CASE = "ddp/25M/adaptive"
TWO_MACHINES = Path(__file__).resolve().parents[3] / "examples/two_machines.sh"
WIDTH, LAYERS, BATCH = 2048, 6, 16
WARM_UP_STEPS, STEPS = 3, 5


def bytes_on_the_wire():
    with open("/proc/net/dev") as devices:
        fields = next(line for line in devices if "wire:" in line).split(":")[1].split()
    return int(fields[0]) + int(fields[8])


def measure(state, hook):
    """The seconds of a step, and the bytes that cross the link in it."""
    import torch
    from torch import nn

    torch.manual_seed(0)
    layers = [part for _ in range(LAYERS) for part in (nn.Linear(WIDTH, WIDTH), nn.ReLU())]
    model = nn.parallel.DistributedDataParallel(
        nn.Sequential(*layers), gradient_as_bucket_view=True, init_sync=False
    )
    if hook:
        model.register_comm_hook(state, hook)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    torch.manual_seed(torch.distributed.get_rank())
    marks = []
    for _ in range(WARM_UP_STEPS + STEPS):
        optimizer.zero_grad()
        inputs = torch.randn(BATCH, WIDTH)
        nn.functional.mse_loss(model(inputs), inputs).backward()
        optimizer.step()
        torch.distributed.barrier()
        marks.append((time.perf_counter(), bytes_on_the_wire()))
    times, counts = zip(*marks[-STEPS - 1 :], strict=True)
    seconds = statistics.median(b - a for a, b in itertools.pairwise(times))
    return seconds, (counts[-1] - counts[0]) / STEPS


def run_rank():
    import torch.distributed as dist
    from shmbuf.torch import HookState, ddp_hook
    from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import fp16_compress_hook

    dist.init_process_group("gloo")
    seconds, sent = measure(HookState(codec="adaptive"), ddp_hook)
    for against, hook in ("plain DDP", None), ("PyTorch's fp16 hook", fp16_compress_hook):
        their_seconds, they_sent = measure(None, hook)
        if dist.get_rank() == 0:
            harness.report(CASE, seconds, against, their_seconds)
            harness.report_amount(CASE, "MB on the link", sent / 1e6, against, they_sent / 1e6)
    dist.destroy_process_group()


def main():
    if not harness.wanted(CASE):
        return
    if subprocess.run(["unshare", "-Urn", "true"], capture_output=True).returncode:
        harness.skip(CASE, "this user cannot make network namespaces")
        return
    environment = os.environ | {"PYTHON": sys.executable}
    subprocess.run([TWO_MACHINES, __file__, *sys.argv[1:]], env=environment, check=True)


if __name__ == "__main__":
    run_rank() if "TORCHELASTIC_RUN_ID" in os.environ else main()
