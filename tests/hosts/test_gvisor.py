"""The library under gVisor, whose sandbox sees this machine's files through an overlay."""

import os
import shutil
import subprocess
import sys
import textwrap

import pytest


@pytest.fixture(scope="module")
def sandboxed(tmp_path_factory):
    """Runs a command under runsc, and returns its output."""
    if not shutil.which("runsc"):
        pytest.skip("runsc is not installed")
    state = tmp_path_factory.mktemp("runsc")
    runsc = ["runsc", f"--root={state}", "--network=none", "--ignore-cgroups"]
    runsc += ["--rootless"] * (os.geteuid() != 0) + ["do"]

    def attempt(*command):
        return subprocess.run([*runsc, *command], capture_output=True, text=True, timeout=300)

    def run(*command):
        result = attempt(*command)
        assert result.returncode == 0, result.stdout + result.stderr
        return result.stdout + result.stderr

    trial = attempt("/bin/true")
    if trial.returncode:
        pytest.skip(f"runsc cannot run here: {trial.stderr.strip()[-200:]}")
    return run


def test_the_command_sends_receives_and_saves(sandboxed, tmp_path):
    np = pytest.importorskip("numpy")
    np.save(tmp_path / "in.npy", np.arange(1 << 18, dtype="float32"))
    script = f"""
        cd {tmp_path}
        shmbuf recv job -o out.npy --timeout 60 &
        shmbuf send job in.npy --timeout 60
        wait $!
        cmp in.npy out.npy
        shmbuf doctor
    """
    assert "does not say who a peer is" in " ".join(sandboxed("sh", "-ec", script).split())


def test_channels_queues_groups_and_files_work(sandboxed, build):
    only = "SHMBUF_TEST_ONLY=everything_works_on_this_kernel"
    assert "PASSED  ] 1 test" in sandboxed("env", only, build / "tests/test_hosts_limits")


def test_running_out_of_descriptors_loses_no_message(sandboxed, build):
    only = "SHMBUF_TEST_ONLY=running_out_of_descriptors_loses_no_message"
    assert "PASSED  ] 1 test" in sandboxed("env", only, build / "tests/test_channel_promises")


@pytest.mark.skipif(os.geteuid() != 0, reason="this needs root")
def test_another_user_is_refused(sandboxed):
    script = """
        import os, shmbuf, socket
        listener = shmbuf.listen("/dev/shm/door")
        os.chmod("/dev/shm/door", 0o666)
        os.seteuid(61001)
        try:
            shmbuf.connect("/dev/shm/door")
        except PermissionError as error:
            print(error)
        with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as plain:
            plain.settimeout(60)
            plain.connect("/dev/shm/door")
            print("record", plain.recv(64)[0])
    """
    output = sandboxed(sys.executable, "-c", textwrap.dedent(script))
    assert "cannot prove who listens" in output
    assert "record 2" in output  # CONTROL_REFUSED


@pytest.mark.slow
def test_the_loader_works(sandboxed):
    script = """
        import torch
        from shmbuf.torch import DataLoader
        data = [torch.full((1 << 16,), i) for i in range(64)]
        batches = list(DataLoader(data, batch_size=4, num_workers=2))
        print("equal", torch.equal(torch.cat(batches), torch.stack(data)))
    """
    assert "equal True" in sandboxed(sys.executable, "-c", textwrap.dedent(script))
