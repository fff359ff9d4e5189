"""Search the model of a group's protocol with Spin, as tests/faults does those of a link."""

import importlib.util
import shutil

import pytest

pytestmark = pytest.mark.skipif(not shutil.which("spin"), reason="needs spin")


@pytest.fixture
def searches(root, tmp_path_factory):
    """The tests of a link's models, with this folder's model beside those."""
    spec = importlib.util.spec_from_file_location("searches", root / "tests/faults/test_models.py")
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    module.MODELS = tmp_path_factory.mktemp("models")
    for area in "faults", "group":
        shutil.copytree(root / "tests" / area / "models", module.MODELS, dirs_exist_ok=True)
    return module


def test_the_protocol_holds_and_each_flaw_is_caught(searches, tmp_path):
    searches.test_the_protocol_holds_and_each_flaw_is_caught("phases", tmp_path)


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_the_protocol_holds_over_longer_runs(searches, tmp_path):
    searches.test_the_protocol_holds_over_longer_runs("phases", tmp_path)
