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

    __module__ = "devarray.testing"


class CudaError(RuntimeError):
    """A driver call failed."""


class CaptureError(CudaError):
    """The host cannot wait, because a stream is being captured into a graph."""


class HoldTimeoutWarning(UserWarning):
    """A hold ran out or was never used, so the test proved nothing about ordering."""

    __module__ = "devarray.testing"
