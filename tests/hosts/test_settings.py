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
