"""A stand-in for `multiprocessing.Pipe`. The other names are `multiprocessing.connection`'s.

A connection is a socket or a pipe, as the standard one is, so it can be polled, holds as many small
messages, and reports a close or a death. For a larger message the sender has a queue, and writes
only a notice, with that queue's descriptors. A pipe has a socket beside it to carry those.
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
import stat
import struct
import threading
from collections.abc import Callable, Hashable, Iterable
from multiprocessing.reduction import DupFd
from typing import Any

from ._mailboxes import Mailboxes
from ._native import (
    LARGEST_INLINE,
    PickledBatch,
    RawQueue,
    Reference,
    batch_from_inline,
    is_plain,
    receive_frame,
)
from ._pickling import pack, unpack_first
from .queues import most_unread

_HEADER = struct.Struct("!i")  # a size, or one of these
_LONG, _OBJECT_NOTICE, _BYTES_NOTICE, _INLINE_BATCH = -1, -2, -3, -4
_NOTICE = struct.Struct("!iI")  # its kind, and its batch's tag or an inline batch's size
_NOTICE_FDS = 4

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
        self.tags = itertools.count(int.from_bytes(os.urandom(4)))  # unlike another sender's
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
    _is_pipe = False
    _socket: socket.socket | None = None
    _recv: Callable[[int], io.BytesIO]
    _send: Callable[[bytes], None]

    def __init__(
        self, handle: int, readable: bool = True, writable: bool = True, beside: int = -1
    ) -> None:
        """A pipe with no socket `beside` it sends everything in the standard format."""
        super().__init__(handle, readable, writable)
        self._early: dict[int, bytes] = {}  # descriptors that came ahead of their notices, by tag
        self._is_pipe = not stat.S_ISSOCK(os.fstat(handle).st_mode)
        if (fd := beside if self._is_pipe else handle) >= 0:
            self._socket = _BorrowedSocket(fileno=fd)
            if self._socket.gettimeout() is not None:  # socket.setdefaulttimeout() is in force
                self._socket.setblocking(True)
        self._outbox = _Outbox()
        self._inbox: tuple[int, RawQueue, Mailboxes] | None = None  # the last sender's, by inode

    def __reduce__(self) -> Any:
        handle = DupFd(self.fileno())
        beside = DupFd(self._socket.fileno()) if self._is_pipe and self._socket else None
        return _attach, (handle, self.readable, self.writable, beside)

    def _close(self) -> None:
        self._outbox, self._inbox = _Outbox(), None
        while self._early:
            _close_all(array.array("i", self._early.popitem()[1]))
        if self._socket:
            self._socket.close()
        if self._is_pipe:
            os.close(self._handle)

    def send(self, obj: object) -> None:
        if self._handle is None or not self._writable:  # type: ignore[attr-defined]
            self._check_closed()  # type: ignore[attr-defined]
            self._check_writable()  # type: ignore[attr-defined]
        if is_plain(obj):
            self._send_frame(pickle.dumps(obj))
        elif self._socket:
            self._send_object(obj, _OBJECT_NOTICE, self._socket)
        else:
            super().send(obj)

    def _send_frame(self, data: Any) -> None:
        frame = _HEADER.pack(len(data)) + data
        if (sent := os.write(self._handle, frame)) < len(frame):
            self._send(frame[sent:])

    def _send_bytes(self, data: Any) -> None:
        if len(data) <= LARGEST_INLINE:
            self._send_frame(data)
        elif self._socket:
            self._send_object(pickle.PickleBuffer(data), _BYTES_NOTICE, self._socket)
        else:
            super()._send_bytes(data)  # type: ignore[misc]

    def _send_object(self, obj: object, kind: int, carrier: socket.socket) -> None:
        outbox = self._outbox
        if outbox.pid != os.getpid():
            outbox = self._outbox = _Outbox()
        batch = pack(obj, outbox, next(outbox.tags) % 2**32)
        if plain := batch.plain:
            self._send_frame(plain)
            return
        if inline := batch.inline:
            self._send(_NOTICE.pack(_INLINE_BATCH, len(inline)) + inline)
            return
        notice = _NOTICE.pack(kind, batch.tag)
        with outbox.lock:
            self._await_room(outbox.queue, batch)
            fds = array.array("i", outbox.queue.descriptors() + outbox.mailboxes.descriptors())
            outbox.queue.requeue(batch)
            rights = socket.SOL_SOCKET, socket.SCM_RIGHTS, fds
            carrier.sendmsg([notice], [rights])
            if self._is_pipe:
                self._send(notice)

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
        frame = receive_frame(self._handle, self._is_pipe)
        if isinstance(frame, bytes):
            return pickle.loads(frame)
        size = self._read_size(frame[0])
        if size >= 0:
            return pickle.loads(self._read(size, frame[1]))
        received = self._take(size, frame[2])
        return pickle.loads(received) if size == _BYTES_NOTICE else received

    def _recv_bytes(self, maxsize: int | None = None) -> io.BytesIO | None:
        most = LARGEST_INLINE if maxsize is None else maxsize
        frame = receive_frame(self._handle, self._is_pipe, most)
        if isinstance(frame, bytes):
            data = frame
        elif (size := self._read_size(frame[0])) < 0:
            received = self._take(size, frame[2])
            data = bytes(received) if size == _BYTES_NOTICE else pickle.dumps(received)
        elif maxsize is None or size <= maxsize:
            data = self._read(size, frame[1])
        else:
            return None
        file = io.BytesIO(data)
        size = file.seek(0, os.SEEK_END)
        return file if maxsize is None or size <= maxsize else None

    def _read(self, size: int, start: bytes = b"") -> bytes:
        try:
            return start + self._recv(size - len(start)).getvalue()
        except EOFError:
            raise OSError("got end of file during message") from None

    def _read_size(self, start: bytes) -> int:
        if not start:
            raise EOFError
        size: int = _HEADER.unpack(self._read(_HEADER.size, start))[0]
        return int.from_bytes(self._read(8), "big") if size == _LONG else size

    def _rights_beside(self, tag: int) -> bytes:
        """They were sent before their notice. Those of other senders may lie ahead."""
        if not self._socket:
            raise OSError("a large message needs the connection itself, and not just its fileno()")
        room = socket.CMSG_SPACE(_NOTICE_FDS * _HEADER.size)
        while tag not in self._early:
            notice, records, _, _ = self._socket.recvmsg(
                _NOTICE.size, room, socket.MSG_CMSG_CLOEXEC | socket.MSG_DONTWAIT
            )
            self._early[_NOTICE.unpack(notice)[1]] = records[0][2] if records else b""
        return self._early.pop(tag)

    def _take(self, kind: int, rights: bytes) -> Any:
        fds = list(array.array("i", rights))
        try:
            tag = int.from_bytes(self._read(_NOTICE.size - _HEADER.size), "big")
            if kind == _INLINE_BATCH:
                return unpack_first([batch_from_inline(self._read(tag))])
            if self._is_pipe:
                fds += array.array("i", self._rights_beside(tag))
            if len(fds) < _NOTICE_FDS:
                raise OSError(errno.EMFILE, "too many open files to receive a large message")
            inode, inbox = os.fstat(fds[0]).st_ino, self._inbox
            if inbox is None or inbox[0] != inode:
                queue = RawQueue(fd=fds.pop(0), gpu_fd=fds.pop(0))
                inbox = self._inbox = inode, queue, Mailboxes(fds.pop(0), fds.pop(0))
        finally:
            _close_all(fds)

        # Ahead of it may lie batches whose send or receive an exception has cut short.
        taken: list[PickledBatch] = []
        while inbox[1].get(taken, 0):
            if taken[0].tag == tag:
                return unpack_first(taken, inbox[2], retry=False)
            taken.clear()
        raise OSError("a message was lost, as two readers used the connection at once")


def _close_all(fds: Iterable[int]) -> None:
    for fd in fds:
        os.close(fd)


def _attach(handle: Any, readable: bool, writable: bool, beside: Any) -> Connection:
    return Connection(handle.detach(), readable, writable, beside.detach() if beside else -1)


def Pipe(duplex: bool = True) -> tuple[Connection, Connection]:
    """Two connected ends. Without `duplex`, the first only receives and the second only sends."""
    first, second = socket.socketpair()
    if duplex:
        return Connection(first.detach()), Connection(second.detach())
    with first, second:
        reader, writer = os.pipe()
        return (
            Connection(reader, True, False, first.detach()),
            Connection(writer, False, True, second.detach()),
        )
