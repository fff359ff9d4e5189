"""Runs a function on the ranks of a job, as forked children, so that PyTorch is imported once.

As a program it reads pickled calls of `run` and answers them, for a parent that must not fork.
"""

import datetime
import faulthandler
import functools
import gc
import importlib
import os
import pickle
import sys
import tempfile
import traceback
from pathlib import Path

import torch
import torch._dynamo  # the optimizers import it on first use, which each rank would pay for
import torch.distributed as dist
from shmbuf.torch.distributed import _collectives

os.environ["GLOO_SOCKET_IFNAME"] = "lo"
torch.set_num_threads(1)


def join(folder, backend, rank, size, timeout=60):
    timeout = datetime.timedelta(seconds=timeout)
    dist.init_process_group(backend, f"file://{folder}/store", timeout, size, rank)


def fork_ranks(work, size, limit=100):
    """Each rank's ("returned", value), ("raised", traceback) or ("ended", wait status)."""
    with tempfile.TemporaryDirectory() as folder:
        gc.freeze()  # a collection in a child would copy the whole heap
        children = []
        for rank in range(size):
            if pid := os.fork():
                children.append(pid)
                continue
            try:
                faulthandler.enable()
                faulthandler.dump_traceback_later(limit, exit=True)
                try:
                    outcome = pickle.dumps(("returned", work(folder, rank)))
                except BaseException:
                    outcome = pickle.dumps(("raised", traceback.format_exc()))
                Path(folder, f"outcome-{rank}").write_bytes(outcome)
            finally:
                os._exit(0)
        statuses = [os.waitpid(pid, 0)[1] for pid in children]
        return [
            ("ended", status)
            if status
            else pickle.loads(Path(folder, f"outcome-{rank}").read_bytes())
            for rank, status in enumerate(statuses)
        ]


def pretend_to_be_on(machine):
    _collectives.Machines = functools.partial(_collectives.Machines, label=machine)


def run(function, backend, machines):
    """Call "module.function" with a folder on every rank. `machines` has a letter for each rank."""
    module, name = function.split(".")
    function = getattr(importlib.import_module(module), name)

    def work(folder, rank):
        pretend_to_be_on(machines[rank])
        join(folder, backend, rank, len(machines))
        dist.barrier()  # Gloo fails on a rank that is still connecting when another leaves
        result = function(Path(folder))
        if dist.is_initialized():
            dist.destroy_process_group()
        return result

    return fork_ranks(work, len(machines))


if __name__ == "__main__":
    with os.fdopen(os.dup(1), "wb") as answers:
        os.dup2(2, 1)
        while sys.stdin.buffer.peek():
            pickle.dump(run(*pickle.load(sys.stdin.buffer)), answers)
            answers.flush()
