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
# In these the hook itself makes calls on DDP's process group, beyond the one that connects.
QUICK = re.compile("subgroup|own_group|no_rank_used|join")
RUNS = [(case, "gloo") for case in CASES] + [
    pytest.param(case, "shmbuf", marks=[] if QUICK.search(case) else [pytest.mark.slow])
    for case in CASES
]


@pytest.fixture(scope="module")
def run_case():
    """One process imports PyTorch for all the cases."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, PROGRAM], **pipes) as server:

        def run(case, backend):
            print(case, backend, file=server.stdin, flush=True)
            return json.loads(server.stdout.readline())

        yield run


@pytest.mark.parametrize(("case", "backend"), RUNS)
def test_hook(run_case, case, backend):
    result = run_case(case, backend)
    assert not result["errors"], result["errors"]
    assert result["statuses"] == [0, signal.SIGKILL if "death" in case else 0, 0]


def test_a_bad_codec_is_refused_at_once():
    from shmbuf.torch import HookState

    with pytest.raises(ValueError, match="int9"):
        HookState(codec="int9")


def need_namespaces():
    pytest.importorskip("sklearn")
    if subprocess.run(["unshare", "-Urn", "true"], capture_output=True).returncode:
        pytest.skip("this user cannot make network namespaces")


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_digits_are_learnt_as_well_on_two_machines(root):
    need_namespaces()
    command = ["./two_machines.sh", "train_digits.py", "int4"]
    environment = os.environ | {"PYTHON": sys.executable}
    output = subprocess.check_output(command, cwd=root / "examples", env=environment, text=True)
    assert "machines [[0, 1], [2, 3]]" in output
    plain, int4 = map(float, re.findall(r"loss (\S+)", output))
    assert plain < 1
    assert int4 <= 1.01 * plain


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_int4_sends_a_seventh_of_the_bytes_on_2_4_and_8_machines(root):
    need_namespaces()
    bench = root / "tools/bench"
    command = [sys.executable, bench / "distributed/bench_ddp.py", "ddp/bytes", "--json"]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(bench), *sys.path])}
    rows = map(json.loads, subprocess.check_output(command, env=environment).splitlines())
    assert [row["against_amount"] > 7 * row["amount"] for row in rows] == [True] * 3
