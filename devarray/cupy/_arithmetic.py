"""Where CuPy's kernels and NumPy disagree, worked out on host arrays."""

import re
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

__tracebackhide__ = True
_NUMBERS = frozenset(map(np.dtype, "?bhilqBHILQefdFD"))
_USER_DEFINED = 2
_SUMMING = re.compile("(sum|prod|reduce|reduceat|accumulate|trace)$")
_AVERAGING = re.compile("(mean|average|std|var|norm|trapezoid)$")
# These store an argument, with this position and name, in their first.
_STORING = {"fill_diagonal": (1, "val"), "place": (2, "vals"), "put_along_axis": (2, "values")}


def supported(spelling: DTypeLike | None) -> np.dtype:
    """The dtype, if it is a number that GPUs have, one of ml_dtypes, or a record."""
    dtype = np.dtype(spelling)
    if dtype in _NUMBERS or dtype.isbuiltin == _USER_DEFINED:
        return dtype
    if issubclass(dtype.type, np.void) and dtype.itemsize and not (dtype.shape or dtype.hasobject):
        return dtype
    raise ValueError(
        f"Unsupported dtype {dtype}, as in CuPy; use bool or a number of at most 64 bits in native "
        "byte-order, or a DeviceArray"
    )


@np.errstate(all="ignore")
def cast(value: ArrayLike, dtype: np.dtype) -> np.ndarray:
    """Convert as a kernel does. PTX's `cvt` saturates a float at 32 or 64 bits; the rest wraps."""
    host = np.asarray(value)
    if dtype.kind not in "iu" or not (host.dtype.kind in "fc" or _is_half(host)):
        return np.asarray(value, dtype)
    register = np.iinfo(f"{dtype.kind}{max(dtype.itemsize, 4)}")
    wide = host.astype(np.float64)
    result = wide.astype(register.dtype)
    result[wide >= register.max], result[wide <= register.min] = register.max, register.min
    top_bit = register.min or register.max // 2 + 1
    result[wide != wide] = top_bit if 8 in (host.real.itemsize, dtype.itemsize) else 0
    return result.astype(dtype, copy=False)


def compute(function: Callable, name: str, args: tuple, kwargs: dict[str, Any]) -> Any:
    """Call NumPy's `function`, changed to give CuPy's values."""
    summing, dtype = _SUMMING.search(name), kwargs.get("dtype")
    casts_operands = kwargs.get("casting") == "unsafe" or (summing and not name.startswith("nan"))
    if name in _STORING and args:
        position, keyword = _STORING[name]
        args = tuple(_as(x, args[0].dtype) if i == position else x for i, x in enumerate(args))
        kwargs = {key: _as(x, args[0].dtype) if key == keyword else x for key, x in kwargs.items()}
    elif dtype is not None and casts_operands:
        count = getattr(function, "nin", 1)
        args = (*_as(args[:count], np.dtype(dtype)), *args[count:])
    if isinstance(function, np.ufunc):
        return _elementwise(function, *args, **kwargs)
    if summing or _AVERAGING.search(name):
        return _accumulate(function, *args, **kwargs)
    if name == "argsort" and len(args) < 3 and not kwargs.get("kind") and "stable" not in kwargs:
        kwargs["kind"] = "stable"
    return function(*args, **kwargs)


def _as(value: Any, dtype: np.dtype) -> Any:
    """Cast the arrays in `value` to an integer type before NumPy does so in its own way."""
    if isinstance(value, list | tuple):
        return [_as(part, dtype) for part in value]
    return cast(value, dtype) if isinstance(value, np.ndarray) and dtype.kind in "iu" else value


def _is_half(value: object) -> bool:
    """Whether this is an array of a 16-bit float, or a spelling of one."""
    if isinstance(value, str):
        return value.lstrip("<=") in ("e", "f2", "float16", "half", "bfloat16")
    kind = value.dtype.type if isinstance(value, np.ndarray) else getattr(value, "type", value)
    return isinstance(kind, type) and kind.__name__ in ("float16", "bfloat16")


def _widened(value: object) -> object:
    if not _is_half(value):
        return value
    return value.astype(np.float32) if isinstance(value, np.ndarray) else "f"


def _accumulate(function: Callable, /, *args: Any, **kwargs: Any) -> Any:
    """16-bit floats add up in float32."""
    if not any(map(_is_half, (*args, *kwargs.values()))):
        return function(*args, **kwargs)
    named = {key: _widened(value) for key, value in kwargs.items() if key != "out"}
    values = function(*map(_widened, args), **named)
    return _overwritten(function(*args, **kwargs), values)


def _elementwise(ufunc: np.ufunc, /, *args: Any, **kwargs: Any) -> Any:
    inputs, outputs = args[: ufunc.nin], args[ufunc.nin :]
    dtype, values = kwargs.get("dtype"), None
    if ufunc in _FLOAT_DIVISIONS or ufunc is np.power:
        dtype = np.result_type(*inputs) if dtype is None else np.dtype(dtype)
        if ufunc is np.power and dtype.kind == "i":
            inputs = _without_negative_powers(*(np.asarray(x, dtype) for x in inputs))
        elif ufunc is not np.power and dtype.kind == "f":
            # A kernel computes in float32 at least.
            working = np.promote_types(dtype, np.float32)
            operands = (np.asarray(x, dtype).astype(working, copy=False) for x in inputs)
            values = _FLOAT_DIVISIONS[ufunc](*operands)
    elif (
        ufunc is np.reciprocal
        and np.result_type(inputs[0] if dtype is None else dtype).kind in "iu"
    ):
        values = np.where(abs(inputs[0]) == 1, inputs[0], 0)
    if values is None and kwargs.get("casting") == "unsafe":
        values = ufunc(*inputs, dtype=dtype, casting="unsafe")
    result = ufunc(*inputs, *outputs, **kwargs)
    return result if values is None else _overwritten(result, values)


def _without_negative_powers(base: np.ndarray, exponent: np.ndarray) -> tuple[np.ndarray, ...]:
    """Operands for the same result, where a negative power of all but 1 and -1 is 0."""
    negative = exponent < 0
    return (
        np.where(negative & (abs(base) != 1), 0, base),
        np.where(negative, 2 - exponent % 2, exponent),
    )


def _floor_divide(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    """The quotient is rounded first, so 1.0 // 0.1 is 10."""
    return np.floor(x / y)


def _remainder(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    """In a wider type, because a kernel fuses the product into the difference."""
    quotient = _floor_divide(x, y)
    return x - quotient.astype(np.float64 if x.itemsize == 4 else np.longdouble) * y


_FLOAT_DIVISIONS: dict[np.ufunc, Callable] = {
    np.floor_divide: _floor_divide,
    np.remainder: _remainder,
    np.divmod: lambda x, y: (_floor_divide(x, y), _remainder(x, y)),
}


def _overwritten(result: Any, values: Any) -> Any:
    """NumPy's result, which has the right type and may be `out`, holding other values."""
    if isinstance(result, tuple):
        return tuple(_overwritten(*pair) for pair in zip(result, values, strict=True))
    result = np.asarray(result)
    if result.dtype.kind in "iuf":
        values = np.real(values)  # NumPy has warned of this already
    np.copyto(result, cast(values, result.dtype))
    return result
