"""Options, help, man pages, completion, doctor, and what happens on a terminal."""

import contextlib
import fcntl
import os
import pty
import re
import shutil
import struct
import subprocess
import termios
import time

import numpy as np
import pytest

import shmbuf


def test_every_command_has_help_and_a_man_page(cli, root):
    assert cli("--version") == f"shmbuf {shmbuf.__version__}\n"
    build_file = (root / "tools/meson.build").read_text()
    manual = (root / "docs/commands.md").read_text()
    for command in cli("completion", "--", "").split():
        text, page = cli(command, "--help"), cli("help", command, "--man")
        assert text.startswith(f"Usage: shmbuf {command}") and f"'{command}'" in build_file
        assert max(map(len, text.splitlines())) <= 80
        for option in re.findall(r"^  (?:-\w, )?(--[\w-]+)", text, re.MULTILINE):
            assert option.replace("-", r"\-") in page and option in manual


@pytest.mark.skipif(not shutil.which("groff"), reason="groff is not installed")
def test_man_pages_set_without_warnings(cli):
    for topic in ([], ["recv"], ["completion"]):
        page = cli("help", "--man", *topic)
        done = subprocess.run(
            ["groff", "-man", "-ww", "-Tutf8"], input=page, capture_output=True, text=True
        )
        assert done.stderr == "" and done.stdout


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("sned", "no command 'sned'"),
        ("send x", "needs NAME FILE"),
        ("ls extra", "does not take 'extra'"),
        ("ls --count 1", "no option '--count'"),
        ("ls -xy", "no option '-x'"),
        ("ls --json --prometheus", "choose one"),
        ("recv x --count", "needs a value"),
        ("recv x --count 0", "not '0'"),
        ("recv x --count -1", "not '-1'"),
        ("recv x --count 99999999999999999999", "whole number"),
        ("recv x --timeout nan", "seconds"),
        ("recv x --reduce max", "sum or mean"),
        ("recv x --device gpu", "GPU's number"),
        ("send x y --codec bf17", "bf17"),
        ("send x y --codec threshold:-1", "threshold"),
        ("convert x y --dtype float33", "float33"),
        ("get x", "needs -o"),
    ],
)
def test_a_mistake_in_the_command_line_is_named(cli, arguments, cause):
    assert cause in cli.error(*arguments.split(), status=2)


def test_bash_completes_commands_options_values_and_names(cli, root, name):
    def complete(*words):
        script = """
            source "$0"
            COMP_WORDS=("$@") COMP_CWORD=$(($# - 1))
            _shmbuf
            printf '%s\\n' "${COMPREPLY[@]}"
        """
        arguments = ["bash", "-c", script, root / "tools/cli/shmbuf.bash", cli.path, *words]
        return subprocess.check_output(arguments, text=True).splitlines()

    shmbuf.put("a $(b)", np.ones(1))
    assert complete("re") == ["recv"]
    assert complete("recv", "x", "--re") == ["--reduce"]
    assert complete("send", "--codec", "=", "fp8") == ["fp8e4m3", "fp8e5m2"]
    assert complete("get", "-o", "x", "a") == [r"a\ \$\(b\)"]
    with shmbuf.listen(name):
        assert complete("send", name[:-1]) == [name]


def paths_of(report):
    return {path["name"]: path for path in report["paths"]}


def test_doctor_says_what_is_off_and_how_to_restore_it(cli, store):
    env = {"SHMBUF_WAIT": "poll", "SHMBUF_BUDGET": "64M", "CUDA_VISIBLE_DEVICES": ""}
    report = cli.json("doctor", env=env)
    paths = paths_of(report)
    assert " ".join(paths) == "io_uring huge_pages numa vectors cuda pinning peer_access"
    assert (paths["io_uring"]["on"], paths["io_uring"]["fix"]) == (False, "unset SHMBUF_WAIT")
    assert not paths["cuda"]["on"] and paths["cuda"]["fix"]
    assert shmbuf.get_isa() in paths["vectors"]["why"]
    assert report["limits"]["pool_budget"]["bytes"] == 64 << 20
    assert report["limits"]["store"]["directory"] == str(store) and not store.exists()
    assert re.search(r"io_uring +off .*\n +fix: unset SHMBUF_WAIT", cli("doctor", env=env))
    assert "not a size" in " ".join(cli("doctor", env=env | {"SHMBUF_BUDGET": "lots"}).split())


@pytest.mark.parametrize(
    ("env", "first_row", "fix"),
    [
        ({"CUSIM_PEERS": "full"}, "self direct direct", None),
        ({"CUSIM_PEERS": "partial"}, "self direct unsupported", "nvidia-smi topo"),
        ({"CUSIM_PEERS": "lying"}, "self broken broken", "ACS"),
        ({"SHMBUF_PEER_ACCESS": "0"}, "self off off", "unset SHMBUF_PEER_ACCESS"),
    ],
)
def test_doctor_prints_the_peer_matrix(cli, gpu_env, env, first_row, fix):
    if not gpu_env:
        pytest.skip("only the simulated driver has these topologies")
    env = gpu_env | env | {"CUSIM_DEVICES": "3"}
    report = cli.json("doctor", env=env)
    paths = paths_of(report)
    assert report["gpus"][0]["peers"] == first_row.split()
    assert paths["pinning"]["on"] and "simulated" in paths["cuda"]["why"]
    assert fix in paths["peer_access"]["fix"] if fix else paths["peer_access"]["on"]
    assert f"cuda:0 {first_row}" in " ".join(cli("doctor", env=env).split())


@pytest.fixture
def terminal():
    """Both sides of a terminal of 80 by 24."""
    outer, inner = pty.openpty()
    fcntl.ioctl(inner, termios.TIOCSWINSZ, struct.pack("4H", 24, 80, 0, 0))
    os.set_blocking(outer, False)
    yield outer, inner
    os.close(outer)
    os.close(inner)


def read_until(cli, outer, wanted):
    shown = bytearray()

    def arrived():
        with contextlib.suppress(BlockingIOError):
            shown.extend(os.read(outer, 65536))
        return wanted in shown

    cli.until(arrived)
    return bytes(shown)


def test_top_draws_on_a_terminal_and_quits_on_q(cli, terminal, pair, name):
    outer, inner = terminal
    before = termios.tcgetattr(inner)
    top = cli.start("top", name, stdin=inner, stdout=inner, env={"TERM": "xterm"})
    shown = read_until(cli, outer, b"q quits")
    assert all(f"[{interpreter.pid}]".encode() in shown for interpreter in pair)
    os.write(outer, b"q")
    cli.succeeds(top)
    assert termios.tcgetattr(inner) == before
    assert "--batch" in cli.error("top", stdin=inner, stdout=inner, env={"TERM": "no-such"})


def test_long_work_shows_a_bar_on_a_terminal(cli, terminal, name):
    outer, inner = terminal
    receiver = cli.listen(name, "--count", 2, "--reduce", "sum", "-o", "sum.npy", stderr=inner)
    time.sleep(0.3)
    with shmbuf.connect(name) as channel:
        channel.send(np.ones(1))
        assert b"receiving [###" in read_until(cli, outer, b"1 of 2 messages")
        channel.send(np.ones(1))
    read_until(cli, outer, b"received 2 messages")
    cli.succeeds(receiver)


def test_binary_data_is_kept_off_a_terminal(cli, terminal):
    np.save("x.npy", np.ones(1))
    assert "terminal" in cli.error("convert", "x.npy", "-", stdout=terminal[1])
    assert "terminal" in cli.error("convert", "-", "y.npy", stdin=terminal[1])
