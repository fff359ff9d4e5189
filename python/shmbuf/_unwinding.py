"""Whether Channel.close() is being called because the program is failing."""

import dis
import sys
import threading
from types import FrameType

_UNCONDITIONAL_JUMPS = {"JUMP_FORWARD", "JUMP_BACKWARD", "JUMP_BACKWARD_NO_INTERRUPT"}


def _handler_raises(frame: FrameType) -> bool:
    """Whether the handler that `frame` is running passes its exception on.

    sys.exception() is the same in `finally` as in `except`. The code that is left to run tells them
    apart: a `finally` or `with` leads to RERAISE, and an `except` that recovers to POP_EXCEPT.
    """
    code = list(dis.get_instructions(frame.f_code))
    index_of = {instruction.offset: i for i, instruction in enumerate(code)}
    pending = [max(i for offset, i in index_of.items() if offset <= frame.f_lasti)]
    seen: set[int] = set()
    recovers = False
    while pending:
        i = pending.pop()
        if i in seen or i == len(code):
            continue
        seen.add(i)
        name = code[i].opname
        if name == "RERAISE" or (name == "RAISE_VARARGS" and code[i].arg == 0):
            return True
        recovers |= name == "POP_EXCEPT"
        if name in ("POP_EXCEPT", "RAISE_VARARGS", "RETURN_VALUE", "RETURN_CONST"):
            continue
        if code[i].opcode in dis.hasjrel:
            pending.append(index_of[code[i].argval])
        if name not in _UNCONDITIONAL_JUMPS:
            pending.append(i + 1)
    return not recovers


def _ended_main_program() -> BaseException | None:
    """The uncaught exception, for the exit handlers that run after it."""
    traceback = getattr(sys, "last_traceback", None)
    # Prompts and test runners set it too, and then go on.
    if not traceback or traceback.tb_frame.f_back or hasattr(sys, "ps1"):
        return None
    return sys.last_value if threading.current_thread() is threading.main_thread() else None


def current() -> tuple[BaseException, int] | None:
    """The exception that is unwinding, and a number that identifies it without keeping it alive."""
    error = sys.exception()
    if (
        error is None
        or not error.__traceback__
        or not _handler_raises(error.__traceback__.tb_frame)
    ):
        error = _ended_main_program()
    if error is None:
        return None
    origin = error.__traceback__
    while origin and origin.tb_next:
        origin = origin.tb_next
    return error, hash((id(error), id(origin), origin and origin.tb_lasti))


def process_exit_code() -> int:
    """The code that multiprocessing took from the SystemExit that the calling frame is freeing."""
    frame = sys._getframe(1)
    if frame.f_globals.get("__name__") != "multiprocessing.process":
        return 0
    return int(frame.f_locals.get("exitcode", 0))
