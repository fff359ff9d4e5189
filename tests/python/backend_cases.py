"""What every rank does in the tests of the backend. Each rank can work out the others' inputs."""

import datetime
import gc
import math
import os
import signal
import threading
import time
import warnings
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import backend_ranks
import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from torch.nn.parallel import DistributedDataParallel

import shmbuf

Op = dist.ReduceOp
SHORT = datetime.timedelta(seconds=0.1)
REDUCTIONS = {
    Op.SUM: torch.add,
    Op.PRODUCT: torch.mul,
    Op.MIN: torch.minimum,
    Op.MAX: torch.maximum,
    Op.BAND: torch.bitwise_and,
    Op.BOR: torch.bitwise_or,
    Op.BXOR: torch.bitwise_xor,
}
warnings.simplefilter("ignore", FutureWarning)


def place():
    return dist.get_rank(), dist.get_world_size()


def values(seed, *shape, dtype=torch.float32):
    """Small whole numbers, so that a sum does not depend on its order."""
    generator = torch.Generator().manual_seed(seed)
    return torch.randint(0, 2 if dtype == torch.bool else 4, shape, generator=generator).to(dtype)


def same(got, want):
    torch.testing.assert_close(got, want, rtol=0, atol=0)


def reduced(op, tensors):
    total = tensors[0]
    for tensor in tensors[1:]:
        total = REDUCTIONS[op](total, tensor)
    return total


def both_ways(check):
    """Call `check` with a function that makes blocking calls, and then with one that does not."""
    check(lambda call, *arguments: call(*arguments))
    check(lambda call, *arguments: call(*arguments, async_op=True).wait())


def eventually(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def meet(folder, name, count):
    """A barrier for `count` ranks that does not use the backend."""
    (folder / f"{name}-{os.getpid()}").touch()
    eventually(lambda: len(list(folder.glob(f"{name}-*"))) >= count)


def case_reductions(folder):
    rank, size = place()

    def check(do):
        for dtype in (torch.float32, torch.bfloat16, torch.int64, torch.uint8, torch.bool):
            inputs = [values(r, 2 * size, 3, dtype=dtype) for r in range(size)]
            for op in list(REDUCTIONS)[: 4 if dtype.is_floating_point else None]:
                want = reduced(op, inputs)
                x, y, out = inputs[rank].clone(), inputs[rank].clone(), torch.empty_like(want[:2])
                do(dist.all_reduce, x, op)
                do(dist.reduce, y, size - 1, op)
                do(dist.reduce_scatter_tensor, out, inputs[rank], op)
                same(x, want)
                same(y, want if rank == size - 1 else inputs[rank])
                same(out, want.chunk(size)[rank])

    both_ways(check)


def case_means_overflows_and_uneven_shares(folder):
    rank, size = place()
    mean, share = torch.full([5], 4.0 * rank), torch.empty(rank)
    dist.all_reduce(mean, Op.AVG)
    dist.reduce_scatter(share, [torch.full([r], 4.0 * rank) for r in range(size)], Op.AVG)
    torch.testing.assert_close(mean, torch.full([5], 2.0 * (size - 1)))
    torch.testing.assert_close(share, torch.full([rank], 2.0 * (size - 1)))
    wraps = torch.tensor([200], dtype=torch.uint8)
    dist.all_reduce(wraps)
    assert wraps.item() == 200 * size % 256
    several = [torch.ones(3), torch.tensor(2.0), torch.ones(2, 0)]
    dist.all_reduce_coalesced(several, async_op=True).wait()
    same(several, [torch.ones(3) * size, torch.tensor(2.0 * size), torch.ones(2, 0)])


def case_copies(folder):
    rank, size = place()

    def check(do):
        for dtype in (torch.float32, torch.int16, torch.bool, torch.complex64):
            for shape in ((), (0,), (3, 2), (70_000,)):
                inputs = [values(r, *shape, dtype=dtype) for r in range(size)]
                own, root = inputs[rank], size - 1
                x, parts, stacked = own.clone(), [own * False for _ in inputs], torch.stack(inputs)
                do(dist.broadcast, x, root)
                same(x, inputs[root])
                do(dist.all_gather, parts, own)
                same(parts, inputs)
                flat = torch.zeros_like(stacked).flatten()
                do(dist.all_gather_into_tensor, flat, own.flatten())
                same(flat, stacked.flatten())
                do(dist.scatter, x, inputs if rank == root else None, root)
                same(x, own)
                if not dtype.is_complex:
                    parts = [torch.zeros_like(own) for _ in inputs] if rank == root else None
                    do(dist.gather, own, parts, root)
                    same(parts, inputs if rank == root else None)

    both_ways(check)


def case_all_to_all(folder):
    rank, size = place()

    def part(src, dst):
        return values(src * size + dst, (src + 2 * dst) % 3, 5)

    def check(do):
        inputs, want = [part(rank, r) for r in range(size)], [part(r, rank) for r in range(size)]
        outputs, joined = [torch.empty_like(each) for each in want], torch.cat(want) * 0
        do(dist.all_to_all, outputs, inputs)
        do(
            dist.all_to_all_single,
            joined,
            torch.cat(inputs),
            *([*map(len, x)] for x in (want, inputs)),
        )
        same(outputs, want)
        same(joined, torch.cat(want))
        in_place = torch.arange(size) + size * rank
        do(dist.all_to_all_single, in_place, in_place)
        same(in_place, torch.arange(size) * size + rank)

    both_ways(check)


def case_views_parameters_and_aliases(folder):
    rank, size = place()
    inputs = [values(r, 4, 6) for r in range(size)]
    x, want = inputs[rank].clone(), inputs[rank].clone()
    want.T[::2] = sum(inputs).T[::2]
    dist.all_reduce(x.T[::2])
    same(x, want)
    parameter = torch.nn.Parameter(inputs[rank].clone())
    dist.broadcast(parameter, 0)
    same(parameter.data, inputs[0])
    everything = torch.zeros(4 * size, 6)
    own = everything.chunk(size)[rank].copy_(inputs[rank])
    dist.all_gather_into_tensor(everything, own)
    same(everything, torch.cat(inputs))
    dist.reduce_scatter_tensor(own, everything)
    same(own, inputs[rank] * size)
    turned = torch.zeros(4, 6 * size).T
    dist.all_gather_into_tensor(turned, inputs[rank].T)
    same(turned, torch.cat(inputs, 1).T)
    with torch.inference_mode():
        x = inputs[rank].clone()
        dist.broadcast(x, size - 1, async_op=True).wait()
    same(x, inputs[-1])


def case_short_forms_and_coalescing(folder):
    (rank, size), world = place(), dist.group.WORLD
    x, y = torch.ones(2), torch.tensor([rank])
    world.allreduce(x).wait()
    world.allreduce([x]).wait()
    world.broadcast(y, size - 1).wait()
    world.barrier().wait()
    same((x, y), (torch.ones(2) * size**2, torch.tensor([size - 1])))
    outputs = [[torch.empty(2), torch.empty(1)] for _ in range(size)]
    dist.all_gather_coalesced(outputs, [values(rank, 2), values(rank, 1)])
    same(outputs, [[values(r, 2), values(r, 1)] for r in range(size)])
    outputs = [torch.empty(size), torch.empty(2 * size)]
    with dist._coalescing_manager():
        dist.all_gather_into_tensor(outputs[0], values(rank, 1))
        dist.all_gather_into_tensor(outputs[1], values(rank, 2))
    same(outputs, [torch.cat([values(r, n) for r in range(size)]) for n in (1, 2)])


def case_send_and_receive(folder):
    rank, size = place()
    before, after = (rank - 1) % size, (rank + 1) % size
    large, small = torch.empty(3_000_000), torch.empty(2)
    works = dist.batch_isend_irecv(
        [
            dist.P2POp(dist.irecv, small, before, tag=2),
            dist.P2POp(dist.irecv, large, before, tag=1),
            dist.P2POp(dist.isend, torch.full_like(large, rank), after, tag=1),
            dist.P2POp(dist.isend, values(rank, 2), after, tag=2),
        ]
    )
    for work in works:
        work.wait()
    same((large, small), (torch.full_like(large, before), values(before, 2)))
    if rank:
        dist.send(values(rank, 2), 0)
    else:
        received = {dist.recv(small): small.clone() for _ in range(size - 1)}
        same(received, {sender: values(sender, 2) for sender in range(1, size)})
    dist.barrier()


def case_an_asynchronous_call_does_not_wait_for_the_others(folder):
    rank, size = place()
    x = torch.ones(3)
    if rank:
        eventually((folder / "started").exists)
    work = dist.all_reduce(x, async_op=True)
    doubled = work.get_future().then(lambda future: future.value()[0] * 2)
    if rank == 0:
        assert not work.is_completed()
        with pytest.raises(RuntimeError):
            work.wait(SHORT)
        (folder / "started").touch()
    eventually(work.is_completed)
    same(doubled.wait(), torch.ones(3) * size * 2)


def case_calls_that_differ_fail_on_every_rank(folder):
    rank, size = place()
    odd = rank == size - 1
    x = torch.ones(4)
    for call in (
        lambda: dist.all_reduce(x[odd:]),
        lambda: dist.all_reduce(x.int() if odd else x),
        lambda: dist.all_reduce(x, Op.MAX if odd else Op.SUM, async_op=True).wait(),
        lambda: dist.all_reduce(x.to_sparse(), Op.MAX if odd else Op.SUM),
        lambda: dist.broadcast(x, int(odd)),
        lambda: dist.barrier() if odd else dist.all_reduce(x),
        lambda: dist.all_gather([torch.ones(4) for _ in range(size)], x[odd:]),
        lambda: dist.all_to_all_single(torch.ones(size * (1 + odd)), torch.ones(size)),
    ):
        with pytest.raises(ValueError):
            call()
        same(x, torch.ones(4))
    dist.all_reduce(x)
    same(x, torch.ones(4) * size)


def case_a_late_rank_is_a_timeout(folder):
    rank, size = place()
    if not hasattr(dist, "BackendBase") and dist.group.WORLD._cluster:
        return "skip: an older Gloo may ignore the timeout of one call"
    meet(folder, "joined", size)
    if rank < size - 1:
        opts = dist.BarrierOptions()
        opts.timeout = SHORT
        with pytest.raises(RuntimeError):
            dist.group.WORLD.barrier(opts).wait()
    meet(folder, "failed", size)


def case_a_receive_that_timed_out_takes_no_later_tensor(folder):
    rank, size = place()
    world = dist.group.WORLD
    backend = world._get_backend(torch.device("cpu")) if hasattr(dist, "BackendBase") else world
    if backend._cluster:
        return "skip: between machines, Gloo carries the sends"
    meet(folder, "joined", size)
    if rank == 0:
        backend.set_timeout(SHORT)
        for reason in ("timed out after 0.1 s, waiting for a tensor from rank 1", "is over"):
            with pytest.raises(RuntimeError, match=reason):
                dist.recv(torch.ones(1), 1)
    elif rank == 1:
        with pytest.raises(RuntimeError, match="rank 0"):
            dist.recv(torch.ones(1), 0)
    meet(folder, "failed", size)


def case_programs_that_gloo_lets_pass(folder):
    rank, size = place()
    weight = torch.ones(3, requires_grad=True)
    loss = (weight * weight).sum()
    dist.broadcast(weight, 0)
    loss.backward()
    same(weight.grad, torch.full([3], 2.0))
    count = torch.ones([1] * (rank % 2))
    dist.all_reduce(count)
    assert count.item() == size


def case_machines_change_no_result(folder):
    rank, size = place()
    for op in (Op.MIN, Op.MAX):
        x = torch.ones(size)
        x[rank] = math.nan
        dist.all_reduce(x, op)
        assert x.isnan().all()
    short = torch.tensor([rank], dtype=torch.int16)
    dist.all_reduce(short)
    assert short.item() == sum(range(size))


def case_a_tensor_may_get_other_data_during_a_call(folder):
    rank, size = place()
    x = torch.ones(100_000)
    memory = weakref.ref(x.untyped_storage())
    if rank:
        eventually((folder / "started").exists)
    work = dist.all_reduce(x, async_op=True)
    if rank == 0:
        x.data = torch.zeros(1)
        assert memory() is not None
        (folder / "started").touch()
    work.wait()
    same(x, torch.full([100_000], float(size)) if rank else torch.zeros(1))


def case_the_calls_of_threads_take_turns(folder):
    _, size = place()
    tensors = torch.ones(3, 50, 2)
    with ThreadPoolExecutor(3) as threads:
        list(threads.map(lambda rows: [dist.all_reduce(row) for row in rows], tensors))
    same(tensors, torch.full_like(tensors, size))


def case_destroying_a_group_lets_its_calls_end(folder):
    rank, size = place()
    x = torch.ones(100_000)
    if rank:
        eventually((folder / "started").exists)
    work = dist.all_reduce(x, async_op=True)
    (folder / "started").touch()
    dist.destroy_process_group()
    work.wait()
    same(x, torch.full_like(x, size))


def resources():
    gc.collect()
    shmbuf.default_pool().trim()
    maps = [line for line in Path("/proc/self/maps").read_text().splitlines() if "shmbuf-" in line]
    return len(os.listdir("/proc/self/fd")), len(os.listdir("/proc/self/task")), len(maps)


def case_destroying_a_group_leaks_nothing(folder):
    rank, size = place()

    def use_and_destroy():
        model = DistributedDataParallel(torch.nn.Linear(300, 300), process_group=dist.new_group())
        model(torch.ones(300)).sum().backward()
        x = functional.all_reduce(torch.ones(100_000), "sum", dist.group.WORLD) + 0
        work = dist.isend(x, (rank + 1) % size)
        dist.recv(torch.empty_like(x), (rank - 1) % size)
        work.wait()
        dist.all_reduce(x, async_op=True).get_future().wait()
        dist.destroy_process_group()
        return weakref.ref(x), weakref.ref(model)

    def all_is_released():
        descriptors, threads, mappings = resources()
        return (
            all(each() is None for each in references)
            and threading.active_count() == 1
            and mappings <= 1  # the process keeps its status page
            and descriptors <= first[0]
            and threads <= first[1]
        )

    first = math.inf, math.inf
    for turn in range(3):
        references = use_and_destroy()
        eventually(all_is_released)
        first = first if turn else resources()
        (folder / str(turn)).mkdir(exist_ok=True)
        backend_ranks.join(folder / str(turn), "shmbuf", rank, size)
    dist.barrier()


def case_a_split_group_is_ours_too(folder):
    if not hasattr(dist, "BackendBase"):
        return "skip: PyTorch splits groups of Python backends since 2.16"
    rank, size = place()
    group = dist.split_group(split_ranks=[list(range(0, size, 2)), list(range(1, size, 2))])
    x = torch.tensor([rank])
    dist.all_reduce(x, group=group)
    assert x.item() == sum(range(rank % 2, size, 2))
    assert group._get_backend(x.device).name() == "shmbuf"
    dist.monitored_barrier(group)


def beside_another_backend(folder):
    """Gloo stands in for NCCL, and the meta device is left without a backend."""
    x = torch.ones(3)
    group = dist.new_group()
    dist.all_reduce(x, group=group)
    same(x, torch.ones(3) * dist.get_world_size())
    if not hasattr(dist, "BackendBase"):
        with pytest.raises(RuntimeError, match="takes CPU tensors"):
            dist.all_reduce(x.to("meta"))
        return
    assert [group._get_backend(torch.device(d)).name() for d in ("cpu", "cuda")] == [
        "shmbuf",
        "gloo",
    ]


def _outlive_the_last_rank(folder, call):
    """The timeout is a minute, so an error that blames no timeout came from the death itself."""
    rank, size = place()
    meet(folder, "ready", size)
    if rank == size - 1:
        os.kill(os.getpid(), signal.SIGKILL)
    with pytest.raises(RuntimeError) as caught:
        call()
    assert "timed out" not in str(caught.value).lower()
    # The others must hear of it while this rank lives on, and holds the error.
    meet(folder, "failed", size - 1)
    with pytest.raises(RuntimeError):
        dist.barrier()


def death_in_all_reduce(folder):
    _outlive_the_last_rank(folder, lambda: dist.all_reduce(torch.ones(3)))


def death_in_a_functional_collective(folder):
    _outlive_the_last_rank(
        folder, lambda: functional.all_gather_tensor(torch.ones(3), 0, dist.group.WORLD) + 0
    )


def death_in_recv(folder):
    _outlive_the_last_rank(folder, lambda: dist.recv(torch.ones(3), dist.get_world_size() - 1))


def death_in_backward(folder):
    model = DistributedDataParallel(torch.nn.Linear(3, 3))
    _outlive_the_last_rank(folder, model(torch.ones(3)).sum().backward)
