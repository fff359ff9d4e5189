"""The main job on GPT-2's gradients: four files in, their mean out, with every step timed."""

import os
import shutil
import subprocess
import tempfile
import time
from pathlib import Path
from statistics import median

import harness
import numpy as np
import safetensors.numpy
import safetensors.torch
import torch

ROUNDS = 5
FILES = [harness.real_data(f"g{index}.safetensors") for index in range(4)]
COMMAND = os.environ.get("SHMBUF_COMMAND") or shutil.which("shmbuf") or "build/tools/shmbuf"


def with_shmbuf(output: Path, codec: str) -> None:
    name = f"bench-job-{os.getpid()}"
    commands = [
        ["recv", name, "--count", str(len(FILES)), "--reduce", "mean", "-o", str(output)],
        *(["send", name, str(file), "--codec", codec] for file in FILES),
    ]
    started = [subprocess.Popen([COMMAND, *words, "--timeout", "60"]) for words in commands]
    if any([process.wait() for process in started]):  # noqa: C419 (waits for them all)
        raise SystemExit("the job failed")


def with_torch(output: Path, codec: str) -> None:
    """The same arithmetic with no handover at all: one process that has already started."""
    inputs = [safetensors.torch.load_file(file) for file in FILES]
    carried = torch.bfloat16 if codec == "bf16" else torch.float32
    means = {}
    for key, first in inputs[0].items():
        total = first.to(carried).to(torch.float32, copy=True)
        for others in inputs[1:]:
            total += others[key].to(carried)
        means[key] = total.div_(len(inputs))
    safetensors.torch.save_file(means, output)


def with_files(output: Path, _codec: str) -> None:
    """What any way must do: read every input once, and write as many bytes as one of them has."""
    for file in FILES:
        np.memmap(file, np.uint64, shape=file.stat().st_size // 8).max()
    shutil.copyfile(FILES[0], output)


def check(output: Path) -> None:
    for key, got in safetensors.numpy.load_file(output).items():
        total, magnitude = np.zeros(got.shape), np.zeros(got.shape)
        for file in FILES:
            values = safetensors.safe_open(file, "np").get_tensor(key)
            total += values
            magnitude += np.abs(values)
        if not np.all(np.abs(len(FILES) * got - total) <= 1.001 * 2**-8 * magnitude + 1e-38):
            raise SystemExit(f"the mean of {key} is wrong")


def compare(codec: str, output: Path) -> None:
    case = f"job/gpt2/{codec}"
    if not harness.wanted(case):
        return
    if not FILES[-1].exists():
        harness.skip(case, "real_data.py has not been run")
        return
    times: dict[object, list[float]] = {with_files: [], with_torch: [], with_shmbuf: []}
    for _ in range(ROUNDS):
        for run in (with_files, with_torch, with_shmbuf):
            output.unlink(missing_ok=True)
            start = time.perf_counter()
            run(output, codec)
            times[run].append(time.perf_counter() - start)
    check(output)
    ours = median(times[with_shmbuf])
    harness.report(case, ours, "safetensors and PyTorch in one process", median(times[with_torch]))
    harness.report(case, ours, "reading four files and copying one", median(times[with_files]))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        for spec in ("bf16", "raw"):
            compare(spec, Path(folder) / "mean.safetensors")
