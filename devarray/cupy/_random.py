"""NumPy's generators with CuPy's `dtype=`. A seed repeats a run, but not CuPy's numbers."""

# ruff: noqa: SIM905
import functools
import inspect
from typing import Any

import numpy as np

from devarray import DeviceArray
from devarray.cupy import _host, _indexing, _names
from devarray.cupy._ndarray import call

_OWN_DTYPE = ("randint", "integers")
_BELOW_ONE = ("rand", "random", "random_sample")
_OF_BOTH = """
    beta binomial chisquare dirichlet exponential f gamma geometric hypergeometric logseries poisson
    power standard_exponential standard_gamma standard_normal uniform
""".split()
_OF_RANDOM_STATE = """
    choice gumbel laplace logistic lognormal multivariate_normal negative_binomial
    noncentral_chisquare noncentral_f normal pareto permutation rand randint randn random_sample
    rayleigh shuffle standard_cauchy standard_t triangular vonmises wald weibull zipf
""".split()
_OF_THE_MODULE = "bytes", "multinomial", "random", "random_integers", "ranf", "sample", "seed"


def _draw(source: "RandomState | Generator", name: str, /, *args: Any, **kwargs: Any) -> Any:
    method = getattr(source._numpy, name)
    if name in ("permutation", "shuffle"):
        _names.require_on_device(name, args)
    elif isinstance(source, Generator) and name != "uniform":  # a sequence may be its size
        _names.require_on_device(name, [x for x in args if getattr(x, "ndim", 0)])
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
        dtype = out.dtype if dtype is None else dtype
        if len(args) <= (name == "standard_gamma"):
            kwargs.setdefault("size", out.shape)

    def sample(*args: Any, **kwargs: Any) -> np.ndarray:
        values = np.asarray(method(*args, **kwargs), dtype)
        if name in _BELOW_ONE:  # rounding to a narrower float may reach 1
            return np.minimum(values, np.nextafter(values.dtype.type(1), 0))
        return values

    return _indexing.stored(call(sample, *args, **kwargs), out)


class RandomState:
    """The distributions of `numpy.random.RandomState`, as device arrays."""

    _draw = _draw  # a bound method pickles by this name

    def __init__(self, seed: object = None, method: object = None) -> None:
        self.seed(seed)

    def seed(self, seed: object = None) -> None:
        """Start again from a seed."""
        words = None if seed is None else np.ravel(_host.download(seed))
        self._numpy = np.random.RandomState(np.random.MT19937(words))


class BitGenerator:
    """A source of random bits. Dask picks its library by the module of this type."""

    def __init__(self, seed: Any = None, *, size: int = -1) -> None:
        is_sequence = isinstance(seed, np.random.SeedSequence)
        # Dask spawns generators from this, which has the same name in NumPy and CuPy.
        self._seed_seq = seed if is_sequence else np.random.SeedSequence(_host.download(seed))
        self._numpy = np.random.default_rng(self._seed_seq)


# In CuPy they differ in their algorithms. Here all give NumPy's bits.
XORWOW, MRG32k3a, Philox4x3210 = (
    type(name, (BitGenerator,), {"__doc__": BitGenerator.__doc__})
    for name in ("XORWOW", "MRG32k3a", "Philox4x3210")
)


class Generator:
    """Distributions of `numpy.random.Generator`, as device arrays."""

    _draw = _draw

    def __init__(self, bit_generator: BitGenerator) -> None:
        self.bit_generator, self._numpy = bit_generator, bit_generator._numpy


for _name in (*_OF_BOTH, *_OF_RANDOM_STATE):
    setattr(RandomState, _name, functools.partialmethod(_draw, _name))
for _name in (*_OF_BOTH, "integers", "random"):
    setattr(Generator, _name, functools.partialmethod(_draw, _name))
_state = RandomState()


def default_rng(seed: Any = None) -> Generator:
    """A Generator from a seed or a bit generator."""
    if isinstance(seed, Generator):
        return seed
    return Generator(seed if isinstance(seed, BitGenerator) else XORWOW(seed))


def get_random_state() -> RandomState:
    """The state behind this module's functions."""
    return _state


def set_random_state(rs: RandomState) -> None:
    """Replace the state behind this module's functions."""
    global _state
    _state = rs


def _from_the_state(name: str, /, *args: Any, **kwargs: Any) -> Any:
    if name == "seed":
        return _state.seed(*args, **kwargs)
    return _draw(_state, "random_sample" if name in ("ranf", "sample") else name, *args, **kwargs)


_FUNCTIONS = {
    name: functools.partial(_from_the_state, name)
    for name in (*_OF_BOTH, *_OF_RANDOM_STATE, *_OF_THE_MODULE)
}
