"""The exceptions. They live apart so that catching one imports nothing heavy."""

from _pytest.outcomes import Failed  # `pytest.fail.Exception`, without importing all of pytest


class NoDeviceError(RuntimeError):
    """The machine has no CUDA driver, or the driver sees no GPU."""

    __module__ = "devarray"


class OutOfMemoryError(MemoryError):
    """An allocation failed even after devarray released what it was holding back."""

    __module__ = "devarray"


class MemoryCheckError(Failed):
    """Something wrote to memory that it had no right to write to.

    It is no `Exception`, so that only code which names it can catch it. Hypothesis shrinks it
    because it is pytest's own kind of failure.
    """

    __module__ = "devarray"


class MemoryCheckErrorInPool(MemoryCheckError, Exception):
    """The same in a multiprocessing pool, which hangs if its worker raises no `Exception`."""

    def __reduce__(self) -> tuple[object, ...]:
        return MemoryCheckError, (self.msg,)


class LayoutError(ValueError):
    """A layout cannot serve an array of this shape."""

    __module__ = "devarray.testing"


class CudaError(RuntimeError):
    """A driver call failed."""


class CaptureError(CudaError):
    """The host cannot wait, because a stream is being captured into a graph."""


class HoldTimeoutWarning(UserWarning):
    """A hold ran out or was never used, so the test proved nothing about ordering."""

    __module__ = "devarray.testing"
