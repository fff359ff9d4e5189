"""Random shapes, strides, axes and values for the checks of shmbuf.ops, and comparing results."""

import os

import numpy as np

import shmbuf
from shmbuf import ops

SEED = int(os.environ.get("SHMBUF_TEST_SEED", "1"))
FLOATS = ["float32", "float32", "float64", "float16"]
INTEGERS = ["int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64"]
TOLERANCES = {"float16": 2e-3, "float32": 3e-6, "float64": 1e-13}
SPECIALS = [np.nan, np.inf, -np.inf, 0.0, -0.0]
SIZES = [1, 1, 2, 3, 5, 8, 17, 31, 32, 33, 70, 130, 300, 1100, 2100, 5000, 70000]


class Cases:
    def __init__(self, device="cpu", rounds=1, largest=20000, seed=SEED):
        self.device = device
        self.rounds = rounds
        self.largest = largest
        self.rng = np.random.default_rng(seed)

    def pick(self, choices):
        return choices[self.rng.integers(len(choices))]

    def chance(self, probability):
        return bool(self.rng.random() < probability)

    def shape(self, empty=True):
        shape, room = [], self.largest
        for _ in range(self.pick([0, 1, 1, 2, 2, 2, 3, 3, 4])):
            shape.append(self.pick([size for size in SIZES if size <= room]))
            room //= shape[-1]
        if empty and shape and self.chance(0.04):
            shape[0] = 0
        return tuple(int(size) for size in self.rng.permutation(shape))

    def narrowed(self, shape):
        """A shape that broadcasts to this one."""
        if self.chance(0.6):
            return shape
        kept = shape[self.rng.integers(len(shape) + 1) :]
        return tuple(1 if self.chance(0.3) else size for size in kept)

    def axes(self, rank):
        if not rank or self.chance(0.2):
            return None
        axes = [int(axis) - rank * self.chance(0.5) for axis in self.rng.permutation(rank)]
        return axes[0] if self.chance(0.5) else tuple(axes[: self.rng.integers(rank + 1)])

    def values(self, shape, dtype, specials):
        if dtype == "bool":
            return np.asarray(self.rng.random(shape) < self.pick([0.001, 0.5, 0.999]))
        if dtype in INTEGERS:
            limits = np.iinfo(dtype)
            low, high = (limits.min, limits.max) if specials else (max(limits.min, -9), 9)
            return np.asarray(self.rng.integers(low, high, shape, dtype, endpoint=True))
        values = np.asarray(self.rng.standard_normal(shape) * 3)
        if self.chance(0.2):
            values = np.asarray(values.round())
        for _ in range(self.pick([1, 2, 20]) if specials and values.size else 0):
            values.flat[self.rng.integers(values.size)] = self.pick(SPECIALS)
        return values.astype(dtype)

    def place(self, values):
        """The values on the device, with random strides."""
        rank, plain = values.ndim, self.chance(0.4)
        order = list(range(rank)) if plain or self.chance(0.4) else self.rng.permutation(rank)
        steps = [1 if plain else self.pick([1, 1, 1, -1, 2]) for _ in order]
        skip = 0 if plain else self.pick([0, 1])
        sizes = [
            skip + values.shape[axis] * abs(step) for axis, step in zip(order, steps, strict=True)
        ]
        base = np.zeros(sizes, values.dtype)
        index = [
            slice(skip, None, step) if step > 0 else slice(None, 0 if skip else None, step)
            for step in steps
        ]
        base[(*index, ...)] = values.transpose(order)
        if self.device != "cpu":
            base = shmbuf.asarray(base).to(self.device)
        return base[(*index, ...)].transpose([int(axis) for axis in np.argsort(order)])

    def array(self, shape, dtype, specials=None):
        values = self.values(shape, dtype, self.chance(0.3) if specials is None else specials)
        return values, self.place(values)

    def call(self, name, expected, *inputs, scale=1.0, **options):
        """Run an operation, sometimes into a strided output, and compare."""
        expected = np.asarray(expected)
        about = [getattr(x, a, x) for x in inputs for a in ("dtype", "shape", "strides")]
        label = f"{name} {about} {options}"
        if self.chance(0.3):
            options["out"] = self.place(np.ones_like(expected))
        compare(host(ops.run(name, *inputs, **options)), expected, scale, label)


def host(tensor):
    return shmbuf.asarray(tensor).to("cpu").numpy()


def compare(got, expected, scale, label):
    """Floats may differ by their dtype's tolerance, relative to the value plus `scale`."""
    assert (got.shape, got.dtype) == (expected.shape, expected.dtype), (label, got, expected.dtype)
    good = np.asarray(got == expected)
    if expected.dtype.kind == "f":
        allowed = TOLERANCES[got.dtype.name] * (np.abs(wide(expected)) + scale)
        close = np.abs(wide(got) - expected) <= allowed + np.finfo(got.dtype).tiny
        good |= (close & np.isfinite(expected)) | (np.isnan(got) & np.isnan(expected))
    assert good.all(), (label, got[~good][:5], expected[~good][:5])


def wide(x):
    return np.asarray(x, np.float64)


def cast(x, dtype):
    return np.asarray(x).astype(dtype)


def float_of(dtype):
    return np.dtype(dtype if np.dtype(dtype).kind == "f" else np.float64)
