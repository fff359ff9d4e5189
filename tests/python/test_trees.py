"""Nested dicts, lists and tuples, and tied tensors, on channels."""

import asyncio
import collections
import ctypes
import enum
import json
import os
import random
import struct
import subprocess
import sys
from collections import Counter, OrderedDict
from types import MappingProxyType

import numpy as np
import pytest

import shmbuf

X, Y = np.arange(6.0).reshape(2, 3), np.arange(4, dtype="int16")
SIGNALLING_NAN = struct.unpack("<d", bytes.fromhex("010000000000f4ff"))[0]


@pytest.fixture
def trip(sender, listener):
    def send_and_receive(tree, **options):
        sender.send(tree, **options)
        return listener.recv(30)

    return send_and_receive


def exactly(tree):
    """A form that is equal only for the same types, order and bits."""
    kind = type(tree)
    if isinstance(tree, dict):
        items = [(exactly(key), exactly(value)) for key, value in tree.items()]
        return kind, items, exactly(getattr(tree, "_metadata", None))
    if kind in (list, tuple):
        return kind, [exactly(value) for value in tree]
    if kind is np.ndarray:
        return kind, tree.dtype, tree.shape, tree.tobytes()
    if kind in (float, complex):
        return kind, struct.pack("dd", tree.real, tree.imag)
    return kind, tree


def with_metadata(mapping):
    mapping._metadata = OrderedDict({"": {"version": 1}, "norm": {"version": 2}})
    return mapping


def reordered():
    mapping = OrderedDict(a=X, b=Y, c=X + 1)
    mapping.move_to_end("a")
    return mapping


def nested(depth, leaf=X):
    for _ in range(depth):
        leaf = [leaf]
    return leaf


TREES = {
    "constants": [None, True, False, 0, 1, 0.0, 1.0, "", b""],
    "integers": [-1, 2**63 - 1, 2**63, -(2**63), -(2**63) - 1, 2**64, -(7**9000)],
    "floats": [-0.0, 0.1, 5e-324, 1e22, -1.7976931348623157e308, float("-inf"), SIGNALLING_NAN],
    "complex": [1j, complex(-0.0, float("nan"))],
    "strings": [
        "null",
        "é漢😀\ud7ff",
        '"\\\n\0\x7f',
        "\\u0041",
        "\ud83d\ude00",
        "\udc80",
        "x" * 9000,
    ],
    "bytes": {"top": b"\0\xff", "none": b"", "inner": [bytes(range(256)), os.urandom(5000)]},
    "empty list": [],
    "empty tuple": (),
    "empty dict": {},
    "empty ordered": OrderedDict(),
    "empties": {"a": {}, "b": [], "c": (), "d": [[]], "e": ((),), "f": np.ones((0, 3))},
    "no tensors": {"step": 3},
    "keys": {1: X, -2: Y, 2**70: X + 1, "z": None, "a": None},
    "int against str": {0: X, "0": Y, -1: X + 1, "-1": Y + 1},
    "dots": {"a.b": X, "a": {"b": Y, "b.c": {"d": X + 1}}, '"a.b"': Y + 1, "a/b": [X + 2]},
    "index against key": {"a": [X], "a.0": Y},
    "empty keys": {"": {"": X}, ".": Y},
    "odd keys": {"in": {"a\0b": X, "a\0c": Y, "\ud800": X + 1, "é": Y + 1}},
    "flat ordered": reordered(),
    "state_dict": with_metadata(OrderedDict(weight=X, bias=Y)),
    "inner state_dict": {"model": with_metadata(reordered()), "milestones": Counter({30: 1})},
    "step": ({"image": X, "joints": [Y, Y + 1]}, 0.5, False, {"lives": 3}),
    "deepest": nested(100),
    "many": {i: {"mean": np.full(2, i), "step": i} for i in range(3000)},
}


@pytest.mark.parametrize("tree", TREES.values(), ids=TREES)
def test_a_tree_comes_back_exactly(trip, tree):
    message = trip(tree, meta=b"mine")
    assert exactly(message.numpy()) == exactly(tree)
    for passed_on in trip(message), trip(message.tree(), meta=message.meta):
        assert exactly(passed_on.numpy()) == exactly(tree)
        assert passed_on.meta == b"mine"


def test_the_leaves_are_tensors_named_by_their_paths(trip):
    message = trip({"model": {"h.0.weight": X}, "state": {3: [Y, 7]}, "step": 1})
    assert list(message) == ["model.h.0.weight", "state.3.0"]
    assert message.tree()["state"][3][0] is message["state.3.0"]
    assert message.meta == b""


def test_names_that_would_collide_do_not_depend_on_order(trip):
    for tree in {"a.b": X, "a": {"b": Y}}, {"a": {"b": Y}, "a.b": X}:
        message = trip(tree)
        assert (message['"a.b"'].dtype, message["a.b"].dtype) == ("float64", "int16")


def test_what_was_a_tensor_in_a_flat_dict_still_is(trip):
    message = trip({"bytes": b"ab", "array": bytearray(b"c"), "scalar": np.float64(2)})
    assert message["bytes"].tolist() == [97, 98]
    expected = {"bytes": b"ab", "array": np.array([99], "uint8"), "scalar": np.array(2.0)}
    assert exactly(message.numpy()) == exactly(expected)
    assert exactly(trip(X).numpy()) == exactly({"tensor": X})


def test_any_mapping_at_the_root_is_a_dict(trip):
    tree = {"a": [X], "b": 1}
    assert exactly(trip(MappingProxyType(tree)).numpy()) == exactly(tree)


def test_each_call_builds_new_containers(trip):
    message = trip({"a": [X]})
    message.tree()["a"].clear()
    assert len(message.tree()["a"]) == 1
    message.release()
    with pytest.raises(ValueError, match="released"):
        message.tree()


class Colour(enum.IntEnum):
    RED = 1


@pytest.mark.parametrize(
    "leaf",
    [
        {1},
        object(),
        range(3),
        Colour.RED,
        np.str_("a"),
        collections.namedtuple("Pair", "a b")(1, 2),
        collections.defaultdict(list),
        {1.5: 0},
        {True: 0},
        {None: 0},
        {(1,): 0},
    ],
    ids=lambda leaf: type(leaf).__name__,
)
def test_anything_else_is_refused_by_its_path(sender, listener, leaf):
    tensor = shmbuf.zeros(4)
    with pytest.raises(TypeError, match=r"tree\['state'\]\[3\]\[1\] "):
        sender.send({"x": tensor, "state": {3: [0, leaf]}})
    assert not tensor.spent
    with pytest.raises(TimeoutError):
        listener.recv(0)


def test_an_array_that_cannot_be_carried_is_named(sender):
    with pytest.raises(TypeError, match=r"'a\.0'.*object"):
        sender.send({"a": [np.array([None])]})


def test_cycles_and_limits_are_refused(sender):
    cycle = {"a": []}
    cycle["a"] += [cycle, cycle]
    doubled = "x" * 1000
    for _ in range(60):
        doubled = [doubled, doubled]
    for tree, words in [
        (cycle, r"tree\['a'\]\[0\] is a dict that contains itself"),
        (nested(101), "limit of 100 levels"),
        (nested(100_000), "limit of 100 levels"),
        (doubled, "limit of 64 MiB"),
        ({"a" * 4000: {"b" * 100: X}}, "limit of 4096 bytes"),
        ({2**64 + i: 0 for i in range(4097)}, "limit of 4096 keys"),
    ]:
        with pytest.raises(ValueError, match=words):
            sender.send(tree)


def test_a_tree_that_changes_while_it_is_read_does_no_harm(trip):
    class Meddler:
        @property
        def __array_interface__(self):
            tree["list"].clear()
            tree.pop("gone", None)
            return X.__array_interface__

    tree = {"list": [Meddler(), [Y]], "gone": [Y]}
    assert exactly(trip(tree).numpy()) == exactly({"list": [X]})


def test_trees_leak_no_references(trip, sender):
    key, text = "".join(["k", "ey"]), "".join(["te", "xt"])
    inner = with_metadata(OrderedDict({key: X, "again": X}))
    tree = {key: [inner, text, (X,)], f"{key}.0": {key: Y}}

    def use():
        trip(tree).numpy()
        trip(inner).tree()
        with pytest.raises(TypeError):
            sender.send([tree, ...])
        return [*map(sys.getrefcount, (key, text, inner, inner._metadata, tree, X, Y))]

    assert use() == use()


# ---- Ties ----


@pytest.mark.parametrize("others", [0, 40])
@pytest.mark.parametrize("codec", [None, "bf16", "lossless", shmbuf.Encoder("int8")], ids=str)
def test_a_tied_tensor_arrives_as_one(trip, codec, others):
    weight = np.ones((64, 64), "float32")
    rest = [np.full(3, i, "float32") for i in range(others)]
    message = trip({"in": weight, "rest": rest, "out": (weight[:], weight)}, codec=codec)
    assert message["in"] is message["out.0"] is message["out.1"]
    tree = trip(message).numpy()
    tree["in"][0, 0] = 5
    assert tree["out"][1][0, 0] == 5 and np.allclose(tree["out"][0][1], 1)
    assert np.allclose([each[0] for each in tree["rest"]], range(others))


@pytest.mark.parametrize("codec", [None, "bf16"])
def test_a_tied_tensor_is_copied_once(listener, codec):
    weight, pool = np.ones(1 << 20, "float32"), shmbuf.Pool(budget=6 << 20)
    with shmbuf.connect(listener.name, pool=pool) as sender:
        sender.send(dict.fromkeys("abcdefgh", weight), codec=codec, timeout=30)
        message = listener.recv(30, decode=False)
    assert {tensor.address for tensor in message.values()} == {message["a"].address}


def test_other_views_of_one_memory_are_not_tied(trip):
    square = np.arange(16, dtype="int32").reshape(4, 4)
    views = [square, square.T, square[:2], square.view("float32"), square.ravel(), square[:, :0]]
    assert exactly(trip(views).numpy()) == exactly(views)
    assert len({id(tensor) for tensor in trip([*views, square[:, :0]]).values()}) == 7


@pytest.mark.parametrize("options", [{}, {"copy": True}, {"keep": True}], ids=str)
def test_a_tied_pool_tensor_is_handed_over_once(listener, options):
    pool = shmbuf.Pool(budget=6 << 20)
    with shmbuf.connect(listener.name, pool=pool) as sender:
        for step in range(20):  # each block must come back, or the budget runs out
            tensor = shmbuf.empty(1 << 18, pool=pool)
            tensor[:] = step
            sender.send([tensor, tensor, tensor[:]], **options, timeout=30)
            assert tensor.spent == (not options)
            first, second, third = listener.recv(30).tree()
            assert first is second is third and first.item(-1) == step
            del first, second, third


def test_ties_survive_moves_between_devices(run_python, gpu_env, name):
    source = """
        import sys
        import shmbuf

        weight = shmbuf.zeros(4096)
        weight[:] = 3
        with shmbuf.listen(sys.argv[1]) as listener, shmbuf.connect(sys.argv[1]) as sender:
            for codec, decode in (None, True), ("bf16", True), ("bf16", False):
                message = {"in": weight, "out": [weight, b"x" * 5000]}
                for device in "cuda:0", "cpu":
                    sender.send(message, codec=codec, copy=True)
                    message = listener.recv(30, decode=decode, device=device)
                    tree = message.tree()
                    assert tree["in"] is tree["out"][0] and tree["in"].device == device
                    assert tree["out"][1] == b"x" * 5000
                assert shmbuf.decode(tree["in"]).item(-1) == 3
    """
    run_python(source, name, env=gpu_env)


# ---- Modes and event loops ----


@pytest.mark.parametrize("mode", ["broadcast", "share", "latest"])
def test_each_mode_carries_trees(name, mode):
    tree = {"weights": [X, X], "step": 2, "log": "x" * 1000}
    with shmbuf.listen(name, mode=mode) as server, shmbuf.connect(name) as client:
        server.wait_peers(1, 30)
        server.send(tree)
        received = client.recv(30).numpy()
        assert exactly(received) == exactly(tree)
        assert received["weights"][0] is received["weights"][1]
        if mode == "latest":
            with shmbuf.connect(name) as late:
                assert exactly(late.recv(30).numpy()) == exactly(tree)


def test_a_request_and_its_reply_under_asyncio(sender, listener):
    async def serve():
        request = await listener.recv_async(30)
        verb, (x, factor) = request.numpy()
        await listener.send_async({verb: [x * factor]}, to=request.peer)

    async def ask():
        await sender.send_async(("scale", [X, 2]))
        return (await sender.recv_async(30)).numpy()

    async def both():
        return await asyncio.gather(serve(), ask())

    assert exactly(asyncio.run(both())[1]) == exactly({"scale": [X * 2]})


# ---- Deltas ----


@pytest.fixture
def versions():
    """Two versions of a tree, which differ in one weight of a hundred."""
    old = np.random.default_rng(0).normal(size=100_000).astype("float32")
    new = old.copy()
    new[::100] += 1e-4
    return [
        {"in": w, "norm": [w[:5000] * 2], "out": w, "step": i} for i, w in enumerate((old, new))
    ]


def test_a_delta_is_small_and_applies_in_place(sender, listener, versions):
    old, new = versions
    sender.send(new, codec="delta", base=old)
    message = listener.recv(30, decode=False)
    assert message["in"] is message["out"] and message["in"].nbytes < new["in"].nbytes / 20
    shmbuf.decode(message, base=old, out=old)
    assert exactly(old | {"step": 1}) == exactly(new)


def test_a_delta_waits_for_the_right_base(sender, listener, versions):
    old, new = versions
    sender.send(new, codec="delta", base=old)
    for wrong in None, new, old | {"norm": new["norm"]}:
        with pytest.raises(ValueError, match="base"):
            listener.recv(30, base=wrong)
    with pytest.raises(TypeError):
        listener.recv(30, base=[...])
    tree = listener.recv(30, base=old).numpy()
    assert exactly(tree) == exactly(new) and tree["in"] is tree["out"]


def test_each_message_is_the_base_of_the_next(sender, listener, versions):
    old, new = versions

    async def follow():
        held = {}
        for base, tree in ({}, old), (old, new), (new, {"in": X, "more": Y}):
            await sender.send_async(tree, codec="delta", base=base)
            held = await listener.recv_async(30, base=held)
            assert exactly(held.numpy()) == exactly(tree)

    asyncio.run(follow())


def test_a_base_goes_with_delta_and_nothing_else(sender, listener):
    for options in {"codec": "delta"}, *({"codec": c, "base": X} for c in (None, "bf16")):
        with pytest.raises(ValueError, match="base"):
            sender.send(X, **options)
    with pytest.raises(ValueError, match="base"):
        sender.send(X, codec=shmbuf.Encoder("int8"), base=X)
    with pytest.raises(ValueError, match="base"):
        listener.recv(0, decode=False, base=X)


# ---- The command ----


def test_the_command_passes_structure_and_ties_on(listener, store, tmp_path):
    tree = {"w": (X, X), 3: [0.5, b"b", Y]}
    shmbuf.save(tmp_path / "a.shmbuf", tree, meta=b"mine")
    steps = f"""
        shmbuf convert a.shmbuf b.shmbuf --codec lossless
        shmbuf put entry b.shmbuf
        shmbuf get entry -o c.shmbuf
        timeout 60 shmbuf recv {listener.name}-2 -o d.shmbuf &
        shmbuf send {listener.name}-2 c.shmbuf
        wait $!
        shmbuf send {listener.name} d.shmbuf
    """
    with subprocess.Popen(["sh", "-ec", steps], cwd=tmp_path) as commands:
        message = listener.recv(60)
    assert commands.returncode == 0
    assert exactly(message.numpy()) == exactly(tree)
    assert message["w.0"] is message["w.1"] and message.meta == b"mine"


# ---- A C program at the other end ----


class CMessage(ctypes.Structure):
    _fields_ = (
        ("before", ctypes.c_uint64 * 7),
        ("structure", ctypes.c_char_p),
        ("reserved", ctypes.c_uint64),
    )


@pytest.fixture
def relay(listener, build):
    """Pass a tree to the C library and back, with `change(structure)` as its structure."""
    library = ctypes.CDLL(str(build / "libshmbuf.so"))
    channel, timeout = ctypes.c_void_p(), ctypes.c_double(30)
    name = listener.name.encode()
    assert library.shmbuf_channel_connect(name, None, timeout, ctypes.byref(channel)) == 0

    def through_c(tree, change):
        message = ctypes.pointer(CMessage())
        listener.send(tree, timeout=30)
        assert library.shmbuf_channel_recv(channel, message, timeout) == 0
        assert library.shmbuf_message_set_structure(message, change(message[0].structure)) == 0
        assert library.shmbuf_channel_send(channel, message, None, timeout) == 0
        library.shmbuf_message_release(message)
        return listener.recv(30)

    yield through_c
    library.shmbuf_channel_close(channel)


def test_c_sees_json_and_passes_structure_and_ties_on(relay):
    seen = []
    tree = {"w": (X, X), "step": 3, "rate": 0.5}
    back = relay(tree, lambda structure: seen.append(json.loads(structure)) or structure).numpy()
    leaves = {"tuple": [{"tensor": "w.0"}, {"tensor": "w.1"}]}
    assert seen == [{"dict": ["w", leaves, "step", 3, "rate", 0.5]}]
    assert exactly(back) == exactly(tree) and back["w"][0] is back["w"][1]


def test_a_flat_dict_has_no_structure(relay):
    seen = []
    for tree in X, {"x": X}, {str(i): X + i for i in range(20)}:
        relay(tree, seen.append)
    assert seen == [None] * 3


@pytest.mark.parametrize(
    "structure",
    [
        b"",
        b"[" * 1_000_000,
        b'{"ordered_dict":[],"_metadata":' * 10_000,
        b'[{"tensor":"0"}] ',
        b'[{"tensor":"0"},]',
        b'[{"tensor":"0"},"\xff"]',
        b'[{"tensor":"0"},"\\',
        b'[{"tensor":"0"},9223372036854775808]',
        b'[{"tensor":"0"},0.' + b"1" * 100_000 + b"]",
        b'{"dict":["a",{"tensor":"0"},"a",1]}',
        b'{"dict":[1.5,{"tensor":"0"}]}',
        b'{"pickle":"0"}',
    ],
    ids=lambda structure: repr(structure[:36]),
)
def test_a_malformed_structure_is_refused_and_its_tensors_stay(relay, structure):
    message = relay([X], lambda _: structure)
    with pytest.raises(shmbuf.FormatError, match="structure is malformed"):
        message.tree()
    assert message["0"].tolist() == X.tolist()


def test_a_structure_must_name_each_tensor_once(relay):
    for structure, words in [
        (b"[]", "no place for its tensor '0'"),
        (b'[{"tensor":"1"}]', "needs a tensor '1'"),
        (b'[{"tensor":"0"},{"tensor":"0"}]', "needs a tensor '0'"),
        (b'[{"bytes_in":"0"}]', "converted to float64"),
    ]:
        with pytest.raises(ValueError, match=words):
            relay([X], lambda _, structure=structure: structure).tree()


def test_mutated_structures_give_a_tree_or_a_value_error(relay):
    generator = random.Random(0)
    large = "many", "deepest", "integers", "strings"
    small = [tree for name, tree in TREES.items() if name not in large]
    small += [TREES["integers"][:-1], TREES["strings"][:-1]]
    built = 0

    def mutate(structure):
        text = bytearray(structure or b"[]")
        for _ in range(generator.choice((1, 1, 2, 5))):
            at, source = (generator.randrange(len(text) + 1) for _ in range(2))
            text[at : at + generator.choice((0, 1, 1, 8, 1000))] = generator.choice(
                (
                    b"",
                    bytes([generator.randrange(1, 256)]),
                    bytes([generator.choice(b'[]{}",:\\-.e019u')]),
                    text[source : source + generator.randrange(40)],
                )
            )
        return bytes(text)

    for _ in range(500_000 if os.environ.get("SHMBUF_TEST_SLOW") == "1" else 10_000):
        try:
            tree = relay(generator.choice(small), mutate).numpy()
        except ValueError:
            continue
        built += 1
        assert exactly(relay([tree], bytes).numpy()) == exactly([tree])
    assert built > 100


@pytest.mark.parametrize("codec", ["bf16", "fp16", "int4", "threshold:0.5", "adaptive"])
def test_a_lossy_codec_leaves_step_counters_and_other_scalars_exact(tmp_path, name, codec):
    tree = {"w": np.ones(999, "f4"), "state": [np.array(70001, "f4"), np.float64(3e-4)]}
    shmbuf.save(tmp_path / "a.shmbuf", tree, codec)
    messages = [shmbuf.load(tmp_path / "a.shmbuf", decode=False), shmbuf.encode(tree, codec)]
    with shmbuf.listen(name) as receiver, shmbuf.connect(name) as sender:
        for spec in codec, shmbuf.Encoder(codec):
            sender.send(tree, codec=spec)
            messages.append(receiver.recv(30, decode=False))
    for message in messages:
        assert message["w"].codec != "raw"
        assert [scalar.item() for scalar in message.tree()["state"]] == [70001, 3e-4]


def test_an_empty_counter_comes_back_as_one(tmp_path):
    shmbuf.save(tmp_path / "a.shmbuf", Counter())
    assert type(shmbuf.load(tmp_path / "a.shmbuf").tree()) is Counter
