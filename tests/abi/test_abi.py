"""The rule of docs/c.md: a release adds to the ABI, and changes nothing that is in it."""

import re
import shutil
import subprocess
from pathlib import Path

import describe_abi
import pytest

PINNED = Path(__file__).with_name("abi.txt").read_text().splitlines()

pytestmark = pytest.mark.skipif(not shutil.which("clang-19"), reason="needs clang-19")


@pytest.fixture(scope="module")
def library(build):
    return build / "libshmbuf.so"


@pytest.fixture(scope="module")
def described(library):
    return describe_abi.describe(library)


def test_nothing_that_is_pinned_has_changed(described):
    assert [line for line in PINNED if line not in described] == []


def test_every_addition_is_pinned(described):
    assert [line for line in described if line not in PINNED] == [], "see describe_abi.py"


def test_the_library_exports_what_the_headers_declare(library):
    declared = describe_abi.prototypes(describe_abi.declarations())
    assert sorted(describe_abi.exported(library)) == sorted(declared)


def test_the_umbrella_header_includes_every_other():
    folder = describe_abi.INCLUDE / "shmbuf"
    included = re.findall(r"<shmbuf/(.*)>", (folder / "shmbuf.h").read_text())
    assert sorted([*included, "shmbuf.h"]) == sorted(path.name for path in folder.glob("*.h"))


def test_every_enumerator_has_an_explicit_number():
    enums = [node for node in describe_abi.declarations() if node["kind"] == "EnumDecl"]
    assert enums
    assert [c["name"] for node in enums for c in node["inner"] if "inner" not in c] == []


def test_the_soname_is_the_number_of_the_abi(library):
    assert "[libshmbuf.so.1]" in subprocess.check_output(["readelf", "-d", library], text=True)


def test_the_library_reports_the_version_of_its_headers(library, tmp_path):
    source = """
    #include <shmbuf/base.h>
    #include <stdio.h>
    int main(void) {
        printf("%s %d.%d.%d", shmbuf_version(),
               SHMBUF_VERSION_MAJOR, SHMBUF_VERSION_MINOR, SHMBUF_VERSION_PATCH);
        return shmbuf_version_number() != SHMBUF_VERSION_NUMBER;
    }
    """
    (tmp_path / "main.c").write_text(source)
    flags = ["-I", describe_abi.INCLUDE, library, f"-Wl,-rpath,{library.parent}"]
    subprocess.run(["cc", "main.c", *flags], cwd=tmp_path, check=True)
    running, compiled = subprocess.check_output([tmp_path / "a.out"], text=True).split()
    assert running == compiled
