"""Calls on torch tensors share PyTorch's threads, but only where that is safe."""

import pytest

pytest.importorskip("torch")


def test_calls_use_pytorchs_threads_once_it_has_started_them_and_forks_stay_safe(run_python):
    run_python(
        """
        import glob, os, signal, time, numpy as np, torch, shmbuf

        def workers():
            names = [open(path).read() for path in glob.glob("/proc/self/task/*/comm")]
            return names.count("shmbuf-worker\\n")

        def is_halved_right():
            half = shmbuf.ops.multiply(x, 0.5).numpy()
            return (half.view("i4") == 1 << 20).all()

        def in_child(check):
            if not (pid := os.fork()):
                signal.alarm(60)
                os._exit(not check())
            return os.waitpid(pid, 0)[1] == 0

        def after_pytorch():
            return torch.ones(1 << 20).sum() == 1 << 20

        torch.set_num_threads(3)
        shmbuf.set_num_threads(2)
        x = torch.from_numpy(np.full(1 << 20, 1 << 21, "i4").view("f4"))  # subnormal

        # No thread of OpenMP's is left that would hang a child.
        assert is_halved_right() and workers() == 1
        assert in_child(after_pytorch)

        torch.set_flush_denormal(True)
        assert after_pytorch()
        shmbuf.set_num_threads(3)
        time.sleep(1)  # until it looks again
        assert is_halved_right()
        assert workers() == 1
        assert in_child(lambda: is_halved_right() and workers() == 2)
        """
    )
