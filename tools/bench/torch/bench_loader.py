"""shmbuf.torch.DataLoader beside PyTorch's, with two workers. A figure is one batch's time."""

import io
import statistics
import time
import warnings
from collections.abc import Callable
from typing import Any

import harness
import numpy as np
import PIL.Image
import shmbuf.torch
import torch
from torch.utils import data

IMAGE = (3, 224, 224)
ROUNDS = 3


class Repeating(data.Dataset[Any]):
    """`length` samples, made by `load` from a few that are kept in memory."""

    def __init__(self, length: int, kept: Any, load: Callable[[Any], Any] | None = None) -> None:
        self.length, self.kept, self.load = length, kept, load

    def __len__(self) -> int:
        return self.length

    def __getitem__(self, index: int) -> Any:
        sample = self.kept[index % len(self.kept)]
        return self.load(sample) if self.load else sample


def images(length: int) -> Repeating:
    return Repeating(length, list(zip(torch.randn(256, *IMAGE), range(256), strict=True)))


def tokens(length: int) -> Repeating:
    return Repeating(length, torch.randint(50000, (1024, 2048)))


def sequences(length: int) -> Repeating:
    return Repeating(length, [torch.randn(size) for size in torch.randint(8, 256, (999,)).tolist()])


def decode(file: bytes) -> tuple[torch.Tensor, int]:
    pixels = np.array(PIL.Image.open(io.BytesIO(file)).resize(IMAGE[1:]))
    return torch.from_numpy(pixels).permute(2, 0, 1).float().div_(255), 0


def jpegs(length: int) -> Repeating:
    """Files with the size and the bit rate of ImageNet's."""
    random, files = np.random.default_rng(0), []
    for _ in range(16):
        file = io.BytesIO()
        noise = random.integers(256, size=(94, 125, 3), dtype=np.uint8)
        PIL.Image.fromarray(noise).resize((500, 375)).save(file, "JPEG", quality=90)
        files.append(file.getvalue())
    return Repeating(length, files, decode)


def calls_default_collate(samples: list[Any]) -> dict[str, torch.Tensor]:
    pixels, labels = data.default_collate(samples)
    return {"pixels": pixels, "labels": labels}


def stacks_by_itself(samples: list[Any]) -> tuple[torch.Tensor, torch.Tensor]:
    pixels, labels = zip(*samples, strict=True)
    return torch.stack(pixels), torch.tensor(labels)


def read(batch: Any) -> None:
    """Read every byte."""
    if isinstance(batch, torch.Tensor):
        batch.sum()
    else:
        for part in batch.values() if isinstance(batch, dict) else batch:
            part.sum()


def upload(batch: Any) -> None:
    read([part.to("cuda", non_blocking=True) for part in batch])


def time_epoch(loader: data.DataLoader[Any], consume: Callable[[Any], None]) -> float:
    start = time.perf_counter()
    for batch in loader:
        consume(batch)
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return (time.perf_counter() - start) / len(loader)


def compare(
    case: str,
    dataset: Callable[[int], Repeating],
    batch_size: int,
    batches: int,
    device: str | None = None,
    **options: Any,
) -> None:
    if not harness.wanted(case):
        return
    options = {"batch_size": batch_size, "num_workers": 2, "persistent_workers": True} | options
    samples = dataset(batches * batch_size)
    loaders = [
        shmbuf.torch.DataLoader(samples, device=device, **options),
        data.DataLoader(samples, pin_memory=bool(device), **options),
    ]
    consume = upload if device else read
    if options["persistent_workers"]:
        for loader in loaders:
            time_epoch(loader, consume)
    rounds = [[time_epoch(loader, consume) for loader in loaders] for _ in range(ROUNDS)]
    ours, theirs = map(statistics.median, zip(*rounds, strict=True))
    harness.report(case, ours, "PyTorch with pin_memory" if device else "PyTorch", theirs)


def main() -> None:
    warnings.simplefilter("ignore", UserWarning)  # about more workers than cores
    torch.manual_seed(0)
    torch.set_num_threads(1)
    compare("loader/images", images, 64, 50)
    compare("loader/collate-calls-default", images, 64, 50, collate_fn=calls_default_collate)
    compare("loader/new-workers", images, 64, 50, persistent_workers=False)
    compare("loader/tokens", tokens, 8, 1000)
    compare("loader/ragged", sequences, 100, 40, collate_fn=list)
    compare("loader/jpeg", jpegs, 64, 10)
    compare("loader/collate-stacks", images, 64, 30, collate_fn=stacks_by_itself)
    if torch.cuda.is_available():
        compare("loader/to-gpu", images, 64, 100, device="cuda")
    elif harness.wanted("loader/to-gpu"):
        harness.skip("loader/to-gpu", "PyTorch finds no GPU")


if __name__ == "__main__":
    main()
