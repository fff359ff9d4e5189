"""Tasks for the tests of shmbuf.multiprocessing. Spawned workers import this, so it stays light."""

import os
import signal
from pathlib import Path

from waiting import wait_until

MIB = 2**20


def echo(value=None):
    return value


def fill(out, index, value):
    out[index] = value
    return out[index:]


def fail(error):
    raise error


def die(number=signal.SIGKILL):
    os.kill(os.getpid(), number)


def wait_for_file(path, value=None):
    wait_until(Path(path).exists)
    return value


def relay(source, target):
    target.send(source.get())


def is_shared(array):
    """Whether it lies in a queue's memory."""
    lines = Path("/proc/self/maps").read_text().splitlines()
    ranges = [line.split()[0].split("-") for line in lines if "shmbuf-queue" in line]
    return any(int(start, 16) <= array.ctypes.data < int(end, 16) for start, end in ranges)


class Unloadable:
    def __reduce__(self):
        return int, ("no number",)
