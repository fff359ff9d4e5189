"""What test_gpu_libraries.py runs: shmbuf with the tensors of PyTorch, CuPy and JAX themselves.

`device` is "cuda:0", or "cpu" to check these cases where there is no GPU. On a GPU the work that
matters is held up on a side stream, so that a missing wait shows as wrong values. Loading a kernel
may wait for the whole GPU and hide that, so each case has several rounds.
"""

import contextlib
import datetime
import importlib
import importlib.util
import multiprocessing
import os
import signal
import tempfile

import gpu_cases
import numpy as np
from gpu_cases import skip

import shmbuf

COUNT = 1 << 20
ROUNDS = range(1, 5)
DELAY_CYCLES = 60_000_000  # about 30 ms
TIMEOUT = 45
SPAWN = multiprocessing.get_context("spawn")

SPIN = """
extern "C" __global__ void spin(long long cycles) {
    for (long long start = clock64(); clock64() - start < cycles;) {}
}
"""


def need(module):
    if not importlib.util.find_spec(module.partition(".")[0]):
        skip(f"{module} is not installed")
    return importlib.import_module(module)


def ramp(start):
    return np.arange(start, start + COUNT, dtype="float32")


class Torch:
    mutable = True

    def __init__(self, device):
        self.torch, self.device, self.on_gpu = need("torch"), device, device != "cpu"
        if self.on_gpu and not self.torch.cuda.is_available():
            skip("PyTorch finds no GPU")
        self.take = self.torch.from_dlpack
        self.zero = self.array(ramp(0))

    def array(self, values):
        return self.torch.tensor(values, device=self.device)

    def side_stream(self):
        cuda = self.torch.cuda
        return cuda.stream(cuda.Stream()) if self.on_gpu else contextlib.nullcontext()

    def delayed(self, array):
        """A copy that is made late."""
        if self.on_gpu:
            self.torch.cuda._sleep(DELAY_CYCLES)
        return array + 0

    def numpy(self, array):
        return array.cpu().numpy()

    def address(self, array):
        return array.data_ptr()


class CuPy:
    """On the CPU, NumPy stands in."""

    mutable = True

    def __init__(self, device):
        self.on_gpu = device != "cpu"
        self.xp = need("cupy") if self.on_gpu else np
        if self.on_gpu and not self.xp.cuda.is_available():
            skip("CuPy finds no GPU")
        self.spin = self.xp.RawKernel(SPIN, "spin") if self.on_gpu else None
        self.take, self.array = self.xp.from_dlpack, self.xp.array
        self.zero = self.array(ramp(0))
        self.numpy(self.zero)  # an upload may still be under way on the default stream

    def side_stream(self):
        return self.xp.cuda.Stream(non_blocking=True) if self.on_gpu else contextlib.nullcontext()

    def delayed(self, array):
        if self.on_gpu:
            self.spin((1,), (1,), (np.int64(DELAY_CYCLES),))
        return array + 0

    def numpy(self, array):
        return array.get() if self.on_gpu else array

    def address(self, array):
        return array.data.ptr if self.on_gpu else array.ctypes.data


class Jax:
    """JAX chooses its own streams, and runs a computation behind the caller's back."""

    mutable = False
    side_stream = contextlib.nullcontext
    numpy = staticmethod(np.asarray)

    def __init__(self, device):
        os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # or it takes 75% of the GPU
        self.on_gpu = device != "cpu"
        if not self.on_gpu:
            os.environ["JAX_PLATFORMS"] = "cpu"
        jax, jnp = need("jax"), need("jax.numpy")
        if self.on_gpu and jax.default_backend() != "gpu":
            skip("JAX finds no GPU")
        self.take, self.array = jnp.from_dlpack, jnp.array
        self.zero = self.array(ramp(0))
        size = 1 << 28 if self.on_gpu else 8

        @jax.jit
        def delayed(array):
            """Few launches, each of them long, so that the host gets ahead."""
            busy = jax.lax.fori_loop(0, 30, lambda _, x: jnp.sin(x), jnp.full(size, array[0]))
            return jnp.where(busy.max() <= 1, array, -1)

        self.delayed = delayed

    def address(self, array):
        return array.unsafe_buffer_pointer()


LIBRARIES = {"torch": Torch, "cupy": CuPy, "jax": Jax}


def late_array(library, start):
    """ramp(start), which the library's current stream has yet to make."""
    return library.delayed(library.zero + start)


def late_stream(device):
    return None if device == "cpu" else gpu_cases.delayed_stream()


def check(values, expected):
    np.testing.assert_array_equal(values, expected, strict=True)


def case_shmbuf_reads_an_array_that_a_side_stream_is_still_making(name, device):
    library = LIBRARIES[name](device)
    other = None if device == "cpu" else shmbuf.cuda.Stream(device)
    for start in ROUNDS:
        for stream in (None, other):
            with library.side_stream():
                array = late_array(library, start)
                total = shmbuf.accumulate([array, array], stream=stream)
                assert total.device == device
                check(total.to("cpu").numpy(), 2 * ramp(start))


def case_a_side_stream_reads_a_tensor_that_shmbuf_is_still_making(name, device):
    library = LIBRARIES[name](device)
    for start in ROUNDS:
        source = shmbuf.asarray(ramp(start)).to(device).copy()
        tensor, stream = shmbuf.zeros(COUNT, device=device), late_stream(device)
        shmbuf.decode(source, tensor, stream=stream)
        with library.side_stream():
            array = library.take(tensor)
            check(library.numpy(array * 2), 2 * ramp(start))
        assert library.address(array) == tensor.address


def case_a_late_call_is_ordered_with_the_arrays_own_stream(name, device):
    library = LIBRARIES[name](device)
    for start in ROUNDS:
        with library.side_stream():
            array, streams = library.zero + start, (late_stream(device), late_stream(device))
            if not library.mutable:
                gpu_cases.raises(ValueError, shmbuf.accumulate, [array], array)
                continue
            snapshot = shmbuf.accumulate([array], stream=streams[0])
            array += 1
            shmbuf.accumulate([snapshot, array], array, stream=streams[1])
            check(library.numpy(array + 0), 2 * ramp(start) + 1)


def case_dtypes_and_strides_survive_both_ways(name, device):
    library = LIBRARIES[name](device)
    for dtype in ("bool", "uint8", "int16", "int32", "float16", "float32", "complex64"):
        values = (np.arange(7 * 33).reshape(7, 33) % 5).astype(dtype)
        array = library.array(values)
        for view, expected in (
            (array, values),
            (array.T, values.T),
            (array[1:, ::2], values[1:, ::2]),
        ):
            tensor = shmbuf.asarray(view)
            assert (tensor.device, tensor.address) == (device, library.address(view))
            check(tensor.to("cpu").numpy(), expected)
            check(library.numpy(library.take(tensor.copy())), expected)


def case_memory_is_not_reused_while_a_side_stream_reads_it(name, device):
    library, copies = LIBRARIES[name](device), []
    with shmbuf.listen(gpu_cases.NAME) as listener, shmbuf.connect(gpu_cases.NAME) as sender:
        for start in range(12):
            sender.send(library.zero + start)
            with library.side_stream() as stream:
                copy = library.delayed(library.take(listener.recv(TIMEOUT).tensor))
                copies.append((copy, stream))
    wait_for_gpu(device)
    for start, (copy, _) in enumerate(copies):
        check(library.numpy(copy), ramp(start))


def wait_for_gpu(device):
    if device != "cpu":
        gpu_cases.Driver().cuCtxSynchronize()


def answer(name, device, channel_name):
    """Sends back twice each tensor: as the library's own array, and in shmbuf's memory."""
    library = LIBRARIES[name](device)
    with shmbuf.connect(channel_name, timeout=TIMEOUT) as channel, library.side_stream():
        for message in channel:
            doubled = library.delayed(library.take(message.tensor)) * 2
            shared = shmbuf.empty(COUNT, device=device)
            if library.mutable:
                library.take(shared)[:] = doubled
            else:
                shared[:] = doubled
            channel.send({"own": doubled, "shared": shared})


def case_arrays_cross_both_ways_and_outlive_a_killed_producer(name, device):
    library = LIBRARIES[name](device)
    peer = SPAWN.Process(target=answer, args=(name, device, gpu_cases.NAME), daemon=True)
    peer.start()
    kept = []
    with shmbuf.listen(gpu_cases.NAME) as channel, library.side_stream():
        channel.wait_peers(1, TIMEOUT)
        for start in ROUNDS:
            channel.send(late_array(library, start))
            for tensor in channel.recv(TIMEOUT).values():
                assert tensor.device == device
                kept.append((library.take(tensor), 2 * ramp(start)))
                check(library.numpy(kept[-1][0]), kept[-1][1])
        peer.kill()
        peer.join()
        gpu_cases.raises(shmbuf.PeerDied, channel.recv, TIMEOUT)
    for array, expected in kept:
        check(library.numpy(array + 0), expected)


def produce(queue, device, number, is_killed):
    library = Torch(device)
    with library.side_stream():
        for start in ROUNDS:
            array = late_array(library, start)
            pooled = shmbuf.empty(COUNT, device=device).torch().copy_(array)
            view = array.view(1024, -1).T.bfloat16()
            queue.put({"id": (number, start), "own": array, "pooled": pooled, "view": view})
            array.fill_(-1)
    if is_killed:
        wait_for_gpu(device)
        os.kill(os.getpid(), signal.SIGKILL)


def case_queued_tensors_outlive_their_producers(device):
    library = Torch(device)
    queue = need("shmbuf.torch").Queue()
    producers = [SPAWN.Process(target=produce, args=(queue, device, n, n == 1)) for n in range(2)]
    for producer in producers:
        producer.start()
    for producer in producers:
        producer.join()
    assert [producer.exitcode for producer in producers] == [0, -signal.SIGKILL]
    with library.side_stream():
        items = [queue.get(timeout=TIMEOUT) for _ in range(2 * len(ROUNDS))]
        for item in items:
            expected = library.array(ramp(item["id"][1]))
            for key in ("own", "pooled"):
                library.torch.testing.assert_close(item[key], expected, rtol=0, atol=0)
            assert library.torch.equal(item["view"], expected.view(1024, -1).T.bfloat16())
    assert sorted(item["id"] for item in items) == [(n, s) for n in range(2) for s in ROUNDS]


def on_ranks(size, body, device, *arguments):
    Torch(device)
    with tempfile.TemporaryDirectory() as folder:
        need("torch.multiprocessing").spawn(body, (size, folder, device, *arguments), size)


def collectives(rank, size, folder, device):
    library = Torch(device)
    with shmbuf.Group(f"{folder}/group", rank, size, TIMEOUT) as group, library.side_stream():
        for start in ROUNDS:
            total = group.all_reduce(late_array(library, start + rank))
            check(library.numpy(total), 2 * ramp(start) + 1)
            exact = group.all_reduce(late_array(library, start + rank), codec="lossless")
            check(library.numpy(exact), 2 * ramp(start) + 1)
            second = group.broadcast(late_array(library, start + rank), root=1)
            check(library.numpy(second), ramp(start + 1))
            stack = library.take(group.all_gather(late_array(library, start + rank)))
            check(library.numpy(stack), np.stack([ramp(start), ramp(start + 1)]))


def case_two_ranks_that_share_the_gpu_run_each_collective(device):
    on_ranks(2, collectives, device)


@contextlib.contextmanager
def process_group(backend, rank, size, folder, device):
    """NCCL refuses two ranks on one GPU of one host, so each is given a host of its own."""
    os.environ.update(NCCL_HOSTID=f"host-{rank}", NCCL_IB_DISABLE="1", NCCL_NET="Socket")
    os.environ.update(NCCL_SOCKET_IFNAME="lo", GLOO_SOCKET_IFNAME="lo", NCCL_DEBUG="WARN")
    torch, dist = need("torch"), need("torch.distributed")
    dist.init_process_group(
        "gloo" if device == "cpu" else backend,
        f"file://{folder}/store",
        datetime.timedelta(seconds=TIMEOUT),
        world_size=size,
        rank=rank,
    )
    try:
        dist.all_reduce(torch.ones(1, device=device))
    except dist.DistBackendError as error:
        skip(f"{backend} cannot run {size} ranks here: {' '.join(str(error).split())}")
    yield dist
    dist.destroy_process_group()


def train(rank, size, folder, device, backend):
    torch, ours = Torch(device).torch, need("shmbuf.torch")

    def new_model():
        torch.manual_seed(0)
        layers = [torch.nn.Linear(256, 512), torch.nn.Tanh(), torch.nn.Linear(512, 512)]
        return torch.nn.Sequential(*layers).to(device)

    def gradients(model, step, rank):
        generator = torch.Generator().manual_seed(100 * step + rank)
        model.zero_grad()
        model(torch.randn(32, 256, generator=generator).to(device)).square().mean().backward()
        return torch.cat([each.grad.flatten() for each in model.parameters()])

    with process_group(backend, rank, size, folder, device):
        for codec, tolerance in (("raw", 1e-5), ("lossless", 1e-5), ("int8", 0.03)):
            for apart in (False, True)[:size]:
                model = torch.nn.parallel.DistributedDataParallel(new_model(), bucket_cap_mb=0.25)
                state = ours.HookState(codec, machine=str(rank * apart), timeout=TIMEOUT)
                model.register_comm_hook(state, ours.ddp_hook)
                for step in range(3):
                    got = gradients(model, step, rank)
                    mean = sum(gradients(new_model(), step, r) for r in range(size)) / size
                    bound = tolerance * mean.abs().max().item()
                    torch.testing.assert_close(got, mean, rtol=0, atol=bound)
                assert len(state.machines) == (size if apart else 1)


def case_the_hook_gives_the_mean_under_nccl_on_one_rank(device):
    on_ranks(1, train, device, "nccl")


def case_the_hook_gives_the_mean_under_nccl_on_two_ranks(device):
    on_ranks(2, train, device, "nccl")


def case_the_hook_gives_the_mean_under_gloo_on_two_ranks(device):
    on_ranks(2, train, device, "gloo")


def send_during_a_receive(rank, size, folder, device):
    """Rank 1 sends by NCCL only once rank 0, whose receive is pending, has used a channel."""
    library = Torch(device)
    large = library.torch.ones(16 * COUNT, device=device)

    def use_channel():
        with shmbuf.listen(f"{folder}/own") as listener, shmbuf.connect(f"{folder}/own") as sender:
            for _ in range(8):
                sender.send(large)
                assert listener.recv(TIMEOUT).tensor.item(5) == 1

    with (
        process_group("nccl", rank, size, folder, device) as dist,
        shmbuf.Group(f"{folder}/group", rank, size, TIMEOUT) as group,
    ):
        if rank == 0:
            use_channel()  # loads the kernels
        for start in (1, 2):  # in the first round, NCCL waits for the ranks to connect
            array = library.zero + start * rank
            pending = dist.irecv(array, 1) if rank == 0 else None
            if start == 2:
                if rank == 0:
                    use_channel()
                group.barrier()
            (pending or dist.isend(array, 0)).wait()
            check(library.numpy(array), ramp(start))


def case_a_pending_nccl_receive_does_not_hold_up_a_channel(device):
    on_ranks(2, send_during_a_receive, device)
