"""Passes storages in PyTorch's shared memory by their descriptors, so that they stay shared.

PyTorch's consumer fetches a descriptor from its producer, which must be alive. Here the descriptors
of one item wait in a mailbox. Several lie in an envelope: a socket in which they are in flight.
"""

import array
import contextlib
import errno
import os
import socket
import types
from multiprocessing.reduction import DupFd
from typing import Any

import torch

from ._native import Mailboxes, Reference
from ._private import private

_FEATURE = "keep a tensor in PyTorch's shared memory"
reduce_storage, _cache, _WeakReference, _from_cache, _from_fd = (
    private(f"torch.multiprocessing.reductions.{name}", _FEATURE)
    for name in (
        "reduce_storage",
        "shared_cache",
        "StorageWeakRef",
        "storage_from_cache",
        "rebuild_storage_fd",
    )
)

_ENVELOPE_SIZE = 253  # Linux's SCM_MAX_FD
_MOST_REMEMBERED = 256

# A mailbox's number and serial number; for each storage, its file's identity and its size.
Ticket = tuple[int, int, tuple[tuple[tuple[int, int], int], ...]]


def descriptor_of(storage: torch.UntypedStorage) -> int:
    """-1 if it has none, as under the "file_system" strategy."""
    if not (_WeakReference and _from_cache and _from_fd) or not storage.nbytes():
        return -1
    try:
        return int(storage._get_shared_fd())  # type: ignore[attr-defined]
    except (AttributeError, RuntimeError) as error:
        if error.__traceback__ and error.__traceback__.tb_next:  # a signal handler's
            raise
        return -1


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


class SharedStorages:
    """The mailboxes of one queue or loader."""

    def __init__(self, *descriptors: Any) -> None:
        self._mailboxes = Mailboxes(*(each.detach() for each in descriptors))
        self._stored: dict[object, tuple[int, int]] = {}

    def __reduce__(self) -> Any:
        return SharedStorages, tuple(map(DupFd, self._mailboxes.descriptors()))

    def store(self, storages: list[torch.UntypedStorage]) -> tuple[Reference, Ticket] | None:
        """None if there is no room. Items with the same storages share a mailbox."""
        fds = [descriptor_of(storage) for storage in storages]
        files = tuple(
            ((status.st_ino, status.st_dev), storage.nbytes())
            for status, storage in zip(map(os.fstat, fds), storages, strict=True)
        )
        known = self._stored.get(files)
        reference = self._mailboxes.find(*known, True) if known else None
        if reference is None:
            reference = self._store_new(fds)
            if reference is None:
                return None
            if len(self._stored) >= _MOST_REMEMBERED:
                self._stored.clear()
            self._stored[files] = reference.number, reference.serial

        # As with PyTorch's queues, a storage that comes back to this process is not mapped again.
        for (key, _), storage in zip(files, storages, strict=True):
            known_storage = _cache.get(key)
            if known_storage is None or known_storage.expired():
                _cache[key] = _WeakReference(storage)
        return reference, (reference.number, reference.serial, files)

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

    def find(self, ticket: Ticket) -> Reference:
        """The item's own reference, which the caller takes over once it has consumed the item."""
        reference = self._mailboxes.find(ticket[0], ticket[1], False)
        if reference is None:
            raise ConnectionError("the descriptors of tensors in shared memory are missing")
        return reference


def load_storages(reference: Reference, ticket: Ticket) -> list[torch.UntypedStorage]:
    files = ticket[2]
    storages = [_from_cache(torch.UntypedStorage, key) for key, _ in files]
    if all(storage is not None for storage in storages):
        return storages
    fds = [reference.open()]
    try:
        _unseal(fds, len(files))
        fds.reverse()
        source = types.SimpleNamespace(detach=fds.pop)  # PyTorch closes each
        return [_from_fd(torch.UntypedStorage, source, size) for _, size in files]
    finally:
        _close(fds)
