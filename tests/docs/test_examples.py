"""Runs the manual's examples against what `tools/dev test` installed into SHMBUF_STAGED.

Each fenced python, sh or c block is a whole program, unless its fence also says "fragment".
"""

import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
BLOCK = re.compile(r"^```(python|sh|c)\n(.*?)^```$", re.MULTILINE | re.DOTALL)

RUNNERS = {
    "python": ("example.py", f"{sys.executable} example.py"),
    "sh": ("example.sh", "bash -e -o pipefail example.sh"),
    "c": (
        "example.c",
        "cc -Wall -Werror example.c $(pkg-config --cflags --libs shmbuf) -lm && ./a.out",
    ),
}


def examples():
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]:
        text = page.read_text()
        for block in BLOCK.finditer(text):
            line = text.count("\n", 0, block.start()) + 1
            yield pytest.param(*block.groups(), id=f"{page.name}:{line}")


@pytest.fixture(scope="module")
def installed():
    if "SHMBUF_STAGED" not in os.environ:
        pytest.skip("nothing is installed; run tools/dev test")
    staged = Path(os.environ["SHMBUF_STAGED"])
    pc_file = next(staged.rglob("shmbuf.pc"))
    folders = [staged / "wheel/bin", Path(sys.executable).parent, os.environ["PATH"]]
    return os.environ | {
        "PATH": os.pathsep.join(map(str, folders)),
        "PYTHONPATH": str(staged / "wheel"),
        "PKG_CONFIG_PATH": str(pc_file.parent),
        "LD_LIBRARY_PATH": str(pc_file.parents[1]),
    }


def run_in(folder, command, env):
    # Examples use plain channel names, which only one of them may hold at a time.
    locked = ["flock", "--close", env["SHMBUF_STAGED"], "sh", "-c", command]
    with subprocess.Popen(locked, cwd=folder, env=env, start_new_session=True) as process:
        try:
            return process.wait(100)
        except subprocess.TimeoutExpired:
            os.killpg(process.pid, signal.SIGKILL)
            raise


@pytest.mark.parametrize(("language", "source"), list(examples()))
def test_example_runs(language, source, installed, tmp_path, request):
    if request.node.callspec.id.startswith("gpu.md"):
        driver = request.getfixturevalue("gpu_env") or os.environ
        folders = [installed["LD_LIBRARY_PATH"], *filter(None, [driver.get("LD_LIBRARY_PATH")])]
        installed = installed | {"LD_LIBRARY_PATH": os.pathsep.join(folders)}
    file, command = RUNNERS[language]
    (tmp_path / file).write_text(source)
    assert run_in(tmp_path, command, installed | {"SHMBUF_DIR": str(tmp_path / "store")}) == 0


@pytest.mark.parametrize("compiler", ["cc -x c -std=c11", "c++ -x c++"])
def test_each_public_header_stands_alone(compiler, installed, tmp_path):
    for header in (ROOT / "include/shmbuf").glob("*.h"):
        (tmp_path / f"{header.stem}.in").write_text(f"#include <shmbuf/{header.name}>\n")
    command = f"{compiler} -Wall -Wextra -Werror -fsyntax-only $(pkg-config --cflags shmbuf) *.in"
    assert run_in(tmp_path, command, installed) == 0
