"""NumPy's generators with CuPy's `dtype=`. A seed repeats a run, but not CuPy's numbers."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import numpy as np

from devarray import DeviceArray
from devarray.cupy import _host
from devarray.cupy._ndarray import call

_OWN_DTYPE = ("randint", "integers")
_BELOW_ONE = ("rand", "random", "random_sample")


def _draw(method: Callable, /, *args: Any, **kwargs: Any) -> Any:
    name = method.__name__
    if name in _OWN_DTYPE or name == "shuffle":
        return call(method, *args, **kwargs)
    dtype, out = kwargs.pop("dtype", None), kwargs.pop("out", None)
    kwargs.pop("method", None)  # it chooses among algorithms for one distribution
    for position, argument in enumerate(args):
        if inspect.isclass(argument) or isinstance(argument, np.dtype | str):
            out = next((later for later in args[position:] if isinstance(later, DeviceArray)), out)
            args, dtype = args[:position], argument
            break
    if out is not None:
        if dtype is not None and out.dtype != dtype:
            raise TypeError(f"out is {out.dtype} but dtype is {np.dtype(dtype)}; make them agree")
        dtype = out.dtype
        if len(args) <= (name == "standard_gamma"):
            kwargs.setdefault("size", out.shape)

    def sample(*args: Any, **kwargs: Any) -> np.ndarray:
        values = np.asarray(method(*args, **kwargs), dtype)
        if name in _BELOW_ONE:  # rounding to a narrower float may reach 1
            return np.minimum(values, np.nextafter(values.dtype.type(1), 0))
        return values

    drawn = call(sample, *args, **kwargs)
    if out is None:
        return drawn
    out.set(drawn.get())
    return out


class _Source:
    _numpy: np.random.RandomState | np.random.Generator

    def __getattr__(self, name: str) -> Any:
        value = getattr(object.__getattribute__(self, "_numpy"), name)
        return functools.partial(_draw, value) if callable(value) and name[0] != "_" else value


class RandomState(_Source):
    """The distributions of `numpy.random.RandomState`, as device arrays."""

    def __init__(self, seed: object = None, method: object = None) -> None:
        self.seed(seed)

    def seed(self, seed: object = None) -> None:
        """Start again from a seed."""
        words = None if seed is None else np.ravel(_host.download(seed))
        self._numpy = np.random.RandomState(np.random.MT19937(words))


class Generator(_Source):
    """The distributions of `numpy.random.Generator`, as device arrays."""

    def __init__(self, bit_generator: Any) -> None:
        self._numpy = np.random.default_rng(bit_generator)


class XORWOW(np.random.PCG64):
    """A bit generator. Dask picks its library by the module of this type, so it is not NumPy's."""


MRG32k3a = Philox4x3210 = XORWOW
_state = RandomState()


def default_rng(seed: Any = None) -> Generator:
    """A Generator from a seed or a bit generator."""
    return seed if isinstance(seed, Generator) else Generator(seed)


def get_random_state() -> RandomState:
    """The state behind this module's functions."""
    return _state


def set_random_state(rs: RandomState) -> None:
    """Replace the state behind this module's functions."""
    global _state
    _state = rs


def __getattr__(name: str) -> Any:
    name = "random_sample" if name in ("ranf", "sample") else name
    if name.startswith("_") or not hasattr(np.random.RandomState, name):
        raise AttributeError(f"devarray.cupy.random has no {name!r}; draw with NumPy and upload")
    return lambda *args, **kwargs: getattr(_state, name)(*args, **kwargs)
