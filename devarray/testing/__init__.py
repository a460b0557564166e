"""Assertions for device and host arrays, and a way to hold a stream still."""

from devarray._errors import HoldTimeoutWarning
from devarray.testing._assertions import assert_allclose, assert_array_equal, assert_close
from devarray.testing._checked import checked
from devarray.testing._hold import hold

__all__ = [
    "HoldTimeoutWarning",
    "assert_allclose",
    "assert_array_equal",
    "assert_close",
    "checked",
    "hold",
]
