"""Runs PyTorch's distributed_test.py, from where it is installed, on the backend "shmbuf".

Every case that would run on Gloo is tried. A failure counts unless the case names Gloo, or fails
on Gloo too.

It needs `expecttest`. In `--machines aabb` each letter is a rank, and equal letters share a
machine. The cases of subgroups need eight ranks.
"""

import argparse
import inspect
import os
import re
import sys
import unittest
from collections import Counter
from pathlib import Path

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("patterns", nargs="*", default=[""], help="regular expressions for the cases")
parser.add_argument("--machines", default="aaaa", help="a letter for each rank")
arguments = parser.parse_args()
SIZE = len(arguments.machines)
os.environ |= {"BACKEND": "gloo", "WORLD_SIZE": str(SIZE), "CUDA_VISIBLE_DEVICES": ""}
os.environ["PYTORCH_PRINT_REPRO_ON_FAILURE"] = "0"

import backend_ranks  # noqa: E402
import torch.distributed as dist  # noqa: E402
from torch.testing._internal import common_distributed, common_utils  # noqa: E402
from torch.testing._internal.distributed import distributed_test  # noqa: E402

SKIP_CODES = {skip.exit_code for skip in common_distributed.TEST_SKIPS.values()}


class Cases(distributed_test.TestDistBackend, distributed_test.DistributedTest._DistTestBase):
    pass


def run_rank(name, backend, folder, rank):
    """What TestDistBackend._run does, without a new interpreter."""
    os.environ |= {"TEMP_DIR": folder, "BACKEND": backend}
    distributed_test.BACKEND = backend
    for each in ("barrier", "test_dir", "init_dir"):
        Path(folder, each).mkdir(exist_ok=True)
    with open(f"{folder}/output", "w") as output:
        os.dup2(output.fileno(), 1)
    backend_ranks.pretend_to_be_on(arguments.machines[rank])
    case = Cases(name)
    case.rank, case.file_name = rank, f"{folder}/store"
    timeout = distributed_test.CUSTOM_PG_TIMEOUT.get(name, 60)
    backend_ranks.join(folder, backend, rank, SIZE, timeout)
    case._barrier()
    common_utils.set_rng_seed(1234)
    try:
        getattr(case, name)()
    except unittest.SkipTest:
        return "skipped"
    except SystemExit as ending:
        if ending.code not in SKIP_CODES:
            raise
        return "skipped"
    case._barrier()
    dist.destroy_process_group()
    return "passed"


def run_case(name, backend):
    """The verdict, and what went wrong."""
    method = getattr(Cases, name)
    if getattr(method, "__unittest_skip__", False) or getattr(method, "_skipped_reason", None):
        return "skipped", ""
    outcomes = backend_ranks.fork_ranks(lambda *place: run_rank(name, backend, *place), SIZE)
    if ("returned", "skipped") in outcomes:
        return "skipped", ""
    failures = [f"{how}: {what}" for how, what in outcomes if how != "returned"]
    return ("failed", "\n".join(failures)) if failures else ("passed", "")


def main():
    verdicts = Counter()
    for name in unittest.defaultTestLoader.getTestCaseNames(Cases):
        if not any(re.search(pattern, name) for pattern in arguments.patterns):
            continue
        verdict, why = run_case(name, "shmbuf")
        if verdict == "failed" and "gloo" in inspect.getsource(getattr(Cases, name)).lower():
            verdict, why = "failed, and names Gloo", why.strip().splitlines()[-1]
        elif verdict == "failed" and run_case(name, "gloo")[0] == "failed":
            verdict, why = "failed, on Gloo too", ""
        verdicts[verdict] += 1
        if verdict != "skipped":
            print(f"{name}: {verdict}\n{why}".strip(), flush=True)
    print(dict(verdicts))
    return bool(verdicts["failed"]) or not verdicts["passed"]


if __name__ == "__main__":
    sys.exit(main())
