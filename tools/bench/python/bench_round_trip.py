"""A message to another Python process and one back, against the iceoryx2 package.

Each side makes a new message in shared memory, stamps it, and checks the stamp of the one it gets.
iceoryx2 polls, which is its quickest way; shmbuf makes its ordinary blocking call.
"""

import ctypes
import multiprocessing
import os
import statistics
import time

import harness

import shmbuf

SIZES = {"8B": 8, "4KiB": 4 << 10, "1MiB": 1 << 20, "64MiB": 64 << 20}
TRIPS = 2000
ROUNDS = 15


class Ours:
    def __init__(self, name, size, first):
        self.channel = shmbuf.listen(name) if first else shmbuf.connect(name, timeout=30)
        self.count = size // 8

    def send(self, stamp):
        tensor = shmbuf.empty(self.count, "int64")
        tensor[0] = stamp
        self.channel.send(tensor)

    def receive(self):
        return self.channel.recv().tensor.item(0)


class Iceoryx2:
    def __init__(self, name, size, first):
        import iceoryx2 as iox2

        iox2.set_log_level(iox2.LogLevel.Error)
        fields = [("stamp", ctypes.c_int64), ("rest", ctypes.c_uint8 * (size - 8))]
        payload = type("Payload", (ctypes.Structure,), {"_fields_": fields})
        self.node = iox2.NodeBuilder.new().create(iox2.ServiceType.Ipc)
        ways = [
            self.node.service_builder(iox2.ServiceName.new(f"{name}/{way}"))
            .publish_subscribe(payload)
            .max_publishers(1)
            .max_subscribers(1)
            .history_size(0)
            .subscriber_max_buffer_size(1)
            .subscriber_max_borrowed_samples(1)
            .open_or_create()
            for way in ("there", "back")
        ]
        self.publisher = ways[first].publisher_builder().max_loaned_samples(1).create()
        self.subscriber = ways[not first].subscriber_builder().create()

    def send(self, stamp):
        sample = self.publisher.loan_uninit()
        ctypes.c_int64.from_address(sample.payload_ptr).value = stamp
        sample.assume_init().send()

    def receive(self):
        while (sample := self.subscriber.receive()) is None:
            pass
        return ctypes.c_int64.from_address(sample.payload_ptr).value


def answer(name, size, orders, cpu):
    os.sched_setaffinity(0, {cpu})
    ends = [kind(name, size, False) for kind in (Ours, Iceoryx2)]
    orders.send("ready")
    while (which := orders.recv()) is not None:
        end = ends[which]
        for _ in range(TRIPS + 1):
            end.send(end.receive())


def time_trips(end):
    end.send(0)
    end.receive()
    start = time.perf_counter()
    for stamp in range(TRIPS):
        end.send(stamp)
        if end.receive() != stamp:
            raise AssertionError("the answer is not the message")
    return (time.perf_counter() - start) / TRIPS


def measure(case, size, cpus):
    name = f"bench-{os.getpid()}-{size}"
    context = multiprocessing.get_context("spawn")
    ends = [kind(name, size, True) for kind in (Ours, Iceoryx2)]
    orders, theirs = context.Pipe()
    other = context.Process(target=answer, args=(name, size, theirs, cpus[-1]), daemon=True)
    other.start()
    theirs.close()
    orders.recv()
    os.sched_setaffinity(0, {cpus[0]})
    times = [[], []]
    for _ in range(ROUNDS):
        for which, end in enumerate(ends):
            orders.send(which)
            times[which].append(time_trips(end))
    orders.send(None)
    other.join()
    harness.report(case, statistics.median(times[0]), "iceoryx2", statistics.median(times[1]))


def main():
    cpus = sorted(os.sched_getaffinity(0))
    for label, size in SIZES.items():
        case = f"python/round_trip/{label}"
        if not harness.wanted(case):
            continue
        if len(cpus) < 2:
            harness.skip(case, "polling needs two CPUs")
        else:
            measure(case, size, cpus)


if __name__ == "__main__":
    main()
