"""The backend "shmbuf" of torch.distributed. A string of machines has a letter for each rank."""

import functools
import os
import pickle
import re
import signal
import subprocess
import sys
import tomllib
from pathlib import Path

import numpy as np
import pytest

HERE = Path(__file__).parent
MACHINES = ["aaa", "abac"]


def names(module, prefix):
    return re.findall(rf"^def ({prefix}\w+)", (HERE / f"{module}.py").read_text(), re.MULTILINE)


@pytest.fixture(scope="module")
def outcomes():
    """`outcomes(function, backend, machines)` runs a job, once, and tells how each rank ended."""
    command = [sys.executable, HERE / "backend_ranks.py"]
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, env=environment, **pipes) as server:

        @functools.cache
        def run(*job):
            pickle.dump(job, server.stdin)
            server.stdin.flush()
            return pickle.load(server.stdout)

        yield run


def returned(outcomes):
    failures = [f"{how}: {what}" for how, what in outcomes if how != "returned"]
    assert not failures, "\n".join(failures)
    results = [result for _, result in outcomes]
    if isinstance(results[0], str):
        pytest.skip(results[0].removeprefix("skip: "))
    return results


def assert_same_results(ours, gloos, program):
    for our, gloo in zip(ours, gloos, strict=True):
        if isinstance(gloo[program], str):
            pytest.skip(f"this PyTorch cannot run it on Gloo: {gloo[program].splitlines()[-1]}")
        assert not isinstance(our[program], str), our[program]
        for got, want in zip(our[program], gloo[program], strict=True):
            np.testing.assert_allclose(got, want, rtol=1e-4, atol=1e-5, strict=True)


@pytest.mark.parametrize("machines", MACHINES)
@pytest.mark.parametrize("case", names("backend_cases", "case_"))
def test_collectives(outcomes, case, machines):
    returned(outcomes(f"backend_cases.{case}", "shmbuf", machines))


@pytest.mark.parametrize("case", ["case_reductions", "case_copies", "case_all_to_all"])
def test_a_single_rank(outcomes, case):
    returned(outcomes(f"backend_cases.{case}", "shmbuf", "a"))


@pytest.mark.parametrize("machines", ["aaa", "aabb", "aab"])
@pytest.mark.parametrize("case", names("backend_cases", "death_"))
def test_a_dead_rank_is_an_error_on_the_others(outcomes, case, machines):
    *others, dead = outcomes(f"backend_cases.{case}", "shmbuf", machines)
    returned(others)
    assert dead == ("ended", signal.SIGKILL)


@pytest.mark.parametrize("machines", ["aaaa", "abac"])
@pytest.mark.parametrize("program", names("backend_programs", "program_"))
def test_a_program_gets_gloos_results(outcomes, program, machines):
    ours = returned(outcomes("backend_programs.run_all", "shmbuf", machines))
    gloos = returned(outcomes("backend_programs.run_all", "gloo", "aaaa"))
    assert_same_results(ours, gloos, program)


def test_another_device_may_have_another_backend(outcomes):
    returned(outcomes("backend_cases.beside_another_backend", "cpu:shmbuf,cuda:gloo", "aa"))


def test_the_entry_point_registers_the_name(root, tmp_path, run_python):
    project = tomllib.loads((root / "pyproject.toml").read_text())["project"]
    target = project["entry-points"]["torch.distributed.backends"]["shmbuf"]
    metadata = tmp_path / "shmbuf-0.dist-info"
    metadata.mkdir()
    (metadata / "METADATA").write_text("Name: shmbuf\nVersion: 0\n")
    (metadata / "entry_points.txt").write_text(f"[torch.distributed.backends]\nshmbuf = {target}\n")
    source = """
        import sys
        import torch.distributed as dist

        sys.path.append(sys.argv[1])
        if hasattr(dist.Backend, "_ensure_backend_registered"):
            dist.init_process_group("shmbuf", store=dist.HashStore(), rank=0, world_size=1)
            dist.barrier()
            print(dist.get_backend())
    """
    if not (output := run_python(source, tmp_path)):
        pytest.skip("this PyTorch has no entry points for backends")
    assert output == "shmbuf\n"


def test_a_rank_exits_although_a_future_waits_for_another(tmp_path, run_python):
    run_python(
        """
        import os, sys
        import pytest, shmbuf.torch, torch
        import torch.distributed as dist

        os.environ["GLOO_SOCKET_IFNAME"] = "lo"
        rank = int(os.fork() == 0)
        dist.init_process_group("shmbuf", f"file://{sys.argv[1]}/store", world_size=2, rank=rank)
        if rank:
            dist.all_reduce(torch.ones(3), async_op=True).get_future()
        else:
            with pytest.raises(RuntimeError, match="rank 1 .*has closed"):
                dist.recv(torch.ones(3), 1)
            assert os.wait()[1] == 0
        """,
        tmp_path,
    )


def test_a_pytorch_that_lacks_something_loses_only_the_backend(run_python):
    run_python("""
        import sys
        import pytest
        import torch.distributed as dist

        del dist.Work
        import shmbuf.torch

        assert "shmbuf.torch.distributed._collectives" not in sys.modules
        with pytest.raises(RuntimeError, match="backend cannot use PyTorch.*Work"):
            dist.init_process_group("shmbuf", store=dist.HashStore(), rank=0, world_size=1)
    """)


@pytest.mark.slow
@pytest.mark.timeout(900)
@pytest.mark.parametrize("launcher", ["torchrun", "two_machines.sh"])
def test_the_programs_run_under_torchrun(root, tmp_path, launcher):
    import torch

    if launcher == "torchrun":
        command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=4"]
        command += ["--standalone", "--local-addr=127.0.0.1"]
    elif subprocess.run(["unshare", "-Urn", "true"], capture_output=True).returncode:
        pytest.skip("this user cannot make network namespaces")
    else:
        command = [root / "examples/two_machines.sh"]
    environment = os.environ | {"PYTHON": sys.executable}
    results = []
    for backend in ("shmbuf", "gloo"):
        folder = tmp_path / backend
        folder.mkdir()
        program = [HERE / "backend_programs.py", backend, folder]
        subprocess.run(command + program, env=environment, check=True)
        results.append([torch.load(folder / f"rank-{r}", weights_only=False) for r in range(4)])
    for program, gloos in results[1][0].items():
        if not isinstance(gloos, str):
            assert_same_results(*results, program)


@pytest.mark.slow
@pytest.mark.timeout(3600)
@pytest.mark.parametrize("machines", ["aaaa", "abac", "aaaaaaaa", "abacbbac"])
def test_pytorchs_own_tests_pass_where_they_do_on_gloo(machines):
    """Its cases of subgroups need eight ranks."""
    pytest.importorskip("expecttest")
    subprocess.run(
        [sys.executable, HERE / "backend_upstream.py", "--machines", machines], check=True
    )
