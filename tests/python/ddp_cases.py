"""What test_torch_ddp.py runs on each rank. As a program, it forks ranks for each line of input."""

import copy
import gc
import io
import json
import os
import pickle
import signal
import sys
import tempfile
import threading
import time
import traceback
import weakref

import pytest
import shmbuf.torch._ddp_residuals
import torch
import torch._dynamo  # DDP imports it, which each forked rank would otherwise pay for
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from shmbuf.torch import HookState, ddp_hook
from torch import nn
from torch.amp import GradScaler
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

WORLD = 3
MACHINES = [[0, 2], [1]]
# So that these small parameters are cut into pieces too.
shmbuf.torch._ddp_residuals.MIN_PIECE = 256


def new_model(dtype=torch.float32):
    torch.manual_seed(0)
    layers = [nn.Conv2d(2, 4, 2), nn.Flatten(), nn.Linear(16, 40), nn.Tanh(), nn.Linear(40, 40)]
    return nn.Sequential(*layers).to(dtype, memory_format=torch.channels_last)


def hooked(codec, dtype=torch.float32, machines=2, bucket_cap_mb=0.002, **options):
    """Several buckets, which DDP lays out anew after the first step."""
    module = new_model(dtype)
    model = DistributedDataParallel(module, bucket_cap_mb=bucket_cap_mb)
    state = HookState(codec, machine=str(dist.get_rank() % machines), timeout=60, **options)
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


def residuals(state, model):
    saved = state.state_dict()["residuals"]
    named = model.module.named_parameters()
    return flat(saved[name] if saved else torch.zeros_like(each) for name, each in named).float()


def case_exact_codecs_give_the_mean():
    for codec, dtype, machines, tolerance in [
        ("raw", torch.float32, 1, 1e-7),
        ("raw", torch.float64, 2, 1e-15),
        ("raw", torch.bfloat16, 2, 3e-3),
        ("raw", torch.float32, 3, 1e-7),
        ("lossless", torch.float32, 2, 1e-7),
        ("lossless", torch.bfloat16, 3, 3e-3),
    ]:
        model, state = hooked(codec, dtype, machines)
        for step in range(2):
            got = gradients(model, loss_of(model, step))
            assert (got - exact_mean(step, dtype)).abs().max() < tolerance
            assert_same_everywhere(got)
        assert state.machines == [[[0, 1, 2]], MACHINES, [[0], [1], [2]]][machines - 1]
        assert state.state_dict()["residuals"] == {}


def case_residuals_hold_what_was_not_sent_across_a_rebuild():
    shmbuf.torch._ddp_residuals.MAX_MESSAGE = 512
    for codec, dtype, machines, tolerance in [
        ("adaptive", torch.float32, 2, 1e-6),
        ("int8", torch.float32, 1, 1e-6),
        ("int4", torch.float32, 3, 1e-6),
        ("uint8", torch.float64, 3, 1e-6),
        ("threshold:0.01", torch.bfloat16, 2, 5e-3),
    ]:
        model, state = hooked(codec, dtype, machines)
        unsent = 0
        for step in range(3):
            got = gradients(model, loss_of(model, step))
            assert_same_everywhere(got)
            unsent += exact_mean(step, dtype) - got
        kept = residuals(state, model)
        dist.all_reduce(kept)
        assert unsent.abs().max() > 5 * tolerance
        assert (kept - unsent).abs().max() < tolerance


def through_a_file(state):
    file = io.BytesIO()
    torch.save(pickle.loads(pickle.dumps(state)).state_dict(), file)
    return torch.load(io.BytesIO(file.getvalue()))


def case_a_fresh_model_resumes_with_the_same_bits_whatever_its_buckets():
    for codec, machines, steps, bucket_cap_mb in [
        ("int4", 2, 1, 0.002),
        ("uint8", 3, 3, 25),
        ("adaptive", 3, 2, 0.002),
        ("flexible:0.5", 1, 2, 0.002),
        ("bitmap:0.001", 2, 2, 0.002),
        ("raw", 3, 2, 0.002),
    ]:
        model, state = hooked(codec, machines=machines)
        for step in range(steps):
            gradients(model, loss_of(model, step))
        resumed, loaded = hooked(codec, machines=machines, bucket_cap_mb=bucket_cap_mb)
        loaded.load_state_dict(through_a_file(state))
        for step in range(steps, steps + 2):
            assert torch.equal(*(gradients(each, loss_of(each, step)) for each in (model, resumed)))


def case_a_distributed_checkpoint_gives_each_rank_its_own_residuals():
    model, state = hooked("int4")
    gradients(model, loss_of(model, 0))
    dcp.save({"hook": state}, checkpoint_id="saved")
    dcp.async_save({"hook": state}, checkpoint_id="staged").result()
    saved, following = residuals(state, model), gradients(model, loss_of(model, 1))
    assert saved.any() == (dist.get_rank() != 2)
    for name, (resumed, loaded) in ("staged", hooked("int4")), ("saved", (model, state)):
        dcp.load({"hook": loaded}, checkpoint_id=name)
        assert torch.equal(residuals(loaded, resumed), saved)
        assert torch.equal(gradients(resumed, loss_of(resumed, 1)), following)


def case_what_version_0_1_saved_is_loaded():
    model, state = hooked("int8")
    gradients(model, loss_of(model, 0))
    saved = state.state_dict()["residuals"]
    following = gradients(model, loss_of(model, 1))
    for rename in str, "module.{}".format, lambda name: str(list(saved).index(name)):
        resumed, loaded = hooked("int8")
        old = {rename(name): each for name, each in saved.items()}
        loaded.load_state_dict({"rank": dist.get_rank(), "residuals": old})
        assert torch.equal(gradients(resumed, loss_of(resumed, 1)), following)


def case_residuals_of_another_model_are_refused():
    for name, complaint in ("head.weight", "has no head.weight"), ("4.bias", r"shape \(3,\)"):
        model, state = hooked("int8", machines=3)
        gradients(model, loss_of(model, 0))
        state.load_state_dict({"rank": dist.get_rank(), "residuals": {name: torch.ones(3)}})
        with pytest.raises((RuntimeError, ValueError), match=complaint):
            gradients(model, loss_of(model, 0))


def case_one_leader_alone_may_load_its_state():
    model, state = hooked("int4", machines=3)
    for step in range(3):
        assert_same_everywhere(gradients(model, loss_of(model, step)))
        if dist.get_rank() == 1:
            state.load_state_dict(state.state_dict())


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
    for codec, machines in ("adaptive", 2), ("int4", 3), ("threshold:0.01", 3):
        scaler = GradScaler("cpu", init_scale=1024, growth_interval=2)
        model, state = hooked(codec, machines=machines, scaler=scaler)
        unscaled, _ = hooked(codec, machines=machines)
        optimizer = torch.optim.SGD(model.parameters(), lr=0)
        scales = set()
        for step in range(6):
            overflows, scale, before = step == 3, scaler.get_scale(), residuals(state, model)
            loss = loss_of(model, step)
            if overflows and dist.get_rank() == 2:
                loss = loss + model.module[0].bias[0] * 1e38
            got = gradients(model, scaler.scale(loss))
            if overflows:
                assert not got.isfinite().all()
                assert torch.equal(residuals(state, model), before)
            else:
                assert torch.equal(got / scale, gradients(unscaled, loss_of(unscaled, step)))
            scaler.step(optimizer)
            scaler.update()
            scales.add(scale)
        assert scales == {1024, 2048}


def case_a_scaler_that_was_not_given_is_an_error_and_is_never_patched():
    class Sharded(GradScaler):
        pass

    before = dict(vars(GradScaler))
    for kind, given, wrap in [
        (GradScaler, None, lambda scaled: scaled),
        (Sharded, None, lambda scaled: scaled / 4),
        (GradScaler, copy.deepcopy(GradScaler("cpu")), lambda scaled: scaled),
    ]:
        model, _ = hooked("int8", scaler=given)
        gradients(model, loss_of(model, 0))
        scaler = kind("cpu")
        dist.barrier()
        with pytest.raises((RuntimeError, ValueError), match="scaler="):
            gradients(model, wrap(scaler.scale(loss_of(model, 1))))
    assert dict(vars(GradScaler)) == before
    for codec, given in ("raw", None), ("int8", GradScaler("cpu", enabled=False)):
        model, _ = hooked(codec, scaler=given)
        assert gradients(model, loss_of(model, 0) * 2).isfinite().all()


def case_a_missing_scaler_is_seen_from_a_reentrant_checkpoint_and_a_static_graph():
    scaler = GradScaler("cpu")
    for is_static in False, True:
        layer = nn.Linear(3, 3)
        layer.forward = lambda x, plain=layer.forward: checkpoint(plain, x, use_reentrant=True)
        model = DistributedDataParallel(layer, static_graph=is_static)
        model.register_comm_hook(HookState("int8"), ddp_hook)
        with pytest.raises((RuntimeError, ValueError), match="scaler="):
            scaler.scale(model(torch.ones(3, requires_grad=True)).sum()).backward()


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
    state = HookState("threshold:1.5", timeout=60)
    model.register_comm_hook(state, ddp_hook)
    got = []
    with model.join(enable=steps is not None):
        for scale in scales[:steps]:
            model.zero_grad()
            state.scaler = GradScaler("cpu", init_scale=scale)
            state.scaler.scale(model(used)).backward()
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
    for codec, is_view, machines in [
        ("threshold:0.5", False, 2),
        ("adaptive", True, 3),
        ("uint8", False, 3),
    ]:
        module, plain = Branches(), Branches()
        model = DistributedDataParallel(
            module, find_unused_parameters=True, gradient_as_bucket_view=is_view
        )
        state = HookState(codec, machine=str(dist.get_rank() % machines), timeout=60)
        model.register_comm_hook(state, ddp_hook)
        received = torch.zeros(3, 300, 2)
        for used in steps:
            model.zero_grad()
            model(used[dist.get_rank()]).backward()
            for total, each in zip(received, module.weights[: max(used)], strict=False):
                total += each.grad
            sum(plain(each) / WORLD for each in used).backward()
        kept = residuals(state, model)
        dist.all_reduce(kept)
        assert received[0].any()
        put_in = flat(each.grad for each in plain.weights)
        torch.testing.assert_close(received.flatten() + kept, put_in)


def case_an_unused_parameter_keeps_its_residual_and_its_earlier_gradient():
    for is_view, zeroes in (False, False), (True, False), (True, True):
        module = Branches()
        model = DistributedDataParallel(
            module, find_unused_parameters=True, gradient_as_bucket_view=is_view
        )
        state = HookState("int4", machine=str(dist.get_rank() % 2), timeout=60)
        model.register_comm_hook(state, ddp_hook)
        model(3).backward()
        if zeroes:
            model.zero_grad(set_to_none=False)
        gradient, before = module.weights[2].grad.clone(), residuals(state, model).view(3, -1)
        with model.no_sync():
            model(2 if dist.get_rank() == 2 else 1).backward()
        model(1).backward()
        assert torch.equal(module.weights[2].grad, gradient)
        changed = (residuals(state, model).view(3, -1) != before).any(1).tolist()
        assert changed == [dist.get_rank() != 2] * 2 + [False]


def case_a_join_may_average_over_the_ranks_that_have_data():
    results = []
    for state in None, HookState("raw"), HookState("int16", machine=str(dist.get_rank() % 2)):
        model = DistributedDataParallel(new_model())
        if state:
            model.register_comm_hook(state, ddp_hook)
        with model.join(divide_by_initial_world_size=False):
            steps = range(dist.get_rank() + 1)
            results.append(flat(gradients(model, loss_of(model, step)) for step in steps))
        torch.testing.assert_close(results[-1], results[0])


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


def case_the_mean_is_over_the_ranks_of_ddps_own_group():
    group = [dist.new_group(ranks) for ranks in MACHINES][dist.get_rank() % 2]
    plain = DistributedDataParallel(new_model(), process_group=group)
    expected = gradients(plain, loss_of(plain, 0))

    def wrapping(states, bucket):
        return ddp_hook(states[0], bucket)

    for how in "nothing", "module", "wrapped", "frozen", "world":
        model = DistributedDataParallel(new_model(), process_group=group)
        state = HookState(
            module=model.module if how == "module" else None,
            process_group=dist.group.WORLD if how == "world" else None,
        )
        model.register_comm_hook(*(([state], wrapping) if how == "wrapped" else (state, ddp_hook)))
        if how == "frozen":
            gc.freeze()
        if how == "world":
            with pytest.raises((RuntimeError, ValueError), match=r"\[0, 1, 2\], but DDP's has"):
                loss_of(model, 0).backward()
        else:
            torch.testing.assert_close(gradients(model, loss_of(model, 0)), expected)
            assert state.machines == [MACHINES[dist.get_rank() % 2]]


def case_a_state_serves_one_model_at_a_time():
    first, state = hooked("int8")
    gradients(first, loss_of(first, 0))
    for is_alive in False, True:
        second = DistributedDataParallel(new_model())
        second.register_comm_hook(state, ddp_hook)
        if is_alive:
            with pytest.raises((RuntimeError, ValueError), match="serves another model"):
                loss_of(second, 0).backward()
        else:
            del first
            gc.collect()
            assert (gradients(second, loss_of(second, 0)) - exact_mean(0)).abs().max() < 1e-2
            first = second


def case_a_dropped_model_leaves_no_descriptor_or_thread():
    def counts():
        return [len(os.listdir(f"/proc/self/{each}")) for each in ("fd", "task")]

    def train(machines):
        model = DistributedDataParallel(Branches(), find_unused_parameters=True)
        state = HookState("int4", module=model, machine=str(dist.get_rank() % machines))
        model.register_comm_hook(state, ddp_hook)
        model(2).backward()
        return weakref.ref(model), weakref.ref(state), weakref.ref(model.module.weights[0])

    def hook_threads():
        return [each for each in threading.enumerate() if each.name.startswith("shmbuf-ddp")]

    before = None
    for machines in 2, 1, 2, 3:
        references = train(machines)
        # The case's alarm ends a wait in vain.
        while gc.collect() or hook_threads() or any(each() is not None for each in references):
            time.sleep(0.01)
        before = before or counts()  # with the progress thread, which stays
        while any(now > then for now, then in zip(counts(), before, strict=True)):
            time.sleep(0.01)


def case_a_machine_sends_less_than_two_encoded_copies():
    class Counting:
        def __init__(self, leaders):
            self.send_to, self.recv, self.sent = leaders.send, leaders.recv, 0

        def send(self, tensors, peer, tag):
            self.sent += tensors[0].nbytes
            return self.send_to(tensors, peer, tag)

    for size in 2, 3:
        model = DistributedDataParallel(nn.Linear(512, 96, bias=False))
        state = HookState("int4", machine=str(dist.get_rank() % size), timeout=60)
        model.register_comm_hook(state, ddp_hook)
        model(torch.randn(512)).sum().backward()
        machines = state._pipeline.machines
        if machines.is_leader:
            machines.leaders = Counting(machines.leaders)
        model(torch.randn(512)).sum().backward()
        copy = shmbuf.encode(model.module.weight.grad, "int4").nbytes
        assert not machines.is_leader or machines.leaders.sent == 2 * copy * (size - 1) // size


def case_empty_and_tiny_parameters_and_buckets_are_averaged():
    for codec in "int8", "adaptive:0.5", "lossless":
        module = nn.Module()
        module.weights = nn.ParameterList(torch.ones(shape) for shape in [(), 0, 1, (2, 0)])
        module.forward = lambda x, weights=module.weights: sum((x * w).sum() for w in weights)
        model = DistributedDataParallel(module, bucket_cap_mb=1e-6)
        state = HookState(codec, machine=str(dist.get_rank()), timeout=60)
        model.register_comm_hook(state, ddp_hook)
        for _ in range(2):
            got = gradients(model, model(3.0 * dist.get_rank()))
            torch.testing.assert_close(got, torch.full((2,), 3.0))
            assert len(residuals(state, model)) == 2


def case_a_death_on_another_machine_is_raised_from_backward():
    model, _ = hooked("int4")
    for step in range(2):
        gradients(model, loss_of(model, step))
    loss = loss_of(model, 2)
    dist.barrier()
    if dist.get_rank() == 1:
        os.kill(os.getpid(), signal.SIGKILL)
    with pytest.raises(RuntimeError):
        loss.backward()


def case_a_death_is_raised_from_backward():
    model, _ = hooked("int8", machines=1)
    for step in range(2):
        gradients(model, loss_of(model, step))
    loss = loss_of(model, 2)
    dist.barrier()
    if dist.get_rank() == 1:
        os.kill(os.getpid(), signal.SIGKILL)
    with pytest.raises(RuntimeError, match=r"rank 1 \(pid \d+\) of the group .* died"):
        loss.backward()


def run_rank(case, backend, rank, folder):
    try:
        signal.alarm(100)
        dist.init_process_group(backend, f"file://{folder}/store", rank=rank, world_size=WORLD)
        os.chdir(folder)
        globals()[f"case_{case}"]()
    except BaseException:
        with open(f"{folder}/errors", "a") as errors:
            traceback.print_exc(file=errors)
    os._exit(0)


def run_case(case, backend):
    with tempfile.TemporaryDirectory() as folder, open(f"{folder}/errors", "a+") as errors:
        ranks = [os.fork() or run_rank(case, backend, rank, folder) for rank in range(WORLD)]
        statuses = [os.waitpid(rank, 0)[1] for rank in ranks]
        errors.seek(0)
        return {"errors": errors.read(), "statuses": statuses}


if __name__ == "__main__":
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    gc.freeze()  # a forked rank would copy every page that its collector visits
    for line in sys.stdin:
        print(json.dumps(run_case(*line.split())), flush=True)
    gc.unfreeze()
