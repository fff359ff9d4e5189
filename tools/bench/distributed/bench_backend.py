"""torch.distributed on the backend "shmbuf" beside Gloo: two ranks, and eight on two cores."""

import functools
import os
import statistics
import tempfile
import time
import warnings

import harness
import shmbuf.torch  # noqa: F401
import torch
import torch._dynamo  # the optimizers import it on first use, which each rank would pay for
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel

ROUNDS = 5
SECONDS_PER_ROUND = 0.02


def all_reduce(nbytes, group):
    return functools.partial(dist.all_reduce, torch.zeros(nbytes // 4), group=group)


def all_gather(nbytes, group):
    whole, part = torch.zeros(nbytes // 4), torch.zeros(nbytes // 4 // group.size())
    gather = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)
    return functools.partial(gather, whole, part, group=group)


def reduce_scatter(nbytes, group):
    whole, part = torch.zeros(nbytes // 4), torch.zeros(nbytes // 4 // group.size())
    scatter = getattr(dist, "reduce_scatter_single", dist.reduce_scatter_tensor)
    return functools.partial(scatter, part, whole, group=group)


def mesh_of(group):
    # DTensor's caches take meshes with the same ranks and names for one, whatever their backends.
    return DeviceMesh.from_group(group, "cpu", mesh_dim_names=(dist.get_backend(group),))


def layers():
    return nn.Sequential(*(nn.Linear(1024, 1024) for _ in range(6)))


def training_step(model):
    optimizer, batch = torch.optim.SGD(model.parameters(), lr=1e-3), torch.randn(8, 1024)

    def step():
        optimizer.zero_grad()
        model(batch).square().mean().backward()
        optimizer.step()

    return step


def ddp(group):
    return training_step(DistributedDataParallel(layers(), process_group=group))


def fsdp2(group):
    model, mesh = layers(), mesh_of(group)
    for module in (*model, model):
        fully_shard(module, mesh=mesh)
    return training_step(model)


class Block(nn.Module):
    """A transformer's block, for one new token after 64 others."""

    def __init__(self, width, ranks):
        super().__init__()
        self.query, self.out = nn.Linear(width, width, False), nn.Linear(width, width, False)
        self.up, self.down = nn.Linear(width, 4 * width, False), nn.Linear(4 * width, width, False)
        self.cache = torch.randn(2, 1, width // 32 // ranks, 64, 32)

    def forward(self, x):
        query = self.query(x).view(1, -1, 1, 32)
        x = x + self.out(nn.functional.scaled_dot_product_attention(query, *self.cache).view(1, -1))
        return x + self.down(self.up(x).relu())


def decoding_step(shard, group):
    model = nn.Sequential(*(Block(256, group.size()) for _ in range(6)))
    for block in model:
        shard(block, group)
    return torch.no_grad()(functools.partial(model, torch.randn(1, 256)))


def shard_by_hand(block, group):
    """As inference engines do: plain tensors, and an all-reduce after each layer split by rows."""
    for layer, axis in ((block.query, 0), (block.out, 1), (block.up, 0), (block.down, 1)):
        layer.weight = nn.Parameter(
            layer.weight.chunk(group.size(), axis)[group.rank()].contiguous()
        )
        if axis == 1:
            layer.register_forward_hook(lambda _, __, out: dist.all_reduce(out, group=group))


def shard_as_dtensors(block, group):
    plan = {"query": ColwiseParallel(), "up": ColwiseParallel()}
    plan |= {"out": RowwiseParallel(), "down": RowwiseParallel()}
    parallelize_module(block, mesh_of(group), plan)


def cases(size):
    large = {"64MiB": 2**26} if size == 2 else {"4MiB": 2**22}
    named = {
        f"{collective.__name__}/{name}": functools.partial(collective, nbytes)
        for collective in (all_reduce, all_gather, reduce_scatter)
        for name, nbytes in ({"4KiB": 2**12} | large).items()
    }
    named |= {
        "step/fsdp2": fsdp2,
        "step/ddp": ddp,
        "step/decoding": functools.partial(decoding_step, shard_by_hand),
        "step/decoding_dtensor": functools.partial(decoding_step, shard_as_dtensors),
    }
    named = {f"backend/{size}_ranks/{name}": make for name, make in named.items()}
    return {case: make for case, make in named.items() if harness.wanted(case)}


def time_each(run, repeats):
    dist.barrier()
    start = time.perf_counter()
    for _ in range(repeats):
        run()
    dist.barrier()
    return (time.perf_counter() - start) / repeats


def warm_up(run):
    """How many calls fill a round. Every rank takes the first one's count."""
    time_each(run, 1)
    repeats = torch.tensor(max(1, min(500, int(SECONDS_PER_ROUND / time_each(run, 1)))))
    dist.broadcast(repeats, 0)
    return int(repeats)


def run_rank(rank, size, folder):
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:2])
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    dist.init_process_group("shmbuf", f"file://{folder}/store", rank=rank, world_size=size)
    groups = dist.group.WORLD, dist.new_group(backend="gloo")
    for case, make in cases(size).items():
        runs = [(run, warm_up(run)) for run in map(make, groups)]
        rounds = [[time_each(*run) for run in runs] for _ in range(ROUNDS if size == 2 else 3)]
        ours, theirs = map(statistics.median, zip(*rounds, strict=True))
        if rank == 0:
            harness.report(case, ours, "Gloo", theirs)
    dist.destroy_process_group()


if __name__ == "__main__":
    for size in filter(cases, [2, 8]):
        with tempfile.TemporaryDirectory() as folder:
            torch.multiprocessing.start_processes(
                run_rank, (size, folder), size, start_method="fork"
            )
