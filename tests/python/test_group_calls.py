"""A Group's reductions, parts, trees, sends and asynchronous calls."""

import ctypes
import functools
import gc
import itertools
import os
import signal
import threading
import weakref

import ml_dtypes
import numpy as np
import pytest
import torch
from test_group import JOIN_AND_WAIT, on_ranks, values  # noqa: F401

import shmbuf

# ruff: noqa: F811

OPERATIONS = {
    "sum": np.add,
    "prod": np.multiply,
    "min": np.minimum,
    "max": np.maximum,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
}
INTEGERS = ["bool", *(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64))]


def numbers(rank, dtype, count):
    generator = np.random.default_rng(rank)
    if dtype == "bool":
        return generator.random(count) < 0.5
    if dtype in INTEGERS:
        return np.frombuffer(generator.bytes(count * 8), dtype, count).copy()
    floats = generator.integers(-4, 5, count).astype(dtype)
    floats[rank] = np.nan
    return floats + 1j * floats[::-1] if floats.dtype.kind == "c" else floats


@pytest.mark.parametrize("size", [1, 3])
@pytest.mark.parametrize("count", [15, 3 * 13001])
def test_every_operation_gives_what_numpy_does(on_ranks, size, count):
    cases = [(dtype, op) for dtype in INTEGERS for op in OPERATIONS]
    floats = ["float16", ml_dtypes.bfloat16, "float32", "float64"]
    cases += [(dtype, op) for dtype in floats for op in ("sum", "prod", "min", "max")]
    cases += [("complex64", "sum"), ("complex128", "sum")]

    def body(group):
        for dtype, op in cases:
            inputs = [numbers(rank, dtype, count) for rank in range(size)]
            with np.errstate(invalid="ignore"):
                expected = functools.reduce(OPERATIONS[op], inputs)
            own = inputs[group.rank]
            part = group.reduce_scatter(own, op, wrap=True).numpy()
            group.all_reduce(own, op, wrap=True)
            for got, wanted in (own, expected), (part, np.split(expected, size)[group.rank]):
                assert np.array_equal(got, wanted, equal_nan=True), (dtype, op)

    on_ranks(size, body)


@pytest.mark.parametrize("count", [3, 30000])
@pytest.mark.parametrize("dtype", ["int8", "uint32", "int64", "uint64"])
def test_a_product_overflows_only_if_its_result_does_not_fit(on_ranks, dtype, count):
    largest = np.iinfo(dtype).max

    def body(group):
        array = np.ones(count, dtype)
        array[-1] = [largest, 2, 1][group.rank]
        before = array.copy()
        with pytest.raises(OverflowError, match=f"product.*{dtype}"):
            group.all_reduce(array, "prod")
        with pytest.raises(OverflowError, match=dtype):
            group.reduce_scatter(array, "prod", np.split(array, 3)[group.rank])
        assert (array == before).all()
        array[-2:] = [(largest, largest), (1, largest), (1, 0)][group.rank]
        return group.all_reduce(array, "prod")[-3:].tolist()

    assert on_ranks(3, body) == [[1, largest, 0]] * 3


@pytest.mark.parametrize("width", [1, 20000])
def test_parts_are_lists_or_cuts_of_one_array(on_ranks, width):
    every = np.stack([values(rank, (6, width)) for rank in range(3)])

    def body(group):
        rank, own = group.rank, every[group.rank]
        rows = slice(2 * rank, 2 * rank + 2)
        assert (group.all_to_all(own).numpy() == every[:, rows].reshape(6, width)).all()
        listed = group.all_to_all(np.split(own, 3))
        assert (np.stack([part.numpy() for part in listed]) == every[:, rows]).all()
        in_place = own.copy()
        assert group.all_to_all(in_place, in_place) is in_place
        assert (in_place == every[:, rows].reshape(6, width)).all()

        splits = [0, 1, 5]
        mine = np.split(every, [0, 1], axis=1)[rank]
        uneven = group.all_to_all(own, splits=splits, out_splits=[splits[rank]] * 3)
        assert np.array_equal(uneven.numpy(), mine.reshape(-1, width))
        mean = group.reduce_scatter(own, "mean", splits=splits)
        assert np.array_equal(mean.numpy(), (mine[0] + mine[1] + mine[2]) / np.float32(3))

        out = np.empty((width, 2), "float32").T
        assert group.scatter(own if rank == 1 else None, 1, out) is out
        assert (out == every[1, rows]).all()
        gathered = group.gather(own, root=2)
        assert (gathered.numpy() == every).all() if rank == 2 else gathered is None
        outs = [np.empty((length, width), "float32") for length in range(3)]
        assert group.all_gather(own[:rank], outs) is outs
        assert all(np.array_equal(outs[other], every[other, :other]) for other in range(3))
        for shape in (18, width), -1:
            joined = group.all_gather(own, np.empty_like(every).reshape(shape))
            assert (joined == every.reshape(shape)).all()

    on_ranks(3, body)


def test_parts_of_the_wrong_size_fail_on_all_and_change_nothing(on_ranks):
    def body(group):
        out = np.zeros(6)
        with pytest.raises(ValueError, match="rank 1 sends 2 elements to rank 2, which expects 1"):
            group.all_to_all(np.ones(6), out, out_splits=[2, 1, 3] if group.rank == 2 else None)
        with pytest.raises(ValueError, match="one dtype"):
            group.gather(np.ones(2, "int64"), 1, out)
        with pytest.raises(ValueError, match="needs an output"):
            group.scatter(out)
        return out.any(), group.reduce_scatter(np.ones(3)).tolist()

    assert on_ranks(3, body) == [(False, [3])] * 3


def model(rank):
    large = values(rank, (300, 300))
    small = torch.full((3,), rank + 1)
    return {
        "layers": [large, values(rank + 5, (300, 301)).T, (small, np.empty(0))],
        "tied": {"large": large, "rows": large[10:290], "small": small},
        "name": "model",
    }


def leaves(tree):
    first, second, (third, _) = tree["layers"]
    return [first, second, third.numpy()]


def test_a_tree_is_reduced_in_one_call_and_its_ties_once(on_ranks):
    def body(group):
        summed, copied = model(group.rank), model(group.rank)
        assert group.all_reduce(summed) is summed
        assert group.broadcast(copied, 1) is copied
        assert group.all_reduce([]) == []
        return leaves(summed), leaves(copied)

    for summed, copied in on_ranks(2, body):
        for index, (first, second) in enumerate(zip(*map(leaves, map(model, (0, 1))), strict=True)):
            np.testing.assert_array_equal(summed[index], first + second)
            np.testing.assert_array_equal(copied[index], second)


def test_a_tree_that_fails_changes_nothing(on_ranks):
    def body(group):
        large, small = np.ones(100_000), np.ones(2)
        with pytest.raises(OverflowError):
            group.all_reduce([large, small, np.full(300_000, 200, "uint8")])
        with pytest.raises(ValueError, match="disagree"):
            group.all_reduce({"large": large, "ab"[group.rank]: small})
        with pytest.raises(ValueError, match="disagree"):
            group.broadcast({"large": large, "step": group.rank})
        with pytest.raises(TypeError, match=r"number 0\.5"):
            group.all_reduce({"large": large, "loss": 0.5})
        with pytest.raises(ValueError, match="`key` or a `residual`"):
            group.all_reduce([large, small], codec="adaptive")
        return (large == 1).all() and (small == 1).all()

    assert all(on_ranks(2, body))


def test_a_trees_counters_stay_exact_and_its_bytes_are_not_added(on_ranks):
    def body(group):
        tree = {"step": np.array(1001, "f4"), "weights": np.full(3, 1001, "f4")}
        group.all_reduce(tree, "mean", codec="bf16")
        with pytest.raises(ValueError, match="holds bytes"):
            group.all_reduce(shmbuf.encode({"x": np.ones(2), "state": bytes(range(200))}, "raw"))
        return tree["step"].item(), tree["weights"].tolist()

    assert on_ranks(2, body) == [(1001, [1000] * 3)] * 2


def test_each_tensor_of_a_tree_has_its_own_residual(on_ranks):
    def body(group):
        trees = [[np.full(1, 0.6), np.full(2, -0.6)] for _ in range(2)]
        return [
            np.concatenate(group.all_reduce(tree, codec="threshold:1", key="k")).tolist()
            for tree in trees
        ]

    assert on_ranks(2, body) == [[[0, 0, 0], [2, -2, -2]]] * 2


@pytest.mark.parametrize(
    "call",
    [
        lambda group, x: group.all_reduce(x),
        lambda group, x: group.all_reduce({"a": [x]}),
        lambda group, x: group.all_gather(x),
        lambda group, x: group.reduce_scatter([x]),
        lambda group, x: group.broadcast(x, async_op=True).wait(),
        lambda group, x: group.send(x, 0),
    ],
)
def test_a_tensor_that_autograd_follows_is_refused(name, call):
    leaf = torch.ones(2, requires_grad=True)
    with shmbuf.Group(name, 0, 1) as group:
        for tracked in leaf, leaf * 2:
            with pytest.raises(RuntimeError, match="autograd"):
                call(group, tracked)
            call(group, tracked.detach())
            with torch.no_grad():
                call(group, tracked)


@pytest.mark.parametrize("count", [0, 3, 300_000])
def test_both_sides_send_first_and_receive_by_tag(on_ranks, count):
    def body(group):
        other, out = 1 - group.rank, np.empty((count, 2), "int32")[:, 0]
        for number in range(6):
            group.send(np.full(count, 10 * group.rank + number, "int32"), other, tag=number % 2)
        group.barrier()
        for number in 1, 0, 2, 3, 5, 4:
            assert group.recv(out, other if number < 3 else None, number % 2) == other
            assert (out == 10 * other + number).all()

    on_ranks(2, body)


def test_a_send_at_the_budget_waits_for_the_receiver(name, start_python):
    source = """
        import sys, numpy as np, shmbuf
        with shmbuf.Group(sys.argv[1], 1, 2, timeout=60) as group:
            sent = 0
            try:
                while True:
                    group.send(np.full(2**17, sent), 0, timeout=0.05)
                    sent += 1
            except TimeoutError as error:
                print(sent, "sent to rank 0" in str(error), flush=True)
            for number in range(sent, 40):
                group.send(np.full(2**17, number), 0)
    """
    peer = start_python(source, name, env={**os.environ, "SHMBUF_BUDGET": str(16 << 20)})
    with shmbuf.Group(name, 0, 2, timeout=60) as group:
        sent, names_holder = peer.stdout.readline().split()
        assert 0 < int(sent) < 16 and names_holder == "True"
        out = np.empty(2**17, "int64")
        for number in range(40):
            group.recv(out, 1)
            assert (out == number).all()


def test_the_failure_of_work_that_was_dropped_is_shown(name, monkeypatch):
    seen = []
    monkeypatch.setattr("sys.unraisablehook", lambda event: seen.append(str(event.exc_value)))
    with shmbuf.Group(name, 0, 1) as group:
        group.all_reduce(np.ones(1), "xor", async_op=True)
        group.barrier()
    assert seen == ['cannot reduce float64 with "xor"']


def test_a_receive_that_fails_loses_nothing(name):
    with shmbuf.Group(name, 0, 1) as group:
        with pytest.raises(TimeoutError, match="tag 7 from any rank"):
            group.recv(np.empty(2), tag=7, timeout=0.01)
        group.send(np.arange(2.0), 0, 7)
        for wrong in np.empty(3), np.empty(2, "int64"):
            with pytest.raises(ValueError, match="2 elements of float64"):
                group.recv(wrong, tag=7)
        out = np.empty((1, 2))
        assert group.recv(out, 0, 7) == 0
        assert out.tolist() == [[0, 1]]


def test_receives_match_in_the_order_begun_and_hold_up_nothing(on_ranks):
    def body(group):
        other, outs = 1 - group.rank, np.zeros((4, 1))
        never = group.recv(outs[3], other, tag=9, async_op=True)
        works = [group.recv(out, other, async_op=True) for out in outs[:3]]
        group.barrier()
        for number in 1, 2, 3:
            assert group.send(np.full(1, float(number)), other, async_op=True).wait() is None
        assert [work.wait() for work in reversed(works)] == [other] * 3
        assert not never.done()
        with pytest.raises(TimeoutError, match="still running"):
            never.wait(0.01)
        group.barrier()
        group.close()
        with pytest.raises((ValueError, shmbuf.PeerDied), match="closed"):
            never.wait()
        return outs.ravel().tolist()

    assert on_ranks(2, body) == [[1, 2, 3, 0]] * 2


def test_asynchronous_calls_keep_their_order_with_blocking_ones(on_ranks):
    def body(group):
        array = np.full(50_000, group.rank + 1.0)
        first = group.all_reduce(array, async_op=True)
        group.all_reduce(array, "prod", async_op=True)
        wrong = group.broadcast(array, group.rank, async_op=True)
        stack = group.all_gather(array, async_op=group.rank)
        group.all_reduce(array)
        assert first.done() and first.wait() is array
        for _ in range(2):
            with pytest.raises(ValueError, match="disagree"):
                wrong.wait()
        assert ((stack.wait() if group.rank else stack).numpy() == 9).all()
        return set(array)

    assert on_ranks(2, body) == [{18}] * 2


def test_work_that_is_dropped_keeps_its_array_and_runs_without_the_gil(name, start_python):
    source = """
        import sys, numpy as np, shmbuf
        with shmbuf.Group(sys.argv[1], 1, 2, timeout=60) as group:
            sys.stdin.readline()
            print(group.all_reduce(np.ones(100_000)).sum(), flush=True)
            group.barrier()
    """
    peer = start_python(source, name)
    with shmbuf.Group(name, 0, 2, timeout=60) as group:
        array = np.ones(100_000)
        alive = weakref.ref(array)
        group.all_reduce(array, async_op=True)
        del array
        gc.collect()
        assert alive() is not None
        # A call through PyDLL keeps the GIL, here until the peer has its result.
        libc, text = ctypes.PyDLL(None), ctypes.create_string_buffer(16)
        libc.write(peer.stdin.fileno(), b"\n", 1)
        libc.read(peer.stdout.fileno(), text, 15)
        assert text.value.startswith(b"200000")
        group.barrier()
    assert alive() is None


@pytest.mark.parametrize(
    "start",
    [
        lambda group: group.all_to_all(np.ones(2), async_op=True),
        lambda group: group.recv(np.ones(2), 1, async_op=True),
        lambda group: group.recv(np.ones(2), async_op=True),
    ],
)
def test_work_reports_a_death(name, start_python, start):
    peer = start_python(JOIN_AND_WAIT, name, "idle")
    with shmbuf.Group(name, 0, 2, timeout=60) as group:
        peer.stdout.readline()
        work = start(group)
        peer.kill()
        with pytest.raises(shmbuf.PeerDied, match="died") as caught:
            work.wait()
        assert (caught.value.rank, caught.value.pid) == (1, peer.pid)


@pytest.mark.parametrize(
    "wait", ["group.recv(bytearray(1))", "group.barrier(async_op=True).wait()"]
)
def test_ctrl_c_ends_a_receive_and_a_wait_for_work(name, start_python, wait):
    peer = start_python(JOIN_AND_WAIT.replace("group.barrier()", wait), name, "wait")
    with shmbuf.Group(name, 0, 2):
        peer.stdout.readline()
        threading.Timer(0.1, peer.send_signal, [signal.SIGINT]).start()
        assert peer.stdout.readline() == "interrupted\n"


@pytest.mark.parametrize("size", [2, 3])
@pytest.mark.parametrize("count", [7, 70_000])
def test_any_input_may_have_any_stride_and_overlap_its_output(on_ranks, size, count):
    whole = size * count
    places = [(0, 1), (count, 1), (0, 2), (1, 2)]

    def memory(rank):
        return np.arange(2 * whole + 1, dtype="float32") + rank

    def body(group):
        rank = group.rank
        for (first, step), (out_first, out_step) in itertools.product(places, repeat=2):
            inputs = np.stack([memory(r)[first::step][:whole] for r in range(size)])
            firsts, own = inputs[:, :count], inputs[:, rank * count :][:, :count]
            for call, length, want in [
                (group.all_gather, count, firsts.ravel()),
                (functools.partial(group.gather, root=0), count, firsts.ravel()),
                (functools.partial(group.reduce, root=0), count, firsts.sum(0)),
                (group.reduce_scatter, whole, own.sum(0)),
                (group.scatter, whole, own[0]),
                (group.all_to_all, whole, own.ravel()),
            ]:
                array = memory(rank)
                out = array[out_first::out_step][: len(want)]
                if call(array[first::step][:length], out=out) is not None:
                    np.testing.assert_array_equal(out, want)

    on_ranks(size, body)
