"""The sweep's cases for channels, queues, pools and groups. `start` forks their other ends."""

import concurrent.futures
import contextlib
import functools
import multiprocessing
import os
import pickle
import random
import types

import shmbuf.multiprocessing
import torch
import torch.distributed as dist
from sample import Array, Tree, log_uniform

import shmbuf

STANDARD, OURS = multiprocessing.get_context("fork"), shmbuf.multiprocessing.get_context("fork")
COLLECTIVES = ["all_reduce", "broadcast", "all_gather", "reduce_scatter", "all_to_all", "list"]
ends = types.SimpleNamespace()


def answer(receive, reply):
    while True:
        receive()
        reply()


def answer_channel(name):
    with shmbuf.connect(name) as channel:
        answer(lambda: channel.recv().numpy(), channel.send)


def collective(group, seed):
    """The name, and a function that makes our call and Gloo's. Both ranks draw the same."""
    rng = random.Random(seed)
    call, dtype = rng.choice(COLLECTIVES), rng.choice(["float32", "float16", "float64", "int64"])
    array = Array(rng, log_uniform(rng, 200, 8e6), dtype, "plain")
    count = log_uniform(rng, 2, 200)

    def make():
        x = torch.zeros(array.shape[0] * 2, array.shape[1], dtype=getattr(torch, dtype))
        half, out, parts = x[: len(x) // 2].clone(), x.clone(), list(x.view(-1).chunk(count))

        def flat_all_reduce():
            dist.all_reduce(flat := torch.cat(parts))
            torch._foreach_copy_(parts, flat.split([len(part) for part in parts]))

        return {
            "all_reduce": (lambda: group.all_reduce(x), lambda: dist.all_reduce(x)),
            "broadcast": (lambda: group.broadcast(x), lambda: dist.broadcast(x, 0)),
            "all_gather": (
                lambda: group.all_gather(half, out),
                lambda: dist.all_gather(list(out.chunk(2)), half),
            ),
            "reduce_scatter": (
                lambda: group.reduce_scatter(x, out=half),
                lambda: dist.reduce_scatter(half, list(x.chunk(2))),
            ),
            "all_to_all": (
                lambda: group.all_to_all(x, out),
                lambda: dist.all_to_all_single(out, x),
            ),
            "list": (lambda: group.all_reduce(parts), flat_all_reduce),
        }[call]

    return f"{call}-{array}" + (f"-in-{count}" if call == "list" else ""), make


def join(name, folder, rank):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group("gloo", f"file://{folder}/gloo", rank=rank, world_size=2)
    return shmbuf.Group(name, rank, 2, timeout=60)


def follow(orders, *place):
    group = join(*place, 1)
    calls = functools.lru_cache(1)(lambda seed: collective(group, seed)[1]())
    while True:
        seed, side = orders.recv()
        calls(seed)[side]()


@contextlib.contextmanager
def start(folder):
    name = f"sweep-{os.getpid()}-ends"
    with contextlib.ExitStack() as stack:

        def fork(target, *args):
            process = STANDARD.Process(target=target, args=args)
            process.start()
            stack.callback(process.join)
            stack.callback(process.kill)

        ends.pipe, far = STANDARD.Pipe()
        fork(answer, lambda: pickle.loads(far.recv_bytes()), lambda: far.send_bytes(b""))
        ends.pairs, ends.maps = {}, {}
        for context, module in ((OURS, shmbuf.multiprocessing), (STANDARD, concurrent.futures)):
            for kind in ("Queue", "SimpleQueue"):
                there, back = getattr(context, kind)(), getattr(context, kind)()
                fork(answer, there.get, functools.partial(back.put, None))
                ends.pairs[context, kind] = there.put, back.get
            near, other = context.Pipe()
            fork(answer, other.recv, functools.partial(other.send, None))
            ends.pairs[context, "Pipe"] = near.send, near.recv
            ends.maps[context, "Pool"] = stack.enter_context(context.Pool(2)).map
            executor = stack.enter_context(module.ProcessPoolExecutor(2, context))
            executor.submit(int).result()
            ends.maps[context, "Executor"] = executor.map
        ends.orders, orders = STANDARD.Pipe()
        fork(follow, orders, f"{name}-group", folder)
        ends.channel = stack.enter_context(shmbuf.listen(name))
        fork(answer_channel, name)
        ends.group = stack.enter_context(join(f"{name}-group", folder, 0))
        yield


def channel(rng):
    tree = Tree(rng, nested=rng.random() < 0.5)
    yield tree
    data = tree.make()

    def theirs():
        ends.pipe.send_bytes(pickle.dumps(data, 5))
        ends.pipe.recv_bytes()

    yield (lambda: (ends.channel.send(data), ends.channel.recv())), {"Pipe with pickle 5": theirs}


def plain_objects(rng):
    count = log_uniform(rng, 1, 20000)
    kind, make = rng.choice(
        [
            ("ints", lambda: list(range(count))),
            ("records", lambda: [{"id": i, "text": f"line {i}"} for i in range(count // 4 + 1)]),
            ("bytes", lambda: bytes(100 * count)),
            ("str", lambda: "x" * (100 * count)),
        ]
    )
    return f"{count}-{kind}", make


def queue(rng):
    kind, tree = rng.choice(["Queue", "SimpleQueue", "Pipe"]), Tree(rng, rng.random() < 0.5)
    name, make = plain_objects(rng) if rng.random() < 0.5 else (tree, tree.make)
    yield f"{kind}-{name}"
    data = make()

    def trip(put, get):
        return lambda: (put(data), get())

    yield trip(*ends.pairs[OURS, kind]), {"multiprocessing": trip(*ends.pairs[STANDARD, kind])}


def identity(x):
    return x


def pool(rng):
    kind, array = rng.choice(["Pool", "Executor"]), Array(rng, log_uniform(rng, 200, 2e6))
    name, make = plain_objects(rng) if rng.random() < 0.5 else (array, array.make)
    task, count = rng.choice([identity, len]), log_uniform(rng, 1, 60)
    yield f"{kind}-{count}-{task.__name__}-{name}"
    first = make()
    items = [first, *(make() for _ in range(min(count - 1, int(8e6 // len(pickle.dumps(first))))))]

    def run(context):
        return lambda: list(ends.maps[context, kind](task, items))

    yield run(OURS), {"multiprocessing": run(STANDARD)}


def group(rng):
    """Both sides also pay for a message that tells the other rank what to call."""
    seed = rng.randrange(1 << 30)
    name, make = collective(ends.group, seed)
    yield name
    calls = make()

    def run(side):
        return lambda: (ends.orders.send((seed, side)), calls[side]())

    yield run(0), {"Gloo": run(1)}


KINDS = {channel: 24, queue: 24, pool: 16, group: 18}
