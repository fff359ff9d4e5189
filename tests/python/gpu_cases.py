"""What test_gpu_calls.py runs, each case in a process of its own that has a driver."""

import array
import asyncio
import ctypes
import os
import pickle
import signal
import subprocess
import sys
import tempfile
from types import SimpleNamespace

import shmbuf

COUNT = 1000
NAME = f"test-gpu-{os.getpid()}"


def skip(reason):
    print(f"skip: {reason}", flush=True)
    sys.exit()


def need_devices(count):
    if shmbuf.cuda.device_count() < count:
        skip(f"it needs {count} GPUs")


class Driver:
    """The driver's functions, checked, with the first GPU's context current.

    An int is passed as 64 bits, which also serves for a narrower parameter.
    """

    def __init__(self):
        self.library, context = ctypes.CDLL("libcuda.so.1"), ctypes.c_void_p()
        self.cuInit(0)
        self.cuDevicePrimaryCtxRetain(ctypes.byref(context), 0)
        self.cuCtxPushCurrent_v2(context)

    def __getattr__(self, name):
        def call(*arguments):
            wide = (ctypes.c_uint64(each) if isinstance(each, int) else each for each in arguments)
            result = getattr(self.library, name)(*wide)
            assert not result, f"{name} failed with error {result}"

        return call

    def result(self, name, *arguments):
        """What a function stores through its first parameter."""
        value = ctypes.c_uint64()
        getattr(self, name)(ctypes.byref(value), *arguments)
        return value.value


def host(value):
    return shmbuf.asarray(array.array("f", [value] * COUNT)).copy()


def holds(tensor, value):
    return tensor.tolist() == [value] * COUNT


def raises(error, call, *arguments, **options):
    try:
        call(*arguments, **options)
    except error as caught:
        return str(caught)
    raise AssertionError(f"{call} raised no {error}")


def delayed_stream():
    """A stream of the first GPU whose next work starts 50 ms from now."""
    stream = shmbuf.cuda.Stream("cuda:0")
    driver = Driver()
    driver.cuLaunchHostFunc(stream.cuda_stream, ctypes.CDLL(None).usleep, 50_000)
    driver.result("cuCtxPopCurrent_v2")
    return stream


def late(value):
    """A GPU tensor that a delayed stream has yet to fill, and that stream."""
    source, tensor = host(value).to("cuda:0"), shmbuf.zeros(COUNT, device="cuda:0")
    stream = delayed_stream()
    return shmbuf.decode(source, tensor, stream=stream), stream


class Foreign:
    """Another library's GPU array, known by DLPack alone."""

    def __init__(self, tensor):
        self.__dlpack_device__ = tensor.__dlpack_device__
        self.tensor = tensor

    def __dlpack__(self, **options):
        return self.tensor.__dlpack__(**options)


def case_devices_are_described():
    assert not shmbuf.cuda.is_started()
    assert shmbuf.cuda.driver_info().devices == shmbuf.cuda.device_count() > 0
    assert shmbuf.cuda.device_info(0).uuid.startswith("GPU-")
    assert shmbuf.cuda.peer_access(0, "cuda:0") == "self"
    assert "63" in raises(OSError, shmbuf.empty, 1, device="cuda:63")
    raises(ValueError, shmbuf.cuda.Stream, "cpu")


def case_a_gpu_tensor_is_indexed_cast_and_pickled():
    tensor = shmbuf.zeros((2, 3), device="cuda")
    tensor[:, 1:] = 2.5
    assert tensor.device == tensor.T.device == "cuda:0"
    assert tensor.T.astype("bfloat16").tolist() == [[0, 0], [2.5, 2.5], [2.5, 2.5]]
    assert tensor.to("cuda:0") is tensor
    assert pickle.loads(pickle.dumps(tensor.T)).tolist() == tensor.T.tolist()
    assert "to('cpu')" in raises(BufferError, memoryview, tensor)
    interface = tensor.T.__cuda_array_interface__
    assert (interface["typestr"], interface["strides"]) == ("<f4", (4, 12))
    assert interface["data"] == (tensor.address, False)


def case_a_call_waits_for_the_streams_of_its_operands():
    (first, _one), (second, _other) = late(1), late(2)
    assert holds(shmbuf.accumulate([first, second[:]], stream=shmbuf.cuda.Stream()), 3)


def case_a_write_waits_for_an_earlier_read_on_another_stream():
    tensor = host(1).to("cuda:0")
    snapshot = tensor.copy(stream=delayed_stream())
    tensor[:] = 2
    assert holds(snapshot, 1)


def case_dlpack_orders_the_consumers_stream():
    tensor, _stream = late(4)
    assert tensor.__dlpack_device__() == (2, 0)
    assert holds(shmbuf.decode(Foreign(tensor), stream=shmbuf.cuda.Stream()), 4)


def case_a_misaligned_gpu_array_is_read_and_written():
    class Misaligned(Foreign):
        def __dlpack__(self, **options):
            capsule = super().__dlpack__(**options)
            prototype = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
            get_pointer = prototype(("PyCapsule_GetPointer", ctypes.pythonapi))
            byte_offset = get_pointer(capsule, b"dltensor_versioned") + 72
            ctypes.c_uint64.from_address(byte_offset).value = 1
            return capsule

    memory = shmbuf.zeros(COUNT + 1, device="cuda:0")
    array = Misaligned(memory[:COUNT])
    shmbuf.decode(host(3), array)
    assert holds(shmbuf.accumulate([array, array]), 6)
    assert bytes(memory)[1:-3] == bytes(host(3))


def case_cupys_own_stream_is_ordered_before_and_after_a_call():
    class Array:
        """CuPy knows nothing of the work that shmbuf queues."""

        def __dlpack_device__(self):
            return 2, 0

        def __dlpack__(self, stream, **options):
            return tensor.__dlpack__(stream=-1, **options)

    tensor, home = late(4)
    streams = SimpleNamespace(get_current_stream=lambda _: SimpleNamespace(ptr=home.cuda_stream))
    sys.modules["cupy"] = SimpleNamespace(ndarray=Array, cuda=streams)
    assert holds(shmbuf.decode(Array(), stream=shmbuf.cuda.Stream(0)), 4)

    other = host(5).to("cuda:0")
    snapshot = shmbuf.decode(Array(), stream=delayed_stream())
    shmbuf.decode(other, Array())
    assert holds(snapshot, 4) and holds(tensor, 5)


def case_an_encoder_orders_its_residual_across_streams():
    encoder, gradient = shmbuf.Encoder("bf16"), host(1 + 2**-9).to("cuda:0")
    encoder.encode(gradient)
    encoder.encode(gradient, stream=delayed_stream())
    assert holds(encoder.encode(gradient, stream=shmbuf.cuda.Stream()), 1 + 2**-7)
    assert holds(encoder.residual(), -(2**-9))
    assert encoder.state_dict()["residual/tensor"].device == "cpu"


def case_a_message_arrives_only_when_its_stream_has_filled_it():
    with shmbuf.listen(NAME) as listener, shmbuf.connect(NAME) as sender:
        for options in ({}, {"codec": "bf16"}, {"copy": True}, {"codec": shmbuf.Encoder("bf16")}):
            tensor, _stream = late(5)
            sender.send(tensor, stream=shmbuf.cuda.Stream(), **options)
            shmbuf.empty(COUNT, device="cuda:0")[:] = 0
            received = asyncio.run(listener.recv_async(10)).tensor
            assert received.device == "cuda:0" and holds(received, 5)


def case_a_receiver_chooses_the_device():
    with shmbuf.listen(NAME) as listener, shmbuf.connect(NAME) as sender:
        for decode, codec in ((True, "raw"), (False, "fp16")):
            sender.send(host(6), codec="fp16")
            tensor = listener.recv(decode=decode, device=0, stream=delayed_stream()).tensor
            assert (tensor.device, tensor.codec) == ("cuda:0", codec) and holds(tensor, 6)
        sender.send(Foreign(host(7).to("cuda:0")))
        assert memoryview(listener.recv(device="cpu").tensor)[0] == 7


def case_a_tensor_crosses_by_reference_and_outlives_its_producer():
    source = f"""if True:
        import shmbuf
        tensor = shmbuf.empty({COUNT}, device="cuda:0")
        tensor[:] = 8
        channel = shmbuf.connect({NAME!r})
        channel.send(tensor)
        channel.recv()
    """
    with shmbuf.listen(NAME) as listener, subprocess.Popen([sys.executable, "-c", source]) as child:
        tensor = listener.recv(60).tensor
        child.kill()
        assert child.wait() == -signal.SIGKILL
        raises(shmbuf.PeerDied, listener.recv)
    assert not any(shmbuf.copy_counters())
    assert tensor.device == "cuda:0" and holds(tensor, 8)


def case_a_mirror_copies_only_what_is_stale():
    tensor = host(1)
    for _ in range(3):
        mirror = tensor.acquire("cuda:0")
    assert mirror.readonly and mirror.device == "cuda:0"
    assert shmbuf.copy_counters().host_to_device == tensor.nbytes
    stream = delayed_stream()
    mirror = tensor.acquire("cuda:0", "rw", stream=stream)
    shmbuf.accumulate([mirror, mirror], mirror, stream=stream)
    for _ in range(3):
        assert holds(tensor.acquire("cpu"), 2)
    assert shmbuf.copy_counters()[1:3] == (tensor.nbytes, tensor.nbytes)


def case_every_read_on_the_host_sees_a_write_to_the_mirror():
    import numpy as np

    for read in (
        lambda t: t.numpy().flat[0],
        lambda t: np.from_dlpack(t).flat[0],
        lambda t: memoryview(t)[0],
        lambda t: t[0].item(),
        lambda t: t.item(0),
        lambda t: t.tolist()[0],
        lambda t: np.frombuffer(bytes(t), np.float32)[0],
    ):
        tensor = host(1)
        mirror = tensor.acquire("cuda:0", "rw")
        shmbuf.accumulate([mirror, mirror], mirror)
        before = shmbuf.copy_counters()
        assert tensor[1:].T.reshape(-1).view("uint8").payload.size
        assert shmbuf.copy_counters() == before
        assert read(tensor) == 2


def case_pinned_memory_is_exported_as_the_hosts():
    tensor = host(1)
    assert not tensor.is_pinned and tensor.pin().is_pinned
    pinned = shmbuf.zeros(4, pinned=True, node="cuda:0")
    assert pinned.is_pinned and pinned.__dlpack_device__() == (1, 0)
    raises(ValueError, shmbuf.asarray(b"foreign").pin)


def case_accumulate_spans_gpus_with_and_without_peer_access():
    need_devices(2)
    for allow in (True, False):
        shmbuf.cuda.allow_peer_access(allow)
        assert (shmbuf.cuda.peer_access(0, 1) == "off") is not allow
        inputs = [late(1)[0], host(2).to("cuda:1"), host(6)]
        encoded = shmbuf.encode(inputs[1], "bf16")
        assert holds(shmbuf.accumulate([*inputs, encoded], device="cuda:1"), 11)
        shmbuf.accumulate(inputs, op="mean", write_back=True, stream=shmbuf.cuda.Stream(0))
        assert all(holds(tensor, 3) for tensor in inputs)


def case_files_are_saved_from_and_loaded_to_a_gpu():
    with tempfile.TemporaryDirectory() as folder:
        shmbuf.save(f"{folder}/a.shmbuf", late(9)[0], "lossless")
        tensor = shmbuf.load(f"{folder}/a.shmbuf", device="cuda:0").tensor
    assert tensor.device == "cuda:0"
    assert holds(tensor.copy(stream=shmbuf.cuda.Stream()), 9)
