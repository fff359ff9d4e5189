"""Under real training libraries, the batches are the stock ones, and come through shmbuf.

`tools/dev trainers` installs the libraries, and runs these.
"""

import pytest

torch = pytest.importorskip("torch")

import numpy as np  # noqa: E402
import shmbuf.torch  # noqa: E402
from torch.utils import data  # noqa: E402
from torch_helpers import (  # noqa: E402
    LARGE,
    WAYS,
    Samples,
    assert_same,
    in_child,
    is_lent,
    loader_class,
    numbered,
)

pytestmark = [
    pytest.mark.slow,
    pytest.mark.timeout(900),
    pytest.mark.filterwarnings("ignore::UserWarning", "ignore::DeprecationWarning"),
]


def compare(way, program, stock=data.DataLoader):
    """`program(kind, see)` calls `see` with each batch's images, and returns any other result."""

    def run(kind):
        seen, lent = [], set()

        def see(images):
            seen.append(images.clone())
            lent.add(is_lent(images))

        torch.manual_seed(3)
        return (seen, program(kind, see)), lent

    def both():
        with loader_class(way, stock) as kind:
            ours, ours_lent = run(kind)
        theirs, theirs_lent = run(stock)
        assert (ours_lent, theirs_lent) == ({True}, {False})
        assert_same(ours, theirs)

    in_child(both)  # the libraries keep global state


def noisy(index):
    return torch.randn(LARGE) + index, index % 4


@pytest.mark.parametrize("stateful", [False, True], ids=["plain", "stateful"])
@pytest.mark.parametrize("way", WAYS)
def test_accelerate_prepares_a_loader_and_skips_its_first_batches(way, stateful):
    accelerate = pytest.importorskip("accelerate")
    if stateful:
        pytest.importorskip("torchdata")

    def program(kind, see):
        config = accelerate.DataLoaderConfiguration(use_stateful_dataloader=stateful)
        accelerator = accelerate.Accelerator(cpu=True, dataloader_config=config)
        loader = accelerator.prepare(kind(Samples(24, noisy), 4, shuffle=True, num_workers=2))
        counts = []
        for each in (loader, accelerator.skip_first_batches(loader, 2), loader):
            counts.append(len([see(images) for images, _ in each]))
        assert counts == [6, 4, 6]

    compare(way, program)


@pytest.mark.parametrize("way", WAYS)
def test_hugging_faces_trainer_trains_evaluates_and_resumes(way, tmp_path):
    pytest.importorskip("accelerate")
    transformers = pytest.importorskip("transformers")
    dataset = Samples(24, lambda index: dict(zip(("pixels", "labels"), noisy(index), strict=True)))

    def program(kind, see):
        class Classifier(torch.nn.Linear):
            def forward(self, pixels, labels):
                see(pixels)
                logits = super().forward(pixels.flatten(1))
                return torch.nn.functional.cross_entropy(logits, labels), logits

        class WithOwnLoaders(transformers.Trainer):
            def get_train_dataloader(self):
                loader = kind(dataset, 4, collate_fn=self.data_collator, num_workers=2)
                return self.accelerator.prepare(loader)

            def get_eval_dataloader(self, _=None):
                return self.get_train_dataloader()

        arguments = transformers.TrainingArguments(
            tmp_path,
            per_device_train_batch_size=4,
            num_train_epochs=2,
            dataloader_num_workers=2,
            save_steps=4,
            use_cpu=True,
            report_to=[],
        )
        weights = []
        for checkpoint in (None, str(tmp_path / "checkpoint-4")):
            model = Classifier(3 * 64 * 64, 4)
            trainer_class = transformers.Trainer if way == "install" else WithOwnLoaders
            trainer = trainer_class(model, arguments, train_dataset=dataset, eval_dataset=dataset)
            trainer.train(resume_from_checkpoint=checkpoint)
            weights.append((model.weight.detach(), trainer.evaluate()["eval_loss"]))
        return weights

    compare(way, program)


@pytest.mark.parametrize("distributed", [False, True], ids=["one process", "two processes"])
@pytest.mark.parametrize("way", WAYS)
def test_lightning_trains_to_the_same_weights(way, distributed, tmp_path):
    lightning = pytest.importorskip("lightning")

    class Classifier(lightning.LightningModule):
        """What it sees is kept in buffers, which come back from the first rank's process."""

        def __init__(self):
            super().__init__()
            self.layer = torch.nn.Linear(3 * 64 * 64, 4)
            self.register_buffer("lent", torch.zeros(2))

        def training_step(self, batch, _):
            self.lent[int(is_lent(batch[0]))] += 1
            return torch.nn.functional.cross_entropy(self.layer(batch[0].flatten(1)), batch[1])

        def validation_step(self, batch, _):
            self.lent[int(is_lent(batch[0]))] += 1

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.01)

    def fit(kind):
        torch.manual_seed(3)
        dataset, model = Samples(32, noisy), Classifier()
        trainer = lightning.Trainer(
            accelerator="cpu",
            devices=1 + distributed,
            strategy="ddp_fork" if distributed else "auto",
            max_epochs=2,
            default_root_dir=tmp_path,
            logger=False,
            enable_checkpointing=False,
        )
        trainer.fit(model, kind(dataset, 4, True, num_workers=2), kind(dataset, 8, num_workers=1))
        return dict(model.layer.state_dict()), model.lent.bool().tolist()

    def both():
        torch.cuda._is_in_bad_fork = lambda: False  # an earlier test has looked for a GPU
        with loader_class(way) as kind:
            ours, ours_lent = fit(kind)
        theirs, theirs_lent = fit(data.DataLoader)
        assert (ours_lent, theirs_lent) == ([False, True], [True, False])
        assert_same(ours, theirs)

    in_child(both)


@pytest.mark.parametrize("multi_epochs", [False, True], ids=["plain", "multi-epochs"])
@pytest.mark.parametrize("prefetcher", [False, True], ids=["default collate", "fast collate"])
def test_timm_creates_a_loader(prefetcher, multi_epochs):
    timm_data = pytest.importorskip("timm.data")
    image = pytest.importorskip("PIL.Image")
    pixels = np.random.default_rng(0).integers(256, size=(16, 80, 80, 3), dtype=np.uint8)

    def program(_, see):
        dataset = Samples(16, lambda i: (dataset.transform(image.fromarray(pixels[i])), i))
        loader = timm_data.create_loader(
            dataset,
            LARGE,
            4,
            is_training=True,
            use_prefetcher=prefetcher,
            use_multi_epochs_loader=multi_epochs,
            num_workers=2,
            device=torch.device("cpu"),
        )
        for _ in range(2):
            for images, _ in loader.loader if prefetcher else loader:
                see(images)
        return list(loader)

    compare("install", program)


class Resumable(data.IterableDataset):
    position = 0

    def __iter__(self):
        while self.position < 12:
            self.position += 1
            yield numbered(100 * data.get_worker_info().id + self.position)
        self.position = 0

    def state_dict(self):
        return {"position": torch.tensor(self.position)}

    def load_state_dict(self, state):
        self.position = int(state["position"])


@pytest.mark.parametrize("persistent", [False, True], ids=["new workers", "persistent"])
@pytest.mark.parametrize("iterable", [False, True], ids=["map", "iterable"])
@pytest.mark.parametrize("way", ["context", "install"])
def test_a_stateful_loader_is_saved_and_resumed_in_mid_epoch(way, iterable, persistent):
    stateful = pytest.importorskip("torchdata.stateful_dataloader")

    def program(kind, see):
        def make():
            dataset = Resumable() if iterable else Samples(24, numbered)
            return kind(dataset, 3, not iterable, num_workers=2, persistent_workers=persistent)

        first, resumed, rest = make(), make(), []
        for number, batch in enumerate(first):
            see(batch[0])
            if number == 2:
                resumed.load_state_dict(first.state_dict())
            elif number > 2:
                rest.append(batch)
        again = list(resumed)
        assert len(again) == 5
        assert_same(again, rest)
        for images, _ in (*again, *resumed):
            see(images)

    compare(way, program, stateful.StatefulDataLoader)


def test_a_stateful_loader_raises_for_a_batch_that_cannot_be_pickled():
    stateful = pytest.importorskip("torchdata.stateful_dataloader")
    loader = stateful.StatefulDataLoader(
        range(2),
        num_workers=1,
        collate_fn=lambda samples: samples[0] or (each for each in ()),
        multiprocessing_context=shmbuf.torch.loader_context(),
    )
    batches = iter(loader)
    with pytest.raises(TypeError, match="cannot pickle 'generator'"):
        next(batches)
    assert list(batches) == [1]
