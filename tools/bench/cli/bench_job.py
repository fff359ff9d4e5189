"""The main job on GPT-2's gradients: four files in, their mean out, with every step timed."""

import multiprocessing
import os
import shutil
import signal
import subprocess
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from statistics import median

import harness
import numpy as np
import safetensors.numpy
import safetensors.torch
import torch
import torch.multiprocessing

ROUNDS = 5
CARRIED = {"bf16": torch.bfloat16, "raw": torch.float32}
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


def with_torch_alone(output: Path, codec: str) -> None:
    """The same arithmetic with no handover at all: one process that has already started."""
    inputs = [safetensors.torch.load_file(file) for file in FILES]
    carried = CARRIED[codec]
    means = {}
    for key, first in inputs[0].items():
        total = first.to(carried).to(torch.float32, copy=True)
        for others in inputs[1:]:
            total += others[key].to(carried)
        means[key] = total.div_(len(inputs))
    safetensors.torch.save_file(means, output)


def produce(file: Path, codec: str, queue: multiprocessing.SimpleQueue) -> None:
    """One flat tensor, since that is much quicker through PyTorch's queue than 148 of them."""
    torch.set_num_threads(1)
    tensors = safetensors.torch.load_file(file)
    sizes = [tensor.numel() for tensor in tensors.values()]
    flat = torch.empty(0, dtype=CARRIED[codec])
    flat.set_(torch.UntypedStorage._new_shared(sum(sizes) * flat.element_size()))
    for part, tensor in zip(flat.split(sizes), tensors.values(), strict=True):
        part.copy_(tensor.view(-1))
    queue.put((flat, {key: tensor.shape for key, tensor in tensors.items()}))
    signal.pause()  # the receiver fetches the memory from this process


def with_torch_processes(output: Path, codec: str) -> None:
    """The same job. The producers are forked, and so import nothing."""
    context = torch.multiprocessing.get_context("fork")
    queue = context.SimpleQueue()
    producers = [context.Process(target=produce, args=(file, codec, queue)) for file in FILES]
    for producer in producers:
        producer.start()
    try:
        first, shapes = queue.get()
        total = first.float()
        for _ in FILES[1:]:
            total += queue.get()[0]
    finally:
        for producer in producers:
            producer.kill()
    parts = total.div_(len(FILES)).split([shape.numel() for shape in shapes.values()])
    means = {key: part.view(shapes[key]) for key, part in zip(shapes, parts, strict=True)}
    safetensors.torch.save_file(means, output)
    for producer in producers:
        producer.join()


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


def time_runs(run: Callable[[Path, str], None], output: Path, codec: str) -> float:
    """In a row, after a warm-up: in a virtual machine, memory not used lately is slow to get."""
    times = []
    for _ in range(1 + ROUNDS):
        output.unlink(missing_ok=True)
        start = time.perf_counter()
        run(output, codec)
        times.append(time.perf_counter() - start)
    return median(times[1:])


def compare(codec: str, output: Path) -> None:
    case = f"job/gpt2/{codec}"
    if not harness.wanted(case):
        return
    if not FILES[-1].exists():
        harness.skip(case, "real_data.py has not been run")
        return
    ours = time_runs(with_shmbuf, output, codec)
    check(output)
    for against, run in [
        ("safetensors and torch.multiprocessing", with_torch_processes),
        ("safetensors and PyTorch in one process", with_torch_alone),
        ("reading four files and copying one", with_files),
    ]:
        harness.report(case, ours, against, time_runs(run, output, codec))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        for spec in CARRIED:
            compare(spec, Path(folder) / "mean.safetensors")
