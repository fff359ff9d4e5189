"""The calls for codecs, encoders and accumulate. The codecs themselves are tested in C."""

import pickle

import numpy as np
import pytest

import shmbuf

SPECS = [
    {"threshold": "threshold:0.5", "bitmap": "bitmap:0.5", "flexible": "flexible:0.5"}.get(
        codec.name, codec.name
    )
    for codec in shmbuf.codecs()
    if codec.name != "delta"
]


def noise(seed=0, shape=(50, 200)):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


@pytest.mark.parametrize("spec", SPECS)
def test_what_is_decoded_plus_the_residual_is_the_input(spec):
    x, residual = noise().T, np.zeros((200, 50), np.float32)
    encoded = shmbuf.encode(x, spec, residual=residual)
    decoded = shmbuf.decode(encoded).numpy()
    assert np.array_equal(x, noise().T)
    assert np.allclose(decoded + residual, x, atol=1e-6)
    rebuilt = shmbuf.from_payload(bytes(encoded.payload), encoded.codec, encoded.dtype, x.shape)
    assert np.array_equal(shmbuf.accumulate([rebuilt, x]), decoded + x)


def test_the_count_sent_is_reported_and_can_be_limited():
    x = noise()
    assert shmbuf.encode(x, "threshold:2").sent == (abs(x) >= 2).sum()
    assert np.count_nonzero(shmbuf.decode(shmbuf.encode(x, "threshold:2", limit=5))) == 5


def test_decode_and_cast_write_into_out():
    out = np.zeros(4, np.int8)
    assert shmbuf.cast(np.array([0.5, 1.5, 300, np.nan]), "int8", out=out) is out
    assert out.tolist() == [0, 2, 127, 0]
    assert shmbuf.decode(shmbuf.encode(np.ones(4), "fp16"), dtype=int).dtype == "int64"
    with pytest.raises(ValueError, match="int8"):
        shmbuf.cast(out, "float32", out=out)
    with pytest.raises(ValueError, match="shape"):
        shmbuf.decode(np.ones(5), out)


def test_a_bad_payload_is_an_error():
    payload = bytes(shmbuf.encode(noise(), "lossless").payload)
    with pytest.raises(shmbuf.FormatError):
        shmbuf.decode(shmbuf.from_payload(payload[:-9], "lossless", "float32", (50, 200)))
    for codec in ("raw", "rot13", "adaptive"):
        with pytest.raises(ValueError):
            shmbuf.decode(shmbuf.from_payload(payload, codec, "float32", (50, 200)))


def test_accumulate_takes_its_options():
    inputs = [np.full(3, i, np.float32) for i in range(20)]
    assert shmbuf.accumulate(iter(inputs)).tolist() == [190] * 3
    assert shmbuf.accumulate(inputs, op="mean", scale=2, dtype="float16").tolist() == [19] * 3
    assert shmbuf.accumulate(inputs, op="mean", mean_of=10).tolist() == [19] * 3
    out = np.ones(3)
    assert shmbuf.accumulate(inputs[:3], out, add=True) is out
    assert out.tolist() == [4] * 3
    shmbuf.accumulate(inputs, inputs[0], "mean", write_back=True)
    assert np.array_equal(inputs, np.full((20, 3), 9.5))


@pytest.mark.parametrize(
    ("inputs", "options", "text"),
    [
        ([], {}, "input"),
        ([np.ones(3), np.ones(4)], {}, "shape"),
        ([np.ones(3)], {"op": "max"}, "'sum' or 'mean'"),
        ([np.broadcast_to(1.0, 3)], {"write_back": True}, "read-only"),
    ],
)
def test_accumulate_refuses_before_it_writes(inputs, options, text):
    out = np.zeros(3)
    with pytest.raises(ValueError, match=text):
        shmbuf.accumulate(inputs, out, **options)
    assert not out.any()


def test_an_encoder_keeps_a_residual_for_each_name():
    encoder, steps = shmbuf.Encoder("threshold:1"), shmbuf.zeros(2, "int64")
    tensors = {"a": np.full(2, 0.75), "b": np.full(3, -0.25), "steps": steps}
    assert encoder.residual("a") is encoder.state("a") is None
    encoder.encode(tensors)
    message = encoder.encode(tensors)
    assert (message["a"].tolist(), message["b"].tolist()) == ([1, 1], [0, 0, 0])
    assert message["steps"].address != steps.address
    assert encoder.residual("b").tolist() == [-0.5] * 3
    encoder.residual("a")[:] = 0
    assert encoder.encode(tensors["a"], "a").sent == 0
    assert encoder.state("a").steps == 3
    encoder.reset()
    assert encoder.state_dict() == {}


def test_a_saved_encoder_goes_on_as_the_original_does(tmp_path):
    encoder = shmbuf.Encoder("adaptive", clip=5, clip_every=2)
    for seed in range(3):
        encoder.encode(noise(seed))
    shmbuf.save(tmp_path / "state.safetensors", encoder.state_dict())
    loaded = shmbuf.Encoder("adaptive", clip=5, clip_every=2)
    loaded.load_state_dict(shmbuf.load(tmp_path / "state.safetensors"))
    with pytest.raises(ValueError, match="other"):
        loaded.load_state_dict({"other": np.ones(2)})
    encoders = [encoder, loaded, pickle.loads(pickle.dumps(encoder))]
    for seed in range(3, 6):
        assert len({bytes(each.encode(noise(seed)).payload) for each in encoders}) == 1


@pytest.mark.parametrize("spec", ["threshold:1", "bitmap:1"])
def test_nd4j_messages_go_out_and_come_back(spec):
    encoded = shmbuf.encode(noise(), spec)
    words = shmbuf.nd4j_export(encoded)
    assert words.dtype == "int32"
    assert shmbuf.nd4j_import(bytes(words), shape=(50, 200)).tolist() == encoded.tolist()
    with pytest.raises(ValueError, match="10000 elements"):
        shmbuf.nd4j_import(words, shape=3)


def test_a_forked_child_cannot_change_its_parents_residual(run_python):
    run_python("""
        import array, os, shmbuf
        encoder, x = shmbuf.Encoder("threshold:1"), array.array("f", [0.25])
        encoder.encode(x)
        if not os.fork():
            try:
                encoder.encode(x)
            except ValueError:
                encoder.reset()
                os._exit(encoder.encode(x).sent)
            os._exit(1)
        assert os.wait()[1] == 0
        assert encoder.residual().item() == 0.25
    """)


def test_an_encoder_knows_a_name_that_is_not_utf8():
    encoder, name = shmbuf.Encoder("threshold:1"), "\udcff"
    encoder.encode({name: np.full(2, 1.5, np.float32)})
    assert (encoder.residual(name).tolist(), encoder.state(name).sent) == ([0.5, 0.5], 2)


def test_an_integer_sum_that_does_not_fit_is_an_overflow_error():
    inputs = [np.full(3, 200, "uint8")] * 2
    with pytest.raises(OverflowError, match="uint8"):
        shmbuf.accumulate(inputs)
    assert shmbuf.accumulate(inputs, dtype="int32").tolist() == [400] * 3
