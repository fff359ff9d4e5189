import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import shmbuf


@pytest.fixture
def on_ranks(name):
    """Run `body(group)` in a thread for each rank, and give what each returns."""

    def run(size, body):
        def member(rank):
            with shmbuf.Group(name, rank, size, timeout=60) as group:
                return body(group)

        with ThreadPoolExecutor(size) as threads:
            return list(threads.map(member, range(size)))

    return run


def values(rank, shape=(3, 5)):
    return np.random.default_rng(rank).standard_normal(shape, dtype=np.float32)


@pytest.mark.parametrize("shape", [(), (0, 2), (3, 5), (300, 401)])
def test_all_reduce_works_in_place_on_arrays_views_and_pool_tensors(on_ranks, shape):
    total = values(0, shape) + values(1, shape) + values(2, shape)

    def body(group):
        array = values(group.rank, shape)
        pooled = shmbuf.empty(shape, "float32")
        np.from_dlpack(pooled)[...] = array
        assert group.all_reduce(array) is array
        assert group.all_reduce(pooled, "mean") is pooled
        turned = group.all_reduce(values(group.rank, shape).T, scale=0.5)
        return array, np.from_dlpack(pooled), turned

    for array, pooled, turned in on_ranks(3, body):
        np.testing.assert_array_equal(array, total)
        np.testing.assert_array_equal(pooled, total / np.float32(3))
        np.testing.assert_array_equal(turned, total.T / 2)


def test_reduce_broadcast_and_all_gather(on_ranks):
    def body(group):
        own, out = values(group.rank), np.empty((3, 5), "float32")
        own.flags.writeable = False
        assert group.reduce(own, root=1, out=out) is (out if group.rank == 1 else None)
        assert group.rank == 0 or (out == values(0) + values(1)).all()
        assert (group.broadcast(own if group.rank else out, root=1) == values(1)).all()
        stack = np.empty((2, 3, 5), "float32")
        assert group.all_gather(own, stack) is stack
        assert group.barrier() is None
        return stack, np.from_dlpack(group.all_gather(own))

    for stacks in on_ranks(2, body):
        np.testing.assert_array_equal(stacks, [[values(0), values(1)]] * 2)


def misaligned(array):
    copy = np.empty(array.nbytes + 1, "uint8")[1:].view(array.dtype).reshape(array.shape)
    copy[...] = array
    assert not copy.flags.aligned
    return copy


@pytest.mark.parametrize("shape", [(3, 5), (300, 401)])
def test_inputs_and_outputs_may_be_misaligned(on_ranks, shape):
    both = np.stack([values(0, shape), values(1, shape)])

    def body(group):
        own = both[group.rank]
        assert (group.all_reduce(misaligned(own)) == both.sum(0)).all()
        assert (group.broadcast(misaligned(own), root=1) == both[1]).all()
        assert (group.all_gather(misaligned(own), misaligned(0 * both)) == both).all()
        total = group.reduce(misaligned(own), out=misaligned(own))
        assert group.rank or (total == both.sum(0)).all()
        residual = misaligned(0 * own)
        sent = group.all_reduce(misaligned(own), codec="int8", residual=residual)
        np.testing.assert_allclose(sent + group.all_reduce(residual), both.sum(0), atol=1e-5)

    on_ranks(2, body)


@pytest.mark.parametrize("dtype", ["complex128", "clongdouble"])
def test_dtypes_without_an_order_are_copied_but_have_no_maximum(on_ranks, dtype):
    def body(group):
        own = np.arange(3000).astype(dtype) * 1j + group.rank
        with pytest.raises(ValueError, match="cannot reduce"):
            group.all_reduce(own, "max")
        assert (group.all_gather(own, np.empty((2, 3000), dtype))[group.rank] == own).all()
        return group.broadcast(own, root=1)

    np.testing.assert_array_equal(on_ranks(2, body), [np.arange(3000) * 1j + 1] * 2)


@pytest.mark.parametrize("codec", ["int8", "threshold:0.5", "adaptive:0.3"])
def test_what_a_codec_holds_back_is_in_the_residuals(on_ranks, codec):
    def body(group):
        residual = np.zeros((3, 5), "float32")
        own = [
            group.all_reduce(values(group.rank), codec=codec, residual=residual) for _ in range(9)
        ]
        return sum(own), residual

    (got, first), (same, second) = on_ranks(2, body)
    np.testing.assert_array_equal(got, same)
    np.testing.assert_allclose(got + first + second, 9 * (values(0) + values(1)), atol=1e-4)


def test_the_group_keeps_a_residual_for_each_key(on_ranks):
    def body(group):
        turns = [("a", 0.6), ("b", -0.6), ("a", 0.6), ("b", -0.6)]
        return [
            group.all_reduce(np.full(1, x), codec="threshold:1", key=key)[0] for key, x in turns
        ]

    assert on_ranks(2, body) == [[0, 0, 2, -2]] * 2


def test_without_a_key_one_tensors_rounding_error_does_not_reach_the_next(on_ranks):
    def body(group):
        group.all_reduce(100 * values(group.rank), codec="int8")
        return group.all_reduce(np.zeros((3, 5), "float32"), codec="int8")

    assert not np.any(on_ranks(2, body))


@pytest.mark.parametrize("count", [1, 100_000])
def test_an_integer_sum_that_overflows_fails_on_all_and_changes_nothing(on_ranks, count):
    def body(group):
        array = np.full(count, 200, "uint8")
        for call in group.all_reduce, group.reduce:
            with pytest.raises(OverflowError, match="uint8"):
                call(array)
        return group.all_reduce(array.astype("int16"))

    np.testing.assert_array_equal(on_ranks(2, body), 400)


@pytest.mark.parametrize(
    ("odd_call", "own_error", "text"),
    [
        (lambda group: group.all_reduce(np.ones(3)), ValueError, r"\(2,\).*\(3,\)"),
        (lambda group: group.all_reduce(np.ones(2, "int32")), ValueError, "float64.*int32"),
        (lambda group: group.all_reduce(np.ones(2), "mean"), ValueError, "sum.*mean"),
        (lambda group: group.all_reduce(np.ones(2), "max"), ValueError, "sum.*max"),
        (lambda group: group.all_reduce(np.ones(2), "median"), ValueError, "median"),
        (lambda group: group.all_reduce(np.ones(2), "xor"), ValueError, "float64 with .xor"),
        (lambda group: group.all_reduce([np.ones(2)]), ValueError, "of 1 tensors"),
        (lambda group: group.all_to_all(np.ones(2)), ValueError, "all_to_all of float64"),
        (lambda group: group.all_to_all(np.ones(3)), ValueError, "length 3"),
        (lambda group: group.all_to_all([np.ones(3)]), ValueError, "has 1 items"),
        (lambda group: group.all_reduce(1, async_op=True), TypeError, "int"),
        (lambda group: group.all_reduce(np.ones(2), codec="zip"), ValueError, "zip"),
        (lambda group: group.all_reduce(np.ones(2), codec="adaptive"), ValueError, "key.*residual"),
        (lambda group: group.all_reduce(b"fixed"), (ValueError, BufferError), "read-only|writable"),
        (lambda group: group.all_reduce([1, 2]), TypeError, "list"),
        (lambda group: group.all_reduce(np.ones(2), average=True), TypeError, "average"),
        (lambda group: group.broadcast(np.ones(2), 2), ValueError, "root"),
        (lambda group: group.barrier(), ValueError, "barrier"),
    ],
)
def test_a_call_that_one_rank_gets_wrong_fails_on_all(on_ranks, odd_call, own_error, text):
    def body(group):
        with pytest.raises(own_error if group.rank else ValueError, match=text):
            odd_call(group) if group.rank else group.all_reduce(np.ones(2))
        return group.all_reduce(np.ones(2)).tolist()

    assert on_ranks(2, body) == [[2, 2]] * 2


JOIN_AND_WAIT = """
    import sys, shmbuf
    group = shmbuf.Group(sys.argv[1], 1, 2)
    try:
        print("joined", flush=True)
        sys.stdin.read() if sys.argv[2] == "idle" else group.barrier()
    except KeyboardInterrupt:
        print("interrupted")
"""


@pytest.mark.parametrize(
    ("signal_number", "error"), [(signal.SIGKILL, shmbuf.PeerDied), (signal.SIGSTOP, TimeoutError)]
)
def test_a_lost_rank_is_named_and_the_name_can_be_used_again(
    name, start_python, on_ranks, signal_number, error
):
    peer = start_python(JOIN_AND_WAIT, name, "idle")
    group = shmbuf.Group(name, 0, 2)
    peer.stdout.readline()
    peer.send_signal(signal_number)
    for _ in range(2):
        with pytest.raises(error, match=rf"rank 1 \(pid {peer.pid}\)") as caught:
            group.all_reduce(np.ones(2), timeout=0.1 if error is TimeoutError else None)
        assert (caught.value.rank, caught.value.pid) == (1, peer.pid)
    assert on_ranks(2, lambda again: again.all_reduce(np.ones(1))[0]) == [2, 2]


def test_ctrl_c_ends_a_wait(name, start_python):
    peer = start_python(JOIN_AND_WAIT, name, "wait")
    with shmbuf.Group(name, 0, 2):
        peer.stdout.readline()
        threading.Timer(0.2, peer.send_signal, [signal.SIGINT]).start()
        assert peer.stdout.readline() == "interrupted\n"


def test_closing_from_another_thread_ends_a_wait(name, start_python):
    start_python(JOIN_AND_WAIT, name, "idle")
    group = shmbuf.Group(name, 0, 2)
    assert repr(group) == f"<shmbuf.Group '{name}', rank 0 of 2>"
    threading.Timer(0.05, group.close).start()
    for _ in range(2):
        with pytest.raises(ValueError, match="is closed"):
            group.barrier()
    assert (group.name, group.rank, group.size, group.closed) == (name, 0, 2, True)


def test_joining_checks_its_arguments_and_names_who_is_missing(name):
    for rank, size, text in (2, 2, "rank"), (-1, 2, "rank"), (0, 65, "size"), (0, 0, "size"):
        with pytest.raises(ValueError, match=text):
            shmbuf.Group(name, rank, size)
    with pytest.raises(TimeoutError, match="waiting for rank 1, rank 2"):
        shmbuf.Group(name, 0, 3, timeout=0.01)


def test_device_tensors(name, start_python, gpu_env):
    source = """
        import sys, numpy as np, shmbuf
        rank = int(sys.argv[2])
        device = rank % shmbuf.cuda.device_count()
        x = shmbuf.cast(np.arange(3.0) + rank, "float32", device=device)
        with shmbuf.Group(sys.argv[1], rank, 2, timeout=60) as group:
            stack = group.all_gather(group.all_reduce(x, codec="bf16"))
            print(stack.device == f"cuda:{device}", stack.tolist())
    """
    for rank in [start_python(source, name, rank, env=gpu_env) for rank in range(2)]:
        assert rank.communicate() == (f"True {[[1.0, 3.0, 5.0]] * 2}\n", "")
