"""Search each model of the link's protocol with Spin: as it is, and with each of its flaws."""

import re
import shutil
import subprocess
from pathlib import Path

import pytest

MODELS = Path(__file__).parent / "models"
NAMES = ["ring", "latest", "sleep"]

pytestmark = pytest.mark.skipif(not shutil.which("spin"), reason="needs spin")


def build_verifier(name: str, folder: Path, *, thorough: bool) -> Path:
    shutil.copytree(MODELS, folder, dirs_exist_ok=True)
    size = ["-DTHOROUGH"] if thorough else []
    subprocess.run(["spin", *size, "-a", f"{name}.pml"], cwd=folder, check=True)
    flags = ["-w", "-O2" if thorough else "-O0", "-DSAFETY", "-DMEMLIM=2048"]
    subprocess.run(["cc", *flags, "-o", "pan", "pan.c"], cwd=folder, check=True)
    return folder / "pan"


def search(verifier: Path, flaw: str) -> str:
    run = subprocess.run(
        [verifier, "-b", "-n", "-w22"],
        cwd=verifier.parent,
        env={"FLAW": flaw},
        capture_output=True,
        text=True,
    )
    return run.stdout


def assert_sound(verifier: Path) -> None:
    report = search(verifier, "0")
    print(report)
    assert "errors: 0" in report
    assert "Search not completed" not in report


def flaws_of(name: str) -> list[tuple[str, str]]:
    """They are the definitions that follow the model's opening comment."""
    paragraph = (MODELS / f"{name}.pml").read_text().split("*/\n")[1].split("\n\n")[0]
    return re.findall(r"#define (\w+) (\d+)", paragraph)


@pytest.mark.parametrize("name", NAMES)
def test_the_protocol_holds_and_each_flaw_is_caught(name, tmp_path):
    verifier = build_verifier(name, tmp_path, thorough=False)
    assert_sound(verifier)
    assert len(flaws_of(name)) >= 3
    for flaw, number in flaws_of(name):
        found = re.search(
            r"pan:1: (assertion violated|invalid end state)", search(verifier, number)
        )
        assert found, f"{flaw} was not caught"


@pytest.mark.slow
@pytest.mark.timeout(900)
@pytest.mark.parametrize("name", NAMES)
def test_the_protocol_holds_over_longer_runs(name, tmp_path):
    assert_sound(build_verifier(name, tmp_path, thorough=True))
