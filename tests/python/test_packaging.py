"""What an installation holds, how programs find it, and where the module can be imported."""

import os
import re
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

import shmbuf

USE = """
import shmbuf, sys
assert shmbuf.__file__.startswith(sys.argv[1])
shmbuf.save("a.npy", b"abc")
"""

PROGRAM = """
#include <shmbuf/shmbuf.h>
#include <stdio.h>
int main(void) { return puts(shmbuf_version()) < 0; }
"""

CMAKE_PROJECT = """
cmake_minimum_required(VERSION 3.14)
project(program C)
find_package(shmbuf 999 QUIET)
if(shmbuf_FOUND)
  message(FATAL_ERROR "a version that is too old was accepted")
endif()
find_package(shmbuf 0.2 REQUIRED)
add_executable(program program.c)
target_link_libraries(program PRIVATE shmbuf::shmbuf)
install(TARGETS program)
"""

EMBEDDER = """
#include <Python.h>
int main(void)
{
    for (int i = 0; i < 2; i++) {
        Py_Initialize();
        PyRun_SimpleString("try: import shmbuf; print(shmbuf.zeros(3).shape)\\n"
                           "except ImportError as error: print(error)");
        Py_Finalize();
    }
}
"""

# Later versions of these exist, but the source also builds with what glibc 2.28 has.
IN_GLIBC_2_28 = re.compile(
    r"__libc_start_main|__isoc23_\w+|_ZGV\w+|dl\w+|[fl]?stat(at)?(64)?|(exp|log|pow)[2f]*"
    r"|(fmod|hypot|remainder)f?|pthread_(?!\w*clock|attr_\w+sigmask)\w+|shm_(open|unlink)"
    r"|sem_(init|destroy|post|wait)"
)


@pytest.fixture
def staged():
    if "SHMBUF_STAGED" not in os.environ:
        pytest.skip("nothing is installed; run tools/dev test")
    return Path(os.environ["SHMBUF_STAGED"])


def run_plainly(command, folder, **variables):
    """With no variable that would help the dynamic loader."""
    env = {"PATH": os.environ["PATH"]} | {name: str(value) for name, value in variables.items()}
    return subprocess.check_output(command, shell=True, cwd=folder, env=env, text=True)


def check_installation(target, folder):
    def run(*command):
        subprocess.run(command, cwd=folder, env={"PYTHONPATH": str(target)}, check=True)

    run(sys.executable, "-c", USE, target)
    run(target / "bin/shmbuf", "convert", "a.npy", "b.npy")
    assert (folder / "b.npy").read_bytes().endswith(b"abc")
    for file in ("_native.abi3.so", "_native.pyi", "py.typed", "torch/__init__.py"):
        assert (target / "shmbuf" / file).exists()
    assert not [*target.rglob("meson.build"), *target.rglob("*.h"), *target.rglob("libshmbuf*")]


def test_the_wheel_gives_the_module_and_the_command(staged, tmp_path):
    assert list(staged.glob("shmbuf-*-abi3-*.whl"))
    check_installation(staged / "wheel", tmp_path)


def test_pkg_config_finds_a_custom_prefix_and_the_program_runs(staged, tmp_path):
    (tmp_path / "program.c").write_text(PROGRAM)
    command = "cc program.c $(pkg-config --cflags --libs shmbuf)"
    run_plainly(command, tmp_path, PKG_CONFIG_PATH=staged / "root/lib/pkgconfig")
    assert str(staged / "root/lib") in run_plainly("ldd a.out", tmp_path)
    assert run_plainly("./a.out", tmp_path).strip() == shmbuf.__version__


def test_cmake_finds_a_custom_prefix_and_the_installed_program_runs(staged, tmp_path):
    (tmp_path / "program.c").write_text(PROGRAM)
    (tmp_path / "CMakeLists.txt").write_text(CMAKE_PROJECT)
    command = "cmake -GNinja -B out && cmake --build out && cmake --install out --prefix ."
    run_plainly(command, tmp_path, CMAKE_PREFIX_PATH=staged / "root")
    assert str(staged / "root/lib") in run_plainly("ldd bin/program", tmp_path)
    assert run_plainly("bin/program", tmp_path).strip() == shmbuf.__version__


def test_the_command_runs_from_a_custom_prefix(staged):
    assert shmbuf.__version__ in run_plainly("bin/shmbuf --version", staged / "root")


def test_no_function_is_called_that_glibc_2_28_lacks(staged, root):
    listing = run_plainly("nm -Du wheel/bin/shmbuf wheel/shmbuf/_native.abi3.so", staged)
    versions = re.findall(r"(\w+)@GLIBC_2\.(\d+)", listing)
    supplied = re.findall(r"(\w+)\(", (root / "shmbuf/base/old_glibc.h").read_text())
    newer = {name for name, minor in versions if int(minor) > 28 and name not in supplied}
    assert versions
    assert not {name for name in newer if not IN_GLIBC_2_28.fullmatch(name)}


@pytest.mark.parametrize("first", ["", "import shmbuf"], ids=["first", "after the main one"])
def test_a_subinterpreter_is_refused_and_the_main_one_goes_on(first, run_python):
    pytest.importorskip("_testcapi")
    inside = "try: import shmbuf\nexcept ImportError as error: print(error, flush=True)"
    source = f"""
        import _testcapi
        {first}
        for _ in range(2):
            _testcapi.run_in_subinterp({inside!r})
        import shmbuf
        print(shmbuf.ops.sum(shmbuf.zeros(3)).item())
    """
    *refusals, total = run_python(source).splitlines()
    assert ["subinterpreter" in line for line in refusals] == [True, True]
    assert total == "0.0"


def test_importing_again_gives_the_same_types(run_python):
    source = """
        import shmbuf, sys
        before = shmbuf.zeros(3)
        del sys.modules["shmbuf"], sys.modules["shmbuf._native"]
        import shmbuf
        print(type(before) is shmbuf.Tensor is type(shmbuf.zeros(3)))
    """
    assert run_python(source) == "True\n"


def test_an_interpreter_that_is_started_again_is_refused(staged, tmp_path):
    folder, library = sysconfig.get_config_vars("LIBDIR", "LDLIBRARY")
    if ".so" not in library or not Path(folder, library).exists():
        pytest.skip("this Python has no shared library to embed")
    (tmp_path / "embedder.c").write_text(EMBEDDER)
    flags = f"-I{sysconfig.get_path('include')} {folder}/{library} -Wl,-rpath,{folder}"
    paths = {"PYTHONHOME": sys.base_prefix, "PYTHONPATH": staged / "wheel"}
    lines = run_plainly(f"cc embedder.c {flags} && ./a.out", tmp_path, **paths).splitlines()
    assert lines[0] == "(3,)"
    assert "after Py_Finalize()" in lines[1]


@pytest.mark.slow
@pytest.mark.timeout(1800)
@pytest.mark.parametrize("kind", ["git", "sdist"])
def test_the_source_gives_the_module_and_the_command(kind, root, tmp_path):
    source = f"git+{root.as_uri()}"
    if kind == "sdist":
        subprocess.run([sys.executable, "-m", "build", "--sdist", "-o", tmp_path, root], check=True)
        (source,) = tmp_path.glob("shmbuf-*.tar.gz")
    target = tmp_path / "installed"
    pip = [sys.executable, "-m", "pip", "install", "--no-cache-dir", "--target", target]
    subprocess.run([*pip, source], cwd=tmp_path, check=True)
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
