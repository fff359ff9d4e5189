"""Python programs under a locale with a decimal comma, and under `ulimit -f`."""

import os
import shutil
import subprocess
import sys
import textwrap

import pytest


def run(script, **variables):
    command = [sys.executable, "-c", textwrap.dedent(script)]
    result = subprocess.run(command, env=os.environ | variables, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result.stdout


@pytest.fixture(scope="module")
def in_german(tmp_path_factory):
    """Runs a script that has set the locale before it imports shmbuf."""
    folder = tmp_path_factory.mktemp("locales")
    command = ["localedef", "-i", "de_DE", "-f", "ISO-8859-1", folder / "de_DE"]
    if not shutil.which("localedef") or subprocess.run(command, capture_output=True).returncode:
        pytest.skip("this needs the package locales")
    start = """
        import locale
        locale.setlocale(locale.LC_NUMERIC, "de_DE")
        assert locale.str(1.5) == "1,5"
        import shmbuf
    """
    return lambda script, **variables: run(
        textwrap.dedent(start) + textwrap.dedent(script), LOCPATH=str(folder), **variables
    )


def test_sizes_are_read_with_a_decimal_point(in_german):
    assert in_german("print(shmbuf.Pool().stats().budget)", SHMBUF_BUDGET="1.5G") == f"{3 << 29}\n"


def test_messages_and_signatures_have_a_decimal_point(in_german):
    script = """
        import inspect, shmbuf.ops
        for call in lambda: shmbuf.connect("absent", timeout=0.01), lambda: shmbuf.zeros(3 << 47):
            try:
                call()
            except (TimeoutError, MemoryError) as error:
                print(error)
        for each in vars(shmbuf.ops).values():
            if inspect.isbuiltin(each) and each.__text_signature__:
                inspect.signature(each)
    """
    output = in_german(script)
    assert "after 0.01 s" in output and "1.5 PiB" in output


def test_records_raise_no_signal_under_a_file_size_limit():
    script = """
        import resource, shmbuf, signal
        signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
        resource.setrlimit(resource.RLIMIT_FSIZE, (3 << 20, 3 << 20))
        print(len(shmbuf.SharedList(bytes(1 << 16) for _ in range(40))))
        try:
            shmbuf.SharedList(bytes(1 << 16) for _ in range(80))
        except MemoryError as error:
            print(error)
    """
    output = run(script)
    assert output.startswith("40\n") and "ulimit -f" in output


def test_the_loader_and_the_queue_work_under_a_file_size_limit():
    script = """
        import resource, torch, shmbuf.torch
        resource.setrlimit(resource.RLIMIT_FSIZE, (16 << 20, 16 << 20))
        data = [torch.full((1 << 18,), float(i)) for i in range(40)]
        loaded = list(shmbuf.torch.DataLoader(data, batch_size=None, num_workers=1))
        queue = shmbuf.torch.Queue()
        for item in loaded:
            queue.put(item)
        print(all(torch.equal(queue.get(), item) for item in data))
    """
    assert run(script) == "True\n"
