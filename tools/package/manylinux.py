"""Make dist/: an sdist, and a wheel that runs on any Linux with glibc 2.28 or later."""

import json
import os
import platform
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import conda

PLATFORM = f"manylinux_2_28_{platform.machine()}"
DIST = conda.ROOT / "dist"
LIMIT = 15_000_000

# What the wheel takes from the host: glibc, and the unwinder that glibc's threads need too.
HOST_LIBRARY = re.compile(r"(ld-linux.*|lib(c|m|mvec|dl|rt|pthread|gcc_s))\.so")
TERMINFO_FOLDERS = b"/etc/terminfo:/lib/terminfo:/usr/share/terminfo"

# Each would bring the host's headers or libraries into the build.
HOST_SETTING = re.compile(
    r".*FLAGS|CC|CXX|CPATH|.*INCLUDE_PATH|.*LIBRARY_PATH|PKG_CONFIG.*|PYTHON.*"
)


def run(*command: str | Path) -> str:
    result = subprocess.run(
        command, cwd=conda.ROOT, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    )
    if result.returncode:
        sys.exit(f"{result.stdout}\n{' '.join(map(str, command))} failed")
    return result.stdout


def use_toolchain(toolchain: Path) -> None:
    for name in list(filter(HOST_SETTING.fullmatch, os.environ)):
        del os.environ[name]
    os.environ["PATH"] = f"{toolchain / 'bin'}:{os.environ['PATH']}"
    os.environ["PKG_CONFIG_LIBDIR"] = str(toolchain / "lib/pkgconfig")
    os.environ["PYTHONNOUSERSITE"] = "1"
    # auditwheel would count on the host's zlib, which a small image lacks. This leaves libz.a.
    (toolchain / "lib/libz.so").unlink(missing_ok=True)


def write_native_file(toolchain: Path) -> Path:
    """The build would prefer the nvcc of /usr/local/cuda, and expects cuda.h beside its folder."""
    headers = next(toolchain.glob("targets/*/include"))
    path = conda.WORK / "native.ini"
    path.write_text(
        f"[binaries]\nnvcc = '{toolchain}/bin/nvcc'\n"
        f"[built-in options]\nc_args = ['-idirafter{headers}']\n"
        "[project options]\ncuda = 'enabled'\n"
    )
    return path


def place_command(tree: Path) -> None:
    """Undo auditwheel's Python launcher, which is slow to start and leaves SIGPIPE ignored.

    No fixed path leads from bin/ to site-packages, so the command gets its own libraries.
    """
    data = next(tree.glob("*.data"))
    command, libraries = data / "data/bin/shmbuf", data / "data/libexec/shmbuf"
    shutil.rmtree(data / "scripts")
    shutil.copytree(tree / "shmbuf.libs", libraries)
    command.parent.mkdir()
    (tree / "shmbuf.scripts/shmbuf").rename(command)
    (tree / "shmbuf.scripts").rmdir()
    run("patchelf", "--force-rpath", "--set-rpath", "$ORIGIN/../libexec/shmbuf", command)
    for pattern in ("libncurses*", "libtinfo*"):
        next((tree / "shmbuf.libs").glob(pattern)).unlink()


def use_hosts_terminfo(tree: Path, toolchain: Path) -> None:
    """Conda's ncurses looks in its own prefix, for 78/xterm where a Linux host has x/xterm."""
    library = next(tree.rglob("libtinfo*"))
    content = library.read_bytes()
    # Conda leaves room after a path in a library, so that it can be replaced.
    own_folder = bytes(toolchain / "share/terminfo").ljust(len(TERMINFO_FOLDERS), b"\0")
    for old, new in [(own_folder, TERMINFO_FOLDERS), (b"%s/./%02x/%s", b"%s/%c/%s")]:
        if old + b"\0" not in content:
            sys.exit(f"{library.name} lacks the string {old!r}, which is to be replaced")
        content = content.replace(old + b"\0", new.ljust(len(old) + 1, b"\0"))
    library.write_bytes(content)


def add_notices(tree: Path, libraries: list[dict]) -> None:
    folder = next(tree.glob("*.dist-info")) / "licenses"
    lines = ["This wheel holds conda-forge's builds of these libraries. Their notices are here."]
    for record in libraries:
        info = Path(record["extracted_package_dir"]) / "info"
        about = json.loads((info / "about.json").read_text())
        shutil.copytree(info / "licenses", folder / record["name"])
        lines += [
            f"\n{record['name']} {record['version']}: {record['license']}",
            f"  source: {about.get('dev_url') or about['home']}",
            f"  build and recipe: {record['url']}",
        ]
    (folder / "README.txt").write_text("\n".join(lines) + "\n")


def check_libraries(tree: Path, libraries: list[dict]) -> None:
    """Each library that is needed must be the host's, or in the wheel with a notice."""
    noticed = {Path(file).name.split(".")[0] for record in libraries for file in record["files"]}
    for binary in [*tree.rglob("*.so"), *tree.rglob("*.so.*"), *tree.rglob("bin/shmbuf")]:
        for name in run("patchelf", "--print-needed", binary).split():
            bundled = any(tree.rglob(name)) and name.rsplit("-", 1)[0] in noticed
            if not bundled and not HOST_LIBRARY.match(name):
                sys.exit(f"{binary.name} needs {name}; add its package to manylinux.toml")


def make_wheel(build: list[str], toolchain: Path, temporary: Path) -> Path:
    libraries = conda.records(toolchain, conda.REQUIREMENTS["libraries"])
    run(*build, "--wheel", f"-Cbuild-dir={conda.WORK / 'build'}", "-o", temporary / "built")
    built = next(temporary.glob("built/*.whl"))
    run("auditwheel", "repair", "--plat", PLATFORM, "--only-plat", built, "-w", temporary)
    run("wheel", "unpack", next(temporary.glob("*.whl")), "-d", temporary / "unpacked")

    tree = next(temporary.glob("unpacked/*"))
    place_command(tree)
    use_hosts_terminfo(tree, toolchain)
    add_notices(tree, libraries)
    check_libraries(tree, libraries)
    (temporary / "packed").mkdir()
    run("wheel", "pack", tree, "-d", temporary / "packed")
    return next(temporary.glob("packed/*.whl"))


def audit(wheel: Path) -> None:
    report = " ".join(run("auditwheel", "show", wheel).split())
    tag = re.search(r'consistent with the following platform tag: "manylinux_2_(\d+)', report)
    if not tag or int(tag[1]) > 28:
        sys.exit(report)
    if wheel.stat().st_size >= LIMIT:
        sys.exit(f"{wheel.name} has {wheel.stat().st_size} bytes, which is over {LIMIT}")


def main() -> None:
    toolchain = conda.toolchain()
    use_toolchain(toolchain)
    options = f"-Csetup-args=--native-file={write_native_file(toolchain)}"
    build = ["python", "-m", "build", "--no-isolation", options]
    print("Building the wheel, which takes a few minutes the first time", flush=True)
    with tempfile.TemporaryDirectory(dir=conda.WORK) as folder:
        wheel = make_wheel(build, toolchain, Path(folder))
        audit(wheel)
        DIST.mkdir(exist_ok=True)
        for old in [*DIST.glob("shmbuf-*.whl"), *DIST.glob("shmbuf-*.tar.gz")]:
            old.unlink()
        shutil.move(wheel, DIST)
    # Meson takes an sdist's files from git.
    if (conda.ROOT / ".git").exists():
        run(*build, "--sdist", "-o", DIST)
    for path in sorted(DIST.glob("shmbuf-*")):
        print(f"dist/{path.name}: {path.stat().st_size / 1e6:.1f} MB")


if __name__ == "__main__":
    main()
