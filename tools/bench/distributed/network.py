"""Runs a function on "machines": forked ranks in network namespaces of their own, on one switch.

Each machine's only link is called "wire". It needs iproute2 and user namespaces, and no root.
"""

import ctypes
import os
import pickle
import signal
import subprocess
import sys
import tempfile
import traceback
from pathlib import Path

import torch
import torch.distributed as dist

CLONE_NEWUSER, CLONE_NEWNET, PR_SET_PDEATHSIG = 0x10000000, 0x40000000, 1
# A larger burst would let a compressed step pass at no cost, on what an idle link had saved up.
LIMIT = "tc qdisc add dev wire root tbf rate 1gbit burst 72kb latency 100ms"
PATH = f"{os.environ['PATH']}:/usr/sbin:/sbin"

_libc = ctypes.CDLL(None, use_errno=True)


def is_possible():
    probe = "ip link add name switch type bridge && ip link add name wire type veth"
    command = f"unshare -Urn sh -c '{probe} && {LIMIT}'"
    return not subprocess.run(
        command, shell=True, env={"PATH": PATH}, capture_output=True
    ).returncode


def bytes_sent():
    """By this machine, with all headers."""
    lines = Path("/proc/self/net/dev").read_text().splitlines()
    return int(next(line for line in lines if "wire:" in line).split(":")[1].split()[8])


def on_machines(count, work, limited=True):
    """What `work()` returns on each of `count` ranks of a Gloo job. `limited` is to 1 Gbit/s."""
    with tempfile.TemporaryDirectory() as folder:
        _wait([_fork(_run_switch, count, work, limited, Path(folder))])
        return [pickle.loads(Path(folder, str(rank)).read_bytes()) for rank in range(count)]


def _run_switch(count, work, limited, folder):
    user, group = os.getuid(), os.getgid()
    _unshare(CLONE_NEWUSER | CLONE_NEWNET)
    for name, text in (
        ("uid_map", f"0 {user} 1"),
        ("setgroups", "deny"),
        ("gid_map", f"0 {group} 1"),
    ):
        Path("/proc/self", name).write_text(text)
    _shell("ip link add name switch up type bridge")
    _wait([_fork(_run_machine, rank, count, work, limited, folder) for rank in range(count)])


def _run_machine(rank, count, work, limited, folder):
    switch = os.open("/proc/self/ns/net", os.O_RDONLY)
    _unshare(CLONE_NEWNET)
    at_switch = f"nsenter --net=/proc/self/fd/{switch}"
    _shell(
        f"{at_switch} ip link add name port{rank} type veth peer name wire netns {os.getpid()}",
        f"{at_switch} ip link set port{rank} master switch up",
        f"ip address add 192.0.2.{rank + 1}/24 dev wire",
        "ip link set wire up",
        "ip link set lo up",
        LIMIT if limited else "true",
        pass_fds=[switch],
    )
    os.environ["GLOO_SOCKET_IFNAME"] = "wire"
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=count)
    (folder / str(rank)).write_bytes(pickle.dumps(work()))
    dist.barrier()


def _shell(*commands, pass_fds=()):
    script = " && ".join(commands)
    subprocess.run(script, shell=True, check=True, env={"PATH": PATH}, pass_fds=pass_fds)


def _unshare(flags):
    if _libc.unshare(flags):
        raise OSError(ctypes.get_errno(), "cannot make a namespace")


def _fork(function, *arguments):
    sys.stdout.flush()
    if child := os.fork():
        return child
    try:
        _libc.prctl(PR_SET_PDEATHSIG, signal.SIGKILL)
        function(*arguments)
        sys.stdout.flush()
        os._exit(0)
    except BaseException:
        traceback.print_exc()
        os._exit(1)


def _wait(children):
    """The first failure ends the caller, and with it the other children."""
    for _ in children:
        if os.waitpid(children[0] if len(children) == 1 else -1, 0)[1]:
            raise RuntimeError("a machine failed")
