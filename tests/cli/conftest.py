"""The command under test is SHMBUF_COMMAND, else the first `shmbuf` on the PATH."""

import ast
import json
import os
import signal
import subprocess
import textwrap
import time
from pathlib import Path

import pytest

TIMEOUT = 60

INTERPRETER = """
import ast, os, sys, threading
import shmbuf
for line in sys.stdin:
    answer = None
    exec(ast.literal_eval(line))
    print(repr(answer), flush=True)
"""


class Command:
    """Runs in the test's own folder, and with its own store."""

    def __init__(self):
        self.path = os.environ.get("SHMBUF_COMMAND", "shmbuf")
        self.started = []

    def start(self, *arguments, env=None, **options):
        streams = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE}
        process = subprocess.Popen(
            [self.path, *map(str, arguments)],
            **(streams | {"stderr": subprocess.PIPE} | options),
            env=os.environ | (env or {}),
        )
        self.started.append(process)
        return process

    def succeeds(self, process, data=None):
        """Waits for a started command, and gives its output as bytes."""
        output, errors = process.communicate(data, timeout=TIMEOUT)
        assert process.returncode == 0, errors
        return output

    def fails(self, process, status=1):
        """Waits for a started command, and gives its complaint."""
        _, errors = process.communicate(timeout=TIMEOUT)
        assert process.returncode == status, errors
        assert errors.startswith(b"shmbuf: ")
        return errors.decode()

    def __call__(self, *arguments, **options):
        return self.succeeds(self.start(*arguments, **options)).decode()

    def error(self, *arguments, status=1, **options):
        return self.fails(self.start(*arguments, **options), status)

    def json(self, *arguments, **options):
        return json.loads(self(*arguments, "--json", **options))

    def listen(self, name, *arguments, **options):
        """Starts `recv`, and waits until it sleeps on the channel."""
        process = self.start("recv", name, *arguments, **options)
        self.await_channel(process.pid, waits_for="message")
        return process

    def await_channel(self, pid, **wanted):
        def found():
            rows = self.json("ls")["channels"]
            return any(r["process"]["pid"] == pid and wanted.items() <= r.items() for r in rows)

        self.until(found)

    @staticmethod
    def until(condition):
        end = time.monotonic() + TIMEOUT
        while not (result := condition()):
            assert time.monotonic() < end, "what the test waited for never happened"
            time.sleep(0.005)
        return result

    def stop(self, pid):
        os.kill(pid, signal.SIGSTOP)
        self.until(lambda: Path(f"/proc/{pid}/stat").read_bytes().rsplit(b") ")[-1][:1] == b"T")


@pytest.fixture
def cli(tmp_path, monkeypatch, store):
    command = Command()
    if os.sep in command.path:
        command.path = os.path.abspath(command.path)
    (tmp_path / "work").mkdir()
    monkeypatch.chdir(tmp_path / "work")
    yield command
    for process in command.started:
        with process:
            process.kill()


class Interpreter:
    """A Python process that runs the statements it is given, and gives back `answer`."""

    def __init__(self, process):
        self.process = process
        self.pid = process.pid

    def begin(self, source):
        print(repr(textwrap.dedent(source)), file=self.process.stdin, flush=True)

    def __call__(self, source):
        self.begin(source)
        line = self.process.stdout.readline()
        assert line, self.process.stderr.read()
        return ast.literal_eval(line)

    def kill(self):
        self.process.kill()
        self.process.wait()


@pytest.fixture
def interpreter(start_python):
    def start(source="", env=None):
        started = Interpreter(start_python(INTERPRETER, env=env))
        started(source)
        return started

    return start


@pytest.fixture
def pair(interpreter, name):
    """Two interpreters, each with `channel`: one that has connected, and the listener."""
    listener = interpreter(f"channel = shmbuf.listen({name!r}, depth=4)")
    sender = interpreter(f"channel = shmbuf.connect({name!r})")
    listener("channel.wait_peers(1)")
    return sender, listener
