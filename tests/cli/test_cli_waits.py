"""Groups and queues in ls, inspect and top."""

import importlib.util
import os
import re
import signal

import pytest


def stall_with(cli, target, text):
    """Waits for that stall, and checks that it is the only wait among them."""

    def stalls():
        found = [s for s in cli.json("ls", "--name", target)["stalls"] if "has waited" in s]
        return any(text in stall for stall in found) and found

    [stall] = cli.until(stalls)
    return stall


@pytest.fixture
def ranks(interpreter, name):
    ranks = [interpreter() for _ in range(3)]
    for rank, process in enumerate(ranks):
        process.begin(f"group = shmbuf.Group({name!r}, {rank}, 3); group.barrier()")
    for process in ranks:
        assert process.process.stdout.readline()
    return ranks


def test_a_stall_names_the_rank_that_is_hung_or_stopped(cli, ranks, name):
    for process in ranks[:2]:
        process.begin("""
            try:
                group.all_reduce(shmbuf.zeros(4))
            except shmbuf.PeerDied:
                pass
        """)
    stall = stall_with(cli, name, "hung")
    assert f"The group '{name}' has waited" in stall and "in all_reduce for rank 2" in stall
    assert f"[{ranks[2].pid}], which is busy or hung: it has not made the call" in stall
    cli.stop(ranks[2].pid)
    stall_with(cli, name, f"[{ranks[2].pid}], which is stopped")

    report = cli.json("inspect", name)
    assert report["kind"] == "group" and len(report["stalls"]) == 1
    keys = "rank", "size", "calls", "waits_in", "waits_for"
    assert [(row["process"]["pid"], *map(row.get, keys)) for row in report["groups"]] == [
        (ranks[0].pid, 0, 3, 2, "all_reduce", [2]),
        (ranks[1].pid, 1, 3, 2, "all_reduce", [2]),
        (ranks[2].pid, 2, 3, 1, None, []),
    ]
    assert [row["rank"] for row in cli.json("inspect", ranks[1].pid)["groups"]] == [1]
    assert re.search(rf"{name} .*\[{ranks[0].pid}\] +0 +3 +2 +all_reduce +2 ", cli("ls"))
    metrics = cli("ls", "--prometheus", "--name", name)
    assert re.search(rf'shmbuf_group_calls{{pid="{ranks[2].pid}".*rank="2"}} 1\n', metrics)
    assert name in cli("completion", "--", "top", name).split()
    assert "no tensors" in cli.error("inspect", f"group:{name}", "--stats")

    ranks[2].kill()
    cli.until(lambda: [row["lost_rank"] for row in cli.json("inspect", name)["groups"]] == [2, 2])
    assert cli.json("inspect", name)["stalls"] == []


def test_a_stall_names_the_ranks_that_have_not_joined(cli, interpreter, name):
    first, second, third = interpreter(), interpreter(), interpreter()
    second.begin(f"shmbuf.Group({name!r}, 1, 4)")
    stall_with(cli, name, "in join for rank 0, rank 2, rank 3, which have not joined")
    first.begin(f"shmbuf.Group({name!r}, 0, 4)")
    stall_with(cli, name, "in join for rank 2, rank 3, which have not joined")
    cli.stop(first.pid)
    third.begin(f"shmbuf.Group({name!r}, 2, 4)")
    cli.until(lambda: len(cli.json("inspect", name)["groups"]) == 3)
    stall_with(cli, name, f"[{first.pid}], which is stopped")


def test_top_counts_a_groups_calls(cli, interpreter, ranks, name):
    interpreter("shmbuf.zeros(1 << 20).copy()")
    for process in ranks:
        process.begin("import time\nwhile True: group.barrier(); time.sleep(0.001)")
    sample = cli.until(
        lambda: (s := cli.json("top", name, "-d", 0.05))["groups"][0]["calls_per_second"] and s
    )
    assert [row["rank"] for row in sample["groups"]] == [0, 1, 2] and sample["links"] == []
    assert {row["process"]["pid"] for row in sample["copies"]} <= {rank.pid for rank in ranks}
    assert "CALLS/S" in cli("top", name, "-d", 0.01)


def test_a_queue_shows_who_waits_and_for_whom(cli, interpreter):
    if not importlib.util.find_spec("torch"):
        pytest.skip("PyTorch is not installed")
    user = interpreter("from shmbuf.torch import Queue; queue = Queue(1); queue.put(1)")
    child = user("""
        import time
        answer = os.fork()
        if not answer:
            time.sleep(120)
            os._exit(0)
    """)
    try:
        name = cli.json("inspect", user.pid)["queues"][0]["id"]
        cli.stop(child)
        user.begin("queue.put(2)")
        stall = stall_with(cli, name, f"[{child}] is stopped")
        assert f"[{user.pid}] has waited" in stall and f"to put on {name}" in stall
        queue = cli.json("inspect", name)
        assert [row["pid"] for row in queue["waiting_to_put"]] == [user.pid]
        assert (queue["waiting_to_get"], queue["last_producer"]["pid"]) == ([], user.pid)
        assert len(queue["stalls"]) == 1
        assert [row["id"] for row in cli.json("top", name, "-d", 0.01)["queues"]] == [name]
        assert f'shmbuf_queue_items{{id="{name}"}} 1' in cli("ls", "--prometheus")
        assert name in cli("completion", "--", "top", "queue").split()
        assert name[6:] in cli("completion", "--", "inspect", "queue", ":").split()
    finally:
        os.kill(child, signal.SIGKILL)


def test_a_stopped_producer_is_not_blamed_for_a_full_queue(cli, interpreter):
    if not importlib.util.find_spec("torch"):
        pytest.skip("PyTorch is not installed")
    consumer = interpreter("from shmbuf.torch import Queue; queue = Queue(1); queue.put(1)")
    fork = "answer = os.fork() or (queue.put(2, timeout=120), os._exit(0))"
    producers = [consumer(fork), consumer(fork)]
    try:
        name = cli.json("inspect", consumer.pid)["queues"][0]["id"]
        cli.until(lambda: len(cli.json("inspect", name)["waiting_to_put"]) == 2)
        cli.stop(producers[1])
        assert f"[{consumer.pid}] is not making room" in stall_with(cli, name, "Its peer")
    finally:
        for pid in producers:
            os.kill(pid, signal.SIGKILL)
