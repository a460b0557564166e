"""Arrays for the scalars and lists in an assertion. NumPy's own conversion would change values."""

import contextlib
from typing import Any

import numpy as np

from devarray import _values
from devarray._patterns import is_float
from devarray.testing._numbers import LONG_DOUBLES, is_number
from devarray.testing._tolerance import EQUAL

_PYTHON_NUMBERS = {bool, int, float, complex}


@np.errstate(all="ignore")
def as_written(value: Any) -> np.ndarray:
    """An array of objects if no dtype holds every value, as with [2**53 + 1, 0.5] or [1, "a"]."""
    array = np.asarray(value)
    if not array.ndim or array.dtype.kind not in "fcSU":
        return array
    # NumPy chooses a float that holds every small integer.
    suspects: Any = np.abs(array) >= 2**53 if array.dtype.kind in "fc" else ...
    objects = np.array(value, object)
    return array if EQUAL.match(array[suspects], objects[suspects]).all() else objects


def reference_for(dtype: np.dtype, value: Any) -> np.ndarray:
    """Python floats round to a float `dtype`, so that 0.1 is its nearest. Nothing else changes."""
    if dtype.type in LONG_DOUBLES or dtype.kind in "OT":  # no value is rounded or cut to fit these
        return as_written(value)
    if not is_number(dtype) or set(map(type, np.array(value, object).flat)) <= _PYTHON_NUMBERS:
        with contextlib.suppress(ValueError):
            return _values.convert(value, dtype, "")
    if not is_float(dtype):
        return as_written(value) if dtype.names is None else np.array(value, object)
    objects = np.array(value, object)
    for index, element in enumerate(objects.flat):
        if isinstance(element, float | complex):
            with contextlib.suppress(ValueError):
                objects.flat[index] = _values.convert(element, dtype, "").item()
    return as_written(objects.tolist())
