"""Turns any picklable object into a pickled batch, its large buffers beside the pickle, and back.

NumPy and PyTorch are used only once the program has imported them.
"""

import contextlib
import copyreg
import functools
import importlib
import io
import itertools
import pickle
import sys
import traceback
import types
from collections.abc import Callable, Hashable
from multiprocessing.reduction import DupFd, ForkingPickler
from typing import Any, Protocol

from .._native import Tensor, _RecordTable
from .._record_table import reduce_by_reference
from ._mailboxes import Contents, Mailboxes, MailedFd
from ._native import (
    LARGEST_INLINE,
    PickledBatch,
    RawQueue,
    Reference,
    fill,
    is_plain,
    reducer_for,
    use_torch,
)
from ._tensors import SegmentFile, receive_segment, reduce_tensor

# That of the standard library's queues. It decides the flags with which an array arrives.
STANDARD_PROTOCOL = pickle.DEFAULT_PROTOCOL

# A ForkingPickler would copy this table, which takes longer than pickling most objects does.
REDUCERS: dict[type, Callable[[Any], Any]] = vars(ForkingPickler)["_extra_reducers"]

_SMALLEST_SHARED_IN_BATCH = 256 * 2**10  # a worker copies a smaller tensor sooner than it shares it
_NEVER = 2**63
_PICKLE_BYTES_PER_TENSOR = 150  # past this, a persistent_id costs more than it saves
_LARGEST_FRAME = 256 * 2**10  # a pickler writes more at once only for one large object


def is_from_signal_handler(error: BaseException) -> bool:
    """A handler may raise anything, anywhere. Python calls it with the frame it interrupts."""
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    for caller, frame in itertools.pairwise(frames):
        for value in frame.f_locals.values():
            if value is caller or (type(value) is tuple and any(v is caller for v in value)):
                return True
    return not isinstance(error, Exception)


class Call:
    """Is unpickled as the result of a call."""

    def __init__(self, function: Callable[..., Any], *arguments: Any) -> None:
        self._call = function, arguments

    def __reduce__(self) -> Any:
        return self._call


def part(number: int) -> Any:
    """A batch's tensor, or from -1 down its descriptor. _Unpickler puts its own function here."""
    raise pickle.UnpicklingError(f"part {number} of a batch is missing")


class Store(Protocol):
    def store(self, fds: list[int], locks: Hashable) -> Reference | None: ...


class Mail:
    """The descriptors that go with one object."""

    def __init__(self) -> None:
        self.fds: list[int] = []
        self._owners: list[object] = []

    def add(self, fd: int, owner: object = None) -> Call:
        """What to pickle in place of `DupFd(fd)`. The owner keeps it open."""
        self.fds.append(fd)
        self._owners.append(owner)
        return Call(part, -len(self.fds))


class _Libraries:
    """What is known of the libraries that the program has imported."""

    def __init__(self) -> None:
        self.special: set[type] = {Tensor, SegmentFile}
        self.ndarray: Any = None
        self.reduce_array: Any = None
        self.torch: Any = None
        self.mostly_tensors = False  # of the last object

    def update(self) -> None:
        if self.ndarray is None and sys.modules.get("numpy"):
            self.reduce_array = importlib.import_module("._arrays", __package__).reduce_array
            self.special.add(sys.modules["numpy"].ndarray)
            self.ndarray = sys.modules["numpy"].ndarray
        if self.torch is None and sys.modules.get("torch"):
            use_torch()
            self.torch = sys.modules["torch"]


_libraries = _Libraries()


@functools.cache
def _tensor_reducer_class() -> Any:
    return importlib.import_module("shmbuf.torch._pickling").TensorReducer


class Packing:
    """The state of a pickler while it fills a batch. A subclass is a `pickle.Pickler` too."""

    standard_protocol = STANDARD_PROTOCOL  # of the pickler that it stands in for
    batch: PickledBatch
    for_queue: bool
    smallest_shared: int
    has_mailboxes: bool

    # These are made when they are needed.
    _mail: Mail | None = None
    _segments: dict[int, SegmentFile] | None = None
    _tensors: Any = None

    def __init__(self) -> None:
        self.pieces: list[Any] = []
        file = types.SimpleNamespace(write=self.pieces.append)
        super().__init__(file, 5, buffer_callback=self._stays_in_pickle)  # type: ignore[call-arg]

    @property
    def mail(self) -> Mail | None:
        if self._mail is None and self.has_mailboxes:
            self._mail = Mail()
        return self._mail

    def _stays_in_pickle(self, buffer: pickle.PickleBuffer) -> bool:
        if buffer.raw().nbytes <= LARGEST_INLINE:
            return True
        self.batch.add_buffer(buffer)
        return False

    def reduce(self, obj: Any) -> Any:
        kind, torch = type(obj), _libraries.torch
        if kind is _libraries.ndarray:
            if kind not in REDUCERS and kind not in copyreg.dispatch_table:
                return _libraries.reduce_array(obj, self)
        elif kind is Tensor and self.for_queue:
            if (number := self.batch.add(obj)) is not None:
                return part, (number,)
            if self._segments is None:
                self._segments = {}
            return reduce_tensor(obj, self._segments)
        elif kind is SegmentFile and self.mail:
            return receive_segment, (self.mail.add(obj.fileno(), obj),)
        elif kind is _RecordTable and self.mail:
            return reduce_by_reference(obj, functools.partial(self.mail.add, owner=obj))
        elif torch and (issubclass(kind, torch.Tensor) or kind is torch.UntypedStorage):
            if self._tensors is None:
                self._tensors = _tensor_reducer_class()(self)
            if (reduced := self._tensors.reduce(obj)) is not NotImplemented:
                return reduced
        return REDUCERS[kind](obj) if kind in REDUCERS else NotImplemented

    def finish(self, mailboxes: Store | None, tag: int) -> int | None:
        """Gives the number of tensors, or None if the mailboxes have no room."""
        pieces = self.pieces if len(self.pieces) == 1 else _join_frames(self.pieces)
        if self._mail is None or not self._mail.fds or mailboxes is None:
            return self.batch.finish(pieces, tag)
        locks = tuple(frozenset(file.blocks) for file in (self._segments or {}).values())
        reference = mailboxes.store(self._mail.fds, locks)
        if reference is None:
            return None
        ticket = reference.number, reference.serial, len(self._mail.fds)
        return self.batch.finish(pieces, tag, reference, *ticket)


def _join_frames(pieces: list[Any]) -> list[Any]:
    """A large `bytes` is written as it is, and so is copied straight into shared memory."""
    joined: list[Any] = []
    for is_large, run in itertools.groupby(pieces, lambda piece: len(piece) > _LARGEST_FRAME):
        adjacent = list(run)
        joined += adjacent if is_large else [b"".join(adjacent)]
    return joined


class Pickler(Packing, pickle.Pickler):
    """A `persistent_id` hands a tensor over in half the time that `reducer_override` takes, but it
    is called for each number in a list too. So one is set only after an object of mostly tensors.
    """

    # Those without a `persistent_id`, and those with. A new one costs more than most objects do.
    idle: tuple[list[Any], list[Any]] | None = ([], [])

    def __init__(self) -> None:
        super().__init__()
        self.reducer_override = reducer_for(self.reduce, _libraries.special, REDUCERS)  # type: ignore[method-assign]


def pack(
    obj: object,
    mailboxes: Store | None = None,
    tag: int = 0,
    for_queue: bool = True,
    kind: Any = Pickler,
    make_room: Callable[[], object] | None = None,
) -> PickledBatch:
    """With `mailboxes`, what lies in shared memory stays shared even if this process ends.

    If they are full, `make_room` is called. Without `for_queue`, the batch is a loader's: it takes
    no GPU tensors, and shares only PyTorch's large ones.
    """
    smallest_shared = 0 if for_queue else _SMALLEST_SHARED_IN_BATCH if mailboxes else _NEVER
    batch = PickledBatch(for_queue, smallest_shared)
    if kind is Pickler and is_plain(obj):
        batch.finish([pickle.dumps(obj)], tag)
        return batch
    known, modules = _libraries, sys.modules
    if (not known.ndarray and "numpy" in modules) or (not known.torch and "torch" in modules):
        known.update()
    if batch.add(obj) is not None:
        batch.finish([], tag)
        return batch

    by_id = known.mostly_tensors
    idle = kind.idle[by_id] if kind.idle else None
    try:
        pickler = idle.pop() if idle else kind()
    except IndexError:  # another thread came first
        pickler = kind()
    pickler.batch, pickler.for_queue, pickler.smallest_shared = batch, for_queue, smallest_shared
    pickler.has_mailboxes, pieces = mailboxes is not None, pickler.pieces
    try:
        if by_id:
            pickler.persistent_id = batch.add
        pickler.dump(obj)
        count = pickler.finish(mailboxes, tag)
        size = len(pieces[0]) if len(pieces) == 1 else _NEVER
    finally:
        pickler.batch = pickler._mail = pickler._segments = pickler._tensors = None
        pickler.clear_memo()
        pieces.clear()
        if by_id:
            pickler.persistent_id = id
    if idle is not None and size <= LARGEST_INLINE:  # a large memo stays large
        idle.append(pickler)
    if count is None:
        if make_room:
            make_room()
        return pack(obj, mailboxes if make_room else None, tag, for_queue, kind)
    known.mostly_tensors = count * _PICKLE_BYTES_PER_TENSOR > size
    return batch


class _Pieces:
    """A file of a pickle's pieces. No read of an unpickler's spans two."""

    def __init__(self, pieces: list[Any]) -> None:
        self._rest = (memoryview(piece) for piece in pieces)
        self._piece = memoryview(b"")

    def read(self, size: int = 0) -> memoryview:
        piece = self._piece or next(self._rest)
        self._piece = piece[size:]
        return piece[:size]

    def readinto(self, buffer: memoryview) -> int:
        return fill(buffer, self.read(len(buffer)))

    readline = read  # only text protocols call it


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if name == "part" and module == __name__:
            return self.persistent_load
        return super().find_class(module, name)


def _load(pieces: list[Any], buffers: list[Any], parts: dict[int, Any]) -> Any:
    if not pieces:
        return parts[0]
    if len(pieces) == 1 and not parts:
        return pickle.loads(pieces[0], buffers=buffers)
    is_small = len(pieces) == 1 and type(pieces[0]) is bytearray
    file: Any = io.BytesIO(pieces[0]) if is_small else _Pieces(pieces)
    unpickler = _Unpickler(file, buffers=buffers)
    unpickler.persistent_load = parts.__getitem__  # type: ignore[method-assign]
    return unpickler.load()


def unpack_first(
    taken: list[Any],
    mailboxes: Mailboxes | None = None,
    copy: bool = False,
    finish: Callable[[Any], Any] | None = None,
    retry: bool = True,
) -> Any:
    """Unpickle a list's first batch. Remove it, unless there may be a `retry` that could succeed.

    Python runs signal handlers only at calls and loops, so none runs once the batch is removed.
    With `copy`, the result refers to none of the batch's shared memory.
    """
    reference = None
    try:
        if plain := taken[0].plain:
            result = pickle.loads(plain)
        elif mailboxes and (ticket := taken[0].mailbox):
            reference = mailboxes.find(ticket[0], ticket[1])
            pieces, buffers, parts = taken[0].parts(copy)
            with contextlib.closing(Contents(reference, ticket[2])) as contents:
                parts.update({-1 - i: MailedFd(contents, i) for i in range(ticket[2])})
                result = _load(pieces, buffers, parts)
        else:
            result = _load(*taken[0].parts(copy))
        if finish:
            result = finish(result)
    except BaseException as error:
        if not retry or not (isinstance(error, MemoryError) or is_from_signal_handler(error)):
            del taken[0]
            if reference is not None:
                reference.owned = True
                reference = None  # the traceback keeps this frame
        raise
    del taken[0]
    if reference is not None:
        reference.owned = True
    return result


def _attach_queue(memory: Any, gpu: Any) -> RawQueue:
    return RawQueue(fd=memory.detach(), gpu_fd=gpu.detach() if gpu else -1)


def reduce_queue(queue: RawQueue) -> Any:
    return _attach_queue, tuple(DupFd(fd) if fd >= 0 else None for fd in queue.descriptors())


ForkingPickler.register(RawQueue, reduce_queue)
