"""The CUDA Array Interface: write version 3, read versions 0 to 3."""

import functools
import operator
import reprlib
from collections.abc import Mapping
from typing import Any

import numpy as np

from devarray._cuda.streams import WHOLE_DEVICE
from devarray._exchange.foreign import Foreign
from devarray._layout import MAX_AXES, Integers, Layout, dense, has_gaps, strided

_RULES = {
    "version": "an integer from 0 to 3",
    "shape": "a tuple of non-negative integers",
    "typestr": "a fixed-size NumPy type string, such as '<f4'",
    "data": "(address, read-only flag)",
    "strides": "None or an integer for each axis",
    "descr": "a list of fields that fit in the size that 'typestr' gives",
    "stream": "None, 1 (legacy default), 2 (per-thread default) or a stream handle, and never 0",
}


def describe(layout: Layout, address: int, readonly: bool, stream: int) -> dict[str, Any]:
    """A dictionary that shares nothing mutable with any other."""
    typestr, strides = _constants(layout)
    interface = {
        "version": 3,
        "shape": layout.shape,
        "strides": strides,
        "typestr": typestr,
        "data": (address, readonly),
        "stream": stream,
        "descr": [("", typestr)],
    }
    if typestr[1] == "V":
        interface["descr"] = _descr(layout.dtype)
        if isinstance(interface["descr"], str):
            del interface["descr"]  # CuPy would read a nameless void field as an empty record
    return interface


@functools.lru_cache(1024)
def _constants(layout: Layout) -> tuple[str, Integers | None]:
    # CuPy takes the item size from the fields, so it needs strides if padding follows them.
    implied = layout.c_contiguous and not has_gaps(layout.dtype)
    return _typestr(layout.dtype), None if implied else layout.strides


def _typestr(dtype: np.dtype) -> str:
    # bfloat16 and float8 have no spelling, and their own would pass for another float.
    return f"|V{dtype.itemsize}" if dtype.isbuiltin == 2 else dtype.str


def _descr(dtype: np.dtype) -> str | list[tuple]:
    if dtype.names is None or dtype.fields is None:
        return _typestr(dtype)
    entries: list[tuple] = []
    end = 0
    for name, (field, offset, *title) in sorted(
        ((name, dtype.fields[name]) for name in dtype.names), key=lambda item: item[1][1]
    ):
        if offset < end:  # overlapping fields cannot be described
            return _typestr(dtype)
        if offset > end:
            entries.append(("", f"|V{offset - end}"))
        entry = (*title, name) if title else name, _descr(field.base)
        entries.append((*entry, field.shape) if field.shape else entry)
        end = offset + field.itemsize
    if end < dtype.itemsize:
        entries.append(("", f"|V{dtype.itemsize - end}"))
    return entries


def says_enough(interface: Mapping[str, Any]) -> bool:
    """False if DLPack could add when the data is ready, or which narrow float a void type is."""
    if interface.get("version") != 3:
        return False
    is_void = str(interface.get("typestr"))[1:2] == "V"
    return not is_void or any(entry[0] for entry in interface.get("descr") or ())


def parse(interface: object) -> Foreign:
    if not isinstance(interface, Mapping):
        raise TypeError(f"__cuda_array_interface__ is {reprlib.repr(interface)}; it must be a dict")
    if interface.get("mask") is not None:
        raise ValueError("__cuda_array_interface__ has a mask, which would be lost; fill it first")
    try:
        version = _integer(interface[key := "version"], 0, 4)
        shape = _integers(interface[key := "shape"], 0)
        dtype = _plain_dtype(interface[key := "typestr"])
        address, readonly = _data(interface[key := "data"])
        if (strides := interface.get(key := "strides")) is not None:
            strides = _integers(strides, -(2**63), len(shape))
        if dtype.kind == "V" and (descr := interface.get(key := "descr")) is not None:
            dtype = _record(descr, dtype.itemsize)
        if (stream := interface.get(key := "stream")) is not None:
            stream = _integer(stream, 1, 2**64)
        elif version < 3:  # says nothing of streams, so the data may not be ready
            stream = WHOLE_DEVICE
    except KeyError:
        raise ValueError(
            f"__cuda_array_interface__ lacks {key!r}; the producer must give it"
        ) from None
    except (TypeError, ValueError, OverflowError, SyntaxError, RecursionError) as error:
        raise (TypeError if isinstance(error, TypeError) else ValueError)(
            f"__cuda_array_interface__[{key!r}] is {reprlib.repr(interface[key])}; "
            f"it must be {_RULES[key]}"
        ) from None
    layout = dense(shape, dtype, "C") if strides is None else strided(shape, dtype, strides)
    return Foreign(address, layout, readonly, stream)


def _integer(value: Any, low: int, high: int) -> int:
    if isinstance(value, bool):
        raise TypeError
    if not low <= (number := operator.index(value)) < high:
        raise ValueError
    return number


def _integers(values: object, low: int, count: int | None = None) -> Integers:
    if not isinstance(values, (tuple, list)):
        raise TypeError
    if len(values) > MAX_AXES or count not in (None, len(values)):
        raise ValueError
    return tuple([_integer(value, low, 2**63) for value in values])


def _data(value: object) -> tuple[int, bool]:
    if not isinstance(value, (tuple, list)):
        raise TypeError
    address, readonly = value
    if not isinstance(readonly, (int, np.bool_)):
        raise TypeError
    return _integer(0 if address is None else address, 0, 2**64), bool(readonly)


def _plain_dtype(typestr: object) -> np.dtype:
    if not isinstance(typestr, str):
        raise TypeError
    dtype = np.dtype(typestr)
    if dtype.hasobject or dtype.names or dtype.shape or (dtype.kind != "V" and not dtype.itemsize):
        raise TypeError
    return dtype


def _record(descr: object, itemsize: int | None = None) -> np.dtype:
    """Unlike `np.dtype(descr)`, this keeps padding as padding."""
    if not isinstance(descr, list | tuple):
        raise TypeError
    fields, end = [], 0
    for name, spelling, *shape in descr:
        if isinstance(spelling, tuple) and len(spelling) == 2 and isinstance(spelling[1], dict):
            spelling = spelling[0]  # NumPy appends a dtype's metadata
        base = _plain_dtype(spelling) if isinstance(spelling, str) else _record(spelling)
        dtype = np.dtype((base, shape[0])) if shape else base
        title, name = name if isinstance(name, tuple) else (None, name)
        if name != "":
            fields.append((name, dtype, end, title))
        end += dtype.itemsize
    size = end if itemsize is None else itemsize
    if end > size:
        raise ValueError
    if not fields:
        return np.dtype((np.void, size))
    columns = zip(("names", "formats", "offsets", "titles"), zip(*fields, strict=True), strict=True)
    return np.dtype({**dict(columns), "itemsize": size})  # type: ignore[call-overload]
