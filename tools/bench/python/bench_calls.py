"""What a call costs on a tiny tensor, against the nearest call of NumPy, PyTorch or the OS."""

import functools
import os
import socket

import harness
import numpy as np
import torch

import shmbuf


def compare(case, ours, against, theirs):
    harness.compare(f"python/call/{case}", ours, against, theirs)


def send_and_receive(sender, receiver, tensors):
    sender.send(tensors)
    return receiver.recv()


def through_socket(sender, receiver, array):
    sender.send(array)
    return np.frombuffer(receiver.recv(4096), array.dtype)


def main():
    array, tensor, ours = np.ones(64, np.float32), torch.ones(64), shmbuf.zeros(64)
    out, torch_out = np.empty_like(array), torch.empty(64)
    shape = (8, 8)

    compare("empty", lambda: shmbuf.empty(shape), "torch.empty", lambda: torch.empty(shape))
    compare("to_torch", ours.torch, "torch.from_numpy", functools.partial(torch.from_numpy, array))
    compare("to_numpy", ours.numpy, "torch's numpy()", tensor.numpy)
    compare("item", lambda: ours.item(8), "NumPy", lambda: array.item(8))
    compare("slice", lambda: ours[8:16], "PyTorch", lambda: tensor[8:16])
    compare("cast", lambda: shmbuf.cast(tensor, "bfloat16"), "PyTorch", lambda: tensor.bfloat16())
    compare(
        "accumulate/numpy",
        lambda: shmbuf.accumulate((array, array), out),
        "numpy.add",
        lambda: np.add(array, array, out),
    )
    compare(
        "accumulate/torch",
        lambda: shmbuf.accumulate((tensor, tensor), torch_out),
        "torch.add",
        lambda: torch.add(tensor, tensor, out=torch_out),
    )

    name = f"bench-{os.getpid()}"
    left, right = socket.socketpair(type=socket.SOCK_SEQPACKET)
    with left, right, shmbuf.listen(name) as receiver, shmbuf.connect(name) as sender:
        for label, given in {"numpy": array, "torch": tensor}.items():
            compare(
                f"send_recv/{label}",
                functools.partial(send_and_receive, sender, receiver, {"x": given}),
                "a Unix socket",
                functools.partial(through_socket, left, right, array),
            )


if __name__ == "__main__":
    main()
