"""GPU tensors in shmbuf.torch.Queue. PyTorch cannot use the simulated driver: one needs a GPU."""

import multiprocessing
import os
import signal

import pytest

torch = pytest.importorskip("torch")

from shmbuf.torch import Queue  # noqa: E402
from torch_helpers import assert_same, start  # noqa: E402

SHMBUF_TENSORS = """
    import os, signal
    import shmbuf, torch
    from gpu_cases import holds, host, late
    from multiprocessing.reduction import ForkingPickler
    from shmbuf.torch import Queue
    from torch_helpers import start

    items = Queue()

    def produce():
        tensor, _stream = late(3)
        encoded = shmbuf.encode(host(5).to("cuda:0"), "fp16")
        before = shmbuf.copy_counters()
        items.put({"x": tensor, "again": tensor, "encoded": encoded, "host": torch.ones(9999)})
        assert shmbuf.copy_counters()[1:] == before[1:]
        items.put(tensor[::-2])
        os.kill(os.getpid(), signal.SIGKILL)

    producer = start(produce)
    producer.join()
    assert producer.exitcode == -signal.SIGKILL
    items = ForkingPickler.loads(ForkingPickler.dumps(items))  # as for a spawned process
    item, view = items.get(), items.get()
    assert item["x"] is item["again"]
    assert item["x"].device == item["encoded"].device == view.device == "cuda:0"
    assert holds(item["x"], 3) and holds(shmbuf.decode(item["encoded"]), 5)
    assert view.tolist() == [3] * 500 and item["host"].sum() == 9999

    # A tensor of this process's pool goes by reference, and a later send does not hand it over.
    own = host(1).to("cuda:0")
    items.put(own)
    twin = items.get()
    twin[:] = 2
    assert holds(own, 2)
    name = f"queue-gpu-{os.getpid()}"
    with shmbuf.listen(name) as listener, shmbuf.connect(name) as sender:
        sender.send(own)
        listener.recv().tensor[:] = 9
    assert holds(own, 2)
"""

# PyTorch's side of DLPack is replaced, so that its host tensors stand for memory on the GPU.
TORCH_TENSORS = """
    from unittest import mock
    import shmbuf, torch

    values = torch.arange(48_000.0)
    on_gpu, export = shmbuf.asarray(values).to("cuda:0"), torch.utils.dlpack.to_dlpack

    class Capsule:
        def __init__(self, capsule):
            self.capsule = capsule

        def __dlpack__(self, **_):
            return self.capsule

        def __dlpack_device__(self):
            return 2, 0

    def to_dlpack(tensor):
        for view in views:
            if view(values).data_ptr() == tensor.data_ptr() and view(values).shape == tensor.shape:
                return view(on_gpu).__dlpack__()
        return export(tensor)

    mock.patch("torch.utils.dlpack.to_dlpack", to_dlpack).start()
    mock.patch("torch.from_dlpack", lambda capsule: shmbuf.asarray(Capsule(capsule))).start()
    from shmbuf.torch import Queue

    items, views = Queue(), [
        lambda x: x[:3],
        lambda x: x[100:124].reshape(4, 6).T,
        lambda x: x[110:120],
        lambda x: x[1000::1000],
    ]
    before = shmbuf.copy_counters()
    items.put([view(values) for view in views])
    copied = shmbuf.copy_counters().device_to_device - before.device_to_device
    assert copied == (3 + 24 + 47) * 4, copied
    on_gpu[:] = 0
    twins = items.get()
    for view, twin in zip(views, twins, strict=True):
        assert (twin.device, twin.tolist()) == ("cuda:0", view(values).tolist())
    assert twins[2].address == twins[1].address + 40
"""


def test_shmbufs_tensors_go_by_reference_and_outlive_their_producer(run_python, gpu_env):
    run_python(SHMBUF_TENSORS, env=gpu_env)


def test_pytorchs_tensors_are_copied_once_with_their_layout(run_python, gpu_env):
    run_python(TORCH_TENSORS, env=gpu_env)


def test_a_pools_tasks_take_gpu_tensors_as_they_were_when_given(run_python, gpu_env):
    run_python(
        """
        import shmbuf, shmbuf.multiprocessing as mp

        with mp.ProcessPoolExecutor(1, mp.get_context("spawn")) as executor:
            tensor, futures = shmbuf.zeros((3, 4), "int32", device="cuda:0"), []
            for number in range(8):
                tensor[:] = number
                futures.append(executor.submit(shmbuf.cast, tensor[:, ::2], "int8"))
            for number, future in enumerate(futures):
                result = future.result()
                assert (result.device, result.tolist()) == ("cuda:0", [[number] * 2] * 3)
        """,
        env=gpu_env,
    )


def cuda_tensors():
    with torch.device("cuda"):
        big = torch.arange(4 * 3 * 64 * 64.0).view(4, 3, 64, 64)
        return [
            big.contiguous(memory_format=torch.channels_last),
            big[0, 0, ::9, 1::7],
            big[:0],
            big.to(torch.float8_e4m3fn),
            torch.nn.Parameter(big),
            torch.eye(4).to_sparse(),
            torch.ones(3, device="cpu"),
        ]


def put_late_and_die(items):
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(20_000_000)
        items.put(cuda_tensors())
    os.kill(os.getpid(), signal.SIGKILL)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="PyTorch finds no GPU")
def test_cuda_tensors_from_a_side_stream_outlive_a_killed_producer():
    items = Queue()
    start(put_late_and_die, items, context=multiprocessing.get_context("spawn")).join()
    assert_same(items.get_nowait(), cuda_tensors())
