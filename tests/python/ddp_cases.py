"""What test_torch_ddp.py runs on each rank. As a program, it forks ranks for each line of input."""

import copy
import io
import json
import os
import pickle
import signal
import sys
import tempfile
import threading
import traceback

import pytest
import shmbuf.torch._ddp
import torch
import torch._dynamo  # DDP imports it, which each forked rank would otherwise pay for
import torch.distributed as dist
from shmbuf.torch import HookState, ddp_hook
from torch import nn
from torch.nn.parallel import DistributedDataParallel

WORLD = 3
MACHINES = [[0, 2], [1]]


def new_model(dtype=torch.float32):
    torch.manual_seed(0)
    layers = [nn.Conv2d(2, 4, 2), nn.Flatten(), nn.Linear(16, 40), nn.Tanh(), nn.Linear(40, 40)]
    return nn.Sequential(*layers).to(dtype, memory_format=torch.channels_last)


def hooked(codec, dtype=torch.float32, one_machine=False, **options):
    """Several buckets, which DDP lays out anew after the first step."""
    module = new_model(dtype)
    model = DistributedDataParallel(module, bucket_cap_mb=0.002)
    machine = None if one_machine else str(dist.get_rank() % 2)
    state = HookState(codec, machine=machine, module=module, timeout=60, **options)
    model.register_comm_hook(state, ddp_hook)
    return model, state


def loss_of(model, step, rank=None):
    seed = 100 * step + (dist.get_rank() if rank is None else rank)
    inputs = torch.randn(4, 2, 3, 3, generator=torch.Generator().manual_seed(seed))
    return model(inputs.to(next(model.parameters()).dtype)).float().square().mean()


def flat(tensors):
    return torch.cat([each.flatten() for each in tensors])


def gradients(model, loss):
    model.zero_grad()
    loss.backward()
    return flat(each.grad for each in model.parameters())


def exact_mean(step, dtype=torch.float32):
    model = new_model(dtype)
    each = [gradients(model, loss_of(model, step, rank)).double() for rank in range(WORLD)]
    return sum(each) / WORLD


def assert_same_everywhere(tensor):
    others = [None] * WORLD
    dist.all_gather_object(others, tensor)
    assert all(torch.equal(tensor, other) for other in others)


def residuals(state):
    saved = state.state_dict()["residuals"]
    named = state.module.named_parameters()
    return flat(saved[name] if saved else torch.zeros_like(each) for name, each in named).float()


def case_exact_codecs_give_the_mean():
    for codec, dtype, one_machine, tolerance in [
        ("raw", torch.float32, True, 1e-7),
        ("raw", torch.float64, False, 1e-15),
        ("raw", torch.bfloat16, False, 3e-3),
        ("lossless", torch.float32, False, 1e-7),
    ]:
        model, state = hooked(codec, dtype, one_machine)
        for step in range(2):
            got = gradients(model, loss_of(model, step))
            assert (got - exact_mean(step, dtype)).abs().max() < tolerance
            assert_same_everywhere(got)
        assert state.machines == ([[0, 1, 2]] if one_machine else MACHINES)
        assert state.state_dict()["residuals"] == {}


def case_residuals_hold_what_was_not_sent_across_a_rebuild():
    shmbuf.torch._ddp.MAX_MESSAGE_ELEMENTS = 1000
    for codec, dtype, one_machine, tolerance in [
        ("adaptive", torch.float32, False, 1e-6),
        ("int8", torch.float32, True, 1e-6),
        ("threshold:0.01", torch.bfloat16, False, 5e-3),
    ]:
        model, state = hooked(codec, dtype, one_machine)
        unsent = 0
        for step in range(3):
            got = gradients(model, loss_of(model, step))
            assert_same_everywhere(got)
            unsent += exact_mean(step, dtype) - got
        kept = residuals(state)
        dist.all_reduce(kept)
        assert unsent.abs().max() > 5 * tolerance
        assert (kept - unsent).abs().max() < tolerance


def case_a_checkpoint_resumes_with_the_same_bits():
    for named in True, False:
        (model, state), (resumed, loaded) = hooked("int8"), hooked("int8")
        if not named:
            state.module = loaded.module = None
        gradients(resumed, loss_of(resumed, 7))
        for step in range(2):
            gradients(model, loss_of(model, step))
        file = io.BytesIO()
        torch.save(pickle.loads(pickle.dumps(state)).state_dict(), file)
        loaded.load_state_dict(torch.load(io.BytesIO(file.getvalue())))
        assert torch.equal(*(gradients(each, loss_of(each, 2)) for each in (model, resumed)))


def case_residuals_of_another_rank_are_not_taken():
    model, state = hooked("int8")
    first = gradients(model, loss_of(model, 0))
    saved = [state.state_dict()]
    dist.broadcast_object_list(saved, 0)
    model, state = hooked("int8")
    if dist.get_rank():
        state.load_state_dict(saved[0])
    assert torch.equal(gradients(model, loss_of(model, 0)), first)


def case_an_overflow_skips_the_step_everywhere_and_keeps_the_residuals():
    for codec, is_given in ("adaptive", False), ("int8", True), ("threshold:0.01", False):
        model, state = hooked(codec)
        unscaled, _ = hooked(codec)
        scaler = torch.amp.GradScaler("cpu", init_scale=1024, growth_interval=2)
        state.scaler = scaler if is_given else None
        optimizer = torch.optim.SGD(model.parameters(), lr=0)
        scales = set()
        for step in range(6):
            overflows, scale, before = step == 3, scaler.get_scale(), residuals(state)
            loss = loss_of(model, step)
            if overflows and dist.get_rank() == 2:
                loss = loss + model.module[0].bias[0] * 1e38
            got = gradients(model, loss * scale if is_given and step else scaler.scale(loss))
            if overflows:
                assert not got.isfinite().all()
                assert torch.equal(residuals(state), before)
            else:
                assert torch.equal(got / scale, gradients(unscaled, loss_of(unscaled, step)))
            scaler.step(optimizer)
            scaler.update()
            scales.add(scale)
        assert scales == {1024, 2048}


class Branches(nn.Module):
    def __init__(self, dtype=torch.float32):
        super().__init__()
        torch.manual_seed(0)
        self.weights = nn.ParameterList(torch.randn(300, 2, dtype=dtype) for _ in range(3))

    def forward(self, used=3):
        return sum(each.abs().square().sum() for each in self.weights[:used])


def train_branches(scales, dtype=torch.float32, used=3, steps=None, **options):
    """The gradients of each step, unscaled, and the residuals at the end."""
    module = Branches(dtype)
    model = DistributedDataParallel(module, bucket_cap_mb=0.001, **options)
    state = HookState("threshold:1.5", module=module, timeout=60)
    model.register_comm_hook(state, ddp_hook)
    got = []
    with model.join(enable=steps is not None):
        for scale in scales[:steps]:
            model.zero_grad()
            (loss,) = torch.amp.GradScaler("cpu", init_scale=scale).scale([model(used)])
            loss.backward()
            got.append(flat(each.grad for each in module.weights[:used]) / scale)
    return torch.stack(got), state.state_dict()["residuals"]


def case_nothing_is_lost_whatever_the_options_of_ddp():
    skips = {"skip_all_reduce_unused_params": True} if torch.__version__ >= "2.8" else {}
    # In PyTorch 2.6, DDP cannot broadcast these through gloo.
    complex_weights = [(torch.complex64, 3, {})] if torch.__version__ >= "2.11" else []
    for dtype, used, options in [
        (torch.float32, 3, {"static_graph": True}),
        (torch.float32, 3, {"gradient_as_bucket_view": True}),
        (torch.float32, 1, {"find_unused_parameters": True, **skips}),
        *complex_weights,
    ]:
        got, kept = train_branches([4, 64, 2, 8], dtype, used, **options)
        if dist.get_rank() == 0:
            kept = flat(kept[f"weights.{index}"] for index in range(used))
            sent = torch.view_as_real(got.sum(0)).flatten() if dtype.is_complex else got.sum(0)
            exact = 4 * 2 * flat(Branches(dtype).weights[:used]).detach()
            exact = torch.view_as_real(exact).flatten() if dtype.is_complex else exact
            torch.testing.assert_close(sent + kept, exact)


def case_a_parameter_that_no_rank_used_keeps_its_residual():
    # How many of the parameters each rank uses in each step.
    steps = [(3, 3, 3), (1, 1, 1), (1, 2, 1), (1, 1, 3), (2, 2, 2)]
    for codec, is_view in ("threshold:0.5", False), ("adaptive", True), ("int8", False):
        module, plain = Branches(), Branches()
        # A gradient that only begins with zeros is sent all the same.
        module.weights[0].data[0] = plain.weights[0].data[0] = 0
        model = DistributedDataParallel(
            module, find_unused_parameters=True, gradient_as_bucket_view=is_view
        )
        state = HookState(codec, machine=str(dist.get_rank() % 2), module=module, timeout=60)
        model.register_comm_hook(state, ddp_hook)
        received = torch.zeros(3, 300, 2)
        for used in steps:
            model.zero_grad()
            model(used[dist.get_rank()]).backward()
            for total, each in zip(received, module.weights[: max(used)], strict=False):
                total += each.grad
            sum(plain(each) / WORLD for each in used).backward()
        kept = residuals(state)
        dist.all_reduce(kept)
        assert received[0].any()
        put_in = flat(each.grad for each in plain.weights)
        torch.testing.assert_close(received.flatten() + kept, put_in)


def case_the_scale_is_followed_after_the_leader_has_run_out_of_data():
    steps = 4 if dist.get_rank() else 1
    scaled, _ = train_branches([4, 64, 2, 8], steps=steps)
    assert torch.equal(scaled, train_branches([1] * 4, steps=steps)[0])


def case_an_overflow_of_a_sparse_gradient_keeps_the_residuals():
    torch.manual_seed(0)
    module = nn.Sequential(nn.Embedding(9, 4, sparse=True), nn.Linear(4, 4))
    model, state = DistributedDataParallel(module), HookState("int8")
    model.register_comm_hook(state, ddp_hook)
    model(torch.tensor([1])).square().sum().backward()
    before = state.state_dict()
    model.zero_grad()
    module[0].weight.register_hook(lambda sparse: sparse * torch.inf)
    model(torch.tensor([2])).square().sum().backward()
    torch.testing.assert_close(state.state_dict(), before, rtol=0, atol=0)


def case_a_bucket_is_finished_while_the_backward_pass_goes_on():
    finished = threading.Event()

    def watched(state, bucket):
        future = ddp_hook(state, bucket)
        future.add_done_callback(lambda _: finished.set())
        return future

    model = DistributedDataParallel(new_model(), bucket_cap_mb=0.002)
    model.register_comm_hook(HookState("int8", machine=str(dist.get_rank() % 2)), watched)
    gradients(model, loss_of(model, 0))
    finished.clear()
    seen = []
    model.module[0].weight.register_hook(lambda _: seen.append(finished.wait(60)))
    gradients(model, loss_of(model, 1))
    assert seen == [True]


def case_sparse_unused_and_accumulated_gradients_and_a_subgroup():
    group = dist.new_group([0, 2])
    if dist.get_rank() == 1:
        return
    torch.manual_seed(0)
    module = nn.Sequential(nn.Embedding(9, 4, sparse=True), nn.Linear(4, 4))
    module.unused = nn.Parameter(torch.ones(3))
    results = []
    for state in None, HookState("lossless", process_group=group, machine=str(dist.get_rank())):
        model = DistributedDataParallel(
            copy.deepcopy(module), process_group=group, find_unused_parameters=True
        )
        if state:
            model.register_comm_hook(state, ddp_hook)
        with model.no_sync():
            model(torch.tensor([3])).sum().backward()
        model(torch.tensor([dist.get_rank()])).sum().backward()
        results.append(flat(p.grad.to_dense() for p in model.parameters() if p.grad is not None))
    torch.testing.assert_close(*results)
    assert state.machines == [[0], [2]]


def case_a_death_is_raised_from_backward():
    model, _ = hooked("int8", one_machine=True)
    for step in range(2):
        gradients(model, loss_of(model, step))
    loss = loss_of(model, 2)
    dist.barrier()
    if dist.get_rank() == 1:
        os.kill(os.getpid(), signal.SIGKILL)
    with pytest.raises(RuntimeError, match=r"rank 1 \(pid \d+\) of the group .* died"):
        loss.backward()


def run_rank(case, rank, folder):
    try:
        signal.alarm(100)
        dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=WORLD)
        globals()[f"case_{case}"]()
    except BaseException:
        with open(f"{folder}/errors", "a") as errors:
            traceback.print_exc(file=errors)
    os._exit(0)


def run_case(case):
    with tempfile.TemporaryDirectory() as folder, open(f"{folder}/errors", "a+") as errors:
        ranks = [os.fork() or run_rank(case, rank, folder) for rank in range(WORLD)]
        statuses = [os.waitpid(rank, 0)[1] for rank in ranks]
        errors.seek(0)
        return {"errors": errors.read(), "statuses": statuses}


if __name__ == "__main__":
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    for line in sys.stdin:
        print(json.dumps(run_case(line.strip())), flush=True)
