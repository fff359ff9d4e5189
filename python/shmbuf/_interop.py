"""Other libraries' arrays: which can be taken and how, and the conversions to them."""

from __future__ import annotations

import importlib
import re
import sys
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ._native import Tensor

_DLPACK_VERSION = (1, 3)
_PYTHON_DTYPES: dict[object, str] = {int: "int64", float: "float64", complex: "complex128"}
_INTEGERS = {1: "uint8", 2: "int16", 4: "int32", 8: "int64"}
_IMMUTABLE_LIBRARIES = {"jax", "jaxlib", "polars", "pyarrow", "tensorflow"}
_SUB_BYTE = re.compile(r"u?int[1-7]$|float[46]_")
_VIEW_ADVICE = "view('uint8') gives its bytes"
_TORCH_ADVICE = {
    "DTensor": "call full_tensor() for the whole tensor, or to_local() for this rank's shard",
    "AsyncCollectiveTensor": "call wait() for its result",
    "ShardedTensor": "call gather() for the whole tensor, or local_tensor() for this rank's shard",
    "MaskedTensor": "call to_tensor(value), or pass get_data() and get_mask() separately",
    "NestedTensor": "call unbind() or to_padded_tensor()",
    "FakeTensor": "it has only a shape and a dtype",
    "UninitializedTensorMixin": "run its module once first",
}


def _is_kind(kind: type, library: str, name: str) -> bool:
    return issubclass(kind, getattr(sys.modules.get(library), name, ()))


def dtype_name(dtype: Any) -> str:
    if isinstance(dtype, type) and _is_kind(dtype, "numpy", "generic"):
        dtype = sys.modules["numpy"].dtype(dtype)
    if isinstance(dtype, type):
        return _PYTHON_DTYPES.get(dtype, dtype.__name__)
    if _is_kind(type(dtype), "numpy", "dtype") and dtype.isnative:
        return dtype.type.__name__ if dtype.type.__name__.endswith("longdouble") else str(dtype)
    return str(dtype).removeprefix("torch.")


def swapped_dtype(dtype: Any) -> object:
    """The native form of a NumPy dtype that dtype_name() did not resolve."""
    if dtype.isnative or dtype.names or dtype.kind in "mMU":
        raise TypeError(f"shmbuf has no dtype for NumPy's {dtype}")
    return dtype.newbyteorder("=")


def protocol(kind: type) -> str:
    """How to describe arrays of this type. Raises if their memory does not hold their values."""
    if _is_kind(kind, "numpy", "ndarray"):
        if hasattr(kind, "mask"):
            raise TypeError(
                f"the {kind.__name__} would lose its mask; pass filled(value), or the data and the "
                "mask as two arrays"
            )
        if hasattr(kind, "unit") or hasattr(kind, "units"):
            raise TypeError(f"the {kind.__name__} would lose its unit; pass numpy.asarray() of it")
        return "numpy"
    if _is_kind(kind, "numpy", "generic"):
        # The buffers of the others have no format, or that of plain bytes.
        is_builtin = (
            kind.__module__ == "numpy" and sys.modules["numpy"].dtype(kind).kind in "biufcS"
        )
        return "other" if is_builtin else "numpy scalar"
    if _is_kind(kind, "torch", "Tensor"):
        torch: Any = sys.modules["torch"]
        bases = (base.__name__ for base in kind.__mro__ if base.__module__.startswith("torch."))
        advice = next((_TORCH_ADVICE[name] for name in bases if name in _TORCH_ADVICE), None)
        if advice or getattr(kind, "__torch_dispatch__") is not torch.Tensor.__torch_dispatch__:  # noqa: B009
            advice = advice or "convert it to a plain torch.Tensor"
            raise TypeError(
                f"the {kind.__name__} does not hold its values in its own memory; {advice}"
            )
        return "torch"
    if _is_kind(kind, "jax.core", "Tracer"):
        raise TypeError("a JAX tracer has no values; make the call outside jit(), or in a callback")
    return "dlpack" if hasattr(kind, "__dlpack__") else "other"


def as_numpy(array: Any) -> object:
    """An ndarray of a NumPy scalar, a JAX array, or an object with NumPy's array interface."""
    is_scalar = _is_kind(type(array), "numpy", "generic")
    if not is_scalar and not _is_kind(type(array), "jax", "Array"):
        interface = getattr(array, "__array_interface__", None)
        if interface is None:
            advice = "; numpy.asarray() converts it" if hasattr(array, "__array__") else ""
            raise TypeError(
                "a tensor must be an array with DLPack, the buffer protocol or NumPy's array "
                f"interface, not {type(array).__name__}{advice}"
            )
        if isinstance(interface, dict) and interface.get("mask") is not None:
            raise TypeError(f"the {type(array).__name__} would lose its mask")
    result = importlib.import_module("numpy").asarray(array)
    if is_scalar:
        result.flags.writeable = False
    return result


def _is_immutable(array: Any) -> bool:
    """Whether anything but its DLPack capsule says so."""
    if any(
        base.__module__.partition(".")[0] in _IMMUTABLE_LIBRARIES for base in type(array).__mro__
    ):
        return True
    try:
        return memoryview(array).readonly
    except (TypeError, ValueError, BufferError):
        data = getattr(array, "__array_interface__", {}).get("data")
        return isinstance(data, tuple) and bool(data[1])


def export(array: Any, stream: int, for_reading: bool, for_writing: bool) -> tuple[object, bool]:
    """A DLPack capsule, or None to use as_numpy(), and whether the array must not be written."""
    kind = type(array)
    if _is_kind(kind, "jax", "Array") and _SUB_BYTE.match(array.dtype.name):
        return None, True  # JAX packs these, and exports only some
    if getattr(array, "null_count", 0) and not callable(array.null_count):
        raise TypeError(f"the {kind.__name__} would lose its nulls; fill or drop them first")
    options: dict[str, object] = {"stream": stream} if stream else {}
    if _is_kind(kind, "torch", "Tensor"):
        with sys.modules["torch"].cuda.device_of(array):  # it exports only from the current GPU
            return array.__dlpack__(**options), False
    never_copy = {"copy": False} if for_writing else {}
    try:
        capsule = array.__dlpack__(**options, **never_copy, max_version=_DLPACK_VERSION)
    except TypeError:  # a producer from before DLPack 1.0
        return array.__dlpack__(**options), not for_reading and _is_immutable(array)
    if for_reading:
        return capsule, False
    # A producer that knows of the read-only flag, and leaves the flags out, has not allowed writes.
    return capsule, "dltensor_versioned" not in repr(capsule) or _is_immutable(array)


def _locate_lazy_bits(torch: Any) -> tuple[int, int, int]:
    """Where a tensor's conjugate, negative and zero bits lie. is_neg() alone takes 100 ns.

    Gives the word of the object that points to its TensorImpl, the word of that which holds its
    dispatch keys, and the mask. Probe tensors must confirm all three; if not, the mask is 0.
    """
    import ctypes

    def find(address: int, words: int, value: int) -> int:
        return next(
            i for i in range(words) if ctypes.c_uint64.from_address(address + 8 * i).value == value
        )

    try:
        plain = torch.zeros(1, dtype=torch.complex64, device="cpu")
        probes = (
            plain,
            plain.conj(),
            torch._neg_view(plain),
            torch._efficientzerotensor(1, device="cpu"),
        )
        keys = [torch._C._dispatch_keys(probe).raw_repr() for probe in probes]
        (impl,) = {
            find(id(probe), type(probe).__basicsize__ // 8, probe._cdata) for probe in probes
        }
        (word,) = {find(probe._cdata, 24, own) for probe, own in zip(probes, keys, strict=True)}
    except (AttributeError, RuntimeError, StopIteration, TypeError, ValueError):
        return 0, 0, 0
    return impl, word, (keys[1] | keys[2] | keys[3]) & ~keys[0]


def torch_objects() -> tuple[object, ...]:
    torch: Any = sys.modules["torch"]
    try:  # half the cost of the public function, where it takes a tuple
        increment = torch._C._increment_version
        increment(())
    except (AttributeError, TypeError, RuntimeError):

        def increment(tensors: tuple[object]) -> None:
            torch.autograd.graph.increment_version(*tensors)

    calls = torch.Tensor.detach, increment
    return sys.intern("dtype"), torch.int8, torch.uint8, *calls, *_locate_lazy_bits(torch)


def _why_not_dense(tensor: Any, torch: Any) -> str | None:
    if tensor.is_nested:
        return f"is nested; {_TORCH_ADVICE['NestedTensor']}"
    if tensor.layout != torch.strided:
        return f"has the layout {tensor.layout}; call to_dense()"
    if tensor.is_quantized or str(tensor.dtype).startswith("torch.q"):
        return "is quantized, and would lose its scale; call dequantize() or int_repr()"
    if tensor.device.type not in ("cpu", "cuda"):
        return f"is on the device '{tensor.device}', and not on the CPU or a CUDA GPU"
    try:
        if tensor.data_ptr() or not tensor.numel() or tensor._is_zerotensor():
            return None
    except RuntimeError:
        pass
    return "has no memory of its own, as inside torch.func, or after its storage was freed"


def torch_alias(tensor: Any, for_writing: bool) -> tuple[object, object, object, bool]:
    """The tensor detached, the same as integers, its dtype, and whether it had to be copied."""
    torch: Any = sys.modules["torch"]
    if reason := _why_not_dense(tensor, torch):
        raise TypeError(f"the torch.Tensor {reason}")
    tensor = tensor.detach()
    is_lazy = tensor.is_neg() or tensor.is_conj() or tensor._is_zerotensor()
    if is_lazy and for_writing:
        raise ValueError("a conjugate, negated or zero view cannot be written")
    if is_lazy:
        tensor = tensor.clone().resolve_conj().resolve_neg()
    integers = _INTEGERS.get(tensor.element_size())
    return (
        tensor,
        tensor.view(getattr(torch, integers)) if integers else tensor,
        tensor.dtype,
        is_lazy,
    )


def torch_attribute(name: str) -> object:
    found = getattr(importlib.import_module("torch"), name, None)
    if found is None:
        raise TypeError(f"PyTorch has no {name}; {_VIEW_ADVICE}")
    return found


def _extension_dtype(name: str) -> object:
    try:
        return getattr(importlib.import_module("ml_dtypes"), name)
    except ImportError:
        raise TypeError(f"NumPy has no {name}; install ml_dtypes, or {_VIEW_ADVICE}") from None
    except AttributeError:
        raise TypeError(f"neither NumPy nor ml_dtypes has {name}; {_VIEW_ADVICE}") from None


def numpy_objects(name: str, is_builtin: bool) -> tuple[object, object]:
    """The capsule of NumPy's C table, and its dtype of that name."""
    numpy = importlib.import_module("numpy")
    core = "core" if numpy.__version__.startswith("1.") else "_core"
    table = importlib.import_module(f"numpy.{core}._multiarray_umath")._ARRAY_API
    return table, numpy.dtype(name if is_builtin else _extension_dtype(name))


def cast_numpy(array: Any, dtype: Any, copy: bool | None) -> Any:
    if dtype is None and not copy:
        return array
    if copy is False and array.dtype != dtype:
        raise ValueError(f"a tensor of {array.dtype} cannot become {dtype} without a copy")
    return array.astype(array.dtype if dtype is None else dtype, copy=bool(copy))


def to_jax(tensor: Tensor) -> object:
    """A copy, since JAX may alias what it is given, and assumes that it never changes."""
    if tensor.device == "cpu":
        return tensor.numpy().copy()
    return importlib.import_module("jax.numpy").from_dlpack(tensor.copy())
