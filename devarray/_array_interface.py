"""The CUDA Array Interface: write version 3, read versions 0 to 3."""

import operator
import reprlib
from collections.abc import Mapping
from typing import Any

import numpy as np

from devarray._borrow import WHOLE_DEVICE, Foreign
from devarray._layout import Layout, has_gaps, strided


def describe(layout: Layout, address: int, readonly: bool, stream: int) -> dict[str, Any]:
    fixed = layout.interface
    if fixed is None:
        dtype, described = layout.dtype, _descr(layout.dtype)
        # CuPy takes the item size from the fields, so it needs strides if padding follows them.
        implied = layout.template.flags.c_contiguous and not has_gaps(dtype)
        fixed = {
            "version": 3,
            "data": None,
            "stream": None,
            "shape": layout.shape,
            "strides": None if implied else layout.strides,
            "typestr": _typestr(dtype),
        }
        if not isinstance(described, str):
            fixed["descr"] = described
        elif described[1] != "V":  # CuPy would read a nameless void field as an empty record
            fixed["descr"] = [("", described)]
        layout.interface = fixed
    interface = fixed.copy()
    interface["data"] = address, readonly
    interface["stream"] = stream
    return interface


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


def says_enough(interface: Any) -> bool:
    """False if DLPack could add when the data is ready, or which narrow float a void type is."""
    named = any(entry[0] for entry in interface.get("descr") or ())
    return interface.get("version") == 3 and (named or str(interface.get("typestr"))[1:2] != "V")


def parse(interface: Any) -> Foreign:
    if not isinstance(interface, Mapping):
        raise TypeError(f"__cuda_array_interface__ is {reprlib.repr(interface)}; it must be a dict")
    for key in ("version", "shape", "typestr", "data"):
        if key not in interface:
            raise ValueError(f"__cuda_array_interface__ lacks {key!r}; the producer must give it")

    def field(key: str, read: Any, rule: str) -> Any:
        try:
            return read(interface.get(key))
        except (TypeError, ValueError, OverflowError, SyntaxError, RecursionError) as error:
            raise (TypeError if isinstance(error, TypeError) else ValueError)(
                f"__cuda_array_interface__[{key!r}] is {reprlib.repr(interface.get(key))}; "
                f"it must be {rule}"
            ) from None

    version = field("version", lambda value: _integer(value, 0, 4), "an integer from 0 to 3")
    if interface.get("mask") is not None:
        raise ValueError("__cuda_array_interface__ has a mask, which would be lost; fill it first")
    shape = field("shape", lambda value: _integers(value, 0), "a tuple of non-negative integers")
    dtype = field("typestr", _plain_dtype, "a fixed-size NumPy type string, such as '<f4'")
    address, readonly = field("data", _data, "(address, read-only flag)")
    strides = stream = None
    if interface.get("strides") is not None:
        rule = f"None or {len(shape)} integers"
        strides = field("strides", lambda value: _integers(value, -(2**63), len(shape)), rule)
    if dtype.kind == "V" and interface.get("descr") is not None:
        rule = f"a list of fields that fit in {dtype.itemsize} bytes"
        dtype = field("descr", lambda value: _record(value, dtype.itemsize), rule)
    if interface.get("stream") is not None:
        rule = "None, 1 (legacy default), 2 (per-thread default) or a stream handle, and never 0"
        stream = field("stream", lambda value: _integer(value, 1, 2**64), rule)
    elif version < 3:  # says nothing of streams, so the data may not be ready
        stream = WHOLE_DEVICE
    return Foreign(address, strided(shape, dtype, strides), readonly, stream)


def _integer(value: Any, low: int, high: int) -> int:
    if isinstance(value, bool):
        raise TypeError
    if not low <= (number := operator.index(value)) < high:
        raise ValueError
    return number


def _integers(values: Any, low: int, count: int | None = None) -> tuple[int, ...]:
    if not isinstance(values, tuple | list):
        raise TypeError
    if len(values) > 64 or count not in (None, len(values)):
        raise ValueError
    return tuple(_integer(value, low, 2**63) for value in values)


def _data(value: Any) -> tuple[int, bool]:
    if not isinstance(value, tuple | list):
        raise TypeError
    address, readonly = value
    if not isinstance(readonly, int | np.bool_):
        raise TypeError
    return _integer(0 if address is None else address, 0, 2**64), bool(readonly)


def _plain_dtype(typestr: Any) -> np.dtype:
    if not isinstance(typestr, str):
        raise TypeError
    dtype = np.dtype(typestr)
    if dtype.hasobject or dtype.names or dtype.shape or (dtype.kind != "V" and not dtype.itemsize):
        raise TypeError
    return dtype


def _record(descr: Any, itemsize: int | None = None) -> np.dtype:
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
