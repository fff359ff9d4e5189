from collections.abc import Callable
from typing import (
    Literal,
    Protocol,
    SupportsFloat,
    SupportsIndex,
    TypeAlias,
    TypedDict,
    Unpack,
    final,
)

from typing_extensions import TypeVar

from ._native import Pool, Tensor, _Array, _DType, _Stream
from .ops import COO

_Operand: TypeAlias = _Array | float
_Axes: TypeAlias = SupportsIndex | tuple[SupportsIndex, ...] | list[int] | None
_Pair: TypeAlias = int | tuple[int, int] | list[int]
_Padding: TypeAlias = _Pair | Literal["valid", "same"]
_Condition: TypeAlias = Literal[
    "==", "!=", "<", "<=", ">", ">=", "abs<", "abs<=", "abs>", "abs>=", "nan", "inf", "finite"
]
_Operation: TypeAlias = str | Callable[..., object]

# A call returns `out`, or without one a new Tensor.
_Out = TypeVar("_Out", bound=_Array, default=Tensor)

class _Options(TypedDict, total=False):
    dtype: _DType
    pool: Pool | None
    stream: _Stream

class _ReductionOptions(_Options, total=False):
    keepdims: bool

class _WindowOptions(_Options, total=False):
    channels_last: bool

class _Unary(Protocol):
    def __call__(
        self, x: _Operand, *, out: _Out | None = None, **options: Unpack[_Options]
    ) -> _Out: ...

class _Binary(Protocol):
    def __call__(
        self, x: _Operand, y: _Operand, *, out: _Out | None = None, **options: Unpack[_Options]
    ) -> _Out: ...

class _Reduction(Protocol):
    def __call__(
        self,
        x: _Array,
        axis: _Axes = None,
        *,
        out: _Out | None = None,
        **options: Unpack[_ReductionOptions],
    ) -> _Out: ...

class _Spread(Protocol):
    def __call__(
        self,
        x: _Array,
        axis: _Axes = None,
        *,
        ddof: SupportsFloat = 0,
        out: _Out | None = None,
        **options: Unpack[_ReductionOptions],
    ) -> _Out: ...

class _Distance(Protocol):
    def __call__(
        self,
        x: _Array,
        y: _Array,
        axis: _Axes = None,
        *,
        all_pairs: bool = False,
        out: _Out | None = None,
        **options: Unpack[_ReductionOptions],
    ) -> _Out: ...

class _Along(Protocol):
    def __call__(
        self, x: _Array, axis: _Axes, *, out: _Out | None = None, **options: Unpack[_Options]
    ) -> _Out: ...

add: _Binary
subtract: _Binary
multiply: _Binary
divide: _Binary
floor_divide: _Binary
remainder: _Binary
fmod: _Binary
power: _Binary
minimum: _Binary
maximum: _Binary
equal: _Binary
not_equal: _Binary
less: _Binary
less_equal: _Binary
greater: _Binary
greater_equal: _Binary
logical_and: _Binary
logical_or: _Binary
logical_xor: _Binary

logical_not: _Unary
negative: _Unary
abs: _Unary
sign: _Unary
square: _Unary
reciprocal: _Unary
floor: _Unary
ceil: _Unary
trunc: _Unary
round: _Unary
sqrt: _Unary
rsqrt: _Unary
exp: _Unary
expm1: _Unary
log: _Unary
log1p: _Unary
sin: _Unary
cos: _Unary
tanh: _Unary
sigmoid: _Unary
relu: _Unary
isnan: _Unary
isinf: _Unary
isfinite: _Unary

sum: _Reduction
mean: _Reduction
prod: _Reduction
min: _Reduction
max: _Reduction
abs_sum: _Reduction
abs_mean: _Reduction
abs_min: _Reduction
abs_max: _Reduction
squared_norm: _Reduction
logsumexp: _Reduction
count_nonzero: _Reduction
any: _Reduction
all: _Reduction
argmin: _Reduction
argmax: _Reduction
abs_argmin: _Reduction
abs_argmax: _Reduction

var: _Spread
std: _Spread

dot: _Distance
cosine_similarity: _Distance
cosine_distance: _Distance
euclidean: _Distance
manhattan: _Distance
jaccard: _Distance
hamming: _Distance

softmax: _Along
log_softmax: _Along
softmax_derivative: _Along
is_max: _Along

def clip(
    x: _Operand,
    min: _Operand | None = None,
    max: _Operand | None = None,
    *,
    out: _Out | None = None,
    **options: Unpack[_Options],
) -> _Out: ...
def axpy(
    a: _Operand, x: _Operand, y: _Operand, *, out: _Out | None = None, **options: Unpack[_Options]
) -> _Out: ...
def where(
    condition: _Operand,
    x: _Operand,
    y: _Operand,
    *,
    out: _Out | None = None,
    **options: Unpack[_Options],
) -> _Out: ...
def isclose(
    x: _Operand,
    y: _Operand,
    rtol: _Operand = 1e-05,
    atol: _Operand = 1e-08,
    *,
    out: _Out | None = None,
    **options: Unpack[_Options],
) -> _Out: ...
def leaky_relu(
    x: _Operand,
    negative_slope: _Operand = 0.01,
    *,
    out: _Out | None = None,
    **options: Unpack[_Options],
) -> _Out: ...
def nan_to_num(
    x: _Operand,
    nan: _Operand = 0,
    posinf: _Operand | None = None,
    neginf: _Operand | None = None,
    *,
    out: _Out | None = None,
    **options: Unpack[_Options],
) -> _Out: ...
def norm(
    x: _Array,
    ord: SupportsFloat = 2,
    axis: _Axes = None,
    *,
    out: _Out | None = None,
    **options: Unpack[_ReductionOptions],
) -> _Out: ...
def count(
    x: _Array,
    condition: _Condition,
    value: SupportsFloat = 0,
    axis: _Axes = None,
    *,
    tolerance: SupportsFloat = 0,
    out: _Out | None = None,
    **options: Unpack[_ReductionOptions],
) -> _Out: ...
def softmax_backward(
    gradient: _Array,
    output: _Array,
    axis: _Axes,
    *,
    out: _Out | None = None,
    **options: Unpack[_Options],
) -> _Out: ...
def im2col(
    images: _Array,
    kernel_size: _Pair,
    stride: _Pair | None = None,
    padding: _Padding = 0,
    dilation: _Pair = 1,
    *,
    fill: SupportsFloat = 0,
    out: _Out | None = None,
    **options: Unpack[_WindowOptions],
) -> _Out: ...
def col2im(
    columns: _Array,
    output_size: _Pair,
    stride: _Pair | None = None,
    padding: _Padding = 0,
    dilation: _Pair = 1,
    *,
    out: _Out | None = None,
    **options: Unpack[_WindowOptions],
) -> _Out: ...
def max_pool2d(
    images: _Array,
    kernel_size: _Pair,
    stride: _Pair | None = None,
    padding: _Padding = 0,
    dilation: _Pair = 1,
    *,
    out: _Out | None = None,
    **options: Unpack[_WindowOptions],
) -> _Out: ...
def avg_pool2d(
    images: _Array,
    kernel_size: _Pair,
    stride: _Pair | None = None,
    padding: _Padding = 0,
    dilation: _Pair = 1,
    *,
    count_include_pad: bool = True,
    out: _Out | None = None,
    **options: Unpack[_WindowOptions],
) -> _Out: ...
def lp_pool2d(
    images: _Array,
    kernel_size: _Pair,
    stride: _Pair | None = None,
    padding: _Padding = 0,
    dilation: _Pair = 1,
    *,
    p: SupportsFloat = 2,
    out: _Out | None = None,
    **options: Unpack[_WindowOptions],
) -> _Out: ...
def run(op: _Operation, /, *inputs: object, out: _Out | None = None, **options: object) -> _Out: ...
def register(name: str, function: Callable[..., _Array | None]) -> None: ...
def set_profiling(on: bool, /) -> None: ...
def reset_profile() -> None: ...

@final
class Batch:
    def __len__(self) -> int: ...
    def append(
        self, op: _Operation, /, *inputs: object, out: _Out | None = None, **options: object
    ) -> _Out: ...
    def run(self, /, *, stream: _Stream = None) -> None: ...

def _profile_rows() -> list[tuple[str, list[str], int, int, float]]: ...
def _coo_check(coo: COO, /) -> None: ...
def _coo_sort(coo: COO, stream: _Stream) -> None: ...
def _coo_coalesce(coo: COO, pool: Pool | None, stream: _Stream) -> tuple[Tensor, Tensor]: ...
def _coo_accumulate(coo: COO, dense: _Out | None, scale: float, stream: _Stream) -> _Out: ...
