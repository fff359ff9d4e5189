"""Ordinary programs for four ranks, whose results must not depend on the backend.

Under torchrun it takes a backend and a folder, and saves each rank's results there.
"""

import sys
import traceback
import warnings
from pathlib import Path

import shmbuf.torch
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
import torch.distributed.checkpoint as dcp
import torch.distributed.nn.functional as differentiable
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.pipelining import PipelineStage, Schedule1F1B, ScheduleGPipe
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel

TENSOR_PARALLEL = {"0": ColwiseParallel(), "2": RowwiseParallel()}


def network(seed=0):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(12, 16), nn.Tanh(), nn.Linear(16, 12))


def batch(seed):
    return torch.randn(8, 12, generator=torch.Generator().manual_seed(seed))


def whole(model):
    return [p.full_tensor() if isinstance(p, DTensor) else p for p in model.parameters()]


def train(model, data_rank=None, optimizer=None, steps=3):
    data_rank = dist.get_rank() if data_rank is None else data_rank
    optimizer = optimizer or torch.optim.SGD(model.parameters(), lr=0.5)
    for step in range(steps):
        optimizer.zero_grad()
        model(batch(10 * step + data_rank)).square().mean().backward()
        optimizer.step()
    return model


def program_ddp(folder):
    model = network(dist.get_rank()).append(nn.BatchNorm1d(12))
    return whole(train(DistributedDataParallel(model, bucket_cap_mb=0.0005)))


def program_ddp_with_unused_parameters(folder):
    model = network()
    model.unused = nn.Parameter(torch.ones(3))
    return whole(train(DistributedDataParallel(model, find_unused_parameters=True)))


def program_ddp_with_sparse_gradients(folder):
    torch.manual_seed(0)
    model = DistributedDataParallel(nn.Embedding(20, 4, sparse=True))
    model(torch.arange(dist.get_rank() + 1) * 3).square().sum().backward()
    return [model.module.weight.grad.to_dense()]


def program_ddp_with_uneven_inputs(folder):
    model = DistributedDataParallel(network())
    with model.join():
        train(model, steps=1 + dist.get_rank())
    return whole(model)


def program_ddp_with_pytorchs_hooks(folder):
    averaged, low_rank = DistributedDataParallel(network()), DistributedDataParallel(network())
    averaged.register_comm_hook(None, default_hooks.allreduce_hook)
    state = powerSGD_hook.PowerSGDState(None, start_powerSGD_iter=2, min_compression_rate=1)
    low_rank.register_comm_hook(state, powerSGD_hook.powerSGD_hook)
    return whole(train(averaged)) + whole(train(low_rank, steps=4))


def program_ddp_with_our_hook(folder):
    model = DistributedDataParallel(network())
    model.register_comm_hook(shmbuf.torch.HookState(), shmbuf.torch.ddp_hook)
    return whole(train(model))


def program_zero(folder):
    model = DistributedDataParallel(network())
    optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.SGD, lr=0.5, momentum=0.9)
    train(model, optimizer=optimizer)
    optimizer.consolidate_state_dict()
    return whole(model)


def sharded(mesh, seed=0):
    model = network(seed)
    for module in (model[0], model[2], model):
        fully_shard(module, mesh=mesh)
    return model


def program_fsdp2(folder):
    return whole(train(sharded(init_device_mesh("cpu", (4,)))))


def program_fsdp2_with_replicas(folder):
    return whole(train(sharded(init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "shard")))))


def program_tensor_parallel(folder):
    model = parallelize_module(network(), init_device_mesh("cpu", (4,)), TENSOR_PARALLEL)
    train(model, data_rank=0)
    with torch.inference_mode():
        gathered = functional.all_gather_tensor(batch(dist.get_rank()), 0, dist.group.WORLD) + 0
    with torch.no_grad():
        return [*whole(model), model(batch(5)) + 0, gathered]


def program_tensor_parallel_with_fsdp2(folder):
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
    model = fully_shard(parallelize_module(network(), mesh["tp"], TENSOR_PARALLEL), mesh=mesh["dp"])
    return whole(train(model, data_rank=mesh["dp"].get_local_rank()))


def program_dtensor(folder):
    mesh = init_device_mesh("cpu", (4,))
    uneven = distribute_tensor(batch(dist.get_rank())[:7, :10], mesh, [Shard(0)])
    partial = DTensor.from_local(batch(dist.get_rank()), mesh, [Partial()])
    results = [
        uneven.redistribute(mesh, [Shard(1)]),
        uneven.redistribute(mesh, [Replicate()]),
        partial.redistribute(mesh, [Shard(1)]),
        uneven.T @ uneven,
        uneven.max(),
    ]
    return [each.to_local() + 0 for each in results] + [each.full_tensor() for each in results]


def program_functional_collectives(folder):
    x, world = batch(dist.get_rank()), dist.group.WORLD
    results = [
        functional.all_reduce(x, "max", world),
        functional.broadcast(x, 2, world),
        functional.all_gather_tensor(x, 1, world),
        functional.reduce_scatter_tensor(x, "sum", 0, world),
        functional.all_to_all_single(x, None, None, world),
        *functional.all_reduce_coalesced([x, x[0]], "sum", world),
        *functional.all_gather_into_tensor_coalesced([x, x[0]], world),
        *functional.reduce_scatter_tensor_coalesced([x, x[0]], "sum", [0, 0], world),
    ]
    unfinished = functional.all_reduce(x, "sum", world)
    gathered = torch.empty(32, 12)
    dist.all_gather_into_tensor(gathered, unfinished)
    return [each + 0 for each in results] + [gathered]


def program_differentiable_collectives(folder):
    x = batch(dist.get_rank()).requires_grad_()
    y = differentiable.all_reduce(x.tanh()) * torch.stack(differentiable.all_gather(x * 2))
    y.sum().backward()
    return [y, x.grad]


def program_pipeline(folder):
    rank, results = dist.get_rank(), []
    # On Gloo, the second hangs in PyTorch 2.6.
    for kind in (ScheduleGPipe, Schedule1F1B)[: 2 if torch.__version__ >= "2.11" else 1]:
        model = network(rank)
        schedule = kind(PipelineStage(model, rank, 4, torch.device("cpu")), 4, nn.MSELoss())
        inputs = [batch(0)] if rank == 0 else []
        schedule.step(*inputs, target=batch(1) if rank == 3 else None)
        results += [parameter.grad for parameter in model.parameters()]
    return results


def program_checkpoint(folder):
    saved = train(sharded(init_device_mesh("cpu", (4,))))
    dcp.save(saved.state_dict(), checkpoint_id=folder / "now")
    dcp.async_save(saved.state_dict(), checkpoint_id=folder / "later").result()
    results = []
    for name in ("now", "later"):
        loaded = parallelize_module(network(1), init_device_mesh("cpu", (4,)), TENSOR_PARALLEL)
        dcp.load(loaded.state_dict(), checkpoint_id=folder / name)
        torch.testing.assert_close(whole(loaded), whole(saved), rtol=0, atol=0)
        results += whole(loaded)
    return results


def program_subgroups(folder):
    rank, results = dist.get_rank(), []
    pair, _ = dist.new_subgroups(2)
    for group in (pair, dist.new_group([1, 2, 3]), dist.new_group([2])):
        if dist.get_rank(group) >= 0:
            x, y = batch(rank), batch(rank)
            dist.all_reduce(x, group=group)
            dist.broadcast(y, dist.get_process_group_ranks(group)[-1], group)
            results += [
                x,
                y,
                *whole(train(DistributedDataParallel(network(), process_group=group))),
            ]
            dist.destroy_process_group(group)
    return results


def program_objects(folder):
    rank = dist.get_rank()
    own = {"rank": rank, "values": list(range(100 * rank))}
    everyone, at_root, copied, dealt, sent = [None] * 4, [None] * 4, [own, rank], [None], [None]
    dist.all_gather_object(everyone, own)
    dist.gather_object(own, at_root if rank == 1 else None, 1)
    dist.broadcast_object_list(copied, 3)
    dist.scatter_object_list(dealt, everyone[::-1] if rank == 2 else None, 2)
    if rank % 2:
        dist.send_object_list([own], rank - 1)
    else:
        dist.recv_object_list(sent, rank + 1)
    return [torch.tensor(list(repr([everyone, at_root, copied, dealt, sent]).encode()))]


def slow_program_compiled(folder):
    model = parallelize_module(network(), init_device_mesh("cpu", (4,)), TENSOR_PARALLEL)

    def total(x):
        dist.all_reduce(x)
        return x + 1

    train(torch.compile(model, backend="aot_eager", fullgraph=True), data_rank=0)
    compiled = torch.compile(total, backend="aot_eager", fullgraph=True)
    return [*whole(model), compiled(batch(dist.get_rank()))]


def run_all(folder, prefixes=("program_",)):
    """Each program's results, or its traceback: an older PyTorch cannot run them all on Gloo."""
    warnings.simplefilter("ignore", FutureWarning)
    results = {}
    for name, program in list(globals().items()):
        if name.startswith(prefixes):
            try:
                results[name] = [each.detach().numpy() for each in program(folder)]
            except Exception:
                results[name] = traceback.format_exc()
    return results


if __name__ == "__main__":
    backend, folder = sys.argv[1], Path(sys.argv[2])
    dist.init_process_group(backend)
    results = run_all(folder, ("program_", "slow_program_"))
    torch.save(results, folder / f"rank-{dist.get_rank()}")
    dist.destroy_process_group()
