"""A random sample of calls from Python and the command, each beside the best that a user has.

Ops and codecs have sweeps of their own. SHMBUF_SWEEP_SEED draws another sample. With
SHMBUF_ISA=avx2, NumPy and PyTorch are held to AVX2 too.
"""

import contextlib
import os
import random
import tempfile

THREADS = os.environ.setdefault("SHMBUF_NUM_THREADS", "1")
os.environ["OPENBLAS_NUM_THREADS"] = os.environ["OMP_NUM_THREADS"] = THREADS
if os.environ.get("SHMBUF_ISA") == "avx2":
    os.environ["ATEN_CPU_CAPABILITY"] = "avx2"
    os.environ["NPY_DISABLE_CPU_FEATURES"] = "X86_V4 AVX512_ICL AVX512_SPR"

import between_processes  # noqa: E402
import harness  # noqa: E402
import in_memory  # noqa: E402
import on_disk  # noqa: E402

KINDS = in_memory.KINDS | on_disk.KINDS | between_processes.KINDS
SEED = os.environ.get("SHMBUF_SWEEP_SEED", "0")


def sweep(kind, index):
    """Each kind of case gives its name, and only then makes its data."""
    steps = kind(random.Random(f"{SEED}-{kind.__name__}-{index}"))
    case = f"sweep/calls/{kind.__name__}-{next(steps)}"
    if not harness.wanted(case):
        return None
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        return harness.compare_with_best(case, *next(steps))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory(dir="/dev/shm") as shared, between_processes.start(shared):
        os.environ["SHMBUF_DIR"] = f"{shared}/store"
        ratios = [sweep(kind, i) for kind, count in KINDS.items() for i in range(count)]
    harness.report_sweep("sweep/calls", [ratio for ratio in ratios if ratio])
