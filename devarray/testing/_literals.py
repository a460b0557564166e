"""Arrays for the scalars and lists in an assertion. NumPy's own conversion would change values."""

import contextlib
from typing import Any

import numpy as np

from devarray import _values
from devarray._compare import fields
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
    if dtype.names is not None:
        return _records(dtype, value)
    if not is_number(dtype) or set(map(type, np.array(value, object).flat)) <= _PYTHON_NUMBERS:
        with contextlib.suppress(ValueError):
            return _values.convert(value, dtype, "")
    if not is_float(dtype):
        return as_written(value)
    objects = np.array(value, object)
    for index, element in enumerate(objects.flat):
        if isinstance(element, float | complex):
            with contextlib.suppress(ValueError):
                objects.flat[index] = _values.convert(element, dtype, "").item()
    return as_written(objects.tolist())


def _records(dtype: np.dtype, value: Any) -> np.ndarray:
    """Plain objects, which match no record, if a value does not fit its field."""
    with contextlib.suppress(ValueError), np.errstate(all="ignore"):
        records = _values.convert(value, dtype, "")
        if all(
            EQUAL.match(stored, reference_for(stored.dtype, written.tolist())).all()
            for _, stored, written in fields(records, np.array(value, _of_objects(dtype)))
            if is_number(stored.dtype) and stored.size
        ):
            return records
    return np.array(value, object)


def _of_objects(dtype: np.dtype) -> np.dtype:
    if dtype.names is None:
        return np.dtype(object)
    return np.dtype([(n, _of_objects(dtype[n].base), dtype[n].shape) for n in dtype.names])
