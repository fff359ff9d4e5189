"""Trains a convolutional net with AdamW under plain DDP, and then with each codec named.

torchrun --nproc-per-node 4 train_digits.py int4
./two_machines.sh train_digits.py int4 adaptive

The data are scikit-learn's handwritten digits, under so much noise that the loss stays far from 0.
"""

import sys
import time

import torch
import torch.distributed as dist
from shmbuf.torch import HookState, ddp_hook
from sklearn.datasets import load_digits
from torch import nn
from torch.nn.parallel import DistributedDataParallel

STEPS, BATCH, HELD_OUT, NOISE = 300, 8, 500, 0.5


def load():
    digits = load_digits()
    order = torch.randperm(len(digits.target), generator=torch.Generator().manual_seed(0))
    images = torch.tensor(digits.images / 16).float()[:, None]
    return images[order], torch.tensor(digits.target)[order]


def loss_of(model, images, labels):
    return nn.functional.cross_entropy(model(images + NOISE * torch.randn_like(images)), labels)


def train(images, labels, state):
    """Returns the held-out loss, and the seconds that training took."""
    torch.manual_seed(dist.get_rank())
    module = nn.Sequential(
        *(nn.Conv2d(1, 32, 3, padding=1), nn.GELU()),
        *(nn.Conv2d(32, 64, 3, stride=2, padding=1), nn.GroupNorm(1, 64), nn.GELU()),
        *(nn.Conv2d(64, 256, 3, stride=2, padding=1), nn.GroupNorm(1, 256), nn.GELU()),
        *(nn.Flatten(), nn.Linear(1024, 768), nn.GELU(), nn.Linear(768, 10)),
    )
    model = DistributedDataParallel(module, gradient_as_bucket_view=True)
    if state:
        model.register_comm_hook(state, ddp_hook)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3, fused=True)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, STEPS)
    start = time.perf_counter()
    for batch in torch.randint(HELD_OUT, len(labels), (STEPS, BATCH)):
        optimizer.zero_grad()
        loss_of(model, images[batch], labels[batch]).backward()
        optimizer.step()
        schedule.step()
    seconds = time.perf_counter() - start
    with torch.no_grad():
        return loss_of(module, images[:HELD_OUT], labels[:HELD_OUT]).item(), seconds


def main():
    dist.init_process_group("gloo")
    images, labels = load()
    for codec in [None, *sys.argv[1:]]:
        state = HookState(codec) if codec else None
        loss, seconds = train(images, labels, state)
        if dist.get_rank() == 0:
            machines = f"  machines {state.machines}" if state else ""
            print(f"{codec or 'plain':<16} loss {loss:.3f}  {seconds:5.1f} s{machines}", flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
