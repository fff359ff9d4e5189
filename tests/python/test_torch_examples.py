"""Programs that were written for PyTorch's loader, with only the import changed."""

import doctest
import math
import random

import pytest

torch = pytest.importorskip("torch")

import numpy as np  # noqa: E402
from shmbuf.torch import DataLoader  # noqa: E402
from torch.utils import data  # noqa: E402
from torch_helpers import Samples, assert_same  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def on_both(program):
    results = []
    for kind in (DataLoader, data.DataLoader):
        torch.manual_seed(3)
        results.append(program(kind))
    assert results[0]
    assert_same(*results)


def test_the_examples_in_the_documentation_of_iterable_datasets(monkeypatch):
    examples = doctest.DocTestParser().get_examples(data.IterableDataset.__doc__)

    def program(kind):
        printed = []
        names = {"torch": torch, "math": math, "print": printed.append}
        with monkeypatch.context() as patch:
            patch.setattr(data, "DataLoader", kind)
            for example in examples:
                exec(example.source, names)
        return printed

    on_both(program)


class CustomBatch:
    """As in the manual's section on memory pinning."""

    def __init__(self, samples):
        self.inputs, self.targets = map(torch.stack, zip(*samples, strict=True))

    def pin_memory(self):
        self.inputs, self.targets = self.inputs.pin_memory(), self.targets.pin_memory()
        return self


@pytest.mark.parametrize("workers", [0, 2])
def test_a_custom_batch_type_with_pinning(workers):
    values = torch.arange(50.0).view(10, 5)

    def program(kind):
        dataset = data.TensorDataset(values, -values)
        loader = kind(dataset, 2, collate_fn=CustomBatch, pin_memory=True, num_workers=workers)
        return [(vars(batch), batch.inputs.is_pinned()) for batch in loader]

    on_both(program)


def test_the_recipe_for_reproducibility():
    def seed_worker(_):
        np.random.seed(torch.initial_seed() % 2**32)
        random.seed(torch.initial_seed() % 2**32)

    def program(kind):
        dataset = Samples(9, lambda index: (index, np.random.rand(2), random.random()))
        generator = torch.Generator().manual_seed(0)
        options = {"num_workers": 2, "worker_init_fn": seed_worker, "generator": generator}
        return list(kind(dataset, 2, shuffle=True, **options))

    on_both(program)


def test_a_distributed_sampler_over_combined_datasets():
    def program(kind):
        stacked = data.StackDataset(image=torch.randn(20, 4), text=[*map(str, range(20))])
        dataset = data.ConcatDataset(data.random_split(stacked, [0.3, 0.7]))
        sampler = data.DistributedSampler(dataset, num_replicas=2, rank=1)
        loader = kind(dataset, 3, sampler=sampler, num_workers=2, persistent_workers=True)
        epochs = []
        for epoch in range(2):
            sampler.set_epoch(epoch)
            epochs.append(list(loader))
        return epochs

    on_both(program)


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_a_hugging_face_model_trains_to_the_same_weights():
    transformers = pytest.importorskip("transformers")
    config = transformers.GPT2Config(vocab_size=99, n_embd=16, n_layer=1, n_head=2)

    def collate(samples):
        return transformers.BatchEncoding(transformers.default_data_collator(samples))

    def program(kind):
        texts = [{"input_ids": ids, "labels": ids} for ids in torch.randint(99, (192, 80))]
        model = transformers.GPT2LMHeadModel(config)
        optimizer = torch.optim.AdamW(model.parameters())
        for batch in kind(texts, 64, shuffle=True, num_workers=2, collate_fn=collate):
            model(**batch.to("cpu")).loss.backward()
            optimizer.step()
            optimizer.zero_grad()
        return dict(model.state_dict())

    on_both(program)
