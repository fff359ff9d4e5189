"""`delta`, and whole trees through encode() and decode(). tests/lossless has the payloads."""

import copy
import pickle

import numpy as np
import pytest

import shmbuf


def weights(seed=0, shape=(200, 300)):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def stepped(array, every=50):
    result = array.copy(order="C")
    result.reshape(-1).view(np.uint32)[::every] += 1
    return result


def model(change=lambda array: array):
    tied = change(weights(1))
    return {
        "net": {"embed": tied, "layers": [change(weights(2)), change(weights(3))], "head": tied}
    }


def leaves(tree):
    return [tree["net"]["embed"], *tree["net"]["layers"], tree["net"]["head"]]


def same(first, second):
    return all(np.array_equal(a, b) for a, b in zip(leaves(first), leaves(second), strict=True))


LAYOUTS = {
    "contiguous": np.copy,
    "transposed": np.asfortranarray,
    "reversed": lambda array: array[::-1].copy()[::-1],
    "spaced": lambda array: array.repeat(2, 1)[:, ::2],
}


@pytest.mark.parametrize("new_layout", LAYOUTS)
@pytest.mark.parametrize("old_layout", LAYOUTS)
def test_a_delta_applies_in_place_with_any_strides(new_layout, old_layout):
    old, new = LAYOUTS[old_layout](weights()), LAYOUTS[new_layout](stepped(weights()))
    delta = shmbuf.encode(new, "delta", base=old)
    assert delta.codec == "delta"
    assert delta.nbytes < new.nbytes / 100
    assert np.array_equal(shmbuf.decode(delta, base=weights()), new)
    assert np.array_equal(shmbuf.decode(delta, base=old, dtype="float64"), new.astype(np.float64))
    assert shmbuf.decode(pickle.loads(pickle.dumps(delta)), base=old, out=old) is old
    with pytest.raises(ValueError, match="wrong base"):
        shmbuf.decode(delta, base=old, out=old)
    assert np.array_equal(old, new)


def test_the_output_may_overlap_the_base_in_any_way():
    memory = weights(shape=200_000)
    old, out = memory[:-10], memory[10:]
    new = stepped(old)
    shmbuf.decode(shmbuf.encode(new, "delta", base=old), base=old, out=out)
    assert np.array_equal(out, new)


def test_a_missing_or_unfit_base_is_named():
    old = weights()
    delta = shmbuf.encode(stepped(old), "delta", base=old)
    for call, text in [
        (lambda: shmbuf.encode(old, "delta"), "needs a base"),
        (lambda: shmbuf.encode({"a": old}, "delta"), "needs a base"),
        (lambda: shmbuf.Encoder("delta"), "needs a base"),
        (lambda: shmbuf.encode(old, "bf16", base=old), "takes no base"),
        (lambda: shmbuf.encode({"a": old}, "bf16", base={"a": old}), "takes no base"),
        (lambda: shmbuf.encode(old, "delta", base=old.T), r"shape \(300, 200\)"),
        (lambda: shmbuf.encode(old, "delta", base=delta), "base is encoded"),
        (lambda: shmbuf.decode(delta), "needs its base"),
        (lambda: shmbuf.accumulate([delta]), "needs its base"),
        (lambda: shmbuf.decode({"a": delta}, base={"b": old}), "'a'.* needs its base"),
        (lambda: shmbuf.decode(delta, base=old.view(np.int32)), "base is int32"),
    ]:
        with pytest.raises(ValueError, match=text):
            call()


def test_a_delta_that_gains_nothing_is_a_lossless_payload():
    for new in weights(1), np.zeros((200, 300), np.float32):
        delta = shmbuf.encode(new, "delta", base=weights(2))
        assert bytes(delta.payload) == bytes(shmbuf.encode(new, "lossless").payload)
        assert np.array_equal(shmbuf.decode(delta), new)


@pytest.mark.parametrize("spec", ["raw", "lossless", "bf16", "delta"])
def test_a_tree_keeps_its_nesting_values_and_ties(spec):
    base = model() if spec == "delta" else None
    tree = {**model(stepped), "step": 3, "ids": (np.arange(5), None), "note": b"bytes"}
    encoded = shmbuf.encode(tree, spec, base=base)
    assert encoded["net.embed"] is encoded["net.head"]
    back = shmbuf.decode(encoded, base=base).numpy()
    assert (back["step"], back["ids"][1], back["note"]) == (3, None, b"bytes")
    assert np.array_equal(back["ids"][0], np.arange(5))
    assert np.shares_memory(back["net"]["embed"], back["net"]["head"])
    for got, given in zip(leaves(back), leaves(tree), strict=True):
        assert np.allclose(got, given, rtol=2**-8 if spec == "bf16" else 0, atol=0)
        assert not np.shares_memory(got, given)


def test_decode_gives_a_tree_for_a_tree_and_casts_its_floats():
    tree = shmbuf.decode([shmbuf.encode(weights(), "lossless"), np.arange(3), 7], dtype="float64")
    assert [tree[0].dtype, tree[1].dtype, tree[2]] == ["float64", "int64", 7]
    assert np.array_equal(tree[0], weights())


def test_what_passes_through_is_a_copy():
    ids = shmbuf.asarray(np.arange(5))
    encoded = shmbuf.encode({"a": ids, "b": ids}, "bf16")
    ids.numpy()[:] = 0
    assert encoded["a"] is encoded["b"]
    assert np.array_equal(encoded["a"], np.arange(5))


@pytest.mark.parametrize("sender_ties", [True, False])
@pytest.mark.parametrize("receiver_ties", [True, False])
def test_a_tie_is_applied_once_on_either_side(sender_ties, receiver_ties):
    old, new = model(), model(stepped)
    for tree, tied in (new, sender_ties), (old, receiver_ties):
        if not tied:
            tree["net"]["head"] = tree["net"]["head"].copy()
    assert shmbuf.decode(shmbuf.encode(new, "delta", base=model()), base=old, out=old) is old
    assert same(old, new)


def test_two_values_for_one_memory_are_refused():
    old, new = model(), model(stepped)
    new["net"]["head"] = stepped(weights(1), 7)
    with pytest.raises(ValueError, match="shares memory"):
        shmbuf.decode(shmbuf.encode(new, "delta", base=old), base=old, out=old)
    assert same(old, model())


def test_views_of_one_array_are_each_applied_to_what_it_held_before():
    def views(array):
        return {"all": array, "rows": array[50:], "transposed": array.T, "column": array[:, 0]}

    old, new = weights(), stepped(weights())
    base = views(old)
    shmbuf.decode(shmbuf.encode(views(new), "delta", base=base), base=base, out=base)
    assert np.array_equal(old, new)
    with pytest.raises(ValueError, match="shares memory"):
        shmbuf.decode({"all": weights(), "column": new[:, 0]}, out=base)
    assert np.array_equal(old, new)


@pytest.mark.parametrize("fault", ["base", "delta", "lossless", "name", "shape", "read-only"])
def test_a_fault_in_the_last_tensor_leaves_the_whole_tree_alone(fault):
    old = {name: weights(seed) for seed, name in enumerate("abc")}
    encoded = dict(shmbuf.encode({name: stepped(old[name]) for name in old}, "delta", base=old))
    if fault == "base":
        old["c"][-1, -1] += 1
    elif fault == "name":
        encoded["d"] = weights()
    elif fault == "shape":
        encoded["c"] = weights().T
    elif fault == "read-only":
        old["c"].flags.writeable = False
    else:
        last = encoded["c"] if fault == "delta" else shmbuf.encode(weights(), fault)
        encoded["c"] = shmbuf.from_payload(bytes(last.payload)[:-4], fault, "float32", last.shape)
    before = copy.deepcopy(old)
    with pytest.raises((ValueError, OSError), match=r"'c'|'d'|read-only"):
        shmbuf.decode(encoded, base=old, out=old)
    assert all(np.array_equal(old[name], before[name]) for name in old)


def test_bases_are_matched_by_name_and_may_be_lacking():
    old = {"gone": weights(1), "kept": weights(2), "grown": weights(3), "cast": weights(4)}
    new = {
        "cast": weights(4).astype(np.float16),
        "added": weights(5),
        "grown": weights(3, (201, 300)),
        "kept": stepped(weights(2)),
    }
    encoded = shmbuf.encode(new, "delta", base=old)
    assert encoded["kept"].nbytes < 2000
    back = shmbuf.decode(encoded, base=old)
    assert list(back) == list(new)
    assert all(np.array_equal(back[name], new[name]) for name in new)


def test_an_encoder_keeps_one_residual_for_a_tie():
    encoder, tree = shmbuf.Encoder("int8"), model()
    total = 0
    for _ in range(3):
        encoded = encoder.encode(tree)
        assert encoded["net.embed"] is encoded["net.head"]
        total += shmbuf.decode(encoded).numpy()["net"]["head"]
    assert encoder.residual("net.head") is None
    assert np.allclose(total + encoder.residual("net.embed").numpy(), 3 * weights(1), atol=1e-5)


def test_a_name_with_a_residual_of_its_own_does_not_follow_a_tie():
    encoder, zeros = shmbuf.Encoder("int8"), np.zeros((200, 300), np.float32)
    first = shmbuf.decode(encoder.encode({"a": weights(1), "b": weights(2)}))
    second = shmbuf.decode(encoder.encode({"a": zeros, "b": zeros}))
    assert np.allclose(first["b"].numpy() + second["b"].numpy(), weights(2), atol=1e-3)


@pytest.mark.parametrize("key", ["state", 'a"\\\n'])
def test_a_tree_with_bytes_is_updated_in_place_step_after_step(tmp_path, key):
    blob = weights(4).tobytes()
    steps = [
        {"w": stepped(weights(), 50 + step), key: bytes([step]) + blob, "more": [blob[step:]]}
        for step in range(3)
    ]
    held = copy.deepcopy(steps[0])
    path = tmp_path / "step.shmbuf"
    shmbuf.save(path, steps[2], "delta", base=steps[1])
    deltas = shmbuf.encode(steps[1], "delta", base=steps[0]), shmbuf.load(path, decode=False)
    for new, delta in zip(steps[1:], deltas, strict=True):
        shmbuf.decode(delta, base=held, out=held)
        assert np.array_equal(held["w"], new["w"])
        assert delta["w"].nbytes < new["w"].nbytes / 10
        assert (delta.tree()[key], delta.tree()["more"]) == (new[key], new["more"])


def test_a_base_needs_only_one_name_of_a_tie():
    old, new = weights(), stepped(weights())
    for base in {"a": old, "b": old}, {"b": old}:
        delta = shmbuf.encode({"a": new, "b": new}, "delta", base=base)
        assert delta["a"].nbytes < new.nbytes / 10
        assert np.array_equal(shmbuf.decode(delta, base={"b": old})["a"], new)
