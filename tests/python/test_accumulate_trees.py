"""accumulate() of whole trees, and the layout of new results."""

import numpy as np
import pytest

import shmbuf


def tree(value, step=3):
    return {"layers": [np.full(3, value, "f4"), (np.full(2, value, "i8"),)], "step": step}


def test_a_tree_comes_back_with_its_nesting():
    reordered = dict(reversed(tree(4).items()))
    mean = shmbuf.accumulate([tree(2), reordered], op="mean")
    assert list(mean) == ["layers", "step"]
    assert mean["step"] == 3
    assert mean["layers"][0].tolist() == [3.0] * 3
    assert type(mean["layers"][1]) is tuple
    assert mean["layers"][1][0].tolist() == [3] * 2


def test_encoded_messages_add_into_a_tree():
    total = tree(1)
    assert shmbuf.accumulate([shmbuf.encode(tree(7), "int4")] * 2, total, add=True) is total
    assert total["layers"][0].tolist() == [15.0] * 3
    assert isinstance(shmbuf.accumulate([shmbuf.encode(tree(7), "int4")]), shmbuf.Message)


def test_a_mean_is_written_back_to_each_tree():
    trees = [tree(2), tree(4)]
    shmbuf.accumulate(trees, op="mean", write_back=True)
    assert [each["layers"][0][0] for each in trees] == [3, 3]


def test_a_tied_model_gets_each_step_once():
    torch = pytest.importorskip("torch")
    model = torch.nn.Sequential(
        torch.nn.Linear(2, 2), torch.nn.Linear(2, 2), torch.nn.BatchNorm1d(2)
    )
    model[1].weight = model[0].weight
    before = {name: x.clone() for name, x in model.state_dict().items()}
    shmbuf.accumulate([before, model.state_dict()], model.state_dict(), add=True)
    for name, x in model.state_dict().items():
        assert torch.equal(x, before[name] + before[name] + before[name])
    total = shmbuf.accumulate([model.state_dict()] * 2)
    assert total["0.weight"] is total["1.weight"]


@pytest.mark.parametrize(
    ("other", "error", "text"),
    [
        (tree(1, step=4), ValueError, r'input 1: tree\["step"\] is 4, but 3 in the first'),
        ({"layers": tree(1)["layers"]}, ValueError, r'tree\["step"\] is missing, but there'),
        (
            {**tree(1), "layers": [np.ones(3, "f4")]},
            ValueError,
            r'tree\["layers"\]\[1\] is missing',
        ),
        ({**tree(1), "step": np.ones(1)}, ValueError, r'tree\["step"\] is an array, but 3'),
        (
            {**tree(1), "layers": [np.ones(3, "f4"), (np.ones(5, "i8"),)]},
            ValueError,
            r"layers\.1\.0",
        ),
        (tree(2**63 - 1), OverflowError, r"layers\.1\.0"),
        (tree(1, step=b"ab"), ValueError, '"step" holds bytes'),
        (np.ones(3, "f4"), ValueError, "only named arrays, but the first has nesting"),
    ],
)
def test_trees_that_cannot_be_added_name_the_path_and_change_nothing(other, error, text):
    total = tree(1)
    with pytest.raises(error, match=text):
        shmbuf.accumulate([tree(1), other], total, add=True)
    assert total["layers"][0].tolist() == [1.0] * 3
    assert total["layers"][1][0].tolist() == [1] * 2


def test_one_tree_is_not_a_list_of_inputs():
    with pytest.raises(TypeError, match=r"pass \[tree\]"):
        shmbuf.accumulate(tree(1))


def test_a_new_result_has_the_layout_of_its_input():
    x = np.arange(24, dtype="f4").reshape(2, 4, 3).transpose(0, 2, 1)
    for got, want in [
        (shmbuf.cast(x, "int32"), x.astype("i4")),
        (shmbuf.accumulate([x, x]), x + x),
    ]:
        assert np.from_dlpack(got).strides == want.strides
        assert np.array_equal(np.from_dlpack(got), want)
