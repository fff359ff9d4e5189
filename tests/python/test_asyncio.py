"""Receiving under asyncio."""

import asyncio
import random
import threading

import pytest

import shmbuf


@pytest.fixture(params=["io_uring", "poll"])
def ends(request, name, monkeypatch):
    if request.param == "poll":
        monkeypatch.setenv("SHMBUF_WAIT", "poll")
    with shmbuf.listen(name) as listener, shmbuf.connect(name) as sender:
        if listener.backend != request.param:
            pytest.skip("io_uring is denied here")
        yield sender, listener


def test_cancelling_loses_nothing(ends):
    sender, listener = ends

    async def main():
        generator, received = random.Random(1), []
        for step in range(300):
            task = asyncio.create_task(listener.recv_async())
            actions = [None] * generator.randint(0, 5) + [
                task.cancel,
                lambda: sender.send(meta="m"),
            ]
            generator.shuffle(actions)
            for action in actions:
                action() if action else await asyncio.sleep(0)
            await asyncio.wait([task])
            received.append(listener.recv(0) if task.cancelled() else task.result())
            assert received[-1].seq == step

    asyncio.run(main())


def test_several_tasks_wait_on_one_channel(ends):
    sender, listener = ends

    async def main():
        tasks = [asyncio.create_task(listener.recv_async()) for _ in range(4)]
        await asyncio.sleep(0.002)
        tasks.pop(0).cancel()
        for _ in tasks:
            sender.send()
            await asyncio.sleep(0.002)
        return sorted(message.seq for message in await asyncio.gather(*tasks))

    assert asyncio.run(main()) == [0, 1, 2]


def test_a_timeout_and_a_close_end_the_wait(ends):
    _, listener = ends

    async def main():
        with pytest.raises(TimeoutError, match=listener.name):
            await listener.recv_async(0.01)
        asyncio.get_running_loop().call_later(0.01, listener.close)
        with pytest.raises(ValueError, match="closed"):
            await listener.recv_async()

    asyncio.run(main())


def test_async_for_ends_with_the_stream(ends):
    sender, listener = ends

    def send():
        with sender:
            for _ in range(2000):
                sender.send()

    async def main():
        return [message.seq async for message in listener]

    threading.Thread(target=send).start()
    assert asyncio.run(main()) == list(range(2000))


def test_a_busy_channel_does_not_starve_the_loop(ends):
    sender, listener = ends

    async def main():
        async with asyncio.timeout(0.01):
            while True:
                sender.send()
                await listener.recv_async()

    with pytest.raises(TimeoutError):
        asyncio.run(main())
