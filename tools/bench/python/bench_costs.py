"""What a channel costs when it is not busy, against multiprocessing's pipes and connections."""

import multiprocessing
import multiprocessing.connection
import os
import statistics
import time
from pathlib import Path

import harness

import shmbuf

ROUNDS = 9
PAYLOAD = bytes(64)
CONNECTIONS = 200
context = multiprocessing.get_context("fork")


def fresh_name():
    return f"bench-{os.getpid()}-{time.monotonic_ns()}"


def by_turns(*runs):
    rounds = [[run() for run in runs] for _ in range(ROUNDS)]
    return [statistics.median(figures) for figures in zip(*rounds, strict=True)]


def receiver_cpu(open_sender, receive, period):
    """The whole process's CPU time for each message, the progress thread's included."""
    count = round(0.2 / period)

    def send_paced():
        send, due = open_sender(), time.perf_counter()
        for _ in range(count + 10):
            due += period
            while time.perf_counter() < due:
                pass
            send()
        time.sleep(10)

    sender = context.Process(target=send_paced)
    sender.start()
    for _ in range(10):
        receive()
    start = time.process_time()
    for _ in range(count):
        receive()
    seconds = time.process_time() - start
    sender.kill()
    sender.join()
    return seconds / count


def paced_channel(period):
    def open_sender():
        channel = shmbuf.connect(name)
        return lambda: channel.send(meta=PAYLOAD)

    with shmbuf.listen(name := fresh_name()) as listener:
        return receiver_cpu(open_sender, listener.recv, period)


def paced_pipe(period):
    ours, theirs = context.Pipe()
    return receiver_cpu(lambda: lambda: theirs.send_bytes(PAYLOAD), ours.recv_bytes, period)


def time_connections(serve, visit):
    """From the first connect until the server has the last message."""
    answers, theirs = context.Pipe()
    server = context.Process(target=serve, args=(theirs,))
    server.start()
    answers.recv()
    visit()
    start = time.perf_counter()
    for _ in range(CONNECTIONS):
        visit()
    answers.recv()
    seconds = time.perf_counter() - start
    server.join()
    return seconds / CONNECTIONS


def short_channels():
    name = fresh_name()

    def serve(answers):
        with shmbuf.listen(name, stay_open=True) as listener:
            answers.send(None)
            for _ in range(CONNECTIONS + 1):
                listener.recv()
            answers.send(None)

    def visit():
        with shmbuf.connect(name) as channel:
            channel.send(meta=PAYLOAD)

    return time_connections(serve, visit)


def short_connections():
    address = "\0" + fresh_name()

    def serve(answers):
        with multiprocessing.connection.Listener(address, backlog=CONNECTIONS) as listener:
            answers.send(None)
            for _ in range(CONNECTIONS + 1):
                with listener.accept() as connection:
                    connection.recv_bytes()
            answers.send(None)

    def visit():
        with multiprocessing.connection.Client(address) as connection:
            connection.send_bytes(PAYLOAD)

    return time_connections(serve, visit)


def late_joiner():
    """The longest wait for the newest message of a publisher that makes no call."""

    def publish():
        channel = shmbuf.listen(name, mode="latest")
        channel.send(shmbuf.zeros(1 << 20))
        time.sleep(60)

    name, waits = fresh_name(), []
    publisher = context.Process(target=publish)
    publisher.start()
    for _ in range(101):
        start = time.perf_counter()
        with shmbuf.connect(name) as channel:
            channel.recv()
            waits.append(time.perf_counter() - start)
    publisher.kill()
    publisher.join()
    return max(waits[1:])


def idle_share():
    """With a block on loan and an idle segment, both of which the progress thread watches."""
    with shmbuf.listen(name := fresh_name()) as listener, shmbuf.connect(name) as sender:
        sender.send(shmbuf.zeros(16))
        shmbuf.zeros(1 << 20)
        with listener.recv():
            start = time.process_time()
            time.sleep(3)
            return (time.process_time() - start) / 3 * 100


def address_space():
    def pages():
        return int(Path("/proc/self/statm").read_text().split()[0])

    with shmbuf.listen(name := fresh_name()) as listener:
        ends = [shmbuf.connect(name)]
        listener.wait_peers(1)
        before = pages()
        ends += [shmbuf.connect(name) for _ in range(100)]
        listener.wait_peers(len(ends))
        return (pages() - before) * os.sysconf("SC_PAGESIZE") / 200 / (1 << 20)


def main():
    for label, period in {"100us": 100e-6, "1ms": 1e-3}.items():
        if harness.wanted(case := f"costs/receiver-cpu/{label}"):
            ours, theirs = by_turns(
                lambda p=period: paced_channel(p), lambda p=period: paced_pipe(p)
            )
            harness.report(case, ours, "multiprocessing.Pipe", theirs)
    if harness.wanted(case := "costs/connect-send-close"):
        ours, theirs = by_turns(short_channels, short_connections)
        harness.report(case, ours, "multiprocessing.connection", theirs)
    if harness.wanted(case := "costs/late-joiner"):
        harness.report(case, late_joiner(), "10 ms", 10e-3)
    if harness.wanted(case := "costs/idle"):
        harness.report_amount(case, "% of a core", idle_share(), "the limit", 0.1)
    if harness.wanted(case := "costs/address-space"):
        harness.report_amount(case, "MiB for each end", address_space(), "the limit", 4)


if __name__ == "__main__":
    main()
