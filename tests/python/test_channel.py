"""Channels."""

import json
import os
import select
import signal
import sys
import threading
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import MappingProxyType

import numpy as np
import pytest

import shmbuf


def filled(value, size=4):
    tensor = shmbuf.empty(size)
    tensor[:] = value
    return tensor


def test_a_message_is_a_mapping_with_meta(sender, listener):
    sender.send()
    sender.send(MappingProxyType({"x": filled(1), "é": np.arange(3)[::-1]}), meta={"step": 7})
    assert len(listener.recv()) == 0
    with listener.recv() as message:
        assert isinstance(message, Mapping)
        assert list(message) == list(message.keys()) == ["x", "é"]
        assert "x" in message and message.get("y") is None
        assert (message.peer, message.seq, json.loads(message.meta)) == (1, 1, {"step": 7})
        assert message.numpy()["é"].tolist() == [2, 1, 0]
        assert "'x': float32 (4,) on cpu" in repr(message)
        with pytest.raises(KeyError):
            message["y"]
        with pytest.raises(ValueError, match="2 tensors"):
            _ = message.tensor
        kept = message["x"]
    with pytest.raises(ValueError, match="released"):
        message["x"]
    assert kept.tolist() == [1] * 4


def test_many_tensors_and_large_meta_arrive(sender, listener):
    meta = os.urandom(1 << 20)
    sender.send({str(i): np.full(i % 5, i) for i in range(3000)}, meta=bytearray(meta))
    message = listener.recv()
    assert message.meta == meta
    assert [t.tolist() for t in message.values()] == [[i] * (i % 5) for i in range(3000)]


def test_a_pool_tensor_is_handed_over_without_a_copy(sender, listener):
    tensor = filled(3, 1 << 16)
    before = shmbuf.copy_counters()
    sender.send({"a": tensor, "b": tensor})
    assert listener.recv()["b"].numpy().min() == 3
    assert shmbuf.copy_counters() == before
    assert tensor.spent
    for use in (sender.send, np.asarray, shmbuf.decode, lambda t: t[0], shmbuf.Tensor.copy):
        with pytest.raises(ValueError, match="handed over"):
            use(tensor)


def test_copy_sends_a_snapshot_and_keep_shares(sender, listener):
    tensor = filled(1)
    sender.send(tensor, copy=True)
    sender.send(tensor, keep=True)
    tensor[:] = 2
    assert [listener.recv().tensor[0].item() for _ in range(2)] == [1, 2]
    with pytest.raises(ValueError, match="not both"):
        sender.send(tensor, copy=True, keep=True)


def test_a_view_is_sent_as_a_snapshot(sender, listener):
    tensor = filled(1)
    view = tensor[:2]
    sender.send(view)
    view[:] = 2
    assert listener.recv().tensor.tolist() == [1, 1]


@pytest.mark.parametrize("codec", [None, "bf16"])
def test_a_received_message_can_be_sent_on_and_still_used(sender, listener, codec):
    sender.send(filled(1), meta="note", codec=codec)
    message = listener.recv()
    listener.send(message, to=message.peer)
    message.tensor[:] = 2
    answer = sender.recv()
    assert (answer.tensor.tolist(), answer.meta) == ([1] * 4, b"note")


def test_a_refused_send_spends_and_sends_nothing(sender, listener):
    tensor = filled(1)
    with pytest.raises(TypeError) as caught:
        sender.send({"x": tensor, "y": np.array(["text"], object)})
    assert "'y'" in caught.value.__notes__[0]
    for tensors, options in [({1.5: tensor}, {}), (tensor, {"meta": 3}), (tensor, {"codec": 3})]:
        with pytest.raises(TypeError):
            sender.send(tensors, **options)
    for tensors, options in [
        ({"a\0": tensor}, {}),
        (tensor, {"codec": "rot13"}),
        (tensor, {"to": 9}),
    ]:
        with pytest.raises(ValueError):
            sender.send(tensors, **options)
    assert not tensor.spent
    with pytest.raises(TimeoutError):
        listener.recv(0)


def test_a_send_that_times_out_can_be_repeated_with_an_encoder(listener):
    encoder = shmbuf.Encoder("threshold:1")
    with shmbuf.connect(listener.name, depth=1) as sender:
        sender.send()
        tensor = filled(1.5)
        with pytest.raises(TimeoutError):
            sender.send(tensor, codec=encoder, timeout=0.01)
        listener.recv()
        sender.send(tensor, codec=encoder)
    encoded = listener.recv(decode=False).tensor
    assert (encoded.codec, encoded.tolist()) == ("threshold", [1] * 4)
    assert encoder.residual().tolist() == [0.5] * 4
    assert encoder.state().steps == 1


def test_a_message_that_cannot_be_delivered_as_asked_is_not_lost(sender, listener):
    sender.send(filled(1), codec="bf16")
    sender.send(filled(2))
    with pytest.raises(OSError):
        listener.recv(device="cuda:63")
    with pytest.raises(TypeError):
        listener.recv(stream="fast")
    assert listener.prepare_poll()
    assert [listener.recv().tensor[0].item() for _ in range(2)] == [1, 2]


def test_a_broadcast_is_read_only_and_a_write_stays_private(listener):
    peers = [shmbuf.connect(listener.name) for _ in range(2)]
    listener.wait_peers(2)
    assert [(peer.id, peer.pid) for peer in listener.peers()] == [
        (1, os.getpid()),
        (2, os.getpid()),
    ]
    listener.send(filled(1, 1 << 18))
    first, second = (peer.recv().tensor for peer in peers)
    assert first.readonly
    np.from_dlpack(first)[:] = 5
    assert second.numpy().max() == 1
    listener.flush(1)


def test_share_and_latest_modes(name, tmp_path):
    with shmbuf.listen(tmp_path / "socket", mode="share") as listener:
        peers = [shmbuf.connect(tmp_path / "socket") for _ in range(2)]
        listener.wait_peers(2)
        for step in range(2):
            listener.send(meta=str(step))
        assert sorted(peer.recv(1).meta for peer in peers) == [b"0", b"1"]
    with shmbuf.listen(name, mode="latest") as listener:
        for step in range(3):
            listener.send(meta=str(step))
        late = shmbuf.connect(name)
        listener.wait_peers()
        assert late.recv(1).meta == b"2"
    with pytest.raises(ValueError, match="'broadcast', 'share' or 'latest', not 'all'"):
        shmbuf.listen(name, mode="all")


def test_opening_fails_with_the_reason(listener):
    with pytest.raises(OSError, match=listener.name):
        shmbuf.listen(listener.name)
    with pytest.raises(TimeoutError, match="absent"):
        shmbuf.connect(listener.name + "-absent", timeout=0.01)
    with pytest.raises(ValueError, match="socket path"):
        shmbuf.listen(listener.name + "-open", allow_uids=[12345])


def test_iteration_ends_when_every_peer_has_closed(listener, start_python):
    source = """
        import shmbuf, sys
        channel = shmbuf.connect(sys.argv[1])
        channel.recv()
        for step in range(500):
            channel.send(step.to_bytes(2))
    """
    for _ in range(2):
        start_python(source, listener.name)
    listener.wait_peers(2)
    listener.send()
    steps = {1: [], 2: []}
    for message in listener:
        steps[message.peer].append(int.from_bytes(bytes(message.tensor)))
    assert steps[1] == steps[2] == list(range(500))
    with pytest.raises(EOFError):
        listener.recv()


def test_a_death_comes_once_after_the_peers_messages(sender, listener, start_python):
    child = start_python(
        """
        import shmbuf, sys
        channel = shmbuf.connect(sys.argv[1])
        channel.send(b"last")
        input()
        """,
        listener.name,
    )
    last = listener.recv()
    listener.send(to=last.peer)
    child.kill()
    with pytest.raises(shmbuf.PeerDied) as caught:
        listener.recv()
    died = caught.value
    assert (died.peer, died.pid, died.undelivered) == (last.peer, child.pid, 1)
    assert bytes(last.tensor) == b"last"
    sender.send(meta="still here")
    assert listener.recv().meta == b"still here"


WAITS = {
    "recv": "shmbuf.listen(name).recv()",
    "send": "shmbuf.listen(name).send(b'x')",
    "connect": "shmbuf.connect(name)",
    "wait_peers": "shmbuf.listen(name).wait_peers()",
    "flush": "a = shmbuf.listen(name); b = shmbuf.connect(name); b.send(); b.flush()",
    "load": "shmbuf.load(os.pipe()[0])",
    "save": "shmbuf.save(os.pipe()[1], bytes(1 << 24))",
}


@pytest.mark.parametrize("wait", WAITS)
def test_every_wait_lets_threads_run_and_answers_ctrl_c(name, start_python, wait):
    child = start_python(
        f"""
        import os, shmbuf, signal, sys, threading
        signal.signal(signal.SIGINT, signal.default_int_handler)
        name = sys.argv[1]
        threading.Timer(0.03, os.kill, (os.getpid(), signal.SIGINT)).start()
        {WAITS[wait]}
        """,
        name,
    )
    assert "KeyboardInterrupt" in child.communicate()[1]
    assert child.returncode == -signal.SIGINT


def test_threads_share_a_channel_and_a_close_ends_their_waits(sender, listener):
    received, all_there = [], threading.Event()

    def receive():
        with pytest.raises(ValueError, match="closed"):
            for message in listener:
                received.append(message.tensor[0].item())
                if len(received) >= 900:
                    all_there.set()

    with ThreadPoolExecutor(6) as threads:
        receivers = [threads.submit(receive) for _ in range(3)]
        list(threads.map(lambda step: sender.send(filled(step)), range(900)))
        all_there.wait(60)
        listener.close()
        for receiver in receivers:
            receiver.result()
    assert sorted(received) == list(range(900))
    assert listener.closed


def test_the_descriptor_serves_any_event_loop(sender, listener):
    listener.wait_peers()
    assert not listener.prepare_poll()
    sender.send()
    assert select.select([listener], [], [], 10)[0] == [listener]
    assert listener.prepare_poll()


def test_a_forked_child_keeps_its_tensors_but_not_the_channel(name, run_python):
    run_python(
        """
        import os, shmbuf, sys
        listener, sender = shmbuf.listen(sys.argv[1]), shmbuf.connect(sys.argv[1])
        sender.send(b"held")
        held = listener.recv().tensor
        if not os.fork():
            try:
                sender.send()
            except ValueError as error:
                sys.exit(bytes(held) != b"held" or "parent" not in str(error))
            sys.exit(1)
        assert os.wait()[1] == 0
        sender.send(b"after")
        assert bytes(listener.recv(5).tensor) == b"after"
        """,
        name,
    )


def test_calls_leak_no_references_or_descriptors(name):
    array, key, meta, pool = np.ones(8), "".join(["k", "ey"]), os.urandom(8), shmbuf.Pool()

    def use():
        with shmbuf.listen(name) as listener, shmbuf.connect(name, pool=pool) as sender:
            for codec in (None, "bf16", shmbuf.Encoder("int8")):
                sender.send({key: array}, meta=meta, codec=codec)
                shmbuf.accumulate([listener.recv()[key]] * 20, array, "mean")
            with pytest.raises(TypeError):
                sender.send({key: array, "bad": ...}, meta=meta)

    def held():
        return [*map(sys.getrefcount, (array, key, meta, pool)), len(os.listdir("/proc/self/fd"))]

    use()
    before = held()
    for _ in range(20):
        use()
    assert held() == before


def test_a_path_object_names_a_socket_even_in_this_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with shmbuf.listen(Path("./socket")) as listener:
        with shmbuf.connect(tmp_path / "socket", timeout=0) as sender:
            sender.send(meta="here")
        assert listener.recv(0).meta == b"here"


@pytest.mark.parametrize("codec", [None, "bf16", shmbuf.Encoder("bf16", residual=False)])
def test_a_send_waits_at_the_budget(name, start_python, codec):
    receiver = start_python(
        """
        import sys, shmbuf
        with shmbuf.connect(sys.argv[1]) as channel:
            sys.stdin.readline()
            print(sum(message.release() or 1 for message in channel))
        """,
        name,
    )
    values = np.ones(3 << 20 if codec else 3 << 19, "float32")
    with shmbuf.listen(name, pool=shmbuf.Pool(budget=8 << 20)) as channel:
        channel.send(values, codec=codec)
        with pytest.raises(TimeoutError, match=rf"6 MiB with peer 1 \(pid {receiver.pid}\)"):
            channel.send(values, codec=codec, timeout=0.01)
        print(file=receiver.stdin, flush=True)
        for _ in range(9):
            channel.send(values, codec=codec)
    assert receiver.stdout.readline() == "10\n"
