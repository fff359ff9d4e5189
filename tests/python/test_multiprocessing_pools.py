"""How the pools of shmbuf.multiprocessing schedule, fail and end."""

import concurrent.futures
import itertools
import os
import random
import signal
import subprocess
import sys
import threading
import time
import traceback
from concurrent.futures.process import BrokenProcessPool
from multiprocessing.pool import MaybeEncodingError

import numpy as np
import pytest
import shmbuf.multiprocessing as mp
from pool_tasks import Unloadable, die, echo, fail, wait_for_file
from waiting import is_gone, wait_until

import shmbuf

FORK = mp.get_context("fork")


def slowly_full(value):
    time.sleep(0.005)
    return np.full(10_000, value)


@pytest.fixture(params=["Pool", "executor"])
def call(request):
    if request.param == "Pool":
        with FORK.Pool(2) as pool:
            yield lambda function, *arguments: pool.apply_async(function, arguments).get
    else:
        with mp.ProcessPoolExecutor(2, FORK) as executor:
            yield lambda function, *arguments: executor.submit(function, *arguments).result


def test_an_exception_comes_with_its_traceback(call):
    with pytest.raises(KeyError, match="missing") as caught:
        call(fail, KeyError("missing"))()
    assert "in fail\n" in str(caught.value.__cause__)


def test_what_cannot_be_pickled_or_unpickled_fails_only_its_task(call):
    with pytest.raises(TypeError, match="pickle"):
        call(echo, threading.Lock())()
    with pytest.raises((TypeError, MaybeEncodingError), match="pickle"):
        call(threading.Lock)()
    for task in [(echo, Unloadable()), (Unloadable,)]:
        with pytest.raises(ValueError, match="no number"):
            call(*task)()
    assert call(echo, 1)() == 1


def test_a_wait_may_time_out_and_be_repeated(call, tmp_path):
    result = call(wait_for_file, tmp_path / "gate", 5)
    for timeout in (0, 0.01):
        with pytest.raises((TimeoutError, mp.TimeoutError)):
            result(timeout)
    (tmp_path / "gate").touch()
    assert result() == 5


def test_each_thread_gets_its_own_results(call):
    def check(start):
        return all(call(echo, number)() == number for number in range(start, start + 200))

    with concurrent.futures.ThreadPoolExecutor(4) as threads:
        assert all(threads.map(check, range(0, 4000, 1000)))


def test_an_interrupt_at_any_step_of_a_wait_loses_no_result(call):
    def interrupt(frame, event, function):
        """Python runs a signal handler as a function starts, and after a call to C."""
        callers = {each.f_code.co_name for each, _ in traceback.walk_stack(frame)}
        if event == "c_return" and function.__name__ == "__enter__":  # that of a `with`
            return
        if event in ("call", "c_return") and "await_result" in callers and not next(countdown):
            raise KeyboardInterrupt

    interrupted = 0
    for step in range(60):
        result, countdown = call(slowly_full, step), itertools.count(-step)
        try:
            sys.setprofile(interrupt)
            result()
        except KeyboardInterrupt:
            interrupted += 1
        finally:
            sys.setprofile(None)
        assert result()[0] == step
    assert interrupted


def test_a_forked_child_cannot_use_its_parents_pool(call):
    def use():
        with pytest.raises(RuntimeError, match=f"only by pid {os.getppid()}"):
            call(echo)

    assert call(echo, 1)() == 1
    child = FORK.Process(target=use)
    child.start()
    child.join()
    assert (child.exitcode, call(echo, 2)()) == (0, 2)


def test_maps_keep_their_order_and_take_endless_iterables():
    def broken():
        yield 1
        raise KeyError("iterable")

    numbers = [*range(3000)]
    with FORK.Pool(2) as pool:
        assert pool.map(echo, numbers, 1) == pool.map_async(echo, numbers, 1).get() == numbers
        assert sorted(pool.imap_unordered(echo, numbers, 7)) == numbers
        results = pool.imap(echo, broken())
        assert next(results) == 1
        with pytest.raises(KeyError, match="iterable"):
            next(results)
        assert [*itertools.islice(pool.imap(echo, itertools.count()), 3000)] == numbers


def test_a_closed_pool_finishes_its_tasks_with_new_workers():
    pool, called = FORK.Pool(2, maxtasksperchild=2), []
    for _ in range(8):
        pool.apply_async(os.getpid, callback=called.append)
    lazy = pool.imap(echo, range(4))
    pool.close()
    pool.join()
    assert (len(called), [*lazy]) == (8, [0, 1, 2, 3])
    assert max(map(called.count, called)) <= 2
    assert all(map(is_gone, called))


def test_a_killed_worker_fails_only_its_task(tmp_path):
    with FORK.Pool(2) as pool:
        other = pool.apply_async(wait_for_file, (tmp_path / "gate", "spared"))
        with pytest.raises(shmbuf.PeerDied, match="killed by SIGKILL") as caught:
            pool.apply(die)
        assert f"pid {caught.value.pid} " in str(caught.value)
        with pytest.raises(shmbuf.PeerDied, match="exited with status 3"):
            pool.map(sys.exit, [3])
        (tmp_path / "gate").touch()
        assert other.get() == "spared"


@pytest.mark.parametrize("rounds", [5, pytest.param(300, marks=pytest.mark.slow)])
def test_a_worker_killed_at_any_moment_costs_one_task_at_most(rounds):
    rng = random.Random(2)
    with FORK.Pool(3) as pool:
        for _ in range(rounds):
            victim = rng.choice(pool._pool)
            sizes = [rng.choice([1, 20_000]) for _ in range(100)]
            threading.Timer(rng.random() / 300, victim.kill).start()
            results = [pool.apply_async(echo, (np.full(n, i),)) for i, n in enumerate(sizes)]
            wait_until(lambda victim=victim: victim not in pool._pool)
            for result in results:
                result.wait()
            kept = [(i, result.get()) for i, result in enumerate(results) if result.successful()]
            assert len(kept) >= 99
            assert all((array == i).all() for i, array in kept)


def test_an_initializer_that_always_fails_fails_the_tasks():
    with FORK.Pool(1, os._exit, (4,)) as pool, pytest.raises(shmbuf.PeerDied, match="4 as it"):
        pool.apply(echo)
    executor = mp.ProcessPoolExecutor(1, FORK, os._exit, (4,))
    with executor, pytest.raises(BrokenProcessPool, match="status 4"):
        executor.submit(echo).result()


def test_a_killed_worker_breaks_an_executor(tmp_path):
    with mp.ProcessPoolExecutor(1, FORK) as executor:
        pid = executor.submit(os.getpid).result()
        futures = [executor.submit(wait_for_file, tmp_path / "never") for _ in range(6)]
        os.kill(pid, signal.SIGKILL)
        for future in futures:
            with pytest.raises(BrokenProcessPool, match=f"pid {pid} was killed by SIGKILL"):
                future.result()
        with pytest.raises(BrokenProcessPool):
            executor.submit(echo)


def test_futures_that_wait_can_be_cancelled(tmp_path):
    executor = mp.ProcessPoolExecutor(1, FORK)
    futures = [executor.submit(wait_for_file, tmp_path / "gate", n) for n in range(6)]
    assert (futures[0].cancel(), futures[4].cancel()) == (False, True)
    executor.shutdown(wait=False, cancel_futures=True)
    (tmp_path / "gate").touch()
    assert not concurrent.futures.wait(futures).not_done
    assert [future.cancelled() for future in futures] == [False] * 3 + [True] * 3
    with pytest.raises(RuntimeError, match="after shutdown"):
        executor.submit(echo)
    executor.shutdown()


def test_an_executor_replaces_workers_that_have_done_their_share():
    with mp.ProcessPoolExecutor(1, mp.get_context("forkserver"), max_tasks_per_child=2) as executor:
        pids = [future.result() for future in [executor.submit(os.getpid) for _ in range(3)]]
    assert pids[0] == pids[1] != pids[2]


def test_a_pool_that_is_dropped_ends_its_workers():
    pids = FORK.Pool(1).apply(os.getpid), mp.ProcessPoolExecutor(1, FORK).submit(os.getpid).result()
    wait_until(lambda: all(map(is_gone, pids)))


def test_the_interpreter_waits_for_an_executors_futures(run_python, tmp_path):
    run_python(f"""
        import os, time
        import shmbuf.multiprocessing as mp

        executor = mp.ProcessPoolExecutor(1, mp.get_context("fork"))
        for _ in range(5):
            executor.submit(time.sleep, 0.01)
        executor.submit(os.mkdir, {str(tmp_path / "made")!r})
    """)
    assert (tmp_path / "made").exists()


def test_what_finished_tasks_have_printed_is_not_lost_when_the_pool_ends():
    program = """if True:
        import sys
        import shmbuf.multiprocessing as mp

        sys.stdout.reconfigure(write_through=False)
        with mp.get_context("fork").Pool(2) as pool:
            pool.map(print, range(4), 1)
    """
    assert sorted(subprocess.check_output([sys.executable, "-c", program]).split()) == [
        b"%d" % number for number in range(4)
    ]


def test_a_death_is_noticed_in_a_program_that_ignores_sigchld(run_python):
    run_python("""
        import os, signal
        import shmbuf.multiprocessing as mp

        signal.signal(signal.SIGCHLD, signal.SIG_IGN)
        context, errors = mp.get_context("fork"), []
        with context.Pool(1) as pool, mp.ProcessPoolExecutor(1, context) as executor:
            pool.apply_async(os._exit, (1,), error_callback=errors.append).wait()
            errors.append(executor.submit(os._exit, 1).exception())
        assert ["has ended" in str(error) for error in errors] == [True, True]
    """)


BUSY_PARENT = """
import signal, sys
import shmbuf.multiprocessing as mp

signal.signal(signal.SIGINT, signal.default_int_handler)
with mp.get_context(sys.argv[1]).Pool(2) as pool:
    print(*[worker.pid for worker in pool._pool], flush=True)
    pool.apply(exec, ("print(flush=True); sum(range(10**15))",))
"""


@pytest.mark.parametrize(
    ("method", "number"),
    [("fork", signal.SIGKILL), ("forkserver", signal.SIGKILL), ("fork", signal.SIGINT)],
)
def test_no_worker_outlives_its_parent_even_if_it_holds_the_gil(method, number):
    command = [sys.executable, "-c", BUSY_PARENT, method]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    with subprocess.Popen(command, **pipes) as parent:
        pids = (parent.stdout.readline() + parent.stdout.readline()).split()
        parent.send_signal(number)
        assert (parent.wait(), len(pids)) == (-number, 2)
        wait_until(lambda: all(is_gone(int(pid)) for pid in pids))
