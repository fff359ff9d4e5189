"""What test_gpu_platform.py runs: questions about the driver that its manual leaves open.

Each case asserts what shmbuf relies on, and prints a finding for the rest.
"""

import ctypes
import fcntl
import mmap
import multiprocessing
import os
import re
import resource
import signal
import struct
import time
from pathlib import Path

from gpu_cases import COUNT, NAME, Driver, holds, host, raises, skip

import shmbuf

MIB, GIB = 1 << 20, 1 << 30
TIMEOUT = 15
FORK = multiprocessing.get_context("fork")

HUGE_PAGE = 2 * MIB

# Linux's numbers, which some builds of Python lack.
MADV_COLLAPSE, MFD_HUGETLB, F_OFD_GETLK, F_OFD_SETLK, CAP_IPC_LOCK = 25, 4, 36, 37, 14

PORTABLE_AND_MAPPED = 3  # CU_MEMHOSTREGISTER_PORTABLE | CU_MEMHOSTREGISTER_DEVICEMAP
NON_BLOCKING = 1  # CU_STREAM_NON_BLOCKING
NOT_READY = 600  # CUDA_ERROR_NOT_READY

# Far more than a context takes, so that its coming and going cannot be mistaken.
LARGE = 4 * GIB

libc = ctypes.CDLL(None, use_errno=True)
libc.mmap.restype = ctypes.c_void_p
libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_long]
libc.madvise.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]


def finding(text):
    print(f"finding: {text}", flush=True)


def is_simulated():
    """Starts no CUDA, so that the caller may still fork."""
    return hasattr(ctypes.CDLL("libcuda.so.1"), "cusim_calls")


def need_hardware():
    if is_simulated():
        skip("it needs a real GPU")


def start(body, *arguments):
    process = FORK.Process(target=body, args=arguments, daemon=True)
    process.start()
    return process


def kill(process):
    assert process.is_alive(), f"the process ended early, with {process.exitcode}"
    process.kill()
    os.waitid(os.P_PID, process.pid, os.WEXITED | os.WNOWAIT)


def comes_true(condition, seconds=TIMEOUT):
    end = time.monotonic() + seconds
    while not condition():
        if time.monotonic() > end:
            return False
        time.sleep(0.002)
    return True


def free_memory(driver):
    return driver.result("cuMemGetInfo_v2", ctypes.byref(ctypes.c_size_t()))


def map_shared(fd, size):
    """An address aligned to a huge page. mmap.mmap() would keep a descriptor of its own."""
    private, fixed = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS, 0x10
    address = (libc.mmap(None, size + HUGE_PAGE, 0, private, -1, 0) + HUGE_PAGE) & -HUGE_PAGE
    access = mmap.PROT_READ | mmap.PROT_WRITE
    if libc.mmap(address, size, access, mmap.MAP_SHARED | fixed, fd, 0) != address:
        raise OSError(ctypes.get_errno(), "mmap failed")
    return address


def new_memfd(size, flags=0):
    fd = libc.memfd_create(b"shmbuf-test", flags)
    if fd < 0:
        raise OSError(ctypes.get_errno(), "memfd_create failed")
    os.ftruncate(fd, size)
    return fd


def register(driver, address, size):
    """Gives the address by which the GPU knows the memory."""
    driver.cuMemHostRegister_v2(address, size, PORTABLE_AND_MAPPED)
    return driver.result("cuMemHostGetDevicePointer_v2", address, 0)


def send_and_stay(size):
    tensor = shmbuf.empty(size // 4, device="cuda:0")
    tensor[:COUNT], tensor[-COUNT:] = 1, 2
    with shmbuf.connect(NAME, timeout=TIMEOUT) as channel:
        channel.send(tensor)
        signal.pause()


def receive_and_stay(parent):
    with shmbuf.listen(NAME) as channel:
        tensor = channel.recv(TIMEOUT).tensor
        parent.send("received")
        raises(shmbuf.PeerDied, channel.recv, TIMEOUT)
    parent.recv()
    parent.send(holds(tensor[:COUNT], 1) and holds(tensor[-COUNT:], 2))
    signal.pause()


def receive(pipe):
    assert pipe.poll(TIMEOUT), "a child process did not answer"
    return pipe.recv()


def holder_of_a_dead_exporters_memory(size):
    ours, theirs = FORK.Pipe()
    holder, exporter = start(receive_and_stay, theirs), start(send_and_stay, size)
    receive(ours)
    kill(exporter)
    ours.send("read it")
    assert receive(ours), "the values changed"
    return holder


def case_an_import_outlives_its_killed_exporter():
    kill(holder_of_a_dead_exporters_memory(MIB))


def case_memory_returns_when_its_last_holder_is_killed():
    need_hardware()
    holder, driver = holder_of_a_dead_exporters_memory(LARGE), Driver()
    before = free_memory(driver)
    kill(holder)
    assert comes_true(lambda: free_memory(driver) - before > 0.9 * LARGE)


def check_registration(kind, address, size):
    driver = Driver()
    ctypes.memset(address, 1, size)
    begun = time.perf_counter()
    on_gpu = register(driver, address, size)
    finding(f"registering {kind} takes {(time.perf_counter() - begun) * GIB / size:.3f} s a GiB")
    scratch = driver.result("cuMemAlloc_v2", size)

    def last_byte_through_gpu():
        driver.cuMemcpyAsync(scratch, on_gpu, size, 0)
        driver.cuMemcpyAsync(on_gpu, scratch + size - 1, 1, 0)
        driver.cuStreamSynchronize(0)
        return ctypes.string_at(address, 1)[0]

    ctypes.memset(address + size - 1, 2, 1)
    assert last_byte_through_gpu() == 2
    if not (child := os.fork()):
        os._exit(libc.madvise(address, size, mmap.MADV_NORMAL) and 1)
    if os.waitpid(child, 0)[1]:
        finding("the driver keeps registered memory from a forked child, until MADV_DOFORK")
    assert not libc.madvise(address, size, mmap.MADV_DOFORK)
    if not (child := os.fork()):
        ctypes.memset(address + size - 1, ctypes.string_at(address, 1)[0] + 1, 1)
        os._exit(0)
    assert os.waitpid(child, 0)[1] == 0, "a forked child cannot use the registered mapping"
    assert last_byte_through_gpu() == 3
    driver.cuMemHostUnregister(address)


def registered_size():
    return 4 * MIB if is_simulated() else 256 * MIB


def case_a_memfd_can_be_registered_and_a_forked_child_keeps_it():
    size = registered_size()
    check_registration("a memfd", map_shared(new_memfd(size), size), size)


def case_collapsed_huge_pages_can_be_registered():
    size = registered_size()
    address = map_shared(new_memfd(size), size)
    for page in range(address, address + size, HUGE_PAGE):
        ctypes.memset(page, 0, 1)
    if libc.madvise(address, size, MADV_COLLAPSE):
        skip(f"MADV_COLLAPSE fails here: {os.strerror(ctypes.get_errno())}")
    check_registration("collapsed huge pages", address, size)


def case_hugetlb_pages_can_be_registered():
    size = 8 * HUGE_PAGE
    try:
        address = map_shared(new_memfd(size, MFD_HUGETLB), size)
    except OSError as error:
        skip(f"this machine has no hugetlb pages to spare: {error}")
    check_registration("hugetlb pages", address, size)


def case_registering_ignores_a_low_limit_of_locked_memory():
    resource.setrlimit(resource.RLIMIT_MEMLOCK, (64 << 10, 64 << 10))
    # The limit does not bind a process that has this capability, as root's do.
    header, sets = (ctypes.c_uint32 * 2)(0x20080522, 0), (ctypes.c_uint32 * 6)()
    assert not libc.capget(header, sets)
    sets[0] &= ~(1 << CAP_IPC_LOCK)
    assert not libc.capset(header, sets)
    size = registered_size()
    check_registration("under ulimit -l 64", map_shared(new_memfd(size), size), size)


WHOLE_FILE = struct.pack("hhqqi4x", fcntl.F_WRLCK, os.SEEK_SET, 0, 0, 0)


def is_locked(fd):
    (kind,) = struct.unpack_from("h", fcntl.fcntl(fd, F_OFD_GETLK, WHOLE_FILE))
    return kind != fcntl.F_UNLCK


def count_on_the_gpu(fd, address):
    """Holds a lock through a mapping alone, as shmbuf does, and keeps work queued."""
    own = os.open(f"/proc/self/fd/{fd}", os.O_RDWR)
    fcntl.fcntl(own, F_OFD_SETLK, WHOLE_FILE)
    map_shared(own, HUGE_PAGE)
    os.close(own)
    driver, size = Driver(), MIB if is_simulated() else 2 * GIB
    counter, word = register(driver, address, HUGE_PAGE), ctypes.c_uint32.from_address(address)
    scratch = driver.result("cuMemAlloc_v2", size)
    for step in range(1, 1 << 31):
        driver.cuMemsetD8Async(scratch, step % 256, size, 0)
        driver.cuStreamWriteValue32_v2(0, counter, step, 0)
        assert comes_true(lambda step=step: step - word.value < 300)


def case_a_killed_process_stops_writing():
    fd = new_memfd(HUGE_PAGE)
    address = map_shared(fd, HUGE_PAGE)
    word, writer = ctypes.c_uint32.from_address(address), start(count_on_the_gpu, fd, address)
    assert comes_true(lambda: word.value > 300), "the GPU never counted"
    assert is_locked(fd), "a mapping does not hold a lock here"
    writer.kill()
    end = time.monotonic() + TIMEOUT
    while is_locked(fd):
        assert time.monotonic() < end, "the lock outlived its owner"
    at_release = word.value
    writer.join()
    at_end = word.value
    finding(
        f"{at_end - at_release} GPU writes of a killed process landed after its lock was released"
    )
    assert not comes_true(lambda: word.value != at_end, 0.5), "writes landed after it had ended"


def shared_memory_in_use():
    line = re.search(r"^Shmem: +(\d+)", Path("/proc/meminfo").read_text(), re.MULTILINE)
    return int(line[1]) << 10 if line else 0


def hold_memory_and_fork(ours, theirs):
    """The child inherits neither the tensor's descriptor nor the memfd: only the driver's."""
    ours.close()
    tensor, fd = shmbuf.empty(LARGE, "uint8", device="cuda:0"), new_memfd(GIB)
    address = map_shared(fd, GIB)
    os.close(fd)
    ctypes.memset(address, 1, GIB)
    register(Driver(), address, GIB)
    assert not libc.madvise(address, GIB, mmap.MADV_DONTFORK)
    if not os.fork():
        theirs.poll(2 * TIMEOUT)
        os._exit(0)
    theirs.send(tensor.nbytes)
    signal.pause()


def case_a_dead_parents_memory_returns_by_the_time_its_forked_child_ends():
    need_hardware()
    ours, theirs = FORK.Pipe()
    unpinned = shared_memory_in_use()
    parent, driver = start(hold_memory_and_fork, ours, theirs), Driver()
    receive(ours)
    free, pinned = free_memory(driver), shared_memory_in_use()
    returned = {"GPU memory": lambda: free_memory(driver) - free > 0.9 * LARGE}
    if pinned - unpinned > GIB / 2:
        returned["pinned memory"] = lambda: pinned - shared_memory_in_use() > GIB / 2
    else:
        finding("/proc/meminfo does not show pinned memory here")
    kill(parent)
    for kind, has_returned in returned.items():
        keeps = "does not keep" if comes_true(has_returned, 2) else "KEEPS"
        finding(f"a forked child {keeps} its dead parent's {kind} alive")
    ours.close()
    for kind, has_returned in returned.items():
        assert comes_true(has_returned), f"the {kind} never returned"


def case_a_driver_for_cuda_12_compiles_the_ptx():
    os.environ["CUSIM_DRIVER_VERSION"] = "12020"
    if (version := shmbuf.cuda.driver_info().version // 1000) != 12:
        skip(f"the driver is for CUDA {version}")
    assert holds(shmbuf.accumulate([host(1).to("cuda:0"), host(2).to("cuda:0")]), 3)


def case_the_host_can_release_a_stream_that_waits_for_a_word():
    need_hardware()
    driver, address = Driver(), map_shared(new_memfd(HUGE_PAGE), HUGE_PAGE)
    words, on_gpu = (ctypes.c_uint32 * 2).from_address(address), register(driver, address, MIB)
    stream = driver.result("cuStreamCreate", NON_BLOCKING)
    driver.cuStreamWaitValue32_v2(stream, on_gpu, 1, 0)
    driver.cuStreamWriteValue32_v2(stream, on_gpu + 4, 7, 0)
    try:
        assert not comes_true(lambda: words[1], 0.1), "the stream did not wait"
        assert driver.library.cuStreamQuery(ctypes.c_void_p(stream)) == NOT_READY
    finally:
        words[0] = 1
    assert comes_true(lambda: words[1] == 7)
    driver.cuStreamSynchronize(stream)
