"""Waiting for what other processes do. Spawned workers import this, so it stays light."""

import time
from pathlib import Path


def wait_until(condition):
    while not condition():
        time.sleep(0.005)


def is_gone(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] == "Z"
    except (FileNotFoundError, ProcessLookupError):
        return True
