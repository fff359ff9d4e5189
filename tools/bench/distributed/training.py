"""The two models that compression is judged on, and a training run of one on every rank.

Each has about a million parameters and a small batch, so that on one core a step's arithmetic takes
less time than its gradients take on a link of 1 Gbit/s.
"""

import dataclasses
import functools
import itertools
import os
import time
from pathlib import Path

import network
import torch
import torch._dynamo  # DDP imports it, which each forked rank would otherwise pay for
import torch.distributed as dist
import torch.nn.functional as F
from shmbuf.torch import HookState, ddp_hook
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook

STEPS, WARM_UP, EVALUATE_EVERY = 300, 20, 20
PLAIN, FP16 = "plain DDP", "PyTorch's fp16 hook"
# Its default rank, 1, learns too slowly here to be a fair peer.
POWER_SGD = {f"PyTorch's PowerSGD hook, rank {rank}": rank for rank in (4, 16)}


class Transformer(nn.Module):
    """Predicts the next byte of Python's standard library."""

    CONTEXT, WIDTH, BATCH, HELD_OUT = 16, 192, 2, 256
    RATES = (("AdamW", 1e-3), ("SGD", 0.05))

    def __init__(self):
        super().__init__()
        self.tokens = nn.Embedding(256, self.WIDTH)
        self.positions = nn.Parameter(0.1 * torch.randn(self.CONTEXT, self.WIDTH))
        self.blocks = nn.Sequential(Block(self.WIDTH), Block(self.WIDTH))
        self.head = nn.Sequential(nn.LayerNorm(self.WIDTH), nn.Linear(self.WIDTH, 256))

    def forward(self, text):
        logits = self.head(self.blocks(self.tokens(text[:, :-1]) + self.positions))
        return F.cross_entropy(logits.flatten(0, 1), text[:, 1:].flatten())

    @classmethod
    @functools.cache
    def data(cls):
        files = sorted(Path(os.__file__).parent.glob("*.py"))[:40]
        text = bytearray().join(each.read_bytes() for each in files)
        rows = torch.frombuffer(text, dtype=torch.uint8).unfold(0, cls.CONTEXT + 1, cls.CONTEXT + 1)
        return rows[torch.randperm(len(rows), generator=_seeded(0))].long()

    @classmethod
    def batch(cls, generator, held_out=False):
        rows = cls.data()
        if held_out:
            return (rows[: cls.HELD_OUT],)
        return (rows[torch.randint(cls.HELD_OUT, len(rows), (cls.BATCH,), generator=generator)],)


class Block(nn.Module):
    def __init__(self, width, heads=4):
        super().__init__()
        self.heads = heads
        self.project = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.mix = nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, x):
        q, k, v = self.project(x).unflatten(2, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        attended = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.mix(attended.transpose(1, 2).flatten(2))
        return x + self.mlp(x)


class ConvNet(nn.Sequential):
    """Names scikit-learn's handwritten digits, under noise that keeps the loss far from 0."""

    BATCH, HELD_OUT, NOISE = 16, 500, 0.5
    RATES = (("AdamW", 1e-3), ("SGD", 0.02))

    def __init__(self):
        super().__init__(
            *(nn.Conv2d(1, 32, 3, padding=1), nn.GELU()),
            *(nn.Conv2d(32, 64, 3, stride=2, padding=1), nn.GroupNorm(1, 64), nn.GELU()),
            *(nn.Conv2d(64, 256, 3, stride=2, padding=1), nn.GroupNorm(1, 256), nn.GELU()),
            *(nn.Flatten(), nn.Linear(1024, 768), nn.GELU(), nn.Linear(768, 10)),
        )

    def forward(self, images, labels):
        return F.cross_entropy(super().forward(images), labels)

    @classmethod
    @functools.cache
    def data(cls):
        from sklearn.datasets import load_digits

        digits = load_digits()
        order = torch.randperm(len(digits.target), generator=_seeded(0))
        images = torch.tensor(digits.images / 16, dtype=torch.float32)[:, None]
        return images[order], torch.tensor(digits.target)[order]

    @classmethod
    def batch(cls, generator, held_out=False):
        images, labels = cls.data()
        chosen = torch.randint(cls.HELD_OUT, len(labels), (cls.BATCH,), generator=generator)
        if held_out:
            chosen = torch.arange(cls.HELD_OUT).repeat(2)
        noise = cls.NOISE * torch.randn(images[chosen].shape, generator=generator)
        return images[chosen] + noise, labels[chosen]


MODELS = {"transformer": Transformer, "convnet": ConvNet}


@dataclasses.dataclass
class Run:
    """At each evaluation: the held-out loss, and the seconds of training so far."""

    losses: list[float]
    seconds: list[float]
    bytes_a_step: float = 0

    def seconds_to(self, loss):
        """When it first got there, between two evaluations. Infinity if it never did."""
        marks = zip(self.losses, self.seconds, strict=True)
        for (before, start), (after, end) in itertools.pairwise(marks):
            if after <= loss:
                return start + (end - start) * max(before - loss, 0) / (before - after)
        return float("inf")


def _seeded(seed):
    return torch.Generator().manual_seed(seed)


def wrap(module, method, **options):
    """`method` is a codec, or one of the peers."""
    # On Gloo, PowerSGD's collectives of several buckets can pair up wrongly.
    options |= {"bucket_cap_mb": 1000} if method in POWER_SGD else {}
    model = nn.parallel.DistributedDataParallel(module, gradient_as_bucket_view=True, **options)
    if method == FP16:
        model.register_comm_hook(None, default_hooks.fp16_compress_hook)
    elif method in POWER_SGD:
        state = powerSGD_hook.PowerSGDState(None, POWER_SGD[method], start_powerSGD_iter=2)
        model.register_comm_hook(state, powerSGD_hook.powerSGD_hook)
    elif method != PLAIN:
        model.register_comm_hook(HookState(method), ddp_hook)
    return model


def prepare():
    """Loads the data once, before the ranks are forked."""
    torch.set_num_threads(1)
    for kind in MODELS.values():
        kind.data()


def bytes_a_step(method, steps=2):
    """What this machine sends for the transformer, once DDP has laid out its buckets."""
    model, batch = wrap(Transformer(), method, init_sync=False), Transformer.batch(_seeded(0))
    for step in range(2 + steps):
        if step == 2:
            dist.barrier()
            before = network.bytes_sent()
        model(*batch).backward()
    dist.barrier()
    return (network.bytes_sent() - before) / steps


def train(kind, method, seed, optimizer_name="AdamW", steps=STEPS, until=float("inf")):
    """Trains for `steps`, and for as many again while the loss is above `until`."""
    torch.manual_seed(seed)
    model, rate = wrap(kind(), method), dict(kind.RATES)[optimizer_name]
    if optimizer_name == "AdamW":
        optimizer = torch.optim.AdamW(model.parameters(), rate, fused=True)
    else:
        optimizer = torch.optim.SGD(model.parameters(), rate, momentum=0.9, fused=True)
    rank, size = dist.get_rank(), dist.get_world_size()
    batches = _seeded(1000 * seed + rank + 1)
    held_out = [each.chunk(size)[rank] for each in kind.batch(_seeded(0), held_out=True)]

    def evaluate():
        with torch.no_grad():
            loss = model.module(*held_out) / size
        dist.all_reduce(loss)
        return loss.item()

    run, step = Run([evaluate()], [0.0]), 0
    sent = network.bytes_sent()
    while step < steps or (step < 2 * steps and min(run.losses) > until):
        start = time.perf_counter()
        for _ in range(EVALUATE_EVERY):
            step += 1
            # This schedule needs no horizon, so a run that is behind can go on.
            optimizer.param_groups[0]["lr"] = rate * min(step / WARM_UP, (WARM_UP / step) ** 0.5)
            optimizer.zero_grad()
            model(*kind.batch(batches)).backward()
            optimizer.step()
        run.seconds.append(run.seconds[-1] + time.perf_counter() - start)
        run.losses.append(evaluate())
    run.bytes_a_step = (network.bytes_sent() - sent) / step
    return run
