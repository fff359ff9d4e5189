"""Channels under asyncio. A message is taken, or sent, only in the step that returns."""

from __future__ import annotations

import asyncio
import math
import re
from collections.abc import Callable, Coroutine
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


def _on_readable(futures: list[asyncio.Future[None]], clear: Callable[[], None] | None) -> None:
    if clear:
        clear()
    _wake(futures)


async def _readable(
    loop: asyncio.AbstractEventLoop,
    fd: int,
    deadline: float,
    clear: Callable[[], None] | None = None,
) -> None:
    futures = _waiting.setdefault((loop, fd), [])
    if not futures:
        loop.add_reader(fd, _on_readable, futures, clear)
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


def _timed_out(error: TimeoutError, timeout: float) -> TimeoutError:
    """The last try's error names the peer, but not the time that all the tries took."""
    return TimeoutError(re.sub(r"after 0 s", f"after {timeout:g} s", str(error), count=1))


async def receive(
    channel: Channel,
    timeout: float = -1,
    decode: Any = None,
    device: Any = None,
    stream: Any = None,
    base: Any = None,
) -> Message:
    """A negative timeout has no end."""
    global _next_turn
    loop = asyncio.get_running_loop()
    now = loop.time()
    deadline = now + timeout if timeout >= 0 else math.inf
    while True:
        if not channel.prepare_poll():
            if loop.time() >= deadline:
                try:
                    return channel.recv(0, decode=decode, base=base, device=device, stream=stream)
                except TimeoutError as error:
                    raise _timed_out(error, timeout) from None
            await _readable(loop, channel.fileno(), deadline)
        elif now >= _next_turn:
            await asyncio.sleep(0)
        else:
            try:
                return channel.recv(0, decode=decode, base=base, device=device, stream=stream)
            except TimeoutError:  # another thread was quicker
                await asyncio.sleep(0)
        now = loop.time()
        _next_turn = now + _TURN_SECONDS


async def next_message(channel: Channel) -> Message:
    try:
        return await receive(channel)
    except EOFError:
        raise StopAsyncIteration from None


def start_send(
    channel: Channel, arguments: tuple[Any, ...], keywords: dict[str, Any] | None
) -> Coroutine[None, None, None]:
    return send(channel, *arguments, **keywords or {})


async def send(
    channel: Channel, /, tensors: Any = None, *, timeout: float | None = None, **options: Any
) -> None:
    global _next_turn
    loop = asyncio.get_running_loop()
    if timeout is not None and math.isnan(timeout):
        raise ValueError("timeout is not a number")
    timeout = math.inf if timeout is None else max(timeout, 0)
    deadline = loop.time() + timeout
    fd = channel.send_fileno()
    if loop.time() >= _next_turn:
        await asyncio.sleep(0)
        _next_turn = loop.time() + _TURN_SECONDS
    while True:
        try:
            return channel.send(tensors, timeout=0, **options)
        except TimeoutError as error:
            if loop.time() >= deadline:
                raise _timed_out(error, timeout) from None
        await _readable(loop, fd, deadline, channel.clear_send_fileno)
