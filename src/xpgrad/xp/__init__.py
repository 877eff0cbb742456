"""The array API namespace that works on every device and under every transform.

Its functions accept `xg.Array`, cells, native arrays and Python scalars, and return `xg.Array`.
"""

from math import e as e, inf as inf, nan as nan, pi as pi
from typing import TYPE_CHECKING

from xpgrad.core import dtypes as _core_dtypes
from xpgrad.core.dtypes import (
    complex64 as complex64,
    complex128 as complex128,
    float16 as float16,
    float32 as float32,
    float64 as float64,
    int8 as int8,
    int16 as int16,
    int32 as int32,
    int64 as int64,
    uint8 as uint8,
    uint16 as uint16,
    uint32 as uint32,
    uint64 as uint64,
)
from xpgrad.core.public import publish
from xpgrad.transforms.ad.base import stop_gradient as stop_gradient
from xpgrad.transforms.control_flow.associative import associative_scan as associative_scan
from xpgrad.transforms.control_flow.branches import cond as cond, switch as switch
from xpgrad.transforms.control_flow.loops import fori_loop as fori_loop, while_loop as while_loop
from xpgrad.transforms.control_flow.scan import scan as scan
from xpgrad.transforms.custom.functions import custom_jvp as custom_jvp, custom_vjp as custom_vjp
from xpgrad.transforms.implicit.functions import (
    custom_linear_solve as custom_linear_solve,
    custom_root as custom_root,
)
from xpgrad.xp import (
    _dtypes,
    _methods,
    _operations,
    fft as fft,
    linalg as linalg,
    special as special,
)
from xpgrad.xp._creation import (
    arange as arange,
    asarray as asarray,
    empty as empty,
    empty_like as empty_like,
    eye as eye,
    from_dlpack as from_dlpack,
    full as full,
    full_like as full_like,
    linspace as linspace,
    ones as ones,
    ones_like as ones_like,
    tril as tril,
    triu as triu,
    zeros as zeros,
    zeros_like as zeros_like,
)
from xpgrad.xp._cumulative import (
    cumulative_prod as cumulative_prod,
    cumulative_sum as cumulative_sum,
    diff as diff,
)
from xpgrad.xp._dtypes import (
    astype as astype,
    can_cast as can_cast,
    finfo as finfo,
    iinfo as iinfo,
    isdtype as isdtype,
    result_type as result_type,
)
from xpgrad.xp._einsum import einsum as einsum
from xpgrad.xp._elementwise import (
    abs as abs,
    acos as acos,
    acosh as acosh,
    add as add,
    asin as asin,
    asinh as asinh,
    atan as atan,
    atan2 as atan2,
    atanh as atanh,
    bitwise_and as bitwise_and,
    bitwise_invert as bitwise_invert,
    bitwise_left_shift as bitwise_left_shift,
    bitwise_or as bitwise_or,
    bitwise_right_shift as bitwise_right_shift,
    bitwise_xor as bitwise_xor,
    ceil as ceil,
    clip as clip,
    conj as conj,
    copysign as copysign,
    cos as cos,
    cosh as cosh,
    divide as divide,
    equal as equal,
    exp as exp,
    expm1 as expm1,
    floor as floor,
    floor_divide as floor_divide,
    greater as greater,
    greater_equal as greater_equal,
    hypot as hypot,
    imag as imag,
    isfinite as isfinite,
    isinf as isinf,
    isnan as isnan,
    less as less,
    less_equal as less_equal,
    log as log,
    log1p as log1p,
    log2 as log2,
    log10 as log10,
    logaddexp as logaddexp,
    logical_and as logical_and,
    logical_not as logical_not,
    logical_or as logical_or,
    logical_xor as logical_xor,
    maximum as maximum,
    minimum as minimum,
    multiply as multiply,
    negative as negative,
    nextafter as nextafter,
    not_equal as not_equal,
    positive as positive,
    pow as pow,
    real as real,
    reciprocal as reciprocal,
    remainder as remainder,
    round as round,
    sign as sign,
    signbit as signbit,
    sin as sin,
    sinh as sinh,
    sqrt as sqrt,
    square as square,
    subtract as subtract,
    tan as tan,
    tanh as tanh,
    trunc as trunc,
    where as where,
)
from xpgrad.xp._indexing import (
    argsort as argsort,
    nonzero as nonzero,
    scatter_add as scatter_add,
    scatter_max as scatter_max,
    sort as sort,
    take as take,
    take_along_axis as take_along_axis,
    top_k as top_k,
)
from xpgrad.xp._linalg import matmul as matmul, tensordot as tensordot, vecdot as vecdot
from xpgrad.xp._manipulation import (
    broadcast_arrays as broadcast_arrays,
    broadcast_shapes as broadcast_shapes,
    broadcast_to as broadcast_to,
    concat as concat,
    expand_dims as expand_dims,
    flip as flip,
    matrix_transpose as matrix_transpose,
    moveaxis as moveaxis,
    permute_dims as permute_dims,
    reshape as reshape,
    roll as roll,
    squeeze as squeeze,
    stack as stack,
    tile as tile,
    unstack as unstack,
)
from xpgrad.xp._repetition import meshgrid as meshgrid, pad as pad, repeat as repeat
from xpgrad.xp._sets import (
    isin as isin,
    searchsorted as searchsorted,
    unique_all as unique_all,
    unique_counts as unique_counts,
    unique_inverse as unique_inverse,
    unique_values as unique_values,
)
from xpgrad.xp._statistics import (
    all as all,
    any as any,
    argmax as argmax,
    argmin as argmin,
    count_nonzero as count_nonzero,
    max as max,
    mean as mean,
    min as min,
    prod as prod,
    std as std,
    sum as sum,
    var as var,
)

__array_api_version__ = _methods.VERSIONS[-1]
__array_namespace_info__ = _dtypes.Info
bool = _core_dtypes.bool_
newaxis = None

_methods.install()
_operations.install(globals())

if TYPE_CHECKING:  # A type checker would take `__getattr__` to mean that any name exists.
    bfloat16: _core_dtypes.DType
else:

    def __getattr__(name):
        if name == "bfloat16":
            return _core_dtypes.bfloat16()
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


publish(
    globals(),
    "fft",
    "linalg",
    "special",
    "bfloat16",
    "__array_api_version__",
    "__array_namespace_info__",
)
