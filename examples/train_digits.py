"""Trains on scikit-learn's handwritten digits with plain DDP, and then with each codec named.

torchrun --nproc-per-node 4 train_digits.py raw int8 adaptive
./two_machines.sh train_digits.py raw int8 adaptive
"""

import sys

import torch
import torch.distributed as dist
from shmbuf.torch import HookState, ddp_hook
from sklearn.datasets import load_digits
from torch import nn
from torch.nn.parallel import DistributedDataParallel

STEPS = 600
BATCH = 32
HELD_OUT = 500


def load():
    digits = load_digits()
    order = torch.randperm(len(digits.target), generator=torch.Generator().manual_seed(0))
    return torch.tensor(digits.data / 16).float()[order], torch.tensor(digits.target)[order]


def train(images, labels, state):
    torch.manual_seed(0)
    # At the kink of a ReLU, a difference of one rounding can grow into another model.
    layers = nn.Linear(64, 256), nn.GELU(), nn.Linear(256, 256), nn.GELU(), nn.Linear(256, 10)
    model = DistributedDataParallel(nn.Sequential(*layers))
    if state:
        model.register_comm_hook(state, ddp_hook)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, STEPS)
    batches = torch.randint(HELD_OUT, len(labels), (STEPS, dist.get_world_size(), BATCH))
    for batch in batches[:, dist.get_rank()]:
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(images[batch]), labels[batch]).backward()
        optimizer.step()
        schedule.step()
    return model.module


def main():
    dist.init_process_group("gloo")
    images, labels = load()
    plain = None
    for codec in [None, *sys.argv[1:]]:
        state = HookState(codec=codec) if codec else None
        model = train(images, labels, state).requires_grad_(False)
        weights = nn.utils.parameters_to_vector(model.parameters())
        plain = weights if plain is None else plain
        correct = model(images[:HELD_OUT]).argmax(1) == labels[:HELD_OUT]
        if dist.get_rank() == 0:
            print(
                f"{codec or 'plain':<16} accuracy {correct.float().mean():.1%}"
                f"  weights off by {(weights - plain).norm() / plain.norm():.1e}",
                f" machines {state.machines}" if state else "",
                flush=True,
            )
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
