"""Programs that were written for PyTorch's loader, with only the import changed."""

import doctest
import math
import random

import pytest

torch = pytest.importorskip("torch")

import numpy as np  # noqa: E402
from shmbuf.torch import DataLoader  # noqa: E402
from torch.utils import data  # noqa: E402
from torch_helpers import Samples, assert_same, in_child  # noqa: E402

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
@pytest.mark.parametrize("distributed", [False, True], ids=["one process", "two processes"])
def test_lightning_trains_to_the_same_weights(distributed, tmp_path):
    lightning = pytest.importorskip("lightning")

    class Classifier(lightning.LightningModule):
        def __init__(self, kind):
            super().__init__()
            self.kind, self.layer = kind, torch.nn.Linear(3 * 32 * 32, 4)

        def training_step(self, batch, _):
            assert type(self.trainer.train_dataloader) is self.kind
            return torch.nn.functional.cross_entropy(self.layer(batch[0].flatten(1)), batch[1])

        def validation_step(self, batch, _):
            self.log("mean", self.layer(batch[0].flatten(1)).mean())

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.01)

    def program(kind):
        dataset = data.TensorDataset(torch.randn(128, 3, 32, 32), torch.randint(4, (128,)))
        model = Classifier(kind)
        trainer = lightning.Trainer(
            accelerator="cpu",
            devices=1 + distributed,
            strategy="ddp_fork" if distributed else "auto",
            max_epochs=2,
            default_root_dir=tmp_path,
            logger=False,
            enable_checkpointing=False,
        )
        trainer.fit(model, kind(dataset, 16, True, num_workers=2), kind(dataset, 64, num_workers=1))
        return dict(model.state_dict())

    in_child(lambda: on_both(program))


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
