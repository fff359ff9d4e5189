import json
import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import pytest

PROGRAM = Path(__file__).with_name("ddp_cases.py")
CASES = re.findall(r"^def case_(\w+)", PROGRAM.read_text(), re.MULTILINE)


@pytest.fixture(scope="module")
def run_case():
    """One process imports PyTorch for all the cases."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, PROGRAM], **pipes) as server:

        def run(case):
            print(case, file=server.stdin, flush=True)
            return json.loads(server.stdout.readline())

        yield run


@pytest.mark.parametrize("case", CASES)
def test_hook(run_case, case):
    result = run_case(case)
    assert not result["errors"], result["errors"]
    assert result["statuses"] == [0, signal.SIGKILL if "death" in case else 0, 0]


def test_a_bad_codec_is_refused_at_once():
    from shmbuf.torch import HookState

    with pytest.raises(ValueError, match="int9"):
        HookState(codec="int9")


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_digits_are_learnt_as_well_on_two_machines(root):
    pytest.importorskip("sklearn")
    if subprocess.run(["unshare", "-Urn", "true"], capture_output=True).returncode:
        pytest.skip("this user cannot make network namespaces")
    command = ["./two_machines.sh", "train_digits.py", "raw", "int8", "adaptive"]
    environment = os.environ | {"PYTHON": sys.executable}
    output = subprocess.check_output(command, cwd=root / "examples", env=environment, text=True)
    assert "machines [[0, 1], [2, 3]]" in output
    rows = re.findall(r"^(\w+) +accuracy (\S+)%  weights off by (\S+)", output, re.MULTILINE)
    accuracy = {codec: float(percent) for codec, percent, _ in rows}
    assert accuracy["plain"] > 96
    assert rows[1][0] == "raw" and float(rows[1][2]) < 1e-4
    assert min(accuracy["int8"], accuracy["adaptive"]) >= accuracy["plain"] - 1
