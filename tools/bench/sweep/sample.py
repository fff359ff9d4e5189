"""Random arrays and trees, of sizes, dtypes and layouts that no benchmark was tuned to."""

import functools
import math

import numpy as np

DTYPES = ["float32", "float32", "float16", "float64", "int64", "int32", "int16", "uint8", "bool"]
LARGEST = 24e6

# Each gives a view of a fresh array that has the shape (n, w).
LAYOUTS = {
    "plain": lambda make, n, w: make(n, w),
    "transposed": lambda make, n, w: make(w, n).T,
    "sliced": lambda make, n, w: make(n, w + 3)[:, :w],
    "every-other": lambda make, n, w: make(n, 2 * w)[:, ::2],
}


def log_uniform(rng, low, high):
    return int(math.exp(rng.uniform(math.log(low), math.log(high))))


@functools.cache
def values(dtype):
    """Like weights if it is a float, and else like ids or a mask."""
    normal = np.random.default_rng(0).standard_normal(1 << 22, "float32")
    if dtype == "bool":
        return normal > 0
    return (normal * 0.02 if "float" in dtype else abs(normal) * 20).astype(dtype)


class Array:
    """Has a name at once, and memory only when `make` is called."""

    def __init__(self, rng, size=None, dtype=None, layout=None):
        size = size or log_uniform(rng, 200, LARGEST)
        self.dtype = dtype or rng.choice(DTYPES)
        self.layout = layout or rng.choices(list(LAYOUTS), [6, 2, 1, 1])[0]
        count = max(size // np.dtype(self.dtype).itemsize, 4)
        width = log_uniform(rng, 2, min(count // 2, 5000) + 1)
        self.shape, self.start = (count // width, width), rng.randrange(1 << 20)

    def __str__(self):
        return f"{self.dtype}-{self.layout}-{self.shape[0]}x{self.shape[1]}"

    def make(self):
        def fresh(n, w):
            return np.resize(values(self.dtype)[self.start :][: n * w], (n, w))

        return LAYOUTS[self.layout](fresh, *self.shape)


class Tree:
    """A dict of arrays of unequal sizes, or of lists of dicts that hold plain values too."""

    def __init__(self, rng, nested=False, layout=None, count=None):
        count = count or rng.choice([1, rng.randint(2, 10), log_uniform(rng, 10, 600)])
        self.size, self.nested = log_uniform(rng, 100 * count, LARGEST), nested
        shares = [rng.expovariate(1) for _ in range(count)]
        scale, self.dtype = self.size / sum(shares), rng.choice(DTYPES)
        self.layout = layout or rng.choices(list(LAYOUTS), [12, 2, 1, 1])[0]
        self.arrays = [Array(rng, int(s * scale) + 1, self.dtype, self.layout) for s in shares]

    def __str__(self):
        form = "nested" if self.nested else "flat"
        return f"{form}-{len(self.arrays)}-{self.dtype}-{self.layout}-{self.size}B"

    def make(self):
        arrays = [array.make() for array in self.arrays]
        if not self.nested:
            return {f"layers.{i}.weight": x for i, x in enumerate(arrays)}
        return {"step": 7, "items": [{"x": x, "id": i, "tag": "a"} for i, x in enumerate(arrays)]}
