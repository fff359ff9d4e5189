"""Passes the descriptors that an object needs, such as those of its tensors in shared memory.

The standard library's consumer fetches a descriptor from its producer, which must be alive. Here
the descriptors of one item wait in a mailbox. Several lie in an envelope: a socket in which they
are in flight.
"""

import array
import contextlib
import errno
import os
import socket
from collections.abc import Hashable
from multiprocessing.reduction import DupFd
from typing import Any

from ._native import RawMailboxes, Reference

_ENVELOPE_SIZE = 253  # Linux's SCM_MAX_FD
_MOST_REMEMBERED = 256


def _seal(fds: list[int], opened: contextlib.ExitStack) -> int:
    """One descriptor that holds them all."""
    if len(fds) == 1:
        return fds[0]
    envelopes = []
    for start in range(0, len(fds), _ENVELOPE_SIZE):
        envelope, sender = socket.socketpair(socket.AF_UNIX, socket.SOCK_DGRAM)
        envelopes.append(opened.enter_context(envelope).fileno())
        with sender:
            socket.send_fds(sender, [b"\0"], fds[start : start + _ENVELOPE_SIZE])
    return _seal(envelopes, opened)


def _peek(fd: int) -> list[int]:
    """New descriptors for the contents of an envelope, which keeps them for other items."""
    fds = array.array("i")
    with socket.socket(fileno=os.dup(fd)) as envelope:
        room = socket.CMSG_SPACE(_ENVELOPE_SIZE * fds.itemsize)
        _, records, flags, _ = envelope.recvmsg(1, room, socket.MSG_PEEK | socket.MSG_CMSG_CLOEXEC)
    for _, _, data in records:
        fds.frombytes(data)
    if flags & socket.MSG_CTRUNC:
        _close(list(fds))
        raise OSError(errno.EMFILE, "too many open files to receive tensors in shared memory")
    return list(fds)


def _close(fds: list[int]) -> None:
    while fds:
        os.close(fds.pop())


def _unseal(fds: list[int], count: int) -> None:
    """Replace the envelopes at the start of `fds` by their contents, until there are `count`."""
    while len(fds) < count:
        for _ in range(len(fds)):
            fds += _peek(fds[0])
            os.close(fds.pop(0))


def _attach(*descriptors: Any) -> "Mailboxes":
    return Mailboxes(*(each.detach() for each in descriptors))


class Mailboxes:
    """Those of one queue, pool or loader."""

    def __init__(self, *fds: int) -> None:
        self._mailboxes = RawMailboxes(*fds)
        self._stored: dict[Hashable, tuple[int, int]] = {}

    def __reduce__(self) -> Any:
        return _attach, tuple(map(DupFd, self.descriptors()))

    def descriptors(self) -> tuple[int, int]:
        return self._mailboxes.descriptors()

    def store(self, fds: list[int], locks: Hashable) -> Reference | None:
        """None if there is no room. Items with the same files and locks share a mailbox."""
        key = locks, *((status.st_ino, status.st_dev) for status in map(os.fstat, fds))
        known = self._stored.get(key)
        reference = self._mailboxes.find(*known, True) if known else None
        if reference is None:
            reference = self._store_new(fds)
            if reference is None:
                return None
            if len(self._stored) >= _MOST_REMEMBERED:
                self._stored.clear()
            self._stored[key] = reference.number, reference.serial
        return reference

    def _store_new(self, fds: list[int]) -> Reference | None:
        if len(fds) == 1:
            return self._mailboxes.store(fds[0], 1)
        try:
            with contextlib.ExitStack() as opened:
                return self._mailboxes.store(_seal(fds, opened), len(fds))
        except OSError as error:
            if error.errno != errno.ETOOMANYREFS:
                raise
            return None

    def find(self, number: int, serial: int) -> Reference:
        """The item's own reference, which the caller takes over once it has consumed the item."""
        reference = self._mailboxes.find(number, serial, False)
        if reference is None:
            raise ConnectionError("the descriptors of tensors in shared memory are missing")
        return reference


class Contents:
    """The descriptors in a mailbox. It is opened only if one is asked for."""

    def __init__(self, reference: Reference, count: int) -> None:
        self._reference = reference
        self._count = count
        self._fds: list[int] = []

    def take(self, index: int) -> int:
        if not self._fds:
            self._fds.append(self._reference.open())
            _unseal(self._fds, self._count)
        fd, self._fds[index] = self._fds[index], -1
        return fd

    def close(self) -> None:
        _close([fd for fd in self._fds if fd >= 0])
        del self._reference  # a traceback may keep this object


class MailedFd:
    """Has the method of what `multiprocessing.reduction.DupFd` gives."""

    def __init__(self, contents: Contents, index: int) -> None:
        self._contents = contents
        self._index = index

    def detach(self) -> int:
        return self._contents.take(self._index)
