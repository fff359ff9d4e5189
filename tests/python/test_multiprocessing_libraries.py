"""joblib, scikit-learn and Gymnasium on shmbuf's pools and pipes; CPython's and joblib's tests."""

import importlib.util
import os
import subprocess
import sys
from concurrent.futures.process import BrokenProcessPool
from pathlib import Path

import numpy as np
import pytest
import shmbuf.multiprocessing
from pool_tasks import MIB, die, fill, is_shared

import shmbuf


@pytest.fixture
def joblib():
    module = pytest.importorskip("joblib")
    importlib.import_module("shmbuf.joblib")
    with module.parallel_config("shmbuf", n_jobs=2, inner_max_num_threads=1):
        yield module


def test_joblib_takes_lambdas_and_passes_arrays_in_shared_memory(joblib):
    class Local:
        def scale(self, array):
            array *= 2
            return array, lambda: 3

    array = np.ones(MIB)
    results = joblib.Parallel()(joblib.delayed(Local().scale)(array) for _ in range(6))
    assert {(each.sum(), is_shared(each), call()) for each, call in results} == {(2 * MIB, True, 3)}
    assert array.sum() == MIB
    assert joblib.Parallel()([joblib.delayed(lambda: os.environ["OMP_NUM_THREADS"])()]) == ["1"]


def test_joblibs_workers_fill_a_tensor_or_a_mapped_file(joblib, tmp_path):
    for out in (shmbuf.zeros((4,), "int64"), np.memmap(tmp_path / "out", "int64", "w+", shape=4)):
        joblib.Parallel()(joblib.delayed(fill)(out[1:], index, index + 1) for index in range(3))
        assert out.tolist() == [0, 1, 2, 3]


def test_joblib_goes_on_after_a_worker_is_killed(joblib):
    with pytest.raises(BrokenProcessPool, match="killed by SIGKILL"):
        joblib.Parallel()([joblib.delayed(die)()])
    assert joblib.Parallel()(joblib.delayed(abs)(-number) for number in range(3)) == [0, 1, 2]


@pytest.mark.slow
def test_a_grid_search_finds_what_it_does_in_one_process(joblib):
    pytest.importorskip("sklearn")
    from sklearn.linear_model import Ridge
    from sklearn.model_selection import GridSearchCV

    rng = np.random.default_rng(0)
    x = rng.random((2000, 20))
    y = x @ rng.random(20) + rng.random(2000)
    scores = [
        GridSearchCV(Ridge(), {"alpha": [0.1, 10, 1000]}, n_jobs=n).fit(x, y).cv_results_
        for n in (2, 1)
    ]
    assert np.allclose(*(each["mean_test_score"] for each in scores))


@pytest.mark.parametrize("shared_memory", [False, True])
def test_gymnasiums_vector_steps_as_it_does_in_one_process(shared_memory, monkeypatch):
    gym = pytest.importorskip("gymnasium")
    monkeypatch.setattr(gym.vector.async_vector_env, "multiprocessing", shmbuf.multiprocessing)

    def make():
        space = gym.spaces.Box(-np.inf, np.inf, (4, 10_000), "float32")
        widen = lambda state: np.repeat(state[:, None], 10_000, 1)  # noqa: E731
        return gym.wrappers.TransformObservation(gym.make("CartPole-v1"), widen, space)

    ours = gym.vector.AsyncVectorEnv([make] * 2, shared_memory=shared_memory, context="fork")
    plain = gym.vector.SyncVectorEnv([make] * 2)
    assert type(ours.parent_pipes[0]) is shmbuf.multiprocessing.connection.Connection
    assert np.array_equal(ours.reset(seed=1)[0], plain.reset(seed=1)[0])
    for step in range(40):
        actions = np.array([step % 2, 1])
        for got, want in zip(ours.step(actions)[:4], plain.step(actions)[:4], strict=True):
            assert np.array_equal(got, want)
    ours.close()


@pytest.mark.slow
@pytest.mark.timeout(1800)
@pytest.mark.parametrize(
    ("module", "arguments"),
    [
        ("test._test_multiprocessing", "multiprocessing fork"),
        ("test._test_multiprocessing", "multiprocessing spawn"),
        ("test._test_multiprocessing", "multiprocessing forkserver"),
        ("test.test_concurrent_futures", "futures"),
        ("joblib.test", "joblib"),
    ],
)
def test_the_tests_of_the_standard_classes_pass(module, arguments, tmp_path):
    if not all(map(importlib.util.find_spec, (module.partition(".")[0], module))):
        pytest.skip(f"{module} is not installed")
    command = [sys.executable, Path(__file__).with_name("upstream_cases.py"), *arguments.split()]
    subprocess.run(command, cwd=tmp_path, check=True)
