"""Search each Spin model under tests/: as it is, and with each of its flaws."""

import re
import shutil
import subprocess
from pathlib import Path

import pytest

TESTS = Path(__file__).parent
STORE_BUFFERS = TESTS / "faults/models/memory.pml"  # no model itself; others include it
MODELS = sorted(set(TESTS.glob("*/models/*.pml")) - {STORE_BUFFERS})

pytestmark = [
    pytest.mark.skipif(not shutil.which("spin"), reason="needs spin"),
    pytest.mark.parametrize("model", MODELS, ids=lambda path: f"{path.parts[-3]}-{path.stem}"),
]


def build_verifier(model: Path, folder: Path, *, thorough: bool) -> None:
    shutil.copy(STORE_BUFFERS, folder)
    shutil.copy(model, folder)
    size = ["-DTHOROUGH"] if thorough else []
    subprocess.run(["spin", *size, "-a", model.name], cwd=folder, check=True)
    flags = ["-w", "-O2" if thorough else "-O0", "-DSAFETY", "-DMEMLIM=2048"]
    if re.search(r"\bprovided \(", model.read_text()):
        flags.append("-DNOREDUCE")  # partial order reduction can miss states under such a clause
    subprocess.run(["cc", *flags, "-o", "pan", "pan.c"], cwd=folder, check=True)


def search(folder: Path, flaw: str) -> str:
    command = [folder / "pan", "-b", "-n", "-w22"]
    run = subprocess.run(command, cwd=folder, env={"FLAW": flaw}, capture_output=True, text=True)
    return run.stdout


def assert_sound(folder: Path) -> None:
    report = search(folder, "0")
    print(report)
    assert "errors: 0" in report
    assert "Search not completed" not in report


def test_the_protocol_holds_and_each_flaw_is_caught(model, tmp_path):
    build_verifier(model, tmp_path, thorough=False)
    assert_sound(tmp_path)

    # The flaws are the definitions that follow the opening comment.
    paragraph = model.read_text().split("*/\n")[1].split("\n\n")[0]
    flaws = re.findall(r"#define (\w+) (\d+)", paragraph)
    assert len(flaws) >= 3
    caught = r"pan:1: (assertion violated|invalid end state)"
    assert [name for name, flaw in flaws if not re.search(caught, search(tmp_path, flaw))] == []


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_the_protocol_holds_over_longer_runs(model, tmp_path):
    build_verifier(model, tmp_path, thorough=True)
    assert_sound(tmp_path)
