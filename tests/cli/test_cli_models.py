"""Shards, trees, ties and deltas through the command."""

import os
import signal
import subprocess
from pathlib import Path

import numpy as np
import pytest

import shmbuf

OLD = np.random.default_rng(0).standard_normal((300, 200), np.float32)
NEW = np.where(np.arange(200) == 7, np.float32(1), OLD)


def tree(weight):
    return {"model": {"embedding": weight, "ids": np.arange(3), "head": weight}, "step": 3}


def assert_holds(path, weight, tied=True):
    got = shmbuf.load(path).numpy()
    model = got["model"]
    assert got["step"] == 3 and np.array_equal(model["head"], weight)
    assert np.shares_memory(model["head"], model["embedding"]) == tied


@pytest.fixture
def cli(cli):
    shmbuf.save("old.shmbuf", tree(OLD))
    shmbuf.save("new.shmbuf", tree(NEW))
    return cli


def test_a_folder_of_shards_works_wherever_a_file_does(cli, name):
    cli("convert", "new.shmbuf", "model", "--shard-size", "0.24MB")
    assert len(list(Path("model").iterdir())) == 4
    assert len(cli.json("inspect", "model", "--stats")["tensors"]) == 3
    cli("put", "org/model", "model")
    assert [entry["name"] for entry in cli.json("ls")["entries"]].count("org/model") == 1
    assert cli.json("inspect", "org/model")["name"] == "org/model"
    cli("get", "org/model", "-o", "again/")
    receiver = cli.start("recv", name, "--count", 1, "-o", "received/")
    cli("send", name, "model/model.safetensors.index.json")
    cli.succeeds(receiver)
    for folder in ["again", "received"]:
        assert_holds(folder, NEW, tied=False)
    assert "will not overwrite" in cli.error(
        "convert", "model", "again/model.safetensors", "--tensor", "model.ids"
    )
    Path("model/model-00002-of-00003.safetensors").unlink()
    assert "model-00002-of-00003.safetensors is missing" in cli.error("inspect", "model")


def test_tensor_takes_only_those_named(cli):
    cli("convert", "new.shmbuf", "head.npy", "--tensor", "model.head")
    assert np.array_equal(np.load("head.npy"), NEW)
    cli("put", "two", "new.shmbuf", "--tensor", "model.head", "--tensor", "model.embedding")
    rows = cli.json("inspect", "two", "--stats")["tensors"]
    assert [row.get("tied_to") for row in rows] == [None, "model.embedding"]
    assert rows[1]["max"] == rows[0]["max"] and rows[1]["bytes"] == 0
    assert cli("inspect", "two").count("model.embedding") == 2
    assert "no tensor 'model.ids'" in cli.error("get", "two", "--tensor", "model.ids", "-o", "-")


@pytest.mark.parametrize(
    ("options", "want"), [([], NEW), (["--reduce", "sum"], NEW + NEW)], ids=["plain", "sum"]
)
def test_a_tree_and_its_tie_pass_through_send_and_recv(cli, name, options, want):
    files = ["new.shmbuf"] * (2 if options else 1)
    receiver = cli.start("recv", name, "--count", len(files), "-o", "out.shmbuf", *options)
    cli("send", name, *files, "--codec", "lossless")
    cli.succeeds(receiver)
    assert_holds("out.shmbuf", want)


def test_a_sum_is_tied_only_if_every_message_was(cli, name):
    untied = tree(NEW)
    untied["model"]["head"] = OLD
    shmbuf.save("untied.shmbuf", untied)
    receiver = cli.start("recv", name, "--count", 2, "--reduce", "sum", "-o", "out.shmbuf")
    cli("send", name, "new.shmbuf", "untied.shmbuf")
    cli.succeeds(receiver)
    assert_holds("out.shmbuf", NEW + OLD, tied=False)


def reduce_trees(cli, name, *trees):
    files = [f"term{i}.shmbuf" for i in range(len(trees))]
    for file, term in zip(files, trees, strict=True):
        shmbuf.save(file, term)
    receiver = cli.start("recv", name, "--count", len(files), "--reduce", "sum", "-o", "sum.shmbuf")
    cli.start("send", name, *files).communicate(timeout=60)
    return receiver.communicate(timeout=60)[1].decode()


def test_a_sum_keeps_the_values_that_its_trees_agree_on_in_any_order(cli, name):
    first = {"w": [NEW], "info": {"step": 3, 'a,"]': (None, 0.5, b"id")}}
    other = {"info": {'a,"]': [None, 0.5, b"id"], "step": 3}, "w": [OLD]}
    assert not reduce_trees(cli, name, first, other)
    total = shmbuf.load("sum.shmbuf").numpy()
    assert total["info"] == first["info"]
    assert np.array_equal(total["w"][0], NEW + OLD)


@pytest.mark.parametrize(
    ("first", "other", "text"),
    [
        ({"id": b"ab"}, {"id": b"ab"}, '"id" holds bytes'),
        ({"a": [bytes(5000)]}, {"a": [bytes(5000)]}, '"a.0" holds bytes'),
        ({"a": [b"ab"]}, {"a": [b"ac"]}, 'tree["a"][0] is {"bytes":"6163"}, but'),
        ({"a": {7: 0.5}}, {"a": {7: 1.5}}, 'message 2: tree["a"][7] is 1.5, but 0.5 in the first'),
        ({"a": "x"}, {"a": "x", "b": 1}, 'tree["b"] is there, but missing in the first'),
        ({"a": [1, 2]}, {"a": [1]}, 'tree["a"][1] is missing, but there in the first'),
        ({"a": [1]}, {"a": {0: 1}}, 'tree["a"] is a dict, but a sequence in the first'),
        ({}, {"step": 3}, "it has nesting or other values, but the first has only named arrays"),
    ],
)
def test_a_sum_refuses_bytes_and_values_that_differ(cli, name, first, other, text):
    assert text in reduce_trees(cli, name, {"w": NEW} | first, {"w": NEW} | other)
    assert not Path("sum.shmbuf").exists()


def test_a_delta_goes_through_a_file_and_a_pipe(cli):
    delta = ["--codec", "delta", "--base", "old.shmbuf"]
    cli("convert", "new.shmbuf", "step.shmbuf", *delta)
    assert Path("step.shmbuf").stat().st_size < NEW.nbytes / 20
    assert "needs its base" in cli.error("convert", "step.shmbuf", "x.safetensors")
    assert "wrong base" in cli.error("convert", "step.shmbuf", "x.shmbuf", "--base", "new.shmbuf")
    assert "needs --base" in cli.error("convert", "new.shmbuf", "x.shmbuf", *delta[:2], status=2)
    assert "as its base" in cli.error("convert", "new.shmbuf", "old.shmbuf", *delta)
    assert not list(Path().glob("x.*"))

    data = cli.succeeds(cli.start("convert", "new.shmbuf", "-", *delta))
    cli.succeeds(
        cli.start("convert", "-", "x.safetensors", *delta[2:], stdin=subprocess.PIPE), data
    )
    assert_holds("x.safetensors", NEW, tied=False)
    cli("convert", "step.shmbuf", "old.shmbuf", *delta[2:])
    assert_holds("old.shmbuf", NEW)


def test_sending_deltas_waits_at_the_budget(cli, name):
    noise = np.random.default_rng(1).integers(0, 256, 3 << 20, np.uint8)
    np.save("noise.npy", noise)
    receiver = cli.listen(name, "--senders", 1, "--numbered", "-o", "x.npy")
    cli.stop(receiver.pid)
    delta = ["--codec", "delta", "--base", "old.shmbuf"]
    sender = cli.start("send", name, *["noise.npy"] * 6, *delta, env={"SHMBUF_BUDGET": "16M"})
    cli.until(lambda: cli.json("ls", "--pid", sender.pid)["totals"]["live"] >= noise.size)
    os.kill(receiver.pid, signal.SIGCONT)
    cli.succeeds(sender)
    cli.succeeds(receiver)
    assert np.array_equal(np.load("x.5.npy"), noise)


def test_a_delta_goes_through_a_channel(cli, name):
    delta = ["--codec", "delta", "--base", "old.shmbuf"]
    receiver = cli.start("recv", name, "--count", 1, "-o", "step.shmbuf")
    cli("send", name, "new.shmbuf", *delta)
    cli.succeeds(receiver)
    assert Path("step.shmbuf").stat().st_size < NEW.nbytes / 20
    receiver = cli.start("recv", name, "--count", 1, "-o", "out.shmbuf", *delta[2:])
    cli("send", name, "step.shmbuf")
    cli.succeeds(receiver)
    assert_holds("out.shmbuf", NEW)
    receiver = cli.start("recv", name, "--count", 1, "-o", "x.shmbuf", "--base", "new.shmbuf")
    sender = cli.start("send", name, "step.shmbuf")
    assert "wrong base" in cli.fails(receiver) and not Path("x.shmbuf").exists()
    sender.wait(60)
