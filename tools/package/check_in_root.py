"""Install and test the wheel of dist/ in a root that has glibc 2.28 and no other system library."""

import os
import re
import subprocess
import sys
from pathlib import Path

import conda

# These need no shell, compiler or other program of the host.
TESTS = [
    "tests/ops/test_elementary.py",
    "tests/ops/test_ops.py",
    "tests/python/test_asyncio.py",
    "tests/python/test_channel.py",
    "tests/python/test_codec_calls.py",
    "tests/python/test_file_calls.py",
    "tests/python/test_group.py",
    "tests/python/test_packaging.py",
    "tests/python/test_tensor.py",
]


def in_root(mounts: dict[str, Path], *command: str | Path, terminal: int | None = None) -> None:
    glibc = next(conda.toolchain().glob("*/sysroot/lib64"))
    root = ["--ro-bind", glibc, "/lib64", "--symlink", "lib64", "/lib"]
    root += ["--proc", "/proc", "--dev", "/dev", "--tmpfs", "/tmp", "--chdir", "/tmp"]
    for inside, outside in mounts.items():
        root += ["--bind", outside, inside]
    root += ["--setenv", "PATH", Path(command[0]).parent, "--setenv", "TERM", "vt100"]
    print("\n==", *command, flush=True)
    bwrap = ["bwrap", "--die-with-parent", "--clearenv", *root, *command]
    if subprocess.run(bwrap, stdin=terminal, stdout=terminal).returncode:
        sys.exit(f"{command[0]} failed in the root")


def check(python_spec: str, wheel: Path) -> None:
    name = "python-" + re.findall(r"\d+\.\d+", python_spec)[0]
    prefix = conda.provide(name, [python_spec, *conda.REQUIREMENTS["test-packages"]])
    parts = ["dist", "docs", "pyproject.toml", "python", "tests"]
    mounts = {f"/source/{part}": conda.ROOT / part for part in parts} | {str(prefix): prefix}
    python = [prefix / "bin/python", "-B", "-m"]
    options = ["--quiet", "--no-index", "--force-reinstall", "--root-user-action=ignore"]
    in_root(mounts, *python, "pip", "install", *options, f"/source/dist/{wheel.name}")
    # The command runs without Python's libraries in sight.
    own = {f"/opt/{part}": prefix / part for part in ("bin/shmbuf", "libexec/shmbuf")}
    in_root(own, "/opt/bin/shmbuf", "demo")
    # So does the live view, with a terminal's description where a host keeps it.
    places = [Path(folder, "terminfo/v/vt100") for folder in ("/lib", "/usr/share")]
    own["/usr/share/terminfo/v/vt100"] = next(filter(Path.exists, places))
    in_root(own, "/opt/bin/shmbuf", "top", "--count=1", terminal=os.openpty()[1])
    tests = [f"/source/{test}" for test in TESTS]
    in_root(mounts, *python, "pytest", "--quiet", "-p", "no:cacheprovider", *tests)


if __name__ == "__main__":
    for spec in conda.REQUIREMENTS["test-pythons"]:
        check(spec, next(conda.ROOT.glob("dist/shmbuf-*.whl")))
