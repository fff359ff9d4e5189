"""Whether a channel is being closed or dropped because the program is failing."""

import dis
import sys
import threading
from types import FrameType

_UNCONDITIONAL_JUMPS = {"JUMP_FORWARD", "JUMP_BACKWARD", "JUMP_BACKWARD_NO_INTERRUPT"}
_HANDLER_CLEAN_UP = ("LOAD_CONST", "STORE_", "DELETE_", "POP_TOP")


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
        if name == "RERAISE":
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


def _has_just_handled(frame: FrameType) -> bool:
    """Whether it is leaving a handler: at POP_EXCEPT, or in the clean-up that follows."""
    code = [step for step in dis.get_instructions(frame.f_code) if step.offset <= frame.f_lasti]
    for step in reversed(code[-4:]):
        if not step.opname.startswith(_HANDLER_CLEAN_UP):
            return bool(step.opname == "POP_EXCEPT")
    return False


def frees_failure(raised: bool, may_be_exit: bool) -> bool:
    """Whether the caller, in freeing a frame that has ended, frees one that failed.

    `raised` is set if the traceback shows that. It does not if the frame is freed late, as part of
    a long traceback or of an exception's cause.
    """
    frame = sys._getframe().f_back
    if frame is None:
        return raised
    module = frame.f_globals.get("__name__")
    if module == "multiprocessing.process" and frame.f_code.co_name == "_bootstrap":
        return bool(frame.f_locals.get("exitcode"))
    if raised or may_be_exit:
        return raised
    return _has_just_handled(frame)
