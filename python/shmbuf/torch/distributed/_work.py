"""PyTorch's Work and Future for a call that a group has started."""

import contextlib
import datetime
import os
import threading
import weakref
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import Any, NoReturn

import torch
import torch.distributed as dist

import shmbuf

# The errors that end a group. Programs expect PyTorch's own type for them, a RuntimeError.
LOST_RANK = (shmbuf.PeerDied, TimeoutError)

_SECONDS_AT_EXIT = 1

_this_thread = threading.local()
_all_pending: "weakref.WeakSet[Pending]" = weakref.WeakSet()


def _leave_stuck_groups() -> None:
    """Python joins the futures' thread at exit, whose call may need a rank that waits for this."""
    for pending in list(_all_pending):
        if pending.last_future and wait([pending.last_future], _SECONDS_AT_EXIT).not_done:
            pending.leave_group()


# What `atexit` registers runs only after the threads are joined.
threading._register_atexit(_leave_stuck_groups)  # type: ignore[attr-defined]
os.register_at_fork(after_in_child=_all_pending.clear)


def _mark_as_callback_thread() -> None:
    _this_thread.runs_callbacks = True


class Pending:
    """A backend's unfinished work, and the thread that completes its futures in order."""

    def __init__(self, keep_all: bool, leave_group: Callable[[], None]) -> None:
        self._keep_all, self.leave_group = keep_all, leave_group
        self.works: dict[Work, None] = {}
        self.futures = ThreadPoolExecutor(1, "shmbuf-futures", _mark_as_callback_thread)
        self.last_future: Future[None] | None = None
        _all_pending.add(self)

    def add(self, work: "Work") -> "Work":
        # Collectives end in order, so the last one stands for all.
        if not self._keep_all:
            self.works.clear()
        self.works[work] = None
        return work

    def finish(self) -> None:
        for work in list(self.works):
            with contextlib.suppress(Exception):
                work.wait()

    def close(self) -> None:
        self.works.clear()
        self.futures.shutdown(wait=False)


class Work(dist.Work):
    """Ends when all of `calls` have. Each has the `wait` and `done` of a shmbuf.Work."""

    waits_to_come = 1  # from C++, which always passes a timeout

    def __init__(self, pending: Pending, calls: list[Any], outputs: list[torch.Tensor]) -> None:
        super().__init__()
        self._pending, self._calls, self._outputs = pending, calls, outputs

    def wait(self, timeout: datetime.timedelta | None = None) -> bool:
        seconds = timeout.total_seconds() if timeout else None
        try:
            for call in self._calls:
                call.wait(seconds)
        except LOST_RANK as error:
            raise dist.DistBackendError(str(error)) from error
        self.waits_to_come -= 1
        if timeout is None or self.waits_to_come <= 0:
            self._pending.works.pop(self, None)
        return True

    def is_completed(self) -> bool:
        return all(call.done() for call in self._calls)

    def result(self) -> list[torch.Tensor]:
        self.wait()
        return self._outputs

    def get_future(self) -> Any:
        ended: torch.futures.Future[None] = torch.futures.Future()
        # Only an error that a callback raises reaches C++ as one; set_exception() makes it a value.
        future = ended.then(lambda _: self.result())
        # A callback may start a collective and wait for its future, as PowerSGD's hook does.
        if self.is_completed() or hasattr(_this_thread, "runs_callbacks"):
            ended.set_result(None)
        else:
            self._complete_later(ended)
        return future

    def _complete_later(self, ended: Any) -> None:
        self._pending.last_future = self._pending.futures.submit(ended.set_result, None)


class Receive(Work):
    """A receive, which is not ordered with the collectives and may never be matched."""

    def __init__(
        self,
        pending: Pending,
        call: Any,
        outputs: list[torch.Tensor],
        timeout: float,
        give_up: Callable[[], NoReturn],
    ) -> None:
        super().__init__(pending, [call], outputs)
        self._timeout, self._give_up = datetime.timedelta(seconds=timeout), give_up

    def wait(self, timeout: datetime.timedelta | None = None) -> bool:
        """As with Gloo, the group's timeout counts from here, and ends the group."""
        try:
            return super().wait(timeout or self._timeout)
        except dist.DistBackendError as error:
            if timeout or not isinstance(error.__cause__, TimeoutError):
                raise
        # Left posted, it would take the tensor that the program's next receive waits for.
        self._give_up()

    def source_rank(self) -> int:
        self.wait()
        return int(self._calls[0].wait())

    _source_rank = source_rank

    def _complete_later(self, ended: Any) -> None:
        threading.Thread(target=ended.set_result, args=[None], daemon=True).start()
