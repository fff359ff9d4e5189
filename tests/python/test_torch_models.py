"""Real PyTorch models and optimizers, through channels, files and the store."""

import copy
import importlib.util
import os

import pytest

import shmbuf

torch = pytest.importorskip("torch")


@pytest.fixture(autouse=True)
def _one_thread():
    """On a busy machine, PyTorch's threads take seconds to meet."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


class Training:
    """A model with a tied weight and running statistics, its optimizer and its schedule."""

    def __init__(self, optimizer="AdamW", dtype=torch.float32):
        nn = torch.nn
        self.model = nn.Sequential(
            nn.Embedding(600, 32), nn.BatchNorm1d(32), nn.Dropout(), nn.Linear(32, 600, bias=False)
        ).to(dtype)
        self.model[3].weight = self.model[0].weight
        options = {"SGD": {"momentum": 0.9}, "LBFGS": {"max_iter": 3}}.get(optimizer, {})
        self.optimizer = getattr(torch.optim, optimizer)(self.model.parameters(), 0.01, **options)
        self.schedule = torch.optim.lr_scheduler.MultiStepLR(self.optimizer, [1, 3])

    def loss(self):
        tokens = torch.randint(600, (16,))
        self.optimizer.zero_grad()
        loss = torch.nn.functional.cross_entropy(self.model(tokens), tokens.roll(1))
        loss.backward()
        return loss.detach()

    def train(self, steps):
        for _ in range(steps):
            self.optimizer.step(self.loss)
            self.schedule.step()
        return self

    def state(self):
        parts = {name: part.state_dict() for name, part in vars(self).items()}
        return parts | {"random": torch.get_rng_state()}

    def resume(self, state):
        for name, part in vars(self).items():
            part.load_state_dict(state[name])
        torch.set_rng_state(state["random"])
        return self


def assert_same(ours, theirs):
    assert type(ours) is type(theirs)
    if isinstance(ours, dict):
        assert list(ours) == list(theirs)
        assert getattr(ours, "_metadata", None) == getattr(theirs, "_metadata", None)
        assert_same(list(ours.values()), list(theirs.values()))
    elif isinstance(ours, list | tuple):
        for pair in zip(ours, theirs, strict=True):
            assert_same(*pair)
    elif isinstance(ours, torch.Tensor):
        assert ours.dtype == theirs.dtype and torch.equal(ours, theirs)
    else:
        assert ours == theirs


@pytest.fixture(params=["channel", "file", "mapped file", "store"])
def carry(request, name, tmp_path, store):
    def through(tree, **options):
        if request.param == "store":
            shmbuf.put(name, tree, **options)
            return shmbuf.open(name)
        if request.param != "channel":
            shmbuf.save(tmp_path / "state.shmbuf", tree, **options)
            return shmbuf.load(tmp_path / "state.shmbuf", mmap=request.param != "file")
        with shmbuf.listen(name) as receiver, shmbuf.connect(name) as sender:
            sender.send(tree, **options)
            return receiver.recv(30)

    return through


@pytest.mark.parametrize("codec", [None, "lossless"])
@pytest.mark.parametrize("optimizer", ["AdamW", "SGD", "LBFGS"])
def test_training_resumes_exactly(carry, optimizer, codec):
    first = Training(optimizer).train(2)
    state = carry(first.state(), codec=codec).torch()
    assert_same(state, first.state())
    assert state["model"]["0.weight"] is state["model"]["3.weight"]
    expected = first.train(3).state()
    assert_same(Training(optimizer).resume(state).train(3).state(), expected)


def test_a_state_dict_alone_keeps_its_type_versions_and_ties(carry):
    state = Training(dtype=torch.bfloat16).train(1).model.state_dict()
    message = carry(state, meta=b"mine")
    assert list(message) == list(state) and message.meta == b"mine"
    back = message.torch()
    assert_same(back, state)
    assert back["0.weight"] is back["3.weight"]


def test_readers_of_a_broadcast_each_get_a_private_tie(name):
    state = Training().model.state_dict()
    with shmbuf.listen(name) as learner, shmbuf.connect(name) as one, shmbuf.connect(name) as two:
        learner.wait_peers(2, 30)
        learner.send(state)
        first, second = one.recv(30).torch(), two.recv(30).torch()
    first["0.weight"].zero_()
    assert not first["3.weight"].any()
    assert_same(second, state)


def test_deltas_keep_another_processs_model_the_same(name, start_python):
    training = Training("SGD", torch.bfloat16)
    with shmbuf.listen(name) as learner:
        start_python(
            """
            import sys
            import shmbuf

            with shmbuf.connect(sys.argv[1]) as learner:
                held = learner.recv(60).tree()
                for _ in range(3):
                    shmbuf.decode(learner.recv(60, decode=False), base=held, out=held)
                    learner.send(held, copy=True)
            """,
            name,
        )
        base = copy.deepcopy(training.model.state_dict())
        learner.send(base, timeout=60)
        for _ in range(3):
            state = training.train(1).model.state_dict()
            learner.send(state, codec="delta", base=base)
            assert_same(learner.recv(60).torch(), state)
            base = copy.deepcopy(state)


@pytest.mark.slow
@pytest.mark.skipif(not importlib.util.find_spec("transformers"), reason="needs transformers")
def test_servers_share_a_hugging_face_model_with_no_copy(store, run_python):
    from transformers import AutoModelForCausalLM

    name = "distilbert/distilgpt2"
    model = AutoModelForCausalLM.from_pretrained(name)
    shmbuf.put(name, model.state_dict())
    assert shmbuf.store_entries()[0].size < 330e6
    server = """
        import sys
        import shmbuf, torch
        from transformers import AutoConfig, GPT2LMHeadModel

        config = AutoConfig.from_pretrained(sys.argv[1])
        weights = shmbuf.open(sys.argv[1]).torch()
        model = GPT2LMHeadModel.from_pretrained(None, config=config, state_dict=weights)
        print(model(torch.arange(8)[None]).logits.argmax(-1).tolist())
        assert model.lm_head.weight is model.transformer.wte.weight
        assert all(p.data_ptr() == weights[n].data_ptr() for n, p in model.named_parameters())
        maps = open("/proc/self/smaps").read().split(sys.argv[2])[1:]
        assert maps and all(part.split("Anonymous:")[1].split()[0] == "0" for part in maps)
    """
    expected = f"{model(torch.arange(8)[None]).logits.argmax(-1).tolist()}\n"
    for _ in range(2):
        assert run_python(server, name, os.fspath(store)) == expected
