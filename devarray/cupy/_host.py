"""Run any NumPy function on device arrays: download, compute, write back, upload."""

import contextlib
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from devarray import DeviceArray, _extend
from devarray.cupy import _arithmetic, _elements, _placement
from devarray.cupy._elements import WRITING
from devarray.cupy.cuda._stream import turn

__tracebackhide__ = True
# These change their first argument: all of it, or some elements.
_REWRITING = {"byteswap", "nan_to_num", "partition", "shuffle", "sort"}
_SCATTERING = {"fill_diagonal", "place", "put_along_axis", "putmask"}
# NumPy may give back the argument of these, where CuPy copies it.
_COPYING = {"around", "round"}
# CuPy computes into new memory in C order, but for these.
_KEEPING_ORDER = {"eye", "load", "nan_to_num", "pad", "roll"}
# Any byte is a truth value, so these would take an unwritten bool for True.
_JUDGING = {
    "all", "any", "argwhere", "count_nonzero", "flatnonzero", "max", "mean", "min", "nonzero", "sum"
}  # fmt: skip
_COMPARING = {"allclose", "array_equal", "array_equiv", "equal", "isclose", "not_equal"}
_SCALARS = (int, float, complex, np.generic)


class Mirrors:
    """Host copies of the device arrays in one call."""

    def __init__(self) -> None:
        self.pairs: dict[int, tuple[DeviceArray, np.ndarray]] = {}

    def download(self, value: Any) -> Any:
        if isinstance(value, (*_SCALARS, np.ndarray, type)):
            return value
        if type(value) in (list, tuple):
            return type(value)(map(self.download, value))
        if isinstance(value, slice):
            bounds = self.download((value.start, value.stop, value.step))
            return slice(*(x.item() if getattr(x, "ndim", None) == 0 else x for x in bounds))
        if id(value) not in self.pairs:
            if (array := _placement.on_device(DeviceArray, value)) is None:
                return value
            host = array.to_numpy(stream=turn(array))
            host.flags.writeable = not array.readonly
            self.pairs[id(value)] = array, host
        return self.pairs[id(value)][1]

    def source_of(self, host: object) -> DeviceArray | None:
        return next((array for array, mirror in self.pairs.values() if mirror is host), None)

    def upload(self, cls: type[DeviceArray], result: Any, order: Any, *, copy: bool) -> Any:
        if isinstance(result, list | tuple):
            parts = (self.upload(cls, part, order, copy=copy) for part in result)
            return getattr(result, "_make", type(result))(parts)
        if not isinstance(result, (np.ndarray, *_SCALARS)):
            return result
        if not copy and (array := self.source_of(result)) is not None:
            return _placement.on_device(cls, array)
        return _placement.upload(cls, np.asarray(result, order=order))


def download(value: Any) -> Any:
    """`value`, with host copies in place of the device arrays in it."""
    return Mirrors().download(value)


def call(cls: type[DeviceArray], function: Callable, /, *args: Any, **kwargs: Any) -> Any:
    """Call a NumPy function. The arrays and scalars in its result are uploaded as `cls`."""
    name = getattr(function, "__name__", "")
    in_place = name in _REWRITING or name in _SCATTERING
    writes = in_place or "out" in kwargs or len(args) > getattr(function, "nin", len(args))
    with WRITING if writes else contextlib.nullcontext():
        mirrors = Mirrors()
        args = mirrors.download(args)
        kwargs = {key: mirrors.download(value) for key, value in kwargs.items()}
        if name in _JUDGING or name in _COMPARING:
            require_written(args[: 1 + (name in _COMPARING)])
        named = (kwargs[key] for key in ("a", "arr", "x") if key in kwargs)
        first = args[0] if args else next(named, None)
        others = _flattened([*args[1:], *kwargs.values()])
        # What is written only in part is compared with this afterwards.
        before = np.array(first) if name in _SCATTERING else None
        # NumPy returns a scalar even when it has written to a 0-d argument.
        scalars = [(host, host.tobytes()) for _, host in mirrors.pairs.values() if not host.ndim]

        with np.errstate(all="ignore"):  # a GPU neither warns nor raises
            result = _arithmetic.compute(function, name, args, kwargs)

        # NumPy returns what it was told to write to.
        written = [host for host in _flattened([result]) if any(host is x for x in others)]
        written += [host for host, contents in scalars if host.tobytes() != contents]
        if in_place and (result is None or result is first):
            written.append(first)
        for host in written:
            if (array := mirrors.source_of(host)) is not None and host.flags.writeable:
                _write_back(array, host, before if host is first else None)
    order = None if "order" in kwargs or name in _KEEPING_ORDER else "C"
    return mirrors.upload(cls, result, order, copy=name in _COPYING and not written)


def _flattened(values: Iterable[Any]) -> list[Any]:
    return [part for value in values for part in (value if isinstance(value, tuple) else [value])]


def _write_back(array: DeviceArray, host: np.ndarray, before: np.ndarray | None) -> None:
    """Write all elements or, given what they were, only those that changed."""
    with WRITING:
        if before is None:
            return _extend.write(array, host, turn(array))
        raw = np.dtype((np.void, host.itemsize))
        changed = np.asarray(host.view(raw) != before.view(raw))
        _elements.write(array, _elements.select(_extend.skeleton(array), changed), host[changed])


def require_written(operands: Iterable[object]) -> None:
    """Fail if a bool that was never written is about to pass for True."""
    for host in operands:
        is_bool = isinstance(host, np.ndarray) and host.dtype.kind == "b"
        if is_bool and (unwritten := _extend.holds_poison(np.asarray(host))).any():
            raise AssertionError(_extend.describe_unwritten(unwritten))
