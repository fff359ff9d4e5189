"""shmbuf.torch.DataLoader beside PyTorch's, with two workers. A figure is one batch's time."""

import contextlib
import importlib
import io
import statistics
import tempfile
import time
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import harness
import numpy as np
import PIL.Image
import shmbuf.torch
import torch
from torch.utils import data

IMAGE = (3, 224, 224)
ROUNDS = 3
WORKERS: dict[str, Any] = {"num_workers": 2, "persistent_workers": True}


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


def shared_images(length: int) -> Repeating:
    return Repeating(length, torch.randn(256, *IMAGE).share_memory_())


def shared_volumes(length: int) -> Repeating:
    """Each has a storage of its own."""
    return Repeating(length, [torch.randn(16, *IMAGE).share_memory_() for _ in range(8)])


def sparse_rows(length: int) -> Repeating:
    return Repeating(length, [(torch.rand(64, 512) < 0.05).float().to_sparse() for _ in range(64)])


def number_lists(length: int) -> Repeating:
    return Repeating(length, torch.randint(50000, (256, 512)).tolist())


def tiny_arrays(length: int) -> Repeating:
    return Repeating(length, [np.arange(4.0) + number for number in range(4096)])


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


def ignore(batch: Any) -> None:
    pass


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
    batch_size: int | None,
    batches: int,
    device: str | None = None,
    consume: Callable[[Any], None] = read,
    **options: Any,
) -> None:
    if not harness.wanted(case):
        return
    options = {"batch_size": batch_size} | WORKERS | options
    samples = dataset(batches * (batch_size or 1))
    loaders = [
        shmbuf.torch.DataLoader(samples, device=device, **options),
        data.DataLoader(samples, pin_memory=bool(device), **options),
    ]
    if options["persistent_workers"]:
        for loader in loaders:
            time_epoch(loader, consume)
    report(case, loaders, consume, "PyTorch with pin_memory" if device else "PyTorch")


def report(case: str, loaders: list[Any], consume: Callable[[Any], None], against: str) -> None:
    rounds = [[time_epoch(loader, consume) for loader in loaders] for _ in range(ROUNDS)]
    ours, theirs = map(statistics.median, zip(*rounds, strict=True))
    harness.report(case, ours, against, theirs)


@contextlib.contextmanager
def installed() -> Iterator[None]:
    shmbuf.torch.install()
    try:
        yield
    finally:
        shmbuf.torch.uninstall()


def through_install(_: Any, fast: bool) -> Any:
    return data.DataLoader(images(64 * 50), 64, **WORKERS)


def through_accelerate(accelerate: Any, fast: bool) -> Any:
    kind = shmbuf.torch.DataLoader if fast else data.DataLoader
    return accelerate.Accelerator(cpu=True).prepare(kind(images(64 * 50), 64, **WORKERS))


def through_stateful(stateful: Any, fast: bool) -> Any:
    context = shmbuf.torch.loader_context() if fast else None
    return stateful.StatefulDataLoader(
        images(64 * 50), 64, multiprocessing_context=context, **WORKERS
    )


def through_trainer(transformers: Any, fast: bool) -> Any:
    """The loader that Trainer makes, with its default collator."""
    dataset = images(64 * 50)
    dataset.load = lambda sample: {"input": sample[0], "label": sample[1]}
    with tempfile.TemporaryDirectory() as folder:
        arguments = transformers.TrainingArguments(
            folder,
            per_device_train_batch_size=64,
            dataloader_num_workers=2,
            dataloader_persistent_workers=True,
            use_cpu=True,
            report_to=[],
        )
        trainer = transformers.Trainer(torch.nn.Linear(1, 1), arguments, train_dataset=dataset)
        return trainer.get_train_dataloader()


def compare_through(case: str, make: Callable[[Any, bool], Any], *needs: str) -> None:
    """Another library's loader, with shmbuf and without. `make` gets the last module needed."""
    if not harness.wanted(case):
        return
    try:
        library = [importlib.import_module(name) for name in needs][-1]
    except ImportError as error:
        harness.skip(case, f"{error.name} is not installed")
        return
    loaders = []
    for fast in (True, False):
        installs = fast and make in (through_install, through_trainer)
        with installed() if installs else contextlib.nullcontext():
            loaders.append(make(library, fast))
            time_epoch(loaders[-1], read)  # starts the workers, which persist
    report(case, loaders, read, "the same without shmbuf")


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
    compare_through("loader/through/install", through_install, "torch")
    compare_through("loader/through/accelerate", through_accelerate, "accelerate")
    compare_through("loader/through/trainer", through_trainer, "accelerate", "transformers")
    compare_through("loader/through/stateful", through_stateful, "torchdata.stateful_dataloader")
    compare("loader/odd/shared-stacked", shared_images, 64, 10)
    compare("loader/odd/shared-rows", shared_images, 64, 20, collate_fn=list, consume=ignore)
    compare("loader/odd/shared-whole", shared_volumes, None, 200, consume=ignore)
    compare("loader/odd/sparse", sparse_rows, 16, 10, collate_fn=list, consume=ignore)
    compare("loader/odd/sparse-whole", sparse_rows, None, 200, consume=ignore)
    compare("loader/odd/lists", number_lists, 64, 200, collate_fn=list, consume=ignore)
    compare("loader/odd/lists-collated", number_lists, 64, 3, consume=ignore)
    compare("loader/odd/tiny-arrays", tiny_arrays, 1000, 40, collate_fn=list, consume=ignore)
    if torch.cuda.is_available():
        compare("loader/to-gpu", images, 64, 100, device="cuda", consume=upload)
    elif harness.wanted("loader/to-gpu"):
        harness.skip("loader/to-gpu", "PyTorch finds no GPU")


if __name__ == "__main__":
    main()
