"""Runs tasks on worker processes, for `Pool` and `ProcessPoolExecutor` alike.

The caller's thread pickles a task, so what it writes afterwards never reaches the worker. A few
tasks for each worker lie in a shared queue, and the others wait here as snapshots. One thread
delivers the results, refills the queue, and looks after the workers.
"""

import collections
import contextlib
import itertools
import math
import operator
import os
import signal
import sys
import threading
import time
import weakref
from collections.abc import Callable
from multiprocessing.process import BaseProcess
from typing import Any, Generic, TypeVar

from .. import Tensor
from ._native import LARGEST_INLINE, PickledBatch
from ._pickling import is_from_signal_handler, pack, unpack_first
from ._worker import FIRST_TAG, NOTHING, RETIRED, STARTING, Worker

Job = TypeVar("Job")

# How often the workers are checked, and how often while one is known to be ending.
_CHECK_SECONDS = 0.1
_SOON_SECONDS = 0.001


class AtomicCondition(threading.Condition):
    """A signal handler cannot raise between taking its lock and the block that releases it."""

    __enter__ = property(operator.attrgetter("_lock.__enter__"))
    __exit__ = property(operator.attrgetter("_lock.__exit__"))


def describe_end(process: BaseProcess) -> str:
    code = process.exitcode
    if code is None:
        return f"the worker with pid {process.pid} has ended, and its status was taken or ignored"
    if code >= 0:
        return f"the worker with pid {process.pid} exited with status {code}"
    name = next((each.name for each in signal.Signals if each == -code), f"signal {-code}")
    return f"the worker with pid {process.pid} was killed by {name}"


class Scheduler(Generic[Job]):
    """A subclass says what a job is, and what a worker's death means."""

    on_demand = False  # whether a worker is started only when a task needs it
    replaces_the_dead = False
    small_tasks_ahead = 0  # how many tasks with no large buffer may lie in the queue

    def __init__(self, make_process: Callable[..., BaseProcess], size: int, worker: Worker) -> None:
        self.size = size
        self.processes: dict[int, BaseProcess] = {}  # by number
        self.processes_lock = threading.RLock()
        self.thread: threading.Thread | None = None  # while it runs
        self.started = self.closing = self.aborted = False
        self.holds: list[None] = []  # while there is one, a closed scheduler awaits more tasks
        self._make_process = make_process
        self.worker = worker
        self._pid = os.getpid()
        self._tags = itertools.count()
        self._snapshots: weakref.WeakValueDictionary[bytes, Tensor] = weakref.WeakValueDictionary()
        self._next_check = 0.0
        self._vanished: weakref.WeakSet[BaseProcess] = weakref.WeakSet()

        # This guards the jobs, and is never held during a callback.
        self._lock = threading.RLock()
        self._room = threading.Condition(self._lock)
        self._blocked = 0  # threads that wait for room
        self._waiting: collections.deque[tuple[Job, PickledBatch | Exception]] = collections.deque()
        self._running: dict[int, Job] = {}  # by tag

        # Outcomes that another thread has left to the scheduler's.
        self._undelivered: collections.deque[tuple[Job, bool, Any]] = collections.deque()
        self._awaiter: int | None = None  # the tag whose result its caller is receiving

    def may_start(self, job: Job) -> bool:
        return True

    def complete(self, job: Job, success: bool, value: Any) -> None:
        raise NotImplementedError

    def worker_died(self, process: BaseProcess, state: int) -> None:
        raise NotImplementedError

    # ---- For any thread ----

    def submit(self, job: Job, task: object, block: bool = False) -> int:
        """Gives its tag. With `block`, it waits for room in the queue, and makes no snapshot."""
        if self._pid != os.getpid():
            raise RuntimeError(f"this pool can be used only by pid {self._pid}, which made it")
        worker = getattr(self, "worker", None)
        if worker is None:
            return 0
        tag = FIRST_TAG + next(self._tags) % (2**32 - FIRST_TAG)
        try:
            batch = pack(task, worker.mailboxes, tag, True, worker.pickler, self._await_backlog)
            with self._lock:
                if self._has_turn(batch) or (block and self._await(lambda: self._has_turn(batch))):
                    self._send(job, batch)
                    return tag
            batch.detach(self._snapshots)
        except Exception as error:
            if is_from_signal_handler(error):
                raise
            self.enqueue(job, error)
        else:
            self.enqueue(job, batch)
        return tag

    def await_result(self, tag: int, timeout: float | None) -> float | None:
        """Receive a result in the thread that waits for it, which saves two switches of thread.

        It may return before the job is complete. Gives what is left of the timeout.
        """
        worker, job = getattr(self, "worker", None), self._running.get(tag)
        if job is None or worker is None or self._waiting or self._pid != os.getpid():
            return timeout
        end = math.inf if timeout is None else time.monotonic() + timeout
        taken: list[PickledBatch] = []
        if self._awaiter is not None:  # with no call up to the store, no other thread can run
            return timeout
        try:
            self._awaiter = worker.awaited[0] = tag
            if len(self._running) == 1:  # it may have come already
                worker.results.get(taken, 0)
            while tag in self._running and (left := end - time.monotonic()) > 0:
                if taken or worker.awaited_result.get(taken, min(left, _CHECK_SECONDS)):
                    if taken[0].tag == tag:
                        self._deliver_here(job, taken, worker)
                    elif taken[0].tag or tag in self._running:  # else it was meant to wake us
                        worker.results.requeue(taken[0])
                    taken.clear()
        finally:
            self._awaiter = None
            if taken or tag in self._running:
                worker.awaited[0] = 0
                worker.results.requeue(taken[0] if taken else NOTHING)
        return None if timeout is None else max(end - time.monotonic(), 0)

    def _deliver_here(self, job: Job, taken: list[PickledBatch], worker: Worker) -> None:
        """A signal handler may raise at any step, and the scheduler's thread then does the rest."""
        tag, outcome = taken[0].tag, list[tuple[bool, Any]]()
        try:
            try:
                unpack_first(taken, worker.mailboxes, finish=outcome.append)
            except Exception as error:
                if is_from_signal_handler(error):
                    raise
                outcome.append((False, error))
                taken.clear()
            if self._running.pop(tag, None) is not None:
                self.complete(job, *outcome[0])
        except BaseException:
            if not taken:
                self._undelivered.append((job, *outcome[0]))
                self._running.pop(tag, None)
                self.wake()
            raise
        if self._waiting or self._blocked or self.closing:
            self.wake()

    def enqueue(self, job: Job, batch: PickledBatch | Exception) -> None:
        """Add a job to those that wait. With an exception, it fails in its turn."""
        with self._lock:
            self._waiting.append((job, batch))
            if isinstance(batch, Exception) or self._has_room(batch):
                self.wake()

    def _await(self, condition: Callable[[], bool]) -> bool:
        """Gives False at once if no room could come."""
        with self._lock:
            self._blocked += 1
            try:
                while not condition():
                    if self.aborted or threading.current_thread() is self.thread:
                        return False
                    self._room.wait(_CHECK_SECONDS)
            finally:
                self._blocked -= 1
        return True

    def _await_backlog(self) -> None:
        """Each task that waits may keep a mailbox full."""
        self._await(lambda: not self._waiting)

    def _has_turn(self, batch: PickledBatch) -> bool:
        return not self._waiting and self._has_room(batch)

    def _has_room(self, batch: PickledBatch) -> bool:
        count = len(self._running)
        if count <= 2 * self.size:
            return True
        is_small = batch.nbytes <= LARGEST_INLINE and not batch.mailbox
        return is_small and count < self.small_tasks_ahead

    def _send(self, job: Job, batch: PickledBatch | Exception) -> None:
        if self.aborted:
            self._waiting.appendleft((job, batch))
        elif not self.may_start(job):
            pass
        elif isinstance(batch, Exception):
            self._undelivered.append((job, False, batch))
            self.wake()
        else:
            tag = batch.tag
            try:
                self._running[tag] = job
                self.worker.tasks.requeue(batch)
            except BaseException as error:
                self._running.pop(tag, None)
                if not isinstance(error, Exception) or is_from_signal_handler(error):
                    raise
                self._undelivered.append((job, False, error))
                self.wake()

    def start_workers(self) -> None:
        with self.processes_lock:
            wanted = self.size
            if self.on_demand or self.closing:
                wanted = min(wanted, len(self._running) + len(self._waiting))
            while len(self.processes) < wanted and not self.aborted:
                number = next(each for each in itertools.count() if each not in self.processes)
                self.worker.states.word(number)[0] = STARTING
                process = self._make_process(target=self.worker.run, args=(number,))
                process.start()
                self.processes[number] = process

    def start(self) -> None:
        thread = self.thread = threading.Thread(target=self._run, name="shmbuf pool", daemon=True)
        thread.start()
        self.started = True

    def wake(self) -> None:
        """It takes no lock, so a finalizer may call it."""
        worker = getattr(self, "worker", None)
        if worker is not None and self._pid == os.getpid():
            worker.results.requeue(NOTHING)

    def close(self) -> None:
        """End the workers once all jobs are complete."""
        self.closing = True
        self.wake()

    def abort(self, signal_number: int = signal.SIGTERM) -> None:
        """End the workers now."""
        if self._pid != os.getpid():
            return
        self.aborted = True
        with self.processes_lock:
            for process in self.processes.values():
                if process.pid and not self._has_ended(process):
                    with contextlib.suppress(ProcessLookupError):
                        os.kill(process.pid, signal_number)
        self.wake()

    def join(self) -> None:
        """A finalizer or a signal handler may call this in a thread that the other waits for."""
        thread = self.thread
        if self._pid != os.getpid() or thread is threading.current_thread():
            return
        if thread is None or thread.ident is None:
            self._stop_workers()
        elif not (self._lock._is_owned() or self.processes_lock._is_owned()):  # type: ignore[attr-defined]
            thread.join()

    def take_jobs(self, running_too: bool) -> list[Job]:
        """Remove the jobs that wait, which are then the caller's to complete."""
        with self._lock:
            jobs = [job for job, _ in self._waiting]
            self._waiting.clear()
            if running_too:
                running = [self._running.pop(tag, None) for tag in list(self._running)]
                jobs[:0] = [job for job in running if job is not None]
        return jobs

    # ---- For the scheduler's thread ----

    def _run(self) -> None:
        try:
            while not self.aborted:
                now = time.monotonic()
                if now >= self._next_check:
                    self._next_check = now + _CHECK_SECONDS
                    self._forward_awaited()
                    self.check_workers()
                    self._refill()
                while self._undelivered:
                    self._complete(*self._undelivered.popleft())
                if self.closing and self._is_idle():
                    break
                self._receive(max(self._next_check - now, 0))
        except BaseException:
            self.abort()
            raise
        finally:
            self.stopped()
            self._stop_workers()
            self.thread = None

    def stopped(self) -> None:
        """No more results will be delivered."""

    def _is_idle(self) -> bool:
        with self._lock:
            return not (self.holds or self._running or self._waiting or self._undelivered)

    def _complete(self, job: Job, success: bool, value: Any) -> None:
        try:
            self.complete(job, success, value)
        except BaseException:  # a callback's, which must not cost the other jobs their results
            sys.excepthook(*sys.exc_info())

    def _receive(self, timeout: float) -> None:
        taken: list[PickledBatch] = []
        if not self.worker.results.get(taken, timeout):
            return
        if not (tag := taken[0].tag):
            self._next_check = 0
            return
        try:
            success, value = unpack_first(taken, self.worker.mailboxes, retry=False)
        except BaseException as error:
            success, value = False, error
        self.finish(tag, success, value)
        del value  # an exception's traceback has this frame

    def finish(self, tag: int, success: bool, value: Any) -> None:
        job = self._running.pop(tag, None)
        if self._waiting or self._blocked:
            self._refill()
        if job is not None and not self.aborted:
            self._complete(job, success, value)
        if self._awaiter == tag:
            self.worker.awaited_result.requeue(NOTHING)

    def _refill(self) -> None:
        with self._lock:
            waiting = self._waiting
            while waiting and not self.aborted:
                if not isinstance(waiting[0][1], Exception) and not self._has_room(waiting[0][1]):
                    break
                self._send(*waiting.popleft())
            if len(self._running) <= max(2 * self.size, self.small_tasks_ahead // 2):
                self._room.notify_all()

    def _forward_awaited(self) -> None:
        """Take over the results whose callers have stopped waiting."""
        taken: list[PickledBatch] = []
        while self.worker.awaited_result.get(taken, 0):
            if (batch := taken.pop()).tag:
                self.worker.results.requeue(batch)
        if self._awaiter is not None and self._awaiter not in self._running:
            self.worker.awaited_result.requeue(NOTHING)  # its wake-up may have been among them

    def receive_pending(self) -> None:
        self._forward_awaited()
        for _ in range(self.worker.results.length()):
            self._receive(0)

    def fail_queued(self, error: Exception) -> None:
        """For when no worker can be started."""
        taken: list[PickledBatch] = []
        while self.worker.tasks.get(taken, 0):
            tag, ticket = taken[0].tag, taken.pop().mailbox
            if ticket:
                self.worker.mailboxes.find(ticket[0], ticket[1]).owned = True
            self.finish(tag, False, error)

    def _has_ended(self, process: BaseProcess) -> bool:
        """A program that ignores SIGCHLD, or reaps its children itself, leaves no exit code."""
        if process.exitcode is not None or process in self._vanished:
            return True
        try:
            os.kill(process.pid or 0, 0)
        except PermissionError:
            pass
        except ProcessLookupError:  # its code may be on its way, until the next check
            self._vanished.add(process)
        return False

    def check_workers(self) -> None:
        deaths, failure = [], None
        with self.processes_lock:
            for number, process in list(self.processes.items()):
                has_ended = self._has_ended(process)
                state = self.worker.states.word(number)[0]
                if has_ended:
                    del self.processes[number]
                    deaths += [(process, state)] if state != RETIRED else []
                elif state == RETIRED:
                    self._next_check = time.monotonic() + _SOON_SECONDS
            try:
                if not deaths or self.replaces_the_dead:
                    self.start_workers()
            except Exception as error:
                failure = error
        for process, state in deaths:
            self.worker_died(process, state)
        if failure and not self.processes:
            self.fail_queued(failure)

    def _stop_workers(self) -> None:
        with self.processes_lock:
            self.aborted, processes = True, list(self.processes.values())
        with self._lock:
            worker = vars(self).pop("worker", None)
            self._room.notify_all()
        if worker is None:
            return
        self.take_jobs(True)
        for _ in processes:
            worker.tasks.requeue(NOTHING)
        for process in processes:
            process.join()
        self.processes.clear()  # a future that the program keeps has this object

        # The results that the program keeps would keep these too.
        while worker.results.get([], 0) or worker.awaited_result.get([], 0):
            pass
