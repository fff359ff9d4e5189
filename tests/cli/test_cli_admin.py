"""ls, inspect and top. Other programs may be using shmbuf, so each test picks out its own."""

import importlib.util
import json
import os
import re
import signal
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import save_file

import shmbuf

MIB = 1 << 20
ODD_NAME = 'q"\\ \x1b[2J\né漢'


def rows(report, section, key, pid):
    return [row for row in report[section] if row[key]["pid"] == pid]


def pids(processes):
    return [process["pid"] for process in processes]


def orphans_kept_by(cli, pid):
    return [row for row in cli.json("ls")["orphans"] if pid in pids(row["kept_alive_by"])]


@pytest.fixture
def lent(pair):
    """The sender holds 1 MiB, the listener 3 MiB of the sender's, and 2 MiB are in the queue."""
    sender, listener = pair
    sender("""
        pool = shmbuf.Pool("batches")
        own = shmbuf.zeros(1 << 20, "uint8", pool=pool)
        images = shmbuf.empty((3, 512, 512), pool=pool)
        images[...] = 1.5
        images[0, 0, 0] = float("nan")
        channel.send({"images": images})
        channel.send({"next": shmbuf.zeros(1 << 20, "int16", pool=pool)})
    """)
    listener("message = channel.recv()")
    return pair


@pytest.mark.parametrize("stopped", [False, True])
def test_ls_agrees_with_the_pool_and_names_the_holders(cli, lent, stopped):
    sender, listener = lent
    size, live, idle = sender("s = pool.stats(); answer = s.size, s.live, s.idle")
    for interpreter in lent if stopped else []:
        cli.stop(interpreter.pid)
    report = cli.json("ls")

    [pool] = [row for row in rows(report, "pools", "owner", sender.pid) if row["live"]]
    assert (pool["label"], pool["device"]) == ("batches", "cpu")
    assert (pool["size"], pool["live"], pool["idle"], live) == (size, 6 * MIB, idle, 6 * MIB)
    holders = [(holder["pid"], holder["bytes"]) for holder in pool["holders"]]
    assert holders == [(listener.pid, 3 * MIB), (sender.pid, MIB)]
    [process] = [row for row in report["processes"] if row["pid"] == listener.pid]
    assert (process["owns"], process["holds"], process["stopped"]) == (0, 3 * MIB, stopped)
    [channel] = rows(report, "channels", "process", listener.pid)
    assert (channel["role"], channel["peers"], channel["queued_in"]) == ("listens", 1, 1)
    assert report["totals"]["host"] == sum(
        row["size"]
        for section in ("pools", "orphans", "queues", "datasets")
        for row in report[section]
        if row.get("device", "cpu") == "cpu"
    )
    assert re.search(rf"\[{sender.pid}\] +batches +cpu +6 MiB .*\[{listener.pid}\]", cli("ls"))


def test_a_dead_owners_segment_is_listed_with_its_keepers(cli, lent):
    sender, listener = lent
    sender.kill()
    [orphan] = [row for row in orphans_kept_by(cli, listener.pid) if row["live"]]
    assert (orphan["owner"]["pid"], orphan["owner_state"]) == (sender.pid, "dead")
    assert [row["name"] for row in cli.json("inspect", orphan["id"])["tensors"]] == ["images"]
    listener("message.release(); channel.close()")
    assert orphans_kept_by(cli, listener.pid) == []


def test_a_forked_child_that_only_inherited_a_segment_is_found(cli, interpreter):
    parent = interpreter("tensor = shmbuf.zeros(3 << 20, 'uint8')")
    child = parent("""
        import time
        answer = os.fork()
        if not answer:
            time.sleep(120)
            os._exit(0)
    """)
    try:
        parent.kill()
        [orphan] = orphans_kept_by(cli, child)
        assert orphan["size"] == 4 * MIB and pids(orphan["kept_alive_by"]) == [child]
    finally:
        os.kill(child, signal.SIGKILL)


def test_a_block_whose_borrower_died_is_retired(cli, lent):
    sender, listener = lent
    sender("""
        tight = shmbuf.Pool("tight")
        kept = shmbuf.zeros(256, "uint8", pool=tight)
        channel.send(shmbuf.zeros(256, "uint8", pool=tight))
    """)
    listener.kill()
    sender("""
        try:
            channel.flush()
        except shmbuf.PeerDied:
            pass
    """)

    def figures():
        [pool] = [p for p in cli.json("ls", "--pid", sender.pid)["pools"] if p["label"] == "tight"]
        return [pool[key] for key in ("size", "live", "idle", "retired")]

    # All but the page with the two blocks goes back to the kernel.
    page = os.sysconf("SC_PAGESIZE")
    cli.until(lambda: figures() == [page, 256, 0, page - 256])
    assert sender("s = tight.stats(); answer = [s.size, s.live, s.idle, s.retired]") == figures()


def test_a_segment_whose_pages_were_freed_is_in_no_figure(cli, pair):
    sender, listener = pair
    sender("pool = shmbuf.Pool('p'); channel.send(shmbuf.zeros(8 << 20, 'uint8', pool=pool))")
    listener("channel.recv().release()")
    cli.stop(listener.pid)
    sender("pool.trim()")
    [segment] = cli.json("inspect", listener.pid)["segments"]
    assert (segment["size"], segment["released"]) == (0, 8 * MIB)
    report = cli.json("ls", "--pid", listener.pid)
    assert report["orphans"] == [] and report["totals"]["host"] == 0
    assert report["processes"][0]["keeps_alive"] == 0


def test_a_dropped_segment_counts_once_and_its_keeper_is_named(cli, interpreter, name):
    listener = interpreter(f"channel = shmbuf.listen({name!r})")
    sender = interpreter(f"""
        pool = shmbuf.Pool({name!r})
        with shmbuf.connect({name!r}) as channel:
            channel.send(shmbuf.zeros(4 << 20, "uint8", pool=pool))
    """)
    child = listener("""
        import time
        message = channel.recv()
        answer = os.fork()
        if not answer:
            time.sleep(120)
            os._exit(0)
    """)
    try:
        listener.kill()
        report = cli.until(lambda: (r := cli.json("ls", "--pid", sender.pid))["dropped"] and r)
        [pool], [dropped] = report["pools"], report["dropped"]
        assert pool["size"] == pool["retired"] == pool["dropped"] == dropped["size"] == 4 * MIB
        assert sender("answer = pool.stats().size") == report["totals"]["host"] == 4 * MIB
        assert pids(dropped["kept_alive_by"]) == [child] and orphans_kept_by(cli, child) == []
        assert re.search(rf"{dropped['id']} +4 MiB .*\[{child}\]", cli("ls"))
    finally:
        os.kill(child, signal.SIGKILL)
    cli.until(lambda: not cli.json("ls", "--pid", sender.pid)["totals"]["host"])


def test_idle_memory_counts_in_the_order_of_holders(cli, interpreter, name):
    holder = interpreter(f"x = shmbuf.empty(1 << 20, 'uint8', pool=shmbuf.Pool({name!r}))")
    idler = interpreter(f"""
        pool = shmbuf.Pool({name!r}, cache_limit=1 << 30)
        shmbuf.empty(8 << 20, "uint8", pool=pool)
    """)
    first, second = cli.json("ls", "--name", name)["processes"]
    assert pids([first, second]) == [idler.pid, holder.pid]
    assert (first["holds"], first["idle"], second["holds"]) == (0, 8 * MIB, MIB)


def test_ls_filters_by_pid_user_and_name(cli, lent, interpreter, name):
    sender, listener = lent
    other = interpreter(f"channel = shmbuf.listen('{name}-other'); x = shmbuf.zeros(1)")
    np.save("x.npy", np.ones(3))
    cli("put", f"{name}-entry", "x.npy")

    def found(*filters):
        report = cli.json("ls", *filters)
        return sorted(pids(report["processes"])), [row["name"] for row in report["entries"]]

    assert found("--pid", sender.pid) == ([sender.pid], [])
    assert found("--name", name) == (sorted([sender.pid, listener.pid]), [])
    assert found("--name", f"{name}-*") == ([other.pid], [f"{name}-entry"])
    assert found("--name", name, "--pid", other.pid) == ([], [])
    assert found("--name", f"{name}*", "--user", os.geteuid() + 1) == ([], [])
    report = cli.json("ls", "--pid", other.pid, "--user", os.geteuid())
    [process] = report["processes"]
    assert process["uid"] == os.geteuid() and report["totals"]["host"] == 2 * MIB
    assert found("--name", f"{name}-e*", "--user", process["user"]) == ([], [f"{name}-entry"])
    assert re.search(rf"{other.pid} +{process['user']} ", cli("ls"))
    assert cli("completion", "--", "ls", "--pid", other.pid).split() == [str(other.pid)]
    assert "user's name" in cli.error("ls", "--user", "no one at all", status=2)


def test_figures_hold_while_a_process_is_in_mid_update(cli, interpreter):
    busy = interpreter("pool = shmbuf.Pool('busy'); kept = shmbuf.empty(1 << 18, pool=pool)")
    busy.begin("while True: [shmbuf.empty((n, 64), pool=pool) for n in range(1, 9)]")
    for turn in range(20):
        if turn % 2:
            cli.stop(busy.pid)
        report = cli.json("inspect", busy.pid)
        os.kill(busy.pid, signal.SIGCONT)
        [pool] = report["pools"]
        assert MIB <= pool["live"] <= MIB + 36 * 256
        assert pool["live"] + pool["idle"] == pool["size"]
        assert report["tensors"][0]["shape"] == [1 << 18]


def test_a_stall_names_the_stopped_peer(cli, pair, name):
    sender, listener = pair
    cli.stop(listener.pid)
    sender.begin("while True: channel.send(shmbuf.zeros(4096), codec='bf16')")
    cli.await_channel(sender.pid, waits_for="room")

    [stall] = [text for text in cli.json("ls")["stalls"] if f"to send on '{name}'" in text]
    assert f"[{sender.pid}] has waited" in stall and f"[{listener.pid}] is stopped" in stall
    [link] = cli.json("top", name, "--interval", 0.01)["links"]
    assert pids([link["from"], link["to"]]) == [sender.pid, listener.pid]
    assert (link["queued"], link["waiting"], link["ratio"]) == (4, "sender", 2)
    assert link["messages_per_second"] == 0


def test_memory_left_in_a_socket_is_pointed_out(cli, name):
    np.save("x.npy", np.ones(3))
    receiver = cli.listen(name)
    cli.stop(receiver.pid)
    cli("send", name, "x.npy")
    assert any(f"[{receiver.pid}], which is stopped" in text for text in cli.json("ls")["stalls"])


def test_top_counts_traffic_and_copies(cli, pair, name):
    sender, listener = pair
    listener.begin("for message in channel: pass")
    sender.begin("while True: channel.send(bytes(8192))")
    cli.until(lambda: cli.json("inspect", name)["links"][0]["messages"])
    lines = cli("top", name, "--json", "--count", 2, "--interval", 0.1).splitlines()
    first, second = map(json.loads, lines)

    [before], [after] = first["links"], second["links"]
    sent = after["messages"] - before["messages"]
    assert after["messages_per_second"] * second["seconds"] == pytest.approx(sent)
    assert after["bytes_per_second"] * second["seconds"] == pytest.approx(8192 * sent, abs=16384)
    [copies] = rows(second, "copies", "process", sender.pid)
    assert copies["host_to_host"] >= 8192 * after["messages"] - 8192 * sent > 0
    assert cli("top", name, "--batch", "-n", 2, "-d", 0.01).count("MSG/S") == 2


def test_inspect_shows_tensors_holders_and_placement(cli, lent, name):
    sender, listener = lent
    report = cli.json("inspect", sender.pid, "--stats")
    images, queued, own = report["tensors"]
    assert [images[key] for key in ("name", "dtype", "shape", "codec", "state")] == [
        "images",
        "float32",
        [3, 512, 512],
        "raw",
        "borrowed",
    ]
    assert [images[key] for key in ("min", "max", "mean", "nan", "inf")] == [1.5, 1.5, 1.5, 1, 0]
    assert [pids(row["holders"]) for row in report["tensors"]] == [[listener.pid], [], [sender.pid]]
    assert (queued["state"], own["state"], own["name"]) == ("in transit", "own", None)

    segment = cli.json("inspect", own["segment"])
    assert re.fullmatch(r"#{24}\.{24}", segment["map"])
    assert segment["placement"].startswith("local") and segment["pinned"] == 0
    assert sum(segment["nodes"].values()) == segment["size"] >= segment["huge"]
    assert [row["name"] for row in cli.json("inspect", name)["tensors"]] == ["images", "next"]
    assert re.search(r"images +float32 +3x512x512", cli("inspect", listener.pid, "--stats"))


def test_a_tensor_is_exported_from_a_stopped_process(cli, pair):
    sender, listener = pair
    sender("""
        import array
        x = shmbuf.asarray(array.array("f", range(6))).reshape(2, 3).copy()
        channel.send({"packed": x}, codec="zstd", keep=True)
        channel.send({"turned": x.T}, keep=True)
    """)
    listener("kept = [channel.recv(decode=False) for _ in range(2)]")
    cli.stop(listener.pid)
    cli("inspect", listener.pid, "--tensor", "packed", "-o", "x.npy")
    assert np.load("x.npy").tolist() == [[0, 1, 2], [3, 4, 5]]
    assert "view" in cli.error("inspect", listener.pid, "--tensor", "turned", "-o", "y.npy")
    assert "--tensor" in cli.error("inspect", listener.pid, "-o", "y.npy")
    assert os.listdir() == ["x.npy"]


def test_a_result_in_another_order_is_not_exported_as_if_in_c_order(cli, interpreter):
    owner = interpreter("result = shmbuf.ops.negative(shmbuf.zeros((2, 3)).T)")
    assert not owner("answer = result.is_contiguous")
    assert "view" in cli.error("inspect", owner.pid, "-o", "x.npy")


def test_statistics_of_a_file_agree_with_numpy(cli):
    values = np.random.default_rng(1).standard_normal(600_001)
    tensors = {
        "x": np.concatenate([values, [np.nan, np.inf, -np.inf]]),
        "huge": np.array([-1.7e308, 1.7e308, 1.7e308]),
        "scalar": np.array(7, np.int8),
        "empty": np.zeros(0, np.float32),
    }
    save_file(tensors, "x.safetensors")
    cli("convert", "x.safetensors", "x.shmbuf", "--codec", "zstd")
    for file in ("x.safetensors", "x.shmbuf"):
        found = {row["name"]: row for row in cli.json("inspect", file, "--stats")["tensors"]}
        x = found["x"]
        assert (x["min"], x["max"], x["nan"], x["inf"]) == (values.min(), values.max(), 1, 2)
        assert x["mean"] == pytest.approx(values.mean())
        assert x["histogram"] == np.histogram(values, 16)[0].tolist()
        assert found["huge"]["histogram"] == [1, *[0] * 14, 2]
        assert found["scalar"]["mean"] == 7 and "mean" not in found["empty"]
    assert (x["codec"], x["lossy"]) == ("zstd", False) and x["ratio"] > 1


def test_a_removed_entry_is_listed_while_it_is_mapped(cli, interpreter, store):
    def entries():
        found = cli.json("ls")["entries"]
        return sorted(
            (row["name"], row["state"], pids(row["mapped_by"]))
            for row in found
            if row["directory"] == str(store)
        )

    np.save("x.npy", np.ones(MIB))
    cli("put", "weights", "x.npy")
    reader = interpreter("weights = shmbuf.open('weights')")
    assert entries() == [("weights", "stored", [reader.pid])]
    assert pids(cli.json("inspect", "weights")["mapped_by"]) == [reader.pid]
    cli("put", "weights", "x.npy")
    assert entries() == [("weights", "removed", [reader.pid]), ("weights", "stored", [])]
    reader("weights.release()")
    assert entries() == [("weights", "stored", [])]


def test_gpu_memory_is_listed_without_starting_cuda(cli, interpreter, gpu_env):
    owner = interpreter(
        "on_gpu = shmbuf.empty(1024, device='cuda:0'); pinned = shmbuf.empty(8, pinned=True)",
        env=gpu_env,
    )
    report = cli.json("inspect", owner.pid, "--stats", env={"CUDA_VISIBLE_DEVICES": ""})
    [pool] = [row for row in report["pools"] if row["device"] == "cuda:0"]
    assert pool["live"] == 4096
    assert pool["device_uuid"] in [gpu["uuid"] for gpu in cli.json("doctor", env=gpu_env)["gpus"]]
    assert sum(row.get("pinned", 0) for row in report["segments"]) >= 2 * MIB
    assert "GPU" in report["tensors"][0]["stats_error"]


def test_names_stay_text_in_every_output(cli, interpreter, name):
    odd = name + ODD_NAME
    owner = interpreter(f"""
        pool = shmbuf.Pool({ODD_NAME!r})
        channel = shmbuf.listen({odd!r})
        sender = shmbuf.connect({odd!r})
        sender.send({{{ODD_NAME!r}: shmbuf.zeros(1, pool=pool)}})
        message = channel.recv()
        shmbuf.put({ODD_NAME!r}, message)
        with open("/proc/self/comm", "wb") as comm:
            comm.write(b") \\xff\\x1b(")
    """)
    report = cli.json("inspect", owner.pid)
    assert report["name"] == ") \ufffd\x1b("
    assert report["tensors"][0]["name"] == ODD_NAME == report["pools"][0]["label"]
    assert {row["name"] for row in report["channels"]} == {odd}
    for arguments in (["ls"], ["inspect", owner.pid], ["inspect", ODD_NAME], ["top", "-d", 0.01]):
        output = cli(*arguments)
        assert r'q"\ \x1b[2J\x0aé漢' in output and "\x1b" not in output
    assert "\x1b" not in cli.error("rm", odd)

    sample = re.compile(r'shmbuf_\w+(\{(\w+="([^"\\\n]|\\[\\"n])*",?)+\})? [\d.e+-]+')
    lines = [line for line in cli("ls", "--prometheus").split("\n") if line[:1] not in ("#", "")]
    assert all(sample.fullmatch(line) for line in lines)
    assert "(null)" not in cli("ls", "--prometheus")
    assert len({line.rsplit(" ", 1)[0] for line in lines}) == len(lines)
    label = 'label="q\\"\\\\ \x1b[2J\\né漢",device="cpu"} 256'
    assert any(line.startswith("shmbuf_pool_live_bytes") and label in line for line in lines)


def test_a_scribbled_status_page_does_no_harm(cli, interpreter):
    broken = interpreter("""
        import random
        channel = shmbuf.listen(f"scribbled-{os.getpid()}")
        sender = shmbuf.connect(channel.name)
        sender.send({"x": shmbuf.zeros((4, 4))}, keep=True)
        message = channel.recv()
        links = {fd: f"/proc/self/fd/{fd}" for fd in range(64)}
        [page] = [fd for fd, path in links.items()
                  if os.path.exists(path) and "shmbuf-status" in os.readlink(path)]
        clean = os.pread(page, 4096, 0)
    """)
    for seed in range(15):
        broken(f"""
            random.seed({seed})
            os.pwrite(page, clean, 0)
            for record in range(1, 16):
                os.pwrite(page, random.randbytes(4), 256 * record + 4 * random.randrange(2, 36))
        """)
        assert cli.json("inspect", broken.pid, "--stats")["pid"] == broken.pid
    broken("os.pwrite(page, bytes([99]), 8)")
    assert "another version" in cli.error("inspect", broken.pid)


def test_what_may_not_be_seen_is_counted(cli, interpreter):
    def drop_capabilities():
        import ctypes

        for capability in range(64):
            ctypes.CDLL(None).prctl(24, capability, 0, 0, 0)  # PR_CAPBSET_DROP

    private = interpreter(
        "import ctypes; x = shmbuf.zeros(1); ctypes.CDLL(None).prctl(4, 0, 0, 0, 0)"
    )
    report = cli.json("ls", preexec_fn=drop_capabilities)
    assert private.pid not in pids(report["processes"])
    assert report["totals"]["denied_processes"] and "Not allowed" in report["not_seen"][0]
    assert "not allowed" in cli.error("inspect", private.pid, preexec_fn=drop_capabilities)


def test_an_unknown_or_ambiguous_target_is_explained(cli, name):
    assert "found no process" in cli.error("inspect", name)
    np.save("x.npy", np.ones(3))
    Path("x.npy").rename(name)
    with shmbuf.listen(name):
        assert f"channel:{name} or file:{name}" in cli.error("inspect", name)
        assert cli.json("inspect", f"file:{name}")["format"] == "npy"


def test_a_pytorch_queue_is_listed_until_its_last_tensor_goes(cli, interpreter):
    def queues():
        return [row for row in cli.json("ls")["queues"] if pids(row["kept_alive_by"]) == [user.pid]]

    if not importlib.util.find_spec("torch"):
        pytest.skip("PyTorch is not installed")
    user = interpreter("""
        import torch
        from shmbuf.torch import Queue
        queue = Queue(5)
        queue.put(torch.zeros(1 << 20))
    """)
    [queue] = queues()
    assert (queue["items"], queue["max_items"]) == (1, 5) and queue["size"] >= 4 * MIB
    assert cli.json("inspect", queue["id"])["items"] == 1
    user("kept = queue.get(); queue.close(); del queue")
    assert [row["id"] for row in queues()] == [queue["id"]]
    user("del kept")
    assert queues() == []


def test_a_wait_for_someone_who_never_comes_is_a_stall(cli, interpreter, name):
    mistyped, unheard = (
        interpreter("kept = shmbuf.zeros(1)"),
        interpreter(f"channel = shmbuf.listen({name!r})"),
    )
    mistyped.begin(f"shmbuf.connect('{name}x')")
    unheard.begin("channel.send(meta='anyone?')")
    for pid, wait in [
        (mistyped.pid, f"for a listener on '{name}x'"),
        (unheard.pid, f"for a peer to connect to '{name}'"),
    ]:
        [stall] = cli.until(lambda pid=pid: cli.json("inspect", pid).get("stalls"))
        assert f"[{pid}] has waited" in stall and wait in stall


def test_a_holder_is_shown_with_its_command_line(cli, name):
    receiver = cli.listen(name)
    assert cli.json("inspect", receiver.pid)["command"].startswith(f"{cli.path} recv "[:120])


def test_an_export_is_not_torn_by_a_write(cli, interpreter):
    writer = interpreter("x = shmbuf.zeros(1 << 22, 'int32'); values = memoryview(x)")
    writer.begin("for n in range(1 << 31): values[0] = n; values[-1] = n")
    for _ in range(5):
        export = cli.start("inspect", writer.pid, "-o", "x.npy")
        if export.wait(60):
            assert "changed while" in cli.fails(export)
        else:
            assert np.load("x.npy")[0] - np.load("x.npy")[-1] in (0, 1)
