"""A loader's worker process. PyTorch's own loop runs in it, on this transport."""

import gc
import queue
from collections.abc import Callable
from typing import Any

import shmbuf

from ..multiprocessing._mailboxes import Mailboxes
from ..multiprocessing._native import RawQueue
from ..multiprocessing._pickling import is_from_signal_handler, pack, unpack_first
from . import _native
from ._collate import divert_default_collate, divert_stack
from ._private import private

_wrap_exception = private("torch._utils.ExceptionWrapper", "pass this exception to the trainer")

# How often an idle worker checks whether the trainer is still there.
_CHECK_SECONDS = 0.2


def with_error(result: tuple[Any, Any], where: str, with_state: bool) -> tuple[Any, Any]:
    """`result`, with the exception that is being handled in place of its batch.

    torchdata's workers send their number and their state with each batch.
    """
    index, sent = result
    error = _wrap_exception(where=where)
    return index, (error, *sent[1:]) if with_state and type(sent) is tuple else error


class Worker:
    """What PyTorch's loop takes for its index queue, its result queue and its "done" event."""

    def __init__(
        self,
        number: int,
        channel_name: str,
        depth: int,
        tasks: RawQueue,
        spill: RawQueue,
        mailboxes: Mailboxes | None,
        with_state: bool,
    ) -> None:
        self._number = number
        self._channel_name = channel_name
        self._depth = depth
        self._tasks = tasks
        self._spill = spill
        self._mailboxes = mailboxes
        self._with_state = with_state
        self._done = False

    def run(
        self,
        loop: Callable[..., None],
        arguments: list[Any],
        collate_at: int | None,
        **keywords: Any,
    ) -> None:
        # Garbage that came with the fork is the trainer's to finalize.
        gc.freeze()
        shmbuf.set_num_threads(1)
        divert_default_collate()
        if collate_at is not None:
            arguments[collate_at] = divert_stack(arguments[collate_at])
        try:
            self._channel = shmbuf.connect(self._channel_name, depth=self._depth, timeout=0)
        except (TimeoutError, ConnectionError, EOFError) as error:
            if is_from_signal_handler(error):
                raise
            return  # the trainer has finished already
        with self._channel:
            loop(*arguments, **keywords)

    def get(self, timeout: float) -> Any:
        """The next task, or None for the end."""
        if self._done:
            return None
        taken: list[Any] = []
        if self._tasks.get(taken, min(timeout, _CHECK_SECONDS)):
            task = unpack_first(taken)
        elif _native.receive(self._channel, taken, 0, -1):
            raise queue.Empty
        else:
            task = None  # the trainer has gone
        self._done = task is None
        return task

    def put(self, result: tuple[Any, Any]) -> None:
        try:
            self._send(result)
        except Exception as error:
            if is_from_signal_handler(error):
                raise
            where = f"in DataLoader worker process {self._number}, sending a batch"
            self._send(with_error(result, where, self._with_state))

    def _send(self, result: tuple[Any, Any]) -> None:
        batch = pack(result, self._mailboxes, for_queue=False)
        if not _native.send(self._channel, batch, self._spill, self._number):
            self._done = True

    def is_set(self) -> bool:
        return self._done

    def cancel_join_thread(self) -> None:
        pass

    def close(self) -> None:
        pass
