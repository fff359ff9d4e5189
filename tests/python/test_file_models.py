"""Whole models in files and the store: shards, selections, trees, ties and deltas."""

import json
import os
from collections import OrderedDict

import numpy as np
import pytest
from safetensors import safe_open
from safetensors.numpy import load_file, save_file

import shmbuf

INDEX = "model.safetensors.index.json"
PIECE = 1 << 20


def weights(seed=0):
    random = np.random.default_rng(seed)
    model = {f"layer.{i}": random.standard_normal((50, 20), np.float32) for i in range(5)}
    return model | {"ids": np.arange(9), "empty": np.zeros((0, 3), np.float32)}


def assert_same(got, want):
    assert sorted(got) == sorted(want)
    for name, array in want.items():
        value = np.asarray(got[name])
        assert value.dtype == array.dtype and np.array_equal(value, array), name


def write_index(folder, weight_map):
    (folder / INDEX).write_text(json.dumps({"metadata": {}, "weight_map": weight_map}, indent=2))


@pytest.fixture
def model(tmp_path):
    """Three shards as Hugging Face's cache has them: every file is a link to a blob."""
    folder, blobs = tmp_path / "snapshots/main", tmp_path / "blobs"
    folder.mkdir(parents=True)
    blobs.mkdir()
    tensors, weight_map = list(weights().items()), {}
    for number in range(3):
        file, shard = f"model-0000{number + 1}-of-00003.safetensors", dict(tensors[number::3])
        save_file(shard, blobs / str(number), {"format": "pt"})
        (folder / file).symlink_to(f"../../blobs/{number}")
        weight_map |= dict.fromkeys(shard, file)
    write_index(blobs, weight_map)
    (folder / INDEX).symlink_to(f"../../blobs/{INDEX}")
    (folder / "config.json").write_text('{"model_type": "gpt2"}')
    return folder


def shard_files(folder):
    return json.loads((folder / INDEX).read_text())["weight_map"]


@pytest.mark.parametrize("mmap", [False, True])
def test_a_folder_and_its_index_load_as_one_file(model, mmap, monkeypatch):
    monkeypatch.chdir(model)
    for path in [model, f"{model}/", model / INDEX, INDEX, "."]:
        loaded = shmbuf.load(path, mmap=mmap)
        assert_same(loaded, weights())
        assert json.loads(loaded.meta) == {"format": "pt"}
    assert shmbuf.describe(model).size == sum(p.stat().st_size for p in model.glob("model*"))


def test_a_folder_without_an_index_gives_its_one_file(tmp_path):
    with pytest.raises(IsADirectoryError, match=r"no model\.safetensors"):
        shmbuf.load(tmp_path)
    save_file({"x": np.ones(2)}, tmp_path / "adapter_model.safetensors")
    assert list(shmbuf.load(tmp_path)) == ["x"]
    save_file({"y": np.ones(2)}, tmp_path / "other.safetensors")
    with pytest.raises(IsADirectoryError, match=r"both adapter_model\.safetensors and other"):
        shmbuf.load(tmp_path)
    save_file(weights(), tmp_path / "model.safetensors")
    assert_same(shmbuf.load(tmp_path), weights())


def test_a_missing_shard_is_named_unless_it_is_not_needed(model):
    (model / "../../blobs/1").unlink()
    with pytest.raises(FileNotFoundError, match=r"model-00002-of-00003\.safetensors is missing"):
        shmbuf.load(model)
    assert_same(shmbuf.load(model, names=["layer.2"]), {"layer.2": weights()["layer.2"]})
    (model / INDEX).unlink()
    with pytest.raises(FileNotFoundError, match=f"but no {INDEX}"):
        shmbuf.load(model)


@pytest.mark.parametrize("file", ["../../blobs/0", "x/../../main/a", "{blobs}/0", ""])
def test_an_index_cannot_name_a_file_outside_its_folder(model, file):
    write_index(model, {"layer.0": file.format(blobs=model.parents[1] / "blobs")})
    with pytest.raises(ValueError, match="outside its folder"):
        shmbuf.load(model)


def test_an_index_that_disagrees_with_its_shards_is_refused(model):
    files = shard_files(model)
    for weight_map, cause in [
        (files | {"gone": files["ids"]}, "lacks the tensor 'gone'"),
        (files | {"ids": "config.json"}, "JSON"),
        (files | {"ids": INDEX}, "JSON"),
        (files | {"ids": "."}, "not a regular file"),
        (files | {"ids": 3}, "malformed"),
    ]:
        write_index(model, weight_map)
        with pytest.raises(ValueError, match=cause):
            shmbuf.load(model)
    with pytest.raises(ValueError, match="no weight_map"):
        shmbuf.load(model / "config.json")


def test_the_index_picks_among_copies_and_hides_no_tensor(tmp_path):
    save_file({"a": np.zeros(2), "x": np.zeros(1)}, tmp_path / "1")
    save_file({"a": np.ones(2), "unlisted": np.ones(3)}, tmp_path / "2")
    write_index(tmp_path, {"a": "2", "x": "1"})
    assert_same(shmbuf.load(tmp_path), {"a": np.ones(2), "x": np.zeros(1), "unlisted": np.ones(3)})
    assert list(shmbuf.load(tmp_path, names=["unlisted"])) == ["unlisted"]


def test_convert_writes_the_same_shards_again(model, tmp_path):
    stats = shmbuf.convert(model, tmp_path / "half", dtype="float16")
    assert shard_files(tmp_path / "half") == shard_files(model)
    assert stats.bytes_written == sum(p.stat().st_size for p in (tmp_path / "half").iterdir())
    for name, file in shard_files(tmp_path / "half").items():
        want = weights()[name].astype(np.int64 if name == "ids" else np.float16)
        assert np.array_equal(load_file(tmp_path / "half" / file)[name], want)


def test_saving_into_a_folder_replaces_its_model_and_nothing_else(model):
    blobs = {path: path.read_bytes() for path in (model / "../../blobs").iterdir()}
    for seed, (size, count) in enumerate([(8000, 4), (4000, 7), (None, 1), (12000, 3)]):
        shmbuf.save(model, weights(seed), shard_size=size)
        assert_same(shmbuf.load(model), weights(seed))
        assert len(list(model.glob("model*"))) == count and (model / "config.json").exists()
    assert all(path.read_bytes() == data for path, data in blobs.items())


def test_a_failed_save_of_shards_leaves_nothing(tmp_path):
    with pytest.raises(ValueError, match="complex128"):
        shmbuf.save(tmp_path / "new", weights() | {"z": np.ones(999, complex)}, shard_size=4000)
    with pytest.raises(ValueError, match="shards need a folder"):
        shmbuf.save(tmp_path / "x.safetensors", weights(), shard_size=4000)
    assert not list(tmp_path.iterdir())


def test_transformers_loads_the_shards_and_we_load_its(tmp_path):
    transformers = pytest.importorskip("transformers")
    config = transformers.GPT2Config(n_layer=2, n_head=2, n_embd=16, vocab_size=99, n_positions=8)
    original = transformers.GPT2LMHeadModel(config)
    original.save_pretrained(tmp_path / "theirs", max_shard_size="10KB")
    shmbuf.convert(tmp_path / "theirs", tmp_path / "ours", shard_size=7000)
    assert len(set(shard_files(tmp_path / "ours").values())) > 2
    config.save_pretrained(tmp_path / "ours")
    loaded = transformers.GPT2LMHeadModel.from_pretrained(tmp_path / "ours")
    assert_same(loaded.state_dict(), {k: v.numpy() for k, v in original.state_dict().items()})


@pytest.mark.parametrize("codec", [None, "lossless"])
def test_names_read_and_verify_only_those_tensors(tmp_path, codec):
    path = tmp_path / "m.shmbuf"
    shmbuf.save(path, weights(), codec)
    data = bytearray(path.read_bytes())
    data[1000] ^= 1
    path.write_bytes(data)
    with pytest.raises(ValueError, match=r"layer\.0.*damaged"):
        shmbuf.load(path, names=["layer.0"])
    assert list(shmbuf.load(path, names=iter(["empty", "layer.3"]))) == ["layer.3", "empty"]
    assert_same(shmbuf.load(path, names="layer.4"), {"layer.4": weights()["layer.4"]})
    assert not shmbuf.load(path, names=[])
    with pytest.raises(KeyError, match="no tensor 'layer'"):
        shmbuf.load(path, names=["layer"])


def test_a_selection_is_cast_as_it_would_be_in_the_whole(model, tmp_path):
    shmbuf.convert(model, tmp_path / "m.shmbuf")
    for path in [model, tmp_path / "m.shmbuf"]:
        assert shmbuf.load(path, names=["ids"], dtype="float16")["ids"].dtype == "int64"


def test_an_entry_can_have_a_models_id_as_its_name(store):
    names = ["org/model", "org", "org%2Fmodel", "org/model.shmbuf/x", "a/" * 119 + "bc"]
    for number, name in enumerate(names):
        shmbuf.put(name, {"x": np.array(number), "y": np.ones(1)})
    assert [entry.name for entry in shmbuf.store_entries()] == sorted(names)
    assert [path.is_file() for path in store.iterdir()] == [True] * len(names)
    for number, name in enumerate(names):
        assert_same(shmbuf.open(name, names=["x"]), {"x": np.array(number)})
        shmbuf.remove(name)
    assert not list(store.iterdir())


def checkpoint():
    tied = np.arange(PIECE + 6, dtype=np.float32).reshape(2, -1)
    model = OrderedDict(embedding=tied, bias=np.ones(3, np.float32), head=tied)
    return {"model": model, "state": {0: [np.arange(4), None]}, "step": 3, "note": ('é"', 0.5)}


def assert_is_checkpoint(message, tied):
    tree, want = message.numpy(), checkpoint()
    assert (tree["step"], tree["note"], tree["state"][0][1]) == (3, want["note"], None)
    assert isinstance(tree["model"], OrderedDict) and list(tree["model"]) == list(want["model"])
    assert_same(tree["model"], want["model"])
    assert np.shares_memory(tree["model"]["embedding"], tree["model"]["head"]) == tied


@pytest.mark.parametrize("codec", [None, "lossless", "zstd"])
def test_a_tree_and_its_tie_survive_a_frame_and_the_store(tmp_path, store, codec):
    shmbuf.save(tmp_path / "a.shmbuf", checkpoint(), codec)
    shmbuf.convert(tmp_path / "a.shmbuf", tmp_path / "b.shmbuf", "raw")
    shmbuf.put("entry", checkpoint(), codec)
    assert_is_checkpoint(shmbuf.load(tmp_path / "a.shmbuf"), tied=True)
    assert_is_checkpoint(shmbuf.load(tmp_path / "b.shmbuf"), tied=True)
    assert_is_checkpoint(shmbuf.open("entry"), tied=True)
    assert max(shmbuf.store_entries()[0].size, os.path.getsize(tmp_path / "b.shmbuf")) < 5 * PIECE
    head = shmbuf.open("entry", names=["model.head"])
    assert_same(head.numpy(), {"model.head": checkpoint()["model"]["head"]})


@pytest.mark.parametrize("target", ["m.safetensors", "one/", "m/" + INDEX])
@pytest.mark.parametrize("meta", [b"{}", b'{ "k":"v" }', b'{"shmbuf.structure":"x"}', b"\xff"])
def test_safetensors_keeps_a_tree_and_has_a_tie_under_each_name(tmp_path, target, meta):
    shmbuf.save(tmp_path / "a.shmbuf", checkpoint(), "lossless", meta=meta)
    size = PIECE if INDEX in target else None
    shmbuf.convert(tmp_path / "a.shmbuf", f"{tmp_path}/{target}", shard_size=size)
    assert_is_checkpoint(shmbuf.load(tmp_path / target), tied=False)
    assert shmbuf.load(tmp_path / target).meta == meta


def test_a_tree_survives_being_rewritten_by_safetensors(tmp_path):
    path = tmp_path / "m.safetensors"
    shmbuf.save(path, checkpoint())
    assert shmbuf.load(path).meta == b""
    with safe_open(path, "np") as file:
        metadata = file.metadata()
    others = dict.fromkeys("abcdefgh", "1")
    save_file(load_file(path), path, others | metadata)
    assert_is_checkpoint(shmbuf.load(path), tied=False)
    assert json.loads(shmbuf.load(path).meta) == others


@pytest.mark.parametrize("extension", ["npy", "bin"])
def test_a_format_of_one_array_refuses_a_tree(tmp_path, extension):
    with pytest.raises(ValueError, match="it is a tree"):
        shmbuf.save(tmp_path / f"x.{extension}", {"x": np.ones(2), "step": 3})
    shmbuf.save(tmp_path / f"x.{extension}", OrderedDict(x=np.ones(2)))
    shmbuf.save(tmp_path / "x.shmbuf", {"x": np.ones(3), "step": 3})
    shmbuf.convert(tmp_path / "x.shmbuf", tmp_path / f"x.{extension}", names=["x"])
    assert shmbuf.load(tmp_path / f"x.{extension}").tensor.tolist() == [1, 1, 1]


def test_a_saved_file_keeps_no_blocks_past_its_end(tmp_path):
    shmbuf.save(tmp_path / "m.shmbuf", {str(i): np.ones(PIECE, np.uint8) for i in range(17)})
    info = (tmp_path / "m.shmbuf").stat()
    assert info.st_blocks * 512 < info.st_size + 4 * PIECE


def test_a_cast_never_changes_the_bytes_in_a_tree(tmp_path):
    path, tree = tmp_path / "m.shmbuf", {"w": np.ones(2), "blob": b"ab\xff"}
    shmbuf.save(path, tree, dtype="float16")
    assert shmbuf.load(path, dtype="float32").numpy()["blob"] == tree["blob"]
    with pytest.raises(ValueError, match="the tree has bytes"):
        shmbuf.load(path, dtype="int32")


@pytest.fixture(scope="module")
def step():
    """A model before and after a step, in which one tensor comes, one goes and one grows."""
    random = np.random.default_rng(1)
    large = random.standard_normal((2, PIECE + 77), np.float32)
    changed = np.where(random.random(large.shape) < 0.01, np.float32(1), large)
    old = {"w": large, "tie": large, "grows": np.arange(5), "goes": np.ones(2), "e": np.ones(0)}
    new = {
        "w": changed,
        "tie": changed,
        "grows": np.arange(7),
        "comes": np.ones(3),
        "e": np.ones(0),
    }
    return old, new


def test_a_delta_is_small_exact_and_leaves_its_base_alone(tmp_path, step):
    old, new = step
    path = tmp_path / "d.shmbuf"
    shmbuf.save(path, new, codec="delta", base=old)
    assert path.stat().st_size < new["w"].nbytes / 20
    strided = old | {"w": np.asfortranarray(old["w"])}
    for base in [old, strided, {"tie": old["w"]}, shmbuf.encode(old, "lossless")]:
        loaded = shmbuf.load(path, base=base).numpy()
        assert_same(loaded, new)
        assert np.shares_memory(loaded["w"], loaded["tie"])
    assert_same(shmbuf.load(path, base=old, names=["tie"]), {"tie": new["w"]})
    assert_same(shmbuf.load(path, names=["comes"]), {"comes": new["comes"]})
    half = shmbuf.load(path, base=old, dtype="float16")["w"]
    assert np.array_equal(half, new["w"].astype(np.float16))
    in_place = old["w"].copy()
    shmbuf.decode(shmbuf.load(path, decode=False)["w"], base=in_place, out=in_place)
    assert np.array_equal(in_place, new["w"]) and not np.array_equal(old["w"], new["w"])


def test_a_wrong_base_is_refused_before_a_stream_gets_a_byte(tmp_path, step):
    old, new = step
    path, off_by_one = tmp_path / "d.shmbuf", old["w"].copy()
    off_by_one[-1, -1] += 1
    shmbuf.save(path, new, codec="delta", base=old)
    for base in [{"w": off_by_one}, {"w": old["w"].T}, {"w": old["w"].view(np.int32)}, {}, None]:
        with pytest.raises(ValueError, match=r"tensor 'w'.* base"):
            shmbuf.load(path, base=base)
        with pytest.raises(ValueError, match=r"tensor 'w'.* base"):
            shmbuf.convert(path, tmp_path / "out.safetensors", base=base)
    assert list(tmp_path.iterdir()) == [path]
    reading, writing = os.pipe()
    with pytest.raises(ValueError, match="wrong base"):
        shmbuf.convert(path, writing, base={"w": off_by_one}, timeout=5)
    os.close(writing)
    with open(reading, "rb") as pipe:
        assert pipe.read() == b""


def test_delta_and_base_go_together_when_saving(tmp_path):
    with pytest.raises(ValueError, match="needs a base"):
        shmbuf.save(tmp_path / "d.shmbuf", weights(), "delta")
    with pytest.raises(ValueError, match="is for the codec delta"):
        shmbuf.save(tmp_path / "d.shmbuf", weights(), base=weights())


@pytest.mark.parametrize("dtype", ["<f4", ">f4", ">c8", ">i2"])
@pytest.mark.parametrize("shape", [(3, 5), (70, 1, 1300), (0, 4)])
@pytest.mark.parametrize("order", "CF")
def test_npy_files_keep_their_order_as_with_numpy(tmp_path, dtype, shape, order):
    array = np.arange(np.prod(shape)).astype(dtype).reshape(shape, order=order)
    shmbuf.save(tmp_path / "ours.npy", array)
    np.save(tmp_path / "theirs.npy", array)
    loaded = [shmbuf.load(tmp_path / "theirs.npy", mmap=mmap)["tensor"] for mmap in [False, True]]
    for got in [np.load(tmp_path / "ours.npy"), *map(np.asarray, loaded)]:
        assert np.array_equal(got, array) and got.flags[order] and got.dtype.isnative
