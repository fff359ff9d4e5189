"""Pinned batches and `device=`. PyTorch cannot use the simulated driver, so most need a GPU."""

import pytest

torch = pytest.importorskip("torch")

from shmbuf.torch import DataLoader  # noqa: E402
from torch_helpers import WAYS, Samples, check_numbered, lies_in, loader_class, numbered  # noqa: E402

import shmbuf  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="PyTorch finds no GPU")

BUSY_CYCLES = 20_000_000

# The driver is called as PyTorch calls it for a non-blocking copy: unknown to the loader.
COPIES_ON_A_HELD_STREAM = """
    import contextlib, ctypes, sys, threading
    from unittest import mock
    import shmbuf, torch
    from torch_helpers import Samples, loader_class, numbered

    cuda, pointer = ctypes.CDLL("libcuda.so.1"), ctypes.c_void_p

    def call(name, *arguments):
        assert getattr(cuda, name)(*arguments) == 0, name

    mock.patch("torch.cuda.is_available", lambda: True).start()
    mock.patch("torch.cuda.current_device", lambda: 0).start()
    mock.patch("torch.cuda.device", contextlib.nullcontext).start()
    mock.patch("torch.Tensor.pin_memory", lambda self, *_: self).start()
    mock.patch("torch.accelerator.is_available", lambda: True).start()
    with loader_class(sys.argv[1]) as kind:
        batches = iter(kind(Samples(80, numbered), 2, num_workers=2, pin_memory=True))
    assert threading.active_count() == 1

    landed = shmbuf.zeros((40, 2 * 3 * 64 * 64), "float32", device="cuda:0")
    context, stream, go = pointer(), pointer(), threading.Event()
    call("cuDevicePrimaryCtxRetain", ctypes.byref(context), 0)
    call("cuCtxPushCurrent_v2", context)
    call("cuStreamCreate", ctypes.byref(stream), 1)
    hold = ctypes.CFUNCTYPE(None, pointer)(lambda _: go.wait() and None)
    call("cuLaunchHostFunc", stream, hold, None)
    try:
        for number, (images, _) in enumerate(batches):
            to, size = pointer(landed[number].address), ctypes.c_size_t(images.nbytes)
            call("cuMemcpyAsync", to, pointer(images.data_ptr()), size, stream)
    finally:
        go.set()
    call("cuStreamSynchronize", stream)
    values = landed.to("cpu").torch().view(80, -1)
    assert torch.equal(values, torch.arange(80.0)[:, None].expand_as(values))
"""


@pytest.mark.parametrize("way", WAYS)
def test_a_pinned_batch_is_not_reused_before_a_queued_copy_has_read_it(way, run_python, gpu_env):
    run_python(COPIES_ON_A_HELD_STREAM, way, env=gpu_env)


@needs_gpu
@pytest.mark.parametrize("way", WAYS)
def test_batches_are_pinned_in_place_and_safe_to_copy_on_any_stream(way):
    stream, copies = torch.cuda.Stream(), []
    with loader_class(way) as kind:
        batches = iter(kind(Samples(200, numbered), 4, num_workers=2, pin_memory=True))
    for images, labels in batches:
        assert images.is_pinned()
        assert labels.is_pinned()
        assert lies_in(images, "shmbuf-segment")
        with torch.cuda.stream(stream):
            torch.cuda._sleep(BUSY_CYCLES)
            copies.append((images.to("cuda", non_blocking=True), labels))
    stream.synchronize()
    seen = [label for images, labels in copies for label in check_numbered((images.cpu(), labels))]
    assert seen == [*range(200)]


@needs_gpu
@pytest.mark.parametrize("on_side_stream", [False, True])
@pytest.mark.parametrize(
    "options", [{}, {"num_workers": 2}, {"num_workers": 2, "pin_memory": True}]
)
def test_batches_on_the_gpu_stay_right_for_queued_work(options, on_side_stream):
    sums = []
    with torch.cuda.stream(torch.cuda.Stream() if on_side_stream else None):
        for images, labels in DataLoader(Samples(200, numbered), 4, device="cuda", **options):
            assert images.is_cuda
            torch.cuda._sleep(BUSY_CYCLES)
            sums.append(images.amax((1, 2, 3)) + images.amin((1, 2, 3)) + labels)
        assert torch.cat(sums).tolist() == [*range(0, 600, 3)]


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="PyTorch finds no two GPUs")
def test_a_tensor_is_taken_from_a_gpu_that_is_not_the_current_one():
    assert shmbuf.asarray(torch.ones(2, device="cuda:1")).tolist() == [1, 1]
