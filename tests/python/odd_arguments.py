"""Call every public function and method with ill-typed and odd values. Run by test_arguments.py.

Each call is printed before it is made, so that the last line names the one that crashed.
"""

import errno
import inspect
import itertools
import math
import operator
import os
import random
import sys

import numpy as np

import shmbuf
from shmbuf import ops

NAME = f"odd-{os.getpid()}"
EXPECTED = (
    ArithmeticError,
    BufferError,
    EOFError,
    LookupError,
    MemoryError,
    OSError,
    TypeError,
    ValueError,
)
# These would wait for ever, or for a time that is as odd as the value.
FIXED = {"timeout"}
numbers = itertools.count()


class Raising:
    """Has every conversion, and each of them fails."""

    def fail(self, *arguments, **options):
        raise ArithmeticError

    __index__ = __float__ = __bool__ = __len__ = __iter__ = __str__ = __fspath__ = fail
    __dlpack__ = __dlpack_device__ = __cuda_stream__ = fail


class Lying:
    def __dlpack_device__(self):
        return 1, 0

    def __dlpack__(self, **options):
        return "no capsule"


def spent():
    with shmbuf.listen(f"{NAME}-spent"), shmbuf.connect(f"{NAME}-spent") as sender:
        tensor = shmbuf.zeros(4)
        sender.send(tensor)
    return tensor


def released():
    with shmbuf.Encoder("bf16").encode({"x": array()}) as message:
        return message


def array():
    return np.ones((2, 2, 4, 4), "float32")


def odd_values():
    """Integers are far from any open descriptor. Names are relative to the working folder."""
    return [
        *(None, ..., object(), type, Raising(), Lying(), len, NotImplemented),
        *(-1, 300, 2**46, -(2**63), 2**63 - 1, 2**64, 10**400),
        *(0.5, -0.0, math.nan, math.inf, 1e308, 1j),
        *("", "flaot32", "a\0b", "\udc80", "x" * 5000, "%s%n", "cuda:63", "bits8", b"\xff"),
        *((), [], {}, [None], (-1, -1), (1,) * 40, (2**62, 2**62), [[1]], {1: 2}, {"x": None}),
        *(slice(None, None, 0), slice(2**63, -(2**64), -(2**63))),
        *(np.ones(0), np.array(2.5), np.ones((1,) * 20), np.array(["a"]), np.ones(3, ">c8")),
        *(np.ones((0, 3), ">f4"), np.dtype("O"), np.dtype(">f4"), bytearray(3)),
        *(spent(), released(), shmbuf.encode(array(), "threshold:0.5")),
        *(shmbuf.zeros((2, 2, 4, 4), dtype) for dtype in ("int4", "clongdouble", "complex32")),
        *(shmbuf.zeros((2, 2, 4, 4), "bool"), shmbuf.Pool(), shmbuf.Encoder("bf16")),
    ]


def coo():
    return ops.COO(np.array([[1], [0]]), np.ones((2, 3), "float32"), (4, 3))


def good_value(function, name):
    """What a parameter gets while another is odd, so that the call goes as far as it can."""
    if name == "name":
        return NAME if function in ("connect", "open") else f"{NAME}-{next(numbers)}"
    return {
        **dict.fromkeys(("file", "path", "source"), "good.shmbuf"),
        **dict.fromkeys(("rank", "timeout", "count", "axis"), 0),
        **dict.fromkeys(("size", "kernel_size"), 1),
        **dict.fromkeys(("spec", "codec"), "bf16"),
        "target": "target.shmbuf",
        "shape": (4, 3),
        "output_size": 4,
        "dtype": "float32",
        "device": "cpu",
        "condition": ">",
        "op": "add",
        "function": lambda *inputs, out: inputs[0],
        "inputs": [array(), array()],
        "indices": np.array([[1], [0]]),
        "values": np.ones((2, 3), "float32"),
        "dense": np.ones((4, 3), "float32"),
    }.get(name, array())


def own_name(value):
    """Channel names are shared by the whole machine, so an odd one gets this process's prefix."""
    if isinstance(value, str | bytes):
        return f"{NAME}-{os.fsdecode(value)}"
    return value


def attempt(label, function, /, *arguments, **options):
    print(label, flush=True)
    try:
        repr(function(*arguments, **options))
    except EXPECTED as error:
        assert getattr(error, "errno", None) != errno.ECANCELED, "a failure set no exception"


def call_with(label, function, parameters, odd):
    arguments, options = [], {}
    for parameter in parameters:
        is_needed = parameter.default is parameter.empty or parameter.name in FIXED
        if parameter.kind is parameter.VAR_KEYWORD or not (is_needed or parameter.name in odd):
            continue
        value = odd.get(parameter.name, good_value(label, parameter.name))
        if label in ("listen", "connect", "Group") and parameter.name in odd.keys() & {"name"}:
            value = own_name(value)
        if parameter.kind in (parameter.POSITIONAL_ONLY, parameter.VAR_POSITIONAL):
            arguments.append(value)
        else:
            options[parameter.name] = value
    shown = {name: repr(value)[:40] for name, value in odd.items()}
    attempt(f"{label} {shown!a}", function, *arguments, **options)


def public_callables(owners):
    for owner in owners:
        for label in dir(owner):
            is_public = label[0] != "_" or label in ("__dlpack__", "__array__")
            if not is_public or label in ("close", "abort", "release", "recv_async"):
                continue
            member = inspect.getattr_static(owner, label)
            is_record = isinstance(member, type) and issubclass(member, tuple | Exception)
            if (callable(member) or isinstance(member, classmethod)) and not is_record:
                yield label, getattr(owner, label)


def main(seed):
    generator, values = random.Random(seed), odd_values()
    shmbuf.save("good.shmbuf", array())
    shmbuf.put(NAME, array())
    listener = shmbuf.listen(NAME, stay_open=True)
    sender, group = shmbuf.connect(NAME), shmbuf.Group(f"{NAME}-group", 0, 1)
    tensors = [shmbuf.zeros((2, 3)), shmbuf.zeros((), "int4"), spent()]
    tensors.append(shmbuf.encode(array(), "bf16"))
    messages = [shmbuf.load("good.shmbuf"), released()]
    owners = [shmbuf, shmbuf.cuda, ops, *tensors, *messages, listener, sender, group]
    owners += [shmbuf.Pool(), shmbuf.Encoder("adaptive"), ops.Batch(), coo()]
    for label, function in public_callables(owners):
        if label in ("Tensor", "Message", "Channel", "NamedTuple"):
            attempt(label, function)
            continue
        parameters = list(inspect.signature(function).parameters.values())
        names = [parameter.name for parameter in parameters if parameter.name not in FIXED]
        attempt(f"{label} with an unknown keyword", function, colour=1)
        # The operations share one binding, so each gets a part of the values.
        is_operation = "out" in names and getattr(ops, label, None) is function
        tried = generator.sample(values, 12) if is_operation else values
        for name, value in itertools.product(names, tried):
            call_with(label, function, parameters, {name: value})
        for _ in range(5 * len(names)):
            odd = {name: generator.choice(values) for name in names if generator.random() < 0.4}
            call_with(label, function, parameters, odd)
        shmbuf.set_num_threads(None)
    for tensor, value in itertools.product(tensors + messages, values):
        for operation in (operator.getitem, operator.contains, operator.eq, operator.lt):
            attempt(f"{operation} {value!a:.40}", operation, tensor, value)
        attempt(f"[{value!a:.40}] = 1", operator.setitem, tensor, value, 1)
        attempt(f"[...] = {value!a:.40}", operator.setitem, tensor, ..., value)
    for value in values:
        attempt(f"timeout={value!a:.40}", group.barrier, value)


if __name__ == "__main__":
    main(int(sys.argv[1]))
