"""The exceptions. They live apart so that catching one imports nothing heavy."""


class NoDeviceError(RuntimeError):
    """The machine has no CUDA driver, or the driver sees no GPU."""

    __module__ = "devarray"


class OutOfMemoryError(MemoryError):
    """An allocation failed even after devarray released what it was holding back."""

    __module__ = "devarray"


class MemoryCheckError(AssertionError):
    """Something wrote to memory that it had no right to write to."""

    __module__ = "devarray"


class LayoutError(ValueError):
    """A layout cannot serve an array of this shape."""


class CudaError(RuntimeError):
    """A driver call failed."""


class HoldTimeoutWarning(UserWarning):
    """A hold ran out before devarray read or waited, so the test proved nothing about ordering."""

    __module__ = "devarray.testing"
