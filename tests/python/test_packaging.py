"""What an installation holds, and that the type stubs describe the module."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

USE = """
import shmbuf, sys
assert shmbuf.__file__.startswith(sys.argv[1])
shmbuf.save("a.npy", b"abc")
"""


def check_installation(target, folder):
    def run(*command):
        subprocess.run(command, cwd=folder, env={"PYTHONPATH": str(target)}, check=True)

    run(sys.executable, "-c", USE, target)
    run(target / "bin/shmbuf", "convert", "a.npy", "b.npy")
    assert (folder / "b.npy").read_bytes().endswith(b"abc")
    for file in ("_native.abi3.so", "_native.pyi", "py.typed", "torch/__init__.py"):
        assert (target / "shmbuf" / file).exists()
    assert not [*target.rglob("meson.build"), *target.rglob("*.h"), *target.rglob("libshmbuf*")]


def test_the_wheel_gives_the_module_and_the_command(tmp_path):
    if "SHMBUF_STAGED" not in os.environ:
        pytest.skip("no wheel is built; run tools/dev test")
    staged = Path(os.environ["SHMBUF_STAGED"])
    assert list(staged.glob("shmbuf-*-abi3-*.whl"))
    check_installation(staged / "wheel", tmp_path)


@pytest.mark.slow
@pytest.mark.timeout(1800)
def test_a_git_url_gives_the_module_and_the_command(root, tmp_path):
    target = tmp_path / "installed"
    pip = [sys.executable, "-m", "pip", "install", "--no-cache-dir", "--target", target]
    subprocess.run([*pip, f"git+{root.as_uri()}"], cwd=tmp_path, check=True)
    check_installation(target, tmp_path)


def test_the_stubs_match_the_module(root, tmp_path):
    pytest.importorskip("mypy")
    (tmp_path / "shmbuf").mkdir()
    (tmp_path / "shmbuf/__init__.py").touch()
    for file in ("_native.pyi", "cuda.pyi", "_records.py"):
        (tmp_path / "shmbuf" / file).write_text((root / "python/shmbuf" / file).read_text())
    (tmp_path / "run").mkdir()
    # Before Python 3.12 the buffer protocol has no method, though type checkers expect one.
    (tmp_path / "allowed").write_text("(shmbuf._native.Tensor.__buffer__)?")
    subprocess.run(
        [
            sys.executable,
            "-m",
            "mypy.stubtest",
            "--allowlist=../allowed",
            "shmbuf._native",
            "shmbuf.cuda",
        ],
        cwd=tmp_path / "run",
        env=os.environ | {"MYPYPATH": str(tmp_path)},
        check=True,
    )
