"""Channels under asyncio."""

import asyncio
import random
import threading

import pytest

import shmbuf


@pytest.fixture
def ends(name):
    with shmbuf.listen(name) as listener, shmbuf.connect(name) as sender:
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


CLIENT = """
import sys, shmbuf
with shmbuf.connect(sys.argv[1]) as server:
    for number in range(50):
        server.send(meta=str(number))
        if sys.argv[2] == "reads":
            assert server.recv(30).meta == str(number).encode()
    print("done", flush=True)
    sys.stdin.read()
"""


def test_a_client_that_stops_reading_holds_up_no_other(name, start_python):
    async def main(server):
        stuck = start_python(CLIENT, name, "never reads")
        replies = []

        async def serve(count):
            for _ in range(count):
                request = await server.recv_async(30)
                reply = server.send_async(shmbuf.zeros(4096), meta=request.meta, to=request.peer)
                replies.append(asyncio.create_task(reply))

        await serve(50)
        lively = start_python(CLIENT, name, "reads")
        await serve(50)
        await asyncio.gather(*replies[50:])
        assert lively.stdout.readline() == "done\n"
        assert sum(reply.done() for reply in replies[:50]) == 16
        with pytest.raises(TimeoutError, match=rf"after 0.01 s.*peer 1 \(pid {stuck.pid}\)"):
            await server.send_async(shmbuf.zeros(4096), to=1, timeout=0.01)
        stuck.stdin.close()
        outcomes = await asyncio.gather(*replies[:50], return_exceptions=True)
        assert [type(outcome) for outcome in outcomes[16:]] == [shmbuf.PeerLeft] * 34

    with shmbuf.listen(name) as server:
        asyncio.run(main(server))


def test_a_cancelled_send_sends_and_spends_nothing(name):
    async def main(listener, sender):
        await sender.send_async(meta="first")
        tensor = shmbuf.zeros(4)
        blocked = asyncio.create_task(sender.send_async(tensor))
        await asyncio.sleep(0.01)
        blocked.cancel()
        await asyncio.wait([blocked])
        assert not tensor.spent
        again = asyncio.create_task(sender.send_async(tensor, meta="second"))
        assert [(await listener.recv_async(30)).meta for _ in range(2)] == [b"first", b"second"]
        await again
        assert tensor.spent

    with shmbuf.listen(name) as listener, shmbuf.connect(name, depth=1) as sender:
        asyncio.run(main(listener, sender))


def test_closing_ends_a_send_that_waits(name):
    async def main(sender):
        await sender.send_async(meta="fills the queue")
        asyncio.get_running_loop().call_later(0.01, sender.close)
        with pytest.raises(ValueError, match="closed"):
            await sender.send_async(meta="waits")

    with shmbuf.listen(name), shmbuf.connect(name, depth=1) as sender:
        asyncio.run(main(sender))


def test_a_worker_that_joins_the_loop_late_gets_its_share(name):
    async def work(delay):
        await asyncio.sleep(delay)
        with shmbuf.connect(name) as jobs:
            return [await asyncio.sleep(0.005, int(job.meta)) async for job in jobs]

    async def main():
        with shmbuf.listen(name, mode="share") as jobs:
            workers = asyncio.gather(work(0), work(0.01))
            for number in range(50):
                await jobs.send_async(meta=str(number))
        early, late = await workers
        assert sorted(early + late) == list(range(50))
        assert len(late) >= 10

    asyncio.run(main())
