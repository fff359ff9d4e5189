"""A stream that failed never looks finished, and one that finished never looks failed."""

import asyncio
import contextlib
import gc
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import shmbuf


def ending(listener):
    """How the stream ends, after the one message that every producer here sends."""
    assert listener.recv(30).meta == b"one"
    try:
        listener.recv(30)
    except shmbuf.PeerDied:
        return "failed"
    except EOFError:
        return "finished"


def opened(name):
    channel = shmbuf.connect(name)
    channel.send(meta="one")
    return channel


def fail():
    raise RuntimeError("more were to come")


CASES = []


def case(expected):
    def register(producer):
        CASES.append(pytest.param(producer, expected, id=producer.__name__))
        return producer

    return register


@case("failed")
def aborts(name):
    with opened(name) as channel:
        channel.abort()


@case("finished")
def aborts_too_late(name):
    channel = opened(name)
    channel.close()
    channel.abort()


@case("failed")
def raises_in_with(name):
    with opened(name):
        fail()


@case("failed")
def exits_with_1_in_with(name):
    with opened(name):
        sys.exit(1)


@case("finished")
def exits_with_0_in_with(name):
    with opened(name):
        sys.exit(0)


@case("failed")
def raises_with_a_local(name):
    _channel = opened(name)
    fail()


@case("failed")
def raises_with_a_temporary(name):
    [opened(name), fail()]


@case("failed")
def raises_from_another_exception(name):
    _state = {"channels": [opened(name)]}

    def library():
        try:
            fail()
        except RuntimeError as error:
            raise RuntimeError("wrapped") from error

    library()


@case("failed")
def raises_from_deep_inside(name):
    _channel = opened(name)

    class OwnError(RuntimeError):
        pass

    def descend(depth):
        if not depth:
            raise OwnError
        descend(depth - 1)

    descend(300)


@case("failed")
def recurses_without_end(name):
    _channel = opened(name)

    def descend():
        descend()

    descend()


@case("failed")
def raises_into_a_cycle(name):
    def catcher():
        try:
            raises_with_a_local(name)
        except RuntimeError as error:
            _kept = error

    catcher()
    gc.collect()


@case("finished")
def keeps_an_exception_and_returns(name):
    def retrying():
        _channel = opened(name)
        try:
            fail()
        except RuntimeError as error:
            _kept = error

    retrying()
    gc.collect()


@case("finished")
def stores_an_exception_and_returns(name):
    def retrying(errors):
        _channel = opened(name)
        try:
            fail()
        except RuntimeError as error:
            errors.append(error)

    errors = []
    retrying(errors)
    errors.clear()


@case("finished")
def calls_a_library_that_stores_an_exception(name):
    def library(errors):
        try:
            fail()
        except RuntimeError as error:
            errors.append(error)

    def produce(errors):
        _channel = opened(name)
        library(errors)

    errors = []
    produce(errors)
    errors.clear()


@case("finished")
def is_outlived_by_its_frame(name):
    def produce():
        _channel = opened(name)
        return sys._getframe()

    produce()


@case("finished")
def closes_before_deciding_not_to_raise(name):
    channel = opened(name)
    try:
        fail()
    except RuntimeError as error:
        channel.close()
        if not error.args:
            raise


@case("finished")
def exits_into_a_handler(name):
    _channel = opened(name)
    sys.exit(0)


@case("finished")
def recovers_from_a_timeout_and_a_cancellation(name):
    async def produce():
        _channel = opened(name)
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(asyncio.Event().wait(), 0.001)
        with contextlib.suppress(asyncio.CancelledError):
            asyncio.current_task().cancel()
            await asyncio.Event().wait()

    asyncio.run(produce())
    gc.collect()


@case("finished")
def returns_with_a_local(name):
    _channel = opened(name)
    with contextlib.suppress(RuntimeError):
        fail()


@case("failed")
def closes_in_finally(name):
    channel = opened(name)
    try:
        fail()
    finally:
        channel.close()


@case("failed")
def closes_and_raises_again(name):
    channel = opened(name)
    try:
        fail()
    except RuntimeError:
        channel.close()
        raise


@case("finished")
def closes_after_recovering(name):
    channel = opened(name)
    try:
        fail()
    except RuntimeError:
        channel.close()


@case("finished")
def reports_a_failure_on_a_channel_of_its_own(name):
    try:
        fail()
    finally:
        opened(name).close()


@case("failed")
def raises_in_closing(name):
    with contextlib.closing(opened(name)):
        fail()


@case("failed")
def raises_in_an_exit_stack(name):
    with contextlib.ExitStack() as stack:
        stack.callback(opened(name).close)
        fail()


@case("failed")
def raises_with_a_wrapper_that_closes(name):
    class Wrapper:
        def __del__(self):
            self.channel.close()

    wrapper = Wrapper()
    wrapper.channel = opened(name)
    fail()


@case("failed")
def abandons_a_generator(name):
    def steps():
        with opened(name):
            yield

    next(steps())


@case("finished")
def exhausts_a_generator(name):
    def steps():
        _channel = opened(name)
        yield
        return 1

    list(steps())


@case("failed")
def is_cancelled(name):
    async def produce():
        _channel = opened(name)
        await asyncio.Event().wait()

    async def main():
        task = asyncio.create_task(produce())
        await asyncio.sleep(0)
        task.cancel()
        with contextlib.suppress(asyncio.CancelledError):
            await task

    asyncio.run(main())
    gc.collect()


@case("failed")
def raises_in_an_executor(name):
    with ThreadPoolExecutor(1) as pool:
        pool.submit(raises_with_a_local, name)


@case("finished")
def exits_a_thread(name):
    def produce():
        _channel = opened(name)
        sys.exit()

    thread = threading.Thread(target=produce)
    thread.start()
    thread.join()


@pytest.mark.parametrize("producer, expected", CASES)
def test_how_a_function_ends_its_stream(name, producer, expected, monkeypatch):
    monkeypatch.setattr(threading, "excepthook", lambda arguments: None)
    with shmbuf.listen(name) as listener:
        with contextlib.suppress(RuntimeError, SystemExit):
            producer(name)
        assert ending(listener) == expected


PROGRAM = """
import atexit, multiprocessing, sys, threading, shmbuf
def opened():
    channel = shmbuf.connect(sys.argv[1])
    channel.send(meta="one")
    return channel
def main(last):
    channel = opened()
    last()
def in_process(last):
    multiprocessing.get_context("fork").Process(target=main, args=(last,)).start()
"""


@pytest.mark.parametrize(
    "lines, expected",
    [
        ("c = opened()", "finished"),
        ("c = opened(); sys.exit(0)", "finished"),
        ("c = opened(); sys.exit(3)", "failed"),
        ("c = opened(); 1 / 0", "failed"),
        ("c = opened(); raise KeyboardInterrupt", "failed"),
        ("c = opened(); atexit.register(c.close); 1 / 0", "failed"),
        ("atexit.register(lambda: opened().close()); 1 / 0", "finished"),
        ("c = opened()\ntry: (lambda c: 1 / 0)(c)\nexcept Exception as e: last = e", "finished"),
        ("main(lambda: 1 / 0)", "failed"),
        ("main(sys.exit)", "finished"),
        ("main(lambda: sys.exit('no'))", "failed"),
        ("threading.Thread(target=main, args=(lambda: 1 / 0,)).start()", "failed"),
        ("in_process(lambda: None)", "finished"),
        ("in_process(lambda: 1 / 0)", "failed"),
        ("in_process(lambda: mistyped)", "failed"),
        ("in_process(lambda: sys.exit(0))", "finished"),
        ("in_process(lambda: sys.exit(2))", "failed"),
    ],
)
def test_how_a_process_ends_its_stream(name, start_python, lines, expected):
    with shmbuf.listen(name) as listener:
        start_python(PROGRAM + lines, name)
        assert ending(listener) == expected


def test_a_listener_that_raises_fails_its_subscribers(name):
    with pytest.raises(RuntimeError), shmbuf.listen(name) as listener:
        subscriber = shmbuf.connect(name)
        listener.send(meta="one")
        fail()
    assert subscriber.recv(30).meta == b"one"
    with pytest.raises(shmbuf.PeerDied, match="aborted"):
        subscriber.recv(30)


def test_a_stream_ends_only_when_the_expected_peers_have_gone(name):
    with shmbuf.listen(name, peers=2) as listener:
        opened(name).close()
        assert listener.recv(30).peer == 1
        with pytest.raises(TimeoutError, match="1 of 2 peers"):
            listener.recv(0)
        opened(name).close()
        assert [message.peer for message in listener] == [2]
    with pytest.raises(ValueError, match="not both"):
        shmbuf.listen(name, peers=2, stay_open=True)
