"""Collectives between two ranks, beside Intel MPI from PyPI. beside_mpi.c does the timing.

Intel MPI has a prefix of its own, since its mpirun would hide Open MPI's.
"""

import os
import subprocess
import tempfile
from pathlib import Path

import harness

import shmbuf

ROOT = Path(__file__).resolve().parents[3]
BUILD = Path(shmbuf.__file__).absolute().parents[2]
PREFIX = Path(os.environ.get("I_MPI_ROOT", BUILD / "intel-mpi"))
SIZES = {"4KiB": 2**12, "1MiB": 2**20, "64MiB": 2**26}
CALLS = [
    "all_reduce/pool",
    "all_reduce/ordinary",
    "all_gather/ordinary",
    "reduce_scatter/ordinary",
]


def compile_program(program):
    source = Path(__file__).with_name("beside_mpi.c")
    command = ["cc", "-O2", "-D_GNU_SOURCE", source, "-o", program]
    command += [f"-I{folder}" for folder in (ROOT, ROOT / "include", PREFIX / "include")]
    for library in BUILD / "libshmbuf.so", PREFIX / "lib/libmpi.so":
        command += [library, f"-Wl,-rpath,{library.parent}"]
    subprocess.run(command, check=True)


def time_both(program, call, nbytes):
    path = f"{PREFIX / 'bin'}:{os.environ['PATH']}"
    settings = {"PATH": path, "I_MPI_ROOT": str(PREFIX), "I_MPI_FABRICS": "shm"}
    command = ["mpiexec.hydra", "-launcher", "fork", "-localhost", "127.0.0.1", "-n", "2"]
    command += [program, *call.split("/"), str(nbytes)]
    output = subprocess.check_output(command, env=os.environ | settings, stdin=subprocess.DEVNULL)
    return map(float, output.split())


def main():
    named = {f"intel_mpi/{call}/{name}": (call, SIZES[name]) for call in CALLS for name in SIZES}
    cases = {case: arguments for case, arguments in named.items() if harness.wanted(case)}
    if not cases:
        return
    if not (PREFIX / "include/mpi.h").exists() or not (BUILD / "libshmbuf.so").exists():
        harness.skip("intel_mpi", f"run pip install --prefix {PREFIX} impi_rt impi-devel")
        return
    with tempfile.TemporaryDirectory() as folder:
        compile_program(f"{folder}/beside-mpi")
        for case, arguments in cases.items():
            ours, theirs = time_both(f"{folder}/beside-mpi", *arguments)
            harness.report(case, ours, "Intel MPI", theirs)


if __name__ == "__main__":
    main()
