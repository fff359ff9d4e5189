"""Folders of conda-forge packages, whose builds run on an old glibc."""

import asyncio
import json
import shutil
import tomllib
from pathlib import Path

import rattler

ROOT = Path(__file__).resolve().parents[2]
WORK = ROOT / "build/manylinux"
REQUIREMENTS = tomllib.loads((ROOT / "tools/requirements/manylinux.toml").read_text())

# The oldest host that the wheel serves, and not this one.
HOST = [
    rattler.GenericVirtualPackage(
        rattler.PackageName(name), rattler.Version(version), rattler.BuildString("0")
    )
    for name, version in [("__unix", "0"), ("__linux", "4.18"), ("__glibc", "2.28")]
]


async def install(specs: list[str], prefix: Path) -> None:
    records = await rattler.solve(["conda-forge"], specs, virtual_packages=HOST)
    await rattler.install(records, prefix, WORK / "downloads", show_progress=False)


def provide(name: str, specs: list[str]) -> Path:
    """A copy of the list in the folder records that it has been installed."""
    prefix, wanted = WORK / name, "\n".join([str(WORK), *specs])
    record = prefix / "installed.txt"
    if not record.exists() or record.read_text() != wanted:
        print(f"Installing packages from conda-forge in {prefix}", flush=True)
        shutil.rmtree(prefix, ignore_errors=True)
        asyncio.run(install(specs, prefix))
        record.write_text(wanted)
    return prefix


def toolchain() -> Path:
    return provide("toolchain", REQUIREMENTS["libraries"] + REQUIREMENTS["tools"])


def records(prefix: Path, specs: list[str]) -> list[dict]:
    """What conda knows of those packages: their versions, licences and files."""
    names = [spec.split()[0] for spec in specs]
    found = [json.loads(path.read_text()) for path in sorted(prefix.glob("conda-meta/*.json"))]
    return [record for record in found if record["name"] in names]
