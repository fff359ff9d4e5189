"""A stand-in for `multiprocessing.Pipe`. The other names are `multiprocessing.connection`'s.

A connection is a socket, so it can be polled, and reports a close or a death as the standard one
does. Small messages go through it in the standard format. For a larger one the sender has a queue,
and writes only a notice, which carries that queue's descriptors.
"""

import array
import errno
import functools
import io
import itertools
import multiprocessing.connection
import os
import pickle
import select
import socket
import struct
import threading
from collections.abc import Hashable
from multiprocessing.reduction import DupFd
from typing import Any

from ._mailboxes import Mailboxes
from ._native import LARGEST_INLINE, PickledBatch, RawQueue, Reference, is_plain, receive_frame
from ._pickling import pack, unpack_first
from .queues import most_unread

_HEADER = struct.Struct("!i")  # a size, or one of these
_LONG, _OBJECT_NOTICE, _BYTES_NOTICE = -1, -2, -3
_NOTICE = struct.Struct("!iI")  # its kind, and its batch's tag
_WAIT_FOR_ALL = int(socket.MSG_WAITALL)

# Unread ones. Their descriptors are in flight, and `ulimit -n` limits a user's.
_MOST_NOTICES = 8

# How often a sender that waits for room checks whether the other end is still there.
_CHECK_SECONDS = 0.1


def __getattr__(name: str) -> Any:
    return getattr(multiprocessing.connection, name)


class _BorrowedSocket(socket.socket):
    def __del__(self) -> None:
        """The descriptor is the connection's."""


class _Outbox:
    """One process's large messages. Its memory is made with the first."""

    def __init__(self) -> None:
        self.pid = os.getpid()
        self.tags = itertools.count()
        self.lock = threading.RLock()  # so that the notices are in the order of the batches

    @functools.cached_property
    def queue(self) -> RawQueue:
        return RawQueue()

    @functools.cached_property
    def mailboxes(self) -> Mailboxes:
        return Mailboxes()

    def store(self, fds: list[int], locks: Hashable) -> Reference | None:
        with self.lock:
            return self.mailboxes.store(fds, locks)


class Connection(multiprocessing.connection.Connection):
    """One end of a `Pipe`."""

    _handle: int

    def __init__(self, handle: int, readable: bool = True, writable: bool = True) -> None:
        super().__init__(handle, readable, writable)
        self._socket = _BorrowedSocket(socket.AF_UNIX, socket.SOCK_STREAM, 0, handle)
        if self._socket.gettimeout() is not None:  # socket.setdefaulttimeout() is in force
            self._socket.setblocking(True)
        self._outbox = _Outbox()
        self._inbox: tuple[int, RawQueue, Mailboxes] | None = None  # the last sender's, by inode

    def __reduce__(self) -> Any:
        return _attach, (DupFd(self.fileno()), self.readable, self.writable)

    def _close(self) -> None:
        self._outbox, self._inbox = _Outbox(), None
        self._socket.close()

    def send(self, obj: object) -> None:
        if self._handle is None or not self._writable:  # type: ignore[attr-defined]
            self._check_closed()  # type: ignore[attr-defined]
            self._check_writable()  # type: ignore[attr-defined]
        if is_plain(obj):
            self._send_frame(pickle.dumps(obj))
        else:
            self._send_object(obj, _OBJECT_NOTICE)

    def _send_frame(self, data: Any) -> None:
        frame = _HEADER.pack(len(data)) + data
        sent = os.write(self._handle, frame)
        if sent < len(frame):
            self._socket.sendall(frame[sent:])

    def _send_bytes(self, data: Any) -> None:
        if len(data) <= LARGEST_INLINE:
            self._send_frame(data)
        else:
            self._send_object(pickle.PickleBuffer(data), _BYTES_NOTICE)

    def _send_object(self, obj: object, notice: int) -> None:
        outbox = self._outbox
        if outbox.pid != os.getpid():
            outbox = self._outbox = _Outbox()
        batch = pack(obj, outbox, next(outbox.tags) % 2**32)
        if plain := batch.plain:
            self._send_frame(plain)
            return
        with outbox.lock:
            self._await_room(outbox.queue, batch)
            fds = array.array("i", outbox.queue.descriptors() + outbox.mailboxes.descriptors())
            outbox.queue.requeue(batch)
            rights = socket.SOL_SOCKET, socket.SCM_RIGHTS, fds
            self._socket.sendmsg([_NOTICE.pack(notice, batch.tag)], [rights])

    def _await_room(self, queue: RawQueue, batch: PickledBatch) -> None:
        while not queue.await_length(min(most_unread(batch), _MOST_NOTICES), _CHECK_SECONDS):
            hang_up = select.poll()
            hang_up.register(self._handle, 0)
            if hang_up.poll(0):
                raise BrokenPipeError(errno.EPIPE, os.strerror(errno.EPIPE))

    def recv(self) -> Any:
        if self._handle is None or not self._readable:  # type: ignore[attr-defined]
            self._check_closed()  # type: ignore[attr-defined]
            self._check_readable()  # type: ignore[attr-defined]
        frame = receive_frame(self._handle)
        if isinstance(frame, bytes):
            return pickle.loads(frame)
        size = self._read_size(frame[0])
        if size >= 0:
            return pickle.loads(self._read(size, frame[1]))
        received = self._take(frame[2])
        return received if size == _OBJECT_NOTICE else pickle.loads(received)

    def _recv_bytes(self, maxsize: int | None = None) -> io.BytesIO | None:
        frame = receive_frame(self._handle, LARGEST_INLINE if maxsize is None else maxsize)
        if isinstance(frame, bytes):
            data = frame
        elif (size := self._read_size(frame[0])) < 0:
            received = self._take(frame[2])
            data = bytes(received) if size == _BYTES_NOTICE else pickle.dumps(received)
        elif maxsize is None or size <= maxsize:
            data = self._read(size, frame[1])
        else:
            return None
        file = io.BytesIO(data)
        size = file.seek(0, os.SEEK_END)
        return file if maxsize is None or size <= maxsize else None

    def _read(self, size: int, start: bytes = b"") -> bytes:
        while len(start) < size:
            more = self._socket.recv(size - len(start), _WAIT_FOR_ALL)
            if not more:
                raise OSError("got end of file during message")
            start += more
        return start

    def _read_size(self, start: bytes) -> int:
        if not start:
            raise EOFError
        size: int = _HEADER.unpack(self._read(_HEADER.size, start))[0]
        return int.from_bytes(self._read(8), "big") if size == _LONG else size

    def _take(self, rights: bytes) -> Any:
        fds = list(array.array("i", rights))
        try:
            tag = int.from_bytes(self._read(_NOTICE.size - _HEADER.size), "big")
            if len(fds) < 4:
                raise OSError(errno.EMFILE, "too many open files to receive a large message")
            inode, inbox = os.fstat(fds[0]).st_ino, self._inbox
            if inbox is None or inbox[0] != inode:
                queue = RawQueue(fd=fds.pop(0), gpu_fd=fds.pop(0))
                inbox = self._inbox = inode, queue, Mailboxes(fds.pop(0), fds.pop(0))
        finally:
            for fd in fds:
                os.close(fd)

        # Ahead of it may lie batches whose send or receive an exception has cut short.
        taken: list[PickledBatch] = []
        while inbox[1].get(taken, 0):
            if taken[0].tag == tag:
                return unpack_first(taken, inbox[2], retry=False)
            taken.clear()
        raise OSError("a message was lost, as two readers used the connection at once")


def _attach(descriptor: Any, readable: bool, writable: bool) -> Connection:
    return Connection(descriptor.detach(), readable, writable)


def Pipe(duplex: bool = True) -> tuple[Connection, Connection]:
    """Two connected ends. Without `duplex`, the first only receives and the second only sends."""
    first, second = socket.socketpair()
    return Connection(first.detach(), True, duplex), Connection(second.detach(), duplex, True)
