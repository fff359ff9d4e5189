"""Receiving under asyncio. A message is taken only in the step that returns it."""

from __future__ import annotations

import asyncio
import math
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ._native import Channel, Message

# However busy a channel is, the loop's other tasks get a turn this often.
_TURN_SECONDS = 0.001
_next_turn = 0.0

# A loop has one reader for each descriptor, so the tasks that wait on a channel share it.
_waiting: dict[tuple[asyncio.AbstractEventLoop, int], list[asyncio.Future[None]]] = {}


def _wake(futures: list[asyncio.Future[None]]) -> None:
    for future in futures:
        if not future.done():
            future.set_result(None)


async def _readable(loop: asyncio.AbstractEventLoop, fd: int, deadline: float) -> None:
    futures = _waiting.setdefault((loop, fd), [])
    if not futures:
        loop.add_reader(fd, _wake, futures)
    future = loop.create_future()
    futures.append(future)
    timer = loop.call_at(deadline, _wake, [future]) if deadline < math.inf else None
    try:
        await future
    finally:
        if timer:
            timer.cancel()
        futures.remove(future)
        if not futures:
            loop.remove_reader(fd)
            del _waiting[loop, fd]


async def receive(
    channel: Channel,
    timeout: float = -1,
    decode: Any = None,
    device: Any = None,
    stream: Any = None,
) -> Message:
    """A negative timeout has no end."""
    global _next_turn
    loop = asyncio.get_running_loop()
    now = loop.time()
    deadline = now + timeout if timeout >= 0 else math.inf
    while True:
        if not channel.prepare_poll():
            if loop.time() >= deadline:
                raise TimeoutError(
                    f"timed out after {timeout:g} s, waiting for a message on {channel.name!r}"
                )
            await _readable(loop, channel.fileno(), deadline)
        elif now >= _next_turn:
            await asyncio.sleep(0)
        else:
            try:
                return channel.recv(0, decode=decode, device=device, stream=stream)
            except TimeoutError:  # another thread was quicker
                await asyncio.sleep(0)
        now = loop.time()
        _next_turn = now + _TURN_SECONDS


async def next_message(channel: Channel) -> Message:
    try:
        return await receive(channel)
    except EOFError:
        raise StopAsyncIteration from None
